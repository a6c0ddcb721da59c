/* A part is all the nodes that we can run and that lie behind equally many stretches of the host's own nodes. */

#include "ops/op.h"
#include "plugin/import.h"
#include "plugin/provider.h"
#include "simplify/simplify.h"

enum { WITH_HOST = -1 };

typedef struct {
    Provider *provider;
    Arena *arena;
    Imported imported;
    int *levels; /* by node id: the part that it is in, or the first that may follow it */
    int *parts;  /* by node id; may be WITH_HOST */
} Claim;

/* A branch that does not fit its inputs may be one that they never take. */
static Status require_runnable(const Claim *claim, const Node *node, Error *err)
{
    if (table_get_pointer(&claim->imported.foreign, node))
        return fail(err, UNSUPPORTED, "%s node '%s' works on more than tensors of numbers", node->op_type,
                    node_label(node));
    Status status = node_is_guard(node) ? OK : node_require_runnable(node, err);
    if (status == UNSUPPORTED || (status != OK && !node->graph->owner))
        return status;
    for (size_t i = 0; node_subgraph(node, i); i++)
        FOR_EACH_NODE (inner, node_subgraph(node, i))
            TRY(require_runnable(claim, inner, err));
    return OK;
}

static bool is_ours(const Claim *claim, const Node *node)
{
    const char *taken_by = NULL;
    Error err;
    ort->ReleaseStatus(ort->Node_GetEpName(table_get_pointer(&claim->imported.host_nodes, node), &taken_by));
    if (taken_by && *taken_by)
        return false;
    if (require_runnable(claim, node, &err) == OK)
        return true;
    add_context(&err, "left to ONNX Runtime");
    log_to_host(claim->provider->logger, ORT_LOGGING_LEVEL_INFO, err.message);
    return false;
}

typedef struct {
    Claim *claim;
    const Node *reader;
} Reading;

static void follow_level(Value *value, void *context)
{
    const Reading *reading = context;
    const Claim *claim = reading->claim;
    const Node *producer = value->producer;
    if (!producer)
        return;
    bool leaves_us = claim->parts[producer->id] != WITH_HOST && claim->parts[reading->reader->id] == WITH_HOST;
    int level = claim->levels[producer->id] + leaves_us, *own = &claim->levels[reading->reader->id];
    *own = level > *own ? level : *own;
}

static bool has_heavy_work(const Node *node)
{
    for (size_t i = 0; node_subgraph(node, i); i++)
        FOR_EACH_NODE (inner, node_subgraph(node, i))
            if (has_heavy_work(inner))
                return true;
    return node_kind(node) == KIND_PRODUCT || node_kind(node) == KIND_ATTENTION;
}

/* Returns their number. One without a product is not worth the crossing. */
static int find_parts(Claim *claim)
{
    const Graph *graph = claim->imported.model->graph;
    bool *is_worthwhile = NEW_ARRAY(claim->arena, bool, graph->model->node_count + 1);
    int count = 0;
    FOR_EACH_NODE (node, graph) {
        claim->parts[node->id] = is_ours(claim, node) ? 0 : WITH_HOST;
        node_visit_reads(node, follow_level, &(Reading){claim, node});
        if (claim->parts[node->id] == WITH_HOST)
            continue;
        int part = claim->parts[node->id] = claim->levels[node->id];
        is_worthwhile[part] |= has_heavy_work(node);
        count = part < count ? count : part + 1;
    }
    FOR_EACH_NODE (node, graph)
        if (claim->parts[node->id] != WITH_HOST && !is_worthwhile[claim->parts[node->id]])
            claim->parts[node->id] = WITH_HOST;
    return count;
}

static int part_of(const Claim *claim, const Node *node)
{
    while (node->graph->owner)
        node = node->graph->owner;
    return claim->parts[node->id];
}

/* Also a model's input, if it has readers on both sides. */
static void note_if_shared(const Claim *claim, const Value *value)
{
    const Node *first = value->producer;
    for (const Use *use = value->uses; use; use = use->next) {
        if (use->node == value->graph->sink)
            continue;
        if (first && part_of(claim, first) != part_of(claim, use->node))
            *table_slot_text(&claim->provider->shared, value->name) = claim->provider;
        first = first ? first : use->node;
    }
}

static Status offer_part(const Claim *claim, int part, OrtEpGraphSupportInfo *support, Error *err)
{
    VECTOR(const OrtNode *) nodes = {0};
    FOR_EACH_NODE (node, claim->imported.model->graph)
        if (claim->parts[node->id] == part)
            VECTOR_PUSH(claim->arena, nodes, table_get_pointer(&claim->imported.host_nodes, node));
    OrtNodeFusionOptions options = {HOST_VERSION, .drop_constant_initializers = true};
    if (nodes.count > 0)
        TRY_HOST(GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, nodes.items, nodes.count, &options));
    return OK;
}

static Status claim_in_arena(Claim *claim, const OrtGraph *source, OrtEpGraphSupportInfo *support, Error *err)
{
    Status status = import_graph(claim->arena, source, NULL, &claim->imported, err);
    if (status == OK)
        status = infer_graph(claim->imported.model->graph, err);
    if (status != OK) {
        add_context(err, "the whole model is left to ONNX Runtime");
        log_to_host(claim->provider->logger, ORT_LOGGING_LEVEL_WARNING, err->message);
        return OK;
    }
    const Graph *graph = claim->imported.model->graph;
    claim->levels = NEW_ARRAY(claim->arena, int, graph->model->node_count);
    claim->parts = NEW_ARRAY(claim->arena, int, graph->model->node_count);
    int count = find_parts(claim);
    claim->provider->shared = (Table){claim->provider->arena};
    for (size_t i = 0; i < graph->inputs.count; i++)
        note_if_shared(claim, graph->inputs.items[i].value);
    FOR_EACH_NODE (node, graph)
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                note_if_shared(claim, node->outputs[i]);
    for (int part = 0; part < count; part++)
        TRY(offer_part(claim, part, support, err));
    return OK;
}

/* A subgraph goes with its node. */
Status claim_parts(Provider *provider, const OrtGraph *graph, OrtEpGraphSupportInfo *support, Error *err)
{
    const OrtNode *owner = NULL;
    TRY_HOST(Graph_GetParentNode(graph, &owner));
    if (owner)
        return OK;
    Claim claim = {provider, arena_create_child(provider->arena)};
    Status status = claim_in_arena(&claim, graph, support, err);
    arena_destroy(claim.arena);
    return status;
}
