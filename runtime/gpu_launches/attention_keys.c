#include "runtime/gpu_launches/attention_keys.h"

#include <math.h>
#include <string.h>

enum { BATCH, HEAD, QUERY, KEY, SCORE_RANK };

/* Beside a key that has nothing added, one with this much has a weight of exactly 0. */
static const float hiding_term = -10000;

/* All layers share one mask, so it is read once. */
struct KeyMemo {
    View terms;
    uint64_t serial;
    float mask_value;
    bool is_padding, hides_finitely;
    VECTOR(SlotRange) ranges;
};

/* As [batch, head, query, key], with size 1 wherever it is broadcast. */
static View as_scores(const View *view, bool batch_first)
{
    View scores = {view->dtype, SCORE_RANK, {1, 1, 1, 1}, {0}, view->offset, view->buffer};
    for (int axis = 0; axis < view->rank; axis++) {
        int place = batch_first && axis == 0 ? BATCH : SCORE_RANK - view->rank + axis;
        if (view->dims[axis] > 1 && view->strides[axis] != 0) {
            scores.dims[place] = view->dims[axis];
            scores.strides[place] = view->strides[axis];
        }
    }
    return scores;
}

/* Adds the row's range to the memo. It is padding if it shows one run of keys unchanged, and hides all others. */
static void read_row(const float *terms, int64_t count, KeyMemo *memo, Arena *arena)
{
    SlotRange range = {0, 0};
    for (int64_t key = 0; key < count; key++) {
        bool shown = terms[key] == 0;
        memo->is_padding &= shown ? range.end == 0 || range.end == key : terms[key] <= hiding_term;
        memo->hides_finitely |= !shown && isfinite(terms[key]);
        if (shown)
            range = (SlotRange){range.end ? range.begin : key, key + 1};
    }
    VECTOR_PUSH(arena, memo->ranges, range);
}

/* `mask_value` is 0 for a bias. */
static const KeyMemo *read_padding(const Call *call, const View *terms, float mask_value)
{
    Gpu *gpu = call->backend;
    KeyMemo *memo = gpu->key_memo = gpu->key_memo ? gpu->key_memo : NEW(call->lasting, KeyMemo);
    if (memo->serial && memo->serial == terms->buffer->serial && memo->mask_value == mask_value &&
        memcmp(&memo->terms, terms, sizeof *terms) == 0)
        return memo;
    *memo = (KeyMemo){*terms, 0, mask_value, .is_padding = true, .ranges = memo->ranges};
    memo->ranges.count = 0;
    float *row = NEW_ARRAY(call->scratch, float, terms->dims[KEY]);
    for (int64_t index = 0; index < terms->dims[BATCH] && memo->is_padding; index++) {
        View source = view_narrowed(terms, BATCH, index, 1);
        convert_elements(terms->dtype, view_data(&source), DTYPE_FLOAT32, row, terms->dims[KEY]);
        for (int64_t key = 0; mask_value != 0 && key < terms->dims[KEY]; key++)
            row[key] = row[key] != 0 ? 0 : mask_value;
        read_row(row, terms->dims[KEY], memo, call->lasting);
    }
    memo->serial = terms->buffer->serial;
    return memo;
}

typedef struct {
    const Call *call;
    const AttentionDescription *description;
    const AttentionRow *rows;
    int32_t *ranges; /* NULL if packed */
} Keys;

static SlotRange shown_in_row(const KeyMemo *memo, int64_t row)
{
    return memo->ranges.items[memo->ranges.count > 1 ? row : 0];
}

/* Both bounds of what a query sees grow with it, so the first and the last stand for all. */
static bool every_query_sees_a_shown_key(const Keys *keys, const KeyMemo *memo)
{
    const AttentionDescription *d = keys->description;
    for (int64_t row = 0; row < d->batch; row++) {
        SlotRange shown = shown_in_row(memo, row);
        if (attention_visible_slots(d, &keys->rows[row], 0).end <= shown.begin ||
            attention_visible_slots(d, &keys->rows[row], d->queries - 1).begin >= shown.end)
            return false;
    }
    return true;
}

/* Where a query sees its own slot, one that sees no shown key is padding itself. */
static bool may_zero_padded_queries(const Keys *keys)
{
    const char *note = property_get(&keys->call->node->metadata, PADDED_QUERIES_KEY);
    return note && strcmp(note, PADDED_QUERIES_UNSPECIFIED) == 0 && keys->description->keys_after != UNBOUNDED;
}

/*
 * True if the terms are only padding, which then narrows the ranges. A key behind a finite term still counts for a
 * query that has no better one, and other terms may leave it none.
 */
static bool take_as_ranges(const Keys *keys, const View *terms, float mask_value, bool has_other_terms)
{
    const AttentionDescription *d = keys->description;
    if (!keys->ranges || !view_data(terms) || terms->dims[HEAD] > 1 || terms->dims[QUERY] > 1 ||
        terms->dims[KEY] < d->key_limit || terms->strides[KEY] > 1)
        return false;
    const KeyMemo *memo = read_padding(keys->call, terms, mask_value);
    if (!memo->is_padding)
        return false;
    if (memo->hides_finitely &&
        (has_other_terms || !(may_zero_padded_queries(keys) || every_query_sees_a_shown_key(keys, memo))))
        return false;
    for (int64_t row = 0; row < d->batch; row++) {
        SlotRange shown = shown_in_row(memo, row);
        int32_t *range = &keys->ranges[2 * row];
        range[1] = shown.end < range[1] ? (int32_t)shown.end : range[1];
        range[0] = shown.begin > range[0] ? (int32_t)shown.begin : range[0];
        range[0] = range[0] < range[1] ? range[0] : range[1];
    }
    return true;
}

static bool hides_no_packed_key(const Keys *keys, const View *bias)
{
    const AttentionDescription *d = keys->description;
    if (!d->packed || !view_data(bias) || bias->dims[HEAD] > 1 || bias->dims[QUERY] > 1 || bias->strides[KEY] != 1)
        return false;
    const KeyMemo *memo = read_padding(keys->call, bias, 0);
    for (int64_t row = 0; row < d->batch && memo->is_padding; row++)
        if (shown_in_row(memo, row).begin > 0 || shown_in_row(memo, row).end < keys->rows[row].keys)
            return false;
    return memo->is_padding;
}

/* The node's mask, or the one that its lengths stand for. Without a buffer if it has neither. */
static View find_mask(const Keys *keys)
{
    const Call *call = keys->call;
    const AttentionDescription *d = keys->description;
    if (d->mask.index != ABSENT)
        return as_scores(call->in[d->mask.index], !node_is(call->node, "Attention"));
    if (d->lengths_kind != LENGTHS_MASK_END && d->lengths_kind != LENGTHS_MASK_END_START)
        return (View){0};
    bool *shown = NEW_ARRAY(call->scratch, bool, d->batch * d->slots);
    for (int64_t row = 0; row < d->batch; row++)
        for (int64_t slot = keys->rows[row].unmasked_begin; slot < keys->rows[row].unmasked_end; slot++)
            shown[row * d->slots + slot] = true;
    View mask = gpu_host_view(call, DTYPE_BOOL, 2, (int64_t[]){d->batch, d->slots}, shown);
    return as_scores(&mask, true);
}

/* The kernel reads it where it lies, if it has that type. */
static Status send_terms(const Call *call, View terms, DType dtype, ScoreTensor *tensor)
{
    if (terms.dtype != dtype) {
        TRY(gpu_clone(call->backend, &terms, dtype, &terms, call->err));
        terms = as_scores(&terms, false);
    }
    *tensor = (ScoreTensor){NULL, terms.strides[BATCH], terms.strides[HEAD], terms.strides[QUERY], terms.strides[KEY]};
    return gpu_address(call->backend, &terms, &tensor->data, call->err);
}

static Status lower_terms(const Keys *keys, AttentionArgs *args)
{
    const AttentionDescription *d = keys->description;
    View mask = d->mask_value != 0 ? find_mask(keys) : (View){0};
    bool has_bias = d->bias.index != ABSENT;
    if (mask.buffer && !take_as_ranges(keys, &mask, d->mask_value, has_bias)) {
        args->mask_value = d->mask_value;
        TRY(send_terms(keys->call, mask, DTYPE_BOOL, &args->mask));
    }
    if (!has_bias)
        return OK;
    View bias = as_scores(keys->call->in[d->bias.index], false);
    if (hides_no_packed_key(keys, &bias) || take_as_ranges(keys, &bias, 0, mask.buffer))
        return OK;
    args->bias_is_float32 = bias.dtype != d->dtype;
    return send_terms(keys->call, bias, args->bias_is_float32 ? DTYPE_FLOAT32 : d->dtype, &args->bias);
}

static Status send_integers(const Call *call, const int32_t *values, int64_t count, const int32_t **address)
{
    return gpu_send(call->backend, values, (size_t)count * sizeof *values, (const void **)address, call->err);
}

Status lower_keys(const Call *call, const AttentionDescription *description, const AttentionRow *rows,
                  AttentionArgs *args)
{
    const AttentionDescription *d = description;
    if (d->packed) {
        TRY(gpu_address(call->backend, call->in[d->lengths], (const void **)&args->starts, call->err));
        return lower_terms(&(Keys){call, d, rows}, args);
    }
    int32_t *pasts = NEW_ARRAY(call->scratch, int32_t, d->batch);
    int32_t *ranges = NEW_ARRAY(call->scratch, int32_t, 2 * d->batch);
    bool has_past = false, has_ranges = false;
    for (int64_t row = 0; row < d->batch; row++) {
        pasts[row] = (int32_t)rows[row].query_slot;
        has_past |= pasts[row] != 0;
        ranges[2 * row + 1] = (int32_t)rows[row].key_end;
    }
    TRY(lower_terms(&(Keys){call, d, rows, ranges}, args));
    for (int64_t row = 0; row < d->batch; row++)
        has_ranges |= ranges[2 * row] > 0 || ranges[2 * row + 1] < (d->keys ? rows[row].past + d->keys : d->slots);
    if (has_past)
        TRY(send_integers(call, pasts, d->batch, &args->past_lengths));
    return has_ranges ? send_integers(call, ranges, 2 * d->batch, &args->key_ranges) : OK;
}
