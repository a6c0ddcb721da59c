#include "graph/graph.h"

#include <string.h>

static Attribute *find(const Node *node, const char *name)
{
    for (size_t i = 0; i < node->attributes.count; i++)
        if (strcmp(node->attributes.items[i].name, name) == 0)
            return &node->attributes.items[i];
    return NULL;
}

static const Attribute *find_kind(const Node *node, const char *name, AttributeKind kind)
{
    const Attribute *attribute = find(node, name);
    return attribute && attribute->kind == kind && !attribute->reference ? attribute : NULL;
}

const Attribute *node_attribute(const Node *node, const char *name)
{
    return find(node, name);
}

int64_t node_int(const Node *node, const char *name, int64_t fallback)
{
    const Attribute *attribute = find_kind(node, name, ATTRIBUTE_INT);
    return attribute ? attribute->ints[0] : fallback;
}

float node_float(const Node *node, const char *name, float fallback)
{
    const Attribute *attribute = find_kind(node, name, ATTRIBUTE_FLOAT);
    return attribute ? attribute->floats[0] : fallback;
}

const char *node_string(const Node *node, const char *name, const char *fallback)
{
    const Attribute *attribute = find_kind(node, name, ATTRIBUTE_STRING);
    return attribute ? attribute->text : fallback;
}

const int64_t *node_ints(const Node *node, const char *name, size_t *count)
{
    static const int64_t empty[1];
    const Attribute *attribute = find_kind(node, name, ATTRIBUTE_INTS);
    *count = attribute ? attribute->count : 0;
    if (!attribute)
        return NULL;
    return attribute->count ? attribute->ints : empty;
}

const Tensor *node_tensor(const Node *node, const char *name)
{
    const Attribute *attribute = find_kind(node, name, ATTRIBUTE_TENSOR);
    return attribute ? attribute->tensor : NULL;
}

Graph *node_graph(const Node *node, const char *name)
{
    const Attribute *attribute = find_kind(node, name, ATTRIBUTE_GRAPH);
    return attribute && attribute->graphs ? attribute->graphs[0] : NULL;
}

void node_set_attribute(Node *node, Attribute attribute)
{
    for (size_t i = 0; attribute.graphs && i < attribute.count; i++)
        attribute.graphs[i]->owner = node;
    Attribute *existing = find(node, attribute.name);
    if (existing)
        *existing = attribute;
    else
        VECTOR_PUSH(node->graph->model->arena, node->attributes, attribute);
}

static void *keep(const Node *node, const void *bytes, size_t size)
{
    return arena_copy(node->graph->model->arena, bytes, size);
}

void node_set_int(Node *node, const char *name, int64_t value)
{
    node_set_attribute(node, (Attribute){name, ATTRIBUTE_INT, .count = 1, .ints = keep(node, &value, sizeof value)});
}

void node_set_float(Node *node, const char *name, float value)
{
    const float *kept = keep(node, &value, sizeof value);
    node_set_attribute(node, (Attribute){name, ATTRIBUTE_FLOAT, .count = 1, .floats = kept});
}

void node_set_string(Node *node, const char *name, const char *value)
{
    node_set_attribute(node, (Attribute){name, ATTRIBUTE_STRING, .count = strlen(value), .text = value});
}

void node_set_ints(Node *node, const char *name, const int64_t *values, size_t count)
{
    const int64_t *kept = keep(node, values, count * sizeof *values);
    node_set_attribute(node, (Attribute){name, ATTRIBUTE_INTS, .count = count, .ints = kept});
}

void node_set_tensor(Node *node, const char *name, const Tensor *tensor)
{
    node_set_attribute(node, (Attribute){name, ATTRIBUTE_TENSOR, .count = 1, .tensor = tensor});
}

void node_remove_attribute(Node *node, const char *name)
{
    Attribute *attribute = find(node, name);
    if (!attribute)
        return;
    const Attribute *last = &node->attributes.items[--node->attributes.count];
    memmove(attribute, attribute + 1, (size_t)(last - attribute) * sizeof *attribute);
}
