/* Operators with subgraphs. Whoever can infer and run a graph drives them. */

#include "ops/families.h"
#include "ops/infer.h"

static Status require_graph(const Infer *infer, const char *name, int inputs, int outputs)
{
    const Graph *graph = node_graph(infer->node, name);
    if (!graph)
        return reject(infer, "lacks the graph '%s'", name);
    if (graph->outputs.count != (size_t)outputs)
        return reject(infer, "'%s' has %zu outputs, but needs %d", name, graph->outputs.count, outputs);
    if (graph->inputs.count < (size_t)inputs)
        return reject(infer, "'%s' has %zu inputs, but needs %d", name, graph->inputs.count, inputs);
    return OK;
}

static Status if_infer(Infer *infer)
{
    TRY(require_scalar(infer, 0));
    TRY(require_graph(infer, "then_branch", 0, infer->node->output_count));
    return require_graph(infer, "else_branch", 0, infer->node->output_count);
}

static Status loop_infer(Infer *infer)
{
    enum { CONTROLS = 2 }; /* the trip count and the condition */
    const Node *node = infer->node;
    int carried = node->input_count > CONTROLS ? node->input_count - CONTROLS : 0;
    for (int i = 0; i < CONTROLS; i++)
        TRY(require_scalar(infer, i));
    for (int i = CONTROLS; i < node->input_count; i++)
        if (!infer->in[i])
            return reject(infer, "input %d is missing", i);
    if (node->output_count < carried)
        return reject(infer, "carries %d values, but has only %d outputs", carried, node->output_count);
    return require_graph(infer, "body", CONTROLS + carried, 1 + node->output_count);
}

const OpDef control_ops[] = {
    ONNX_OP("If", 1, {1, 1}, {0, VARIADIC}, {T_BOOL}, .traits = OP_CONTROL_FLOW | OP_TAKES_UNRANKED | OP_EXACT_RULES,
            .infer = if_infer),
    ONNX_OP("Loop", 1, {0, VARIADIC}, {0, VARIADIC}, .traits = OP_CONTROL_FLOW | OP_TAKES_UNRANKED,
            .infer = loop_infer),
    {0},
};
