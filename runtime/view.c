#include "runtime/view.h"

#include <limits.h>
#include <string.h>

View view_dense(DType dtype, int rank, const int64_t *dims)
{
    View view = {.dtype = dtype, .rank = rank};
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        view.dims[axis] = dims[axis];
        view.strides[axis] = stride;
        stride *= dims[axis] ? dims[axis] : 1;
    }
    return view;
}

int64_t view_count(const View *view)
{
    return shape_count(view->rank, view->dims);
}

size_t view_bytes(const View *view)
{
    return ((size_t)view_count(view) * dtype_bits(view->dtype) + CHAR_BIT - 1) / CHAR_BIT;
}

bool view_is_dense(const View *view)
{
    int64_t stride = 1;
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        if (view->dims[axis] != 1 && view->strides[axis] != stride)
            return view_count(view) == 0;
        stride *= view->dims[axis];
    }
    return true;
}

bool view_same_shape(const View *a, const View *b)
{
    return a->rank == b->rank && memcmp(a->dims, b->dims, a->rank * sizeof *a->dims) == 0;
}

void *view_data(const View *view)
{
    char *base = view->buffer ? view->buffer->host : NULL;
    return base ? base + view->offset * dtype_size(view->dtype) : NULL;
}

Tensor view_tensor(const View *view)
{
    Tensor tensor = {.dtype = view->dtype, .rank = view->rank, .data = view_data(view)};
    memcpy(tensor.dims, view->dims, sizeof tensor.dims);
    return tensor;
}

Type view_type(const View *view)
{
    Type type = {.dtype = view->dtype, .rank = view->rank};
    for (int axis = 0; axis < view->rank; axis++)
        type.dims[axis] = dim_of(view->dims[axis]);
    return type;
}

Type view_constant_type(const View *view, Arena *arena)
{
    Tensor *tensor = NEW(arena, Tensor);
    *tensor = view_tensor(view);
    return type_of_tensor(tensor);
}

View view_narrowed(const View *view, int axis, int64_t first, int64_t count)
{
    View narrowed = *view;
    narrowed.dims[axis] = count;
    if (view_count(&narrowed))
        narrowed.offset += first * view->strides[axis];
    return narrowed;
}

View view_expanded(const View *view, int rank, const int64_t *dims)
{
    View expanded = *view;
    expanded.rank = rank;
    for (int axis = 0; axis < rank; axis++) {
        int own = axis - (rank - view->rank);
        expanded.dims[axis] = dims[axis];
        expanded.strides[axis] = own >= 0 && view->dims[own] != 1 ? view->strides[own] : 0;
    }
    return expanded;
}

View view_transposed(const View *view, const int64_t *permutation)
{
    View transposed = *view;
    for (int axis = 0; axis < view->rank; axis++) {
        transposed.dims[axis] = view->dims[permutation[axis]];
        transposed.strides[axis] = view->strides[permutation[axis]];
    }
    return transposed;
}

/* Walks both shapes from the innermost axis, taking each new axis out of a run of old ones that lie end to end. */
bool view_reshape(const View *view, int rank, const int64_t *dims, View *reshaped)
{
    View result = view_dense(view->dtype, rank, dims);
    result.buffer = view->buffer;
    result.offset = view->offset;
    int own = view->rank - 1;
    int64_t left = 1, stride = 1;
    for (int axis = view_is_dense(view) ? -1 : rank - 1; axis >= 0; axis--) {
        for (; left % dims[axis] != 0; own--) {
            if (view->dims[own] == 1)
                continue;
            if (left == 1)
                stride = view->strides[own];
            else if (view->strides[own] != stride * left)
                return false;
            left *= view->dims[own];
        }
        result.strides[axis] = stride;
        stride *= dims[axis];
        left /= dims[axis];
    }
    *reshaped = result;
    return true;
}

static bool continues_axis(const View *views, size_t count, int outer, int inner)
{
    for (size_t i = 0; i < count; i++)
        if (views[i].strides[outer] != views[i].strides[inner] * views[i].dims[inner])
            return false;
    return true;
}

void views_merge_axes(View *views, size_t count)
{
    int rank = 0;
    for (int axis = 0; axis < views->rank; axis++) {
        int64_t size = views->dims[axis];
        if (size == 1)
            continue;
        if (rank > 0 && continues_axis(views, count, rank - 1, axis))
            size *= views->dims[--rank];
        for (size_t i = 0; i < count; i++) {
            views[i].dims[rank] = size;
            views[i].strides[rank] = views[i].strides[axis];
        }
        rank++;
    }
    for (size_t i = 0; i < count; i++) {
        views[i].rank = rank ? rank : 1;
        if (rank == 0)
            views[i].dims[0] = views[i].strides[0] = 1;
    }
}

/* Inlined for each element size, which turns the memcpy into one move. */
static inline void copy_elements(char *target, int64_t target_step, const char *source, int64_t source_step,
                                 int64_t count, int64_t size)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(target + i * target_step * size, source + i * source_step * size, size);
}

static void copy_row(char *target, int64_t target_step, const char *source, int64_t source_step, int64_t count,
                     int64_t size)
{
    if (target_step == 1 && source_step == 1)
        memcpy(target, source, count * size);
    else if (size == sizeof(uint8_t))
        copy_elements(target, target_step, source, source_step, count, sizeof(uint8_t));
    else if (size == sizeof(uint16_t))
        copy_elements(target, target_step, source, source_step, count, sizeof(uint16_t));
    else if (size == sizeof(uint32_t))
        copy_elements(target, target_step, source, source_step, count, sizeof(uint32_t));
    else if (size == sizeof(uint64_t))
        copy_elements(target, target_step, source, source_step, count, sizeof(uint64_t));
    else
        copy_elements(target, target_step, source, source_step, count, size);
}

static void copy_from_axis(const View *source, const char *from, const View *target, char *to, int axis)
{
    int64_t size = (int64_t)dtype_size(source->dtype);
    if (axis == source->rank - 1) {
        copy_row(to, target->strides[axis], from, source->strides[axis], source->dims[axis], size);
        return;
    }
    for (int64_t i = 0; i < source->dims[axis]; i++)
        copy_from_axis(source, from + i * source->strides[axis] * size, target, to + i * target->strides[axis] * size,
                       axis + 1);
}

void view_copy(const View *source, const View *target)
{
    if (view_count(source) == 0)
        return;
    if (view_is_dense(source) && view_is_dense(target)) {
        memcpy(view_data(target), view_data(source), view_bytes(source));
        return;
    }
    View views[] = {*source, *target};
    views_merge_axes(views, COUNT_OF(views));
    copy_from_axis(&views[0], view_data(source), &views[1], view_data(target), 0);
}
