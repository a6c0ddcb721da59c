/*
 * Tiled attention with an online softmax. Each query is a column of a panel: scores are keys * queries, and outputs
 * are values' * weights. So keys and values are never transposed, and the softmax never sums across a vector.
 * The heads that share a key head go side by side, as further queries.
 */

#include "runtime/cpu/flash.h"

#include "runtime/cpu/key_ranges.h"

#include <math.h>

enum { TILE_KEYS = PAGE_TOKENS, TASK_PANELS = 8, TASKS_FOR_EACH_THREAD = 4 };

typedef struct {
    const AttentionCall *call;
    const Simd *simd;
    int64_t group;        /* query heads for each key head */
    int64_t task_queries; /* counting each head of a group */
    int64_t parts;        /* tasks for each row and key head */
    const SeenKeys *ranges;
    WorkerScratch scratch;
} Flash;

/* Queries that are worked on together. */
typedef struct {
    int64_t first, count;
    float *queries, *output; /* [size, width], or [count, size] if they go alone */
    bool go_alone;           /* they are too few to fill a vector */
    float maximum[WIDEST_PANEL], total[WIDEST_PANEL];
    int32_t begin[WIDEST_PANEL], end[WIDEST_PANEL]; /* the slots that each sees */
    SlotRange seen_by_any, seen_by_all;
    bool has_terms;
} QueryPanel;

typedef struct {
    const Flash *flash;
    int64_t row, kv_head;
    SlotRange slots;
    Matrix keys, values;   /* a row for each slot */
    float *staging;        /* room for both */
    float *scores, *terms; /* [TILE_KEYS, width] */
    float *channels;
} Tile;

static int64_t token_of(const Tile *tile, int64_t query)
{
    return query / tile->flash->group;
}

static int64_t head_of(const Tile *tile, int64_t query)
{
    return tile->kv_head * tile->flash->group + query % tile->flash->group;
}

static SlotRange hull(SlotRange a, SlotRange b)
{
    if (a.begin == a.end || b.begin == b.end)
        return a.begin == a.end ? b : a;
    return (SlotRange){a.begin < b.begin ? a.begin : b.begin, a.end > b.end ? a.end : b.end};
}

static SlotRange overlap(SlotRange a, SlotRange b)
{
    int64_t begin = a.begin > b.begin ? a.begin : b.begin, end = a.end < b.end ? a.end : b.end;
    return (SlotRange){begin, end > begin ? end : begin};
}

typedef struct {
    int64_t query, channel;
} Strides;

static Strides strides_of(const Tile *tile, const QueryPanel *panel, int64_t size)
{
    return panel->go_alone ? (Strides){size, 1} : (Strides){1, tile->flash->simd->panel_width};
}

static void open_panel(const Tile *tile, QueryPanel *panel)
{
    const AttentionCall *call = tile->flash->call;
    const AttentionDescription *d = &call->description;
    const Simd *simd = tile->flash->simd;
    const int64_t width = simd->panel_width, head_size = d->head_size;
    const float scale = d->scale;
    panel->go_alone = 2 * panel->count <= simd->lanes;
    const Strides strides = strides_of(tile, panel, head_size);
    simd->fill(0, panel->output, d->value_size * (panel->go_alone ? panel->count : width));
    if (panel->count < width && !panel->go_alone)
        simd->fill(0, panel->queries, head_size * width);
    for (int64_t j = 0; j < panel->count; j++) {
        int64_t token = token_of(tile, panel->first + j), head = head_of(tile, panel->first + j);
        attention_read_query(call, tile->row, token, head, tile->channels);
        for (int64_t i = 0; i < head_size; i++)
            panel->queries[j * strides.query + i * strides.channel] = tile->channels[i] * scale;
        SeenKeys seen = keys_seen_by(call, tile->flash->ranges, tile->row, token);
        panel->begin[j] = (int32_t)seen.slots.begin;
        panel->end[j] = (int32_t)seen.slots.end;
        panel->seen_by_any = hull(panel->seen_by_any, seen.slots);
        panel->seen_by_all = j ? overlap(panel->seen_by_all, seen.slots) : seen.slots;
        panel->has_terms |= seen.has_terms;
        panel->maximum[j] = attention_sink_score(call, head);
        panel->total[j] = d->has_sink ? 1 : 0;
    }
}

static void close_panel(const Tile *tile, const QueryPanel *panel)
{
    const AttentionCall *call = tile->flash->call;
    const int64_t value_size = call->description.value_size;
    const Strides strides = strides_of(tile, panel, value_size);
    for (int64_t j = 0; j < panel->count; j++) {
        float inverse = panel->total[j] == 0 ? 0 : 1 / panel->total[j];
        for (int64_t i = 0; i < value_size; i++)
            tile->channels[i] = panel->output[j * strides.query + i * strides.channel] * inverse;
        attention_write_output(call, tile->row, token_of(tile, panel->first + j), head_of(tile, panel->first + j),
                               tile->channels);
    }
}

static bool terms_are_shared(const AttentionDescription *d)
{
    return !d->bias.query_stride && !d->bias.head_stride && !d->mask.query_stride && !d->mask.head_stride;
}

static void read_terms(const Tile *tile, const QueryPanel *panel, SlotRange slots, bool shared)
{
    const AttentionCall *call = tile->flash->call;
    const int64_t width = tile->flash->simd->panel_width;
    if (shared) {
        attention_read_terms(call, tile->row, 0, 0, slots, tile->terms);
        return;
    }
    float column[TILE_KEYS];
    if (panel->count < width)
        tile->flash->simd->fill(0, tile->terms, TILE_KEYS * width);
    for (int64_t j = 0; j < panel->count; j++) {
        attention_read_terms(call, tile->row, token_of(tile, panel->first + j), head_of(tile, panel->first + j), slots,
                             column);
        for (int64_t key = 0; key < slots.end - slots.begin; key++)
            tile->terms[key * width + j] = column[key];
    }
}

static void weigh_scores(const Tile *tile, QueryPanel *panel, SlotRange slots)
{
    const AttentionDescription *d = &tile->flash->call->description;
    SoftmaxStep step = {
        .scores = tile->scores,
        .first_key = (int32_t)slots.begin,
        .keys = slots.end - slots.begin,
        .columns = panel->count,
        .softcap = d->softcap,
        .maximum = panel->maximum,
        .total = panel->total,
        .output = panel->output,
        .value_size = d->value_size,
    };
    if (panel->has_terms) {
        step.terms = tile->terms;
        step.terms_are_shared = terms_are_shared(d);
        read_terms(tile, panel, slots, step.terms_are_shared);
    }
    if (panel->seen_by_all.begin > slots.begin || panel->seen_by_all.end < slots.end) {
        step.begin = panel->begin;
        step.end = panel->end;
    }
    tile->flash->simd->softmax_step(&step);
}

static Matrix rows_from(const Tile *tile, Matrix rows, int64_t slot)
{
    return (Matrix){rows.data + (slot - tile->slots.begin) * rows.row_stride, rows.row_stride, 1};
}

static void attend_alone(const Tile *tile, QueryPanel *panel, int64_t j)
{
    const AttentionCall *call = tile->flash->call;
    const AttentionDescription *d = &call->description;
    SlotRange slots = overlap((SlotRange){panel->begin[j], panel->end[j]}, tile->slots);
    int64_t count = slots.end - slots.begin, query = panel->first + j;
    if (count == 0)
        return;
    if (panel->has_terms)
        attention_read_terms(call, tile->row, token_of(tile, query), head_of(tile, query), slots, tile->terms);
    else
        tile->flash->simd->fill(0, tile->terms, count);
    tile->flash->simd->lone_step(&(LoneStep){
        panel->queries + j * d->head_size, rows_from(tile, tile->keys, slots.begin),
        rows_from(tile, tile->values, slots.begin), count, d->head_size, d->value_size, d->softcap, tile->terms,
        tile->scores, &panel->maximum[j], &panel->total[j], panel->output + j * d->value_size});
}

static void attend_to_tile(const Tile *tile, QueryPanel *panel)
{
    const AttentionDescription *d = &tile->flash->call->description;
    const Simd *simd = tile->flash->simd;
    SlotRange slots = overlap(panel->seen_by_any, tile->slots);
    int64_t keys = slots.end - slots.begin;
    for (int64_t j = 0; panel->go_alone && j < panel->count; j++)
        attend_alone(tile, panel, j);
    if (keys == 0 || panel->go_alone)
        return;
    int64_t columns = parts_of(panel->count, simd->lanes) * simd->lanes;
    Matrix key_rows = rows_from(tile, tile->keys, slots.begin);
    Matrix value_columns = {rows_from(tile, tile->values, slots.begin).data, 1, tile->values.row_stride};
    simd->multiply(
        &(PanelProduct){keys, d->head_size, columns, key_rows, panel->queries, tile->scores, simd->panel_width});
    weigh_scores(tile, panel, slots);
    simd->multiply(&(PanelProduct){d->value_size, keys, columns, value_columns, tile->scores, panel->output,
                                   simd->panel_width, .accumulate = true});
}

static bool has_float_cache(const AttentionCall *call)
{
    const AttentionDescription *d = &call->description;
    return d->present_key.index != ABSENT && d->present_value.index != ABSENT &&
           call->out[d->present_key.index].dtype == DTYPE_FLOAT32 &&
           call->out[d->present_value.index].dtype == DTYPE_FLOAT32 && d->present_key.token_stride == d->head_size &&
           d->present_value.token_stride == d->value_size;
}

static bool has_plain_float_keys(const AttentionCall *call)
{
    const AttentionDescription *d = &call->description;
    return d->past_slots == 0 && d->weights == ABSENT && (!call->qkv_bias || d->bias_on_query_only) &&
           !call->key_scale && d->rotation.cos == ABSENT && call->in[d->key.index]->dtype == DTYPE_FLOAT32 &&
           call->in[d->value.index]->dtype == DTYPE_FLOAT32;
}

static Matrix input_tile(const Tile *tile, const HeadView *view)
{
    const AttentionCall *call = tile->flash->call;
    int64_t token = call->rows[tile->row].first_token + tile->slots.begin;
    const float *start = call->in[view->index]->data;
    return (Matrix){start + head_offset(view, tile->row, token, tile->kv_head), view->token_stride, 1};
}

/* A float32 cache is used where it lies, and so are keys that one panel alone will read. */
static void load_tile(Tile *tile, int64_t panels)
{
    const AttentionCall *call = tile->flash->call;
    const AttentionDescription *d = &call->description;
    if (has_float_cache(call)) {
        int64_t first = tile->slots.begin;
        tile->keys = (Matrix){attention_present_key(call, tile->row, first, tile->kv_head).data, d->head_size, 1};
        tile->values = (Matrix){attention_present_value(call, tile->row, first, tile->kv_head).data, d->value_size, 1};
        return;
    }
    if (panels == 1 && has_plain_float_keys(call)) {
        tile->keys = input_tile(tile, &d->key);
        tile->values = input_tile(tile, &d->value);
        return;
    }
    float *keys = tile->staging, *values = keys + TILE_KEYS * d->head_size;
    /* One after the other, so that the processor sees a steady stride and fetches ahead. */
    for (int64_t slot = tile->slots.begin, i = 0; slot < tile->slots.end; slot++, i++)
        attention_read_key(call, tile->row, slot, tile->kv_head, keys + i * d->head_size);
    for (int64_t slot = tile->slots.begin, i = 0; slot < tile->slots.end; slot++, i++)
        attention_read_value(call, tile->row, slot, tile->kv_head, values + i * d->value_size);
    tile->keys = (Matrix){keys, d->head_size, 1};
    tile->values = (Matrix){values, d->value_size, 1};
}

static float *carve(float **scratch, int64_t count)
{
    float *start = *scratch;
    *scratch += count;
    return start;
}

static int64_t scratch_floats(const AttentionDescription *d)
{
    return (TASK_PANELS * WIDEST_PANEL + TILE_KEYS + 1) * (d->head_size + d->value_size) + 2 * TILE_KEYS * WIDEST_PANEL;
}

static Tile open_tile(const Flash *flash, int64_t row, int64_t kv_head, QueryPanel *panels, float *scratch)
{
    const AttentionDescription *d = &flash->call->description;
    for (int i = 0; i < TASK_PANELS; i++) {
        panels[i].queries = carve(&scratch, d->head_size * WIDEST_PANEL);
        panels[i].output = carve(&scratch, d->value_size * WIDEST_PANEL);
    }
    Tile tile = {flash, row, kv_head};
    tile.scores = carve(&scratch, TILE_KEYS * WIDEST_PANEL);
    tile.terms = carve(&scratch, TILE_KEYS * WIDEST_PANEL);
    tile.staging = carve(&scratch, TILE_KEYS * (d->head_size + d->value_size));
    tile.channels = scratch;
    return tile;
}

static void attend_part(const void *context, int64_t index, int worker)
{
    const Flash *flash = context;
    const AttentionDescription *d = &flash->call->description;
    int64_t row = index / flash->parts / d->kv_heads, width = flash->simd->panel_width;
    /* Under a causal mask the last queries take longest, so they start first. */
    int64_t first = (flash->parts - 1 - index % flash->parts) * flash->task_queries;
    int64_t queries = part_at(first, flash->call->rows[row].queries * flash->group, flash->task_queries);
    if (queries <= 0)
        return;
    QueryPanel panels[TASK_PANELS] = {0};
    Tile tile =
        open_tile(flash, row, index / flash->parts % d->kv_heads, panels, worker_scratch(&flash->scratch, worker));
    int64_t count = parts_of(queries, width);
    SlotRange seen = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        panels[i].first = first + i * width;
        panels[i].count = part_at(i * width, queries, width);
        open_panel(&tile, &panels[i]);
        seen = hull(seen, panels[i].seen_by_any);
    }
    bool is_paged = flash->call->paged_keys.pages || flash->call->paged_values.pages;
    for (int64_t slot = seen.begin; slot < seen.end; slot = tile.slots.end) {
        int64_t room = is_paged ? TILE_KEYS - slot % TILE_KEYS : TILE_KEYS;
        tile.slots = (SlotRange){slot, slot + part_at(slot, seen.end, room)};
        load_tile(&tile, count);
        for (int64_t i = 0; i < count; i++)
            attend_to_tile(&tile, &panels[i]);
    }
    for (int64_t i = 0; i < count; i++)
        close_panel(&tile, &panels[i]);
}

static void write_present(const void *context, int64_t index, int worker)
{
    const Flash *flash = context;
    int64_t kv_heads = flash->call->description.kv_heads;
    attention_write_present(flash->call, index / kv_heads, index % kv_heads, worker_scratch(&flash->scratch, worker));
}

Status flash_attend(const Call *call, const AttentionCall *attention)
{
    const Cpu *cpu = call->backend;
    const AttentionDescription *d = &attention->description;
    Flash flash = {attention, cpu->simd, d->heads / d->kv_heads};
    TRY(cpu_take_for_workers(call, scratch_floats(d), &flash.scratch));
    int64_t heads = d->batch * d->kv_heads, width = cpu->simd->panel_width;
    double channels = (double)heads * (double)(d->head_size + d->value_size);
    if (d->present_key.index != ABSENT || d->present_value.index != ABSENT)
        thread_pool_run(cpu->threads, heads, channels * (double)d->keys, write_present, &flash);
    int64_t panels = parts_of(d->queries * flash.group, width);
    if (panels == 0 || heads == 0)
        return OK;
    TRY(find_key_ranges(call, attention, &flash.ranges));

    int64_t wanted_parts = parts_of((int64_t)thread_pool_size(cpu->threads) * TASKS_FOR_EACH_THREAD, heads);
    int64_t task_panels = parts_of(panels, wanted_parts);
    flash.task_queries = (task_panels < TASK_PANELS ? task_panels : TASK_PANELS) * width;
    flash.parts = parts_of(panels * width, flash.task_queries);
    thread_pool_run(cpu->threads, heads * flash.parts, channels * (double)panels * (double)d->slots, attend_part,
                    &flash);
    return OK;
}
