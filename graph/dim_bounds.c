/* Inequalities between Dims, and the operations that simplify by them. */

#include "graph/dim_pool.h"

#include <math.h>

/* Steps that one proof may take. Real shapes need a handful. */
enum { PROOF_BUDGET = 200 };

typedef struct {
    double low, high;
} Range;

static Range range_of(Dim dim);

static double times(double a, double b)
{
    return a == 0 || b == 0 ? 0 : a * b;
}

static Range range_product(Range a, Range b)
{
    double corners[] = {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)};
    return (Range){fmin(fmin(corners[0], corners[1]), fmin(corners[2], corners[3])),
                   fmax(fmax(corners[0], corners[1]), fmax(corners[2], corners[3]))};
}

static Range range_of_atom(const Atom *atom)
{
    const Range anything = {-INFINITY, INFINITY};
    Range left = range_of(atom->left), right = range_of(atom->right);
    switch (atom->kind) {
    case ATOM_INPUT_SIZE:
    case ATOM_FOUND_SIZE:
        return (Range){0, INFINITY};
    case ATOM_INDEX:
        return (Range){0, left.high - 1};
    case ATOM_DIV:
        if (right.low > 0 && right.low == right.high)
            return (Range){floor(left.low / right.low), floor(left.high / right.low)};
        return left.low >= 0 && right.low >= 0 ? (Range){0, left.high} : anything;
    case ATOM_MOD:
    case ATOM_BOUNDED:
        return right.low >= 0 ? (Range){0, right.high - 1} : anything;
    case ATOM_MIN:
        return (Range){fmin(left.low, right.low), fmin(left.high, right.high)};
    case ATOM_MAX:
        return (Range){fmax(left.low, right.low), fmax(left.high, right.high)};
    default:
        return anything;
    }
}

/* Numeric bounds that ignore how terms relate. */
static Range range_of(Dim dim)
{
    Range sum = {(double)dim.constant, (double)dim.constant};
    for (int i = 0; dim.symbolic && i < dim.symbolic->count; i++) {
        const Monomial *term = &dim.symbolic->terms[i];
        Range product = {(double)term->coefficient, (double)term->coefficient};
        for (int j = 0; j < monomial_degree(term); j++)
            product = range_product(product, range_of_atom(term->atoms[j]));
        sum.low += product.low;
        sum.high += product.high;
    }
    return sum;
}

/* The newest atom, sizes last: its bounds mention only older ones, so eliminating it makes progress. */
static const Atom *next_to_eliminate(Dim dim)
{
    const Atom *chosen = NULL;
    for (int i = 0; i < dim.symbolic->count; i++) {
        for (int j = 0; j < monomial_degree(&dim.symbolic->terms[i]); j++) {
            const Atom *atom = dim.symbolic->terms[i].atoms[j];
            if (!chosen || (atom_is_size(atom) == atom_is_size(chosen) ? atom->id > chosen->id : atom_is_size(chosen)))
                chosen = atom;
        }
    }
    return chosen;
}

/* slope * atom + rest >= 0, to be proved. */
typedef struct {
    const Atom *atom;
    Dim slope, rest;
    int *budget;
} Claim;

static bool nonnegative(Dim dim, int *budget);

static bool holds_at(const Claim *claim, Dim value)
{
    return nonnegative(dim_add(dim_mul(claim->slope, value), claim->rest), claim->budget);
}

static bool holds_at_bound_of_quotient(const Claim *claim, bool upper)
{
    const double largest_exact = 0x1p52;
    const Atom *atom = claim->atom;
    Range range = range_of_atom(atom);
    double bound = upper ? range.high : range.low;
    if (fabs(bound) < largest_exact && holds_at(claim, dim_of((int64_t)bound)))
        return true;
    if (!dim_is_constant(atom->right) || atom->right.constant <= 0)
        return upper && range.low >= 0 && holds_at(claim, atom->left);
    /* divisor * atom lies in [left - slack, left], and an integer above -1 is not negative. */
    Dim slack = dim_sub(atom->right, dim_of(1));
    Claim scaled = *claim;
    scaled.rest = dim_add(dim_mul(claim->rest, atom->right), slack);
    return holds_at(&scaled, upper ? atom->left : dim_sub(atom->left, slack));
}

static bool holds_at_bound(const Claim *claim, bool upper)
{
    const Atom *atom = claim->atom;
    switch (atom->kind) {
    case ATOM_INPUT_SIZE:
    case ATOM_FOUND_SIZE:
        return !upper && holds_at(claim, dim_of(0));
    case ATOM_INDEX:
        return holds_at(claim, upper ? dim_sub(atom->left, dim_of(1)) : dim_of(0));
    case ATOM_MOD:
    case ATOM_BOUNDED:
        return nonnegative(atom->right, claim->budget) &&
               holds_at(claim, upper ? dim_sub(atom->right, dim_of(1)) : dim_of(0));
    case ATOM_DIV:
        return holds_at_bound_of_quotient(claim, upper);
    case ATOM_MIN:
    case ATOM_MAX:
        if (upper == (atom->kind == ATOM_MIN))
            return holds_at(claim, atom->left) || holds_at(claim, atom->right);
        return holds_at(claim, atom->left) && holds_at(claim, atom->right);
    default:
        return false;
    }
}

static bool nonnegative(Dim dim, int *budget)
{
    if (dim_is_constant(dim))
        return dim.constant >= 0;
    Range range = range_of(dim);
    if (range.low >= 0)
        return true;
    Claim claim = {.atom = next_to_eliminate(dim), .budget = budget};
    if (range.high < 0 || --*budget < 0 || !dim_split_linear(dim, claim.atom, &claim.slope, &claim.rest))
        return false;
    if (nonnegative(claim.slope, budget))
        return holds_at_bound(&claim, false);
    return nonnegative(dim_negate(claim.slope), budget) && holds_at_bound(&claim, true);
}

bool dim_at_least(Dim a, Dim b)
{
    if (a.symbolic == b.symbolic)
        return a.constant >= b.constant;
    int budget = PROOF_BUDGET;
    return nonnegative(dim_sub(a, b), &budget);
}

bool dim_within(Dim index, Dim size)
{
    return dim_at_least(index, dim_of(0)) && dim_at_least(size, dim_add(index, dim_of(1)));
}

Dim dim_bounded(Dim index, Dim size)
{
    return dim_is_constant(index) || dim_within(index, size) ? index : dim_compound(ATOM_BOUNDED, index, size);
}

/* Operands are ordered, so that min(a, b) and min(b, a) are one atom. */
static Dim extreme(AtomKind kind, Dim a, Dim b)
{
    Dim difference = dim_sub(a, b);
    bool in_order = !difference.symbolic || difference.symbolic->terms[0].coefficient > 0;
    return in_order ? dim_compound(kind, a, b) : dim_compound(kind, b, a);
}

Dim dim_min(Dim a, Dim b)
{
    return dim_at_least(a, b) ? b : dim_at_least(b, a) ? a : extreme(ATOM_MIN, a, b);
}

Dim dim_max(Dim a, Dim b)
{
    return dim_at_least(a, b) ? a : dim_at_least(b, a) ? b : extreme(ATOM_MAX, a, b);
}

static void divide_constants(int64_t a, int64_t b, int64_t *quotient, int64_t *remainder)
{
    if (b == 0 || b == -1) {
        *quotient = b ? dim_negate(dim_of(a)).constant : 0;
        *remainder = 0;
        return;
    }
    bool rounded_up = a % b && (a < 0) != (b < 0);
    *quotient = a / b - rounded_up;
    *remainder = a % b + (rounded_up ? b : 0);
}

/* a = quotient * b + remainder. True if that is the floor division itself. */
static bool divide(Dim a, Dim b, Dim *quotient, Dim *remainder)
{
    *quotient = *remainder = dim_of(0);
    if (dim_is(b, 0))
        return true;
    if (dim_is_constant(b)) {
        if (a.symbolic)
            dim_long_division((Dim){0, a.symbolic}, b, quotient, remainder);
        divide_constants(a.constant, b.constant, &quotient->constant, &remainder->constant);
        if (dim_is_constant(*remainder))
            return true;
    } else {
        dim_long_division(a, b, quotient, remainder);
    }
    if (dim_is(*remainder, 0) || dim_within(*remainder, b))
        return true;
    for (int step = -1; step <= 1; step += 2) {
        Dim shifted = dim_sub(*remainder, dim_mul(b, dim_of(step)));
        if (dim_within(shifted, b)) {
            *quotient = dim_add(*quotient, dim_of(step));
            *remainder = shifted;
            return true;
        }
    }
    return false;
}

/* (k * a + r) / (k * b) = a / b for 0 <= r < k, and (a % (k * b)) / k = (a / k) % b. Both come of merged axes. */
static Dim floor_quotient(Dim a, Dim b)
{
    const Atom *wrapped = dim_atom(a);
    Dim inner, rest;
    if (wrapped && wrapped->kind == ATOM_MOD && !dim_is_constant(wrapped->right) && dim_is_constant(b) &&
        b.constant > 0 && dim_divide_exactly(wrapped->right, b, &rest) && dim_at_least(rest, dim_of(0)))
        return dim_mod(dim_div(wrapped->left, b), rest);
    Dim factor = dim_of(b.symbolic && dim_has_kind(a, ATOM_INDEX) ? b.symbolic->terms[0].coefficient : 1), remainder;
    if (factor.constant > 1 && dim_divide_exactly(b, factor, &rest) && dim_at_least(rest, dim_of(0)) &&
        divide(a, factor, &inner, &remainder))
        return dim_div(inner, rest);
    return dim_compound(ATOM_DIV, a, b);
}

Dim dim_div(Dim a, Dim b)
{
    Dim quotient, remainder;
    return divide(a, b, &quotient, &remainder) ? quotient : dim_add(quotient, floor_quotient(remainder, b));
}

Dim dim_mod(Dim a, Dim b)
{
    Dim quotient, remainder;
    return divide(a, b, &quotient, &remainder) ? remainder : dim_compound(ATOM_MOD, remainder, b);
}
