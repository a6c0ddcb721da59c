#include "ops/infer.h"

void note_oddity(const Infer *infer, const char *oddity)
{
    if (infer->oddity)
        *infer->oddity = oddity;
}

const Type *infer_input(const Infer *infer, int index)
{
    return index < infer->node->input_count ? infer->in[index] : NULL;
}

Type current_type(const Value *value)
{
    Type type = value->type;
    for (int axis = 0; axis < type.rank; axis++)
        type.dims[axis] = dim_resolve(type.dims[axis]);
    return type;
}

Tensor tensor_of_type(const Type *type)
{
    Tensor tensor = {.dtype = type->dtype, .rank = type->rank};
    for (int axis = 0; axis < type->rank; axis++)
        tensor.dims[axis] = type->dims[axis].constant;
    return tensor;
}

static const char *describe_size(const Infer *infer, Dim size)
{
    return dim_is_constant(size) && !size_is_unknown(size) ? arena_printf(infer->arena, "%" PRId64, size.constant)
                                                           : "?";
}

static const char *describe_dims(const Infer *infer, int rank, const Dim *dims)
{
    const char *text = "";
    for (int axis = 0; axis < rank; axis++)
        text = arena_printf(infer->arena, "%s%s%s", text, axis ? ", " : "", describe_size(infer, dims[axis]));
    return arena_printf(infer->arena, "[%s]", text);
}

const char *describe_shape(const Infer *infer, const Type *type)
{
    return describe_dims(infer, type->rank, type->dims);
}

void set_shape(Type *type, int rank, const Dim *dims)
{
    type->rank = rank;
    for (int axis = 0; axis < rank; axis++)
        type->dims[axis] = dims[axis];
}

void copy_shape(Type *type, const Type *source)
{
    set_shape(type, source->rank, source->dims);
}

Status infer_rank(Infer *infer, int64_t rank)
{
    if (rank > MAX_RANK)
        return unsupported(infer, "the output would have rank %" PRId64 ", and the limit is %d", rank, MAX_RANK);
    infer->out->rank = (int)rank;
    for (int axis = 0; axis < rank; axis++)
        infer->out->dims[axis] = UNKNOWN_SIZE;
    return OK;
}

Status infer_same_shape(Infer *infer)
{
    copy_shape(infer->out, infer->in[0]);
    return OK;
}

bool sizes_differ(Dim a, Dim b)
{
    if (dim_is_constant(a) && dim_is_constant(b))
        return a.constant != b.constant;
    return dim_at_least(a, dim_add(b, dim_of(1))) || dim_at_least(b, dim_add(a, dim_of(1)));
}

Dim count_steps(Dim span, Dim step)
{
    return dim_max(dim_add(dim_div(dim_sub(span, dim_of(1)), step), dim_of(1)), dim_of(0));
}

Status require_equal(const Infer *infer, Dim a, Dim b, const char *what)
{
    if (dim_equal(a, b) || size_is_unknown(a) || size_is_unknown(b))
        return OK;
    a = dim_resolve(a);
    b = dim_resolve(b);
    if (sizes_differ(a, b))
        return reject(infer, "%s differ: %s and %s", what, describe_size(infer, a), describe_size(infer, b));
    if (!dim_has_kind(a, ATOM_NUMBER) && !dim_has_kind(b, ATOM_NUMBER))
        dim_unify(a, b, EQUALITY_FORCED);
    return OK;
}

/* The size of x[:1] is 1 unless x is empty, and must not be taken for the size that it is broadcast to. */
static bool is_one_of_a_slice(Dim size, Dim other)
{
    const Atom *atom = dim_atom(size);
    if (!atom || atom->kind != ATOM_MIN || !(dim_is(atom->left, 1) || dim_is(atom->right, 1)) || dim_is_constant(other))
        return false;
    if (!dim_equal(atom->left, other) && !dim_equal(atom->right, other))
        dim_bind(atom, dim_of(1), EQUALITY_ASSUMED);
    return true;
}

/* To assume that such a size equals another would stop every run. */
static bool is_recorded_as_one(Dim size)
{
    const Atom *atom = dim_atom(size);
    const Value *value = atom && atom->kind == ATOM_FOUND_SIZE ? atom->origin : NULL;
    return value && value->producer && !value->producer->op && value->recorded_ones >> atom->axis & 1;
}

static bool broadcast_size(Dim a, Dim b, Dim *result)
{
    a = dim_resolve(a);
    b = dim_resolve(b);
    bool a_fixed = dim_is_constant(a) && !size_is_unknown(a), b_fixed = dim_is_constant(b) && !size_is_unknown(b);
    if (dim_equal(a, b) || dim_is(b, 1) || is_one_of_a_slice(b, a))
        *result = a;
    else if (dim_is(a, 1) || is_one_of_a_slice(a, b))
        *result = b;
    else if (a_fixed && b_fixed)
        return false;
    else if (a_fixed || b_fixed)
        *result = a_fixed ? a : b;
    else if (!size_is_unknown(a) && !size_is_unknown(b) && !is_recorded_as_one(a) && !is_recorded_as_one(b) &&
             dim_unify(a, b, EQUALITY_ASSUMED))
        *result = dim_resolve(a);
    else
        *result = UNKNOWN_SIZE;
    return true;
}

Status broadcast_into(const Infer *infer, Type *result, int rank, const Dim *dims)
{
    int joint_rank = rank > result->rank ? rank : result->rank;
    Dim joint[MAX_RANK];
    /* From the last axis on: what a mask's key axis binds often makes its query axis solvable. */
    for (int back = 1; back <= joint_rank; back++) {
        Dim a = back <= result->rank ? result->dims[result->rank - back] : dim_of(1);
        Dim b = back <= rank ? dims[rank - back] : dim_of(1);
        if (!broadcast_size(a, b, &joint[joint_rank - back]))
            return reject(infer, "the shapes %s and %s cannot be broadcast together", describe_shape(infer, result),
                          describe_dims(infer, rank, dims));
    }
    set_shape(result, joint_rank, joint);
    return OK;
}

Status infer_broadcast(Infer *infer)
{
    copy_shape(infer->out, infer->in[0]);
    for (int i = 1; i < infer->node->input_count; i++)
        if (infer->in[i])
            TRY(broadcast_into(infer, infer->out, infer->in[i]->rank, infer->in[i]->dims));
    return OK;
}

static const Type *ranked_input(const Infer *infer, int index)
{
    const Type *type = infer_input(infer, index);
    return type && type->rank != RANK_UNKNOWN ? type : NULL;
}

Status require_rank(const Infer *infer, int input, int least, int most)
{
    const Type *type = ranked_input(infer, input);
    if (!type || (type->rank >= least && type->rank <= most))
        return OK;
    bool low = type->rank < least;
    const char *bound = least == most ? "" : low ? "at least " : "at most ";
    return reject(infer, "input %d has rank %d, but needs %s%d", input, type->rank, bound, low ? least : most);
}

Status require_scalar(const Infer *infer, int input)
{
    const Type *type = ranked_input(infer, input);
    if (type && sizes_differ(type_count(type), dim_of(1)))
        return reject(infer, "input %d has the shape %s, but must be one element", input, describe_shape(infer, type));
    return OK;
}

Status require_broadcast_to(const Infer *infer, int input, int rank, const Dim *dims)
{
    const Type *type = ranked_input(infer, input);
    if (!type)
        return OK;
    bool fits = type->rank <= rank;
    for (int back = 1; fits && back <= type->rank; back++) {
        Dim size = type->dims[type->rank - back];
        fits = !sizes_differ(size, dim_of(1)) || !sizes_differ(size, dims[rank - back]);
    }
    if (!fits)
        return reject(infer, "input %d has the shape %s, which cannot be broadcast to %s", input,
                      describe_shape(infer, type), describe_dims(infer, rank, dims));
    return OK;
}

static const Infer *open_inspection(Inspection *inspection, Infer infer)
{
    for (int i = 0; i < MAX_INSPECTED_INPUTS; i++)
        inspection->in[i] = node_input(infer.node, i) ? &inspection->types[i] : NULL;
    inspection->infer = infer;
    inspection->infer.in = inspection->in;
    return &inspection->infer;
}

const Infer *inspect_eval(Inspection *inspection, const Eval *eval)
{
    for (int i = 0; i < MAX_INSPECTED_INPUTS; i++)
        if (node_input(eval->node, i))
            inspection->types[i] = type_of_tensor(eval->in[i]);
    return open_inspection(inspection, (Infer){eval->node, eval->opset, .arena = eval->arena, .err = eval->err});
}

const Infer *inspect_node(Inspection *inspection, const Node *node)
{
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && node->outputs[i]->type.rank == RANK_UNKNOWN)
            return NULL;
    for (int i = 0; i < MAX_INSPECTED_INPUTS; i++) {
        const Value *value = node_input(node, i);
        if (value && value->type.rank == RANK_UNKNOWN)
            return NULL;
        if (value)
            inspection->types[i] = current_type(value);
    }
    const Model *model = node->graph->model;
    Infer infer = {node, model_opset(model, node->domain), .pool = model->dims, model->arena, &inspection->err};
    return open_inspection(inspection, infer);
}
