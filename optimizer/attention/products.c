/* Products of two activations: their operands' elements, and the one that makes a block's scores. */

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"

enum { MAX_PATH_STEPS = 24, SEARCH_BUDGET = 200 };

bool is_plain_product(const Node *node)
{
    bool is_fused = node_is_microsoft(node, "FusedMatMul") && !node_int(node, "transBatchA", 0) &&
                    !node_int(node, "transBatchB", 0);
    return (is_fused || node_is(node, "MatMul")) && node->op && node->inputs[0]->type.rank >= 2 &&
           node->inputs[1]->type.rank >= 2 && node->outputs[0]->type.rank >= 2;
}

Dim product_inner_size(const Node *product)
{
    return value_dim(product->inputs[0], node_int(product, "transA", 0) ? -2 : -1);
}

bool product_operand(const Element *result, int operand, Dim inner, Element *element)
{
    const Node *product = result->value->producer;
    int rank = result->value->type.rank;
    Element full = *result;
    Dim outer = result->index[operand ? rank - 1 : rank - 2];
    bool inner_is_last = (operand == 0) == !node_int(product, operand ? "transB" : "transA", 0);
    full.index[rank - 2] = inner_is_last ? outer : inner;
    full.index[rank - 1] = inner_is_last ? inner : outer;
    Value *matrices = product->inputs[operand];
    /* A leading size that is neither 1 nor the result's may turn out to be either. */
    for (int back = 3; back <= matrices->type.rank && back <= rank; back++)
        if (!dim_equal(value_dim(matrices, -back), value_dim(result->value, -back)))
            full.index[rank - back] = dim_mod(full.index[rank - back], value_dim(matrices, -back));
    return element_broadcast(matrices, rank, full.index, element);
}

static bool may_carry_scores(const Node *node, int input)
{
    Primitive primitive = node_has_trait(node, OP_ELEMENTWISE) ? node_primitive(node) : PRIMITIVE_NONE;
    switch (primitive) {
    case PRIMITIVE_SELECT:
        return input > 0;
    case PRIMITIVE_ADD:
    case PRIMITIVE_SUB:
    case PRIMITIVE_MUL:
    case PRIMITIVE_MIN:
    case PRIMITIVE_MAX:
        return true;
    case PRIMITIVE_DIV:
    case PRIMITIVE_NEGATE:
    case PRIMITIVE_TANH:
    case PRIMITIVE_CLIP:
        return input == 0;
    default:
        return node_is(node, "Concat") ||
               (input == 0 && (is_layout(node) || is_float_cast(node) || node_is(node, "Pad")));
    }
}

typedef struct {
    const Flow *flow;
    int budget;
    const Node *product;
} Search;

/* The product at most `steps` nodes up. */
static bool search_up(Search *search, const Value *value, int steps)
{
    const Node *node = value->producer;
    if (!node || !node->op || provenance_of(search->flow, value) == FROM_SIDE_DATA || --search->budget < 0)
        return false;
    if (is_plain_product(node) && provenance_of(search->flow, node->inputs[0]) != FROM_SIDE_DATA &&
        provenance_of(search->flow, node->inputs[1]) != FROM_SIDE_DATA) {
        search->product = node;
        return true;
    }
    for (int i = 0; i < node->input_count && steps; i++)
        if (node->inputs[i] && may_carry_scores(node, i) && search_up(search, node->inputs[i], steps - 1))
            return true;
    return false;
}

/* The nearest, since a bias may come from a product too. */
const Node *score_product(const Flow *flow, const Value *scores)
{
    Search search = {flow};
    for (int steps = 0; steps <= MAX_PATH_STEPS && !search.product; steps++) {
        search.budget = SEARCH_BUDGET;
        search_up(&search, scores, steps);
    }
    return search.product;
}
