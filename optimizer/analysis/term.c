/* Making terms. */

#include "optimizer/analysis/term.h"

#include <math.h>

enum { MAX_TERM_SIZE = 2000 };

Tracer tracer_create(Arena *arena, DimPool *pool, Table *patterns)
{
    return (Tracer){.arena = arena, .pool = pool, .terms = {arena}, .numbers = {arena}, .patterns = patterns};
}

static const Term *keep(Tracer *tracer, Term term)
{
    term.size = 1;
    for (int i = 0; i < MAX_OPERANDS && term.operands[i]; i++)
        term.size += term.operands[i]->size;
    return term.size <= MAX_TERM_SIZE ? arena_copy(tracer->arena, &term, sizeof term) : NULL;
}

const Term *term_integer(Tracer *tracer, DType dtype, Dim integer)
{
    return keep(tracer, (Term){TERM_INTEGER, dtype, .integer = integer});
}

const Term *term_number(Tracer *tracer, DType dtype, double number)
{
    const double largest_exact = 0x1p53;
    if (dtype_is_integer(dtype) && fabs(number) < largest_exact)
        return term_integer(tracer, dtype, dim_of((int64_t)number));
    return keep(tracer, (Term){TERM_NUMBER, dtype, .number = number});
}

const Term *term_nonnegative(Tracer *tracer, Dim integer)
{
    if (dim_at_least(integer, dim_of(0)))
        return term_number(tracer, DTYPE_BOOL, 1);
    if (dim_at_least(dim_of(-1), integer))
        return term_number(tracer, DTYPE_BOOL, 0);
    return keep(tracer, (Term){TERM_NONNEGATIVE, DTYPE_BOOL, .integer = integer});
}

const Term *term_select(Tracer *tracer, const Term *condition, const Term *chosen, const Term *otherwise)
{
    if (!condition || !chosen || !otherwise)
        return NULL;
    if (condition->kind == TERM_NUMBER)
        return condition->number != 0 ? chosen : otherwise;
    return keep(tracer, (Term){TERM_SELECT, chosen->dtype, .operands = {condition, chosen, otherwise}});
}

/* Indices pass through floats in comparisons and ranges, which hold them exactly unless they are narrow. */
static bool as_integer(const Term *term, Dim *integer)
{
    const double largest_exact = 0x1p24;
    *integer = term->integer;
    if (term->kind == TERM_NUMBER && fabs(term->number) < largest_exact && term->number == floor(term->number))
        *integer = dim_of((int64_t)term->number);
    else if (term->kind != TERM_INTEGER)
        return false;
    return true;
}

static bool holds_indices(DType dtype)
{
    return dtype == DTYPE_INT64 || dtype == DTYPE_INT32 || dtype == DTYPE_FLOAT32 || dtype == DTYPE_FLOAT64;
}

/* Then all kinds of division agree. One by a size that turns out to be 0 has no result. */
static bool divides_plainly(Dim a, Dim b)
{
    return dim_at_least(a, dim_of(0)) && dim_at_least(b, dim_of(dim_is_constant(b)));
}

const Term *term_remainder(Tracer *tracer, const Term *a, const Term *b)
{
    if (!a || !b || a->kind != TERM_INTEGER || b->kind != TERM_INTEGER || !dtype_is_integer(a->dtype) ||
        !divides_plainly(a->integer, b->integer))
        return NULL;
    return term_integer(tracer, a->dtype, dim_mod(a->integer, b->integer));
}

static const Term *apply_to_integers(Tracer *tracer, TermKind kind, DType dtype, Dim a, Dim b)
{
    if (kind == TERM_LESS)
        return term_nonnegative(tracer, dim_sub(dim_sub(b, a), dim_of(1)));
    if (kind == TERM_EQUAL)
        return term_apply(tracer, TERM_MIN, DTYPE_BOOL, term_nonnegative(tracer, dim_sub(a, b)),
                          term_nonnegative(tracer, dim_sub(b, a)));
    if (!holds_indices(dtype))
        return NULL;
    switch (kind) {
    case TERM_CAST:
        return term_integer(tracer, dtype, a);
    case TERM_NEGATE:
        return term_integer(tracer, dtype, dim_negate(a));
    case TERM_ADD:
        return term_integer(tracer, dtype, dim_add(a, b));
    case TERM_SUB:
        return term_integer(tracer, dtype, dim_sub(a, b));
    case TERM_MUL:
        return dtype_is_integer(dtype) ? term_integer(tracer, dtype, dim_mul(a, b)) : NULL;
    case TERM_DIV:
        if (!dtype_is_integer(dtype) || !divides_plainly(a, b))
            return NULL;
        return term_integer(tracer, dtype, dim_div(a, b));
    default:
        return NULL;
    }
}

static const Term *apply_to_known_truth(TermKind kind, const Term *known, const Term *other)
{
    bool decides = (known->number != 0) == (kind == TERM_MAX);
    return decides ? known : other;
}

/* As an absolute or a clipped distance is. */
static bool is_extreme_of_integers(const Term *term)
{
    Dim integer;
    if (term->kind != TERM_MIN && term->kind != TERM_MAX)
        return false;
    for (int i = 0; i < 2; i++)
        if (!as_integer(term->operands[i], &integer) && !is_extreme_of_integers(term->operands[i]))
            return false;
    return holds_indices(term->dtype);
}

/* Takes a cast or a comparison to the operands of such a term, where it gives thresholds. NULL if it does not apply. */
static const Term *apply_within_extreme(Tracer *tracer, TermKind kind, DType dtype, const Term *a, const Term *b)
{
    Dim integer;
    bool in_first = is_extreme_of_integers(a);
    if (kind == TERM_CAST ? !in_first || !holds_indices(dtype)
                          : kind != TERM_LESS || !(in_first ? as_integer(b, &integer)
                                                            : is_extreme_of_integers(b) && as_integer(a, &integer)))
        return NULL;
    const Term *extreme = in_first ? a : b, *parts[2];
    for (int i = 0; i < 2; i++)
        parts[i] = term_apply(tracer, kind, dtype, in_first ? a->operands[i] : a, in_first ? b : b->operands[i]);
    TermKind opposite = extreme->kind == TERM_MAX ? TERM_MIN : TERM_MAX;
    return term_apply(tracer, kind == TERM_LESS && in_first ? opposite : extreme->kind, dtype, parts[0], parts[1]);
}

static bool same_term(const Term *a, const Term *b)
{
    if (a == b || !a || !b)
        return a == b;
    if (a->kind != b->kind || a->kind == TERM_LOAD || a->dtype != b->dtype || a->number != b->number ||
        !dim_equal(dim_without_bounds(a->integer), dim_without_bounds(b->integer)))
        return false;
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (!same_term(a->operands[i], b->operands[i]))
            return false;
    return true;
}

/* What is left of a Where that chooses 0, once it is written as arithmetic. */
static bool is_zero_times_flag(const Term *zero, const Term *flag)
{
    return zero->kind == TERM_NUMBER && zero->number == 0 && flag->kind == TERM_CAST &&
           flag->operands[0]->dtype == DTYPE_BOOL;
}

const Term *term_apply(Tracer *tracer, TermKind kind, DType dtype, const Term *a, const Term *b)
{
    bool is_binary = kind >= TERM_ADD && kind <= TERM_EQUAL;
    if (!a || (is_binary && !b))
        return NULL;
    Dim left, right = dim_of(0);
    if ((a->kind == TERM_INTEGER || (b && b->kind == TERM_INTEGER)) && as_integer(a, &left) &&
        (!b || as_integer(b, &right))) {
        const Term *result = apply_to_integers(tracer, kind, dtype, left, right);
        if (result)
            return result;
    }
    const Term *spread = apply_within_extreme(tracer, kind, dtype, a, b);
    if (spread)
        return spread;
    if (dtype == DTYPE_BOOL && b && (kind == TERM_MIN || kind == TERM_MAX) &&
        (a->kind == TERM_NUMBER || b->kind == TERM_NUMBER))
        return a->kind == TERM_NUMBER ? apply_to_known_truth(kind, a, b) : apply_to_known_truth(kind, b, a);
    if (kind == TERM_EQUAL && !dtype_is_float(a->dtype) && same_term(a, b))
        return term_number(tracer, DTYPE_BOOL, 1);
    if (kind == TERM_MUL && (is_zero_times_flag(a, b) || is_zero_times_flag(b, a)))
        return term_number(tracer, dtype, 0);
    if (kind == TERM_NOT && a->kind == TERM_NUMBER)
        return term_number(tracer, DTYPE_BOOL, a->number == 0);
    return keep(tracer, (Term){kind, dtype, .operands = {a, b}});
}

const Term *term_before_casts(const Term *term)
{
    while (term->kind == TERM_CAST && dtype_is_float(term->dtype) && dtype_is_float(term->operands[0]->dtype))
        term = term->operands[0];
    return term;
}

Dim term_as_dim(Tracer *tracer, const Term *term)
{
    while (term->kind == TERM_CAST && dtype_is_integer(term->operands[0]->dtype) && holds_indices(term->dtype))
        term = term->operands[0];
    if (term->kind == TERM_INTEGER)
        return term->integer;
    *table_slot_pointer(&tracer->numbers, term) = (void *)term;
    return dim_number(tracer->pool, term);
}

const Term *term_of_atom(const Tracer *tracer, const Atom *atom)
{
    return atom && atom->kind == ATOM_NUMBER ? table_get_pointer(&tracer->numbers, atom->origin) : NULL;
}
