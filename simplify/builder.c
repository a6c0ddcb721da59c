#include "simplify/builder.h"

#include "ops/op.h"

#include <string.h>

/* ReduceSum has taken its axes as an input since opset 13. */
enum { REDUCE_AXES_INPUT_OPSET = 18 };

static Model *model_of(const Builder *builder)
{
    return builder->graph->model;
}

static const char *new_name(const Builder *builder, const char *what)
{
    if (!builder->prefix || !builder->prefix[0])
        return what;
    return arena_printf(model_of(builder)->arena, "%s/%s", builder->prefix, what);
}

Node *build_begin(Builder *builder, const char *domain, const char *op_type, int count, Value *const *inputs)
{
    if (strcmp(domain, DOMAIN_MICROSOFT) == 0 && !model_opset(model_of(builder), domain))
        model_set_opset(model_of(builder), domain, 1);
    Node *node = node_create(builder->graph, builder->before, domain, op_type, new_name(builder, op_type));
    while (count > 0 && !inputs[count - 1])
        count--;
    for (int i = 0; i < count; i++)
        node_set_input(node, i, inputs[i]);
    return node;
}

Value *build_end(Builder *builder, Node *node, int output_count)
{
    Arena *arena = model_of(builder)->arena;
    for (int i = 0; i < output_count; i++)
        node_add_output(node, i, arena_printf(arena, "%s_output_%d", node->name, i));
    size_t bindings = dim_binding_count(model_of(builder)->dims);
    if (builder->status == OK)
        builder->status = node_infer(node, builder->err);
    /* No engine takes lengths beyond int32, and our slices are right on empty tensors too: neither needs a guard. */
    if (node_is(node, "Slice") || (node_output(node, 0) && node->outputs[0]->type.dtype == DTYPE_INT32))
        dim_unbind_to(model_of(builder)->dims, bindings);
    return node_output(node, 0);
}

Value *build_op(Builder *builder, const char *op_type, int count, Value *const *inputs)
{
    return build_end(builder, build_begin(builder, DOMAIN_ONNX, op_type, count, inputs), 1);
}

Value *build_constant(Builder *builder, const Tensor *tensor)
{
    return graph_add_constant(builder->graph, new_name(builder, "constant"), tensor);
}

Value *build_scalar(Builder *builder, DType dtype, double value)
{
    Tensor *tensor = tensor_create(model_of(builder)->arena, dtype, 0, NULL, NULL);
    store_double(dtype, tensor->data, 0, value);
    return build_constant(builder, tensor);
}

Value *build_ints(Builder *builder, int count, const int64_t *values)
{
    const int64_t length = count;
    return build_constant(builder, tensor_create(model_of(builder)->arena, DTYPE_INT64, 1, &length, values));
}

Value *build_cast(Builder *builder, Value *value, DType dtype)
{
    if (value->type.dtype == dtype)
        return value;
    Node *node = build_begin(builder, DOMAIN_ONNX, "Cast", VALUES(value));
    node_set_int(node, "to", dtype);
    return build_end(builder, node, 1);
}

Value *build_transpose(Builder *builder, Value *value, int rank, const int64_t *permutation)
{
    int in_place = 0;
    while (in_place < rank && permutation[in_place] == in_place)
        in_place++;
    if (in_place == rank)
        return value;
    Node *node = build_begin(builder, DOMAIN_ONNX, "Transpose", VALUES(value));
    node_set_ints(node, "perm", permutation, (size_t)rank);
    return build_end(builder, node, 1);
}

Value *build_unsqueeze(Builder *builder, Value *value, int count, const int64_t *axes)
{
    return count ? BUILD(builder, "Unsqueeze", value, build_ints(builder, count, axes)) : value;
}

Value *build_on_axis(Builder *builder, const char *op_type, int axis, int count, Value *const *inputs)
{
    Node *node = build_begin(builder, DOMAIN_ONNX, op_type, count, inputs);
    node_set_int(node, "axis", axis);
    return build_end(builder, node, 1);
}

Value *build_concat(Builder *builder, int axis, int count, Value *const *parts)
{
    return count == 1 ? parts[0] : build_on_axis(builder, "Concat", axis, count, parts);
}

Value *build_slice(Builder *builder, Value *value, int axis, int64_t start, int64_t end)
{
    const bool has_axis = axis < value->type.rank && -axis <= value->type.rank;
    if (start == 0 && (end == INT64_MAX || (has_axis && dim_at_least(dim_of(end), value_dim(value, axis)))))
        return value;
    Value *starts = build_ints(builder, INTS(start));
    Value *ends = build_ints(builder, INTS(end));
    return BUILD(builder, "Slice", value, starts, ends, build_ints(builder, INTS(axis)));
}

Value *build_reduce(Builder *builder, const char *op_type, Value *value, int axis, bool keep_axis)
{
    const bool axes_are_input =
        strcmp(op_type, "ReduceSum") == 0 || model_opset(model_of(builder), DOMAIN_ONNX) >= REDUCE_AXES_INPUT_OPSET;
    Node *node = build_begin(builder, DOMAIN_ONNX, op_type, VALUES(value));
    node_set_int(node, "keepdims", keep_axis);
    if (axis != REDUCE_ALL && axes_are_input)
        node_set_input(node, 1, build_ints(builder, INTS(axis)));
    else if (axis != REDUCE_ALL)
        node_set_ints(node, "axes", (int64_t[]){axis}, 1);
    return build_end(builder, node, 1);
}
