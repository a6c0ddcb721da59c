/* Carries out the plan of convert.h: retypes the narrow nodes, and converts each value that crosses between types. */

#include "optimizer/precision/convert.h"

#include "graph/recipe.h"

#include <math.h>

enum {
    MASKS_SUMMED = 4,      /* a clamped mask leaves room for two more, and for the score */
    MAX_CLAMPED = 1 << 16, /* elements of a constant; a larger one is clamped by a node */
};

/* New nodes follow the value's producer, in its own graph, so that every reader can share them. */
static Builder *build_after(Conversion *conversion, const Value *value)
{
    Builder *build = conversion->rw->build;
    build->graph = value->graph;
    build->before = value->producer ? value->producer->next : value->graph->first;
    build->prefix = value->name;
    return build;
}

static double clamp_limit(const Conversion *conversion, const Value *value)
{
    const bool is_summed = plan_of(conversion, value)->score_role == SCORE_TERM;
    return dtype_max(conversion->dtype) / (is_summed ? MASKS_SUMMED : 1);
}

static Value *cast_down(Conversion *conversion, Value *value, bool clamps)
{
    Builder *build = build_after(conversion, value);
    if (clamps) {
        const double limit = clamp_limit(conversion, value);
        value = build_cast(build, value, DTYPE_FLOAT32);
        Value *lowest = build_scalar(build, DTYPE_FLOAT32, -limit);
        value = BUILD(build, "Clip", value, lowest, build_scalar(build, DTYPE_FLOAT32, limit));
    }
    return build_cast(build, value, conversion->dtype);
}

/* An infinity is meant as one, and stays. */
static const Tensor *clamped(const Conversion *conversion, const Tensor *source, double limit)
{
    Tensor *tensor = tensor_create(conversion->rw->model->arena, conversion->dtype, source->rank, source->dims, NULL);
    for (int64_t i = 0; i < tensor_count(source); i++) {
        const double number = tensor_double(source, i);
        store_double(tensor->dtype, tensor->data, i, isfinite(number) ? fmax(-limit, fmin(number, limit)) : number);
    }
    return tensor;
}

/* A constant that masks scores, or a lone number that is selected or filled in, only has to be very large. */
static bool stands_for_infinity(const Conversion *conversion, const Value *constant)
{
    return plan_of(conversion, constant)->score_role != SCORE_NONE || tensor_count(constant->type.constant) == 1;
}

static Status narrow_constant(Conversion *conversion, Value *constant, Value **result)
{
    const Tensor *tensor = constant->type.constant;
    const double limit = clamp_limit(conversion, constant);
    float largest;
    TRY(largest_magnitude(conversion->rw, tensor, &largest));
    if (largest <= limit || !stands_for_infinity(conversion, constant)) {
        TRY(check_weight_fits(conversion, constant, largest));
        tensor = tensor_converted(conversion->rw->model->arena, tensor, conversion->dtype);
    } else if (tensor_count(tensor) <= MAX_CLAMPED) {
        tensor = clamped(conversion, tensor, limit);
    } else {
        *result = cast_down(conversion, constant, true);
        return OK;
    }
    conversion->rw->changed = true;
    *result = graph_add_constant(constant->graph, constant->name, tensor);
    return OK;
}

static Status make_narrow(Conversion *conversion, Value *value, Value **result)
{
    const ValuePlan *plan = plan_of(conversion, value);
    if (value->type.constant)
        return narrow_constant(conversion, value, result);
    if (value->initializer) {
        float largest;
        TRY(largest_magnitude(conversion->rw, value->initializer, &largest));
        if (plan->score_role == SCORE_NONE)
            TRY(check_weight_fits(conversion, value, largest));
    }
    *result = cast_down(conversion, value, plan->may_overflow || plan->score_role != SCORE_NONE);
    return OK;
}

/* Makes one input of a node, or one output of a graph, have the new type or its original one. */
static Status convert_input(Conversion *conversion, Node *node, int index, bool narrow)
{
    Value *value = node->inputs[index];
    if (!value || !is_convertible(value->type.dtype))
        return OK;
    ValuePlan *plan = plan_of(conversion, value);
    if (value->type.dtype == (narrow ? conversion->dtype : plan->original))
        return OK;
    if (narrow && !plan->narrowed)
        TRY(make_narrow(conversion, value, &plan->narrowed));
    if (!narrow && !plan->restored)
        plan->restored = build_cast(build_after(conversion, value), value, plan->original);
    node_set_input(node, index, narrow ? plan->narrowed : plan->restored);
    return OK;
}

static Status convert_node(Conversion *conversion, Node *node)
{
    const bool narrow = conversion->nodes[node->id] == PRECISION_NARROW;
    if (node_has_trait(node, OP_READS_SHAPE) || (!narrow && node_is(node, "Cast")))
        return OK;
    for (int i = 0; i < node->input_count; i++)
        TRY(convert_input(conversion, node, i, narrow && node_purpose(node, i) != FOR_FLOAT32));
    for (int i = 0; narrow && i < node->output_count; i++) {
        Value *output = node->outputs[i];
        if (!output || !is_convertible(output->type.dtype))
            continue;
        /* In a model that is converted already, only the place of a Cast could change. */
        conversion->rw->changed |= output->type.dtype != conversion->dtype && !only_moves_elements(node);
        output->type.dtype = conversion->dtype;
    }
    if (narrow && node_is(node, "Cast"))
        node_set_int(node, "to", conversion->dtype);
    return OK;
}

/* A cache of lower rank is told from a projection that happens to be an output by its being appended to. */
static bool is_cache_output(const Conversion *conversion, const Value *value)
{
    enum { CACHE_RANK = 4 };
    return plan_of(conversion, value)->is_cache &&
           (value->type.rank >= CACHE_RANK || value->type.rank == RANK_UNKNOWN || value->is_input ||
            value_made_by(value, "Concat"));
}

/* The branches of an If hand a cache on in the new type. All else leaves a subgraph as it always did. */
static bool output_is_narrow(const Conversion *conversion, const Graph *graph, size_t index)
{
    if (!graph->owner)
        return is_cache_output(conversion, graph_output(graph, index));
    const Value *outer = node_is(graph->owner, "If") ? node_output(graph->owner, (int)index) : NULL;
    return outer && plan_of(conversion, outer)->is_cache;
}

static void drop_idle_casts(Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        if (node_is(node, "Cast") && is_understood(node) && is_convertible(node->inputs[0]->type.dtype) &&
            node->inputs[0]->type.dtype == node->outputs[0]->type.dtype) {
            value_replace(node->outputs[0], node->inputs[0]);
            node_remove(node);
        }
    }
}

static Status convert_graph(Conversion *conversion, Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        if (node->id >= conversion->node_count)
            continue;
        TRY(convert_node(conversion, node));
        Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            TRY(convert_graph(conversion, subgraph));
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const bool narrow = output_is_narrow(conversion, graph, i);
        TRY(convert_input(conversion, graph->sink, (int)i, narrow));
        if (narrow)
            graph->outputs.items[i].dtype = conversion->dtype;
        if (narrow && graph->owner)
            graph->owner->outputs[i]->type.dtype = conversion->dtype;
    }
    drop_idle_casts(graph);
    return OK;
}

static void convert_cache_inputs(Conversion *conversion, Graph *graph)
{
    for (size_t i = 0; i < graph->inputs.count; i++) {
        Port *port = &graph->inputs.items[i];
        if (plan_of(conversion, port->value)->is_cache)
            port->dtype = port->value->type.dtype = conversion->dtype;
    }
}

Status convert_dtype(Rewrite *rw)
{
    Model *model = rw->model;
    if (rw->options->dtype == DTYPE_UNKNOWN)
        return OK;
    Conversion conversion = {rw, rw->options->dtype, NEW_ARRAY(rw->scratch, ValuePlan, model->value_count),
                             NEW_ARRAY(rw->scratch, Precision, model->node_count), model->node_count};
    find_cache(&conversion);
    plan_precision(&conversion);
    convert_cache_inputs(&conversion, model->graph);
    const Status status = convert_graph(&conversion, model->graph);
    rw->build->graph = model->graph;
    rw->build->before = NULL;
    return status == OK ? rw->build->status : status;
}
