/* Reads and checks what steers an operator: axes, lists of integers, and choices. */

#include "ops/infer.h"

#include <string.h>

Status resolve_axis(const Infer *infer, int64_t given, int rank, int *axis)
{
    if (given < -rank || given >= rank)
        return reject(infer, "axis %" PRId64 " is out of range for rank %d", given, rank);
    *axis = (int)(given < 0 ? given + rank : given);
    return OK;
}

Status infer_axis(const Infer *infer, int64_t fallback, int *axis)
{
    return resolve_axis(infer, node_int(infer->node, "axis", fallback), infer->in[0]->rank, axis);
}

Status infer_choice(const Infer *infer, const char *attribute, const char *const *choices, int *choice)
{
    const char *given = node_string(infer->node, attribute, "");
    given = *given ? given : choices[0];
    for (*choice = 0; choices[*choice]; ++*choice)
        if (strcmp(given, choices[*choice]) == 0)
            return OK;
    return unsupported(infer, "'%s' is no %s that we know", given, attribute);
}

Status infer_dtype(const Infer *infer, const char *attribute, DType fallback, DType *dtype)
{
    int64_t given = node_int(infer->node, attribute, fallback);
    if (given == DTYPE_UNKNOWN)
        given = fallback;
    if (given < 0 || given > INT32_MAX || (given == DTYPE_UNKNOWN && !infer->pool))
        return reject(infer, "the attribute '%s' names no element type", attribute);
    *dtype = (DType)given;
    if (is_to_run(infer) && *dtype != DTYPE_UNKNOWN && !dtype_is_number(*dtype))
        return unsupported(infer, "the element type %s is not implemented here", dtype_name(*dtype));
    return OK;
}

List infer_list(const Infer *infer, int input, const char *attribute)
{
    const Type *type = infer_input(infer, input);
    if (type)
        return list_of_type(type);
    size_t count = 0;
    const int64_t *ints = attribute ? node_ints(infer->node, attribute, &count) : NULL;
    return (List){.given = ints != NULL, .known = true, .count = (int64_t)count, .ints = ints};
}

List list_of_type(const Type *type)
{
    List list = {.given = true, .count = -1, .type = type};
    Dim count = type->rank == RANK_UNKNOWN ? dim_of(-1) : type_count(type);
    if (dim_is_constant(count))
        list.count = count.constant;
    list.known = list.count == 0 || (list.count > 0 && (type->constant || type->elements));
    return list;
}

Dim list_at(const List *list, int64_t index)
{
    if (!list->type)
        return dim_of(list->ints[index]);
    if (list->type->constant)
        return dim_of(tensor_integer(list->type->constant, index));
    return dim_resolve(list->type->elements[index]);
}

bool list_is_constant(const List *list)
{
    if (!list->known)
        return false;
    for (int64_t i = 0; list->type && !list->type->constant && i < list->count; i++)
        if (!dim_is_constant(list_at(list, i)))
            return false;
    return true;
}

Status list_size(const Infer *infer, const List *list, int64_t index, Dim *size)
{
    *size = UNKNOWN_SIZE;
    if (!list->known)
        return OK;
    Dim element = list_at(list, index);
    if (dim_is_constant(element) && element.constant < 0)
        return reject(infer, "the size %" PRId64 " is negative", element.constant);
    if (!dim_has_kind(element, ATOM_NUMBER))
        *size = element;
    return OK;
}

Status infer_listed_shape(Infer *infer, int input)
{
    List shape = infer_list(infer, input, NULL);
    if (shape.count < 0)
        return OK;
    TRY(infer_rank(infer, shape.count));
    for (int axis = 0; axis < shape.count; axis++)
        TRY(list_size(infer, &shape, axis, &infer->out->dims[axis]));
    return OK;
}

static Status collect_axes(const Infer *infer, const List *list, int rank, bool may_repeat, Axes *axes)
{
    *axes = (Axes){0};
    for (int64_t i = 0; i < list->count; i++) {
        int axis;
        TRY(resolve_axis(infer, list_at(list, i).constant, rank, &axis));
        if (axes->has[axis] && !may_repeat)
            return reject(infer, "axis %d is named twice", axis);
        if (axes->has[axis])
            note_oddity(infer, "an axis is named twice");
        else
            axes->items[axes->count++] = axis;
        axes->has[axis] = true;
    }
    return OK;
}

Status resolve_axes(const Infer *infer, const List *list, int rank, Axes *axes)
{
    return collect_axes(infer, list, rank, false, axes);
}

Status resolve_axis_set(const Infer *infer, const List *list, int rank, Axes *axes)
{
    return collect_axes(infer, list, rank, true, axes);
}

Axes axes_between(int first, int end)
{
    Axes axes = {0};
    for (int axis = first; axis < end; axis++) {
        axes.has[axis] = true;
        axes.items[axes.count++] = axis;
    }
    return axes;
}

void set_reduced_shape(Infer *infer, const Axes *axes, bool keep)
{
    const Type *input = infer->in[0];
    Type *out = infer->out;
    out->rank = 0;
    for (int axis = 0; axis < input->rank; axis++)
        if (keep || !axes->has[axis])
            out->dims[out->rank++] = axes->has[axis] ? dim_of(1) : input->dims[axis];
}
