/*
 * A Softmax that is spelled out: exponentials, perhaps gated, that are divided by their sum. The division may come
 * after the product with the values, and the sum may have one more term, which is a sink.
 */

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"
#include "optimizer/attention/path.h"
#include "optimizer/formula.h"
#include "optimizer/passes.h"

#include <math.h>

enum { MAX_GATES = 4, MAX_STEPS = 12 };

/* exp(scores), or a Softmax of them, with some keys set to 0. */
typedef struct {
    const Node *sum;
    int axis;
    Value *value, *scores;
    bool is_normalised;
    int gate_count;
    struct {
        Value *value, *integers; /* the latter is an input that must hold only 0 and 1, or NULL */
        bool keeps_if;
    } gates[MAX_GATES];
} Exponentials;

static bool is_number(const Term *term, double number)
{
    return term->kind == TERM_NUMBER ? term->number == number
                                     : term->kind == TERM_INTEGER && dim_is(term->integer, (int64_t)number);
}

static bool term_is_flag(const Term *term, Value **integers)
{
    const Term *const *operands = term->operands;
    if (term->dtype == DTYPE_BOOL || is_number(term, 0) || is_number(term, 1))
        return true;
    switch (term->kind) {
    case TERM_LOAD:
        if (!term->at.value->is_input || !dtype_is_integer(term->dtype) || (*integers && *integers != term->at.value))
            return false;
        *integers = term->at.value;
        return true;
    case TERM_CAST:
        return term_is_flag(operands[0], integers);
    case TERM_SUB:
        return is_number(operands[0], 1) && term_is_flag(operands[1], integers);
    case TERM_MUL:
    case TERM_MIN:
    case TERM_MAX:
        return term_is_flag(operands[0], integers) && term_is_flag(operands[1], integers);
    case TERM_SELECT:
        return term_is_flag(operands[1], integers) && term_is_flag(operands[2], integers);
    default:
        return false;
    }
}

/* True if a float is 0 or 1, given that the integer input which it may be made of is. */
static bool is_flag(Rewrite *rw, Value *value, Value **integers)
{
    Tracer tracer = tracer_create(rw->scratch, rw->model->dims, &rw->patterns);
    const Term *term = value->type.rank == RANK_UNKNOWN ? NULL : trace(&tracer, any_element_of(value));
    return term && term_is_flag(term, integers);
}

static bool read_exponentials(Rewrite *rw, const Node *sum, Exponentials *found)
{
    *found = (Exponentials){sum, reduced_axis(sum), before_float_casts(sum->inputs[0])};
    for (Value *value = found->value; found->axis >= 0 && type_same_shape(&value->type, &found->value->type);) {
        const Node *node = value->producer;
        found->is_normalised = node_is(node, "Softmax") && axis_attribute(node, -1, value->type.rank) == found->axis;
        if (found->is_normalised || node_primitive(node) == PRIMITIVE_EXP) {
            found->scores = node->inputs[0];
            return score_product(rw->flow, found->scores) && (found->gate_count || !found->is_normalised);
        }
        if (found->gate_count == MAX_GATES)
            return false;
        double other;
        int inner, gate = 0;
        Value *integers = NULL;
        if (node_is(node, "Where")) {
            inner = value_scalar(node->inputs[1], &other) ? 2 : 1;
            if (!value_scalar(node->inputs[3 - inner], &other) || other != 0)
                return false;
        } else if (node_is(node, "Mul")) {
            inner = !is_activation(rw->flow, node->inputs[0]);
            gate = !inner;
            if (is_activation(rw->flow, node->inputs[gate]) || !is_flag(rw, node->inputs[gate], &integers))
                return false;
        } else {
            return false;
        }
        found->gates[found->gate_count].value = node->inputs[gate];
        found->gates[found->gate_count].integers = integers;
        found->gates[found->gate_count++].keeps_if = inner != 2;
        value = before_float_casts(node->inputs[inner]);
    }
    return false;
}

/* One that a value is divided by, or multiplied by the reciprocal of. */
typedef struct {
    Element total; /* of the sum's output */
    Element numerator;
    const Term *extra; /* what is added to the sum, or NULL */
    double floor;      /* that the sum is raised to */
} Division;

static bool read_division(Path *path, Value *quotient, Division *division)
{
    const Term *term = trace(&path->tracer, any_element_of(quotient));
    int side = term->kind == TERM_MUL || term->kind == TERM_DIV ? carried_operand(path, term, 0) : -1;
    if (side < 0 || (term->kind == TERM_DIV && side == 0))
        return false;
    *division = (Division){.numerator = term->operands[!side]->at};
    const Term *divisor = term_before_casts(term->operands[side]);
    double one;
    if (term->kind == TERM_MUL)
        divisor = divisor->kind == TERM_DIV && leaf_is_uniform(path, divisor->operands[0], &one) && one == 1
                      ? divisor->operands[1]
                      : term_argument(&path->tracer, divisor, PRIMITIVE_RECIPROCAL);
    if (!divisor)
        return false;
    divisor = term_before_casts(divisor);
    side = divisor->kind == TERM_MAX ? carried_operand(path, divisor, 0) : -1;
    if (side >= 0 && leaf_is_uniform(path, divisor->operands[!side], &division->floor))
        divisor = term_before_casts(divisor->operands[side]);
    side = divisor->kind == TERM_ADD ? carried_operand(path, divisor, 0) : -1;
    if (side >= 0) {
        division->extra = divisor->operands[!side];
        divisor = term_before_casts(divisor->operands[side]);
    }
    division->total = divisor->at;
    return divisor->at.value == path->start && division->numerator.value &&
           type_same_shape(&division->numerator.value->type, &quotient->type);
}

/*
 * True if the element is a sum of multiples of the exponentials that make `total`, and goes nowhere but into `*reader`.
 * That becomes the node which reads them.
 */
static bool is_linear_in(Tracer *tracer, const Exponentials *found, const Element *total, Element element,
                         Node **reader, int steps)
{
    enum { SUMMED_LABEL = 140 };
    if (element.value == found->value) {
        Element summand = element_before_reduction(total, element.index[found->axis]);
        summand.value = found->value;
        return same_element(&summand, &element);
    }
    Node *node = element.value->producer;
    if (!steps || !node || value_only_reader(element.value) != *reader)
        return false;
    bool is_product = is_plain_product(node);
    for (int input = 0; input <= is_product; input++) {
        Element source = element;
        Node *first = node;
        bool moved =
            is_product
                ? product_operand(&element, input,
                                  dim_index(tracer->pool, SUMMED_LABEL + steps, product_inner_size(node)), &source)
            : is_float_cast(node) ? element_of_input(&element, 0, &source)
                                  : is_layout(node) && node->output_count == 1 && step_back(tracer, &source);
        if (moved && node->inputs[input] != node_input(node, !input) &&
            is_linear_in(tracer, found, total, source, &first, steps - 1)) {
            *reader = first;
            return true;
        }
    }
    return false;
}

static bool passes_nan_on(const Node *node)
{
    return is_layout(node) || is_float_cast(node) || is_plain_product(node);
}

static bool is_less_its_maximum(Tracer *tracer, Value *scores, int axis)
{
    Element difference = any_element_of(before_float_casts(scores)), minuend, maximum;
    if (!value_made_by(difference.value, "Sub") || !element_of_input(&difference, 0, &minuend) ||
        !element_of_input(&difference, 1, &maximum))
        return false;
    while (step_back(tracer, &maximum))
        continue;
    if (!value_made_by(maximum.value, "ReduceMax") || reduced_axis(maximum.value->producer) != axis)
        return false;
    Element compared = element_before_reduction(&maximum, difference.index[axis]);
    return same_element(&compared, &minuend);
}

/* False if a finite mask may leave a whole row so far down that only a Softmax still gives it weights. */
static bool weighs_every_row(Rewrite *rw, Tracer *tracer, const Exponentials *found)
{
    return !(reach_of_addends(rw, &(Addends){&(Addend){{found->scores}, 1}, 1}) & REACHES_HUGE) ||
           (!found->gate_count && is_less_its_maximum(tracer, found->scores, found->axis));
}

/* Such a row is 0 / 0, which is unspecified unless a filter makes a number of it. */
static bool is_filtered(Value *quotient)
{
    Neighbours later = {0};
    add_neighbour(&later, quotient);
    for (int i = 0; i < later.count; i++) {
        for (const Use *use = later.values[i]->uses; use; use = use->next)
            if (use->node->op && use->index == 0 && node_output(use->node, 0) &&
                use->node->outputs[0]->type.dtype == DTYPE_BOOL)
                return true;
        add_readers(&later, later.values[i], passes_nan_on);
    }
    return false;
}

/* NULL unless all its elements are positive. */
static Value *build_logarithms(Builder *build, const Tensor *constant, DType dtype)
{
    Tensor *logarithms = tensor_create(build->graph->model->arena, dtype, constant->rank, constant->dims, NULL);
    for (int64_t i = 0; i < tensor_count(constant); i++) {
        if (!(tensor_double(constant, i) > 0))
            return NULL;
        store_double(dtype, logarithms->data, i, log(tensor_double(constant, i)));
    }
    return build_constant(build, logarithms);
}

/* The logarithm of what is added to the sum, lined up with it; NULL if that is not known. */
static Value *build_sink_score(Builder *build, const Exponentials *found, const Division *division)
{
    Type column = found->value->type;
    column.dims[found->axis] = dim_of(1);
    Element first = element_before_reduction(&division->total, dim_of(0));
    const Element *extra = &division->extra->at;
    DType dtype = found->scores->type.dtype;
    Element aligned;
    if (found->is_normalised || !element_broadcast(extra->value, column.rank, first.index, &aligned) ||
        !same_element(&aligned, extra))
        return NULL;
    const Node *exp = before_float_casts(extra->value)->producer;
    const Tensor *constant = extra->value->type.constant;
    Value *score = node_primitive(exp) == PRIMITIVE_EXP                ? build_cast(build, exp->inputs[0], dtype)
                   : constant && tensor_count(constant) <= MAX_COLUMNS ? build_logarithms(build, constant, dtype)
                                                                       : NULL;
    return score ? build_expand(build, score, column.rank, column.dims) : NULL;
}

static Value *build_weights(Rewrite *rw, const Exponentials *found, Value *sink)
{
    Builder *build = rw->build;
    Value *scores = found->scores, *hidden = build_scalar(build, scores->type.dtype, -INFINITY);
    for (int i = 0; i < found->gate_count; i++) {
        Value *flags = build_cast(build, found->gates[i].value, DTYPE_BOOL);
        bool keeps_if = found->gates[i].keeps_if;
        scores = BUILD(build, "Where", flags, keeps_if ? scores : hidden, keeps_if ? hidden : scores);
        if (found->gates[i].integers)
            guard_binary(rw, found->gates[i].integers);
    }
    if (sink)
        scores = build_concat(build, found->axis, VALUES(scores, sink));
    Value *weights = build_on_axis(build, "Softmax", found->axis, VALUES(scores));
    return build_cast(build, sink ? build_slice(build, weights, found->axis, 0, -1) : weights,
                      found->value->type.dtype);
}

static bool decline_for_dead_rows(Rewrite *rw, const Value *result)
{
    return decline(rw, NULL, PASS_ATTENTION, result->producer, "Subtract each row's maximum first, or use a Softmax.",
                   "it normalises scores as a Softmax does, except in a row that sees no key");
}

/* Less their maximum, the exponentials add up to at least 1. A guard against dividing by 0 then does nothing. */
static bool drop_guards(const Path *path, Tracer *tracer, const Exponentials *found, Division *division)
{
    const double rounding = 1e-6;
    double epsilon;
    if (found->gate_count || !is_less_its_maximum(tracer, found->scores, found->axis))
        return division->floor == 0;
    if (division->extra && leaf_is_uniform(path, division->extra, &epsilon) && fabs(epsilon) <= rounding)
        division->extra = NULL;
    return division->floor <= 1;
}

static bool replace_quotient(Path *path, const Exponentials *found, Value *quotient)
{
    Rewrite *rw = path->rw;
    Tracer tracer = tracer_create(path->tracer.arena, rw->model->dims, &rw->patterns);
    Division division;
    Node *reader = quotient->producer;
    if (!read_division(path, quotient, &division) ||
        !is_linear_in(&tracer, found, &division.total, division.numerator, &reader, MAX_STEPS) ||
        !drop_guards(path, &tracer, found, &division))
        return false;
    if (!division.extra && !weighs_every_row(rw, &tracer, found) && is_filtered(quotient))
        return decline_for_dead_rows(rw, quotient);
    rewrite_at(rw, found->value->producer);
    Value *sink = division.extra ? build_sink_score(rw->build, found, &division) : NULL;
    if (division.extra && !sink)
        return false;
    Value *weights = build_weights(rw, found, sink);
    for (int i = 0; i < reader->input_count; i++)
        if (reader->inputs[i] == found->value)
            node_set_input(reader, i, weights);
    value_replace(quotient, reader == quotient->producer ? weights : division.numerator.value);
    return true;
}

/* exp(x - log(sum(exp(x)))), with the logarithm in the sum's node or after it. */
static bool replace_exponential(Path *path, const Exponentials *found, Value *result)
{
    const Term *term = term_argument(&path->tracer, trace(&path->tracer, any_element_of(result)), PRIMITIVE_EXP);
    term = term ? term_before_casts(term) : NULL;
    if (!term || term->kind != TERM_SUB || carried_operand(path, term, 0) != 1 || found->gate_count ||
        !type_same_shape(&found->scores->type, &result->type))
        return false;
    const Term *total = term_before_casts(term->operands[1]);
    if (!node_is(found->sum, "ReduceLogSumExp"))
        total = term_argument(&path->tracer, total, PRIMITIVE_LOG);
    if (!total || total->at.value != path->start)
        return false;
    Element own = any_element_of(found->scores), summand = element_before_reduction(&total->at, own.index[found->axis]);
    summand.value = found->scores;
    Tracer tracer = tracer_create(path->tracer.arena, path->tracer.pool, path->tracer.patterns);
    if (!same_element(&own, &term->operands[0]->at) || !same_element(&own, &summand))
        return false;
    /* Beside a score that hides, the logarithm is rounded away, and a row that sees no key has weights of 1. */
    if (!weighs_every_row(path->rw, &tracer, found))
        return decline_for_dead_rows(path->rw, result);
    Builder *build = path->rw->build;
    rewrite_at(path->rw, result->producer);
    value_replace(result, build_cast(build, build_on_axis(build, "Softmax", found->axis, VALUES(found->scores)),
                                     result->type.dtype));
    return true;
}

static bool may_lead_to_weights(const Node *node)
{
    return node->op && (is_layout(node) || node_has_trait(node, OP_ELEMENTWISE));
}

static void respell_sum(Rewrite *rw, const Node *sum)
{
    Exponentials found = {sum, reduced_axis(sum), .scores = sum->inputs[0]};
    bool is_logarithm = node_is(sum, "ReduceLogSumExp");
    if (is_logarithm ? found.axis < 0 || !score_product(rw->flow, found.scores) : !read_exponentials(rw, sum, &found))
        return;
    Arena *arena = arena_create_child(rw->scratch);
    Neighbours later = {0};
    add_neighbour(&later, sum->outputs[0]);
    for (int i = 0; i < later.count; i++) {
        Path path;
        Value *value = later.values[i];
        bool is_replaced =
            path_between(&path, rw, arena, sum->outputs[0], value) &&
            ((!is_logarithm && replace_quotient(&path, &found, value)) || replace_exponential(&path, &found, value));
        if (!is_replaced)
            add_readers(&later, value, may_lead_to_weights);
    }
    arena_destroy(arena);
}

static void respell_exponential(Rewrite *rw, Node *exp)
{
    const Node *logarithm = value_made_by(before_float_casts(exp->inputs[0]), "LogSoftmax");
    if (!logarithm || !score_product(rw->flow, logarithm->inputs[0]))
        return;
    rewrite_at(rw, exp);
    Value *weights =
        build_on_axis(rw->build, "Softmax", (int)node_int(logarithm, "axis", -1), VALUES(logarithm->inputs[0]));
    value_replace(exp->outputs[0], build_cast(rw->build, weights, exp->outputs[0]->type.dtype));
}

Status respell_softmaxes(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        if (!node->op || !node_output(node, 0) || node->outputs[0]->type.rank == RANK_UNKNOWN)
            continue;
        if (node_is(node, "ReduceSum") || node_is(node, "ReduceLogSumExp"))
            respell_sum(rw, node);
        else if (node_primitive(node) == PRIMITIVE_EXP)
            respell_exponential(rw, node);
    }
    return OK;
}
