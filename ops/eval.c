#include "ops/eval.h"

#include <string.h>

const Tensor *eval_input(const Eval *eval, int index)
{
    return node_input(eval->node, index) ? eval->in[index] : NULL;
}

Tensor *eval_output(const Eval *eval, int index)
{
    return node_output(eval->node, index) ? &eval->out[index] : NULL;
}

int eval_axis(const Eval *eval, int64_t fallback)
{
    int64_t axis = node_int(eval->node, "axis", fallback);
    return (int)(axis < 0 ? axis + eval->in[0]->rank : axis);
}

int eval_choice(const Eval *eval, const char *attribute, const char *const *choices)
{
    int choice;
    return infer_choice(&(Infer){eval->node, .err = eval->err}, attribute, choices, &choice) == OK ? choice : 0;
}

Status eval_copy(Eval *eval)
{
    size_t bytes = tensor_bytes(eval->out);
    if (bytes && eval->out->data != eval->in[0]->data)
        memcpy(eval->out->data, eval->in[0]->data, bytes);
    return OK;
}

void *eval_scratch(Eval *eval, DType dtype, int64_t count)
{
    Tensor vector = {dtype, 1, {count}};
    if (tensor_allocate(eval->arena, &vector, eval->err) == OK)
        return vector.data;
    eval->err->status = OUT_OF_MEMORY;
    return NULL;
}

Status eval_staging(Eval *eval, const Tensor *target, DType dtype, Tensor *staging)
{
    *staging = *target;
    staging->dtype = dtype;
    return dtype == target->dtype ? OK : tensor_allocate(eval->arena, staging, eval->err);
}

void store_result(const Tensor *staging, Tensor *target)
{
    if (staging->data != target->data)
        cast_elements(staging->dtype, staging->data, target->dtype, target->data, tensor_count(target));
}

Status eval_converted(Eval *eval, const Tensor *tensor, DType dtype, Tensor *converted)
{
    TRY(eval_staging(eval, tensor, dtype, converted));
    store_result(tensor, converted);
    return OK;
}

DType wide_dtype(DType dtype)
{
    if (!dtype_is_float(dtype))
        return DTYPE_INT64;
    return dtype == DTYPE_FLOAT64 ? DTYPE_FLOAT64 : DTYPE_FLOAT32;
}

bool dtype_is_signed(DType dtype)
{
    return dtype == DTYPE_INT2 || dtype == DTYPE_INT4 || dtype == DTYPE_INT8 || dtype == DTYPE_INT16 ||
           dtype == DTYPE_INT32 || dtype == DTYPE_INT64;
}

void *element_at(const Tensor *tensor, int64_t index)
{
    return (char *)tensor->data + index * (int64_t)dtype_size(tensor->dtype);
}

void fill_tensor(Tensor *tensor, const void *element)
{
    if (element)
        copy_elements(dtype_size(tensor->dtype), element, 0, tensor->data, 1, tensor_count(tensor));
    else if (tensor_bytes(tensor))
        memset(tensor->data, 0, tensor_bytes(tensor));
}

Lanes lanes_of(const Tensor *tensor, int first, int end)
{
    return (Lanes){shape_count(first, tensor->dims), shape_count(end - first, tensor->dims + first),
                   shape_count(tensor->rank - end, tensor->dims + end)};
}

int64_t lane_count(Lanes lanes)
{
    return lanes.outer * lanes.inner;
}

int64_t lane_start(Lanes lanes, int64_t lane)
{
    return lane / lanes.inner * lanes.length * lanes.inner + lane % lanes.inner;
}

void read_lane(const Tensor *tensor, Lanes lanes, int64_t lane, DType dtype, void *buffer)
{
    read_elements(tensor, lane_start(lanes, lane), lanes.inner, lanes.length, dtype, buffer);
}

void write_lane(Tensor *tensor, Lanes lanes, int64_t lane, DType dtype, const void *buffer)
{
    write_elements(tensor, lane_start(lanes, lane), lanes.inner, lanes.length, dtype, buffer);
}
