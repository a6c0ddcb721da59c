/* Exporters spell split, unbind and stack with sequences, for which we have no type. */

#include "ops/infer.h"
#include "simplify/steps.h"

enum { MAX_CONSTANT_DEPTH = 4 };

/* Infers the few nodes by which exporters make a small constant. */
static bool infer_constant(Value *value, int depth)
{
    if (!value || value->type.constant || value->type.elements)
        return true;
    Node *node = value->producer;
    if (!node || depth == MAX_CONSTANT_DEPTH)
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (!infer_constant(node->inputs[i], depth + 1))
            return false;
    Error ignored; /* inference proper will report it */
    return node_infer(node, &ignored) == OK && (value->type.constant || value->type.elements);
}

static bool read_constant(Value *value, List *list)
{
    if (!value || !infer_constant(value, 0) || !dtype_is_integer(value->type.dtype))
        return false;
    *list = list_of_type(&value->type);
    return list->count > 0 && list->count <= MAX_TRACKED_ELEMENTS && list_is_constant(list);
}

/* False if it is out of range. */
static bool count_from_front(int64_t *position, int64_t count)
{
    *position += *position < 0 ? count : 0;
    return *position >= 0 && *position < count;
}

static Value *piece_of_split(Builder *builder, const Node *split, int64_t position)
{
    Value *whole = node_input(split, 0), *given = node_input(split, 1);
    const int64_t axis = node_int(split, "axis", 0);
    if (!whole || axis < -MAX_RANK || axis >= MAX_RANK)
        return NULL;
    if (!given) {
        Value *index =
            build_constant(builder, tensor_create(split->graph->model->arena, DTYPE_INT64,
                                                  node_int(split, "keepdims", 1) != 0, (int64_t[]){1}, &position));
        return build_on_axis(builder, "Gather", (int)axis, VALUES(whole, index));
    }
    List sizes;
    if (!read_constant(given, &sizes))
        return NULL;
    const bool even = given->type.rank == 0;
    if (even ? position < 0 : !count_from_front(&position, sizes.count))
        return NULL;
    Dim size = list_at(&sizes, even ? 0 : position), start = even ? dim_mul(size, dim_of(position)) : dim_of(0);
    for (int64_t i = 0; !even && i < position; i++)
        start = dim_add(start, list_at(&sizes, i));
    if (start.constant < 0 || size.constant < 0)
        return NULL;
    return build_slice(builder, whole, (int)axis, start.constant, dim_add(start, size).constant);
}

static Value *element_of_sequence(Builder *builder, const Node *node, const Node *maker)
{
    List given;
    if (!read_constant(node_input(node, 1), &given))
        return NULL;
    int64_t position = list_at(&given, 0).constant;
    if (node_is(maker, "SplitToSequence"))
        return piece_of_split(builder, maker, position);
    const bool listed = node_is(maker, "SequenceConstruct") && count_from_front(&position, maker->input_count);
    return listed ? maker->inputs[position] : NULL;
}

static Value *joined_sequence(Builder *builder, const Node *node, const Node *maker)
{
    const int64_t axis = node_int(node, "axis", MAX_RANK);
    if (!node_is(maker, "SequenceConstruct") || maker->input_count == 0 || axis < -MAX_RANK || axis >= MAX_RANK)
        return NULL;
    Value **parts = NEW_ARRAY(node->graph->model->arena, Value *, (size_t)maker->input_count);
    for (int i = 0; i < maker->input_count; i++) {
        if (!maker->inputs[i])
            return NULL;
        parts[i] = build_unsqueeze(builder, maker->inputs[i], node_int(node, "new_axis", 0) != 0, &axis);
    }
    return build_concat(builder, (int)axis, maker->input_count, parts);
}

Status remove_sequences(Graph *graph, Error *err)
{
    if (model_opset(graph->model, DOMAIN_ONNX) < BUILDER_OPSET)
        return OK;
    FOR_EACH_NODE (node, graph) {
        const bool picks = node_is(node, "SequenceAt");
        if ((!picks && !node_is(node, "ConcatFromSequence")) || !node_input(node, 0) || !node_output(node, 0))
            continue;
        Builder builder = {graph, node, node->name, OK, err};
        Value *tensor = (picks ? element_of_sequence : joined_sequence)(&builder, node, node->inputs[0]->producer);
        TRY(builder.status);
        if (tensor)
            value_replace(node->outputs[0], tensor);
    }
    return OK;
}
