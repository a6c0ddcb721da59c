/* From an attention node to its description. */

#include "ops/attention/form.h"
#include "ops/families.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

bool node_is_attention(const Node *node)
{
    return node_kind(node) == KIND_ATTENTION;
}

int attention_past_input(const Node *node)
{
    return node_place_for(node, FOR_PAST_KEYS);
}

/* Reads the count before `end`, and moves past both. */
static bool read_count(const char **text, char end, int64_t *count)
{
    enum { DECIMAL = 10 };
    char *rest;
    *count = strtoll(*text, &rest, DECIMAL);
    bool is_valid = isdigit((unsigned char)**text) && *rest == end;
    *text = rest + 1;
    return is_valid;
}

bool attention_noted_window(const Node *node, const char *key, int64_t *before, int64_t *after)
{
    const char *text = node_is_attention(node) ? property_get(&node->metadata, key) : NULL;
    return text && read_count(&text, ',', before) && read_count(&text, '\0', after);
}

static void apply_noted_window(const Node *node, AttentionForm *form)
{
    AttentionDescription *d = &form->description;
    int64_t before, after;
    if (!attention_noted_window(node, BIAS_HAS_WINDOW_KEY, &before, &after) &&
        (node_input_for(node, FOR_BIAS) || !attention_noted_window(node, BIAS_IS_WINDOW_KEY, &before, &after)))
        return;
    /* Causality that the node has by itself counts from the past, and keeps its meaning. */
    form->queries_are_last = d->keys_before == UNBOUNDED && d->keys_after == UNBOUNDED;
    d->keys_before = d->keys_before == UNBOUNDED || before < d->keys_before ? before : d->keys_before;
    d->keys_after = d->keys_after == UNBOUNDED || after < d->keys_after ? after : d->keys_after;
}

static AttentionDescription blank_description(const Node *node, DType dtype)
{
    const HeadView no_heads = {.index = ABSENT};
    const ScoreView no_scores = {.index = ABSENT};
    return (AttentionDescription){
        .dtype = dtype,
        .weights = ABSENT,
        .qkv_bias = ABSENT,
        .query_norm = {ABSENT},
        .key_norm = {ABSENT},
        .rotation = {.cos = ABSENT, .sin = ABSENT, .positions = ABSENT},
        .past_key = no_heads,
        .past_value = no_heads,
        .present_key = no_heads,
        .present_value = no_heads,
        .lengths = ABSENT,
        .scale = node_float(node, "scale", 0),
        .bias = no_scores,
        .mask = no_scores,
        .key_limit = INT64_MAX,
        .keys_before = UNBOUNDED,
        .keys_after = UNBOUNDED,
        .sink = ABSENT,
        .scores = ABSENT,
    };
}

static Status read_form(Infer *infer, AttentionForm *form)
{
    if (!node_is_attention(infer->node))
        return reject(infer, "is no attention operator");
    *form = (AttentionForm){.description = blank_description(infer->node, infer->in[0]->dtype)};
    TRY(node_entry(infer->node)->read_attention(infer, form));
    apply_noted_window(infer->node, form);
    return OK;
}

static Status attention_infer(Infer *infer)
{
    AttentionForm form;
    return read_form(infer, &form);
}

bool attention_read_form(const Node *node, Arena *scratch, AttentionForm *form)
{
    const Type **in = NEW_ARRAY(scratch, const Type *, (size_t)node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        in[i] = node->inputs[i] ? &node->inputs[i]->type : NULL;
        if (in[i] && in[i]->rank == RANK_UNKNOWN)
            return false;
    }
    Error ignored;
    Infer infer = infer_again(node, in, scratch, &ignored);
    infer.pool = node->graph->model->dims;
    return read_form(&infer, form) == OK;
}

static HeadView view_of(HeadLayout layout, int index, int64_t tokens, int64_t heads, int64_t size)
{
    return layout == LAYOUT_BY_HEADS ? view_by_heads(index, tokens, heads, size)
                                     : view_by_tokens(index, tokens, heads, size);
}

static void lay_out_joined(AttentionDescription *d)
{
    int64_t key_start = d->heads * d->head_size, value_start = key_start + d->kv_heads * d->head_size;
    int64_t width = value_start + d->kv_heads * d->value_size;
    d->query = (HeadView){d->query.index, 0, d->queries * width, width, d->head_size};
    d->key = (HeadView){d->key.index, key_start, d->queries * width, width, d->head_size};
    d->value = (HeadView){d->value.index, value_start, d->queries * width, width, d->value_size};
}

static void lay_out_interleaved(AttentionDescription *d, bool with_query)
{
    int64_t parts = with_query ? 3 : 2;
    d->key = d->value = view_by_tokens(d->key.index, d->keys, d->kv_heads, parts * d->head_size);
    if (with_query)
        d->query = d->key;
    d->key.offset = (parts - 2) * d->head_size;
    d->value.offset = (parts - 1) * d->head_size;
}

static void lay_out_heads(const AttentionForm *form, AttentionDescription *d)
{
    d->query = view_of(form->query_layout, d->query.index, d->queries, d->heads, d->head_size);
    d->key = view_of(form->key_layout, d->key.index, d->keys, d->kv_heads, d->head_size);
    d->value = view_of(form->key_layout, d->value.index, d->keys, d->kv_heads, d->value_size);
    d->output = view_of(form->query_layout, 0, d->queries, d->heads, d->value_size);
    if (form->key_layout == LAYOUT_JOINED)
        lay_out_joined(d);
    if (form->key_layout == LAYOUT_INTERLEAVED)
        lay_out_interleaved(d, form->query_layout == LAYOUT_INTERLEAVED);
    if (d->packed)
        d->query.batch_stride = d->key.batch_stride = d->value.batch_stride = d->output.batch_stride = 0;
}

/* Where one tensor holds both, the values follow all the keys. */
static void lay_out_cache(const AttentionDescription *d, int64_t slots, HeadView *key, HeadView *value)
{
    *key = view_by_heads(key->index, slots, d->kv_heads, d->head_size);
    *value = view_by_heads(value->index, slots, d->kv_heads, d->value_size);
    if (key->index != ABSENT && key->index == value->index)
        value->offset = d->batch * key->batch_stride;
}

static void lay_out_scores(const Infer *infer, bool batch_first, ScoreView *view)
{
    if (view->index == ABSENT)
        return;
    const Type *type = infer->in[view->index];
    int64_t *from_the_right[] = {&view->key_stride, &view->query_stride, &view->head_stride, &view->batch_stride};
    int64_t stride = 1;
    for (int axis = type->rank - 1; axis >= 0; axis--) {
        int64_t *target = batch_first && axis == 0 ? &view->batch_stride : from_the_right[type->rank - 1 - axis];
        *target = type->dims[axis].constant == 1 ? 0 : stride;
        stride *= type->dims[axis].constant;
    }
}

static Status take_sizes(const AttentionForm *form, AttentionDescription *d, Error *err)
{
    d->batch = form->batch.constant;
    d->heads = form->heads.constant;
    d->kv_heads = form->kv_heads.constant;
    d->head_size = form->head_size.constant;
    d->value_size = form->value_size.constant;
    d->queries = form->queries.constant;
    d->keys = form->keys.constant;
    d->slots = form->slots.constant;
    d->past_slots = form->past_slots.constant;
    d->query_slot = form->queries_are_last ? d->slots - d->queries : d->past_slots;
    d->packed_tokens = form->packed_tokens.constant;
    if (d->key_limit > d->slots)
        d->key_limit = d->slots;

    /* An empty tensor may have axes of any size, so the tensors themselves do not bound these. */
    int64_t longest = d->queries > d->slots ? d->queries : d->slots;
    int64_t widest = d->head_size > d->value_size ? d->head_size : d->value_size;
    const int64_t extents[] = {d->batch, longest, d->heads, widest};
    bool fits = shape_is_sane(COUNT_OF(extents), extents);
    for (size_t i = 0; i < COUNT_OF(extents); i++)
        fits = fits && extents[i] <= INT32_MAX;
    if (!fits)
        return fail(err, BAD_MODEL, "%" PRId64 " rows of %" PRId64 " tokens with %" PRId64 " heads are too large",
                    d->batch, longest, d->heads);
    return OK;
}

Status attention_describe(const Node *node, const Type *const *in, Arena *scratch, AttentionDescription *description,
                          Error *err)
{
    Infer infer = infer_again(node, in, scratch, err);
    AttentionForm form;
    TRY(read_form(&infer, &form));
    if (node_is_microsoft(node, "GroupQueryAttention") && places_tokens_itself(node))
        return fail(err, UNSUPPORTED, "only a session runs query_seqlens and sliding_window_cache");

    AttentionDescription *d = description;
    *d = form.description;
    TRY(take_sizes(&form, d, err));
    /* Only the standard operator can say that the scale is 0. */
    if (d->scale == 0 && !(node_is(node, "Attention") && node_attribute(node, "scale")))
        d->scale = (float)(1 / sqrt((double)d->head_size));
    lay_out_heads(&form, d);
    lay_out_cache(d, d->past_slots, &d->past_key, &d->past_value);
    lay_out_cache(d, d->slots, &d->present_key, &d->present_value);
    lay_out_scores(&infer, false, &d->bias);
    lay_out_scores(&infer, form.mask_has_batch_first, &d->mask);
    return OK;
}

const OpDef attention_ops[] = {
    ONNX_OP("Attention", 23, {3, 7}, {1, 4}, {T_FLOAT, T_AS_0, T_FLOAT, T_NUMBER, T_AS_0, T_FLOAT, T_INT64},
            {T_AS_0, T_AS_0, T_CUSTOM, T_AS_0}, .infer = attention_infer, .eval = attention_eval,
            .kind = KIND_ATTENTION, .read_attention = read_standard_attention,
            .purposes = {[1] = FOR_KEYS, FOR_VALUES, FOR_BIAS, FOR_PAST_KEYS, FOR_PAST_VALUES}, .halves = HALVES_BOTH,
            .flags = "is_causal"),
    MICROSOFT_OP(
        "GroupQueryAttention", 1, {1, 17}, {1, 4},
        {T_FLOAT, T_AS_0, T_AS_0, T_CUSTOM, T_CUSTOM, T_INT32, T_INT32, T_AS_0, T_AS_0, T_INT64, T_AS_0, T_AS_0,
         T_CUSTOM, T_CUSTOM, T_AS_0, T_AS_0, T_INT32},
        {T_AS_0, T_CUSTOM, T_CUSTOM, T_AS_0}, .shape_inputs = 1 << GROUP_QUERY_TOTAL_LENGTH, .infer = attention_infer,
        .eval = attention_eval, .kind = KIND_ATTENTION, .read_attention = read_group_query_attention,
        .purposes = {[1] = FOR_KEYS,
                     FOR_VALUES,
                     FOR_PAST_KEYS,
                     FOR_PAST_VALUES,
                     FOR_LENGTHS,
                     [9] = FOR_POSITIONS,
                     FOR_BIAS,
                     [12] = FOR_FLOAT32,
                     FOR_FLOAT32,
                     FOR_HEAD_NORM},
        .halves = HALVES_BOTH,
        .attributes = "num_heads kv_num_heads scale softcap causal local_window_size sliding_window_cache do_rotary "
                      "rotary_interleaved smooth_softmax qk_output k_quant_type v_quant_type kv_cache_bit_width "
                      "qk_norm_epsilon q_norm_epsilon k_norm_epsilon",
        .flags = "do_rotary rotary_interleaved causal"),
    MICROSOFT_OP("MultiHeadAttention", 1, {1, 10}, {1, 4},
                 {T_FLOAT, T_AS_0, T_AS_0, T_AS_0, T_INT32, T_AS_0, T_AS_0, T_AS_0}, {T_AS_0, T_AS_0, T_AS_0},
                 .infer = attention_infer, .eval = attention_eval, .kind = KIND_ATTENTION,
                 .read_attention = read_multi_head_attention,
                 .purposes = {[1] = FOR_KEYS, FOR_VALUES, [4] = FOR_LENGTHS, FOR_BIAS, FOR_PAST_KEYS, FOR_PAST_VALUES},
                 .halves = HALVES_BOTH, .attributes = "num_heads scale unidirectional mask_filter_value",
                 .flags = "unidirectional"),
    MICROSOFT_OP("Attention", 1, {2, 7}, {1, 2}, {T_FLOAT, T_AS_0, T_AS_0, T_INT32, T_AS_0, T_AS_0}, {T_AS_0, T_AS_0},
                 .infer = attention_infer, .eval = attention_eval, .kind = KIND_ATTENTION,
                 .read_attention = read_projecting_attention,
                 .purposes = {[1] = FOR_WEIGHT, [3] = FOR_LENGTHS, FOR_PAST_KEYS, FOR_BIAS}, .halves = HALVES_FLOAT16,
                 .attributes = "num_heads scale unidirectional mask_filter_value qkv_hidden_sizes do_rotary "
                               "rotary_embedding_dim past_present_share_buffer",
                 .flags = "unidirectional"),
    MICROSOFT_OP("PackedAttention", 1, {5, 6}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0, T_INT32, T_INT32, T_AS_0}, {T_AS_0},
                 .infer = attention_infer, .eval = attention_eval, .kind = KIND_ATTENTION,
                 .read_attention = read_packed_attention, .purposes = {[1] = FOR_WEIGHT, [4] = FOR_LENGTHS, FOR_BIAS},
                 .halves = HALVES_FLOAT16, .attributes = "num_heads scale qkv_hidden_sizes"),
    MICROSOFT_OP("PackedMultiHeadAttention", 1, {1, 7}, {1, 1},
                 {T_FLOAT, T_AS_0, T_AS_0, T_AS_0, T_INT32, T_INT32, T_FLOAT}, {T_AS_0}, .infer = attention_infer,
                 .eval = attention_eval, .kind = KIND_ATTENTION, .read_attention = read_packed_multi_head_attention,
                 .purposes = {[1] = FOR_KEYS, FOR_VALUES, [5] = FOR_LENGTHS, FOR_BIAS}, .halves = HALVES_FLOAT16,
                 .attributes = "num_heads scale mask_filter_value"),
    {0},
};
