/* What the elementwise operators do to symbolic integers. */

#include "ops/elements.h"

/* Dims saturate where int64 wraps. */
static bool unsaturated(Dim value, Dim *result)
{
    *result = value;
    return value.constant != INT64_MAX && value.constant != INT64_MIN;
}

static bool decided(bool yes, bool no, Dim *result)
{
    *result = dim_of(yes);
    return yes || no;
}

static bool is_natural(Dim value)
{
    return dim_at_least(value, dim_of(0));
}

bool rule_same(const Dim *operands, Dim *result)
{
    *result = operands[0];
    return true;
}

bool rule_nonzero(const Dim *operands, Dim *result)
{
    return decided(sizes_differ(operands[0], dim_of(0)), dim_is(operands[0], 0), result);
}

bool rule_not(const Dim *operands, Dim *result)
{
    return decided(dim_is(operands[0], 0), sizes_differ(operands[0], dim_of(0)), result);
}

bool rule_negate(const Dim *operands, Dim *result)
{
    return unsaturated(dim_negate(operands[0]), result);
}

bool rule_abs(const Dim *operands, Dim *result)
{
    return unsaturated(dim_max(operands[0], dim_negate(operands[0])), result);
}

bool rule_add(const Dim *operands, Dim *result)
{
    return unsaturated(dim_add(operands[0], operands[1]), result);
}

bool rule_sub(const Dim *operands, Dim *result)
{
    return unsaturated(dim_sub(operands[0], operands[1]), result);
}

bool rule_mul(const Dim *operands, Dim *result)
{
    return unsaturated(dim_mul(operands[0], operands[1]), result);
}

/* Div rounds toward zero, and dim_div down. A divisor of 0 stops the run, so it may count as positive. */
bool rule_div(const Dim *operands, Dim *result)
{
    Dim a = operands[0], b = operands[1], quotient;
    if (dim_is(b, 0) || a.constant == INT64_MIN || b.constant == INT64_MIN)
        return false;
    if (dim_divide_exactly(a, b, &quotient))
        return unsaturated(quotient, result);
    if (is_natural(b) && dim_expect_at_least(a, dim_of(0)))
        return unsaturated(dim_div(a, b), result);
    bool a_negative = !is_natural(a), b_negative = !is_natural(b);
    a = a_negative ? dim_negate(a) : a;
    b = b_negative ? dim_negate(b) : b;
    quotient = dim_div(a, b);
    *result = a_negative == b_negative ? quotient : dim_negate(quotient);
    return is_natural(a) && is_natural(b);
}

bool rule_mod(const Dim *operands, Dim *result)
{
    return !dim_is(operands[1], 0) && unsaturated(dim_mod(operands[0], operands[1]), result);
}

bool rule_fmod(const Dim *operands, Dim *result)
{
    return is_natural(operands[0]) && is_natural(operands[1]) && rule_mod(operands, result);
}

bool rule_min(const Dim *operands, Dim *result)
{
    *result = dim_min(operands[0], operands[1]);
    return true;
}

bool rule_max(const Dim *operands, Dim *result)
{
    *result = dim_max(operands[0], operands[1]);
    return true;
}

bool rule_equal(const Dim *operands, Dim *result)
{
    return decided(dim_equal(operands[0], operands[1]), sizes_differ(operands[0], operands[1]), result);
}

bool rule_less(const Dim *operands, Dim *result)
{
    Dim a = operands[0], b = operands[1];
    bool no = dim_at_least(a, b);
    return decided(!no && dim_at_least(b, dim_add(a, dim_of(1))), no, result);
}

bool rule_greater(const Dim *operands, Dim *result)
{
    return rule_less((Dim[]){operands[1], operands[0]}, result);
}

bool rule_greater_or_equal(const Dim *operands, Dim *result)
{
    Dim less;
    return rule_less(operands, &less) && rule_not(&less, result);
}

bool rule_less_or_equal(const Dim *operands, Dim *result)
{
    return rule_greater_or_equal((Dim[]){operands[1], operands[0]}, result);
}

bool rule_and(const Dim *operands, Dim *result)
{
    Dim a = operands[0], b = operands[1];
    return decided(dim_is(a, 1) && dim_is(b, 1), dim_is(a, 0) || dim_is(b, 0), result);
}

bool rule_or(const Dim *operands, Dim *result)
{
    Dim a = operands[0], b = operands[1];
    return decided(dim_is(a, 1) || dim_is(b, 1), dim_is(a, 0) && dim_is(b, 0), result);
}

bool rule_xor(const Dim *operands, Dim *result)
{
    return decided(sizes_differ(operands[0], operands[1]), dim_equal(operands[0], operands[1]), result);
}

bool rule_where(const Dim *operands, Dim *result)
{
    *result = dim_is(operands[0], 0) ? operands[2] : operands[1];
    return dim_is_constant(operands[0]) || dim_equal(operands[1], operands[2]);
}
