#include "api/verify/run.h"

#include "ops/eval.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

Value *find_value(const Graph *graph, const char *name)
{
    FOR_EACH_NODE (node, graph)
        for (int i = 0; name[0] && i < node->output_count; i++)
            if (node->outputs[i] && strcmp(node->outputs[i]->name, name) == 0)
                return node->outputs[i];
    return NULL;
}

static Status check_names(const Graph *graph, const char *owner, const Graph *peer, const char *peer_name, Error *err)
{
    for (const Port *port = graph->inputs.items; port < graph->inputs.items + graph->inputs.count; port++)
        if (!port->value->initializer && graph_find_input(peer, port->name) < 0)
            return fail(err, BAD_INPUT, "%s has the input '%s', which %s lacks", owner, port->name, peer_name);
    for (const Port *port = graph->outputs.items; port < graph->outputs.items + graph->outputs.count; port++)
        if (graph_find_output(peer, port->name) < 0)
            return fail(err, BAD_INPUT, "%s has the output '%s', which %s lacks", owner, port->name, peer_name);
    return OK;
}

static Status check_type(const VerifyOptions *options, const Port *port, const Port *other, Error *err)
{
    DType a = port->dtype, b = other->dtype;
    if (a == b || a == DTYPE_UNKNOWN || b == DTYPE_UNKNOWN || (dtype_is_float(a) && dtype_is_float(b)) ||
        (dtype_is_integer(a) && dtype_is_integer(b)))
        return OK;
    return fail(err, BAD_INPUT, "'%s' is %s in the original and %s in %s", port->name, dtype_name(a), dtype_name(b),
                options->other_name);
}

static Status check_input(const VerifyOptions *options, const Port *port, const Port *other, Error *err)
{
    TRY(check_type(options, port, other, err));
    if (port->rank == RANK_UNKNOWN || other->rank == RANK_UNKNOWN)
        return OK;
    if (port->rank != other->rank)
        return fail(err, BAD_INPUT, "input '%s' has %d axes in the original and %d in %s", port->name, port->rank,
                    other->rank, options->other_name);
    for (int axis = 0; axis < port->rank; axis++) {
        int64_t size = port->sizes[axis], other_size = other->sizes[axis];
        if (other_size >= 0 && size != other_size && (size >= 0 || !options->inputs))
            return fail(err, BAD_INPUT, "only %s fixes axis %d of input '%s' at %" PRId64 "%s", options->other_name,
                        axis, port->name, other_size, size < 0 ? "; give --inputs of that size" : "");
    }
    return OK;
}

static Status check_ports(const VerifyOptions *options, const Graph *original, const Graph *other, Error *err)
{
    TRY(check_names(original, "the original", other, options->other_name, err));
    TRY(check_names(other, options->other_name, original, "the original", err));
    for (const Port *port = original->inputs.items; port < original->inputs.items + original->inputs.count; port++)
        if (!port->value->initializer)
            TRY(check_input(options, port, &other->inputs.items[graph_find_input(other, port->name)], err));
    for (const Port *port = original->outputs.items; port < original->outputs.items + original->outputs.count; port++)
        TRY(check_type(options, port, &other->outputs.items[graph_find_output(other, port->name)], err));
    return OK;
}

Status check_interfaces(const VerifyOptions *options, const Graph *original, const Graph *other, Error *err)
{
    return check_ports(options, original, other, err) == OK ? OK : add_context(err, "the interfaces differ");
}

/* A mask's lowest number stays finite in a narrower type. */
static Status convert_floats(const Tensor *given, DType dtype, Arena *arena, Tensor *converted, Error *err)
{
    TRY(eval_converted(&(Eval){.arena = arena, .err = err}, given, dtype, converted));
    double lowest = -dtype_max(dtype);
    for (int64_t i = 0, count = dtype == given->dtype ? 0 : tensor_count(given); i < count; i++) {
        double value = load_double(given->dtype, given->data, i);
        if (isfinite(value) && value < lowest)
            store_double(dtype, converted->data, i, lowest);
    }
    return OK;
}

Status run_feed(Session *session, const Feed *given, Arena *arena, const Tensor **outputs, Error *err)
{
    const Graph *graph = session_graph(session);
    NamedTensor *feed = NEW_ARRAY(arena, NamedTensor, given->count);
    for (size_t i = 0; i < given->count; i++) {
        feed[i] = given->items[i];
        int64_t port = graph_find_input(graph, feed[i].name);
        if (port >= 0 && dtype_is_float(graph->inputs.items[port].dtype) && dtype_is_float(feed[i].tensor.dtype))
            TRY(convert_floats(&given->items[i].tensor, graph->inputs.items[port].dtype, arena, &feed[i].tensor, err));
    }
    RunResult result;
    TRY(session_run(session, &(Run){feed, given->count}, &result, err));
    Tensor *copies = NEW_ARRAY(arena, Tensor, result.output_count);
    for (size_t i = 0; i < result.output_count; i++) {
        copies[i] = result.outputs[i].tensor;
        copies[i].data = arena_copy(arena, copies[i].data, tensor_bytes(&copies[i]));
    }
    *outputs = copies;
    return OK;
}
