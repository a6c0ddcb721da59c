/* Nodes, their place in a graph, and their edges. */

#include "graph/graph.h"

#include <string.h>

static Arena *arena_of(const Node *node)
{
    return node->graph->model->arena;
}

static void link_node(Node *node, Graph *graph, Node *before)
{
    node->graph = graph;
    node->next = before;
    node->previous = before ? before->previous : graph->last;
    *(node->previous ? &node->previous->next : &graph->first) = node;
    *(before ? &before->previous : &graph->last) = node;
}

static void unlink_node(Node *node)
{
    *(node->previous ? &node->previous->next : &node->graph->first) = node->next;
    *(node->next ? &node->next->previous : &node->graph->last) = node->previous;
}

Node *node_create(Graph *graph, Node *before, const char *domain, const char *op_type, const char *name)
{
    Node *node = NEW(graph->model->arena, Node);
    node->name = name;
    node->domain = domain;
    node->op_type = op_type;
    node->overload = "";
    node->id = graph->model->node_count++;
    link_node(node, graph, before);
    return node;
}

void node_move(Node *node, Graph *graph, Node *before)
{
    unlink_node(node);
    link_node(node, graph, before);
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            node->outputs[i]->graph = graph;
}

/* Edge lists have room up to a power of two, so that a Concat of thousands is built in linear time. */
static size_t room_for(int count)
{
    size_t room = count ? 1 : 0;
    while (room < (size_t)count)
        room *= 2;
    return room;
}

static void *widen(Arena *arena, void *pointers, int count, int needed)
{
    if (room_for(needed) <= room_for(count))
        return pointers;
    void *wider = arena_alloc(arena, room_for(needed), sizeof(void *));
    return count ? memcpy(wider, pointers, (size_t)count * sizeof(void *)) : wider;
}

static void drop_use(Node *node, int index)
{
    Value *value = node->inputs[index];
    if (!value)
        return;
    const Use *use = node->input_uses[index];
    *(use->previous ? &use->previous->next : &value->uses) = use->next;
    if (use->next)
        use->next->previous = use->previous;
    node->inputs[index] = NULL;
}

void node_set_input(Node *node, int index, Value *value)
{
    if (index >= node->input_count) {
        node->inputs = widen(arena_of(node), node->inputs, node->input_count, index + 1);
        node->input_uses = widen(arena_of(node), node->input_uses, node->input_count, index + 1);
        node->input_count = index + 1;
    }
    drop_use(node, index);
    if (!value)
        return;
    if (!node->input_uses[index])
        node->input_uses[index] = NEW(arena_of(node), Use);
    Use *use = node->input_uses[index];
    *use = (Use){.node = node, .index = index, .next = value->uses};
    if (value->uses)
        value->uses->previous = use;
    value->uses = use;
    node->inputs[index] = value;
}

void node_truncate_inputs(Node *node, int count)
{
    while (node->input_count > count)
        drop_use(node, --node->input_count);
}

void node_adopt_output(Node *node, int index, Value *value)
{
    if (index >= node->output_count) {
        node->outputs = widen(arena_of(node), node->outputs, node->output_count, index + 1);
        node->output_count = index + 1;
    }
    node->outputs[index] = value;
    if (value) {
        value->graph = node->graph;
        value->producer = node;
        value->output_index = index;
    }
}

Value *node_add_output(Node *node, int index, const char *name)
{
    Value *value = value_create(node->graph, name);
    node_adopt_output(node, index, value);
    return value;
}

void node_remove(Node *node)
{
    Graph *subgraph;
    for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++) {
        node_truncate_inputs(subgraph->sink, 0);
        FOR_EACH_NODE_BACKWARDS (inner, subgraph)
            node_remove(inner);
    }
    node_truncate_inputs(node, 0);
    unlink_node(node);
    node->graph = NULL;
}

Value *node_input(const Node *node, int index)
{
    return index < node->input_count ? node->inputs[index] : NULL;
}

Value *node_output(const Node *node, int index)
{
    return index < node->output_count ? node->outputs[index] : NULL;
}

bool node_is(const Node *node, const char *op_type)
{
    return node && !node->refusal && !node->domain[0] && node->op_type[0] == op_type[0] &&
           strcmp(node->op_type, op_type) == 0;
}

bool node_is_one_of(const Node *node, const char *const *names)
{
    for (; *names && !node->refusal; names++)
        if (strcmp(node->op_type, *names) == 0)
            return true;
    return false;
}

bool node_is_microsoft(const Node *node, const char *op_type)
{
    return node && !node->refusal && strcmp(node->domain, DOMAIN_MICROSOFT) == 0 && strcmp(node->op_type, op_type) == 0;
}

const char *node_label(const Node *node)
{
    const Value *output = node_output(node, 0);
    return node->name[0] || !output ? node->name : output->name;
}

Graph *node_subgraph(const Node *node, size_t index)
{
    for (size_t i = 0; i < node->attributes.count; i++) {
        const Attribute *attribute = &node->attributes.items[i];
        size_t count = attribute->graphs ? attribute->count : 0;
        if (index < count)
            return attribute->graphs[index];
        index -= count;
    }
    return NULL;
}

static bool lies_inside(const Value *value, const Node *owner)
{
    for (const Node *node = value->graph->owner; node; node = node->graph ? node->graph->owner : NULL)
        if (node == owner)
            return true;
    return false;
}

static void visit_outer_reads(const Node *node, const Node *owner, void (*visit)(Value *, void *), void *context)
{
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && (node == owner || !lies_inside(node->inputs[i], owner)))
            visit(node->inputs[i], context);
    const Graph *subgraph;
    for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++) {
        FOR_EACH_NODE (inner, subgraph)
            visit_outer_reads(inner, owner, visit, context);
        visit_outer_reads(subgraph->sink, owner, visit, context);
    }
}

void node_visit_reads(const Node *node, void (*visit)(Value *value, void *context), void *context)
{
    visit_outer_reads(node, node, visit, context);
}
