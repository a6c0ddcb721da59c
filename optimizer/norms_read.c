/*
 * A sum of a polynomial in x over the normalised axes is a polynomial in the mean and the mean square. So every
 * spelling of the variance, E[(x - m)^2] and E[x^2] - m^2 alike, comes out as SQUARE - MEAN^2.
 */

#include "ops/op.h"
#include "optimizer/norms.h"

#include <float.h>
#include <math.h>

/* Under a root, VARIANCE stands for SQUARE - MEAN^2, and SPREAD for that or SQUARE, plus epsilon. */
enum { X, MEAN, SQUARE, VARIANCE, SPREAD };

bool is_rms_norm(const Node *node)
{
    return node_has_trait(node, OP_KEEPS_MEAN) && node->input_count == 2 && node->op && node_output(node, 0);
}

bool is_mean(const Node *node)
{
    return node_is(node, "ReduceMean") || node_has_trait(node, OP_AVERAGES_CHANNELS);
}

bool is_summation(const Node *node)
{
    return (is_mean(node) || node_is(node, "ReduceSum") || node_is(node, "ReduceSumSquare") ||
            node_is(node, "ReduceL2")) &&
           node_output(node, 0);
}

int first_reduced_axis(const Node *reduction)
{
    const int rank = reduction->inputs[0]->type.rank;
    if (is_rms_norm(reduction)) {
        const int64_t axis = node_int(reduction, "axis", -1);
        return axis < -rank || axis >= rank ? -1 : (int)(axis < 0 ? axis + rank : axis);
    }
    if (node_has_trait(reduction, OP_AVERAGES_CHANNELS))
        return rank > 2 ? 2 : -1;
    const Value *input = node_input(reduction, 1);
    if (rank < 1 || (input && !input->type.constant))
        return -1;
    size_t count;
    const int64_t *listed = node_ints(reduction, "axes", &count);
    if (input)
        count = (size_t)tensor_count(input->type.constant);
    if (count == 0)
        return node_int(reduction, "noop_with_empty_axes", 0) ? -1 : 0;
    if (count > (size_t)rank)
        return -1;
    const int first = rank - (int)count;
    unsigned seen = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t axis = input ? tensor_integer(input->type.constant, (int64_t)i) : listed[i];
        axis += axis < 0 ? rank : 0;
        if (axis < first || axis >= rank || seen & 1U << axis)
            return -1;
        seen |= 1U << axis;
    }
    return first;
}

/* True if the value has one element for each group of x that is normalised, lined up with it. */
static bool is_per_group(const Norm *norm, const Value *value)
{
    bool fits = value->type.rank == norm->x->type.rank;
    for (int axis = 0; fits && axis < value->type.rank; axis++)
        fits = dim_equal(value_dim(value, axis), axis < norm->axis ? value_dim(norm->x, axis) : dim_of(1));
    return fits;
}

static bool sum_terms(const Formula *summand, double factor, Formula *sum)
{
    *sum = (Formula){0};
    for (int i = 0; i < summand->count; i++) {
        Summand term = summand->terms[i];
        const double degree = term.powers[X];
        if (term.count || (degree != 0 && degree != 1 && degree != 2))
            return false;
        if (degree != 0)
            term.powers[degree == 1 ? MEAN : SQUARE]++;
        term.powers[X] = 0;
        term.coefficient *= factor;
        if (!formula_add_term(sum, &term))
            return false;
    }
    return true;
}

static bool read_summation(Norm *norm, const Node *node, Formula *formula)
{
    if (first_reduced_axis(node) != norm->axis || !type_same_shape(&node->inputs[0]->type, &norm->x->type))
        return false;
    Formula summand;
    formula_read_operand(&norm->reader, node->inputs[0], &summand);
    const bool squares = node_is(node, "ReduceSumSquare") || node_is(node, "ReduceL2") || is_rms_norm(node);
    const bool averages = is_mean(node) || is_rms_norm(node);
    return (!squares || formula_raise(&norm->reader, &summand, 2)) &&
           sum_terms(&summand, averages ? 1 : (double)norm->width, formula) &&
           (!node_is(node, "ReduceL2") || formula_raise(&norm->reader, formula, 0.5));
}

/* An exporter may fuse the second half of a layer norm, and leave the centring spelled out. */
static bool read_rms_norm(Norm *norm, const Node *node, Formula *formula)
{
    const Summand epsilon = {.coefficient = node_float(node, "epsilon", DEFAULT_NORM_EPSILON)};
    if (!read_summation(norm, node, formula) || !formula_add_term(formula, &epsilon) ||
        !formula_raise(&norm->reader, formula, -0.5))
        return false;
    for (int i = 0; i < node->input_count; i++) {
        Formula factor;
        formula_read_operand(&norm->reader, node->inputs[i], &factor);
        if (!formula_multiply(formula, &factor))
            return false;
    }
    return true;
}

/* Reads a formula as weight * (variance + epsilon), or the same with the mean square. */
static bool split_spread(const Norm *norm, Formula formula, double *weight, double *epsilon, bool *is_centred)
{
    const double squared_root = formula_take(&formula, POWERS([VARIANCE] = 1));
    *weight = formula_take(&formula, POWERS([SQUARE] = 1)) + squared_root;
    const double mean_weight = formula_take(&formula, POWERS([MEAN] = 2)) - squared_root;
    if (!(*weight > 0))
        return false;
    *epsilon = formula_take(&formula, POWERS(0)) / *weight;
    *is_centred = mean_weight != 0;
    return formula.count == 0 && *epsilon >= 0 && *epsilon <= FLT_MAX &&
           (!*is_centred || nearly_equal(&norm->reader, -mean_weight, *weight, 0));
}

/* max(0, variance) only mends rounding. */
static bool read_clamped_variance(Norm *norm, const Node *node, Formula *formula)
{
    double bound, weight, epsilon;
    bool is_centred;
    Value *operand = node_is(node, "Relu") ? node->inputs[0] : NULL;
    for (int i = 0; i < 2 && node_is(node, "Max") && node->input_count == 2; i++)
        if (value_scalar(node->inputs[i], &bound) && bound == 0)
            operand = node->inputs[1 - i];
    if (!operand)
        return false;
    formula_read_operand(&norm->reader, operand, formula);
    return split_spread(norm, *formula, &weight, &epsilon, &is_centred);
}

static bool recognise(FormulaReader *reader, Value *value, Formula *formula)
{
    Norm *norm = (Norm *)reader;
    if (before_float_casts(value) == norm->x) {
        *formula = formula_of_symbol(X, 1);
        return true;
    }
    const Node *node = value->producer;
    if (is_rms_norm(node) && value->output_index == 0 && node->input_count == 2)
        return read_rms_norm(norm, node, formula);
    if (!node || !node->op || !is_per_group(norm, value))
        return false;
    /* A reduction may drop its axes if they are put back at once. */
    if (node->op->traits & OP_RESHAPES)
        node = node->inputs[0]->producer;
    return is_summation(node) ? read_summation(norm, node, formula)
                              : read_clamped_variance(norm, value->producer, formula);
}

static void abbreviate(FormulaReader *reader, Formula *base)
{
    Norm *norm = (Norm *)reader;
    double weight, epsilon;
    bool is_centred;
    if (!split_spread(norm, *base, &weight, &epsilon, &is_centred))
        return;
    if (epsilon == 0) {
        *base = formula_of_symbol(is_centred ? VARIANCE : SQUARE, weight);
    } else if (norm->epsilon == 0 || (norm->epsilon == epsilon && norm->is_centred == is_centred)) {
        norm->epsilon = epsilon;
        norm->is_centred = is_centred;
        *base = formula_of_symbol(SPREAD, weight);
    }
}

bool norm_start(Norm *norm, Value *x, const Node *reduction)
{
    enum { ENOUGH_STEPS = 64 };
    const int axis = first_reduced_axis(reduction);
    if (axis < 0 || x->type.rank != reduction->inputs[0]->type.rank)
        return false;
    const Dim width = dim_resolve(dim_product(x->type.rank - axis, x->type.dims + axis));
    *norm = (Norm){{recognise, abbreviate, .steps_left = ENOUGH_STEPS}, x, axis, width.constant};
    Formula sum;
    return dim_is_constant(width) && width.constant > 1 && read_summation(norm, reduction, &sum);
}

static bool varies_only_within_group(const Norm *norm, const Value *value)
{
    const int rank = value->type.rank, normalised = norm->x->type.rank - norm->axis;
    for (int back = 1; back <= rank; back++)
        if (!dim_equal(value_dim(value, -back), back <= normalised ? value_dim(norm->x, -back) : dim_of(1)))
            return false;
    return rank >= normalised;
}

Value *sole_factor(const Norm *norm, const Formula *formula)
{
    const Summand *term = &formula->terms[0];
    const bool is_sole = formula->count == 1 && term->count == 1 && term->factors[0].exponent == 1 &&
                         nearly_equal(&norm->reader, term->coefficient, 1, 0);
    return is_sole ? term->factors[0].value : NULL;
}

/* Constants can be combined in any way. Anything else has to be the whole of the scale or the bias. */
static bool is_parameter(const Norm *norm, const Formula *formula)
{
    for (int i = 0; i < formula->count; i++) {
        const Summand *term = &formula->terms[i];
        for (int j = 0; j < term->count; j++) {
            const Factor *factor = &term->factors[j];
            if (!varies_only_within_group(norm, factor->value) ||
                !(factor->value->type.constant || sole_factor(norm, formula)))
                return false;
        }
    }
    return true;
}

static bool are_opposite(const Norm *norm, const Formula *a, const Formula *b)
{
    int pairs = 0;
    for (int i = 0; i < a->count; i++)
        for (int j = 0; j < b->count; j++)
            pairs += term_same_factors(&a->terms[i], &b->terms[j]) &&
                     nearly_equal(&norm->reader, -a->terms[i].coefficient, b->terms[j].coefficient, 0);
    return pairs == a->count && pairs == b->count;
}

/* Without an epsilon, the formula itself tells whether the variance is taken about the mean. */
static int choose_divisor(Norm *norm, const Formula *formula)
{
    if (norm->epsilon != 0)
        return SPREAD;
    norm->is_centred = false;
    for (int i = 0; i < formula->count; i++)
        norm->is_centred |= formula->terms[i].powers[VARIANCE] != 0;
    return norm->is_centred ? VARIANCE : SQUARE;
}

bool norm_read(Norm *norm, Value *value, Affine *affine)
{
    if (!type_same_shape(&value->type, &norm->x->type))
        return false;
    Formula formula, mean_scale = {0};
    norm->epsilon = 0;
    formula_read(&norm->reader, value, &formula);
    double of_x[MAX_SYMBOLS] = {[X] = 1}, of_mean[MAX_SYMBOLS] = {[MEAN] = 1};
    const int divisor = choose_divisor(norm, &formula);
    of_x[divisor] = of_mean[divisor] = -0.5;
    *affine = (Affine){0};
    for (int i = 0; i < formula.count; i++) {
        const Summand *term = &formula.terms[i];
        Formula *part = term_has_powers(term, of_x)        ? &affine->scale
                        : term_has_powers(term, of_mean)   ? &mean_scale
                        : term_has_powers(term, POWERS(0)) ? &affine->bias
                                                           : NULL;
        if (!part)
            return false;
        part->terms[part->count++] = *term;
    }
    if (!affine->scale.count || !is_parameter(norm, &affine->scale))
        return false;
    /* No RMS norm operator takes a bias, so that sum stays a node of its own. */
    if (!norm->is_centred)
        return mean_scale.count == 0 && affine->bias.count == 0;
    return are_opposite(norm, &mean_scale, &affine->scale) && is_parameter(norm, &affine->bias);
}
