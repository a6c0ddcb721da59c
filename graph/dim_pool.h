#ifndef GRAPH_DIM_POOL_H
#define GRAPH_DIM_POOL_H

/* Shared by the dim*.c files only. */

#include "graph/dim.h"
#include "graph/table.h"

struct DimPool {
    Arena *arena;
    Table atoms, polynomials;
    uint32_t atom_count;
    VECTOR(Binding) bindings;
};

/* One of the two must be symbolic. */
DimPool *dim_pool_of(Dim a, Dim b);
/* The interned atom for an operation that does not simplify. */
Dim dim_compound(AtomKind kind, Dim left, Dim right);
Dim dim_of_monomial(Monomial term);
int monomial_degree(const Monomial *term);

/* a = quotient * b + remainder, with every term that b's leading term divides in the quotient. */
void dim_long_division(Dim a, Dim b, Dim *quotient, Dim *remainder);

static inline bool atom_is_size(const Atom *atom)
{
    return atom->kind == ATOM_INPUT_SIZE || atom->kind == ATOM_FOUND_SIZE;
}

static inline bool atom_is_compound(const Atom *atom)
{
    return atom->kind >= ATOM_DIV;
}

#endif
