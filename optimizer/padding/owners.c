#include "optimizer/padding/owners.h"

Element any_element(Value *value, Labels labels)
{
    Element element = {value};
    for (int axis = 0; axis < value->type.rank; axis++)
        element.index[axis] = dim_index(value->graph->model->dims, (int)labels + axis, value_dim(value, axis));
    return element;
}

int labelled_axis(const Atom *atom, Labels labels)
{
    int axis = atom && atom->kind == ATOM_INDEX ? atom->axis - (int)labels : -1;
    return axis >= 0 && axis < MAX_RANK ? axis : -1;
}

typedef struct {
    Labels labels;
    const Dim *index;
    unsigned axes;
} Indices;

static bool replace_index(const Atom *atom, const void *context, Dim *replacement)
{
    const Indices *indices = context;
    int axis = labelled_axis(atom, indices->labels);
    if (axis >= 0)
        *replacement = indices->index[axis];
    return axis >= 0;
}

Owner owner_at(Owner owner, Labels labels, const Dim *index)
{
    const Indices indices = {labels, index};
    owner.row = dim_without_bounds(dim_resolve(dim_rewrite(owner.row, replace_index, &indices)));
    owner.slot = dim_without_bounds(dim_resolve(dim_rewrite(owner.slot, replace_index, &indices)));
    return owner;
}

static bool is_index_along(const Atom *atom, const void *context)
{
    const Indices *indices = context;
    int axis = labelled_axis(atom, indices->labels);
    return axis >= 0 && indices->axes >> axis & 1;
}

bool owner_varies_along(Owner owner, Labels labels, unsigned axes)
{
    const Indices indices = {labels, .axes = axes};
    return dim_any_atom(owner.row, is_index_along, &indices) || dim_any_atom(owner.slot, is_index_along, &indices);
}

bool same_owner(Owner a, Owner b)
{
    return a.list == b.list && dim_equal(a.row, b.row) && dim_equal(a.slot, b.slot);
}

bool owners_add(Owners *owners, Owner owner)
{
    for (int i = 0; i < owners->count; i++)
        if (same_owner(owners->items[i], owner))
            return true;
    if (owners->count == MAX_OWNERS)
        return false;
    owners->items[owners->count++] = owner;
    return true;
}

const Owners *owners_of(const Needs *needs, const Value *value)
{
    static const Owners none;
    const Mark *mark = table_get_pointer(&needs->marks, value);
    return mark ? &mark->owners : &none;
}

static bool lies_outside(const Value *input, const Dependence *on)
{
    for (int axis = 0; axis < input->type.rank; axis++)
        if (!(on->combined >> axis & 1) && dim_is_constant(on->index[axis]) &&
            (on->index[axis].constant < 0 || dim_at_least(on->index[axis], value_dim(input, axis))))
            return true;
    return false;
}

/* Padding may add entries to a list and so move the others. That is harmless only while all are treated alike. */
static bool keeps_list_whole(Owner owner)
{
    const Atom *entry = dim_atom(owner.slot);
    return !owner.list || (labelled_axis(entry, OWN_LABELS) >= 0 && dim_equal(entry->left, value_dim(owner.list, 1)));
}

static Fate follow_combined(Needs *needs, const Node *node, int input, const Dependence *on, Owner *owner)
{
    if (node_has_trait(node, OP_LISTS_NONZERO) && !owner->list && owners_of(needs, node->inputs[0])->count == 1) {
        *owner = (Owner){.slot = any_element(node->outputs[0], OWN_LABELS).index[1], .list = node->outputs[0]};
        return FATE_PASSES;
    }
    if (node_input_for(node, FOR_UPDATES))
        return follow_scatter(needs, node, input, on, owner);
    if (input == 0 && node->op->moved_inputs && node_input_for(node, FOR_INDICES))
        return follow_lookup(needs, node, owner);
    return is_weighed_by_zero(needs, node, input, on, *owner) ? FATE_SILENCED : FATE_READ;
}

/* Such an input moves every element, or changes how many there are. */
static bool decides_shape(const Node *node, int input)
{
    return input < 32 && node->op->shape_inputs >> input & 1 && !node_has_trait(node, OP_LISTS_NONZERO);
}

Fate follow_owner(Needs *needs, const Node *node, int input, int output, Owner *owner)
{
    Dependence on = node_dependence(node, output, input, any_element(node->outputs[output], OWN_LABELS).index);
    if (decides_shape(node, input))
        return FATE_READ;
    if (lies_outside(node->inputs[input], &on))
        return FATE_SILENCED;
    Fate fate = FATE_PASSES;
    if (owner_varies_along(*owner, OWN_LABELS, on.combined) || node_has_trait(node, OP_LISTS_NONZERO))
        fate = follow_combined(needs, node, input, &on, owner);
    else
        *owner = owner_at(*owner, OWN_LABELS, on.index);
    if (fate != FATE_PASSES)
        return fate;
    if (!keeps_list_whole(*owner))
        return FATE_READ;
    return node_has_trait(node, OP_ELEMENTWISE) ? fate_at_gate(needs, node, input, *owner) : FATE_PASSES;
}
