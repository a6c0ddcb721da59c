/* How the planner moves elements between views, on either side. */

#include "runtime/planner.h"

#include <stdalign.h>
#include <string.h>

void planner_set(Planner *planner, const Value *value, View view)
{
    if (!value) {
        memory_release(&planner->memory, &view);
        return;
    }
    memory_release(&planner->memory, &planner->values[value->id]);
    planner->values[value->id] = view;
}

Status planner_copy(Planner *planner, const View *source, const View *target)
{
    if (view_count(target) == 0)
        return OK;
    if (view_is_on_device(target))
        return planner->device.copy(planner->device.state, source, target, planner->err);
    TRY(memory_to_host(&planner->memory, source->buffer, planner->err));
    profile_planning(planner->profile);
    if (planner->host.copy && dtype_size(source->dtype))
        TRY(planner->host.copy(planner->host.state, source, target, planner->err));
    else
        view_copy(source, target);
    profile_host(planner->profile, NULL, "copy");
    return OK;
}

static Status take_dense_rows(Planner *planner, const View *source, const int32_t *rows, const View *target)
{
    if (view_is_on_device(target))
        return planner->device.take_rows(planner->device.state, source, rows, target, planner->err);
    TRY(memory_to_host(&planner->memory, source->buffer, planner->err));
    size_t bytes = (size_t)source->dims[source->rank - 1] * dtype_size(source->dtype);
    for (size_t row = 0; row < view_bytes(target) / bytes; row++)
        memcpy((char *)view_data(target) + row * bytes, (char *)view_data(source) + (size_t)rows[row] * bytes, bytes);
    return OK;
}

Status planner_take_rows(Planner *planner, const View *source, const int32_t *rows, const View *target)
{
    if (view_bytes(target) == 0)
        return OK;
    View dense = view_retain(source);
    TRY(planner_make_dense(planner, &dense, view_is_on_device(target)));
    TRY(take_dense_rows(planner, &dense, rows, target));
    memory_release(&planner->memory, &dense);
    return OK;
}

Status planner_clear(Planner *planner, const View *target)
{
    alignas(max_align_t) char zero[sizeof(max_align_t)] = {0};
    View source = view_dense(target->dtype, 0, NULL);
    source.buffer = &(Buffer){.kind = BUFFER_BORROWED, .bytes = sizeof zero, .host = zero};
    source = view_expanded(&source, target->rank, target->dims);
    return planner_copy(planner, &source, target);
}

Status planner_clone(Planner *planner, const View *source, bool for_device, View *clone)
{
    /* Reordering a weight is tensor work too. */
    bool is_weight = source->buffer->kind == BUFFER_CONSTANT && dtype_is_float(source->dtype) &&
                     source->buffer->constant && tensor_count(source->buffer->constant) > 1;
    bool is_movable = planner->device.state && dtype_size(source->dtype) <= sizeof(int64_t);
    *clone = view_dense(source->dtype, source->rank, source->dims);
    TRY(memory_allocate(&planner->memory, clone, view_is_on_device(source) || (is_movable && (is_weight || for_device)),
                        planner->err));
    return planner_copy(planner, source, clone);
}

Status planner_make_dense(Planner *planner, View *view, bool for_device)
{
    if (view_is_dense(view))
        return OK;
    View dense;
    TRY(planner_clone(planner, view, for_device, &dense));
    memory_release(&planner->memory, view);
    *view = dense;
    return OK;
}

Status planner_make_rows_dense(Planner *planner, View *view, bool for_device)
{
    const View whole = *view;
    if (whole.rank == 0 || whole.dims[whole.rank - 1] == 1 || whole.strides[whole.rank - 1] <= 1 ||
        view_count(view) == 0)
        return OK;
    for (int axis = 0; axis < whole.rank; axis++)
        view->dims[axis] = whole.strides[axis] ? whole.dims[axis] : 1;
    TRY(planner_make_dense(planner, view, for_device));
    *view = view_expanded(view, whole.rank, whole.dims);
    return OK;
}

Status planner_fetch(Planner *planner, View *view)
{
    TRY(planner_make_dense(planner, view, false));
    return memory_to_host(&planner->memory, view->buffer, planner->err);
}
