#include "optimizer/mask/cases.h"

#include <math.h>

static const Interval anything = {-INFINITY, INFINITY}, either = {0, 1};

Interval interval_unknown(DType dtype)
{
    const double largest_bias = 1e30;
    return dtype == DTYPE_BOOL ? either : (Interval){-INFINITY, largest_bias};
}

Interval interval_hull(Interval a, Interval b)
{
    return (Interval){fmin(a.low, b.low), fmax(a.high, b.high)};
}

static Interval point(double value)
{
    return (Interval){value, value};
}

Interval interval_of_leaf(const Term *term)
{
    if (term->kind == TERM_NUMBER)
        return isnan(term->number) ? anything : point(term->number);
    if (term->kind == TERM_INTEGER)
        return dim_is_constant(term->integer) ? point((double)term->integer.constant)
                                              : (Interval){INT32_MIN, INT32_MAX};
    return interval_unknown(term->dtype);
}

static Interval truth(bool surely, bool surely_not)
{
    return surely ? point(1) : surely_not ? point(0) : either;
}

static Interval is_nonzero(Interval a)
{
    return truth(a.low > 0 || a.high < 0, a.low == 0 && a.high == 0);
}

static Interval from_corners(const double corners[4])
{
    Interval result = point(corners[0]);
    for (int i = 0; i < 4; i++) {
        if (isnan(corners[i]))
            return anything;
        result = interval_hull(result, point(corners[i]));
    }
    return result;
}

/* Rounding never reorders two numbers, so the bounds can be rounded as the elements are. */
static Interval rounded(Interval a, DType dtype)
{
    if (dtype == DTYPE_BOOL)
        return is_nonzero(a);
    if (isnan(a.low) || isnan(a.high) || !dtype_is_number(dtype))
        return anything;
    double bounds[2];
    store_double(dtype, bounds, 0, a.low);
    store_double(dtype, bounds, 1, a.high);
    Interval result = {load_double(dtype, bounds, 0), load_double(dtype, bounds, 1)};
    bool wrapped = dtype_is_integer(dtype) && (result.low != trunc(a.low) || result.high != trunc(a.high));
    return wrapped ? (Interval){a.low >= 0 && dtype == DTYPE_INT64 ? a.low : -INFINITY, INFINITY} : result;
}

static Interval apply_exactly(TermKind kind, const Interval *operands)
{
    Interval a = operands[0], b = operands[1];
    switch (kind) {
    case TERM_CAST:
        return a;
    case TERM_NEGATE:
        return (Interval){-a.high, -a.low};
    case TERM_NOT:
        return (Interval){1 - a.high, 1 - a.low};
    case TERM_COS:
    case TERM_SIN:
        return (Interval){-1, 1};
    case TERM_ADD:
        return (Interval){a.low + b.low, a.high + b.high};
    case TERM_SUB:
        return (Interval){a.low - b.high, a.high - b.low};
    case TERM_MUL:
        return from_corners((double[]){a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
    case TERM_DIV:
        if (b.low <= 0 && b.high >= 0)
            return anything;
        return from_corners((double[]){a.low / b.low, a.low / b.high, a.high / b.low, a.high / b.high});
    case TERM_MIN:
        return (Interval){fmin(a.low, b.low), fmin(a.high, b.high)};
    case TERM_MAX:
        return (Interval){fmax(a.low, b.low), fmax(a.high, b.high)};
    case TERM_LESS:
        return truth(a.high < b.low, a.low >= b.high);
    case TERM_EQUAL:
        return truth(a.low == b.high && a.high == b.low, a.high < b.low || a.low > b.high);
    case TERM_SELECT:
        return a.low > 0 ? b : a.high == 0 ? operands[2] : interval_hull(b, operands[2]);
    default:
        return anything;
    }
}

Interval interval_apply(TermKind kind, DType dtype, const Interval *operands)
{
    return rounded(apply_exactly(kind, operands), dtype);
}
