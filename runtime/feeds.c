#include "runtime/feeds.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_NAMES_LISTED = 8 };

static const char *list_inputs(Arena *arena, const Graph *graph)
{
    const char *list = "";
    for (size_t i = 0; i < graph->inputs.count && i < MOST_NAMES_LISTED; i++)
        list = arena_printf(arena, "%s%s%s", list, i ? ", " : "", graph->inputs.items[i].name);
    if (graph->inputs.count > MOST_NAMES_LISTED)
        return arena_printf(arena, "%s and %zu more", list, graph->inputs.count - MOST_NAMES_LISTED);
    return graph->inputs.count ? list : "none";
}

static const char *declared_shape(Arena *arena, const Port *port)
{
    const char *list = "";
    for (int axis = 0; axis < port->rank; axis++) {
        const char *size = port->size_names[axis] ? port->size_names[axis] : "?";
        if (port->sizes[axis] >= 0)
            size = arena_printf(arena, "%" PRId64, port->sizes[axis]);
        list = arena_printf(arena, "%s%s%s", list, axis ? ", " : "", size);
    }
    return arena_printf(arena, "[%s]", list);
}

Status check_input_shape(const Port *port, const View *view, Arena *arena, Error *err)
{
    bool fits = port->rank == RANK_UNKNOWN || port->rank == view->rank;
    for (int axis = 0; fits && axis < port->rank; axis++)
        fits = port->sizes[axis] < 0 || port->sizes[axis] == view->dims[axis];
    if (fits)
        return OK;
    return fail(err, BAD_INPUT, "input '%s' has the shape %s, but the model takes %s", port->name,
                shape_format(arena, view->rank, view->dims), declared_shape(arena, port));
}

static Status convert_integers(Planner *planner, const Port *port, View *view)
{
    TRY(planner_fetch(planner, view));
    View converted = view_dense(port->dtype, view->rank, view->dims);
    TRY(memory_allocate(&planner->memory, &converted, false, planner->err));
    const void *source = view_data(view);
    void *target = view_data(&converted);
    int64_t count = view_count(view);
    convert_elements(view->dtype, source, port->dtype, target, count);
    for (int64_t i = 0; i < count; i++) {
        double given = load_double(view->dtype, source, i);
        if (load_double(port->dtype, target, i) != given)
            return fail(planner->err, BAD_INPUT, "input '%s' holds %.0f, which does not fit the model's %s", port->name,
                        given, dtype_name(port->dtype));
    }
    memory_release(&planner->memory, view);
    *view = converted;
    return OK;
}

static Status borrow_input(Planner *planner, const NamedTensor *input, View *view)
{
    const Tensor *tensor = &input->tensor;
    if (tensor->rank < 0 || tensor->rank > MAX_RANK || !shape_is_sane(tensor->rank, tensor->dims))
        return fail(planner->err, BAD_INPUT, "input '%s' has an impossible shape", input->name);
    if (!dtype_bits(tensor->dtype))
        return fail(planner->err, UNSUPPORTED, "input '%s' is %s, which the executor lacks", input->name,
                    dtype_name(tensor->dtype));
    if (input->on_device && !planner->device.state)
        return fail(planner->err, BAD_INPUT, "input '%s' is on a GPU, but the session runs on the CPU", input->name);
    *view = view_dense(tensor->dtype, tensor->rank, tensor->dims);
    if (view_count(view) == 0)
        return memory_allocate(&planner->memory, view, false, planner->err);
    if (!tensor->data)
        return fail(planner->err, BAD_INPUT, "input '%s' has no data", input->name);
    view->buffer = memory_borrow(&planner->memory, tensor->data, view_bytes(view), input->on_device);
    return OK;
}

static Status feed_input(Planner *planner, const Port *port, const NamedTensor *input, const ValueFacts *facts)
{
    if (planner->values[port->value->id].buffer)
        return fail(planner->err, BAD_INPUT, "input '%s' is given twice", port->name);
    View view;
    TRY(borrow_input(planner, input, &view));
    bool retyped = port->dtype != DTYPE_UNKNOWN && port->dtype != view.dtype;
    if (retyped && !(dtype_is_integer(port->dtype) && dtype_is_integer(view.dtype)))
        return fail(planner->err, BAD_INPUT, "input '%s' has the type %s, but the model takes %s", port->name,
                    dtype_name(view.dtype), dtype_name(port->dtype));
    TRY(check_input_shape(port, &view, planner->scratch, planner->err));
    if (retyped)
        TRY(convert_integers(planner, port, &view));
    /* Padding is left out only where the host sees the mask. */
    bool is_mask = facts->feeds_attention[port->value->id] && view.rank == 2 && !dtype_is_float(view.dtype);
    /* Fetched before anything is queued, it does not split the run in two. */
    if (is_mask || facts->feeds_planning[port->value->id]) {
        TRY(planner_fetch(planner, &view));
        view.buffer->made_on_device = false;
    }
    planner_set(planner, port->value, view);
    return OK;
}

/* Callers tend to keep the model's order, so the search starts at `likely`. */
static const Port *find_port(const Graph *graph, const char *name, size_t likely)
{
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const Port *port = &graph->inputs.items[(likely + i) % graph->inputs.count];
        if (name && strcmp(port->name, name) == 0)
            return port;
    }
    return NULL;
}

Status feed_inputs(Planner *planner, const Graph *graph, const Run *run, const ValueFacts *facts)
{
    for (size_t i = 0; i < run->input_count; i++) {
        const NamedTensor *input = &run->inputs[i];
        const Port *port = find_port(graph, input->name, i);
        if (!port)
            return fail(planner->err, BAD_INPUT, "the model has no input named '%s'; its inputs are %s",
                        input->name ? input->name : "", list_inputs(planner->scratch, graph));
        TRY(feed_input(planner, port, input, facts));
    }
    return OK;
}
