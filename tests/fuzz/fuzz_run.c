/* Loads a model and runs it on the CPU, on small inputs of the declared types. */

#include "tests/fuzz/harness.h"

#include "proto/model_file.h"
#include "proto/schema.h"
#include "runtime/session.h"

#include <string.h>

enum { FREE_SIZE = 2, MOST_ELEMENTS = 1 << 14, MOST_TRIPS = 16, MOST_PADDING = 256 };

const ProtobufCMessageDescriptor *const fuzzed_message = &onnx__model_proto__descriptor;

static bool is_padded_hugely(const Node *node)
{
    size_t count;
    const int64_t *pads = node_ints(node, "pads", &count);
    for (size_t i = 0; i < count; i++)
        if (pads[i] > MOST_PADDING)
            return true;
    return false;
}

/* A Loop that never ends is a valid model, and so is a Conv that works through its padding for minutes. */
static bool surely_ends(const Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        if (is_padded_hugely(node))
            return false;
        double trips;
        if (node_is(node, "Loop") && !(value_scalar(node_input(node, 0), &trips) && trips <= MOST_TRIPS))
            return false;
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            if (!surely_ends(subgraph))
                return false;
    }
    return true;
}

/* A decoder's mask must span its past and its new tokens, which nothing but their names tells. */
static int64_t free_size(const char *name)
{
    bool is_sum = name && (strstr(name, "total") || strchr(name, '+'));
    return is_sum ? 2 * FREE_SIZE : FREE_SIZE;
}

static Status make_input(Arena *arena, const Port *port, uint64_t *choices, NamedTensor *input, Error *err)
{
    *input = (NamedTensor){port->name, {port->dtype, port->rank == RANK_UNKNOWN ? 1 : port->rank, {FREE_SIZE}}};
    Tensor *tensor = &input->tensor;
    for (int axis = 0; axis < port->rank; axis++)
        tensor->dims[axis] = port->sizes[axis] >= 0 ? port->sizes[axis] : free_size(port->size_names[axis]);
    if (!dtype_is_number(port->dtype) || !shape_is_sane(tensor->rank, tensor->dims) ||
        tensor_count(tensor) > MOST_ELEMENTS)
        return fail(err, BAD_INPUT, "the harness makes no such input");
    TRY(tensor_allocate(arena, tensor, err));
    /* Mostly ones, which suit ids and masks alike. */
    static const int64_t odd_ones[] = {1, 1, 1, 1, 0, 0, -1, 1000};
    int64_t odd_one = odd_ones[choose(choices, COUNT_OF(odd_ones))];
    for (int64_t i = 0; i < tensor_count(tensor); i++)
        store_integer(tensor->dtype, tensor->data, i, i == 1 ? odd_one : 1);
    return OK;
}

Status fuzz_file(Arena *arena, const char *path, uint64_t choices, Error *err)
{
    Model *model;
    TRY(model_load(arena, path, &model, err));
    bool ends = surely_ends(model->graph);
    for (size_t i = 0; i < model->functions.count; i++)
        ends &= surely_ends(model->functions.items[i].body);
    Session *session;
    TRY(session_open(model, &(SessionOptions){DEVICE_CPU, .threads = 1}, &session, err));

    const Graph *graph = session_graph(session);
    VECTOR(NamedTensor) inputs = {0};
    for (size_t i = 0; i < graph->inputs.count; i++) {
        if (graph->inputs.items[i].value->initializer)
            continue;
        NamedTensor input;
        TRY(make_input(arena, &graph->inputs.items[i], &choices, &input, err));
        VECTOR_PUSH(arena, inputs, input);
    }
    RunResult result;
    return ends ? session_run(session, &(Run){inputs.items, inputs.count}, &result, err) : OK;
}
