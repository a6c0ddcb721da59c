/* Topological order, by a depth-first walk with its own stack: a chain may be 100,000 nodes long. */

#include "graph/graph.h"

typedef enum { UNSEEN, OPEN, PLACED } Mark;

typedef struct {
    Arena *scratch;
    unsigned char *marks; /* by node id */
    const Graph *graph;
    VECTOR(Node *) stack;
    const Node *on_cycle;
} Sorter;

static void push_producer(Value *value, void *context)
{
    Sorter *sorter = context;
    Node *producer = value->producer;
    if (!producer || producer->graph != sorter->graph)
        return;
    if (sorter->marks[producer->id] == OPEN)
        sorter->on_cycle = producer;
    else if (sorter->marks[producer->id] == UNSEEN)
        VECTOR_PUSH(sorter->scratch, sorter->stack, producer);
}

/* Moves the node to the end of the graph, after all that it reads. */
static void place(Sorter *sorter, Node *root)
{
    VECTOR_PUSH(sorter->scratch, sorter->stack, root);
    while (sorter->stack.count && !sorter->on_cycle) {
        Node *node = sorter->stack.items[sorter->stack.count - 1];
        unsigned char *mark = &sorter->marks[node->id];
        if (*mark == UNSEEN) {
            *mark = OPEN;
            node_visit_reads(node, push_producer, sorter);
            continue;
        }
        if (*mark == OPEN)
            node_move(node, node->graph, NULL);
        *mark = PLACED;
        sorter->stack.count--;
    }
}

static void sort_nodes(Sorter *sorter, Graph *graph)
{
    sorter->graph = graph;
    while (graph->first && sorter->marks[graph->first->id] != PLACED && !sorter->on_cycle)
        place(sorter, graph->first);
    FOR_EACH_NODE (node, graph) {
        Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            sort_nodes(sorter, subgraph);
    }
}

Status graph_sort(Graph *graph, Error *err)
{
    Sorter sorter = {.scratch = arena_create_child(graph->model->arena)};
    sorter.marks = NEW_ARRAY(sorter.scratch, unsigned char, graph->model->node_count);
    sort_nodes(&sorter, graph);
    arena_destroy(sorter.scratch);
    if (sorter.on_cycle)
        return fail(err, BAD_MODEL, "the graph has a cycle: %s node \"%.200s\" depends on its own result",
                    sorter.on_cycle->op_type, node_label(sorter.on_cycle));
    return OK;
}
