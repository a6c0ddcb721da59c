#include "optimizer/odd_nodes.h"

#include "ops/op.h"
#include "simplify/simplify.h"

enum { MAX_NAMED = 8 };

/* Nodes of one operator that are odd in the same way, as in each layer of a model. */
typedef struct {
    const char *first; /* names one of them, and the cause */
    size_t count;
} Kind;

typedef struct {
    Table by_cause;
    VECTOR(Kind *) kinds;
} Findings;

static void add_finding(Findings *findings, const Node *node, const char *cause, const char *sentence)
{
    Arena *arena = findings->by_cause.arena;
    const char *key = arena_printf(arena, "%s %s %s", node->domain, node->op_type, cause);
    Kind **kind = (Kind **)table_slot_text(&findings->by_cause, key);
    if (!*kind) {
        *kind = arena_copy(arena, &(Kind){arena_strdup(arena, sentence)}, sizeof(Kind));
        VECTOR_PUSH(arena, findings->kinds, *kind);
    }
    (*kind)->count++;
}

static void search_graph(const Graph *graph, Findings *passed, Findings *unrunnable)
{
    FOR_EACH_NODE (node, graph) {
        Error err;
        if (node->refusal) {
            error_set(&err, UNSUPPORTED, "%s", node->refusal);
            blame_node(node, &err);
            add_finding(passed, node, node->refusal, err.message);
        }
        /* A branch that does not fit its inputs is one that they never take. */
        const Status status = node_is_guard(node) ? OK : node_require_runnable(node, &err);
        if (status == UNSUPPORTED || (status != OK && node->refusal && !graph->owner))
            add_finding(unrunnable, node, node->refusal ? node->refusal : "", err.message);
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            search_graph(subgraph, passed, unrunnable);
    }
}

static void note_findings(Rewrite *rw, const Findings *findings, const char *heading)
{
    size_t unnamed = 0;
    for (size_t i = 0; i < findings->kinds.count; i++) {
        const Kind *kind = findings->kinds.items[i];
        if (i >= MAX_NAMED)
            unnamed += kind->count;
        else if (kind->count > 1)
            report_note(rw, "%s: %s (and %zu more like it).", heading, kind->first, kind->count - 1);
        else
            report_note(rw, "%s: %s.", heading, kind->first);
    }
    if (unnamed)
        report_note(rw, "%s: %zu more, for other reasons.", heading, unnamed);
}

void note_odd_nodes(Rewrite *rw)
{
    Findings passed = {{rw->scratch}}, unrunnable = {{rw->scratch}};
    search_graph(rw->model->graph, &passed, &unrunnable);
    note_findings(rw, &passed, "Passed through like an unknown operator");
    note_findings(rw, &unrunnable, "onnx-run cannot run the result");
}
