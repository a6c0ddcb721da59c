/* Equalities between sizes: solving for an atom, and applying what is bound. */

#include "graph/dim_pool.h"

/* A binding can bring up atoms that are bound in turn. Chains are short, but a hostile model must not hang us. */
enum { MAX_RESOLVE_ROUNDS = 64 };

static bool is_bound(const Atom *atom, const void *unused)
{
    (void)unused;
    return atom->binding != NULL;
}

static bool use_binding(const Atom *atom, const void *unused, Dim *replacement)
{
    (void)unused;
    if (atom->binding)
        *replacement = *atom->binding;
    return atom->binding != NULL;
}

Dim dim_resolve(Dim dim)
{
    for (int round = 0; dim.symbolic && round < MAX_RESOLVE_ROUNDS && dim_any_atom(dim, is_bound, NULL); round++)
        dim = dim_rewrite(dim, use_binding, NULL);
    return dim;
}

static bool raise_to_usual(const Atom *atom, const void *unused, Dim *replacement)
{
    (void)unused;
    *replacement = dim_add(dim_of_atom(atom), dim_of(atom->usual_least));
    return atom_is_size(atom);
}

static bool is_usually_at_least(Dim a, Dim b)
{
    return dim_at_least(dim_rewrite(dim_sub(a, b), raise_to_usual, NULL), dim_of(0));
}

/* B * S - B' * S = 0 says the same as B - B' = 0 unless S is 0, so that equality is only assumed. */
static Dim without_common_factors(Dim difference, Equality *why)
{
    const Monomial first = difference.symbolic->terms[0];
    Dim quotient;
    for (int i = 0; i < monomial_degree(&first); i++) {
        Dim factor = dim_of_atom(first.atoms[i]);
        if (!is_usually_at_least(factor, dim_of(1)) || !dim_divide_exactly(difference, factor, &quotient))
            continue;
        difference = quotient;
        *why = dim_at_least(factor, dim_of(1)) ? *why : EQUALITY_ASSUMED;
    }
    return dim_divide_exactly(difference, dim_of(first.coefficient), &quotient) ? quotient : difference;
}

/* a + min(a, 4) = b + 4 is meant as a = b, with a slice that gets its 4. NULL if there is no such slice. */
static const Atom *filled_slice(Dim difference, Dim *limit)
{
    for (int i = 0; difference.symbolic->count > 2 && i < difference.symbolic->count; i++) {
        const Atom *atom = difference.symbolic->terms[i].atoms[0];
        *limit = dim_is_constant(atom->left) ? atom->left : atom->right;
        if (atom->kind != ATOM_MIN || !dim_is_constant(*limit))
            continue;
        Dim rest = dim_substitute(difference, atom, *limit);
        if (rest.symbolic && !rest.constant)
            return atom;
    }
    return NULL;
}

/* Higher is better, 0 is useless. The aim is to say everything in sizes of inputs, with no subtraction. */
static int merit(const Atom *atom, Dim value, Equality why)
{
    enum { WITH_SUBTRACTION = 1, WEAKER_BOUND, INPUT_SIZE, OPERATION, FOUND_SIZE };
    /* That a size is always one number is never a fair guess: the other side is more likely to be 1. */
    if (why == EQUALITY_ASSUMED && dim_is_constant(value))
        return 0;
    bool from_inputs = !dim_has_kind(value, ATOM_FOUND_SIZE) && !dim_has_kind(value, ATOM_NUMBER);
    if (atom->kind == ATOM_FOUND_SIZE || atom->kind == ATOM_NUMBER)
        return why == EQUALITY_ASSUMED && atom->kind == ATOM_NUMBER ? 0 : FOUND_SIZE;
    if (atom_is_compound(atom))
        return from_inputs || dim_has_kind(dim_of_atom(atom), ATOM_FOUND_SIZE) ? OPERATION : 0;
    if (atom->kind != ATOM_INPUT_SIZE || !from_inputs || dim_at_least(dim_of(-1), value))
        return 0;
    if (is_usually_at_least(value, dim_of(atom->usual_least)))
        return INPUT_SIZE;
    return dim_at_least(value, dim_of(0)) ? WEAKER_BOUND : WITH_SUBTRACTION;
}

static bool solve(Dim difference, Equality why, Binding *best)
{
    int best_merit = 0;
    for (int i = 0; difference.symbolic && i < difference.symbolic->count; i++) {
        const Monomial *term = &difference.symbolic->terms[i];
        Dim slope, rest;
        if (term->atoms[1] || !dim_split_linear(difference, term->atoms[0], &slope, &rest) ||
            !(dim_is(slope, 1) || dim_is(slope, -1)))
            continue;
        Dim value = dim_is(slope, 1) ? dim_negate(rest) : rest;
        int this_merit = merit(term->atoms[0], value, why);
        if (this_merit > best_merit) {
            best_merit = this_merit;
            *best = (Binding){(Atom *)term->atoms[0], value, why};
        }
    }
    return best_merit > 0;
}

bool dim_unify(Dim a, Dim b, Equality why)
{
    Dim difference = dim_sub(dim_resolve(a), dim_resolve(b));
    if (dim_is_constant(difference))
        return difference.constant == 0;
    Binding binding;
    Equality strength = why;
    Dim limit;
    const Atom *slice = filled_slice(difference, &limit);
    if (slice) {
        difference = dim_substitute(difference, slice, limit);
        strength = EQUALITY_ASSUMED;
    }
    if (!solve(without_common_factors(difference, &strength), why, &binding))
        return false;
    dim_bind(binding.atom, binding.value, strength);
    slice = slice ? dim_atom(dim_resolve(dim_of_atom(slice))) : NULL;
    if (slice)
        dim_bind(slice, limit, EQUALITY_ASSUMED);
    return true;
}

bool dim_assume_at_least(Dim a, Dim b)
{
    Dim surplus = dim_resolve(dim_sub(a, b)), kept = dim_resolve(dim_max(surplus, dim_of(0)));
    const Atom *clamp = dim_equal(kept, surplus) ? NULL : dim_atom(kept);
    if (!clamp || clamp->kind != ATOM_MAX || dim_has_kind(surplus, ATOM_NUMBER) || dim_has_kind(surplus, ATOM_INDEX))
        return dim_equal(kept, surplus);
    dim_bind(clamp, surplus, EQUALITY_ASSUMED);
    return true;
}

bool dim_expect_at_least(Dim a, Dim b)
{
    return dim_at_least(a, b) || (is_usually_at_least(a, b) && dim_assume_at_least(a, b));
}

void dim_bind(const Atom *atom, Dim value, Equality why)
{
    DimPool *pool = atom->pool;
    Binding binding = {(Atom *)atom, value, why};
    VECTOR_PUSH(pool->arena, pool->bindings, binding);
    binding.atom->binding = arena_copy(pool->arena, &value, sizeof value);
}

size_t dim_binding_count(const DimPool *pool)
{
    return pool->bindings.count;
}

const Binding *dim_binding(const DimPool *pool, size_t index)
{
    return &pool->bindings.items[index];
}

void dim_unbind_to(DimPool *pool, size_t count)
{
    while (pool->bindings.count > count)
        pool->bindings.items[--pool->bindings.count].atom->binding = NULL;
}
