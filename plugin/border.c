#include "plugin/border.h"

#include <string.h>

#define BORDER_DOMAIN "onnx_fuse.host"

static Value *add_step(Graph *graph, Node *before, const char *domain, const char *op_type, Value *source, Type type)
{
    Node *node = node_create(graph, before, domain, op_type, "ONNX Runtime");
    node_set_input(node, 0, source);
    node_add_output(node, 0, source->name)->type = type;
    return node->outputs[0];
}

/* The host's other sizes may be stale records, but the layers need to know how wide their input is. */
static void close_input(Graph *graph, Port *port)
{
    int last = port->rank - 1;
    bool has_width = last >= 2 && dtype_is_float(port->dtype) && port->sizes[last] > 0;
    for (int axis = 0; axis < port->rank - has_width; axis++)
        port->sizes[axis] = -1;
    Type type = {port->dtype, port->rank};
    Value *hidden = add_step(graph, graph->first, BORDER_DOMAIN, "Border", port->value, type);
    value_replace(port->value, hidden);
    if (!has_width)
        return;
    int64_t shape[MAX_RANK] = {0};
    shape[last] = port->sizes[last];
    Value *shaped = add_step(graph, hidden->producer->next, DOMAIN_ONNX, "Reshape", hidden, type);
    value_replace(hidden, shaped);
    const Tensor *sizes = tensor_create(graph->model->arena, DTYPE_INT64, 1, &(int64_t){port->rank}, shape);
    node_set_input(shaped->producer, 1, graph_add_constant(graph, "width", sizes));
}

void close_border(Graph *graph, const Table *shared)
{
    for (Port *port = graph->inputs.items; port < graph->inputs.items + graph->inputs.count; port++)
        if (table_get_text(shared, port->name))
            close_input(graph, port);
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const Port *port = &graph->outputs.items[i];
        if (table_get_text(shared, port->name))
            node_set_input(graph->sink, (int)i,
                           add_step(graph, NULL, BORDER_DOMAIN, "Border", graph_output(graph, i),
                                    (Type){port->dtype, port->rank}));
    }
}

static Value *add_cast(Graph *graph, Node *before, Value *source, DType dtype)
{
    Value *result = add_step(graph, before, DOMAIN_ONNX, "Cast", source, (Type){dtype, source->type.rank});
    node_set_int(result->producer, "to", dtype);
    return result;
}

/* A conversion changes the type of a cache. */
void open_border(Graph *graph, const Graph *before)
{
    FOR_EACH_NODE (node, graph) {
        if (strcmp(node->domain, BORDER_DOMAIN) == 0) {
            value_replace(node->outputs[0], node->inputs[0]);
            node_remove(node);
        }
    }
    for (size_t i = 0; i < graph->inputs.count; i++) {
        Port *port = &graph->inputs.items[i];
        if (port->dtype != before->inputs.items[i].dtype)
            value_replace(port->value, add_cast(graph, graph->first, port->value, port->dtype));
        port->value->type.dtype = port->dtype = before->inputs.items[i].dtype;
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        Port *port = &graph->outputs.items[i];
        if (port->dtype != before->outputs.items[i].dtype)
            node_set_input(graph->sink, (int)i,
                           add_cast(graph, NULL, graph_output(graph, i), before->outputs.items[i].dtype));
        port->dtype = before->outputs.items[i].dtype;
    }
}
