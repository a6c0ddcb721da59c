#include "runtime/generation/counts.h"

#include "ops/op.h"
#include "runtime/inputs/made_up.h"
#include "runtime/load.h"

enum { MOST_VISITS = 400 };

const InputRole *counts_role(const Counts *counts, const void *value)
{
    const Roles *roles = &counts->decoder->roles;
    for (size_t i = 0; i < roles->count; i++)
        if (roles->inputs[i].port->value == value)
            return &roles->inputs[i];
    return NULL;
}

/* Each size that generation gives an input is linear in the two counts, so two trials find it. */
static Dim size_of_input(const Counts *counts, const InputRole *input, int axis)
{
    int64_t base = made_up_shape(input, &(Batch){1}).dims[axis];
    int64_t by_length = made_up_shape(input, &(Batch){1, .length = 1}).dims[axis] - base;
    int64_t by_past = made_up_shape(input, &(Batch){1, .past = 1}).dims[axis] - base;
    return dim_add(dim_of(base),
                   dim_add(dim_mul(dim_of(by_length), counts->length), dim_mul(dim_of(by_past), counts->past)));
}

static bool restate_atom(const Atom *atom, const void *context, Dim *replacement)
{
    const InputRole *input = atom->kind == ATOM_INPUT_SIZE ? counts_role(context, atom->origin) : NULL;
    if (input && input->role != ROLE_DEFAULTED)
        *replacement = size_of_input(context, input, atom->axis);
    return input && input->role != ROLE_DEFAULTED;
}

Dim counts_restate(const Counts *counts, Dim dim)
{
    return dim_rewrite(dim_without_bounds(dim_resolve(dim)), restate_atom, counts);
}

Dim counts_size(const Counts *counts, const Value *value, int axis)
{
    return counts_restate(counts, value_dim(value, axis));
}

bool counts_open(Counts *counts, const Graph *graph, const Decoder *decoder)
{
    static const char own = 0;
    DimPool *pool = graph->model->dims;
    *counts = (Counts){graph, decoder, dim_input_size(pool, &own, 0, 0),
                       dim_add(dim_input_size(pool, &own, 1, 0), dim_of(1))};
    for (const InputRole *input = decoder->roles.inputs; input < decoder->roles.inputs + decoder->roles.count;
         input++) {
        const Value *value = input->port->value;
        if (value->type.rank == RANK_UNKNOWN)
            return false;
        for (int axis = 0; input->role != ROLE_DEFAULTED && axis < value->type.rank; axis++)
            if (!dim_equal(counts_size(counts, value, axis), size_of_input(counts, input, axis)))
                return false;
    }
    return true;
}

typedef struct {
    const Counts *counts;
    int visits_left;
} Search;

static bool find_element(Search *search, const Value *value, const Dim *index, Dim *element);

static bool listed_element(const Counts *counts, const Value *value, const Dim *index, Dim *element)
{
    int64_t flat = 0;
    for (int axis = 0; axis < value->type.rank; axis++) {
        Dim size = value_dim(value, axis), at = dim_is(size, 1) ? dim_of(0) : index[axis];
        if (!dim_is_constant(size) || !dim_is_constant(at) || !dim_within(at, size))
            return false;
        flat = flat * size.constant + at.constant;
    }
    *element = value->type.constant ? dim_of(tensor_integer(value->type.constant, flat))
                                    : counts_restate(counts, value->type.elements[flat]);
    return true;
}

static bool input_element(const Counts *counts, const InputRole *input, const Dim *index, Dim *element)
{
    int rank = input->port->rank;
    Dim total = dim_add(counts->past, counts->length);
    switch (input->role) {
    case ROLE_POSITIONS:
        *element = rank > 0 ? dim_add(counts->past, index[rank - 1]) : counts->past;
        return !counts->hides_positions;
    case ROLE_MASK:
        *element = dim_of((int64_t)mask_element(input, true));
        return rank <= 2;
    case ROLE_PAST_LENGTH:
        *element = counts->past;
        return true;
    case ROLE_TOTAL_LENGTH:
    case ROLE_LAST_SLOT:
        *element = dim_sub(total, dim_of(input->role == ROLE_LAST_SLOT));
        return true;
    default:
        return false;
    }
}

static bool operand(Search *search, const Value *value, const Dim *index, int input, Dim *element)
{
    const Node *node = value->producer;
    if (!node_input(node, input))
        return false;
    Dependence on = node_dependence(node, value->output_index, input, index);
    for (int axis = 0; axis < node->inputs[input]->type.rank; axis++)
        on.index[axis] = counts_restate(search->counts, on.index[axis]);
    return !on.combined && find_element(search, node->inputs[input], on.index, element);
}

static bool cast_element(const Value *value, Dim a, Dim *element)
{
    bool is_flag = value->type.dtype == DTYPE_BOOL;
    *element = is_flag ? dim_of(a.constant != 0) : a;
    return is_flag              ? dim_is_constant(a)
           : dim_is_constant(a) ? a.constant == 0 || a.constant == 1
                                : dtype_size(value->type.dtype) >= sizeof(int32_t);
}

static bool computed_element(Search *search, const Value *value, const Dim *index, Dim *element)
{
    const OpFormula *formula = &value->producer->op->formula;
    Dim a, b = dim_of(0);
    if (formula->negated || value->producer->input_count > 2 || !operand(search, value, index, formula->swapped, &a))
        return false;
    if (formula->primitive == PRIMITIVE_CAST)
        return cast_element(value, a, element);
    if (formula->primitive == PRIMITIVE_NOT) {
        *element = dim_sub(dim_of(1), a);
        return true;
    }
    bool is_sum = formula->primitive == PRIMITIVE_ADD, is_difference = formula->primitive == PRIMITIVE_SUB;
    if (!(is_sum || is_difference || formula->primitive == PRIMITIVE_MUL) ||
        !operand(search, value, index, !formula->swapped, &b))
        return false;
    *element = is_sum ? dim_add(a, b) : is_difference ? dim_sub(a, b) : dim_mul(a, b);
    return true;
}

/* Of equal elements, as a mask without padding has. */
static bool summed_element(Search *search, const Value *value, const Dim *index, Dim *element)
{
    const Node *node = value->producer;
    const Value *source = node->inputs[0];
    bool is_running = node_is(node, "CumSum");
    Dependence on = node_dependence(node, 0, 0, index);
    Dim terms = dim_of(1), term;
    for (int axis = 0; axis < source->type.rank; axis++) {
        if (!(on.combined >> axis & 1))
            continue;
        Dim size = counts_size(search->counts, source, axis);
        terms = dim_mul(terms, is_running ? dim_add(index[axis], dim_of(1)) : size);
        on.index[axis] = dim_index(node->graph->model->dims, -1 - axis, size);
    }
    const Value *axes = node_input(node, 1);
    if ((axes && !axes->type.constant) || node_int(node, "exclusive", 0) || node_int(node, "reverse", 0) ||
        !find_element(search, source, on.index, &term) || !dim_is_constant(term))
        return false;
    *element = dim_mul(terms, term);
    return true;
}

static bool range_element(Search *search, const Node *node, Dim at, Dim *element)
{
    const Dim zeros[MAX_RANK] = {0};
    Dim start, step;
    if (!find_element(search, node->inputs[0], zeros, &start) || !find_element(search, node->inputs[2], zeros, &step))
        return false;
    *element = dim_add(start, dim_mul(at, step));
    return true;
}

static bool find_element(Search *search, const Value *value, const Dim *index, Dim *element)
{
    const Node *node = value->producer;
    if (--search->visits_left < 0 || value->type.rank == RANK_UNKNOWN ||
        !(dtype_is_integer(value->type.dtype) || value->type.dtype == DTYPE_BOOL))
        return false;
    if (value->is_input)
        return input_element(search->counts, counts_role(search->counts, value), index, element);
    if ((value->type.constant || value->type.elements) && listed_element(search->counts, value, index, element))
        return true;
    if (!node || !node->op)
        return false;
    if (node_has_guard_rule(node))
        return find_element(search, node->inputs[0], index, element);
    if (node_is(node, "Gather") && node->inputs[0]->type.rank == 1 && dim_is(value_dim(node->inputs[0], 0), 1))
        return find_element(search, node->inputs[0], (Dim[MAX_RANK]){0}, element);
    if (node_is(node, "Range"))
        return range_element(search, node, index[0], element);
    if (node_is(node, "CumSum") || node_is(node, "ReduceSum"))
        return summed_element(search, value, index, element);
    if (node->op->index_map)
        return operand(search, value, index, 0, element);
    return node_has_trait(node, OP_ELEMENTWISE) && computed_element(search, value, index, element);
}

bool counts_element(const Counts *counts, const Value *value, const Dim *index, Dim *element)
{
    return find_element(&(Search){counts, MOST_VISITS}, value, index, element);
}
