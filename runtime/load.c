#include "runtime/load.h"

#include "runtime/attention_features.h"
#include "runtime/byte_products.h"
#include "runtime/last_position.h"
#include "runtime/real_tokens.h"
#include "runtime/stored_keys.h"
#include "runtime/token_places.h"
#include "simplify/expand/expand.h"
#include "simplify/simplify.h"

#include <string.h>

#define GUARD_RULE "onnx_fuse.rule"
#define GUARD_AUDIENCE "onnx_fuse.only_for"

typedef Status GraphPass(Graph *graph, const Backend *backend, Error *err);

/* Outer graphs come first, since their values are read inside. */
static Status for_each_graph(Graph *graph, GraphPass *pass, const Backend *backend, Error *err)
{
    TRY(pass(graph, backend, err));
    FOR_EACH_NODE (node, graph)
        for (size_t i = 0; node_subgraph(node, i); i++)
            TRY(for_each_graph(node_subgraph(node, i), pass, backend, err));
    return OK;
}

void restore_guard_metadata(Node *node)
{
    Arena *arena = node->graph->model->arena;
    if (node_is_guard(node))
        property_set(arena, &node->metadata, GUARD_RULE, "the model's report explains it");
    if (node_is_guard(node) && strstr(node->name, GUARD_PREFIX "consecutive_positions_in_a_first_prompt"))
        property_set(arena, &node->metadata, GUARD_AUDIENCE, "onnxruntime");
}

bool node_has_guard_rule(const Node *node)
{
    return property_get(&node->metadata, GUARD_RULE);
}

Status explain_guard(const Node *node, Error *err)
{
    const char *rule = property_get(&node->metadata, GUARD_RULE);
    return rule ? fail(err, STOPPED_AT_GUARD, "the inputs do not pass the check %s: %s", node_label(node), rule)
                : err->status;
}

static Status drop_foreign_guards(Graph *graph, const Backend *backend, Error *err)
{
    (void)backend, (void)err;
    FOR_EACH_NODE (node, graph) {
        const char *audience = property_get(&node->metadata, GUARD_AUDIENCE);
        if (audience && strcmp(audience, "onnxruntime") == 0 && node_input(node, 0) && node_output(node, 0))
            value_replace(node->outputs[0], node->inputs[0]);
    }
    return OK;
}

/* A node that inference refused may never run, or may fit its real inputs. If not, the planner says why. */
static Status defer_refusals(Graph *graph, const Backend *backend, Error *err)
{
    (void)backend, (void)err;
    FOR_EACH_NODE (node, graph) {
        node->refusal = NULL;
        node->op = node_entry(node);
    }
    return OK;
}

static Status require_operators(Graph *graph, const Backend *backend, Error *err)
{
    (void)backend;
    FOR_EACH_NODE (node, graph) {
        if (strcmp(node->domain, DOMAIN_RUNTIME) != 0 || !node->op)
            TRY(node_require_known(node, err));
        TRY(node_infer(node, err));
    }
    return OK;
}

static bool has_refusal(const Graph *graph)
{
    FOR_EACH_NODE (node, graph)
        if (node->refusal)
            return true;
    return false;
}

/* A graph whose assumed broadcasts contradict each other may still run, so it then goes without its inputs' ranks. */
static Status infer_ranks(Graph *graph, Error *err)
{
    const Status status = infer_graph(graph, err);
    const bool is_sound = status == OK && !has_refusal(graph);
    TRY(for_each_graph(graph, defer_refusals, NULL, err));
    if (is_sound || status == OUT_OF_MEMORY)
        return status;
    dim_unbind_to(graph->model->dims, 0);
    for (size_t i = 0; i < graph->inputs.count; i++)
        graph->inputs.items[i].value->type.rank = RANK_UNKNOWN;
    return for_each_graph(graph, require_operators, NULL, err);
}

static Status free_attention(Graph *graph, const Backend *backend, Error *err)
{
    (void)backend;
    TRY(spell_token_places(graph, err));
    return free_attention_from_schemas(graph, err);
}

static Status find_stored_keys(Graph *graph, const Backend *backend, Error *err)
{
    (void)backend;
    return read_keys_where_stored(graph, err);
}

static bool expand_if_quantized(Builder *build, Node *node, void *context)
{
    (void)context;
    return expand_quantized(build, node);
}

/* The back ends then need only Linear, the two conversions and float operators. */
static Status spell_quantized(Graph *graph, const Backend *backend, Error *err)
{
    (void)backend;
    Builder build = {graph, .err = err};
    expand_nodes(&build, expand_if_quantized, NULL);
    return build.status;
}

static Status fold_for(Graph *graph, const Backend *backend, Error *err)
{
    (void)err;
    fold_all_constants(graph, backend && backend->prepare);
    return OK;
}

static Status fuse_for(Graph *graph, const Backend *backend, Error *err)
{
    TRY(spell_byte_products(graph, err));
    return backend->prepare ? backend->prepare(backend->state, graph, err) : OK;
}

Status prepare_model(Model *model, const Backend *backend, const SessionOptions *options, Error *err)
{
    Graph *graph = model->graph;
    TRY(inline_functions(model, err));
    TRY(for_each_graph(graph, drop_foreign_guards, backend, err));
    TRY(tidy_graph(graph, err));
    TRY(for_each_graph(graph, require_operators, backend, err));
    TRY(for_each_graph(graph, spell_quantized, backend, err));
    TRY(for_each_graph(graph, free_attention, backend, err));
    graph_sweep(graph);
    TRY(for_each_graph(graph, fold_for, backend, err));
    TRY(tidy_graph(graph, err));
    TRY(infer_ranks(graph, err));
    TRY(for_each_graph(graph, find_stored_keys, backend, err));
    const bool *is_state = options->inspect ? options->inspect(options->inspect_context, graph) : NULL;

    absorb_head_norms(graph);
    cut_to_last_position(graph, is_state);
    pack_real_tokens(graph, backend->take_rows != NULL);
    TRY(for_each_graph(graph, fuse_for, backend, err));
    TRY(graph_sort(graph, err));
    graph_sweep(graph);
    TRY(for_each_graph(graph, fold_for, NULL, err));
    graph_sweep(graph);
    return OK;
}
