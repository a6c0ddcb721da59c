/* Where the graph applies its mask to a result: to silence the padding, or to select it. */

#include "optimizer/analysis/flow.h"
#include "optimizer/mask/declared.h"
#include "optimizer/padding/owners.h"

enum { SEARCH_BUDGET = 256 };

static bool number_if_padded(Needs *needs, const Padding *padding, Element element, Owner owner, double *number)
{
    if (owner.list || element.value->type.constant || is_activation(needs->rw->flow, element.value))
        return false;
    Scores scores = needs->scores;
    scores.queries.row = owner.row;
    scores.key = owner.slot;
    return value_at_padding(needs->rw, needs->arena, &scores, padding, element, number);
}

bool number_at_owner(Needs *needs, Element element, Owner owner, double *number)
{
    return number_if_padded(needs, &needs->padding, element, owner, number);
}

/* The input that may shut another out: a factor, a condition, or the other side of an And or an Or. -1 if none may. */
static int gate_input(const Node *node, int input)
{
    Primitive primitive = node_primitive(node);
    bool is_logic =
        node->outputs[0]->type.dtype == DTYPE_BOOL && (primitive == PRIMITIVE_MIN || primitive == PRIMITIVE_MAX);
    if (primitive == PRIMITIVE_SELECT)
        return input > 0 ? 0 : -1;
    return node->input_count == 2 && (primitive == PRIMITIVE_MUL || is_logic) ? !input : -1;
}

static bool shuts(const Node *node, int input, double gate)
{
    Primitive primitive = node_primitive(node);
    return (gate == 0) == (primitive == PRIMITIVE_SELECT ? input == 1 : primitive != PRIMITIVE_MAX);
}

/* True if it is made from the mask's own flags, and not from a count of them. */
static bool is_made_from_flags(const Needs *needs, const Value *value, int *budget)
{
    const Node *node = value->producer;
    if (value == needs->padding.source || (value->is_input && is_mask_input(needs->rw, value)))
        return true;
    if (!node || is_activation(needs->rw->flow, value) || --*budget < 0 ||
        !(node_has_trait(node, OP_ELEMENTWISE) || node_kind(node) == KIND_MOVER))
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && node_purpose(node, i) != FOR_INDICES &&
            is_made_from_flags(needs, node->inputs[i], budget))
            return true;
    return false;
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

/* A gate of flags that is not shown to let real tokens through may be one that selects the hidden ones. */
Fate fate_at_gate(Needs *needs, const Node *node, int input, Owner owner)
{
    Element result = any_element(node->outputs[0], OWN_LABELS), gate;
    int place = gate_input(node, input);
    if (place < 0 || !is_made_from_flags(needs, node->inputs[place], &(int){SEARCH_BUDGET}))
        return FATE_PASSES;
    double number;
    if (!element_of_input(&result, place, &gate) || cancels_real_tokens(needs, node, input))
        return FATE_SELECTED;
    if (number_at_owner(needs, gate, owner, &number) && shuts(node, input, number))
        return FATE_SILENCED;
    if (!needs->padding.is_declared)
        return FATE_PASSES;
    /* Another test of the same mask. What it puts at padded places must stay, though it is not sure to put it there. */
    Padding binary = as_binary(&needs->padding);
    if (number_if_padded(needs, &binary, gate, owner, &number) && shuts(node, input, number))
        return FATE_READ;
    if (!value_if_all_are(needs->rw, &needs->tracer, gate, true, &number))
        return FATE_READ;
    return shuts(node, input, number) ? FATE_SELECTED : FATE_PASSES;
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
           number_at_owner(needs, element_of(other, weights.index), owner_at(owner, OWN_LABELS, own.index), &number) &&
           number == 0;
}
