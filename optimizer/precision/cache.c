/* Finds the inputs and outputs that are a KV cache: those tied to attention's keys and values by layout nodes alone. */

#include "optimizer/precision/convert.h"

enum { CACHE_RANK = 4, MAX_LAYOUT_STEPS = 16 };

static bool is_layout_node(const Node *node)
{
    return only_moves_elements(node) && !node_is(node, "Where");
}

static void mark(Conversion *conversion, const Value *value)
{
    if (value && is_convertible(value->type.dtype))
        plan_of(conversion, value)->is_cache = true;
}

static bool any_marked(const Conversion *conversion, Value *const *values, int count)
{
    for (int i = 0; i < count; i++)
        if (values[i] && plan_of(conversion, values[i])->is_cache)
            return true;
    return false;
}

static bool is_rearranged_input(const Value *value)
{
    for (int step = 0; value && step < MAX_LAYOUT_STEPS && is_layout_node(value->producer); step++)
        value = node_input(value->producer, 0);
    return value && value->is_input;
}

static void mark_attention(Conversion *conversion, const Node *node)
{
    /* A model that is handed its queries is handed its keys too, and those are no cache. */
    const bool keys_count = !is_rearranged_input(node_input(node, 0));
    for (int part = 0; part < 2; part++) {
        const Purpose past = part ? FOR_PAST_VALUES : FOR_PAST_KEYS;
        if (keys_count)
            mark(conversion, node_input_for(node, part ? FOR_VALUES : FOR_KEYS));
        if (node_place_for(node, past) >= 0) {
            mark(conversion, node_input_for(node, past));
            mark(conversion, node_output(node, 1 + part));
        }
    }
}

/* The cache of attention that was not fused: an input that comes back as an output, with more appended. */
static bool appends_to_input(const Node *node)
{
    const Value *joined = is_understood(node) && node_is(node, "Concat") ? node->outputs[0] : NULL;
    return joined && joined->type.rank >= CACHE_RANK && node->inputs[0]->is_input && value_is_graph_output(joined);
}

static void mark_sources(Conversion *conversion, const Graph *graph)
{
    FOR_EACH_NODE_BACKWARDS (node, graph) {
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            mark_sources(conversion, subgraph);
        if (is_understood(node) && node_kind(node) == KIND_ATTENTION)
            mark_attention(conversion, node);
        if (appends_to_input(node) ||
            (is_layout_node(node) && any_marked(conversion, node->outputs, node->output_count)))
            for (int i = 0; i < node->input_count; i++)
                mark(conversion, node->inputs[i]);
    }
}

static void mark_results(Conversion *conversion, const Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++) {
            mark_results(conversion, subgraph);
            for (int j = 0; node_is(node, "If") && j < node->output_count && j < subgraph->sink->input_count; j++)
                if (plan_of(conversion, graph_output(subgraph, (size_t)j))->is_cache)
                    mark(conversion, node->outputs[j]);
        }
        if (is_layout_node(node) && any_marked(conversion, node->inputs, node->input_count))
            for (int i = 0; i < node->output_count; i++)
                mark(conversion, node->outputs[i]);
    }
}

void find_cache(Conversion *conversion)
{
    const Graph *graph = conversion->rw->model->graph;
    mark_sources(conversion, graph);
    mark_results(conversion, graph);
    /* An input with a default is a weight, and stays as its caller knows it. */
    for (size_t i = 0; i < graph->inputs.count; i++)
        if (graph->inputs.items[i].value->initializer)
            plan_of(conversion, graph->inputs.items[i].value)->is_cache = false;
}
