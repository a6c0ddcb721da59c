/* Operators that read at indices. */

#include "ops/families.h"
#include "ops/indices.h"

#include <string.h>

/* Inlined with a constant size, the memcpy is one move. */
static inline void copy_blocks(int64_t bytes, int64_t size, const Places *places, const char *source, char *target)
{
    const int64_t *offsets = places->offsets;
    for (int64_t i = 0, count = places->count; i < count; i++)
        memcpy(target + i * bytes, source + offsets[i] * size, (size_t)bytes);
}

static void gather_places(const Places *places, DType dtype, const void *source, void *target)
{
    int64_t size = (int64_t)dtype_size(dtype), bytes = places->block * size;
    if (bytes == sizeof(uint8_t))
        copy_blocks(sizeof(uint8_t), size, places, source, target);
    else if (bytes == sizeof(uint32_t))
        copy_blocks(sizeof(uint32_t), size, places, source, target);
    else if (bytes == sizeof(uint64_t))
        copy_blocks(sizeof(uint64_t), size, places, source, target);
    else
        copy_blocks(bytes, size, places, source, target);
}

static Status gather_infer(Infer *infer)
{
    const Type *data = infer->in[0], *indices = infer->in[1];
    int gathered;
    TRY(infer_axis(infer, 0, &gathered));
    TRY(infer_rank(infer, data->rank - 1 + indices->rank));
    Dim *next = infer->out->dims;
    for (int axis = 0; axis < data->rank; axis++) {
        if (axis != gathered)
            *next++ = data->dims[axis];
        for (int i = 0; axis == gathered && i < indices->rank; i++)
            *next++ = indices->dims[i];
    }
    return OK;
}

static Status gather_eval(Eval *eval)
{
    const Tensor *data = eval->in[0], *indices = eval->in[1];
    int axis = eval_axis(eval, 0);
    Lanes lanes = lanes_of(data, axis, axis + 1);
    Places places = {tensor_count(indices), lanes.inner, eval_scratch(eval, DTYPE_INT64, tensor_count(indices))};
    if (!places.offsets)
        return OUT_OF_MEMORY;
    read_elements(indices, 0, 1, places.count, DTYPE_INT64, places.offsets);
    for (int64_t i = 0; i < places.count; i++) {
        TRY(resolve_index(eval, lanes.length, &places.offsets[i]));
        places.offsets[i] *= lanes.inner;
    }
    for (int64_t outer = 0; outer < lanes.outer; outer++)
        gather_places(&places, data->dtype, element_at(data, outer * lanes.length * lanes.inner),
                      element_at(eval->out, outer * places.count * lanes.inner));
    return OK;
}

static Status gather_elements_infer(Infer *infer)
{
    TRY(check_element_indices(infer));
    copy_shape(infer->out, infer->in[1]);
    return OK;
}

static Status gather_elements_eval(Eval *eval)
{
    Places places;
    TRY(element_places(eval, &places));
    gather_places(&places, eval->out->dtype, eval->in[0]->data, eval->out->data);
    return OK;
}

static Status gather_nd_infer(Infer *infer)
{
    return infer_tuple_shape(infer, node_int(infer->node, "batch_dims", 0));
}

static Status gather_nd_eval(Eval *eval)
{
    Places places;
    TRY(tuple_places(eval, (int)node_int(eval->node, "batch_dims", 0), &places));
    gather_places(&places, eval->out->dtype, eval->in[0]->data, eval->out->data);
    return OK;
}

static void follow_run(const Link *link, int first, int count, int result_first, Dependence *on)
{
    for (int i = 0; i < count; i++)
        follow_axis(on, first + i, link->index[result_first + i]);
}

static void gather_depends(const Link *link, Dependence *on)
{
    int axis, rank = link->infer->in[0]->rank, added = link->infer->in[1]->rank;
    if (infer_axis(link->infer, 0, &axis) != OK)
        return;
    if (link->input == 1) {
        follow_run(link, 0, added, axis, on);
        return;
    }
    follow_run(link, 0, axis, 0, on);
    follow_run(link, axis + 1, rank - axis - 1, axis + added, on);
}

static void gather_elements_depends(const Link *link, Dependence *on)
{
    int indexed;
    if (infer_axis(link->infer, 0, &indexed) != OK)
        return;
    for (int axis = 0; axis < link->infer->in[0]->rank; axis++)
        if (link->input == 1 || axis != indexed)
            follow_axis(on, axis, link->index[axis]);
}

static void gather_nd_depends(const Link *link, Dependence *on)
{
    int tuples = link->infer->in[1]->rank - 1, kept = link->node->outputs[0]->type.rank - tuples;
    if (link->input == 1) {
        follow_run(link, 0, tuples, 0, on);
        return;
    }
    const Dim *data = link->infer->in[0]->dims, *indices = link->infer->in[1]->dims;
    int64_t batch_axes = node_int(link->node, "batch_dims", 0);
    for (int axis = 0; axis < batch_axes && dim_equal(data[axis], indices[axis]); axis++)
        follow_axis(on, axis, link->index[axis]);
    follow_run(link, link->infer->in[0]->rank - kept, kept, tuples, on);
}

#define ENTRY(name, since, infer_function, eval_function, ...)                                                         \
    ONNX_OP(name, since, {2, 2}, {1, 1}, {T_ANY, T_INDEX}, {T_AS_0}, .moved_inputs = INPUT(0),                         \
            .infer = (infer_function), .eval = (eval_function), .purposes = {[1] = FOR_INDICES}, __VA_ARGS__)

const OpDef gather_ops[] = {
    ENTRY("Gather", 1, gather_infer, gather_eval, .depends = gather_depends, .traits = OP_EXACT_RULES,
          .halves = HALVES_BOTH, .takes_any_rank = true),
    ENTRY("GatherElements", 11, gather_elements_infer, gather_elements_eval, .depends = gather_elements_depends,
          .halves = HALVES_BOTH),
    ENTRY("GatherND", 11, gather_nd_infer, gather_nd_eval, .depends = gather_nd_depends, .halves = HALVES_BOTH),
    {0},
};
