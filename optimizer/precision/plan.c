/* Decides which nodes work in the new type. */

#include "ops/op.h"
#include "optimizer/precision/convert.h"

#include <math.h>

/* Below this a float16 has fewer than eight bits left. */
#define SMALLEST_PRECISE_FLOAT16 0x1p-17

bool is_convertible(DType dtype)
{
    return dtype_is_float(dtype) && dtype != DTYPE_FLOAT64;
}

bool number_fits(double number, DType dtype)
{
    const double size = fabs(number);
    if (size == 0 || !isfinite(size))
        return true;
    return size <= dtype_max(dtype) && (dtype != DTYPE_FLOAT16 || size >= SMALLEST_PRECISE_FLOAT16);
}

static bool is_float(const Value *value)
{
    return value && is_convertible(value->type.dtype);
}

static bool is_bare_product(const Node *node)
{
    return node_is(node, "MatMul") || node_is(node, "Einsum");
}

/* A product over one element, which is how exporters multiply positions by frequencies. */
static bool is_outer_product(const Node *node)
{
    return is_understood(node) && node_is(node, "MatMul") && node->inputs[0]->type.rank > 0 &&
           dim_is(value_dim(node->inputs[0], -1), 1);
}

static bool is_matrix_constant(const Value *value)
{
    return is_float(value) && value->initializer && value->type.rank >= 2;
}

/* What a node's float inputs are. */
typedef struct {
    bool activation, statistic, matrix_constant, unknown_type;
    bool misfit_number, may_overflow;
} Operands;

static Operands look_at_operands(const Conversion *conversion, const Node *node)
{
    Operands operands = {0};
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        operands.unknown_type |= input && (input->type.dtype == DTYPE_UNKNOWN || input->type.dtype == DTYPE_FLOAT64);
        if (!input || !is_float(input))
            continue;
        const ValuePlan *plan = plan_of(conversion, input);
        double number;
        operands.activation |= plan->origin == ORIGIN_ACTIVATION;
        operands.statistic |= plan->origin == ORIGIN_STATISTIC;
        operands.matrix_constant |= is_matrix_constant(input);
        operands.may_overflow |= plan->may_overflow;
        if (value_scalar(input, &number) && !number_fits(number, conversion->dtype)) {
            operands.misfit_number = true;
            operands.may_overflow |= fabs(number) > 1;
        }
    }
    const Tensor *filler = node_is(node, "ConstantOfShape") ? node_tensor(node, "value") : NULL;
    if (filler && dtype_is_float(filler->dtype) && tensor_count(filler) == 1)
        operands.may_overflow |= fabs(tensor_double(filler, 0)) > dtype_max(conversion->dtype);
    return operands;
}

static bool applies_weights(const Node *node, const Operands *operands)
{
    if (node_is(node, "Gather"))
        return is_matrix_constant(node->inputs[0]);
    if (is_bare_product(node))
        return operands->activation || operands->statistic || (operands->matrix_constant && !is_outer_product(node));
    return is_layer_operator(node);
}

static Origin origin_of_results(const Node *node, const Operands *operands)
{
    if (!is_understood(node) || applies_weights(node, operands) || node_subgraph(node, 0) ||
        node_is(node, "DequantizeLinear"))
        return ORIGIN_ACTIVATION;
    if (!operands->activation)
        return operands->statistic ? ORIGIN_STATISTIC : ORIGIN_POSITIONS;
    const bool leaves_range = node_is(node, "Exp") || (operands->misfit_number && !only_moves_elements(node));
    return node_kind(node) == KIND_SUM || leaves_range ? ORIGIN_STATISTIC : ORIGIN_ACTIVATION;
}

/* A count may be beyond the new type, or be kept from 0 by a number that is. */
static bool divides_by_count(const Conversion *conversion, const Node *node)
{
    const Value *divisor = node_is(node, "Div") ? node->inputs[1] : NULL;
    return divisor && plan_of(conversion, divisor)->origin == ORIGIN_POSITIONS;
}

static Precision first_choice(const Conversion *conversion, const Node *node, const Operands *operands, Origin origin)
{
    if (operands->unknown_type || !operator_takes(node, conversion->dtype))
        return PRECISION_KEPT;
    if (applies_weights(node, operands))
        return PRECISION_NARROW;
    if (only_moves_elements(node))
        return origin == ORIGIN_ACTIVATION ? PRECISION_NARROW : PRECISION_AS_READERS;
    const bool is_delicate =
        (operands->statistic && node_has_trait(node, OP_ELEMENTWISE)) || divides_by_count(conversion, node);
    return origin == ORIGIN_ACTIVATION && !is_delicate ? PRECISION_NARROW : PRECISION_KEPT;
}

static void record_value(Conversion *conversion, const Value *value, Origin origin)
{
    ValuePlan *plan = plan_of(conversion, value);
    plan->original = value->type.dtype;
    plan->origin = origin;
}

static void plan_forwards(Conversion *conversion, const Graph *graph)
{
    for (size_t i = 0; i < graph->initializers.count; i++)
        record_value(conversion, graph->initializers.items[i], ORIGIN_CONSTANT);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const Value *input = graph->inputs.items[i].value;
        const bool is_activation = graph->owner || plan_of(conversion, input)->is_cache;
        record_value(conversion, input, is_activation ? ORIGIN_ACTIVATION : ORIGIN_POSITIONS);
    }
    FOR_EACH_NODE (node, graph) {
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            plan_forwards(conversion, subgraph);
        const Operands operands = look_at_operands(conversion, node);
        const Origin origin = origin_of_results(node, &operands);
        conversion->nodes[node->id] = first_choice(conversion, node, &operands, origin);
        for (int i = 0; i < node->output_count; i++) {
            if (!node->outputs[i])
                continue;
            record_value(conversion, node->outputs[i], origin);
            plan_of(conversion, node->outputs[i])->may_overflow = operands.may_overflow && origin == ORIGIN_POSITIONS;
        }
    }
}

static void raise_score_role(Conversion *conversion, const Value *value, ScoreRole role)
{
    if (value && plan_of(conversion, value)->score_role < role)
        plan_of(conversion, value)->score_role = role;
}

static bool only_bounds_elements(const Node *node)
{
    Primitive primitive = node_has_trait(node, OP_ELEMENTWISE) ? node_primitive(node) : PRIMITIVE_NONE;
    return is_float(node_input(node, 0)) && (primitive == PRIMITIVE_MIN || primitive == PRIMITIVE_MAX ||
                                             primitive == PRIMITIVE_CLIP || primitive == PRIMITIVE_CAST);
}

static void trace_scores(Conversion *conversion, const Node *node)
{
    if (node_kind(node) == KIND_ATTENTION)
        raise_score_role(conversion, node_input_for(node, FOR_BIAS), SCORE_WHOLE_BIAS);
    const Value *output = node_output(node, 0);
    ScoreRole role = output ? plan_of(conversion, output)->score_role : SCORE_NONE;
    const bool adds = node_is(node, "Add") || node_is(node, "Sub") || node_is(node, "Sum");
    if (node_is(node, "Softmax") || node_is(node, "LogSoftmax") || (adds && role != SCORE_NONE))
        role = SCORE_TERM;
    else if (!only_moves_elements(node) && !only_bounds_elements(node))
        return;
    for (int i = 0; i < node->input_count; i++)
        raise_score_role(conversion, node->inputs[i], role);
}

/* As when a bias is asked whether it hides all of a query's keys. Clamping would change the answer. */
static bool compares_with_mask_value(const Node *node)
{
    const double least_mask_value = 5000;
    Primitive primitive = node_primitive(node);
    double number;
    for (int i = 0; i < node->input_count && (primitive == PRIMITIVE_LESS || primitive == PRIMITIVE_EQUAL); i++)
        if (is_float(node->inputs[i]) && value_scalar(node->inputs[i], &number) && number <= -least_mask_value)
            return true;
    return false;
}

/* Taking a number off each row of a bias is in vain once that is rounded. */
static bool lifts_bias(const Conversion *conversion, const Node *node)
{
    if (!is_understood(node) || node_primitive(node) != PRIMITIVE_SUB || node->inputs[1]->type.rank < 1)
        return false;
    return plan_of(conversion, node->outputs[0])->score_role != SCORE_NONE &&
           dim_is(value_dim(node->inputs[1], -1), 1) && !node->inputs[1]->type.constant;
}

/* True if the node computes an angle, or goes into one of those two. The search ends at the layer that it may come
 * from. */
static bool trace_delicate(Conversion *conversion, const Node *node)
{
    bool is_delicate =
        node_is(node, "Sin") || node_is(node, "Cos") || compares_with_mask_value(node) || lifts_bias(conversion, node);
    for (int i = 0; i < node->output_count; i++)
        is_delicate |= node->outputs[i] && plan_of(conversion, node->outputs[i])->is_delicate;
    if (!is_delicate || (is_layer_operator(node) && !is_outer_product(node) && !node_is(node, "Einsum")))
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (is_float(node->inputs[i]))
            plan_of(conversion, node->inputs[i])->is_delicate = true;
    return true;
}

/* Squares overflow long before their mean does. */
static bool squares_for_statistic(const Node *node)
{
    const bool squares = node_is(node, "Pow") || (node_is(node, "Mul") && node_input(node, 0) == node_input(node, 1));
    const Node *reader = squares && is_understood(node) ? value_only_reader(node->outputs[0]) : NULL;
    return node_kind(reader) == KIND_SUM;
}

static bool has_wide_reader(const Conversion *conversion, const Node *node)
{
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && plan_of(conversion, node->outputs[i])->has_wide_reader)
            return true;
    return false;
}

static void plan_backwards(Conversion *conversion, const Graph *graph)
{
    for (size_t i = 0; i < graph->outputs.count; i++) {
        ValuePlan *plan = plan_of(conversion, graph_output(graph, i));
        plan->has_wide_reader |= !plan->is_cache;
    }
    FOR_EACH_NODE_BACKWARDS (node, graph) {
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            plan_backwards(conversion, subgraph);
        Precision *precision = &conversion->nodes[node->id];
        trace_scores(conversion, node);
        if (trace_delicate(conversion, node) || squares_for_statistic(node))
            *precision = PRECISION_KEPT;
        if (*precision == PRECISION_AS_READERS)
            *precision = has_wide_reader(conversion, node) ? PRECISION_KEPT : PRECISION_NARROW;
        if (node_is(node, "Cast") && !is_float(node_output(node, 0)))
            *precision = PRECISION_KEPT;
        for (int i = 0; i < node->input_count && !node_has_trait(node, OP_READS_SHAPE); i++)
            if (node->inputs[i] && (*precision == PRECISION_KEPT || node_purpose(node, i) == FOR_FLOAT32))
                plan_of(conversion, node->inputs[i])->has_wide_reader = true;
    }
}

void plan_precision(Conversion *conversion)
{
    plan_forwards(conversion, conversion->rw->model->graph);
    plan_backwards(conversion, conversion->rw->model->graph);
}
