#include "api/tensor.h"

#include <math.h>

static Status check_layout(const OnnxFuseTensor *given, Error *err)
{
    DType dtype = (DType)given->type;
    if (!dtype_bits(dtype))
        return fail(err, BAD_INPUT, "tensors of type %d are not supported", (int)given->type);
    if (given->rank < 0 || given->rank > MAX_RANK)
        return fail(err, BAD_INPUT, "the rank is %d, but must be from 0 to %d", given->rank, MAX_RANK);
    if (given->rank && !given->shape)
        return fail(err, BAD_INPUT, "the shape is NULL");
    if (!shape_is_sane(given->rank, given->shape))
        return fail(err, BAD_INPUT, "a size is negative or too large");
    return OK;
}

static Tensor described_tensor(const OnnxFuseTensor *given)
{
    Tensor tensor = {.dtype = (DType)given->type, .rank = given->rank, .data = (void *)given->data};
    for (int axis = 0; axis < given->rank; axis++)
        tensor.dims[axis] = given->shape[axis];
    return tensor;
}

Status tensor_from_public(const OnnxFuseTensor *given, NamedTensor *tensor, Error *err)
{
    static const int64_t no_elements; /* stands for the NULL that an empty tensor may bring */
    if (!given->name)
        return fail(err, BAD_INPUT, "an input has no name");
    if (check_layout(given, err) != OK)
        return add_context(err, "input %s", given->name);
    *tensor = (NamedTensor){given->name, described_tensor(given), given->memory == ONNXFUSE_DEVICE};
    size_t element_size = dtype_size(tensor->tensor.dtype);
    if (!tensor_count(&tensor->tensor)) {
        tensor->tensor.data = (void *)&no_elements;
        tensor->on_device = false;
    } else if (!given->data) {
        return fail(err, BAD_INPUT, "input %s: the data is NULL", given->name);
    } else if (element_size && (uintptr_t)given->data % element_size) {
        return fail(err, BAD_INPUT, "input %s: the data is not aligned to %zu bytes", given->name, element_size);
    }
    return OK;
}

OnnxFuseTensor tensor_to_public(const NamedTensor *tensor)
{
    return (OnnxFuseTensor){
        .name = tensor->name,
        .type = (OnnxFuseType)tensor->tensor.dtype,
        .rank = tensor->tensor.rank,
        .shape = tensor->tensor.dims,
        .data = tensor->tensor.data,
        .memory = tensor->on_device ? ONNXFUSE_DEVICE : ONNXFUSE_HOST,
    };
}

const char *onnxfuse_type_name(OnnxFuseType type)
{
    return dtype_name((DType)type);
}

static bool is_well_described(const OnnxFuseTensor *given)
{
    Error ignored;
    return given && check_layout(given, &ignored) == OK;
}

size_t onnxfuse_tensor_bytes(const OnnxFuseTensor *tensor)
{
    if (!is_well_described(tensor))
        return 0;
    Tensor described = described_tensor(tensor);
    return tensor_bytes(&described);
}

double onnxfuse_tensor_element(const OnnxFuseTensor *tensor, int64_t index)
{
    if (!is_well_described(tensor) || !tensor->data || tensor->memory != ONNXFUSE_HOST)
        return NAN;
    if (!dtype_is_number((DType)tensor->type) || index < 0 || index >= shape_count(tensor->rank, tensor->shape))
        return NAN;
    return load_double((DType)tensor->type, tensor->data, index);
}
