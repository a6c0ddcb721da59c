/* Models and graphs. */

#include "graph/graph.h"

#include <string.h>

Model *model_create(Arena *arena)
{
    Model *model = NEW(arena, Model);
    model->arena = arena;
    model->dims = dim_pool_create(arena);
    model->graph = graph_create(model, "");
    return model;
}

static Opset *find_opset(const Model *model, const char *domain)
{
    for (size_t i = 0; i < model->opsets.count; i++)
        if (strcmp(model->opsets.items[i].domain, domain) == 0)
            return &model->opsets.items[i];
    return NULL;
}

int64_t model_opset(const Model *model, const char *domain)
{
    const Opset *opset = find_opset(model, domain);
    return opset ? opset->version : 0;
}

void model_set_opset(Model *model, const char *domain, int64_t version)
{
    Opset *opset = find_opset(model, domain);
    if (opset)
        opset->version = version;
    else
        VECTOR_PUSH(model->arena, model->opsets, (Opset){domain, version});
}

static Property *find_property(const Properties *properties, const char *key)
{
    for (size_t i = 0; i < properties->count; i++)
        if (strcmp(properties->items[i].key, key) == 0)
            return &properties->items[i];
    return NULL;
}

const char *property_get(const Properties *properties, const char *key)
{
    const Property *property = find_property(properties, key);
    return property ? property->value : NULL;
}

void property_set(Arena *arena, Properties *properties, const char *key, const char *value)
{
    Property *property = find_property(properties, key);
    if (property)
        property->value = value;
    else
        VECTOR_PUSH(arena, *properties, (Property){key, value});
}

Graph *graph_create(Model *model, const char *name)
{
    Graph *graph = NEW(model->arena, Graph);
    graph->name = name;
    graph->model = model;
    graph->sink = node_create(graph, NULL, DOMAIN_ONNX, "", "");
    graph->first = graph->last = NULL;
    return graph;
}

Value *graph_add_input(Graph *graph, Port port)
{
    port.value = value_create(graph, port.name);
    port.value->is_input = true;
    port.value->type.dtype = port.dtype;
    VECTOR_PUSH(graph->model->arena, graph->inputs, port);
    return port.value;
}

void graph_add_output(Graph *graph, Port port, Value *value)
{
    node_set_input(graph->sink, (int)graph->outputs.count, value);
    VECTOR_PUSH(graph->model->arena, graph->outputs, port);
}

Value *graph_output(const Graph *graph, size_t index)
{
    return graph->sink->inputs[index];
}

static int64_t find_port(const Port *ports, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(ports[i].name, name) == 0)
            return (int64_t)i;
    return -1;
}

int64_t graph_find_input(const Graph *graph, const char *name)
{
    return find_port(graph->inputs.items, graph->inputs.count, name);
}

int64_t graph_find_output(const Graph *graph, const char *name)
{
    return find_port(graph->outputs.items, graph->outputs.count, name);
}

void graph_set_default(Value *input, const Tensor *tensor)
{
    input->initializer = tensor;
    VECTOR_PUSH(input->graph->model->arena, input->graph->initializers, input);
}

Value *graph_add_constant(Graph *graph, const char *name, const Tensor *tensor)
{
    Value *value = value_create(graph, name);
    value->type = type_of_tensor(tensor);
    graph_set_default(value, tensor);
    return value;
}

size_t graph_count_nodes(const Graph *graph)
{
    size_t count = 0;
    FOR_EACH_NODE (node, graph) {
        count++;
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            count += graph_count_nodes(subgraph);
    }
    return count;
}

bool node_is_read(const Node *node)
{
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && node->outputs[i]->uses)
            return true;
    return false;
}

void graph_sweep(Graph *graph)
{
    FOR_EACH_NODE_BACKWARDS (node, graph) {
        if (!node_is_read(node)) {
            node_remove(node);
            continue;
        }
        Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            graph_sweep(subgraph);
    }
    size_t kept = 0;
    for (size_t i = 0; i < graph->initializers.count; i++) {
        Value *value = graph->initializers.items[i];
        if (value->uses || value->is_input)
            graph->initializers.items[kept++] = value;
    }
    graph->initializers.count = kept;
}
