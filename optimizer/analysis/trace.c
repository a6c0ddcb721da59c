/* The formula of each operator that masks and rotations are written with. */

#include "optimizer/analysis/term.h"

enum { MAX_DEPTH = 100, MAX_CONCAT_PARTS = 16 };

typedef struct Rule {
    const char *op_type;
    const Term *(*trace)(Tracer *tracer, const Element *at, const struct Rule *rule);
    TermKind kind;
    bool swapped, negated;
} Rule;

static const Term *trace_input(Tracer *tracer, const Element *at, int input)
{
    Element element;
    return element_of_input(at, input, &element) ? trace(tracer, element) : NULL;
}

static const Term *trace_unary(Tracer *tracer, const Element *at, const Rule *rule)
{
    return term_apply(tracer, rule->kind, at->value->type.dtype, trace_input(tracer, at, 0), NULL);
}

static const Term *trace_binary(Tracer *tracer, const Element *at, const Rule *rule)
{
    DType dtype = at->value->type.dtype;
    const Term *result = trace_input(tracer, at, 0);
    for (int i = 1; i < at->value->producer->input_count; i++) {
        const Term *next = trace_input(tracer, at, i);
        result = term_apply(tracer, rule->kind, dtype, rule->swapped ? next : result, rule->swapped ? result : next);
    }
    return rule->negated ? term_apply(tracer, TERM_NOT, dtype, result, NULL) : result;
}

static const Term *trace_abs(Tracer *tracer, const Element *at, const Rule *rule)
{
    DType dtype = at->value->type.dtype;
    const Term *operand = trace_input(tracer, at, 0);
    return term_apply(tracer, rule->kind, dtype, operand, term_apply(tracer, TERM_NEGATE, dtype, operand, NULL));
}

static const Term *trace_clip(Tracer *tracer, const Element *at, const Rule *rule)
{
    const Term *result = trace_input(tracer, at, 0);
    for (int i = 1; i <= 2; i++)
        if (node_input(at->value->producer, i))
            result = term_apply(tracer, i == 1 ? rule->kind : TERM_MIN, at->value->type.dtype, result,
                                trace_input(tracer, at, i));
    return result;
}

static const Term *trace_where(Tracer *tracer, const Element *at, const Rule *rule)
{
    (void)rule;
    const Term *condition = trace_input(tracer, at, 0), *chosen = trace_input(tracer, at, 1);
    return term_select(tracer, condition, chosen, trace_input(tracer, at, 2));
}

static const Term *trace_concat(Tracer *tracer, const Element *at, const Rule *rule)
{
    (void)rule;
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

static const Term *trace_range(Tracer *tracer, const Element *at, const Rule *rule)
{
    const Node *node = at->value->producer;
    DType dtype = at->value->type.dtype;
    double step;
    const Term *steps = term_integer(tracer, dtype, at->index[0]);
    if (!value_scalar(node->inputs[2], &step) || step != 1)
        steps = term_apply(tracer, TERM_MUL, dtype, steps, trace_scalar(tracer, node->inputs[2]));
    return term_apply(tracer, rule->kind, dtype, trace_scalar(tracer, node->inputs[0]), steps);
}

static const Term *trace_constant_of_shape(Tracer *tracer, const Element *at, const Rule *rule)
{
    (void)rule;
    const Tensor *fill = node_tensor(at->value->producer, "value");
    return term_number(tracer, at->value->type.dtype, fill && tensor_count(fill) ? tensor_double(fill, 0) : 0);
}

static const Term *trace_trilu(Tracer *tracer, const Element *at, const Rule *rule)
{
    (void)rule;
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
static const Term *trace_outer_product(Tracer *tracer, const Element *at, const Rule *rule)
{
    const Node *node = at->value->producer;
    if (node->inputs[0]->type.rank < 2 || node->inputs[1]->type.rank < 2 || !dim_is(value_dim(node->inputs[0], -1), 1))
        return NULL;
    return trace_binary(tracer, at, rule);
}

static const Term *trace_reduction(Tracer *tracer, const Element *at, const Rule *rule)
{
    const Node *node = at->value->producer;
    const Atom *key = dim_atom(tracer->key);
    int axis = reduced_axis(node), kept = node_int(node, "keepdims", 1) != 0;
    if (axis < 0 || !key || !dim_equal(value_dim(node->inputs[0], axis), tracer->key_count))
        return NULL;
    Element operand = {node->inputs[0]};
    for (int i = 0; i < operand.value->type.rank; i++) {
        operand.index[i] = i == axis ? tracer->key : at->index[i < axis || kept ? i : i - 1];
        if (i != axis && dim_mentions(operand.index[i], key))
            return NULL;
    }
    return term_apply(tracer, rule->kind, at->value->type.dtype, trace(tracer, operand), NULL);
}

static const Rule rules[] = {
    {"Cast", trace_unary, TERM_CAST},
    {"Neg", trace_unary, TERM_NEGATE},
    {"Not", trace_unary, TERM_NOT},
    {"Cos", trace_unary, TERM_COS},
    {"Sin", trace_unary, TERM_SIN},
    {"Add", trace_binary, TERM_ADD},
    {"Sum", trace_binary, TERM_ADD},
    {"Sub", trace_binary, TERM_SUB},
    {"Mul", trace_binary, TERM_MUL},
    {"Div", trace_binary, TERM_DIV},
    {"Min", trace_binary, TERM_MIN},
    {"And", trace_binary, TERM_MIN},
    {"Max", trace_binary, TERM_MAX},
    {"Or", trace_binary, TERM_MAX},
    {"Equal", trace_binary, TERM_EQUAL},
    {"Xor", trace_binary, TERM_EQUAL, .negated = true},
    {"Less", trace_binary, TERM_LESS},
    {"Greater", trace_binary, TERM_LESS, .swapped = true},
    {"GreaterOrEqual", trace_binary, TERM_LESS, .negated = true},
    {"LessOrEqual", trace_binary, TERM_LESS, .swapped = true, .negated = true},
    {"Abs", trace_abs, TERM_MAX},
    {"Clip", trace_clip, TERM_MAX},
    {"Where", trace_where},
    {"Concat", trace_concat},
    {"Range", trace_range, TERM_ADD},
    {"ConstantOfShape", trace_constant_of_shape},
    {"Trilu", trace_trilu},
    {"MatMul", trace_outer_product, TERM_MUL},
    {"ReduceMin", trace_reduction, TERM_MIN_OVER_KEYS},
    {"ReduceMax", trace_reduction, TERM_MAX_OVER_KEYS},
    {"ReduceSum", trace_reduction, TERM_SUM_OVER_KEYS},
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
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (node_is(node, rules[i].op_type))
            return rules[i].trace(tracer, at, &rules[i]);
    return NULL;
}

const Term *trace(Tracer *tracer, Element element)
{
    bool may_descend = ++tracer->depth < MAX_DEPTH;
    const Term *found = known_element(tracer, &element);
    while (!found && may_descend && step_back(tracer, &element))
        found = known_element(tracer, &element);

    if (element.value->type.constant)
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

bool input_is_uniform(Tracer *tracer, const Element *of, int input, double *number)
{
    const Term *term = trace_input(tracer, of, input);
    *number = term && term->kind == TERM_NUMBER ? term->number : 0;
    return term && term->kind == TERM_NUMBER;
}
