/* Follows sizes through float arithmetic, as long as that is exact. */

#include "ops/elements.h"

#include <math.h>

enum { MAX_DETOUR = 8, MAX_DENOMINATOR = 1 << 16 };

/* float32 holds every integer up to the second. Sizes that pass through a float are taken to stay under the first. */
static const double largest_size = 0x1p20, largest_exact = 0x1p24;

typedef struct {
    Dim numerator;
    int64_t denominator; /* positive */
    double bound;        /* on the numerator's magnitude */
} Fraction;

/* Any other denominator comes from a division that rounded, which only a rounding to whole numbers may follow. */
static bool is_exact(const Fraction *fraction)
{
    return (fraction->denominator & (fraction->denominator - 1)) == 0;
}

static Fraction whole(Dim value)
{
    return (Fraction){value, 1, fabs((double)value.constant) + (dim_is_constant(value) ? 0 : largest_size)};
}

static bool of_number(double value, Fraction *result)
{
    for (int64_t denominator = 1; denominator <= MAX_DENOMINATOR; denominator *= 2) {
        double scaled = value * (double)denominator;
        if (fabs(scaled) <= largest_exact && scaled == floor(scaled)) {
            *result = (Fraction){dim_of((int64_t)scaled), denominator, fabs(scaled)};
            return true;
        }
    }
    return false;
}

static Fraction negated(Fraction a)
{
    a.numerator = dim_negate(a.numerator);
    return a;
}

static Fraction floored(Fraction a)
{
    return (Fraction){dim_div(a.numerator, dim_of(a.denominator)), 1, ceil(a.bound / (double)a.denominator)};
}

static Fraction sum(Fraction a, Fraction b)
{
    int64_t common = a.denominator > b.denominator ? a.denominator : b.denominator;
    int64_t a_scale = common / a.denominator, b_scale = common / b.denominator;
    return (Fraction){dim_add(dim_mul(a.numerator, dim_of(a_scale)), dim_mul(b.numerator, dim_of(b_scale))), common,
                      a.bound * (double)a_scale + b.bound * (double)b_scale};
}

static Fraction product(Fraction a, Fraction b)
{
    return (Fraction){dim_mul(a.numerator, b.numerator), a.denominator * b.denominator, a.bound * b.bound};
}

static bool combine(const Node *node, Fraction a, Fraction b, Fraction *result)
{
    if (!is_exact(&a) || !is_exact(&b))
        return false;
    if (node_is(node, "Add") || node_is(node, "Sub"))
        *result = sum(a, node_is(node, "Sub") ? negated(b) : b);
    else if (node_is(node, "Mul"))
        *result = product(a, b);
    else if (node_is(node, "Div") && dim_is_constant(b.numerator) && b.numerator.constant > 0)
        *result = product(a, (Fraction){dim_of(b.denominator), b.numerator.constant, (double)b.denominator});
    else
        return false;
    return true;
}

static bool fraction_of(const Value *value, int64_t index, int depth, Fraction *result);

static bool operand(const Node *node, int input, int64_t index, int depth, Fraction *result)
{
    const Value *value = node_input(node, input);
    if (!value || value->type.rank == RANK_UNKNOWN)
        return false;
    Dim count = type_count(&value->type);
    if (!dim_is(count, 1) && !dim_equal(count, type_count(&node->outputs[0]->type)))
        return false;
    return fraction_of(value, dim_is(count, 1) ? 0 : index, depth + 1, result);
}

static bool computed(const Node *node, int64_t index, int depth, Fraction *result)
{
    Fraction a, b;
    if (!node || !node->op || depth > MAX_DETOUR || !operand(node, 0, index, depth, &a))
        return false;
    if (node_is(node, "Cast") || node_is(node, "CastLike") || node->op->traits & OP_RESHAPES)
        *result = a;
    else if (node_is(node, "Neg"))
        *result = negated(a);
    else if (node_is(node, "Floor"))
        *result = floored(a);
    else if (node_is(node, "Ceil"))
        *result = negated(floored(negated(a)));
    else
        return operand(node, 1, index, depth, &b) && combine(node, a, b, result);
    return true;
}

static bool fraction_of(const Value *value, int64_t index, int depth, Fraction *result)
{
    const Type *type = &value->type;
    if (type->rank == RANK_UNKNOWN || !dim_is_constant(type_count(type)) || index >= type_count(type).constant)
        return false;
    if (type->constant && dtype_is_number(type->dtype))
        return of_number(tensor_double(type->constant, index), result);
    bool is_wide = type->dtype == DTYPE_FLOAT32 || type->dtype == DTYPE_FLOAT64;
    if (type->elements)
        *result = whole(dim_resolve(type->elements[index]));
    else if (!is_wide || !computed(value->producer, index, depth, result))
        return false;
    return result->bound <= largest_exact && (double)result->denominator <= largest_exact &&
           !dim_has_kind(result->numerator, ATOM_NUMBER);
}

bool whole_element(const Value *value, int64_t index, Dim *result)
{
    Fraction fraction;
    return fraction_of(value, index, 0, &fraction) &&
           dim_divide_exactly(fraction.numerator, dim_of(fraction.denominator), result);
}

bool truncated_element(const Value *value, int64_t index, Dim *result)
{
    Fraction fraction;
    return fraction_of(value, index, 0, &fraction) &&
           rule_div((Dim[]){fraction.numerator, dim_of(fraction.denominator)}, result);
}
