#include "runtime/gpu_launches/attention_sequences.h"

#include "ops/attention/call.h"
#include "runtime/gpu_launches/attention_keys.h"

enum { LENGTH_STEP = 64, SMALLEST_CAPACITY = 2 * SLOTS_IN_PAGE };
/* Pages count from here, which no page lies below. It is never read. */
enum { PAGE_ORIGIN = 1 << 16 };

/* What all layers of a run share. Each view holds its buffer until the run ends, and so is sent only once. */
struct SequenceTables {
    uint64_t run;
    int64_t singles, longest, most_slots;
    View starts, pasts, pages;
    uint64_t positions_serial;
    View positions;
};

int32_t round_length(int64_t tokens)
{
    return (int32_t)((tokens + LENGTH_STEP - 1) / LENGTH_STEP * LENGTH_STEP);
}

int64_t round_capacity(int64_t slots)
{
    return round_to_power_of_two(slots > SMALLEST_CAPACITY ? slots : SMALLEST_CAPACITY);
}

static View make_table(Gpu *gpu, DType dtype, int64_t count)
{
    View table = view_dense(dtype, 1, &count);
    char *zeros = NEW_ARRAY(gpu->memory->run, char, view_bytes(&table));
    table.buffer = memory_borrow(gpu->memory, zeros, view_bytes(&table), false);
    return table;
}

static void list_pages(Gpu *gpu, const Sequences *sequences, SequenceTables *tables)
{
    int64_t in_row = round_capacity(tables->most_slots) / SLOTS_IN_PAGE;
    tables->pages = make_table(gpu, DTYPE_INT64, (int64_t)sequences->count * in_row);
    int64_t *row = view_data(&tables->pages);
    for (const Sequence *own = sequences->items; own < sequences->items + sequences->count; own++, row += in_row)
        for (int64_t page = 0; page * SLOTS_IN_PAGE < own->past + own->length; page++)
            row[page] = (intptr_t)own->pages[page] - PAGE_ORIGIN;
}

static SequenceTables *tables_for(const Call *call)
{
    Gpu *gpu = call->backend;
    const Sequences *sequences = call->sequences;
    int64_t count = (int64_t)sequences->count;
    SequenceTables *tables = gpu->sequence_tables =
        gpu->sequence_tables ? gpu->sequence_tables : NEW(call->lasting, SequenceTables);
    if (tables->run == gpu->memory->run_count)
        return tables;
    *tables = (SequenceTables){gpu->memory->run_count, .starts = make_table(gpu, DTYPE_INT32, count + 1),
                               make_table(gpu, DTYPE_INT32, count)};
    int32_t *starts = view_data(&tables->starts), *pasts = view_data(&tables->pasts);
    for (int64_t i = 0; i < count; i++) {
        const Sequence *own = &sequences->items[i];
        starts[i + 1] = (int32_t)(own->first + own->length);
        pasts[i] = (int32_t)own->past;
        tables->singles += starts[i + 1] == i + 1;
        tables->longest = own->length > tables->longest ? own->length : tables->longest;
        tables->most_slots =
            own->past + own->length > tables->most_slots ? own->past + own->length : tables->most_slots;
    }
    if (!sequences->padded_length)
        list_pages(gpu, sequences, tables);
    return tables;
}

static HeadTensor in_pages(const Call *call, HeadView present, int64_t channels)
{
    uintptr_t start = PAGE_ORIGIN + call->out[present.index]->buffer->paged->offset;
    return (HeadTensor){(void *)start, 0, channels, SLOTS_IN_PAGE * channels}; // NOLINT(performance-no-int-to-ptr)
}

/* Without `starts`, which would cost each of its short launches one more wait for memory. */
static AttentionArgs for_single_tokens(AttentionArgs args, int64_t count)
{
    args.batch = (int32_t)count;
    args.queries = args.keys = 1;
    args.starts = NULL;
    args.packed_tokens = 0;
    HeadTensor *tensors[] = {&args.query, &args.key, &args.value, &args.output};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        tensors[i]->batch_stride = tensors[i]->token_stride;
    args.rotary.position_batch_stride = args.rotary.positions != NULL;
    return args;
}

Status lower_pages(const Call *call, const AttentionDescription *d, const AttentionArgs *args, AttentionArgs *parts)
{
    const SequenceTables *tables = tables_for(call);
    if (d->rotation.positions == ABSENT)
        TRY(rotation_check_row(&d->rotation, NULL, 0, tables->most_slots - 1, 1, call->err));
    AttentionArgs all = *args;
    all.cache =
        (AttentionCache){in_pages(call, d->present_key, d->head_size), in_pages(call, d->present_value, d->value_size),
                         (int32_t)round_capacity(tables->most_slots)};
    TRY(gpu_address(call->backend, &tables->starts, (const void **)&all.starts, call->err));
    TRY(gpu_address(call->backend, &tables->pasts, (const void **)&all.past_lengths, call->err));
    TRY(gpu_address(call->backend, &tables->pages, (const void **)&all.cache.pages, call->err));
    parts[0] = for_single_tokens(all, tables->singles);

    all.batch = (int32_t)((int64_t)call->sequences->count - tables->singles);
    all.queries = all.keys = round_length(tables->longest);
    all.starts += tables->singles;
    all.past_lengths += tables->singles;
    all.cache.pages += tables->singles * (all.cache.capacity / SLOTS_IN_PAGE);
    parts[1] = all;
    return OK;
}

/* Each real token's position, as the padded batch has it. */
static Status lower_positions(const Call *call, const Rotation *rotation, const AttentionRow *rows,
                              RotaryTables *rotary)
{
    SequenceTables *tables = tables_for(call);
    const Sequences *real = call->sequences;
    const View *given = rotation->positions != ABSENT ? call->in[rotation->positions] : NULL;
    rotary->position_batch_stride = 1;
    rotary->positions_are_starts = !given;
    if (!given) {
        int64_t *starts = NEW_ARRAY(call->scratch, int64_t, real->count);
        for (size_t row = 0; row < real->count; row++)
            starts[row] = rows[row].query_slot + real->items[row].past;
        return gpu_send(call->backend, starts, real->count * sizeof *starts, (const void **)&rotary->positions,
                        call->err);
    }
    uint64_t serial = view_bytes(given) == given->buffer->bytes ? given->buffer->serial : 0;
    if (!serial || serial != tables->positions_serial) {
        tables->positions = make_table(call->backend, DTYPE_INT64, sequences_tokens(real));
        tables->positions_serial = serial;
        for (size_t row = 0; row < real->count; row++)
            memcpy((int64_t *)view_data(&tables->positions) + real->items[row].first,
                   (int64_t *)view_data(given) + (int64_t)row * rotation->position_batch_stride + real->items[row].past,
                   (size_t)real->items[row].length * sizeof(int64_t));
    }
    return gpu_address(call->backend, &tables->positions, (const void **)&rotary->positions, call->err);
}

/* Without a cache, a row's keys are its real tokens and nothing else. */
Status lower_real_tokens(const Call *call, const AttentionDescription *d, AttentionRow *rows, AttentionArgs *args)
{
    const SequenceTables *tables = tables_for(call);
    if (args->rotary.cos)
        TRY(lower_positions(call, &d->rotation, rows, &args->rotary));
    args->queries = args->keys = round_length(tables->longest);
    TRY(gpu_address(call->backend, &tables->starts, (const void **)&args->starts, call->err));
    if (!args->cache.key.data)
        return OK;
    for (int64_t row = 0; row < d->batch; row++)
        rows[row].query_slot += call->sequences->items[row].past;
    return lower_keys(call, d, rows, args);
}
