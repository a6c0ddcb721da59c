/* MultiHeadAttention and the standard Attention, which take whatever they have no option for as a bias. */

#include "ops/attention/attention.h"
#include "optimizer/attention/lower.h"

/* Keys and values that are stored by head, as those kept from an encoder are, need no copy by token. */
static bool is_stored_by_head(const Block *block, const Operand *operand, int64_t size)
{
    const TokenLayout *layout = &operand->columns.layout;
    return !operand->is_rotated && !operand->present && layout->inner == size && layout->width > size &&
           operand->columns.count == layout->width && columns_are_run(&operand->columns, 0) &&
           layout->source->type.dtype == block->dtype;
}

static Value *build_by_head(Builder *build, const Operand *operand)
{
    const TokenLayout *layout = &operand->columns.layout;
    return build_reshape(
        build, layout->source,
        DIMS(layout->batch, dim_of(layout->width / layout->inner), layout->length, dim_of(layout->inner)));
}

static Value *build_window_alone(Builder *build, const Block *block)
{
    Value *positions = build_range(build, dim_of(0), block->core.scores.key_count);
    return build_window_bias(build, build_unsqueeze(build, positions, INTS(0)), block->mask.both_sides, block->dtype);
}

/* A sink is a last key of zeros with a value of zeros, whose score comes from the bias. Returns the whole bias. */
static Value *add_sink_as_key(Rewrite *rw, const Block *block, Inputs *in)
{
    enum { KEY_AXIS = 3 };
    Builder *build = rw->build;
    const Scores *scores = &block->core.scores;
    Value *one_token = build_ints(build, INTS(0, 0, 0, 0, 1, 0));
    in->key = BUILD(build, "Pad", in->key, one_token);
    in->value = BUILD(build, "Pad", in->value, one_token);
    Value *sink = build_sink(rw, block), *bias = build_block_bias(rw, block, BIAS_PADDING | BIAS_CAUSAL | BIAS_WINDOW);
    bias = bias ? bias : build_whole_bias(build, scores, build_scalar(build, block->dtype, 0));
    if (build->status != OK)
        return bias;
    Dim shape[] = {scores->queries.batch, dim_of(scores->queries.heads), scores->queries.length, scores->key_count};
    for (int axis = 0; axis < 2; axis++)
        if (dim_is(value_dim(bias, axis), 1) && dim_is(value_dim(sink, axis), 1))
            shape[axis] = dim_of(1);
    bias = build_expand(build, bias, COUNT_OF(shape), shape);
    shape[KEY_AXIS] = dim_of(1);
    return build_concat(build, KEY_AXIS, VALUES(bias, build_expand(build, sink, COUNT_OF(shape), shape)));
}

static void note_window(Rewrite *rw, Node *node, const char *key, Window window)
{
    property_set(rw->model->arena, &node->metadata, key,
                 arena_printf(rw->model->arena, "%lld,%lld", (long long)window.before, (long long)window.after));
}

Node *lower_to_multi_head(Rewrite *rw, const Block *block)
{
    Builder *build = rw->build;
    const Frame *frame = &block->core.scores.queries;
    const Operands *operands = &block->operands;
    Inputs in = build_inputs(rw, block, 0);
    bool has_sink = block->core.sink.at.value != NULL;
    if (frame->size == block->core.value_size && !has_sink && !block->core.on_values.count &&
        is_stored_by_head(block, &operands->key, frame->size) &&
        is_stored_by_head(block, &operands->value, frame->size)) {
        in.key = build_by_head(build, &operands->key);
        in.value = build_by_head(build, &operands->value);
    }
    bool has_band = block->mask.window || (block->mask.causal && !dim_is(frame->length, 1));
    /* onnx-run drops a bias that holds the band alone. ONNX Runtime is faster with one bias for all. */
    bool band_is_apart = has_band && !has_sink && !block->mask.residual.count && rw->options->target == TARGET_BUNDLED;
    bool pads_by_bias = has_sink || (has_band && !band_is_apart);
    unsigned parts = (has_band ? BIAS_CAUSAL | BIAS_WINDOW : 0) | (pads_by_bias ? BIAS_PADDING : 0);
    Value *bias = has_sink                        ? add_sink_as_key(rw, block, &in)
                  : block->mask.both_sides.is_all ? build_window_alone(build, block)
                                                  : build_block_bias(rw, block, parts);
    float hidden_score = 0;
    Value *real = pads_by_bias || !block->mask.padding.source ? NULL : build_shown_keys(rw, block, &hidden_score);
    Value *key_mask = real ? build_cast(build, real, DTYPE_INT32) : NULL;
    Node *node = build_begin(build, DOMAIN_MICROSOFT, "MultiHeadAttention",
                             VALUES(in.query, in.key, in.value, NULL, key_mask, bias, in.past_key, in.past_value));
    node_set_int(node, "num_heads", frame->heads);
    node_set_float(node, "scale", (float)operands->scale);
    if (key_mask)
        node_set_float(node, "mask_filter_value", hidden_score);
    if (block->mask.both_sides.is_all)
        note_window(rw, node, BIAS_IS_WINDOW_KEY, block->mask.both_sides);
    else if (has_band && !has_sink)
        note_window(rw, node, band_is_apart ? BIAS_IS_WINDOW_KEY : BIAS_HAS_WINDOW_KEY,
                    (Window){block->mask.window ? block->mask.window - 1 : INT32_MAX, 0});
    build_end(build, node, in.past_key ? 3 : 1);
    return node;
}

Node *lower_to_standard(Rewrite *rw, const Block *block)
{
    Builder *build = rw->build;
    const Scores *scores = &block->core.scores;
    Inputs in = build_inputs(rw, block, 0);
    /* Without a past input, is_causal lines the queries up with the first keys, not the last. */
    bool has_sink = block->core.sink.at.value != NULL;
    bool is_causal =
        block->mask.causal && !has_sink && (in.past_key || dim_equal(scores->key_count, scores->queries.length));
    Value *bias = has_sink ? add_sink_as_key(rw, block, &in)
                           : build_block_bias(rw, block, BIAS_PADDING | BIAS_WINDOW | (is_causal ? 0 : BIAS_CAUSAL));
    Node *node = build_begin(build, DOMAIN_ONNX, "Attention",
                             VALUES(in.query, in.key, in.value, bias, in.past_key, in.past_value));
    node_set_int(node, "q_num_heads", scores->queries.heads);
    node_set_int(node, "kv_num_heads", block->operands.kv_heads);
    node_set_float(node, "scale", (float)block->operands.scale);
    if (is_causal)
        node_set_int(node, "is_causal", 1);
    if (block->core.softcap) {
        node_set_float(node, "softcap", (float)block->core.softcap);
        report_needs_onnxruntime(rw, "1.30"); /* earlier ones cap the mask too */
    }
    build_end(build, node, in.past_key ? 3 : 1);
    return node;
}
