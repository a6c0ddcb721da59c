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

static void mark_attention(Conversion *conversion, const Node *node, const AttentionLayout *layout)
{
    /* A model that is handed its queries is handed its keys too, and those are no cache. */
    const bool keys_count = layout->key >= 0 && !is_rearranged_input(node_input(node, 0));
    const int parts = node_is_microsoft(node, "Attention") ? 1 : 2; /* that one holds keys and values in one tensor */
    for (int part = 0; part < parts; part++) {
        if (keys_count)
            mark(conversion, node_input(node, layout->key + part));
        if (layout->past_key >= 0) {
            mark(conversion, node_input(node, layout->past_key + part));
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
        const AttentionLayout *layout = attention_layout(node);
        if (layout)
            mark_attention(conversion, node, layout);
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
