#include "runtime/program.h"

#include "ops/attention/attention.h"
#include "runtime/layout.h"
#include "runtime/linear/linear.h"
#include "runtime/load.h"

typedef struct {
    Arena *arena;
    const Backend *host, *device;
    ValueFacts facts;
    bool *seen;      /* by value id: a later step reads it */
    bool *scheduled; /* by node id */
} Compiler;

const Tensor *value_constant(const Value *value)
{
    return value && !value->is_input ? value->initializer : NULL;
}

const Tensor *const *constant_inputs(Arena *arena, const Node *node)
{
    const Tensor **tensors = NEW_ARRAY(arena, const Tensor *, node->input_count);
    for (int i = 0; i < node->input_count; i++)
        tensors[i] = value_constant(node->inputs[i]);
    return tensors;
}

Node *replace_by_private(Node *replaced, int index, const OpDef *op)
{
    Node *node = node_create(replaced->graph, replaced, op->domain, op->name, node_label(replaced));
    node->op = op;
    Value *old = replaced->outputs[index], *output = node_add_output(node, 0, old->name);
    output->type = old->type;
    value_replace(old, output);
    return node;
}

typedef struct {
    const bool *weighted;
    bool found;
} WeightSearch;

static void note_weighted_read(Value *value, void *context)
{
    WeightSearch *search = context;
    search->found |= search->weighted[value->id];
}

static void mark_weighted(const Graph *graph, bool *weighted)
{
    for (size_t i = 0; i < graph->initializers.count; i++) {
        const Value *value = graph->initializers.items[i];
        weighted[value->id] = dtype_is_float(value->initializer->dtype) && tensor_count(value->initializer) > 1;
    }
    FOR_EACH_NODE (node, graph) {
        for (size_t i = 0; node_subgraph(node, i); i++)
            mark_weighted(node_subgraph(node, i), weighted);
        WeightSearch search = {weighted, linear_of(node)};
        if (!(node->op->traits & OP_READS_SHAPE))
            node_visit_reads(node, note_weighted_read, &search);
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                weighted[node->outputs[i]->id] = search.found;
    }
}

bool *find_weighted_values(Arena *arena, const Model *model)
{
    bool *weighted = NEW_ARRAY(arena, bool, model->value_count);
    mark_weighted(model->graph, weighted);
    return weighted;
}

static uint32_t inputs_read_by_host(const Step *step)
{
    const Node *node = step->node;
    if (node->op->traits & OP_READS_SHAPE)
        return 0;
    if (node->op->traits & OP_CONTROL_FLOW)
        return node_is(node, "Loop") ? INPUT_BIT(0) | INPUT_BIT(1) : INPUT_BIT(0);
    if (step->feeds_planning || (!step->device_kernel && !step->shortcut))
        return ALL_INPUTS;
    return node->op->shape_inputs | (step->device_kernel ? step->device_kernel->host_inputs : 0);
}

static void mark_planning_inputs(const Compiler *compiler, Step *step)
{
    const Node *node = step->node;
    for (int i = 0; i < node->output_count; i++)
        step->feeds_planning |= node->outputs[i] && compiler->facts.feeds_planning[node->outputs[i]->id];
    uint32_t inputs = inputs_read_by_host(step);
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        if (input && has_input_bit(inputs, i) && !compiler->facts.needs_weights[input->id])
            compiler->facts.feeds_planning[input->id] = true;
    }
}

static void mark_attention_inputs(const ValueFacts *facts, const Node *node)
{
    bool feeds = node_is_attention(node);
    for (int i = 0; i < node->output_count && !node_has_trait(node, OP_READS_SHAPE); i++)
        feeds |= node->outputs[i] && facts->feeds_attention[node->outputs[i]->id];
    for (int i = 0; i < node->input_count && feeds; i++)
        if (node->inputs[i] && !facts->needs_weights[node->inputs[i]->id])
            facts->feeds_attention[node->inputs[i]->id] = true;
}

typedef struct {
    Compiler *compiler;
    Step *step;
} Reader;

/* Steps are visited last first, so the first to mention a value is the last to need it. */
static void note_use(Value *value, void *context)
{
    Reader *reader = context;
    Compiler *compiler = reader->compiler;
    if (value->graph != reader->step->node->graph || compiler->seen[value->id] || value_constant(value))
        return;
    compiler->seen[value->id] = true;
    if (!value_is_graph_output(value))
        VECTOR_PUSH(compiler->arena, reader->step->last_uses, value);
}

static Program *compile_graph(Compiler *compiler, const Graph *graph);

static void compile_step(Compiler *compiler, Step *step)
{
    const Node *node = step->node;
    step->opset = model_opset(node->graph->model, node->domain);
    step->shortcut = find_shortcut(node);
    step->host_kernel = compiler->host->find_kernel(compiler->host->state, node);
    if (compiler->device)
        step->device_kernel = compiler->device->find_kernel(compiler->device->state, node);
    if (node_is(node, "If")) {
        step->subprograms[true] = compile_graph(compiler, node_graph(node, "then_branch"));
        step->subprograms[false] = compile_graph(compiler, node_graph(node, "else_branch"));
    } else if (node_is(node, "Loop")) {
        step->subprograms[0] = compile_graph(compiler, node_graph(node, "body"));
    }
    mark_planning_inputs(compiler, step);
    mark_attention_inputs(&compiler->facts, node);

    Reader reader = {compiler, step};
    node_visit_reads(node, note_use, &reader);
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            note_use(node->outputs[i], &reader);
}

/* Work on host inputs waits until something needs it, so that the device starts sooner. A guard speaks in its turn. */
static bool can_wait(const Compiler *compiler, const Node *node)
{
    WeightSearch search = {compiler->facts.needs_weights, false};
    node_visit_reads(node, note_weighted_read, &search);
    return !search.found && !node_has_guard_rule(node) && !(node->op->traits & OP_CONTROL_FLOW);
}

typedef struct {
    Compiler *compiler;
    Program *program;
    int depth;
} Scheduler;

static void schedule(Scheduler *scheduler, const Node *node);

static void schedule_producer(Value *value, void *context)
{
    Scheduler *scheduler = context;
    if (value->producer && value->graph == scheduler->program->graph)
        schedule(scheduler, value->producer);
}

/* Gives the node a step, after all that it reads. */
static void schedule(Scheduler *scheduler, const Node *node)
{
    enum { DEEPEST = 256 };
    Compiler *compiler = scheduler->compiler;
    if (compiler->scheduled[node->id])
        return;
    /* Rather than follow a long chain, take all that precedes it in the graph's order. */
    if (++scheduler->depth == DEEPEST)
        for (const Node *earlier = node->graph->first; earlier != node; earlier = earlier->next)
            schedule(scheduler, earlier);
    node_visit_reads(node, schedule_producer, scheduler);
    scheduler->depth--;
    compiler->scheduled[node->id] = true;
    VECTOR_PUSH(compiler->arena, scheduler->program->steps, (Step){.node = node});
}

static Program *compile_graph(Compiler *compiler, const Graph *graph)
{
    Program *program = NEW(compiler->arena, Program);
    program->graph = graph;
    Scheduler scheduler = {compiler, program};
    FOR_EACH_NODE (node, graph)
        if (compiler->device && !can_wait(compiler, node))
            schedule(&scheduler, node);
    FOR_EACH_NODE (node, graph)
        schedule(&scheduler, node);
    for (size_t i = program->steps.count; i-- > 0;)
        compile_step(compiler, &program->steps.items[i]);
    return program;
}

Program *program_compile(Arena *arena, const Model *model, const Backend *host, const Backend *device,
                         ValueFacts *facts)
{
    *facts = (ValueFacts){find_weighted_values(arena, model), NEW_ARRAY(arena, bool, model->value_count),
                          NEW_ARRAY(arena, bool, model->value_count)};
    Compiler compiler = {arena,
                         host,
                         device,
                         *facts,
                         NEW_ARRAY(arena, bool, model->value_count),
                         NEW_ARRAY(arena, bool, model->node_count)};
    return compile_graph(&compiler, model->graph);
}
