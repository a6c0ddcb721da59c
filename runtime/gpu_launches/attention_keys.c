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
    bool is_padding;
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

/* False unless the row shows one run of keys unchanged, and hides all others. */
static bool find_shown_run(const float *terms, int64_t count, bool is_mask, SlotRange *range)
{
    *range = (SlotRange){0, 0};
    for (int64_t key = 0; key < count; key++) {
        bool shown = is_mask ? terms[key] != 0 : terms[key] == 0;
        if (!shown && !is_mask && !(terms[key] <= hiding_term))
            return false;
        if (shown && range->end > 0 && range->end < key)
            return false;
        if (shown)
            *range = (SlotRange){range->end ? range->begin : key, key + 1};
    }
    return true;
}

static const KeyMemo *read_padding(const Call *call, const View *terms, bool is_mask)
{
    Gpu *gpu = call->backend;
    KeyMemo *memo = gpu->key_memo = gpu->key_memo ? gpu->key_memo : NEW(call->lasting, KeyMemo);
    if (memo->serial == terms->buffer->serial && memcmp(&memo->terms, terms, sizeof *terms) == 0)
        return memo;
    memo->serial = 0;
    memo->is_padding = true;
    memo->ranges.count = 0;
    float *row = NEW_ARRAY(call->scratch, float, terms->dims[KEY]);
    for (int64_t index = 0; index < terms->dims[BATCH] && memo->is_padding; index++) {
        View source = view_narrowed(terms, BATCH, index, 1);
        convert_elements(terms->dtype, view_data(&source), DTYPE_FLOAT32, row, terms->dims[KEY]);
        SlotRange range;
        memo->is_padding = find_shown_run(row, terms->dims[KEY], is_mask, &range);
        VECTOR_PUSH(call->lasting, memo->ranges, range);
    }
    memo->terms = *terms;
    memo->serial = terms->buffer->serial;
    return memo;
}

static void narrow(int32_t *range, SlotRange to)
{
    range[1] = to.end < range[1] ? (int32_t)to.end : range[1];
    range[0] = to.begin > range[0] ? (int32_t)to.begin : range[0];
    range[0] = range[0] < range[1] ? range[0] : range[1];
}

/*
 * True if the terms are only padding, which is then in `ranges`. Where everything is hidden by a finite term, the
 * operator still attends to it all. A causal model does that only at padded positions, whose values are unspecified.
 */
static bool take_as_ranges(const Call *call, const AttentionDescription *d, const View *terms, bool is_mask,
                           int32_t *ranges)
{
    if (d->packed || !view_data(terms) || terms->dims[HEAD] > 1 || terms->dims[QUERY] > 1 ||
        terms->dims[KEY] < d->key_limit || terms->strides[KEY] > 1 || (is_mask && !(d->mask_value <= hiding_term)))
        return false;
    if (d->keys_after != 0 && d->keys_before != UNBOUNDED)
        return false;
    const KeyMemo *memo = read_padding(call, terms, is_mask);
    for (size_t row = 0; row < memo->ranges.count; row++)
        if (!memo->is_padding || (memo->ranges.items[row].end == 0 && d->keys_after != 0))
            return false;
    for (int64_t row = 0; row < d->batch; row++)
        narrow(&ranges[2 * row], memo->ranges.items[memo->ranges.count > 1 ? row : 0]);
    return true;
}

/* One bias of the queries' type, from a bias of another or from a mask. Either may be NULL. */
static Status merge_terms(const Call *call, const AttentionDescription *d, const View *bias, const View *mask,
                          View *merged)
{
    if (!mask)
        return gpu_clone(call->backend, bias, d->dtype, merged, call->err);
    int64_t dims[SCORE_RANK];
    for (int axis = 0; axis < SCORE_RANK; axis++)
        dims[axis] = bias && bias->dims[axis] > 1 ? bias->dims[axis] : mask->dims[axis];
    TRY(gpu_temporary(call->backend, d->dtype, SCORE_RANK, dims, merged, call->err));

    /* A finite term must stay finite in a narrower type. */
    float *choices = NEW_ARRAY(call->scratch, float, 2), lowest = (float)-dtype_max(d->dtype);
    choices[1] = d->mask_value < lowest && !isinf(d->mask_value) ? lowest : d->mask_value;
    View both = gpu_host_view(call, DTYPE_FLOAT32, 1, (int64_t[]){2}, choices);
    View shown = view_narrowed(&both, 0, 0, 1), hidden = view_narrowed(&both, 0, 1, 1);
    enum { BIAS_SOURCE = 3 };
    MapSteps map = single_map_step(MAP_WHERE, MAP_MAX_SOURCES, 0);
    if (bias)
        map.steps[map.step_count++] = (MapStep){MAP_ADD, {SOURCE_PREVIOUS, BIAS_SOURCE, SOURCE_NONE}};
    return gpu_map(call->backend, &map, VIEWS(mask, &shown, &hidden, bias), merged, call->err);
}

static Status lower_terms(const Call *call, const AttentionDescription *d, int32_t *ranges, AttentionBias *result)
{
    View bias = {0}, mask = {0};
    if (d->bias.index != ABSENT)
        bias = as_scores(call->in[d->bias.index], false);
    if (d->mask.index != ABSENT)
        mask = as_scores(call->in[d->mask.index], !node_is(call->node, "Attention"));
    /* With both, a key that the one hides may yet be the best that the other leaves. */
    bool only_padding =
        !bias.buffer != !mask.buffer && take_as_ranges(call, d, bias.buffer ? &bias : &mask, !bias.buffer, ranges);
    if (only_padding || (!bias.buffer && !mask.buffer))
        return OK;
    View terms = bias;
    if (mask.buffer || bias.dtype != d->dtype)
        TRY(merge_terms(call, d, bias.buffer ? &bias : NULL, mask.buffer ? &mask : NULL, &terms));
    terms = as_scores(&terms, false);
    *result =
        (AttentionBias){NULL, terms.strides[BATCH], terms.strides[HEAD], terms.strides[QUERY], terms.strides[KEY]};
    return gpu_address(call->backend, &terms, &result->data, call->err);
}

static Status send_integers(const Call *call, int32_t *values, int64_t count, const int32_t **address)
{
    View view = gpu_host_view(call, DTYPE_INT32, 1, &count, values);
    return gpu_address(call->backend, &view, (const void **)address, call->err);
}

Status lower_keys(const Call *call, const AttentionDescription *description, const AttentionRow *rows,
                  AttentionArgs *args)
{
    const AttentionDescription *d = description;
    if (d->packed) {
        TRY(gpu_address(call->backend, call->in[d->lengths], (const void **)&args->starts, call->err));
        return lower_terms(call, d, NULL, &args->bias);
    }
    int32_t *pasts = NEW_ARRAY(call->scratch, int32_t, d->batch);
    int32_t *ranges = NEW_ARRAY(call->scratch, int32_t, 2 * d->batch);
    bool has_past = false, has_ranges = args->cache.key.data;
    for (int64_t row = 0; row < d->batch; row++) {
        pasts[row] = d->lengths_kind == LENGTHS_KEY_COUNT ? 0 : (int32_t)rows[row].query_slot;
        has_past |= pasts[row] != 0;
        ranges[2 * row + 1] = (int32_t)rows[row].key_end;
        if (rows[row].unmasked_begin < rows[row].unmasked_end)
            narrow(&ranges[2 * row], (SlotRange){rows[row].unmasked_begin, rows[row].unmasked_end});
    }
    TRY(lower_terms(call, d, ranges, &args->bias));
    for (int64_t row = 0; row < d->batch; row++)
        has_ranges |= ranges[2 * row] > 0 || ranges[2 * row + 1] < d->keys;
    if (has_past)
        TRY(send_integers(call, pasts, d->batch, &args->past_lengths));
    return has_ranges ? send_integers(call, ranges, 2 * d->batch, &args->key_ranges) : OK;
}
