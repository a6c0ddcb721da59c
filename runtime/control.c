/* If and Loop. A condition that the device computed ends the segment with a wait. */

#include "runtime/planner.h"

#include <string.h>

enum { TRIP_COUNT, CONDITION, FIRST_CARRIED };

static View *slot_of(Planner *planner, const Value *value)
{
    return &planner->values[value->id];
}

static Status read_scalar(Planner *planner, const Value *value, int64_t *scalar)
{
    View *view = slot_of(planner, value);
    if (view_count(view) != 1 || !dtype_is_number(view->dtype))
        return fail(planner->err, BAD_MODEL, "'%s' must be a single number", value->name);
    TRY(planner_fetch(planner, view));
    *scalar = load_integer(view->dtype, view_data(view), 0);
    return OK;
}

/* Ends what is left of a subgraph's values, once its outputs are taken. */
static void release_ports(Planner *planner, const Graph *graph)
{
    for (size_t i = 0; i < graph->inputs.count; i++)
        memory_release(&planner->memory, slot_of(planner, graph->inputs.items[i].value));
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const Value *output = graph_output(graph, i);
        if (output->graph == graph && !value_constant(output))
            memory_release(&planner->memory, slot_of(planner, output));
    }
}

static View take_output(Planner *planner, const Graph *graph, size_t index)
{
    return view_retain(slot_of(planner, graph_output(graph, index)));
}

Status enter_branch(Planner *planner, const Step *step, Program **branch)
{
    int64_t condition;
    TRY(read_scalar(planner, step->node->inputs[0], &condition));
    *branch = step->subprograms[condition != 0];
    return (*branch)->graph->inputs.count ? fail(planner->err, BAD_MODEL, "a branch may have no inputs") : OK;
}

void leave_branch(Planner *planner, const Step *step, const Program *branch)
{
    for (int i = 0; i < step->node->output_count; i++)
        planner_set(planner, step->node->outputs[i], take_output(planner, branch->graph, i));
    release_ports(planner, branch->graph);
}

static Status run_if(Planner *planner, const Step *step)
{
    Program *branch;
    TRY(enter_branch(planner, step, &branch));
    TRY(planner_run(planner, branch));
    leave_branch(planner, step, branch);
    return OK;
}

typedef VECTOR(View) Views;

typedef struct {
    Planner *planner;
    Arena *arena;
    Program *body;
    int carried_count, scan_count;
    View *carried;
    Views *scans;
} Loop;

static Status set_scalar(Planner *planner, const Value *value, DType dtype, int64_t number)
{
    View view = view_dense(dtype, 0, NULL);
    TRY(memory_allocate(&planner->memory, &view, false, planner->err));
    store_integer(dtype, view_data(&view), 0, number);
    planner_set(planner, value, view);
    return OK;
}

/* `condition` is NULL if the loop ignores it. */
static Status iterate(Loop *loop, int64_t iteration, int64_t *condition)
{
    Planner *planner = loop->planner;
    const Graph *graph = loop->body->graph;
    const Port *inputs = graph->inputs.items;
    TRY(set_scalar(planner, inputs[TRIP_COUNT].value, DTYPE_INT64, iteration));
    TRY(set_scalar(planner, inputs[CONDITION].value, DTYPE_BOOL, true));
    for (int i = 0; i < loop->carried_count; i++)
        planner_set(planner, inputs[FIRST_CARRIED + i].value, loop->carried[i]);
    TRY(planner_run(planner, loop->body));

    if (condition)
        TRY(read_scalar(planner, graph_output(graph, 0), condition));
    for (int i = 0; i < loop->carried_count; i++)
        loop->carried[i] = take_output(planner, graph, 1 + i);
    for (int i = 0; i < loop->scan_count; i++)
        VECTOR_PUSH(loop->arena, loop->scans[i], take_output(planner, graph, 1 + loop->carried_count + i));
    release_ports(planner, graph);
    return OK;
}

/* With no iteration, the declared type of the body's output is all that is known. */
static View scanned_shape(const Port *port, const Value *value, const Views *parts)
{
    if (parts->count > 0)
        return parts->items[0];
    int64_t dims[MAX_RANK];
    for (int axis = 0; axis < port->rank; axis++)
        dims[axis] = port->sizes[axis] > 0 ? port->sizes[axis] : 0;
    return view_dense(port->dtype ? port->dtype : value->type.dtype, port->rank > 0 ? port->rank : 0, dims);
}

static Status stack_parts(Loop *loop, int index, View *stack)
{
    Planner *planner = loop->planner;
    Views *parts = &loop->scans[index];
    const Graph *graph = loop->body->graph;
    size_t output = 1 + loop->carried_count + index;
    View shape = scanned_shape(&graph->outputs.items[output], graph_output(graph, output), parts);
    if (shape.rank == MAX_RANK || !dtype_size(shape.dtype))
        return fail(planner->err, UNSUPPORTED, "cannot stack a %s of %d axes", dtype_name(shape.dtype), shape.rank);
    int64_t dims[MAX_RANK] = {(int64_t)parts->count};
    memcpy(dims + 1, shape.dims, shape.rank * sizeof *dims);
    *stack = view_dense(shape.dtype, shape.rank + 1, dims);
    TRY(memory_allocate(&planner->memory, stack, shape.buffer && view_is_on_device(&shape), planner->err));

    for (size_t i = 0; i < parts->count; i++) {
        View *part = &parts->items[i];
        if (part->dtype != shape.dtype || !view_same_shape(part, &shape))
            return fail(planner->err, BAD_MODEL, "scan output %d changes its type or shape between iterations", index);
        if (planner->memory.queue)
            TRY(queue_make_room(planner->memory.queue, planner->err));
        View source = view_expanded(part, stack->rank, dims), target = view_narrowed(stack, 0, (int64_t)i, 1);
        source.dims[0] = 1;
        TRY(planner_copy(planner, &source, &target));
        memory_release(&planner->memory, part);
    }
    return OK;
}

static Status run_iterations(Loop *loop, const Node *node)
{
    int64_t trips = INT64_MAX, condition = true;
    const Value *limit = node_input(node, TRIP_COUNT), *first_condition = node_input(node, CONDITION);
    if (limit)
        TRY(read_scalar(loop->planner, limit, &trips));
    if (first_condition)
        TRY(read_scalar(loop->planner, first_condition, &condition));
    /* Without a trip count, nothing but the body's condition can end the loop. */
    for (int64_t iteration = 0; iteration < trips && condition; iteration++)
        TRY(iterate(loop, iteration, first_condition || !limit ? &condition : NULL));
    return OK;
}

static Status run_loop(Planner *planner, const Step *step)
{
    const Node *node = step->node;
    Loop loop = {planner, arena_create_child(planner->memory.run), step->subprograms[0]};
    loop.carried_count = node->input_count > FIRST_CARRIED ? node->input_count - FIRST_CARRIED : 0;
    loop.scan_count = node->output_count - loop.carried_count;
    if (loop.body->graph->inputs.count != (size_t)FIRST_CARRIED + loop.carried_count)
        return fail(planner->err, BAD_MODEL, "the body has more inputs than the loop gives it");
    loop.carried = NEW_ARRAY(loop.arena, View, loop.carried_count);
    loop.scans = NEW_ARRAY(loop.arena, Views, loop.scan_count);
    for (int i = 0; i < loop.carried_count; i++)
        loop.carried[i] = view_retain(slot_of(planner, node->inputs[FIRST_CARRIED + i]));
    TRY(run_iterations(&loop, node));

    for (int i = 0; i < loop.carried_count; i++)
        planner_set(planner, node->outputs[i], loop.carried[i]);
    for (int i = 0; i < loop.scan_count; i++) {
        View stack;
        TRY(stack_parts(&loop, i, &stack));
        planner_set(planner, node->outputs[loop.carried_count + i], stack);
    }
    arena_destroy(loop.arena);
    return OK;
}

Status run_control_flow(Planner *planner, const Step *step)
{
    Status status = node_is(step->node, "If") ? run_if(planner, step) : run_loop(planner, step);
    return status == OK ? OK : blame_node(step->node, planner->err);
}
