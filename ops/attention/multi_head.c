/* MultiHeadAttention, and the older com.microsoft Attention, which also does the projection. */

#include "ops/attention/form.h"

static Status read_length_mask(const Infer *infer, int index, Dim count, AttentionForm *form)
{
    /* The longest kind follows the lengths with where queries and keys start, which a padded batch does not need. */
    Dim with_starts = dim_add(dim_mul(form->batch, dim_of(3)), dim_of(2));
    form->description.lengths = index;
    if (!sizes_differ(count, form->batch) || !sizes_differ(count, with_starts))
        form->description.lengths_kind = LENGTHS_MASK_END;
    else if (!sizes_differ(count, dim_mul(form->batch, dim_of(2))))
        form->description.lengths_kind = LENGTHS_MASK_END_START;
    else
        return reject(infer, "a mask of %" PRId64 " lengths does not fit a batch of %" PRId64, count.constant,
                      form->batch.constant);
    return OK;
}

static Status read_masks(const Infer *infer, int index, AttentionForm *form)
{
    enum { KEY_AXIS = 1 << 1 };
    AttentionDescription *d = &form->description;
    d->mask_value = node_float(infer->node, "mask_filter_value", DEFAULT_MASK_VALUE);
    d->keys_after = node_int(infer->node, "unidirectional", 0) ? 0 : UNBOUNDED;
    TRY(require_rank(infer, index, 1, 4));
    const Type *mask = infer_input(infer, index);
    if (!mask)
        return OK;
    if (mask->rank == 1)
        return read_length_mask(infer, index, mask->dims[0], form);
    d->mask.index = index;
    form->mask_has_batch_first = true;
    if (mask->rank == 2)
        return require_sizes_or_one(infer, index, "the mask", KEY_AXIS, SIZES(form->batch, form->slots));
    if (mask->rank == 3)
        return require_sizes(infer, index, "the mask", SIZES(form->batch, form->queries, form->slots));
    return unsupported(infer, "we do not implement a mask of four axes");
}

enum { QUERY, KEY, VALUE, QKV_BIAS, MASK, BIAS, PAST_KEY, PAST_VALUE, PAST_LENGTH, INDIRECTION };
enum { SCORES_OUTPUT = 3, INTERLEAVED_RANK = 5 };

static Status read_interleaved(const Infer *infer, int index, int64_t parts, AttentionForm *form)
{
    const char *name = index == QUERY ? "the packed query" : "the packed key";
    TRY(require_rank(infer, index, INTERLEAVED_RANK, INTERLEAVED_RANK));
    const Dim *dims = infer->in[index]->dims;
    if (index == QUERY) {
        TRY(split_evenly(infer, "a head", dims[4], 1, &form->head_size));
        form->query_layout = LAYOUT_INTERLEAVED;
    }
    form->key_layout = LAYOUT_INTERLEAVED;
    form->keys = dims[1];
    form->value_size = form->head_size;
    use_qkv_inputs(form, QUERY, index, index);
    return require_sizes(infer, index, name,
                         SIZES(form->batch, form->keys, form->heads, dim_of(parts), form->head_size));
}

static Status read_key_and_value(const Infer *infer, AttentionForm *form)
{
    const Type *key = infer->in[KEY], *value = infer->in[VALUE];
    TRY(require_rank(infer, KEY, 3, 4));
    TRY(require_rank(infer, VALUE, key->rank, key->rank));
    use_qkv_inputs(form, QUERY, KEY, VALUE);
    if (key->rank == 3) {
        form->keys = key->dims[1];
        TRY(split_evenly(infer, "the value", value->dims[2], form->kv_heads.constant, &form->value_size));
        TRY(require_sizes(infer, KEY, "the key",
                          SIZES(form->batch, form->keys, dim_mul(form->kv_heads, form->head_size))));
        return require_sizes(infer, VALUE, "the value", SIZES(form->batch, form->keys, value->dims[2]));
    }
    form->keys = key->dims[2];
    form->key_layout = LAYOUT_BY_HEADS;
    form->description.bias_on_query_only = true;
    TRY(split_evenly(infer, "a head", value->dims[3], 1, &form->value_size));
    TRY(require_sizes(infer, KEY, "the key", SIZES(form->batch, form->kv_heads, form->keys, form->head_size)));
    return require_sizes(infer, VALUE, "the value", SIZES(form->batch, form->kv_heads, form->keys, form->value_size));
}

static Status read_qkv(const Infer *infer, AttentionForm *form)
{
    int query_rank = infer_input(infer, KEY) ? 3 : INTERLEAVED_RANK;
    TRY(require_rank(infer, QUERY, query_rank, query_rank));
    const Dim *query = infer->in[QUERY]->dims;
    form->batch = query[0];
    form->queries = query[1];
    if (!infer_input(infer, KEY)) {
        TRY(require_together(infer, KEY, VALUE, "key and value"));
        return read_interleaved(infer, QUERY, 3, form);
    }
    TRY(split_evenly(infer, "the query", query[2], form->heads.constant, &form->head_size));
    return infer_input(infer, VALUE) ? read_key_and_value(infer, form) : read_interleaved(infer, KEY, 2, form);
}

Status read_multi_head_attention(Infer *infer, AttentionForm *form)
{
    /* No file may have the second count: the executor sets it. */
    TRY(node_attribute(infer->node, "kv_num_heads") ? read_grouped_head_counts(infer, form)
                                                    : read_head_count(infer, form));
    TRY(read_qkv(infer, form));
    TRY(read_qkv_bias(infer, QKV_BIAS, form));
    declare_sizes(infer, 0, SIZES(form->batch, form->queries, dim_mul(form->heads, form->value_size)));
    if (infer_input(infer, PAST_LENGTH) || infer_input(infer, INDIRECTION))
        return unsupported(infer, "we do not implement a shared cache or beam search");
    TRY(read_past(infer, PAST_KEY, form));
    TRY(read_masks(infer, MASK, form));
    declare_present(infer, form);
    if (node_output(infer->node, SCORES_OUTPUT))
        return unsupported(infer, "we do not implement the scores as an output");
    return read_score_bias(infer, BIAS, form->slots, form);
}

enum { PROJECTING_MASK = 3, STACKED_PAST, PROJECTING_BIAS };

/* One tensor holds the keys and then the values. */
static Status read_stacked_cache(const Infer *infer, AttentionForm *form)
{
    AttentionDescription *d = &form->description;
    TRY(require_rank(infer, STACKED_PAST, INTERLEAVED_RANK, INTERLEAVED_RANK));
    if (infer_input(infer, STACKED_PAST))
        form->past_slots = infer->in[STACKED_PAST]->dims[3];
    form->slots = dim_add(form->past_slots, form->keys);
    d->past_key.index = d->past_value.index = given_index(infer, STACKED_PAST);
    d->present_key.index = d->present_value.index = wanted_index(infer, 1);
    bool has_cache = d->past_key.index != ABSENT || d->present_key.index != ABSENT;
    if (has_cache && sizes_differ(form->head_size, form->value_size))
        return reject(infer, "with a cache, keys and values must have one size");
    declare_sizes(infer, 1, SIZES(dim_of(2), form->batch, form->heads, form->slots, form->head_size));
    return require_sizes(infer, STACKED_PAST, "the past",
                         SIZES(dim_of(2), form->batch, form->heads, form->past_slots, form->head_size));
}

Status read_projecting_attention(Infer *infer, AttentionForm *form)
{
    TRY(read_head_count(infer, form));
    TRY(require_rank(infer, 0, 3, 3));
    const Dim *input = infer->in[0]->dims;
    form->batch = input[0];
    form->queries = form->keys = input[1];
    TRY(read_projection(infer, input[2], form));
    declare_sizes(infer, 0, SIZES(form->batch, form->queries, dim_mul(form->heads, form->value_size)));
    if (node_int(infer->node, "past_present_share_buffer", 0) &&
        (infer_input(infer, STACKED_PAST) || node_output(infer->node, 1)))
        return unsupported(infer, "we do not implement past_present_share_buffer");
    if (node_int(infer->node, "do_rotary", 0))
        return unsupported(infer, "we do not implement do_rotary");
    TRY(read_stacked_cache(infer, form));
    TRY(read_masks(infer, PROJECTING_MASK, form));
    return read_score_bias(infer, PROJECTING_BIAS, form->slots, form);
}
