/* Work that follows from inputs which never change, such as an encoder's states, is done in a cache's first run. */

#include "runtime/cache.h"
#include "runtime/session_state.h"

typedef struct {
    const bool *is_fixed;
    bool all_fixed;
} Reads;

static void note_read(Value *value, void *context)
{
    Reads *reads = context;
    reads->all_fixed &= reads->is_fixed[value->id] || value_constant(value);
}

/* Light work, such as on masks, is done again: the host may have to read its results. */
const bool *find_nodes_to_run_once(Arena *arena, const Session *session, const bool *is_fixed_input)
{
    const Graph *graph = session_graph(session);
    bool *once = NEW_ARRAY(arena, bool, graph->model->node_count);
    bool *is_fixed = NEW_ARRAY(arena, bool, graph->model->value_count);
    for (size_t i = 0; i < graph->inputs.count; i++)
        is_fixed[graph->inputs.items[i].value->id] = is_fixed_input[i];
    FOR_EACH_NODE (node, graph) {
        Reads reads = {is_fixed, !(node->op->traits & (OP_RANDOM | OP_CONTROL_FLOW))};
        node_visit_reads(node, note_read, &reads);
        for (int i = 0; i < node->output_count && reads.all_fixed; i++) {
            if (!node->outputs[i])
                continue;
            is_fixed[node->outputs[i]->id] = true;
            once[node->id] |= session->facts.needs_weights[node->outputs[i]->id];
        }
    }
    return once;
}

void cache_run_once(Cache *cache, const bool *nodes)
{
    cache->once = nodes;
}

static bool is_read_again(const Cache *cache, const Value *value)
{
    for (const Use *use = value ? value->uses : NULL; use; use = use->next)
        if (use_is_graph_output(use) || !cache->once[use->node->id])
            return true;
    return false;
}

static View borrow_kept(Planner *planner, const KeptValue *kept)
{
    View view = kept->view;
    view.buffer = memory_borrow(&planner->memory, kept->memory, view_bytes(&view), planner->device.state);
    return view;
}

Status cache_keep(Cache *cache, const Node *node)
{
    Planner *planner = cache->planner;
    for (int i = 0; i < node->output_count; i++) {
        const Value *output = node->outputs[i];
        if (!is_read_again(cache, output))
            continue;
        const View *result = &planner->values[output->id];
        VECTOR_PUSH(cache->arena, cache->kept,
                    (KeptValue){output, view_dense(result->dtype, result->rank, result->dims)});
        KeptValue *kept = &cache->kept.items[cache->kept.count - 1];
        TRY(memory_hold(&planner->memory, view_bytes(&kept->view), &kept->memory, planner->err));
        View copy = borrow_kept(planner, kept);
        TRY(planner_copy(planner, result, &copy));
        planner_set(planner, output, copy);
    }
    return OK;
}

void cache_recall(const Cache *cache, const Node *node)
{
    for (size_t i = 0; i < cache->kept.count; i++) {
        const KeptValue *kept = &cache->kept.items[i];
        if (kept->value->producer == node)
            planner_set(cache->planner, kept->value, borrow_kept(cache->planner, kept));
    }
}
