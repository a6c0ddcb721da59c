/*
 * Exporters read sizes off whichever activation is at hand, which keeps that activation alive after its block is
 * fused. Here every such computation is replaced by one that starts from the model's inputs.
 */

#include "simplify/simplify.h"
#include "simplify/steps.h"

static bool get_dims(const Value *value, Dim *dims)
{
    for (int axis = 0; axis < value->type.rank; axis++)
        dims[axis] = value_dim(value, axis);
    return value->type.rank != RANK_UNKNOWN;
}

static bool elements_are_known(const Value *value)
{
    return value->type.elements && value->type.rank != RANK_UNKNOWN && dim_is_constant(type_count(&value->type));
}

static bool follows_from_inputs(const Value *value)
{
    if (!elements_are_known(value))
        return false;
    const int64_t count = type_count(&value->type).constant;
    for (int64_t i = 0; i < count; i++)
        if (!dim_is_buildable(value->type.elements[i]))
            return false;
    return true;
}

static Value *rebuild(Builder *builder, const Value *value)
{
    const Type *type = &value->type;
    if (type->rank == 0)
        return build_cast(builder, build_size(builder, type->elements[0]), type->dtype);
    Dim dims[MAX_RANK];
    get_dims(value, dims);
    Value *list = build_shape(builder, (int)type_count(type).constant, type->elements);
    return build_cast(builder, build_reshape(builder, list, type->rank, dims), type->dtype);
}

/* Most targets can be written with 0 and -1, and then need no size at all. */
static void fix_reshape_target(Builder *builder, Node *reshape)
{
    const Value *output = reshape->outputs[0], *target = node_input(reshape, 1);
    Dim dims[MAX_RANK];
    int64_t numbers[MAX_RANK];
    if (!output || !target || !elements_are_known(target) || target->type.constant || !get_dims(output, dims) ||
        !constant_reshape_target(reshape->inputs[0], output->type.rank, dims, numbers))
        return;
    /* The sizes must come out the same when they are next inferred. */
    if (reshape->inputs[0]->type.rank == RANK_UNKNOWN ||
        !dim_equal(type_count(&reshape->inputs[0]->type), type_count(&output->type)))
        return;
    node_set_input(reshape, 1, build_ints(builder, output->type.rank, numbers));
    node_remove_attribute(reshape, "allowzero");
}

static void reroute_node(Builder *builder, Node *node)
{
    bool is_read = false;
    builder->before = node;
    for (int i = 0; i < node->output_count; i++) {
        Value *output = node->outputs[i];
        if (output && output->uses && follows_from_inputs(output))
            value_replace(output, rebuild(builder, output));
        is_read |= output && output->uses;
    }
    if (!is_read)
        node_remove(node);
    else if (node_is(node, "Reshape") && !node_is_guard(node))
        fix_reshape_target(builder, node);
}

/* Backwards, so that only the last node of each computation is rebuilt and the others are found dead. */
Status reroute_sizes(Graph *graph, Error *err)
{
    Builder builder = {.graph = graph, .prefix = "sizes", .err = err};
    FOR_EACH_NODE_BACKWARDS (node, graph)
        reroute_node(&builder, node);
    return builder.status;
}
