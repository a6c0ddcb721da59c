/* Where the graph applies its mask to a result: to silence the padding, or to select it. */

#include "optimizer/analysis/flow.h"
#include "optimizer/padding/owners.h"

bool number_at_owner(Needs *needs, Element element, Owner owner, bool is_real, double *number)
{
    if (owner.list || element.value->type.constant || is_activation(needs->rw->flow, element.value))
        return false;
    Scores scores = needs->scores;
    scores.queries.row = owner.row;
    scores.key = owner.slot;
    return value_at_key(needs->rw, needs->arena, &scores, &needs->padding, element, is_real, number);
}

/* True if the node's result does not depend on this input, for an owner of that kind. */
static bool is_shut(Needs *needs, const Node *node, int input, Owner owner, bool is_real)
{
    Element result = any_element(node->outputs[0], OWN_LABELS), gate;
    Primitive primitive = node_primitive(node);
    bool is_logic =
        result.value->type.dtype == DTYPE_BOOL && (primitive == PRIMITIVE_MIN || primitive == PRIMITIVE_MAX);
    bool selects = primitive == PRIMITIVE_SELECT;
    double number;
    if (!(selects ? input > 0 : node->input_count == 2 && (primitive == PRIMITIVE_MUL || is_logic)) ||
        !element_of_input(&result, selects ? 0 : !input, &gate) ||
        !number_at_owner(needs, gate, owner, is_real, &number))
        return false;
    return (number == 0) == (selects ? input == 1 : primitive != PRIMITIVE_MAX);
}

static bool reads(const Node *node, const Value *value)
{
    return node_input(node, 0) == value || node_input(node, 1) == value;
}

/* As in y + mask * (x - y) and y - mask * y, which leave y at hidden tokens alone. */
static bool cancels_real_tokens(const Needs *needs, const Node *gate, int input)
{
    const Value *gated = gate->inputs[input];
    const Node *difference = node_primitive(gated->producer) == PRIMITIVE_SUB ? gated->producer : NULL;
    for (const Use *use = gate->outputs[0]->uses; use; use = use->next) {
        Primitive primitive = node_primitive(use->node);
        const Value *other = use->node->input_count == 2 ? use->node->inputs[!use->index] : NULL;
        if ((primitive == PRIMITIVE_ADD || primitive == PRIMITIVE_SUB) && owners_of(needs, other)->count &&
            ((difference && reads(difference, other)) || (primitive == PRIMITIVE_SUB && other == gated)))
            return true;
    }
    return false;
}

Fate fate_at_gate(Needs *needs, const Node *node, int input, Owner owner)
{
    if (is_shut(needs, node, input, owner, false))
        return cancels_real_tokens(needs, node, input) ? FATE_SELECTED : FATE_SILENCED;
    return is_shut(needs, node, input, owner, true) ? FATE_SELECTED : FATE_PASSES;
}

/* False unless the factor is summed along exactly one axis, of that size. */
static bool put_summed_index(const Value *factor, Dim summed, Dim size, Dependence *on)
{
    if (__builtin_popcount(on->combined) != 1)
        return false;
    int axis = __builtin_ctz(on->combined);
    on->index[axis] = summed;
    return dim_equal(value_dim(factor, axis), size);
}

bool is_weighed_by_zero(Needs *needs, const Node *node, int input, const Dependence *on, Owner owner)
{
    Value *other = node->input_count == 2 && is_product(node) ? node->inputs[!input] : NULL;
    if (!other || other->type.rank == RANK_UNKNOWN || !dtype_is_float(other->type.dtype))
        return false;
    Dependence own = *on, weights = node_dependence(node, 0, !input, any_element(node->outputs[0], OWN_LABELS).index);
    Dim size = value_dim(node->inputs[input], __builtin_ctz(on->combined));
    Dim summed = dim_index(needs->tracer.pool, SUMMED_LABEL, size);
    double number;
    return put_summed_index(node->inputs[input], summed, size, &own) &&
           put_summed_index(other, summed, size, &weights) &&
           number_at_owner(needs, element_of(other, weights.index), owner_at(owner, OWN_LABELS, own.index), false,
                           &number) &&
           number == 0;
}
