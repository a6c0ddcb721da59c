#include "ops/microsoft/steps.h"

#include "ops/eval.h"

#include <string.h>

const Tensor *step_converted(Steps *steps, const Tensor *tensor, DType dtype)
{
    if (steps->status != OK || !tensor)
        return NULL;
    Tensor *converted = NEW(steps->eval->arena, Tensor);
    steps->status = eval_converted(steps->eval, tensor, dtype, converted);
    return steps->status == OK ? converted : NULL;
}

const Tensor *step_input(Steps *steps, int index)
{
    const Tensor *input = eval_input(steps->eval, index);
    return input && dtype_is_float(input->dtype) ? step_converted(steps, input, wide_dtype(input->dtype)) : input;
}

const Tensor *step_scalar(Steps *steps, const Tensor *like, double value)
{
    if (!like)
        return NULL;
    return step_converted(steps, tensor_create(steps->eval->arena, DTYPE_FLOAT64, 0, NULL, &value), like->dtype);
}

void step_set_float(Steps *steps, const char *name, float value)
{
    Arena *arena = steps->eval->arena;
    const float *kept = arena_copy(arena, &value, sizeof value);
    VECTOR_PUSH(arena, steps->attributes, (Attribute){name, ATTRIBUTE_FLOAT, .count = 1, .floats = kept});
}

void step_set_string(Steps *steps, const char *name, const char *value)
{
    VECTOR_PUSH(steps->eval->arena, steps->attributes,
                (Attribute){name, ATTRIBUTE_STRING, .count = strlen(value), .text = value});
}

const Tensor *step_with(Steps *steps, const char *op_type, int count, const Tensor *const *in, int output_count)
{
    if (steps->status != OK)
        return NULL;
    Eval *eval = steps->eval;
    Node node = {
        .name = node_label(eval->node),
        .domain = DOMAIN_ONNX,
        .op_type = op_type,
        .op = op_find(DOMAIN_ONNX, op_type, NEWEST_OPSET),
        .input_count = count,
        .output_count = output_count,
        .inputs = NEW_ARRAY(eval->arena, Value *, (size_t)count),
        .outputs = NEW_ARRAY(eval->arena, Value *, (size_t)output_count),
        .attributes = steps->attributes,
        .graph = eval->node->graph,
    };
    steps->attributes = (Attributes){0};
    /* Evaluation asks of a value only whether it is there. */
    Value present = {.name = ""};
    for (int i = 0; i < count; i++)
        node.inputs[i] = in[i] ? &present : NULL;
    for (int i = 0; i < output_count; i++)
        node.outputs[i] = &present;
    Tensor *out = NEW_ARRAY(eval->arena, Tensor, (size_t)output_count);
    steps->status = node_evaluate(&node, in, out, eval->arena, eval->err);
    return steps->status == OK ? out : NULL;
}

const Tensor *step_unary(Steps *steps, const char *op_type, const Tensor *x)
{
    return step_with(steps, op_type, 1, &x, 1);
}

const Tensor *step_binary(Steps *steps, const char *op_type, const Tensor *a, const Tensor *b)
{
    return step_with(steps, op_type, 2, (const Tensor *[]){a, b}, 1);
}

const Tensor *step_dequantized(Steps *steps, int index, int scale, int zero_point)
{
    const Tensor *codes = step_converted(steps, eval_input(steps->eval, index), DTYPE_FLOAT32);
    const Tensor *zero = step_converted(steps, eval_input(steps->eval, zero_point), DTYPE_FLOAT32);
    return step_binary(steps, "Mul", zero ? step_binary(steps, "Sub", codes, zero) : codes,
                       step_converted(steps, eval_input(steps->eval, scale), DTYPE_FLOAT32));
}

const Tensor *step_add_bias(Steps *steps, const Tensor *x, int index)
{
    const Tensor *bias = step_input(steps, index);
    return bias ? step_binary(steps, "Add", x, bias) : x;
}

Status steps_finish(Steps *steps, const Tensor *result)
{
    TRY(steps->status);
    Eval *eval = steps->eval;
    if (tensor_count(result) != tensor_count(eval->out))
        return reject(eval, "a scale or bias would enlarge the result to %s",
                      shape_format(eval->arena, result->rank, result->dims));
    store_result(result, eval->out);
    return OK;
}

Status infer_as(Infer *infer, const char *op_type)
{
    return op_find(DOMAIN_ONNX, op_type, NEWEST_OPSET)->infer(infer);
}
