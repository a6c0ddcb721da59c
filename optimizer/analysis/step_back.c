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

/* The index must provably lie within what is padded. */
static bool step_pad(const Element *from, Element *to)
{
    Dependence on = node_dependence(from->value->producer, 0, 0, from->index);
    for (int axis = 0; axis < to->value->type.rank; axis++) {
        to->index[axis] = on.index[axis];
        if (on.combined || !dim_within(on.index[axis], value_dim(to->value, axis)))
            return false;
    }
    return true;
}

static bool read_stretch(Dim address, const Element *any_tuple, Stretch *stretch)
{
    *stretch = (Stretch){address, dim_of(1), dim_of(1), -1};
    for (int axis = 0; axis < any_tuple->value->type.rank - 1; axis++) {
        const Atom *index = dim_atom(any_tuple->index[axis]);
        if (!index || !dim_mentions(address, index))
            continue;
        stretch->update_axis = axis;
        stretch->count = value_dim(any_tuple->value, axis);
        if (!dim_split_linear(address, index, &stretch->step, &stretch->start))
            return false;
    }
    return dim_is_constant(stretch->step) && stretch->step.constant > 0 && !dim_has_kind(stretch->start, ATOM_INDEX) &&
           !dim_has_kind(stretch->start, ATOM_NUMBER);
}

/* x[:, 1::3] = y is exported as a scatter of each element of y to a place that follows from its index. */
bool read_assignment(Tracer *tracer, const Node *node, Assignment *assignment)
{
    enum { FIRST_LABEL = 100 };
    Element any = {node->inputs[1]};
    int tuples = any.value->type.rank - 1, rank = node->inputs[0]->type.rank;
    if (node_string(node, "reduction", "none")[0] != 'n' || tuples < 0 || !dim_is_constant(value_dim(any.value, -1)))
        return false;
    int64_t depth = value_dim(any.value, -1).constant;
    if (depth > rank || node->inputs[2]->type.rank != tuples + rank - depth)
        return false;
    unsigned unplaced = 0;
    for (int axis = 0; axis < tuples; axis++) {
        any.index[axis] = dim_index(tracer->pool, FIRST_LABEL + axis, value_dim(any.value, axis));
        unplaced |= (unsigned)!dim_is_constant(any.index[axis]) << axis;
    }
    assignment->depth = (int)depth;
    for (int axis = 0; axis < depth; axis++) {
        any.index[tuples] = dim_of(axis);
        Dim address = index_at(read_address(tracer, any.value, any.index), value_dim(node->inputs[0], axis));
        Stretch *stretch = &assignment->stretches[axis];
        if (!read_stretch(dim_without_bounds(address), &any, stretch) ||
            (stretch->update_axis >= 0 && !(unplaced >> stretch->update_axis & 1)))
            return false;
        unplaced ^= stretch->update_axis >= 0 ? 1U << stretch->update_axis : 0;
    }
    return !unplaced;
}

const Term *locate_update(Tracer *tracer, const Element *result, Element *update)
{
    const Node *node = result->value->producer;
    Assignment assignment;
    *update = (Element){node->inputs[2]};
    if (!read_assignment(tracer, node, &assignment))
        return NULL;
    const Term *is_written = term_number(tracer, DTYPE_BOOL, 1);
    for (int axis = 0; axis < assignment.depth; axis++) {
        Stretch stretch = assignment.stretches[axis];
        Dim distance = dim_sub(result->index[axis], stretch.start), entry = dim_div(distance, stretch.step);
        const Dim conditions[] = {distance, dim_sub(dim_sub(stretch.count, dim_of(1)), entry),
                                  dim_negate(dim_mod(distance, stretch.step))};
        for (size_t i = 0; i < COUNT_OF(conditions); i++)
            is_written = term_apply(tracer, TERM_MIN, DTYPE_BOOL, is_written, term_nonnegative(tracer, conditions[i]));
        if (stretch.update_axis >= 0)
            update->index[stretch.update_axis] = dim_bounded(entry, stretch.count);
    }
    int tuples = node->inputs[1]->type.rank - 1;
    for (int axis = assignment.depth; axis < result->value->type.rank; axis++)
        update->index[tuples + axis - assignment.depth] = result->index[axis];
    return is_written;
}

static bool step_assignment(Tracer *tracer, const Element *from, Element *to)
{
    const Term *is_written = locate_update(tracer, from, to);
    if (is_written && is_written->kind == TERM_NUMBER && is_written->number == 0)
        *to = element_of(from->value->producer->inputs[0], from->index);
    return is_written && is_written->kind == TERM_NUMBER;
}

bool node_ranks_are_known(const Node *node)
{
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && node->inputs[i]->type.rank == RANK_UNKNOWN)
            return false;
    return true;
}

bool step_back(Tracer *tracer, Element *element)
{
    const Node *node = element->value->producer;
    if (!node || !node->op || !node->input_count || !node->inputs[0] || !node_ranks_are_known(node))
        return false;
    Element source = {node->inputs[0]};
    bool found = false;
    if (is_layout(node))
        found = node->op->index_map(node, element->value->output_index, element->index, source.index);
    else if (node->op->moved_inputs && node_input_for(node, FOR_INDICES))
        found = step_lookup(tracer, element, &source);
    else if (node_is(node, "Concat"))
        found = step_concat(element, &source);
    else if (node_is(node, "Pad"))
        found = step_pad(element, &source);
    else if (node_is(node, "ScatterND"))
        found = step_assignment(tracer, element, &source);
    if (!found)
        return false;
    *element = (Element){source.value};
    for (int i = 0; i < source.value->type.rank; i++)
        element->index[i] = dim_is(value_dim(source.value, i), 1) ? dim_of(0) : dim_resolve(source.index[i]);
    return true;
}
