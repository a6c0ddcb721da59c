#ifndef GRAPH_DIM_H
#define GRAPH_DIM_H

/*
 * Symbolic integers: sizes, the elements of shape tensors, and indices. A Dim is a polynomial over atoms in normal
 * form, so equal polynomials compare equal whatever their spelling. Constants need no pool and allocate nothing; the
 * executor runs the same shape functions on constants alone. Arithmetic on constants saturates.
 */

#include "graph/arena.h"

#include <stdbool.h>
#include <stdint.h>

typedef struct DimPool DimPool;
typedef struct Polynomial Polynomial;

typedef struct {
    int64_t constant;
    const Polynomial *symbolic; /* the other terms, interned; NULL for a constant */
} Dim;

typedef enum {
    ATOM_INPUT_SIZE, /* axis `axis` of the graph input `origin`, a Value */
    ATOM_FOUND_SIZE, /* axis `axis` of the Value `origin`, known only at run time */
    ATOM_INDEX,      /* ranges over [0, left) */
    ATOM_NUMBER,     /* any integer: whatever `origin` stands for */
    ATOM_DIV,        /* floor(left / right) */
    ATOM_MOD,        /* left - right * floor(left / right) */
    ATOM_BOUNDED,    /* left, where that is known to lie in [0, right) */
    ATOM_MIN,
    ATOM_MAX,
} AtomKind;

typedef struct Atom {
    AtomKind kind;
    int axis;
    const void *origin;
    Dim left, right;
    int64_t usual_least; /* of a size: a guess, on which nothing rests without a guard */
    /* The fields above identify the atom. */
    DimPool *pool;
    uint32_t id;
    int weight;         /* how many atoms it is made of, counted with repeats */
    const Dim *binding; /* what it is known or assumed to equal */
} Atom;

enum { MAX_DEGREE = 5 };

typedef struct {
    int64_t coefficient;
    const Atom *atoms[MAX_DEGREE]; /* newest first, then NULL */
} Monomial;

struct Polynomial {
    int count;
    Monomial terms[];
};

DimPool *dim_pool_create(Arena *arena);

static inline Dim dim_of(int64_t constant)
{
    return (Dim){constant, NULL};
}

static inline bool dim_is_constant(Dim dim)
{
    return !dim.symbolic;
}

static inline bool dim_is(Dim dim, int64_t constant)
{
    return !dim.symbolic && dim.constant == constant;
}

/* False means "not known to be equal". */
static inline bool dim_equal(Dim a, Dim b)
{
    return a.constant == b.constant && a.symbolic == b.symbolic;
}

/* Symbols. The same arguments give the same symbol, so inferring a graph twice gives the same shapes. */
Dim dim_input_size(DimPool *pool, const void *input, int axis, int64_t usual_least);
Dim dim_found_size(DimPool *pool, const void *value, int axis);
Dim dim_number(DimPool *pool, const void *origin);
/* An index below `size`, told from the others by `label`. It is the constant 0 if the size is 1. */
Dim dim_index(DimPool *pool, int label, Dim size);

Dim dim_add(Dim a, Dim b);
Dim dim_sub(Dim a, Dim b);
Dim dim_mul(Dim a, Dim b);
Dim dim_negate(Dim a);
/* Rounds down. The constant 0 as a divisor gives 0: callers that can meet one report it first. */
Dim dim_div(Dim a, Dim b);
Dim dim_mod(Dim a, Dim b);
Dim dim_min(Dim a, Dim b);
Dim dim_max(Dim a, Dim b);
/* The index itself, for a place where it surely lies in [0, size): proofs then take that for granted. */
Dim dim_bounded(Dim index, Dim size);
Dim dim_without_bounds(Dim dim);
Dim dim_product(int count, const Dim *factors);
/* True if `b` divides `a` as a polynomial. */
bool dim_divide_exactly(Dim a, Dim b, Dim *quotient);

/* True if a >= b is proved for all values of the symbols. */
bool dim_at_least(Dim a, Dim b);
/* True if 0 <= index < size is proved. */
bool dim_within(Dim index, Dim size);

/* The atom, if the Dim is exactly one; otherwise NULL. */
const Atom *dim_atom(Dim dim);
Dim dim_of_atom(const Atom *atom);
/* True if some atom, at any depth, passes the test. The size that bounds an index is not looked into. */
bool dim_any_atom(Dim dim, bool (*test)(const Atom *atom, const void *context), const void *context);
bool dim_mentions(Dim dim, const Atom *atom);
bool dim_has_kind(Dim dim, AtomKind kind);
/* Splits a Dim into slope * atom + rest. False if the atom occurs in any other way. */
bool dim_split_linear(Dim dim, const Atom *atom, Dim *slope, Dim *rest);

/* The number that a Dim stands for. False if `symbol` has no value for one of its symbols. */
bool dim_evaluate(Dim dim, bool (*symbol)(const Atom *atom, const void *context, int64_t *value), const void *context,
                  int64_t *result);

/* Rebuilds a Dim, with a replacement for each atom for which `replace` gives one. */
Dim dim_rewrite(Dim dim, bool (*replace)(const Atom *atom, const void *context, Dim *replacement), const void *context);
Dim dim_substitute(Dim dim, const Atom *atom, Dim replacement);

/* "input_ids[1] + 2", given a way to name the origin of a size. */
const char *dim_format(Arena *arena, Dim dim, const char *(*name_of)(const void *origin));

/* Equalities between sizes, learned while shapes are inferred. */

typedef enum {
    EQUALITY_FORCED,  /* an operator fails unless it holds */
    EQUALITY_ASSUMED, /* as by a broadcast, where one side might be 1: the fused model must check it */
} Equality;

typedef struct {
    Atom *atom;
    Dim value;
    Equality why;
} Binding;

/* Makes two sizes equal from now on by binding one atom. False if they differ, or no atom can be solved for. */
bool dim_unify(Dim a, Dim b, Equality why);
/* Binds this very atom, which is not bound yet, to a value that does not mention it. */
void dim_bind(const Atom *atom, Dim value, Equality why);
/* Has a guard check that a >= b, unless that is proved. Later proofs do not know of it. False if it cannot hold. */
bool dim_assume_at_least(Dim a, Dim b);
/* The same, but only if a >= b is proved for inputs that are not empty, caches aside. */
bool dim_expect_at_least(Dim a, Dim b);
/* Applies all bindings. A Dim made before a binding needs this before it is compared. */
Dim dim_resolve(Dim dim);

/* Bindings are a stack, since what a branch of an If forces holds inside that branch alone. */
size_t dim_binding_count(const DimPool *pool);
const Binding *dim_binding(const DimPool *pool, size_t index);
void dim_unbind_to(DimPool *pool, size_t count);

#endif
