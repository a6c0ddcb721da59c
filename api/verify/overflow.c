/* Watches every activation of the other model for numbers that are not finite. */

#include "api/verify/diagnose.h"
#include "api/verify/probe.h"
#include "api/verify/run.h"
#include "graph/table.h"

#include <math.h>

typedef struct Watch Watch;

/* One result of a node. The session rewrites the graph, so this keeps what is needed of it. */
struct Watch {
    const char *node, *value;
    bool is_cast;
    VECTOR(const Watch *) operands;
    bool is_float16, is_too_high, is_too_low, has_nan;
};

typedef struct {
    Arena *arena;
    const unsigned char *sources;
    Table of_value;
    VECTOR(Watch *) watches; /* in the order of the graph */
    VECTOR(Value *) values;
} Watcher;

static void look(void *context, Tensor *tensor)
{
    Watch *watch = context;
    watch->is_float16 = tensor->dtype == DTYPE_FLOAT16;
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++) {
        double value = load_double(tensor->dtype, tensor->data, i);
        watch->is_too_high |= value == INFINITY;
        watch->is_too_low |= value == -INFINITY;
        watch->has_nan |= isnan(value) != 0;
    }
}

static void add_watch(Watcher *watcher, Value *value)
{
    const Node *node = value->producer;
    Watch *watch = NEW(watcher->arena, Watch);
    *watch = (Watch){node_label(node), value->name, node_is(node, "Cast")};
    for (int i = 0; i < node->input_count; i++) {
        const Watch *operand = table_get_pointer(&watcher->of_value, node->inputs[i]);
        if (operand)
            VECTOR_PUSH(watcher->arena, watch->operands, operand);
    }
    *table_slot_pointer(&watcher->of_value, value) = watch;
    VECTOR_PUSH(watcher->arena, watcher->watches, watch);
    VECTOR_PUSH(watcher->arena, watcher->values, value);
}

static void add_watches(Watcher *watcher, const Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        for (size_t i = 0; node_subgraph(node, i); i++)
            add_watches(watcher, node_subgraph(node, i));
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i] && watcher->sources[node->outputs[i]->id] == ACTIVATION)
                add_watch(watcher, node->outputs[i]);
    }
}

static bool is_infinite(const Watch *watch)
{
    return watch->is_too_high || watch->is_too_low;
}

static const Watch *origin_of(const Watch *watch)
{
    for (size_t i = 0; i < watch->operands.count; i++)
        if (is_infinite(watch->operands.items[i]))
            return origin_of(watch->operands.items[i]);
    return watch;
}

/* Minus infinity is how masks hide a score, so it counts only where it does harm or nothing else is found. */
static const Watch *find_overflow(const Watcher *watcher)
{
    const Watch *harmed = NULL;
    for (size_t i = 0; i < watcher->watches.count && !harmed; i++) {
        const Watch *watch = watcher->watches.items[i];
        if (watch->is_too_high || watch->has_nan || (watch->is_too_low && i + 1 == watcher->watches.count))
            harmed = watch;
    }
    /* A fused norm gives its NaN before the sum that overflowed. */
    for (size_t i = 0; harmed && !is_infinite(harmed) && i < watcher->watches.count; i++)
        if (watcher->watches.items[i]->node == harmed->node && is_infinite(watcher->watches.items[i]))
            harmed = watcher->watches.items[i];
    const Watch *origin = harmed ? origin_of(harmed) : NULL;
    if (!origin || !origin->is_float16 || !is_infinite(origin))
        return NULL;
    return origin->is_cast && origin->operands.count ? origin->operands.items[0] : origin;
}

static Status search(const Comparison *comparison, const Trial *failed, Arena *arena, const char **name, Error *err)
{
    const VerifyOptions *options = comparison->options;
    Model *model;
    Session *session;
    Watcher watcher = {arena, .of_value = {arena}};
    TRY(options->make_model(options->context, arena, SIDE_OTHER, &model, err));
    TRY(find_sources(model, &watcher.sources, err));
    add_watches(&watcher, model->graph);
    for (size_t i = 0; i < watcher.watches.count; i++)
        probe_result(watcher.values.items[i], look, watcher.watches.items[i]);
    TRY(open_probed(options, model, &session, err));
    TRY(run_feed(session, &failed->feed, arena, &(const Tensor *){0}, err));
    const Watch *overflow = find_overflow(&watcher);
    const Value *in_original = overflow ? find_value(comparison->subject.graph, overflow->value) : NULL;
    if (overflow)
        *name = in_original ? node_label(in_original->producer) : overflow->node;
    return OK;
}

const char *find_overflowing_node(const Comparison *comparison, const Trial *failed, Arena *arena)
{
    if (!comparison->rounding.other.has_float16)
        return "";
    Arena *scratch = arena_create_child(arena);
    const char *name = "";
    search(comparison, failed, scratch, &name, &(Error){0});
    name = arena_strdup(arena, name);
    arena_destroy(scratch);
    return name;
}
