#include "optimizer/analysis/element.h"

#include "ops/op.h"

Element element_of(Value *value, const Dim *index)
{
    Element element = {value};
    for (int i = 0; i < value->type.rank; i++)
        element.index[i] = index[i];
    return element;
}

Element any_element_of(Value *value)
{
    enum { FIRST_LABEL = 150 };
    Element element = {value};
    for (int axis = 0; axis < value->type.rank; axis++)
        element.index[axis] = dim_index(value->graph->model->dims, FIRST_LABEL + axis, value_dim(value, axis));
    return element;
}

Element element_at_offset(Value *value, Dim offset)
{
    Element element = {value};
    for (int i = value->type.rank - 1; i >= 0; i--) {
        element.index[i] = i ? dim_mod(offset, value_dim(value, i)) : offset;
        offset = dim_div(offset, value_dim(value, i));
    }
    return element;
}

bool element_broadcast(Value *operand, int rank, const Dim *index, Element *element)
{
    if (!operand || operand->type.rank == RANK_UNKNOWN || operand->type.rank > rank)
        return false;
    *element = (Element){operand};
    for (int i = 0; i < operand->type.rank; i++)
        if (!dim_is(value_dim(operand, i), 1))
            element->index[i] = index[rank - operand->type.rank + i];
    return true;
}

bool element_of_input(const Element *of, int input, Element *element)
{
    const Value *result = of->value;
    Value *operand = node_input(result->producer, input);
    Element found;
    if (!element_broadcast(operand, result->type.rank, of->index, &found))
        return false;
    /* A size that is neither 1 nor the result's may turn out to be either. */
    for (int i = 1; i <= operand->type.rank; i++)
        if (!dim_is(value_dim(operand, -i), 1) && !dim_equal(value_dim(operand, -i), value_dim(result, -i)))
            found.index[operand->type.rank - i] = dim_mod(of->index[result->type.rank - i], value_dim(operand, -i));
    *element = found;
    return true;
}

/* An axis that was split and is merged again gives b * (a / b) + a % b, which is a. */
static bool rejoin_split_axis(Dim *offset)
{
    for (int i = 0; offset->symbolic && i < offset->symbolic->count; i++) {
        const Atom *const *atoms = offset->symbolic->terms[i].atoms;
        for (int j = 0; j < MAX_DEGREE && atoms[j]; j++) {
            const Atom *remainder = atoms[j];
            if (remainder->kind != ATOM_MOD || !dim_has_kind(remainder->left, ATOM_INDEX))
                continue;
            Dim quotient = dim_div(remainder->left, remainder->right), stride, rest;
            if (!dim_atom(quotient) || !dim_mentions(*offset, dim_atom(quotient)) ||
                !dim_split_linear(*offset, remainder, &stride, &rest))
                continue;
            rest = dim_sub(rest, dim_mul(stride, dim_mul(remainder->right, quotient)));
            if (!dim_mentions(rest, dim_atom(quotient))) {
                *offset = dim_add(rest, dim_mul(stride, remainder->left));
                return true;
            }
        }
    }
    return false;
}

Dim element_offset(const Element *element)
{
    Dim offset = dim_of(0);
    for (int i = 0; i < element->value->type.rank; i++)
        offset = dim_add(dim_mul(offset, value_dim(element->value, i)), element->index[i]);
    for (int i = 1; i < element->value->type.rank && rejoin_split_axis(&offset); i++)
        continue;
    return offset;
}

bool varies_with(const Element *element, Dim index)
{
    return dim_atom(index) && dim_mentions(element_offset(element), dim_atom(index));
}

bool same_element(const Element *a, const Element *b)
{
    return a->value && a->value == b->value &&
           dim_equal(dim_without_bounds(element_offset(a)), dim_without_bounds(element_offset(b)));
}

static int from_the_front(int64_t axis, int rank)
{
    return axis >= -rank && axis < rank ? (int)(axis < 0 ? axis + rank : axis) : -1;
}

int axis_attribute(const Node *node, int64_t fallback, int rank)
{
    return from_the_front(node_int(node, "axis", fallback), rank);
}

int reduced_axis(const Node *node)
{
    int rank = node->inputs[0]->type.rank;
    size_t count;
    const int64_t *axes = node_ints(node, "axes", &count);
    if (axes)
        return count == 1 ? from_the_front(axes[0], rank) : -1;
    double axis;
    return value_scalar(node_input(node, 1), &axis) && axis >= -rank && axis < rank ? from_the_front((int)axis, rank)
                                                                                    : -1;
}

Element element_before_reduction(const Element *result, Dim along)
{
    const Node *node = result->value->producer;
    int axis = reduced_axis(node), kept = node_int(node, "keepdims", 1) != 0;
    Element operand = {node->inputs[0]};
    for (int i = 0; i < operand.value->type.rank; i++)
        operand.index[i] = i == axis ? along : result->index[i < axis || kept ? i : i - 1];
    return operand;
}

bool is_float_cast(const Node *node)
{
    return node_is(node, "Cast") && dtype_is_float(node->inputs[0]->type.dtype) &&
           dtype_is_float(node->outputs[0]->type.dtype);
}

bool is_reduction(const Node *node)
{
    return node->op && node->op->traits & OP_REDUCES;
}

bool is_layout(const Node *node)
{
    return node && node->op && node->op->index_map;
}
