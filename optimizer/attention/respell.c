#include "optimizer/attention/respell.h"

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"

/* exp(x) / sum(exp(x)), or exp(x) * (1 / sum(exp(x))) */
static Value *as_softmax(Builder *build, const Node *node)
{
    for (int top = 0; top < (node_is(node, "Mul") ? 2 : node_is(node, "Div")); top++) {
        const Node *exp = value_made_by(node->inputs[top], "Exp"),
                   *inverse = value_made_by(node->inputs[!top], "Reciprocal");
        const Node *sum = value_made_by(node_is(node, "Div") ? node->inputs[1]
                                        : inverse            ? inverse->inputs[0]
                                                             : NULL,
                                        "ReduceSum");
        if (exp && sum && sum->inputs[0] == exp->outputs[0] && node_int(sum, "keepdims", 1) && reduced_axis(sum) >= 0)
            return build_on_axis(build, "Softmax", reduced_axis(sum), VALUES(exp->inputs[0]));
    }
    return NULL;
}

static bool multiplies_activations(const Flow *flow, const Node *node)
{
    return node_is(node, "MatMul") && is_plain_product(node) && is_activation(flow, node->inputs[0]) &&
           is_activation(flow, node->inputs[1]);
}

/* Such as a temperature for each head. */
static Value *with_factor_on_queries(Rewrite *rw, const Node *node)
{
    for (int side = 0; side < (node_is(node, "Mul") ? 2 : node_is(node, "Div")); side++) {
        Value *scores = node->inputs[side], *factor = node->inputs[!side];
        if (!multiplies_activations(rw->flow, scores->producer) || value_only_reader(scores) != node ||
            factor->type.rank < 2 || !dim_is(value_dim(factor, -1), 1) || dim_is(type_count(&factor->type), 1) ||
            !type_same_shape(&scores->type, &node->outputs[0]->type))
            continue;
        Value *queries = BUILD(rw->build, node->op_type, scores->producer->inputs[0], factor);
        return BUILD(rw->build, "MatMul", queries, scores->producer->inputs[1]);
    }
    return NULL;
}

static Value *build_matrix_transpose(Builder *build, Value *value)
{
    int64_t permutation[MAX_RANK];
    int rank = value->type.rank;
    for (int axis = 0; axis < rank; axis++)
        permutation[axis] = axis < rank - 2 ? axis : 2 * rank - 3 - axis;
    return build_transpose(build, value, rank, permutation);
}

static Value *with_weights_on_the_left(Rewrite *rw, const Node *node)
{
    if (!multiplies_activations(rw->flow, node))
        return NULL;
    const Node *source = node->inputs[1]->producer;
    while (is_layout(source) || is_float_cast(source))
        source = source->inputs[0]->producer;
    if (!node_is(source, "Softmax") || !score_product(rw->flow, source->inputs[0]))
        return NULL;
    Value *weights = build_matrix_transpose(rw->build, node->inputs[1]);
    Value *product = BUILD(rw->build, "MatMul", weights, build_matrix_transpose(rw->build, node->inputs[0]));
    return build_matrix_transpose(rw->build, product);
}

Status respell_attention(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        if (!node->op || !(node_is(node, "Mul") || node_is(node, "Div") || node_is(node, "MatMul")))
            continue;
        rewrite_at(rw, node);
        Value *result = as_softmax(rw->build, node);
        result = result ? result : with_factor_on_queries(rw, node);
        result = result ? result : with_weights_on_the_left(rw, node);
        if (result)
            value_replace(node->outputs[0], result);
    }
    return OK;
}
