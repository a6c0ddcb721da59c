#include "simplify/simplify.h"

#include "ops/op.h"
#include "simplify/steps.h"

/* Real models settle in three or four. */
enum { MAX_ROUNDS = 8 };

/* Before this version, an initializer had to be an input too. */
enum { FREE_INITIALIZERS_IR_VERSION = 4 };

static bool has_readers(const Node *node)
{
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && node->outputs[i]->uses)
            return true;
    return false;
}

static Status simplify_node(Folder *folder, Node *node, bool *changed, Error *err)
{
    TRY(infer_any_node(node, err));
    if (!node->op || !node_output(node, 0) || node_is_guard(node))
        return OK;
    if (respell_node(node)) {
        *changed = true;
        TRY(node_infer(node, err));
    }
    if (bypass_node(node) || fold_node(folder, node)) {
        *changed = true;
        if (!has_readers(node))
            node_remove(node);
    }
    return OK;
}

static Status simplify_nodes(Folder *folder, Graph *graph, bool *changed, Error *err)
{
    for (Node *node = graph->first, *next; node; node = next) {
        const Node *previous = node->previous;
        next = node->next;
        if (inline_known_branch(node)) {
            node_remove(node);
            next = previous ? previous->next : graph->first;
            *changed = true;
        } else {
            TRY(simplify_node(folder, node, changed, err));
        }
    }
    return OK;
}

static Status settle(Folder *folder, Graph *graph, Error *err)
{
    const DimPool *pool = graph->model->dims;
    bool changed = true;
    for (int round = 0; changed && round < MAX_ROUNDS; round++) {
        const size_t known = dim_binding_count(pool);
        changed = false;
        TRY(tidy_graph(graph, err));
        infer_inputs(graph);
        TRY(simplify_nodes(folder, graph, &changed, err));
        changed |= dim_binding_count(pool) != known;
    }
    return OK;
}

Status simplify_graph(Graph *graph, Error *err)
{
    Model *model = graph->model;
    if (model->ir_version < FREE_INITIALIZERS_IR_VERSION)
        model->ir_version = FREE_INITIALIZERS_IR_VERSION;

    Arena *scratch = arena_create_child(model->arena);
    Folder folder = {.scratch = arena_create_child(scratch), .recipe_depths = {.arena = scratch}};
    const Status status = settle(&folder, graph, err);
    arena_destroy(scratch);
    TRY(status);

    if (model_opset(model, DOMAIN_ONNX) >= BUILDER_OPSET)
        TRY(reroute_sizes(graph, err));
    TRY(tidy_graph(graph, err));
    return infer_graph(graph, err);
}
