/* Which readers of a sequence are indifferent to what it holds at padded positions. */

#include "ops/op.h"
#include "optimizer/padding/region.h"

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

bool weighs_by_mask(Rewrite *rw, const Scores *scores, const Padding *padding, const Node *node, Dim position)
{
    Value *weights = node->inputs[0];
    if (!node_is(node, "MatMul") || weights->type.rank != 3 || node->inputs[1]->type.rank != 3 ||
        !dim_equal(value_dim(weights, 0), scores->queries.batch))
        return false;
    Element weight = {weights, {scores->queries.row, any_index(weights, 1), position}};
    double value;
    return value_at_padding(rw, scores, padding, weight, &value) && value == 0;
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
        return node->op && use->index == 1 && tokens->token_axes == 2 && !tokens->length_first &&
               weighs_by_mask(region->rw, &region->scores, &region->padding, node, region->scores.key);
    report_assumption(region->rw,
                      "What is picked from a padded position, as by a pooler under left padding, is unspecified. "
                      "--skip padding keeps it.");
    return true;
}
