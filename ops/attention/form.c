#include "ops/attention/form.h"

enum { QKV_PARTS = 3 };

Status read_head_count(const Infer *infer, AttentionForm *form)
{
    int64_t heads;
    TRY(require_count(infer, "num_heads", &heads));
    form->heads = form->kv_heads = dim_of(heads);
    return OK;
}

Status read_grouped_head_counts(const Infer *infer, AttentionForm *form)
{
    int64_t kv_heads;
    TRY(read_head_count(infer, form));
    TRY(require_count(infer, "kv_num_heads", &kv_heads));
    if (form->heads.constant % kv_heads)
        return reject(infer, "num_heads (%" PRId64 ") is no multiple of kv_num_heads (%" PRId64 ")",
                      form->heads.constant, kv_heads);
    form->kv_heads = dim_of(kv_heads);
    return OK;
}

void use_qkv_inputs(AttentionForm *form, int query, int key, int value)
{
    form->description.query.index = query;
    form->description.key.index = key;
    form->description.value.index = value;
}

static Dim joined_width(const AttentionForm *form)
{
    return dim_add(dim_mul(form->heads, form->head_size),
                   dim_mul(form->kv_heads, dim_add(form->head_size, form->value_size)));
}

static Status read_projected_widths(const Infer *infer, Dim width, AttentionForm *form)
{
    int64_t heads = form->heads.constant;
    size_t count = 0;
    const int64_t *widths = node_ints(infer->node, "qkv_hidden_sizes", &count);
    if (!count) {
        TRY(split_evenly(infer, "the weight matrix", width, QKV_PARTS * heads, &form->head_size));
        form->value_size = form->head_size;
        return OK;
    }
    if (count != QKV_PARTS || widths[0] != widths[1])
        return reject(infer, "qkv_hidden_sizes must hold three sizes, of which the first two are equal");
    TRY(split_evenly(infer, "the query", dim_of(widths[0]), heads, &form->head_size));
    return split_evenly(infer, "the value", dim_of(widths[2]), heads, &form->value_size);
}

Status read_projection(const Infer *infer, Dim input_width, AttentionForm *form)
{
    TRY(require_rank(infer, 1, 2, 2));
    TRY(read_projected_widths(infer, infer->in[1]->dims[1], form));
    TRY(require_sizes(infer, 1, "the weight matrix", SIZES(input_width, joined_width(form))));
    use_qkv_inputs(form, 0, 0, 0);
    form->query_layout = form->key_layout = LAYOUT_JOINED;
    form->description.weights = 1;
    return read_qkv_bias(infer, 2, form);
}

Status read_qkv_bias(const Infer *infer, int index, AttentionForm *form)
{
    form->description.qkv_bias = given_index(infer, index);
    return require_sizes(infer, index, "the bias", SIZES(joined_width(form)));
}

Status read_past(const Infer *infer, int first, AttentionForm *form)
{
    TRY(require_together(infer, first, first + 1, "past_key and past_value"));
    TRY(require_rank(infer, first, 4, 4));
    form->slots = form->keys;
    if (!infer_input(infer, first))
        return OK;
    Dim past = infer->in[first]->dims[2];
    TRY(require_sizes(infer, first, "past_key", SIZES(form->batch, form->kv_heads, past, form->head_size)));
    TRY(require_sizes(infer, first + 1, "past_value", SIZES(form->batch, form->kv_heads, past, form->value_size)));
    /* Builders leave these sizes of a cache symbolic. */
    for (int i = first; i <= first + 1 && infer->pool; i++) {
        dim_unify(infer->in[i]->dims[1], form->kv_heads, EQUALITY_FORCED);
        dim_unify(infer->in[i]->dims[3], i == first ? form->head_size : form->value_size, EQUALITY_FORCED);
    }
    form->description.past_key.index = first;
    form->description.past_value.index = first + 1;
    form->past_slots = past;
    form->slots = dim_add(past, form->keys);
    return OK;
}

void declare_present(const Infer *infer, AttentionForm *form)
{
    form->description.present_key.index = wanted_index(infer, 1);
    form->description.present_value.index = wanted_index(infer, 2);
    declare_sizes(infer, 1, SIZES(form->batch, form->kv_heads, form->slots, form->head_size));
    declare_sizes(infer, 2, SIZES(form->batch, form->kv_heads, form->slots, form->value_size));
}

Status read_score_bias(const Infer *infer, int index, Dim keys, AttentionForm *form)
{
    enum { BATCH_AND_HEADS = 1 << 0 | 1 << 1 };
    const Type *bias = infer_input(infer, index);
    if (bias && bias->rank > 0 && dim_is(bias->dims[0], 0) && property_get(&infer->node->metadata, BIAS_HAS_WINDOW_KEY))
        return OK;
    form->description.bias.index = given_index(infer, index);
    return require_sizes_or_one(infer, index, "attention_bias", BATCH_AND_HEADS,
                                SIZES(form->batch, form->heads, form->queries, keys));
}
