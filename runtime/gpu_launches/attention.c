/* Every attention operator, and the rotary embedding. */

#include "runtime/cache.h"
#include "runtime/gpu_launches/attention_keys.h"
#include "runtime/gpu_launches/attention_sequences.h"
#include "runtime/gpu_launches/weights.h"

enum { BATCH, TOKEN, HEAD, CHANNEL, HEADS_RANK };
enum { QUERY, KEY, VALUE, PART_COUNT };

static AttentionType attention_type(DType dtype)
{
    return dtype == DTYPE_FLOAT16    ? ATTENTION_FLOAT16
           : dtype == DTYPE_BFLOAT16 ? ATTENTION_BFLOAT16
                                     : ATTENTION_FLOAT32;
}

/* The layer has no keys of its own. */
static bool reads_past_alone(const AttentionDescription *d)
{
    return d->keys == 0 && d->past_slots > 0 && d->lengths_kind == LENGTHS_LAST_SLOT;
}

static bool accepts_attention(const Call *call)
{
    AttentionDescription d;
    Error ignored;
    ElementType type;
    if (attention_describe(call->node, call_types(call), call->scratch, &d, &ignored) != OK)
        return false;
    bool has_plain_cache = d.present_key.index == ABSENT ? d.present_value.index == ABSENT && d.past_key.index == ABSENT
                                                         : d.present_value.index > d.present_key.index;
    bool has_keys = reads_past_alone(&d) ? d.query_norm.scale == ABSENT : d.keys > 0 && has_plain_cache;
    bool queries_follow_past = d.lengths_kind != LENGTHS_KEY_COUNT && d.query_slot == d.past_slots;
    return is_gpu_float(d.dtype) && call->in[d.value.index]->dtype == d.dtype && has_keys && d.scores == ABSENT &&
           (queries_follow_past || d.present_key.index == ABSENT) && d.queries > 0 &&
           (d.bias.index == ABSENT || element_type_of(call->in[d.bias.index]->dtype, &type));
}

/* The description's strides are those of a dense input. Slices and transposes of one need no copy. */
static Status as_heads(const Call *call, const View *input, const HeadView *layout, const int64_t *dims, View *heads)
{
    bool by_heads = input->rank == HEADS_RANK && input->dims[CHANNEL] == dims[CHANNEL] && layout->batch_stride != 0;
    bool keeps_strides =
        !view_is_dense(input) && input->strides[input->rank - 1] == 1 && (by_heads || input->rank < HEADS_RANK);
    View source = *input;
    if (!keeps_strides)
        TRY(gpu_dense(call->backend, input, &source, call->err));
    *heads = (View){source.dtype,
                    HEADS_RANK,
                    {dims[BATCH], dims[TOKEN], dims[HEAD], dims[CHANNEL]},
                    {layout->batch_stride, layout->token_stride, layout->head_stride, 1},
                    source.offset + layout->offset,
                    source.buffer};
    if (keeps_strides) {
        heads->strides[BATCH] = source.rank > 2 ? source.strides[0] : 0;
        heads->strides[TOKEN] = source.strides[source.rank - 2];
        heads->strides[HEAD] = by_heads ? source.strides[1] : layout->head_stride;
    }
    return OK;
}

static Status head_tensor(const Call *call, const View *heads, HeadTensor *tensor)
{
    *tensor = (HeadTensor){NULL, heads->strides[BATCH], heads->strides[TOKEN], heads->strides[HEAD]};
    return gpu_address(call->backend, heads, (const void **)&tensor->data, call->err);
}

static Status project(const Call *call, const AttentionDescription *d, View *projection)
{
    const View *input = call->in[0];
    View weights = *call->in[d->weights];
    if (value_constant(call->node->inputs[d->weights]) && view_count(&weights) > 0) {
        /* Our own product reads a weight column by column. */
        const Weight weight = weight_of_matrix(value_constant(call->node->inputs[d->weights]), false);
        StoredWeight stored;
        TRY(gpu_store_weight(call, (WeightOrder){&weight, 1, d->dtype}, &stored));
        TRY(gpu_weight_matrix(call, &stored, d->dtype, &weights));
        weights = view_transposed(&weights, (int64_t[]){1, 0});
    }
    *projection = *input;
    projection->dims[input->rank - 1] = weights.dims[1];
    TRY(gpu_temporary(call->backend, d->dtype, input->rank, projection->dims, projection, call->err));
    View bias;
    if (d->qkv_bias != ABSENT)
        TRY(gpu_dense(call->backend, call->in[d->qkv_bias], &bias, call->err));
    return gpu_product(call, input, &weights, (Epilogue){1, d->qkv_bias != ABSENT ? &bias : NULL}, projection);
}

static Status add_bias(const Call *call, const AttentionDescription *d, View *parts)
{
    int64_t first = 0;
    for (int i = 0; i < (d->bias_on_query_only ? 1 : PART_COUNT); i++) {
        int64_t width = parts[i].dims[HEAD] * parts[i].dims[CHANNEL];
        View flat = view_narrowed(call->in[d->qkv_bias], 0, first, width), bias, plain = parts[i];
        view_reshape(&flat, 2, plain.dims + HEAD, &bias);
        TRY(gpu_temporary(call->backend, d->dtype, HEADS_RANK, plain.dims, &parts[i], call->err));
        TRY(gpu_apply(call->backend, MAP_ADD, VIEWS(&plain, &bias), &parts[i], call->err));
        first += width;
    }
    return OK;
}

static int64_t packed_bound(int64_t tokens, const View *parts, const View *output)
{
    int64_t bucket = roomy_rows(tokens, VIEWS(output));
    for (int i = 0; i < PART_COUNT; i++) {
        int64_t width = (parts[i].dims[HEAD] - 1) * parts[i].strides[HEAD] + parts[i].dims[CHANNEL];
        if (!has_room(&parts[i], bucket, parts[i].strides[TOKEN], width))
            return tokens;
    }
    return bucket;
}

static Status lower_heads(const Call *call, const AttentionDescription *d, AttentionArgs *args)
{
    bool packed = d->packed || call->sequences;
    int64_t batch = packed ? 1 : d->batch,
            tokens = call->sequences ? sequences_tokens(call->sequences) : d->packed_tokens;
    int64_t queries = packed ? tokens : d->queries, keys = packed ? tokens : d->keys;
    const HeadView *layouts[] = {&d->query, &d->key, &d->value};
    const int64_t dims[PART_COUNT][HEADS_RANK] = {{batch, queries, d->heads, d->head_size},
                                                  {batch, keys, d->kv_heads, d->head_size},
                                                  {batch, keys, d->kv_heads, d->value_size}};
    View projection, parts[PART_COUNT];
    if (d->weights != ABSENT)
        TRY(project(call, d, &projection));
    for (int i = 0; i < PART_COUNT; i++) {
        const View *input = d->weights != ABSENT ? &projection : call->in[layouts[i]->index];
        TRY(as_heads(call, input, layouts[i], dims[i], &parts[i]));
    }
    if (d->qkv_bias != ABSENT && d->weights == ABSENT)
        TRY(add_bias(call, d, parts));

    HeadTensor *tensors[] = {&args->query, &args->key, &args->value};
    for (int i = 0; i < PART_COUNT; i++)
        TRY(head_tensor(call, &parts[i], tensors[i]));
    args->output =
        (HeadTensor){device_data(call->out[0]), d->output.batch_stride, d->output.token_stride, d->output.head_stride};
    args->packed_tokens = packed ? (int32_t)packed_bound(tokens, parts, call->out[0]) : 0;
    return OK;
}

static Status lower_cache(const Call *call, const AttentionDescription *d, const AttentionRow *rows,
                          AttentionCache *cache)
{
    enum { SLOT_AXIS = 2 };
    const int outputs[] = {d->present_key.index, d->present_value.index};
    if (outputs[0] == ABSENT ||
        (d->past_slots == 0 && !call->node->outputs[outputs[0]]->uses && !call->node->outputs[outputs[1]]->uses))
        return OK;
    bool leaves_gap = call->sequences;
    for (int64_t row = 0; row < d->batch; row++)
        leaves_gap |= rows[row].past + d->keys < d->slots;

    int64_t capacity = round_capacity(d->slots);
    HeadTensor *tensors[] = {&cache->key, &cache->value};
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        const View *present = call->out[outputs[i]];
        *tensors[i] =
            (HeadTensor){device_data(present), present->strides[0], present->strides[SLOT_AXIS], present->strides[1]};
        int64_t room = present->buffer->cache ? present->buffer->cache->whole.dims[SLOT_AXIS] : d->slots;
        capacity = room < capacity ? room : capacity;
        View added = view_narrowed(present, SLOT_AXIS, d->past_slots, d->slots - d->past_slots);
        if (leaves_gap)
            TRY(gpu_clear(call, &added));
    }
    cache->capacity = (int32_t)capacity;
    return OK;
}

/* All layers share their positions, so those that are given token by token are checked once. */
static Status check_positions(const Call *call, const Rotation *rotation, int64_t batch, const AttentionRow *rows,
                              int64_t tokens)
{
    Gpu *gpu = call->backend;
    const View *view = rotation->positions != ABSENT ? call->in[rotation->positions] : NULL;
    bool whole =
        view && !rotation->positions_are_starts && view_bytes(view) == view->buffer->bytes && view->buffer->serial;
    if (whole && gpu->checked_positions == view->buffer->serial && gpu->checked_limit <= rotation->rows)
        return OK;
    Tensor positions = view ? view_tensor(view) : (Tensor){0};
    for (int64_t row = 0; row < batch; row++)
        TRY(rotation_check_row(rotation, view ? &positions : NULL, row, rows ? rows[row].query_slot : 0, tokens,
                               call->err));
    if (whole) {
        gpu->checked_positions = view->buffer->serial;
        gpu->checked_limit = rotation->rows;
    }
    return OK;
}

static Status lower_rotation(const Call *call, const Rotation *rotation, RotaryTables *rotary)
{
    *rotary = (RotaryTables){.rows = (int32_t)rotation->rows,
                             .pairs = (int32_t)rotation->pairs,
                             .interleaved = rotation->interleaved,
                             .position_batch_stride = rotation->position_batch_stride,
                             .positions_are_starts = rotation->positions_are_starts};
    TRY(gpu_address(call->backend, call->in[rotation->cos], &rotary->cos, call->err));
    TRY(gpu_address(call->backend, call->in[rotation->sin], &rotary->sin, call->err));
    const View *positions = rotation->positions != ABSENT ? call->in[rotation->positions] : NULL;
    return gpu_address(call->backend, positions, (const void **)&rotary->positions, call->err);
}

static void warn_of_math(const Call *call, const AttentionArgs *args)
{
    Gpu *gpu = call->backend;
    const Device *device = gpu->queue->device;
    const char *reasons = "";
    for (unsigned kernel = ATTENTION_FLASH; kernel < ATTENTION_MATH; kernel *= 2) {
        if (!(kernel & gpu->notes->allowed & (ATTENTION_FLASH | ATTENTION_EFFICIENT | ATTENTION_CUDNN)))
            continue;
        const char *why = device->why_unsuited(device->state, (AttentionKernel)kernel, args);
        reasons = arena_printf(call->scratch, "%s; not %s, since %s", reasons,
                               sdpa_kernel_name((AttentionKernel)kernel), why ? why : "it is slower");
    }
    if (*reasons || !(gpu->notes->allowed & ATTENTION_MATH))
        note_warning(gpu->notes, "%s runs on the slow math kernel, as no allowed one suits it%s", call->node->op_type,
                     reasons);
}

static Status launch_attention(const Call *call, DType dtype, AttentionArgs *args)
{
    Gpu *gpu = call->backend;
    const Device *device = gpu->queue->device;
    AttentionChoice choice = device->choose_attention(device->state, gpu->notes->allowed, args);
    if (choice.kernel == ATTENTION_MATH)
        warn_of_math(call, args);
    note_attention_kernel(gpu->notes, call->node, dtype, choice.kernel);
    if (choice.workspace_bytes > 0) {
        View workspace;
        TRY(gpu_temporary(gpu, DTYPE_UINT8, 1, &(int64_t){(int64_t)choice.workspace_bytes}, &workspace, call->err));
        args->workspace = device_data(&workspace);
    }
    ChosenAttention *launch = QUEUE_LAUNCH(gpu->queue, attention);
    launch->kernel = choice.kernel;
    launch->args = *args;
    return OK;
}

static Status read_rows(const Call *call, const AttentionDescription *d, AttentionRow *rows, AttentionArgs *args)
{
    Tensor lengths = d->lengths != ABSENT ? view_tensor(call->in[d->lengths]) : (Tensor){0};
    int64_t longest = 0;
    for (int64_t row = 0; row < d->batch; row++) {
        TRY(attention_row(d, d->lengths != ABSENT ? &lengths : NULL, row, &rows[row], call->err));
        longest = rows[row].queries > longest ? rows[row].queries : longest;
    }
    if (d->packed && d->bias.index == ABSENT)
        args->queries = args->keys = round_length(longest);
    return OK;
}

/* A wider window than this holds any row. */
static bool is_bounded(int64_t keys)
{
    return keys != UNBOUNDED && keys < INT32_MAX / 2;
}

static Status lower_sinks(const Call *call, const AttentionDescription *d, const void **address)
{
    if (!d->has_sink)
        return OK;
    View sinks = d->sink != ABSENT
                     ? *call->in[d->sink]
                     : gpu_host_view(call, d->dtype, 1, &d->heads, NEW_ARRAY(call->scratch, float, d->heads));
    TRY(gpu_dense(call->backend, &sinks, &sinks, call->err));
    return gpu_address(call->backend, &sinks, address, call->err);
}

static Status lower_norm(const Call *call, HeadNorm norm, HeadScaling *scaling)
{
    if (norm.scale == ABSENT)
        return OK;
    View scale;
    scaling->epsilon = norm.epsilon;
    TRY(gpu_dense(call->backend, call->in[norm.scale], &scale, call->err));
    return gpu_address(call->backend, &scale, &scaling->scale, call->err);
}

/* The past stands in for the keys, so the queries are rotated beforehand. */
static Status lower_past_alone(const Call *call, const AttentionDescription *d, const AttentionRow *rows,
                               AttentionArgs *args)
{
    Gpu *gpu = call->backend;
    const HeadView *pasts[] = {&d->past_key, &d->past_value};
    HeadTensor *tensors[] = {&args->key, &args->value};
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        View heads;
        TRY(as_heads(call, call->in[pasts[i]->index], pasts[i],
                     (int64_t[]){d->batch, d->past_slots, d->kv_heads, d->head_size}, &heads));
        TRY(head_tensor(call, &heads, tensors[i]));
    }
    args->keys = (int32_t)d->past_slots;
    if (!args->rotary.cos)
        return OK;
    RotaryArgs turn = {args->type,      args->batch, args->queries,         args->heads,
                       args->head_size, args->query, .rotary = args->rotary};
    int64_t *slots = NEW_ARRAY(call->scratch, int64_t, d->batch);
    for (int64_t row = 0; row < d->batch; row++)
        slots[row] = rows[row].query_slot;
    View starts = gpu_host_view(call, DTYPE_INT64, 1, &d->batch, slots), turned;
    if (!turn.rotary.positions) {
        turn.rotary.positions_are_starts = true;
        turn.rotary.position_batch_stride = 1;
        TRY(gpu_address(gpu, &starts, (const void **)&turn.rotary.positions, call->err));
    }
    TRY(gpu_temporary(gpu, d->dtype, HEADS_RANK, (int64_t[]){d->batch, d->queries, d->heads, d->head_size}, &turned,
                      call->err));
    TRY(head_tensor(call, &turned, &turn.output));
    *QUEUE_LAUNCH(gpu->queue, rotary) = turn;
    args->query = turn.output;
    args->rotary = (RotaryTables){0};
    return OK;
}

static Status launch_in_pages(const Call *call, const AttentionDescription *d, const AttentionArgs *args)
{
    AttentionArgs parts[PAGED_LAUNCHES];
    TRY(lower_pages(call, d, args, parts));
    for (int i = 0; i < PAGED_LAUNCHES; i++)
        if (parts[i].batch > 0)
            TRY(launch_attention(call, d->dtype, &parts[i]));
    return OK;
}

static Status run_attention(const Call *call)
{
    AttentionDescription d;
    TRY(attention_describe(call->node, call_types(call), call->scratch, &d, call->err));
    AttentionArgs args = {.type = attention_type(d.dtype),
                          .batch = (int32_t)d.batch,
                          .heads = (int32_t)d.heads,
                          .kv_heads = (int32_t)d.kv_heads,
                          .head_size = (int32_t)d.head_size,
                          .value_size = (int32_t)d.value_size,
                          .queries = (int32_t)d.queries,
                          .keys = (int32_t)d.keys,
                          .scale = d.scale,
                          .softcap = d.softcap,
                          .causal = is_bounded(d.keys_after),
                          .lookahead = is_bounded(d.keys_after) ? (int32_t)d.keys_after : 0,
                          .window = is_bounded(d.keys_before) ? (int32_t)(d.keys_before + 1) : 0,
                          .overlap_launch = true};
    AttentionRow *rows = NEW_ARRAY(call->scratch, AttentionRow, d.batch);
    bool is_paged = call->sequences && !call->sequences->padded_length;
    TRY(read_rows(call, &d, rows, &args));
    if (d.rotation.cos != ABSENT) {
        if (!is_paged || d.rotation.positions != ABSENT)
            TRY(check_positions(call, &d.rotation, d.batch, rows, d.queries));
        TRY(lower_rotation(call, &d.rotation, &args.rotary));
    }
    TRY(lower_norm(call, d.query_norm, &args.query_norm));
    TRY(lower_norm(call, d.key_norm, &args.key_norm));
    TRY(lower_heads(call, &d, &args));
    TRY(lower_sinks(call, &d, &args.sinks));
    if (is_paged)
        return launch_in_pages(call, &d, &args);
    TRY(reads_past_alone(&d) ? lower_past_alone(call, &d, rows, &args) : lower_cache(call, &d, rows, &args.cache));
    TRY(call->sequences ? lower_real_tokens(call, &d, rows, &args) : lower_keys(call, &d, rows, &args));
    return launch_attention(call, d.dtype, &args);
}

static bool accepts_rotary(const Call *call)
{
    return is_gpu_float(call->in[0]->dtype) && view_count(call->in[0]) <= INT32_MAX;
}

static Status run_rotary(const Call *call)
{
    RotaryDescription d;
    TRY(rotary_describe(call->node, call_types(call), call->scratch, &d, call->err));
    TRY(check_positions(call, &d.rotation, d.batch, NULL, d.tokens));
    RotaryArgs args = {attention_type(d.dtype), (int32_t)d.batch, (int32_t)d.tokens, (int32_t)d.heads,
                       (int32_t)d.head_size};
    View input;
    TRY(as_heads(call, call->in[0], &d.view, (int64_t[]){d.batch, d.tokens, d.heads, d.head_size}, &input));
    TRY(head_tensor(call, &input, &args.input));
    args.output = (HeadTensor){device_data(call->out[0]), d.view.batch_stride, d.view.token_stride, d.view.head_stride};
    TRY(lower_rotation(call, &d.rotation, &args.rotary));
    *QUEUE_LAUNCH(((Gpu *)call->backend)->queue, rotary) = args;
    return OK;
}

/* The inputs that hold lengths, positions or tables must be dense; the first two are read on the host. */
#define ATTENTION(domain, op_type, on_host, tables, terms, appends)                                                    \
    {                                                                                                                  \
        domain, op_type,                                                                                               \
        {                                                                                                              \
            "attention", ~((on_host) | (tables)), on_host, appends, accepts_attention, run_attention,                  \
                .row_inputs = (terms)                                                                                  \
        }                                                                                                              \
    }

const KernelEntry attention_kernels[] = {
    ATTENTION(DOMAIN_ONNX, "Attention", INPUT_BIT(6), 0, INPUT_BIT(3), true),
    ATTENTION(DOMAIN_MICROSOFT, "GroupQueryAttention", INPUT_BIT(5) | INPUT_BIT(9), INPUT_BIT(7) | INPUT_BIT(8),
              INPUT_BIT(10), true),
    ATTENTION(DOMAIN_MICROSOFT, "MultiHeadAttention", INPUT_BIT(4), 0, INPUT_BIT(5), true),
    ATTENTION(DOMAIN_MICROSOFT, "Attention", INPUT_BIT(3), 0, INPUT_BIT(5), false),
    ATTENTION(DOMAIN_MICROSOFT, "PackedAttention", INPUT_BIT(4), 0, INPUT_BIT(5), false),
    ATTENTION(DOMAIN_MICROSOFT, "PackedMultiHeadAttention", INPUT_BIT(5), 0, INPUT_BIT(6), false),
    {DOMAIN_ONNX,
     "RotaryEmbedding",
     {"rotary", INPUT_BIT(0), INPUT_BIT(3), .accepts = accepts_rotary, .run = run_rotary}},
    {DOMAIN_MICROSOFT,
     "RotaryEmbedding",
     {"rotary", INPUT_BIT(0), INPUT_BIT(1), .accepts = accepts_rotary, .run = run_rotary}},
    {0},
};
