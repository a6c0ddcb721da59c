#include "optimizer/formula.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { MAX_STEPS = 160, MAX_EXPANDED_POWER = 4, ROUNDINGS_ALLOWED = 2 };

#define FLOAT16_EPSILON 0x1p-10
#define BFLOAT16_EPSILON 0x1p-7

Formula formula_of_number(double number)
{
    return (Formula){number != 0, {{.coefficient = number}}};
}

Formula formula_of_symbol(int symbol, double coefficient)
{
    Formula formula = formula_of_number(coefficient);
    formula.terms[0].powers[symbol] = 1;
    return formula;
}

static Formula formula_of_value(Value *value)
{
    return (Formula){1, {{.coefficient = 1, .count = 1, .factors = {{value, 1}}}}};
}

bool term_has_powers(const Summand *term, const double *powers)
{
    for (int i = 0; i < MAX_SYMBOLS; i++)
        if (term->powers[i] != powers[i])
            return false;
    return true;
}

bool term_same_factors(const Summand *a, const Summand *b)
{
    bool same = a->count == b->count;
    for (int i = 0; same && i < a->count; i++)
        same = a->factors[i].value == b->factors[i].value && a->factors[i].exponent == b->factors[i].exponent;
    return same;
}

bool formula_add_term(Formula *sum, const Summand *term)
{
    for (int i = 0; i < sum->count; i++) {
        Summand *like = &sum->terms[i];
        if (!term_has_powers(like, term->powers) || !term_same_factors(like, term))
            continue;
        like->coefficient += term->coefficient;
        if (like->coefficient == 0)
            *like = sum->terms[--sum->count];
        return true;
    }
    if (sum->count == MAX_TERMS)
        return false;
    sum->terms[sum->count++] = *term;
    return true;
}

double formula_take(Formula *formula, const double *powers)
{
    for (int i = 0; i < formula->count; i++) {
        const double coefficient = formula->terms[i].coefficient;
        if (formula->terms[i].count == 0 && term_has_powers(&formula->terms[i], powers)) {
            formula->terms[i] = formula->terms[--formula->count];
            return coefficient;
        }
    }
    return 0;
}

static bool multiply_by_factor(Summand *term, Factor factor)
{
    int at = 0;
    while (at < term->count && term->factors[at].value->id < factor.value->id)
        at++;
    if (at < term->count && term->factors[at].value == factor.value) {
        term->factors[at].exponent += factor.exponent;
        return true;
    }
    if (term->count == MAX_FACTORS)
        return false;
    memmove(&term->factors[at + 1], &term->factors[at], (size_t)(term->count++ - at) * sizeof factor);
    term->factors[at] = factor;
    return true;
}

static bool multiply_terms(Summand *product, const Summand *other)
{
    product->coefficient *= other->coefficient;
    for (int i = 0; i < MAX_SYMBOLS; i++)
        product->powers[i] += other->powers[i];
    for (int i = 0; i < other->count; i++)
        if (!multiply_by_factor(product, other->factors[i]))
            return false;
    return true;
}

bool formula_multiply(Formula *product, const Formula *other)
{
    Formula result = {0};
    for (int i = 0; i < product->count; i++) {
        for (int j = 0; j < other->count; j++) {
            Summand term = product->terms[i];
            if (!multiply_terms(&term, &other->terms[j]) || !formula_add_term(&result, &term))
                return false;
        }
    }
    *product = result;
    return true;
}

/* The root of x * x is not x, and that of x * y is not a product of roots. */
static bool has_plain_root(const Summand *term)
{
    int bases = term->count;
    double exponent = term->count ? term->factors[0].exponent : 1;
    for (int i = 0; i < MAX_SYMBOLS; i++) {
        if (term->powers[i] != 0) {
            exponent = term->powers[i];
            bases++;
        }
    }
    return term->coefficient > 0 && bases <= 1 && fabs(exponent) <= 1;
}

bool formula_raise(FormulaReader *reader, Formula *formula, double exponent)
{
    const bool is_whole = exponent == floor(exponent);
    if (is_whole && exponent >= 1 && exponent <= MAX_EXPANDED_POWER) {
        const Formula base = *formula;
        for (int i = 1; i < (int)exponent; i++)
            if (!formula_multiply(formula, &base))
                return false;
        return true;
    }
    if (reader->abbreviate)
        reader->abbreviate(reader, formula);
    Summand *term = &formula->terms[0];
    if (formula->count != 1 || (!is_whole && !has_plain_root(term)))
        return false;
    term->coefficient = pow(term->coefficient, exponent);
    for (int i = 0; i < MAX_SYMBOLS; i++)
        term->powers[i] *= exponent;
    for (int i = 0; i < term->count; i++)
        term->factors[i].exponent *= exponent;
    return isfinite(term->coefficient);
}

bool nearly_equal(const FormulaReader *reader, double a, double b, double tolerance)
{
    return fabs(a - b) <= fmax(tolerance, ROUNDINGS_ALLOWED * reader->rounding) * fabs(b);
}

static bool is_float_cast(const Node *node)
{
    return node_is(node, "Cast") && node->outputs[0] && dtype_is_float(node->inputs[0]->type.dtype) &&
           dtype_is_float(node->outputs[0]->type.dtype);
}

Value *before_float_casts(Value *value)
{
    for (int step = 0; step < MAX_STEPS && is_float_cast(value->producer); step++)
        value = value->producer->inputs[0];
    return value;
}

bool is_arithmetic(const Node *node)
{
    static const char *const operators[] = {"Add", "Sub", "Sum",  "Mul",        "Div",
                                            "Pow", "Neg", "Sqrt", "Reciprocal", "Expand"};
    if (!node || !node_output(node, 0) || !dtype_is_float(node->outputs[0]->type.dtype))
        return false;
    for (size_t i = 0; i < COUNT_OF(operators); i++)
        if (node_is(node, operators[i]))
            return true;
    return is_float_cast(node);
}

/* A number with few digits, like 0.5 or 768, is taken to be meant exactly. */
static void note_rounding(FormulaReader *reader, DType dtype, double number)
{
    enum { EXACT_BITS = 4 };
    int exponent;
    const double digits = ldexp(frexp(number, &exponent), EXACT_BITS);
    const double epsilon = dtype == DTYPE_FLOAT16    ? FLOAT16_EPSILON
                           : dtype == DTYPE_BFLOAT16 ? BFLOAT16_EPSILON
                                                     : FLT_EPSILON;
    reader->rounding = fmax(reader->rounding, digits == floor(digits) ? FLT_EPSILON : epsilon);
}

static bool read_sum(FormulaReader *reader, const Node *node, Formula *sum)
{
    for (int i = 1; i < node->input_count; i++) {
        Formula other;
        if (!node->inputs[i] || reader->steps_left <= 0)
            return false;
        formula_read_operand(reader, node->inputs[i], &other);
        for (int j = 0; j < other.count; j++) {
            other.terms[j].coefficient *= node_is(node, "Sub") ? -1 : 1;
            if (!formula_add_term(sum, &other.terms[j]))
                return false;
        }
    }
    return true;
}

static bool read_node(FormulaReader *reader, const Node *node, Formula *formula)
{
    formula_read_operand(reader, node->inputs[0], formula);
    if (node_is(node, "Add") || node_is(node, "Sub") || node_is(node, "Sum"))
        return read_sum(reader, node, formula);
    if (node_is(node, "Mul") || node_is(node, "Div") || node_is(node, "Neg")) {
        Formula other = formula_of_number(-1);
        if (!node_is(node, "Neg"))
            formula_read_operand(reader, node->inputs[1], &other);
        return (!node_is(node, "Div") || formula_raise(reader, &other, -1)) && formula_multiply(formula, &other);
    }
    double exponent = node_is(node, "Sqrt") ? 0.5 : node_is(node, "Reciprocal") ? -1 : 1;
    if (node_is(node, "Pow") && !value_scalar(node->inputs[1], &exponent))
        return false;
    return formula_raise(reader, formula, exponent);
}

void formula_read_operand(FormulaReader *reader, Value *value, Formula *formula)
{
    double number;
    if (value_scalar(value, &number) && isfinite(number)) {
        note_rounding(reader, value->type.dtype, number);
        *formula = formula_of_number(number);
        return;
    }
    const bool was_read =
        reader->steps_left-- > 0 && (reader->recognise(reader, value, formula) ||
                                     (is_arithmetic(value->producer) && read_node(reader, value->producer, formula)));
    if (!was_read)
        *formula = formula_of_value(value);
}

void formula_read(FormulaReader *reader, Value *value, Formula *formula)
{
    reader->steps_left = MAX_STEPS;
    formula_read_operand(reader, value, formula);
}

void add_neighbour(Neighbours *neighbours, Value *value)
{
    for (int i = 0; i < neighbours->count; i++)
        if (neighbours->values[i] == value)
            return;
    if (value && neighbours->count < MAX_NEIGHBOURS)
        neighbours->values[neighbours->count++] = value;
}

void add_readers(Neighbours *neighbours, const Value *value, bool (*test)(const Node *node))
{
    int searched = 0;
    for (const Use *use = value->uses; use && searched < MAX_NEIGHBOURS; use = use->next, searched++)
        if (use->node->graph == value->graph && test(use->node))
            add_neighbour(neighbours, node_output(use->node, 0));
}
