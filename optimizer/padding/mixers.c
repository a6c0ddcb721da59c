/* Finds what carries a decoder's padded positions into real ones. A node does unless it is known not to. */

#include "ops/op.h"
#include "optimizer/analysis/flow.h"
#include "optimizer/padding/region.h"

typedef struct {
    int first, end;
} Axes;

typedef struct {
    Rewrite *rw;
    const Scores *scores;
    const Padding *padding;
    Table reached, of_scores; /* by node: computed from the start, and from an attention's scores */
} Search;

/* Each result comes from one element of an input. moves_between_tokens() asks whether that is another token's. */
static bool keeps_elements_apart(const Node *node)
{
    return node->op->traits & OP_ELEMENTWISE || is_layout(node) ||
           IS_ONE_OF(node, "Concat", "Split", "Slice", "Pad", "Tile", "Expand", "Trilu", "Compress", "Gather",
                     "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND", "TensorScatter", "Cast",
                     "CastLike", "Clip", "Dropout", "BiasGelu", "FastGelu", "QuantizeLinear", "DequantizeLinear",
                     "DynamicQuantizeLinear", "BatchNormalization");
}

static Axes one_axis(int axis)
{
    return (Axes){axis, axis + 1};
}

/* The axes along which a node may combine the elements of an input. */
static Axes combined_axes(const Node *node, int input)
{
    int rank = node->inputs[input]->type.rank;
    Axes none = {0, 0}, all = {0, rank};
    if (!node->op)
        return all;
    if (keeps_elements_apart(node) || node_kind(node) == KIND_ATTENTION || IS_ONE_OF(node, "RotaryEmbedding"))
        return none;
    if (is_product(node) && !IS_ONE_OF(node, "Einsum")) {
        bool is_last = (input == 0) != node_int(node, input ? "transB" : "transA", 0);
        return input > 1 && IS_ONE_OF(node, "Gemm", "FusedGemm") ? none
                                                                 : one_axis(rank - (is_last || rank == 1 ? 1 : 2));
    }
    if ((is_reduction(node) || IS_ONE_OF(node, "CumSum", "CumProd")) && reduced_axis(node) >= 0)
        return one_axis(reduced_axis(node));
    if (IS_ONE_OF(node, "Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization", "GeGLU", "SwiGLU"))
        return one_axis(axis_attribute(node, -1, rank));
    if (IS_ONE_OF(node, "ArgMax", "ArgMin"))
        return one_axis(axis_attribute(node, 0, rank));
    if (IS_ONE_OF(node, "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization",
                  "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
        return (Axes){axis_attribute(node, -1, rank), rank};
    return all;
}

static bool counts_tokens(Dim size, const Frame *frame)
{
    return dim_equal(size, frame->length) || dim_equal(size, dim_mul(frame->batch, frame->length));
}

static bool runs_along_tokens(const Value *value, Axes axes, const Frame *frame)
{
    if (value->type.rank == RANK_UNKNOWN)
        return true;
    bool inside = false, outside = false;
    for (int axis = 0; axis < value->type.rank; axis++)
        *(axis >= axes.first && axis < axes.end ? &inside : &outside) |= counts_tokens(value_dim(value, axis), frame);
    /* A fixed length may equal the number of channels by chance. Those come last, or in transposed keys just before. */
    int channels_from = value->type.rank - (value->type.rank > 3 ? 2 : 1);
    return inside && !(outside && dim_is_constant(frame->length) && axes.first >= channels_from);
}

/* Which of the queries stands at the scores' key. */
static Dim query_at_key(const Scores *scores)
{
    return dim_sub(scores->key, dim_sub(scores->key_count, scores->queries.length));
}

static bool is_masked(Rewrite *rw, const Scores *scores, const Padding *padding, Value *value)
{
    while (is_layout(value->producer) || is_float_cast(value->producer))
        value = value->producer->inputs[0];
    if (!value->producer || value->type.rank < 2 || !dim_equal(value_dim(value, 1), scores->queries.length))
        return false;
    Element result = element_of_token(scores, value, 2, false);
    result.index[1] = query_at_key(scores);
    for (int input = 0; input < value->producer->input_count; input++)
        if (silences_padding(rw, scores, padding, &result, input))
            return true;
    return false;
}

/* A Reshape keeps tokens whole if as many elements lie before their axis as did, or it merges that axis away. */
static bool reshape_splits_tokens(const Value *input, const Value *result, Dim length)
{
    bool both_have_axis = false;
    for (int i = 0; i < input->type.rank; i++) {
        for (int j = 0; j < result->type.rank; j++) {
            if (!dim_equal(value_dim(input, i), length) || !dim_equal(value_dim(result, j), length))
                continue;
            if (dim_equal(dim_resolve(dim_product(i, input->type.dims)),
                          dim_resolve(dim_product(j, result->type.dims))))
                return false;
            both_have_axis = true;
        }
    }
    return both_have_axis;
}

/* As when each token is joined with the one before it. */
static bool shifts_tokens(const Value *input, const Value *result, Dim length)
{
    for (int axis = 0; input->type.rank == result->type.rank && axis < input->type.rank; axis++)
        if (!dim_is_constant(length) && dim_equal(value_dim(result, axis), length) &&
            !dim_equal(value_dim(input, axis), length))
            return true;
    return false;
}

/* One row's padded positions would meet another row's real ones. */
static bool leaves_its_row(const Value *input, const Value *result, const Frame *frame)
{
    return input->type.rank == 3 && dim_equal(value_dim(input, 0), frame->batch) &&
           dim_equal(value_dim(input, 1), frame->length) && result->type.rank >= 2 &&
           dim_equal(value_dim(result, -2), frame->length) && !dim_equal(value_dim(result, 0), frame->batch) &&
           !dim_is(frame->batch, 1);
}

static bool moves_between_tokens(const Node *node, const Value *input, const Frame *frame)
{
    Dim length = frame->length;
    const Value *result = node_output(node, 0);
    if (result && (node_is(node, "Slice") || node_is(node, "Gather") || is_reduction(node)))
        return leaves_its_row(input, result, frame);
    if (result && node_is(node, "Reshape"))
        return reshape_splits_tokens(input, result, length);
    return result && (node_is(node, "Concat") || node_is(node, "Pad")) && shifts_tokens(input, result, length);
}

static bool comes_from(const Table *nodes, const Value *value)
{
    return value && table_get_pointer(nodes, value->producer);
}

static bool reads_scores(const Search *search, const Node *node)
{
    for (int i = 0; i < node->input_count; i++)
        if (comes_from(&search->of_scores, node->inputs[i]))
            return true;
    return false;
}

/* Queries times keys. */
static bool makes_scores(const Search *search, const Node *node)
{
    return comes_from(&search->reached, node->inputs[0]) && comes_from(&search->reached, node_input(node, 1));
}

static bool ends_in_channels(const Value *value, const Scores *scores)
{
    if (!value || value->type.rank < 1)
        return true;
    Dim last = value_dim(value, -1);
    return dim_is_constant(last) && !dim_is(last, 1) && !dim_equal(last, scores->queries.length) &&
           !dim_equal(last, scores->key_count);
}

static bool mixes_positions(const Search *search, const Node *node, int index)
{
    Value *input = node->inputs[index];
    const Frame *frame = &search->scores->queries;
    if (moves_between_tokens(node, input, frame))
        return true;
    Axes axes = combined_axes(node, index);
    /* An attention that is not fused yet runs along its keys, and masks them itself. */
    return axes.first != axes.end && runs_along_tokens(input, axes, frame) &&
           !(node->op && reads_scores(search, node)) &&
           !is_masked(search->rw, search->scores, search->padding, input) &&
           !(index == 1 &&
             weighs_by_mask(search->rw, search->scores, search->padding, node, query_at_key(search->scores)));
}

static const Node *find_reader_in_subgraph(const Search *search, const Node *node)
{
    for (int i = 0; i < node->output_count; i++) {
        const Value *value = node->outputs[i];
        for (const Use *use = value ? value->uses : NULL; use; use = use->next)
            if (use->node->graph != node->graph && !(use->node->op && use->node->op->traits & OP_READS_SHAPE) &&
                dtype_is_float(value->type.dtype) &&
                runs_along_tokens(value, (Axes){0, MAX_RANK}, &search->scores->queries))
                return use->node;
    }
    return NULL;
}

const Node *find_position_mixer(Rewrite *rw, const Value *start, const Scores *scores, const Padding *padding)
{
    Search search = {rw, scores, padding, {rw->scratch}, {rw->scratch}};
    *table_slot_pointer(&search.reached, start->producer) = rw;
    for (const Node *node = start->producer->next; node; node = node->next) {
        int reached_inputs = 0;
        for (int i = 0; i < node->input_count && !(node->op && node->op->traits & OP_READS_SHAPE); i++) {
            if (!comes_from(&search.reached, node->inputs[i]))
                continue;
            if (dtype_is_float(node->inputs[i]->type.dtype) && mixes_positions(&search, node, i))
                return node;
            reached_inputs++;
        }
        if (reached_inputs == 0)
            continue;
        *table_slot_pointer(&search.reached, node) = rw;
        bool has_scores = reads_scores(&search, node);
        if ((is_product(node) ? !has_scores && makes_scores(&search, node) : has_scores) &&
            !ends_in_channels(node_output(node, 0), scores))
            *table_slot_pointer(&search.of_scores, node) = rw;
        const Node *reader = find_reader_in_subgraph(&search, node);
        if (reader)
            return reader;
    }
    return NULL;
}
