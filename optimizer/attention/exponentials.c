#include "optimizer/attention/exponentials.h"

#include "optimizer/analysis/flow.h"
#include "optimizer/formula.h"

#include <math.h>

enum { MAX_STEPS = 12 };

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

bool read_exponentials(Rewrite *rw, const Node *sum, Exponentials *found)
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

bool is_linear_in_exponentials(Tracer *tracer, const Exponentials *found, const Element *total, Element element,
                               Node **reader)
{
    return is_linear_in(tracer, found, total, element, reader, MAX_STEPS);
}

static bool is_broadcast_to(const Element *element, const Element *whole)
{
    Element aligned;
    return element_broadcast(element->value, whole->value->type.rank, whole->index, &aligned) &&
           same_element(&aligned, element);
}

Value *build_sink_column(Builder *build, const Exponentials *found, const Element *total, const Element *sink)
{
    Type column = found->value->type;
    column.dims[found->axis] = dim_of(1);
    Element first = element_before_reduction(total, dim_of(0));
    const Type *like = is_broadcast_to(sink, &first)  ? &column
                       : is_broadcast_to(sink, total) ? &total->value->type
                                                      : NULL;
    if (!like)
        return NULL;
    Value *spread =
        build_expand(build, build_cast(build, sink->value, found->scores->type.dtype), like->rank, like->dims);
    return build_reshape(build, spread, column.rank, column.dims);
}

Value *build_weights(Rewrite *rw, const Exponentials *found, Value *sink)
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
