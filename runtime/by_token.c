#include "runtime/by_token.h"

#include "ops/microsoft/experts.h"

/* The sizes here may rest on assumptions, so only the axes count. */
InputUse use_of_input(const Node *node, int input)
{
    const Value *value = node->inputs[input], *result = node->outputs[0];
    int rank = value->type.rank;
    if (node->op->traits & OP_ELEMENTWISE)
        return rank == 0 || rank == 1 ? INPUT_SHARED : INPUT_BY_TOKEN;
    static const char any_token = 0;
    Dim index[MAX_RANK] = {0}, token = dim_number(node->graph->model->dims, &any_token);
    index[result->type.rank - 2] = token;
    Dependence on = node_dependence(node, 0, input, index);
    InputUse use = INPUT_SHARED;
    for (int axis = 0; axis < rank && use != INPUT_MIXED; axis++)
        if (!(on.combined >> axis & 1) && dim_mentions(on.index[axis], dim_atom(token)))
            use = axis == rank - 2 ? INPUT_BY_TOKEN : INPUT_MIXED;
    return use;
}

bool works_by_token(const Node *node)
{
    if (node->op->traits & (OP_RANDOM | OP_ELEMENTWISE))
        return !(node->op->traits & OP_RANDOM);
    int rank = node_output(node, 0) && node_input(node, 0) ? node->inputs[0]->type.rank : RANK_UNKNOWN;
    if (rank < 2 || node->outputs[0]->type.rank != rank || !node_spares_leading_axes(node, rank - 1) ||
        node->op->traits & OP_ROUNDS_BY_RANGE)
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] &&
            (i == 0 ? use_of_input(node, i) != INPUT_BY_TOKEN : use_of_input(node, i) == INPUT_MIXED))
            return false;
    return true;
}

bool routes_tokens(const Node *node)
{
    return node_has_experts(node) && node_output(node, 0) && node->outputs[0]->type.rank >= 2;
}

bool has_same_tokens(const Value *a, const Value *b)
{
    bool is_same = a->type.rank == b->type.rank && a->type.rank > 0;
    for (int axis = 0; is_same && axis < a->type.rank - 1; axis++)
        is_same = dim_equal(value_dim(a, axis), value_dim(b, axis));
    return is_same;
}
