/* ONNX's own Attention, of opset 23 and later. */

#include "ops/attention/form.h"

#include <math.h>

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };
enum { PRESENT_VALUE_OUTPUT = 2, SCORES_OUTPUT };

static Status read_by_tokens(const Infer *infer, AttentionForm *form)
{
    const Dim *query = infer->in[QUERY]->dims, *value = infer->in[VALUE]->dims;
    int64_t heads, kv_heads;
    TRY(require_count(infer, "q_num_heads", &heads));
    TRY(require_count(infer, "kv_num_heads", &kv_heads));
    TRY(split_evenly(infer, "Q", query[2], heads, &form->head_size));
    TRY(split_evenly(infer, "V", value[2], kv_heads, &form->value_size));
    form->heads = dim_of(heads);
    form->kv_heads = dim_of(kv_heads);
    form->queries = query[1];
    form->keys = infer->in[KEY]->dims[1];
    declare_sizes(infer, 0, SIZES(form->batch, form->queries, dim_mul(form->heads, form->value_size)));
    TRY(require_sizes(infer, KEY, "K", SIZES(form->batch, form->keys, dim_mul(form->kv_heads, form->head_size))));
    return require_sizes(infer, VALUE, "V", SIZES(form->batch, form->keys, value[2]));
}

static Status read_by_heads(const Infer *infer, AttentionForm *form)
{
    const Dim *query = infer->in[QUERY]->dims, *key = infer->in[KEY]->dims;
    TRY(split_evenly(infer, "the head axis of Q", query[1], 1, &form->heads));
    TRY(split_evenly(infer, "the head axis of K", key[1], 1, &form->kv_heads));
    TRY(split_evenly(infer, "a head of Q", query[3], 1, &form->head_size));
    TRY(split_evenly(infer, "a head of V", infer->in[VALUE]->dims[3], 1, &form->value_size));
    form->queries = query[2];
    form->keys = key[2];
    form->query_layout = form->key_layout = LAYOUT_BY_HEADS;
    declare_sizes(infer, 0, SIZES(form->batch, form->heads, form->queries, form->value_size));
    TRY(require_sizes(infer, KEY, "K", SIZES(form->batch, form->kv_heads, form->keys, form->head_size)));
    return require_sizes(infer, VALUE, "V", SIZES(form->batch, form->kv_heads, form->keys, form->value_size));
}

static Status read_qkv(const Infer *infer, AttentionForm *form)
{
    int rank = infer->in[QUERY]->rank;
    TRY(require_rank(infer, QUERY, 3, 4));
    TRY(require_rank(infer, KEY, rank, rank));
    TRY(require_rank(infer, VALUE, rank, rank));
    use_qkv_inputs(form, QUERY, KEY, VALUE);
    form->batch = infer->in[QUERY]->dims[0];
    TRY(rank == 3 ? read_by_tokens(infer, form) : read_by_heads(infer, form));
    if (dim_is_constant(form->heads) && dim_is_constant(form->kv_heads) &&
        form->heads.constant % form->kv_heads.constant)
        return reject(infer, "Q has %" PRId64 " heads, which is no multiple of K's %" PRId64, form->heads.constant,
                      form->kv_heads.constant);
    return OK;
}

/* Keys past the end of the mask's last axis are hidden. Before opset 24 that axis could only broadcast. */
static Status read_mask(const Infer *infer, AttentionForm *form)
{
    enum { FIRST_OPSET_THAT_PADS = 24, EVERY_AXIS = 0xF };
    TRY(require_rank(infer, MASK, 1, 4));
    const Type *mask = infer_input(infer, MASK);
    if (!mask)
        return OK;
    AttentionDescription *d = &form->description;
    (mask->dtype == DTYPE_BOOL ? &d->mask : &d->bias)->index = MASK;
    d->mask_value = -INFINITY;

    Dim keys = mask->dims[mask->rank - 1];
    bool broadcasts = dim_is(keys, 1) && infer->opset < FIRST_OPSET_THAT_PADS;
    bool is_short = !broadcasts && !dim_at_least(keys, form->slots); /* or may be */
    if (is_short && dim_is_constant(keys))
        d->key_limit = keys.constant;
    const Dim scores[] = {form->batch, form->heads, form->queries, is_short ? keys : form->slots};
    return require_sizes_or_one(infer, MASK, "attn_mask", EVERY_AXIS, mask->rank,
                                scores + COUNT_OF(scores) - mask->rank);
}

static Status read_options(const Infer *infer, AttentionForm *form)
{
    const Node *node = infer->node;
    AttentionDescription *d = &form->description;
    int64_t stage = node_output(node, SCORES_OUTPUT) ? node_int(node, "qk_matmul_output_mode", 0) : SCORES_SCALED;
    if (stage < SCORES_SCALED || stage > SCORES_NORMALIZED)
        return reject(infer, "qk_matmul_output_mode is %" PRId64 ", but must be 0 to 3", stage);
    d->scores = wanted_index(infer, SCORES_OUTPUT);
    d->scores_stage = (ScoresStage)stage;
    d->softcap = fmaxf(node_float(node, "softcap", 0), 0);
    d->keys_before = node_int(node, "left_window_size", UNBOUNDED);
    d->keys_after = node_int(node, "right_window_size", UNBOUNDED);
    if (d->keys_before < UNBOUNDED || d->keys_after < UNBOUNDED)
        return reject(infer, "a window's size must be -1 or more");
    if (node_int(node, "is_causal", 0))
        d->keys_after = 0;
    return OK;
}

static Status read_key_counts(const Infer *infer, AttentionForm *form)
{
    if (!infer_input(infer, KEY_COUNTS))
        return OK;
    if (infer_input(infer, PAST_KEY))
        return reject(infer, "nonpad_kv_seqlen cannot be combined with a past");
    form->description.lengths = KEY_COUNTS;
    form->description.lengths_kind = LENGTHS_KEY_COUNT;
    return require_sizes(infer, KEY_COUNTS, "nonpad_kv_seqlen", SIZES(form->batch));
}

Status read_standard_attention(Infer *infer, AttentionForm *form)
{
    if (PRESENT_VALUE_OUTPUT < infer->node->output_count)
        infer->out[PRESENT_VALUE_OUTPUT].dtype = infer->in[VALUE]->dtype;
    TRY(read_options(infer, form));
    TRY(read_qkv(infer, form));
    TRY(read_past(infer, PAST_KEY, form));
    TRY(read_mask(infer, form));
    declare_present(infer, form);
    declare_sizes(infer, SCORES_OUTPUT, SIZES(form->batch, form->heads, form->queries, form->slots));
    return read_key_counts(infer, form);
}
