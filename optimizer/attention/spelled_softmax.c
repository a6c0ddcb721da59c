/*
 * A Softmax that is spelled out: exponentials, perhaps gated, that are divided by their sum. The division may come
 * after the product with the values, and the sum may have one more term, which is a sink. So is a
 * factor of sigmoid(logsumexp(scores) - sink) after a Softmax.
 */

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/exponentials.h"
#include "optimizer/attention/path.h"
#include "optimizer/formula.h"
#include "optimizer/passes.h"

#include <math.h>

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
    Element score = division->extra->at;
    if (found->is_normalised || !score.value)
        return NULL;
    DType dtype = found->scores->type.dtype;
    const Node *exp = before_float_casts(score.value)->producer;
    const Tensor *constant = score.value->type.constant;
    score.value = node_primitive(exp) == PRIMITIVE_EXP                ? exp->inputs[0]
                  : constant && tensor_count(constant) <= MAX_COLUMNS ? build_logarithms(build, constant, dtype)
                                                                      : NULL;
    return score.value ? build_sink_column(build, found, &division->total, &score) : NULL;
}

/* The quotient's numerator, or the quotient itself, gets these weights in place of the exponentials. */
static void put_weights(const Exponentials *found, Node *reader, Value *weights, Value *quotient, Value *numerator)
{
    for (int i = 0; i < reader->input_count; i++)
        if (reader->inputs[i] == found->value)
            node_set_input(reader, i, weights);
    value_replace(quotient, reader == quotient->producer ? weights : numerator);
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
        !is_linear_in_exponentials(&tracer, found, &division.total, division.numerator, &reader) ||
        !drop_guards(path, &tracer, found, &division))
        return false;
    if (!division.extra && !weighs_every_row(rw, &tracer, found) && is_filtered(quotient))
        return decline_for_dead_rows(rw, quotient);
    rewrite_at(rw, found->value->producer);
    Value *sink = division.extra ? build_sink_score(rw->build, found, &division) : NULL;
    if (division.extra && !sink)
        return false;
    put_weights(found, reader, build_weights(rw, found, sink), quotient, division.numerator.value);
    return true;
}

static Value *softmax_of(const Value *scores, int axis)
{
    for (const Use *use = scores->uses; use; use = use->next) {
        Value *result = node_output(use->node, 0);
        if (result && is_float_cast(use->node))
            result = softmax_of(result, axis);
        else if (!node_is(use->node, "Softmax") || axis_attribute(use->node, -1, scores->type.rank) != axis)
            result = NULL;
        if (result)
            return result;
    }
    return NULL;
}

/* sigmoid(total + sign * sink) */
typedef struct {
    Element total, sink; /* the latter has no value if it is 0 */
    double sign;
} Share;

static bool read_share(Path *path, const Term *factor, Share *share)
{
    const Term *margin = term_argument(&path->tracer, term_before_casts(factor), PRIMITIVE_SIGMOID);
    if (!margin)
        return false;
    margin = term_before_casts(margin);
    *share = (Share){margin->at};
    int inner = margin->kind == TERM_SUB || margin->kind == TERM_ADD ? carried_operand(path, margin, 0) : -1;
    if (inner == 0 || (inner == 1 && margin->kind == TERM_ADD))
        *share = (Share){term_before_casts(margin->operands[inner])->at, margin->operands[!inner]->at,
                         margin->kind == TERM_ADD ? 1 : -1};
    return share->total.value == path->start && (share->sign == 0 || share->sink.value);
}

/* softmax(x) * sigmoid(logsumexp(x) - sink), where the factor may come after the product with the values. */
static bool replace_share(Path *path, Exponentials found, Value *result)
{
    Rewrite *rw = path->rw;
    const Term *term = trace(&path->tracer, any_element_of(result));
    int side = term->kind == TERM_MUL ? carried_operand(path, term, 0) : -1;
    Share share;
    if (side < 0 || !read_share(path, term->operands[side], &share))
        return false;
    Element scaled = term->operands[!side]->at;
    found.value = softmax_of(before_float_casts(found.scores), found.axis);
    Tracer tracer = tracer_create(path->tracer.arena, rw->model->dims, &rw->patterns);
    Node *reader = result->producer;
    if (!found.value || !scaled.value || !type_same_shape(&scaled.value->type, &result->type) ||
        !is_linear_in_exponentials(&tracer, &found, &share.total, scaled, &reader))
        return false;
    rewrite_at(rw, reader);
    found.scores = found.value->producer->inputs[0];
    if (share.sign >= 0)
        share.sink.value =
            share.sink.value ? BUILD(rw->build, "Neg", share.sink.value) : build_scalar(rw->build, DTYPE_FLOAT32, 0);
    Value *column = build_sink_column(rw->build, &found, &share.total, &share.sink);
    if (column)
        put_weights(&found, reader, build_weights(rw, &found, column), result, scaled.value);
    return column != NULL;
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
            ((is_logarithm ? replace_share(&path, found, value) : replace_quotient(&path, &found, value)) ||
             replace_exponential(&path, &found, value));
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
