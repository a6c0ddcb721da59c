#include "api/verify/probe.h"

#include "ops/eval.h"
#include "runtime/inputs/clues.h"
#include "simplify/simplify.h"

enum { LEAST_RANK_OF_STATES = 3 };

typedef struct {
    OpDef op; /* first, so that a node's entry leads here */
    ProbeAction *action;
    void *context;
} Probe;

static Status infer_probe(Infer *infer)
{
    infer->out[0] = *infer->in[0];
    infer->out[0].constant = NULL;
    infer->out[0].elements = NULL;
    return OK;
}

static Status eval_probe(Eval *eval)
{
    const Probe *probe = (const Probe *)eval->node->op;
    TRY(eval_copy(eval));
    if (dtype_is_float(eval->out[0].dtype))
        probe->action(probe->context, &eval->out[0]);
    return OK;
}

static Value *add_probe(Value *value, Graph *graph, Node *before, ProbeAction *action, void *context)
{
    static const OpDef op = {"onnx_fuse",         "Probe",           .inputs = {1, 1},    .outputs = {1, 1},
                             .takes = {T_PACKED}, .gives = {T_AS_0}, .traits = OP_RANDOM, .infer = infer_probe,
                             .eval = eval_probe};
    Probe *probe = NEW(graph->model->arena, Probe);
    *probe = (Probe){op, action, context};
    Node *node = node_create(graph, before, op.domain, op.name, "");
    node->op = &probe->op;
    node_set_input(node, 0, value);
    return node_add_output(node, 0, "");
}

void probe_result(Value *value, ProbeAction *action, void *context)
{
    value_replace(value, add_probe(value, value->graph, value->producer->next, action, context));
}

void probe_operand(Node *reader, int index, ProbeAction *action, void *context)
{
    node_set_input(reader, index, add_probe(reader->inputs[index], reader->graph, reader, action, context));
}

bool is_matrix(const Tensor *tensor)
{
    int long_axes = 0;
    for (int axis = 0; tensor && axis < tensor->rank; axis++)
        long_axes += tensor->dims[axis] > 1;
    return long_axes >= 2;
}

bool computes(const Node *node)
{
    const OpDef *op = node->op;
    return op && !op->moved_inputs && !(op->traits & (OP_RESHAPES | OP_READS_SHAPE | OP_CONTROL_FLOW));
}

static void trace_sources(const Graph *graph, unsigned char *sources)
{
    for (size_t i = 0; i < graph->initializers.count; i++)
        if (is_matrix(graph->initializers.items[i]->initializer))
            sources[graph->initializers.items[i]->id] = FROM_WEIGHTS;
    for (const Port *port = graph->inputs.items; port < graph->inputs.items + graph->inputs.count; port++) {
        bool is_state = dtype_is_float(port->dtype) && port->rank >= LEAST_RANK_OF_STATES;
        if (!port->value->initializer)
            sources[port->value->id] = is_state ? ACTIVATION : FROM_INPUTS;
    }
    FOR_EACH_NODE (node, graph) {
        node->op = op_find(node->domain, node->op_type, model_opset(graph->model, node->domain));
        unsigned char found = is_matrix(stored_tensor(node_output(node, 0))) ? FROM_WEIGHTS : 0;
        for (size_t i = 0; node_subgraph(node, i); i++) {
            trace_sources(node_subgraph(node, i), sources);
            found = ACTIVATION;
        }
        for (int i = 0; !(node->op && node->op->traits & OP_READS_SHAPE) && i < node->input_count; i++)
            found |= node->inputs[i] ? sources[node->inputs[i]->id] : 0;
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                sources[node->outputs[i]->id] = found;
    }
}

Status find_sources(Model *model, const unsigned char **sources, Error *err)
{
    TRY(inline_functions(model, err));
    TRY(graph_sort(model->graph, err));
    unsigned char *found = NEW_ARRAY(model->arena, unsigned char, model->value_count);
    trace_sources(model->graph, found);
    *sources = found;
    return OK;
}
