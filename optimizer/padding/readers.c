/* Which readers of a sequence are indifferent to what it holds at padded positions. */

#include "ops/op.h"
#include "optimizer/padding/region.h"

#include <string.h>

enum { FIRST_INNER_LABEL = 200, MAX_MOVES = 8 };

static Dim any_index(const Value *value, int axis)
{
    return dim_index(value->graph->model->dims, FIRST_INNER_LABEL + axis, value_dim(value, axis));
}

static Element any_element(Value *value)
{
    Element element = {value};
    for (int axis = 0; axis < value->type.rank; axis++)
        element.index[axis] = any_index(value, axis);
    return element;
}

Element element_of_token(const Scores *scores, Value *value, int token_axes, bool length_first)
{
    Element element = any_element(value);
    Dim outer = length_first ? scores->key : scores->queries.row,
        inner = length_first ? scores->queries.row : scores->key;
    if (token_axes == 1)
        outer = dim_add(dim_mul(outer, length_first ? scores->queries.batch : scores->key_count), inner);
    else
        element.index[1] = inner;
    element.index[0] = outer;
    return element;
}

bool silences_padding(Rewrite *rw, const Scores *scores, const Padding *padding, const Element *result, int input)
{
    const Node *node = result->value->producer;
    bool is_where = node_is(node, "Where");
    Element other;
    double value;
    if (!(is_where ? input > 0 : node_is(node, "Mul")) || !element_of_input(result, is_where ? 0 : !input, &other) ||
        !value_at_padding(rw, scores, padding, other, &value))
        return false;
    return (value == 0) == (!is_where || input == 1);
}

static bool only_moves_to_outputs(const Use *use, int moves)
{
    if (use_is_graph_output(use))
        return !use->node->graph->owner;
    if (!moves || use->index != 0 || !is_layout(use->node))
        return false;
    for (int i = 0; i < use->node->output_count; i++)
        for (const Use *next = use->node->outputs[i] ? use->node->outputs[i]->uses : NULL; next; next = next->next)
            if (!only_moves_to_outputs(next, moves - 1))
                return false;
    return true;
}

/* Like a pooler's first token. The contract leaves the result unspecified if that position is padding. */
static bool picks_one_position(const Region *region, const Node *node, const Tokens *tokens)
{
    const Value *result = node_output(node, 0);
    int length_axis = tokens->token_axes == 2 && !tokens->length_first;
    if (!result || result->type.rank == RANK_UNKNOWN ||
        !dim_equal(dim_mul(type_count(&result->type), region->scores.key_count), type_count(&tokens->type)))
        return false;
    if (node_is(node, "Gather") || node_is(node, "GatherElements"))
        return axis_attribute(node, 0, tokens->type.rank) == length_axis;
    if (node_is(node, "Slice"))
        return tokens->token_axes == 2 && dim_is(value_dim(result, length_axis), 1);
    return node_is(node, "GatherND") &&
           dim_is(value_dim(node->inputs[1], -1), tokens->token_axes - node_int(node, "batch_dims", 0));
}

/* Mean pooling written as mask @ tokens. */
static bool weighs_by_mask(const Region *region, const Use *use, const Tokens *tokens)
{
    Value *weights = use->node->inputs[0];
    if (!node_is(use->node, "MatMul") || use->index != 1 || tokens->token_axes != 2 || tokens->length_first ||
        tokens->type.rank != 3 || weights->type.rank != 3 ||
        !dim_equal(value_dim(weights, 0), region->scores.queries.batch))
        return false;
    Element weight = {weights, {region->scores.queries.row, any_index(weights, 1), region->scores.key}};
    double value;
    return value_at_padding(region->rw, &region->scores, &region->padding, weight, &value) && value == 0;
}

bool ignores_padding(const Region *region, const Use *use, const Tokens *tokens)
{
    const Node *node = use->node;
    if (node->graph != region->rw->graph)
        return false;
    bool is_declared = region->padding.is_declared;
    if ((is_declared && only_moves_to_outputs(use, MAX_MOVES)) || (node->op && node->op->traits & OP_READS_SHAPE))
        return true;
    if (table_get_pointer(&region->blocks, node))
        return (use->index == 1 || use->index == 2) && tokens->type.rank == 3 && !tokens->length_first;
    if (!is_declared || use->index != 0 || !node->op || !picks_one_position(region, node, tokens))
        return node->op && weighs_by_mask(region, use, tokens);
    report_assumption(region->rw,
                      "What is picked from a padded position, as by a pooler under left padding, is unspecified. "
                      "--skip padding keeps it.");
    return true;
}

/* The axis along which a node combines the elements of its first input, -1 for none, or MAX_RANK for all. */
static int combined_axis(const Node *node)
{
    int rank = node->inputs[0]->type.rank;
    double axis;
    if (strncmp(node->op_type, "Reduce", strlen("Reduce")) == 0)
        return reduced_axis(node) < 0 ? MAX_RANK : reduced_axis(node);
    if (node_is(node, "CumSum") && value_scalar(node_input(node, 1), &axis) && axis >= -rank && axis < rank)
        return (int)(axis < 0 ? axis + rank : axis);
    if (node_is(node, "Conv") || strstr(node->op_type, "Pool"))
        return rank - 1;
    return node_is(node, "LSTM") || node_is(node, "GRU") || node_is(node, "RNN") ? (int)node_int(node, "layout", 0)
                                                                                 : -1;
}

static bool is_masked(Rewrite *rw, const Scores *scores, const Padding *padding, Value *value)
{
    while (is_layout(value->producer) || is_float_cast(value->producer))
        value = value->producer->inputs[0];
    if (!value->producer || value->type.rank < 2 || !dim_equal(value_dim(value, 1), scores->queries.length))
        return false;
    Element result = element_of_token(scores, value, 2, false);
    result.index[1] = dim_sub(scores->key, dim_sub(scores->key_count, scores->queries.length));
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
    if (result &&
        (node_is(node, "Slice") || node_is(node, "Gather") || strncmp(node->op_type, "Reduce", strlen("Reduce")) == 0))
        return leaves_its_row(input, result, frame);
    if (result && node_is(node, "Reshape"))
        return reshape_splits_tokens(input, result, length);
    return result && (node_is(node, "Concat") || node_is(node, "Pad")) && shifts_tokens(input, result, length);
}

static bool mixes_positions(Rewrite *rw, const Scores *scores, const Padding *padding, const Node *node)
{
    Value *input = node->inputs[0];
    int axis = input->type.rank > 0 ? combined_axis(node) : -1;
    bool along_positions = false;
    for (int i = 0; i < input->type.rank; i++)
        along_positions |= (axis == i || axis == MAX_RANK) && dim_equal(value_dim(input, i), scores->queries.length);
    /* The row maximum of a Softmax runs along keys, which attention masks itself. */
    bool is_of_scores = input->type.rank >= 4 && axis == input->type.rank - 1;
    return along_positions && !is_of_scores && !is_masked(rw, scores, padding, input);
}

const Node *find_position_mixer(Rewrite *rw, const Value *start, const Scores *scores, const Padding *padding)
{
    Table reached = {rw->scratch};
    *table_slot_pointer(&reached, start->producer) = rw;
    for (const Node *node = start->producer->next; node; node = node->next) {
        for (int i = 0; i < node->input_count && !(node->op && node->op->traits & OP_READS_SHAPE); i++) {
            if (!node->inputs[i] || !table_get_pointer(&reached, node->inputs[i]->producer))
                continue;
            if (dtype_is_float(node->inputs[i]->type.dtype) &&
                (moves_between_tokens(node, node->inputs[i], &scores->queries) ||
                 (i == 0 && mixes_positions(rw, scores, padding, node))))
                return node;
            *table_slot_pointer(&reached, node) = rw;
        }
    }
    return NULL;
}
