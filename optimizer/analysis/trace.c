/* The formula of an element: from its operator's entry, or by a rule for those that read their own index. */

#include "ops/op.h"
#include "optimizer/analysis/term.h"

enum { MAX_DEPTH = 100, MAX_CONCAT_PARTS = 16 };

static const Term *trace_input(Tracer *tracer, const Element *at, int input)
{
    Element element;
    return element_of_input(at, input, &element) ? trace(tracer, element) : NULL;
}

static const Term *trace_binary(Tracer *tracer, const Element *at, TermKind kind, OpFormula formula)
{
    DType dtype = at->value->type.dtype;
    const Term *result = trace_input(tracer, at, 0);
    for (int i = 1; i < at->value->producer->input_count; i++) {
        const Term *next = trace_input(tracer, at, i);
        result = term_apply(tracer, kind, dtype, formula.swapped ? next : result, formula.swapped ? result : next);
    }
    return formula.negated ? term_apply(tracer, TERM_NOT, dtype, result, NULL) : result;
}

static const Term *trace_elementwise(Tracer *tracer, const Element *at, OpFormula formula)
{
    static const TermKind kinds[] = {
        [PRIMITIVE_CAST] = TERM_CAST,   [PRIMITIVE_NEGATE] = TERM_NEGATE, [PRIMITIVE_NOT] = TERM_NOT,
        [PRIMITIVE_COS] = TERM_COS,     [PRIMITIVE_SIN] = TERM_SIN,       [PRIMITIVE_ADD] = TERM_ADD,
        [PRIMITIVE_SUB] = TERM_SUB,     [PRIMITIVE_MUL] = TERM_MUL,       [PRIMITIVE_DIV] = TERM_DIV,
        [PRIMITIVE_MIN] = TERM_MIN,     [PRIMITIVE_MAX] = TERM_MAX,       [PRIMITIVE_LESS] = TERM_LESS,
        [PRIMITIVE_EQUAL] = TERM_EQUAL,
    };
    if (formula.primitive >= PRIMITIVE_RECIPROCAL)
        return NULL;
    DType dtype = at->value->type.dtype;
    const Term *first = trace_input(tracer, at, 0);
    switch (formula.primitive) {
    case PRIMITIVE_MOD:
        return term_remainder(tracer, first, trace_input(tracer, at, 1));
    case PRIMITIVE_ABS:
        return term_apply(tracer, TERM_MAX, dtype, first, term_apply(tracer, TERM_NEGATE, dtype, first, NULL));
    case PRIMITIVE_CLIP:
        for (int i = 1; i <= 2; i++)
            if (node_input(at->value->producer, i))
                first = term_apply(tracer, i == 1 ? TERM_MAX : TERM_MIN, dtype, first, trace_input(tracer, at, i));
        return first;
    case PRIMITIVE_SELECT: {
        const Term *chosen = trace_input(tracer, at, 1);
        return term_select(tracer, first, chosen, trace_input(tracer, at, 2));
    }
    default:
        if (formula.primitive >= PRIMITIVE_ADD)
            return trace_binary(tracer, at, kinds[formula.primitive], formula);
        return term_apply(tracer, kinds[formula.primitive], dtype, first, NULL);
    }
}

static const Term *trace_concat(Tracer *tracer, const Element *at)
{
    const Node *node = at->value->producer;
    int axis = axis_attribute(node, 0, at->value->type.rank);
    if (axis < 0 || node->input_count > MAX_CONCAT_PARTS)
        return NULL;
    const Term *result = NULL;
    Dim index = at->index[axis];
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]->type.rank == RANK_UNKNOWN)
            return NULL;
        Dim size = value_dim(node->inputs[i], axis);
        if (dim_is(size, 0))
            continue;

        Element part = element_of(node->inputs[i], at->index);
        part.index[axis] = dim_bounded(index, size);
        const Term *term = trace(tracer, part);
        result = result ? term_select(tracer, term_nonnegative(tracer, index), term, result) : term;
        if (!result)
            return NULL;
        index = dim_sub(index, size);
    }
    return result;
}

static const Term *trace_scalar(Tracer *tracer, Value *value)
{
    return value->type.rank != RANK_UNKNOWN ? trace(tracer, (Element){value}) : NULL;
}

static const Term *trace_pad(Tracer *tracer, const Element *at)
{
    const Node *node = at->value->producer;
    Dependence on = node_dependence(node, 0, 0, at->index);
    Element inner = {node->inputs[0]};
    const Term *inside = term_number(tracer, DTYPE_BOOL, 1);
    double fill = node_float(node, "value", 0);
    if (on.combined || (node_input(node, 2) && !value_scalar(node->inputs[2], &fill)))
        return NULL;
    for (int axis = 0; axis < inner.value->type.rank; axis++) {
        Dim size = value_dim(inner.value, axis), room = dim_sub(dim_sub(size, dim_of(1)), on.index[axis]);
        inside = term_apply(tracer, TERM_MIN, DTYPE_BOOL, inside, term_nonnegative(tracer, on.index[axis]));
        inside = term_apply(tracer, TERM_MIN, DTYPE_BOOL, inside, term_nonnegative(tracer, room));
        inner.index[axis] = dim_bounded(on.index[axis], size);
    }
    return term_select(tracer, inside, trace(tracer, inner), term_number(tracer, at->value->type.dtype, fill));
}

static const Term *trace_range(Tracer *tracer, const Element *at)
{
    const Node *node = at->value->producer;
    DType dtype = at->value->type.dtype;
    double step;
    const Term *steps = term_integer(tracer, dtype, at->index[0]);
    if (!value_scalar(node->inputs[2], &step) || step != 1)
        steps = term_apply(tracer, TERM_MUL, dtype, steps, trace_scalar(tracer, node->inputs[2]));
    return term_apply(tracer, TERM_ADD, dtype, trace_scalar(tracer, node->inputs[0]), steps);
}

/* A running sum of ones is how TensorFlow counts. */
static const Term *trace_running_sum(Tracer *tracer, const Element *at)
{
    enum { SUMMED_LABEL = 120 };
    const Node *node = at->value->producer;
    DType dtype = at->value->type.dtype;
    int axis = reduced_axis(node);
    if (axis < 0 || (dtype_is_float(dtype) && dtype_size(dtype) < sizeof(float)))
        return NULL;
    Element any = element_of(node->inputs[0], at->index);
    Dim size = value_dim(at->value, axis), index = at->index[axis];
    any.index[axis] = dim_index(tracer->pool, SUMMED_LABEL, size);
    const Term *summand = trace(tracer, any);
    if (summand->kind == TERM_INTEGER ? !dim_is(summand->integer, 1)
                                      : summand->kind != TERM_NUMBER || summand->number != 1)
        return NULL;
    Dim count = node_int(node, "reverse", 0) ? dim_sub(size, index) : dim_add(index, dim_of(1));
    return term_integer(tracer, dtype, dim_sub(count, dim_of(node_int(node, "exclusive", 0) != 0)));
}

static const Term *trace_assignment(Tracer *tracer, const Element *at)
{
    Element update;
    const Term *is_written = locate_update(tracer, at, &update);
    if (!is_written)
        return NULL;
    const Term *kept = trace(tracer, element_of(at->value->producer->inputs[0], at->index));
    return term_select(tracer, is_written, trace(tracer, update), kept);
}

static const Term *trace_constant_of_shape(Tracer *tracer, const Element *at)
{
    const Tensor *fill = node_tensor(at->value->producer, "value");
    return term_number(tracer, at->value->type.dtype, fill && tensor_count(fill) ? tensor_double(fill, 0) : 0);
}

static const Term *trace_trilu(Tracer *tracer, const Element *at)
{
    const Node *node = at->value->producer;
    int rank = at->value->type.rank;
    const Term *shift =
        node_input(node, 1) ? trace_scalar(tracer, node->inputs[1]) : term_number(tracer, DTYPE_INT64, 0);
    if (rank < 2 || !shift)
        return NULL;
    Dim above = dim_sub(dim_sub(at->index[rank - 1], at->index[rank - 2]), term_as_dim(tracer, shift));
    const Term *kept = term_nonnegative(tracer, node_int(node, "upper", 1) ? above : dim_negate(above));
    return term_select(tracer, kept, trace_input(tracer, at, 0), term_number(tracer, at->value->type.dtype, 0));
}

/* With an inner size of 1, as in positions times frequencies, a matrix product is a plain one. */
static const Term *trace_outer_product(Tracer *tracer, const Element *at)
{
    const Node *node = at->value->producer;
    if (node->inputs[0]->type.rank < 2 || node->inputs[1]->type.rank < 2 || !dim_is(value_dim(node->inputs[0], -1), 1))
        return NULL;
    return trace_binary(tracer, at, TERM_MUL, (OpFormula){0});
}

static const Term *trace_reduction(Tracer *tracer, const Element *at)
{
    const Node *node = at->value->producer;
    const Atom *key = dim_atom(tracer->key);
    int axis = reduced_axis(node);
    if (axis < 0 || !key || !dim_equal(value_dim(node->inputs[0], axis), tracer->key_count))
        return NULL;
    Element operand = element_before_reduction(at, tracer->key);
    for (int i = 0; i < operand.value->type.rank; i++)
        if (i != axis && dim_mentions(operand.index[i], key))
            return NULL;
    Primitive primitive = node_primitive(node);
    TermKind kind = primitive == PRIMITIVE_MIN   ? TERM_MIN_OVER_KEYS
                    : primitive == PRIMITIVE_MAX ? TERM_MAX_OVER_KEYS
                                                 : TERM_SUM_OVER_KEYS;
    return term_apply(tracer, kind, at->value->type.dtype, trace(tracer, operand), NULL);
}

static const struct {
    const char *op_type;
    const Term *(*trace)(Tracer *tracer, const Element *at);
} rules[] = {
    {"Concat", trace_concat},      {"Pad", trace_pad},
    {"Range", trace_range},        {"ConstantOfShape", trace_constant_of_shape},
    {"Trilu", trace_trilu},        {"MatMul", trace_outer_product},
    {"CumSum", trace_running_sum}, {"ScatterND", trace_assignment},
};

static const Term *known_element(Tracer *tracer, const Element *at)
{
    const Type *type = &at->value->type;
    if (type->constant || !type->elements)
        return NULL;
    Dim offset = element_offset(at);
    if (!dim_is_constant(offset) || !dim_within(offset, type_count(type)))
        return NULL;
    Dim element = dim_resolve(type->elements[offset.constant]);
    if (type->dtype == DTYPE_BOOL)
        return dim_is_constant(element) ? term_number(tracer, DTYPE_BOOL, (double)element.constant) : NULL;
    return term_integer(tracer, type->dtype, element);
}

static const Term *formula(Tracer *tracer, const Element *at)
{
    const Node *node = at->value->producer;
    if (at->value->type.constant)
        return term_of_constant(tracer, at);
    if (!node || !node->op || (tracer->is_opaque && tracer->is_opaque(at->value, tracer->context)))
        return NULL;
    if (node->op->formula.primitive && node->op->traits & (OP_ELEMENTWISE | OP_REDUCES))
        return is_reduction(node) ? trace_reduction(tracer, at) : trace_elementwise(tracer, at, node->op->formula);
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (node_is(node, rules[i].op_type))
            return rules[i].trace(tracer, at);
    return NULL;
}

static bool is_leaf(const Tracer *tracer, const Value *value)
{
    return tracer->is_leaf && tracer->is_leaf(value, tracer->context);
}

const Term *trace(Tracer *tracer, Element element)
{
    bool may_descend = ++tracer->depth < MAX_DEPTH;
    const Term *found = known_element(tracer, &element);
    while (!found && may_descend && !is_leaf(tracer, element.value) && step_back(tracer, &element))
        found = known_element(tracer, &element);

    if (is_leaf(tracer, element.value))
        may_descend = false;
    else if (element.value->type.constant)
        ignore_repeats(tracer, &element);
    size_t key_size = offsetof(Element, index) + (size_t)element.value->type.rank * sizeof(Dim);
    void **known = table_slot(&tracer->terms, &element, key_size);
    if (!*known) {
        if (!found && may_descend)
            found = formula(tracer, &element);
        Term term = found ? *found : (Term){TERM_LOAD, .size = 1};
        term.dtype = element.value->type.dtype;
        /* A node that merely chose one of its inputs leaves that input's place in the term. */
        if (!term.at.value)
            term.at = element;
        *known = arena_copy(tracer->arena, &term, sizeof term);
    }
    tracer->depth--;
    return *known;
}

const Term *term_argument(Tracer *tracer, const Term *term, Primitive function)
{
    if (term->kind != TERM_LOAD || is_leaf(tracer, term->at.value))
        return NULL;
    const Node *node = term->at.value->producer;
    return node && node->op && node_primitive(node) == function ? trace_input(tracer, &term->at, 0) : NULL;
}

bool input_is_uniform(Tracer *tracer, const Element *of, int input, double *number)
{
    const Term *term = trace_input(tracer, of, input);
    *number = term && term->kind == TERM_NUMBER ? term->number : 0;
    return term && term->kind == TERM_NUMBER;
}
