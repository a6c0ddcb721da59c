/* Following an element through the nodes that only copy it. */

#include "ops/op.h"
#include "optimizer/analysis/term.h"

/* An index beyond the size fails the run, and a negative one counts from the end. */
static Dim index_at(Dim address, Dim size)
{
    return dim_at_least(address, dim_of(0)) ? dim_bounded(address, size) : dim_mod(address, size);
}

static Dim read_address(Tracer *tracer, Value *indices, const Dim *index)
{
    return term_as_dim(tracer, trace(tracer, element_of(indices, index)));
}

/* Where there are several such axes, each is addressed by one entry of a tuple. */
bool read_addresses(Tracer *tracer, const Element *result, Dependence *data)
{
    const Node *node = result->value->producer;
    int place = node_place_for(node, FOR_INDICES), addressed = 0;
    Value *indices = node->inputs[place];
    Dependence tuple = node_dependence(node, 0, place, result->index);
    *data = node_dependence(node, 0, 0, result->index);
    int last = indices->type.rank - 1;
    if (indices->type.rank == RANK_UNKNOWN || (tuple.combined && tuple.combined != 1U << last) ||
        !dim_is(tuple.combined ? value_dim(indices, last) : dim_of(1), __builtin_popcount(data->combined)))
        return false;
    for (int axis = 0; axis < MAX_RANK; axis++) {
        if (!(data->combined >> axis & 1))
            continue;
        if (tuple.combined)
            tuple.index[last] = dim_of(addressed++);
        data->index[axis] = read_address(tracer, indices, tuple.index);
    }
    return true;
}

static bool step_lookup(Tracer *tracer, const Element *from, Element *to)
{
    Dependence data;
    if (!read_addresses(tracer, from, &data))
        return false;
    for (int axis = 0; axis < to->value->type.rank; axis++)
        to->index[axis] =
            data.combined >> axis & 1 ? index_at(data.index[axis], value_dim(to->value, axis)) : data.index[axis];
    return true;
}

/* Copies of one value are a Tile; otherwise the index must provably fall into one part. */
static bool step_concat(const Element *from, Element *to)
{
    const Node *node = from->value->producer;
    int axis = axis_attribute(node, 0, from->value->type.rank);
    if (axis < 0)
        return false;
    bool all_the_same = true;
    for (int i = 1; i < node->input_count; i++)
        all_the_same &= node->inputs[i] == node->inputs[0];
    Dim index = all_the_same ? dim_mod(from->index[axis], value_dim(node->inputs[0], axis)) : from->index[axis];
    for (int i = 0; i < node->input_count; i++) {
        Dim size = value_dim(node->inputs[i], axis);
        if (dim_within(index, size)) {
            *to = element_of(node->inputs[i], from->index);
            to->index[axis] = index;
            return true;
        }
        index = dim_sub(index, size);
    }
    return false;
}

/* An assignment to a whole slice, x[:, :n] = y, is exported as a scatter of every element to its own place. */
static bool step_scatter_nd(Tracer *tracer, const Element *from, Element *to)
{
    const Node *node = from->value->producer;
    Value *indices = node->inputs[1], *updates = node->inputs[2];
    int depth = indices->type.rank - 1;
    if (node_string(node, "reduction", "none")[0] != 'n' || !type_same_shape(&updates->type, &from->value->type) ||
        depth < 0 || !dim_is(value_dim(indices, -1), depth))
        return false;
    enum { FIRST_LABEL = 100 }; /* the proof is about all elements, not only those that `from` can be */
    Dim any[MAX_RANK];
    for (int i = 0; i < depth; i++)
        any[i] = dim_index(tracer->pool, FIRST_LABEL + i, value_dim(updates, i));
    for (int i = 0; i < depth; i++) {
        any[depth] = dim_of(i);
        if (!dim_equal(dim_without_bounds(index_at(read_address(tracer, indices, any), value_dim(updates, i))), any[i]))
            return false;
    }
    *to = element_of(updates, from->index);
    return true;
}

static bool ranks_are_known(const Node *node)
{
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && node->inputs[i]->type.rank == RANK_UNKNOWN)
            return false;
    return true;
}

bool step_back(Tracer *tracer, Element *element)
{
    const Node *node = element->value->producer;
    if (!node || !node->op || !node->input_count || !node->inputs[0] || !ranks_are_known(node))
        return false;
    Element source = {node->inputs[0]};
    bool found = false;
    if (is_layout(node))
        found = node->op->index_map(node, element->value->output_index, element->index, source.index);
    else if (node->op->moved_inputs && node_input_for(node, FOR_INDICES))
        found = step_lookup(tracer, element, &source);
    else if (node_is(node, "Concat"))
        found = step_concat(element, &source);
    else if (node_is(node, "ScatterND"))
        found = step_scatter_nd(tracer, element, &source);
    if (!found)
        return false;
    *element = (Element){source.value};
    for (int i = 0; i < source.value->type.rank; i++)
        element->index[i] = dim_is(value_dim(source.value, i), 1) ? dim_of(0) : dim_resolve(source.index[i]);
    return true;
}
