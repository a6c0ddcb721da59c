/* Operators that make a tensor from attributes, shapes and a few numbers. */

#include "graph/recipe.h"
#include "ops/elements.h"
#include "ops/eval.h"
#include "ops/families.h"

#include <math.h>
#include <string.h>

/* NULL for strings and sparse tensors. */
static const Tensor *constant_tensor(const Node *node, Arena *arena)
{
    for (size_t i = 0; i < node->attributes.count; i++) {
        const Attribute *value = &node->attributes.items[i];
        int64_t count = (int64_t)value->count;
        if (value->reference)
            continue;
        if (value->kind == ATTRIBUTE_TENSOR)
            return value->tensor;
        if (value->kind == ATTRIBUTE_INT || value->kind == ATTRIBUTE_INTS)
            return tensor_create(arena, DTYPE_INT64, value->kind == ATTRIBUTE_INTS, &count, value->ints);
        if (value->kind == ATTRIBUTE_FLOAT || value->kind == ATTRIBUTE_FLOATS)
            return tensor_create(arena, DTYPE_FLOAT32, value->kind == ATTRIBUTE_FLOATS, &count, value->floats);
    }
    return NULL;
}

static Status constant_infer(Infer *infer)
{
    if (infer->node->attributes.count == 0)
        return reject(infer, "has no value");
    const Tensor *tensor = constant_tensor(infer->node, infer->arena);
    if (!tensor || !dtype_bits(tensor->dtype))
        return unsupported(infer, "only dense tensors of numbers are implemented");
    *infer->out = type_of_tensor(tensor);
    if (!infer->pool)
        infer->out->constant = NULL;
    return OK;
}

static Status constant_eval(Eval *eval)
{
    tensor_read(constant_tensor(eval->node, eval->arena), 0, tensor_count(eval->out), eval->out->data);
    return OK;
}

static Status constant_of_shape_infer(Infer *infer)
{
    const Tensor *value = node_tensor(infer->node, "value");
    if (value && tensor_count(value) != 1)
        return reject(infer, "the value has %" PRId64 " elements, but must have one", tensor_count(value));
    infer->out->dtype = value ? value->dtype : DTYPE_FLOAT32;
    if (is_to_run(infer) && !dtype_size(infer->out->dtype))
        return unsupported(infer, "the element type %s is not implemented here", dtype_name(infer->out->dtype));
    TRY(infer_listed_shape(infer, 0));

    Dim *elements = value ? track_output(infer) : NULL;
    for (int i = 0; elements && i < tracked_count(infer->out); i++)
        elements[i] = dim_of(tensor_integer(value, 0));
    return OK;
}

static Status constant_of_shape_eval(Eval *eval)
{
    const Tensor *value = node_tensor(eval->node, "value");
    double element[2]; /* as wide as the widest complex number */
    if (value)
        tensor_read(value, 0, 1, element);
    fill_tensor(eval->out, value ? element : NULL);
    return OK;
}

static int shape_bound(const Node *node, const char *attribute, int fallback, int rank)
{
    int64_t bound = node_int(node, attribute, fallback);
    bound += bound < 0 ? rank : 0;
    return bound < 0 ? 0 : bound > rank ? rank : (int)bound;
}

static Status shape_infer(Infer *infer)
{
    const Type *input = infer->in[0];
    TRY(infer_rank(infer, 1));
    if (input->rank == RANK_UNKNOWN)
        return OK;
    int start = shape_bound(infer->node, "start", 0, input->rank);
    int end = shape_bound(infer->node, "end", input->rank, input->rank);
    infer->out->dims[0] = dim_of(end > start ? end - start : 0);
    Dim *elements = track_output(infer);
    for (int axis = start; elements && axis < end; axis++)
        elements[axis - start] = input->dims[axis];
    return OK;
}

static Status shape_eval(Eval *eval)
{
    const Tensor *input = eval->in[0];
    memcpy(eval->out->data, input->dims + shape_bound(eval->node, "start", 0, input->rank), tensor_bytes(eval->out));
    return OK;
}

static Status size_infer(Infer *infer)
{
    infer->out->rank = 0;
    Dim *elements = infer->in[0]->rank == RANK_UNKNOWN ? NULL : track_output(infer);
    if (elements)
        elements[0] = type_count(infer->in[0]);
    return OK;
}

static Status size_eval(Eval *eval)
{
    *(int64_t *)eval->out->data = tensor_count(eval->in[0]);
    return OK;
}

enum { RANGE_START, RANGE_LIMIT, RANGE_DELTA, RANGE_INPUTS };

static bool range_parameter(const Infer *infer, int input, Dim *value)
{
    if (dtype_is_float(infer->in[input]->dtype))
        return infer->pool && whole_element(infer->node->inputs[input], 0, value);
    List list = infer_list(infer, input, NULL);
    if (list.known)
        *value = list_at(&list, 0);
    return list.known;
}

static Status real_range_infer(Infer *infer)
{
    const double too_many = 0x1p62;
    double start = tensor_double(infer->in[RANGE_START]->constant, 0);
    double limit = tensor_double(infer->in[RANGE_LIMIT]->constant, 0);
    double delta = tensor_double(infer->in[RANGE_DELTA]->constant, 0);
    /* The difference is rounded as ONNX Runtime rounds it, since that can decide the count. */
    double span = infer->out->dtype == DTYPE_FLOAT64 ? limit - start : (float)(limit - start);
    double count = ceil(span / delta);
    if (delta == 0 || !(count < too_many))
        return reject(infer, "there is no end to the steps of %g from %g to %g", delta, start, limit);
    infer->out->dims[0] = dim_of(count > 0 ? (int64_t)count : 0);
    return OK;
}

static Status range_infer(Infer *infer)
{
    bool real_constants = dtype_is_float(infer->out->dtype), known = true;
    Dim given[RANGE_INPUTS];
    for (int i = 0; i < RANGE_INPUTS; i++) {
        TRY(require_scalar(infer, i));
        real_constants &= infer->in[i]->constant != NULL;
        known &= range_parameter(infer, i, &given[i]);
    }
    TRY(infer_rank(infer, 1));
    if (real_constants)
        return real_range_infer(infer);
    if (!known)
        return OK;

    Dim start = given[RANGE_START], limit = given[RANGE_LIMIT], delta = given[RANGE_DELTA];
    if (dim_is(delta, 0))
        return reject(infer, "the step is 0");
    if (dim_at_least(delta, dim_of(0)))
        infer->out->dims[0] = count_steps(dim_sub(limit, start), delta);
    else if (dim_at_least(dim_of(0), delta))
        infer->out->dims[0] = count_steps(dim_sub(start, limit), dim_negate(delta));

    Dim *elements = track_output(infer);
    for (int i = 0; elements && i < tracked_count(infer->out); i++)
        elements[i] = i ? dim_add(elements[i - 1], delta) : start;
    return OK;
}

static Status range_eval(Eval *eval)
{
    Tensor *out = eval->out, wide;
    bool real = dtype_is_float(out->dtype);
    TRY(eval_staging(eval, out, real ? DTYPE_FLOAT64 : DTYPE_INT64, &wide));
    if (real) {
        double start = tensor_double(eval->in[RANGE_START], 0), delta = tensor_double(eval->in[RANGE_DELTA], 0);
        for (int64_t i = 0; i < out->dims[0]; i++)
            ((double *)wide.data)[i] = start + (double)i * delta;
    } else {
        uint64_t start = tensor_integer(eval->in[RANGE_START], 0), delta = tensor_integer(eval->in[RANGE_DELTA], 0);
        for (int64_t i = 0, count = out->dims[0]; i < count; i++)
            ((uint64_t *)wide.data)[i] = start + (uint64_t)i * delta;
    }
    store_result(&wide, out);
    return OK;
}

static Status eye_like_infer(Infer *infer)
{
    TRY(require_rank(infer, 0, 2, 2));
    TRY(infer_dtype(infer, "dtype", infer->in[0]->dtype, &infer->out->dtype));
    return infer_same_shape(infer);
}

static Status eye_like_eval(Eval *eval)
{
    Tensor *out = eval->out;
    int64_t shift = node_int(eval->node, "k", 0), columns = out->dims[1];
    fill_tensor(out, NULL);
    for (int64_t row = 0; row < out->dims[0]; row++)
        if (shift >= -row && shift < columns - row)
            store_integer(out->dtype, out->data, row * columns + row + shift, 1);
    return OK;
}

const OpDef source_ops[] = {
    ONNX_OP("Constant", 1, {0, 0}, {1, 1}, .infer = constant_infer, .eval = constant_eval),
    ONNX_OP("ConstantOfShape", 9, {1, 1}, {1, 1}, {T_INDEX}, .traits = OP_TAKES_UNRANKED, .shape_inputs = INPUT(0),
            .infer = constant_of_shape_infer, .eval = constant_of_shape_eval),
    ONNX_OP("Shape", 1, {1, 1}, {1, 1}, {T_CUSTOM}, {T_INT64}, OP_READS_SHAPE | OP_TAKES_UNRANKED, .infer = shape_infer,
            .eval = shape_eval),
    ONNX_OP("Size", 1, {1, 1}, {1, 1}, {T_CUSTOM}, {T_INT64}, OP_READS_SHAPE | OP_TAKES_UNRANKED, .infer = size_infer,
            .eval = size_eval),
    ONNX_OP("Range", 11, {3, 3}, {1, 1}, {T_NUMBER, T_AS_0, T_AS_0}, {T_AS_0}, OP_TAKES_UNRANKED,
            .shape_inputs = INPUT(0) | INPUT(1) | INPUT(2), .infer = range_infer, .eval = range_eval),
    ONNX_OP("EyeLike", 9, {1, 1}, {1, 1}, .traits = OP_READS_SHAPE | OP_TAKES_UNRANKED, .infer = eye_like_infer,
            .eval = eye_like_eval),
    {0},
};
