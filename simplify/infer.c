/* Types for a whole graph: its inputs, its control flow, and the operators that we do not know. */

#include "ops/op.h"
#include "simplify/simplify.h"
#include "simplify/steps.h"

#include <string.h>

enum { MAX_ROUNDS = 8, CACHE_RANK = 4, STEPS_TO_CONCAT = 3, READERS_SEARCHED = 16, LOOP_COUNTERS = 2 };

bool node_is_guard(const Node *node)
{
    return node_is(node, "Reshape") && strncmp(node->name, GUARD_PREFIX, strlen(GUARD_PREFIX)) == 0 &&
           node_input(node, 0) && node_input(node, 1) && node_output(node, 0);
}

static bool moves_elements(const Node *node)
{
    const OpDef *op = op_find(node->domain, node->op_type, model_opset(node->graph->model, node->domain));
    return op && (op->moved_inputs & 1 || op->traits & OP_RESHAPES || node_is(node, "Cast"));
}

static bool feeds_concat(const Value *value, int steps)
{
    int searched = 0;
    for (const Use *use = value->uses; use && searched < READERS_SEARCHED; use = use->next, searched++) {
        if (node_is(use->node, "Concat"))
            return true;
        const Value *next = node_output(use->node, 0);
        if (steps > 0 && next && use->index == 0 && moves_elements(use->node) && feeds_concat(next, steps - 1))
            return true;
    }
    return false;
}

/* Any input may be empty, but a cache is so in every first step. */
static bool is_often_empty(const Port *port)
{
    return dtype_is_float(port->dtype) && (port->rank >= CACHE_RANK || feeds_concat(port->value, STEPS_TO_CONCAT));
}

static Type type_with_found_sizes(const Value *value, DType dtype, int rank)
{
    Type type = {.dtype = dtype, .rank = rank};
    for (int axis = 0; axis < rank; axis++)
        type.dims[axis] = dim_found_size(value->graph->model->dims, value, axis);
    return type;
}

/* What a loop hands to its body may change from turn to turn, whatever the body declares. */
static Type body_input_type(const Graph *body, size_t index)
{
    const Port *port = &body->inputs.items[index];
    const Value *initial = node_input(body->owner, (int)index);
    const bool is_loop = node_is(body->owner, "Loop");
    if (is_loop && index == 0)
        return type_with_found_sizes(port->value, DTYPE_INT64, port->rank);
    const DType dtype = port->dtype == DTYPE_UNKNOWN && initial ? initial->type.dtype : port->dtype;
    return type_with_found_sizes(port->value, dtype, port->rank);
}

static Type main_input_type(DimPool *pool, const Port *port)
{
    Type type = {.dtype = port->dtype, .rank = port->rank};
    const int64_t usual_least = is_often_empty(port) ? 0 : 1;
    for (int axis = 0; axis < port->rank; axis++) {
        const bool is_fixed = port->sizes[axis] >= 0;
        type.dims[axis] = is_fixed ? dim_of(port->sizes[axis]) : dim_input_size(pool, port->value, axis, usual_least);
    }
    return type;
}

void infer_inputs(Graph *graph)
{
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const Port *port = &graph->inputs.items[i];
        port->value->type = graph->owner ? body_input_type(graph, i) : main_input_type(graph->model->dims, port);
    }
}

static Status infer_nodes(Graph *graph, Error *err)
{
    FOR_EACH_NODE (node, graph)
        TRY(infer_any_node(node, err));
    return OK;
}

static bool assumed_since(const DimPool *pool, size_t mark)
{
    for (size_t i = mark; i < dim_binding_count(pool); i++)
        if (dim_binding(pool, i)->why == EQUALITY_ASSUMED)
            return true;
    return false;
}

/* A body may never run, so a fault in it is no fault of the model's. It only leaves the node's outputs unknown. */
static void infer_body(Graph *body)
{
    Error ignored;
    infer_inputs(body);
    FOR_EACH_NODE (node, body) {
        if (infer_any_node(node, &ignored) == OK)
            continue;
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                node->outputs[i]->type = type_unknown();
    }
}

static bool is_found_size(const Atom *atom, const void *context)
{
    (void)context;
    return atom->kind == ATOM_FOUND_SIZE;
}

/* The type of a body's result as the node's readers may rely on it. Sizes that they may not become `outer`'s own. */
static Type type_outside(const Value *result, const Value *outer, bool trust_sizes)
{
    Type type = type_with_found_sizes(outer, result->type.dtype, result->type.rank);
    for (int axis = 0; trust_sizes && axis < type.rank; axis++) {
        const Dim size = value_dim(result, axis);
        if (!dim_any_atom(size, is_found_size, NULL))
            type.dims[axis] = size;
    }
    return type;
}

static void keep_common(Value *output, const Type *other)
{
    Type *type = &output->type;
    if (type->dtype == DTYPE_UNKNOWN)
        type->dtype = other->dtype;
    if (type->rank != other->rank)
        type->rank = RANK_UNKNOWN;
    for (int axis = 0; axis < type->rank; axis++)
        if (!dim_equal(type->dims[axis], other->dims[axis]))
            type->dims[axis] = dim_found_size(output->graph->model->dims, output, axis);
}

static Status infer_if(Node *node, Error *err)
{
    DimPool *pool = node->graph->model->dims;
    Graph *branches[] = {node_graph(node, "then_branch"), node_graph(node, "else_branch")};
    for (size_t b = 0; b < COUNT_OF(branches); b++) {
        Graph *branch = branches[b];
        if (!node_input(node, 0) || !branch || branch->inputs.count ||
            branch->outputs.count != (size_t)node->output_count)
            return fail(err, BAD_MODEL,
                        "If node \"%.200s\" needs a condition and two branches, each with no inputs "
                        "and %d outputs",
                        node_label(node), node->output_count);
        const size_t mark = dim_binding_count(pool);
        infer_body(branch);
        const bool trust_sizes = !assumed_since(pool, mark);
        for (int i = 0; i < node->output_count; i++) {
            Value *output = node->outputs[i];
            if (!output)
                continue;
            const Type type = type_outside(graph_output(branch, (size_t)i), output, trust_sizes);
            if (b == 0)
                output->type = type;
            else
                keep_common(output, &type);
        }
        dim_unbind_to(pool, mark);
    }
    return OK;
}

static void infer_bodies(Node *node)
{
    DimPool *pool = node->graph->model->dims;
    Graph *body;
    for (size_t i = 0; (body = node_subgraph(node, i)); i++) {
        const size_t mark = dim_binding_count(pool);
        infer_body(body);
        dim_unbind_to(pool, mark);
    }
}

/* A Loop's carried value keeps its rank if the body does. Of the rest only the type is certain, as no turn may run. */
static void infer_loop_outputs(Node *node, const Graph *body)
{
    const bool is_loop = node_is(node, "Loop");
    const int64_t carried = is_loop ? node->input_count - LOOP_COUNTERS : 0;
    for (int i = 0; i < node->output_count; i++) {
        Value *output = node->outputs[i];
        const Value *result = node_input(body->sink, is_loop ? i + 1 : i);
        if (!output || !result)
            continue;
        const Value *initial = i < carried ? node_input(node, i + LOOP_COUNTERS) : NULL;
        const bool keeps_rank = initial && initial->type.rank == result->type.rank;
        output->type = type_with_found_sizes(output, result->type.dtype, keeps_rank ? result->type.rank : RANK_UNKNOWN);
    }
}

/* A guard passes its input on or stops the run. Nothing may be concluded from it, or it would fold away. */
static void infer_guard(Node *node)
{
    Type type = node->inputs[0]->type;
    type.constant = NULL;
    type.elements = NULL;
    node->outputs[0]->type = type;
}

Status infer_any_node(Node *node, Error *err)
{
    node->op = node_entry(node);
    if (node_is_guard(node))
        infer_guard(node);
    else
        TRY(node_infer_or_refuse(node, err));

    if (node_is(node, "If"))
        return infer_if(node, err);
    infer_bodies(node);
    const Graph *body = node_graph(node, "body");
    if (body && (node_is(node, "Loop") || node_is(node, "Scan")))
        infer_loop_outputs(node, body);
    return OK;
}

Status infer_graph(Graph *graph, Error *err)
{
    const DimPool *pool = graph->model->dims;
    infer_inputs(graph);
    for (int round = 0; round < MAX_ROUNDS; round++) {
        const size_t known = dim_binding_count(pool);
        TRY(infer_nodes(graph, err));
        if (dim_binding_count(pool) == known)
            break;
    }
    return OK;
}
