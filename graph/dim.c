/* Polynomial arithmetic in normal form. */

#include "graph/dim_pool.h"

#include <string.h>

/* Beyond these an expression becomes a number that nothing is known about, so no model can make it grow for ever. */
enum { MAX_TERMS = 24, MAX_ATOM_WEIGHT = 128 };

/* A polynomial being built, its terms in falling graded lexicographic order. */
typedef struct {
    DimPool *pool;
    int64_t constant;
    int count;
    bool overflow;
    Monomial terms[MAX_TERMS];
} Sum;

DimPool *dim_pool_create(Arena *arena)
{
    DimPool *pool = NEW(arena, DimPool);
    pool->arena = pool->atoms.arena = pool->polynomials.arena = arena;
    return pool;
}

DimPool *dim_pool_of(Dim a, Dim b)
{
    return (a.symbolic ? a : b).symbolic->terms[0].atoms[0]->pool; // NOLINT(clang-analyzer-core.NullDereference)
}

static int dim_weight(Dim dim)
{
    int weight = 0;
    for (int i = 0; dim.symbolic && i < dim.symbolic->count; i++)
        for (int j = 0; j < monomial_degree(&dim.symbolic->terms[i]); j++)
            weight += dim.symbolic->terms[i].atoms[j]->weight;
    return weight;
}

static Dim intern_atom(DimPool *pool, Atom identity)
{
    void **slot = table_slot(&pool->atoms, &identity, offsetof(Atom, pool));
    if (!*slot) {
        identity.pool = pool;
        identity.id = pool->atom_count++;
        identity.weight = 1 + dim_weight(identity.left) + dim_weight(identity.right);
        *slot = arena_copy(pool->arena, &identity, sizeof identity);
    }
    return dim_of_atom(*slot);
}

Dim dim_input_size(DimPool *pool, const void *input, int axis, int64_t usual_least)
{
    return intern_atom(pool,
                       (Atom){.kind = ATOM_INPUT_SIZE, .origin = input, .axis = axis, .usual_least = usual_least});
}

Dim dim_found_size(DimPool *pool, const void *value, int axis)
{
    return intern_atom(pool, (Atom){.kind = ATOM_FOUND_SIZE, .origin = value, .axis = axis});
}

Dim dim_number(DimPool *pool, const void *origin)
{
    return intern_atom(pool, (Atom){.kind = ATOM_NUMBER, .origin = origin});
}

Dim dim_index(DimPool *pool, int label, Dim size)
{
    return dim_is(size, 1) ? dim_of(0) : intern_atom(pool, (Atom){.kind = ATOM_INDEX, .axis = label, .left = size});
}

static Dim unknown_number(DimPool *pool)
{
    return dim_number(pool, NEW(pool->arena, char));
}

Dim dim_compound(AtomKind kind, Dim left, Dim right)
{
    DimPool *pool = dim_pool_of(left, right);
    if (dim_weight(left) + dim_weight(right) > MAX_ATOM_WEIGHT)
        return unknown_number(pool);
    return intern_atom(pool, (Atom){.kind = kind, .left = left, .right = right});
}

int monomial_degree(const Monomial *term)
{
    int degree = 0;
    while (degree < MAX_DEGREE && term->atoms[degree])
        degree++;
    return degree;
}

static int compare_monomials(const Monomial *a, const Monomial *b)
{
    int degree = monomial_degree(a), difference = degree - monomial_degree(b);
    for (int i = 0; !difference && i < degree; i++)
        if (a->atoms[i] != b->atoms[i])
            difference = a->atoms[i]->id > b->atoms[i]->id ? 1 : -1;
    return difference;
}

static void sum_begin(Sum *sum, DimPool *pool)
{
    sum->pool = pool;
    sum->constant = sum->count = 0;
    sum->overflow = false;
}

static void sum_add_term(Sum *sum, Monomial term)
{
    if (!term.coefficient)
        return;
    if (!term.atoms[0]) {
        sum->overflow |= __builtin_add_overflow(sum->constant, term.coefficient, &sum->constant);
        return;
    }
    int at = 0;
    while (at < sum->count && compare_monomials(&sum->terms[at], &term) > 0)
        at++;
    Monomial *slot = &sum->terms[at];
    if (at < sum->count && compare_monomials(slot, &term) == 0) {
        sum->overflow |= __builtin_add_overflow(slot->coefficient, term.coefficient, &slot->coefficient);
        if (!slot->coefficient)
            memmove(slot, slot + 1, (size_t)(--sum->count - at) * sizeof *slot);
    } else if (sum->count < MAX_TERMS) {
        memmove(slot + 1, slot, (size_t)(sum->count++ - at) * sizeof *slot);
        *slot = term;
    } else {
        sum->overflow = true;
    }
}

static void sum_add_product(Sum *sum, const Monomial *a, const Monomial *b)
{
    Monomial product = {0};
    int a_degree = monomial_degree(a), b_degree = monomial_degree(b);
    if (a_degree + b_degree > MAX_DEGREE ||
        __builtin_mul_overflow(a->coefficient, b->coefficient, &product.coefficient)) {
        sum->overflow |= a->coefficient && b->coefficient;
        return;
    }
    for (int i = 0, j = 0; i + j < a_degree + b_degree;) {
        bool from_a = j == b_degree || (i < a_degree && a->atoms[i]->id > b->atoms[j]->id);
        product.atoms[i + j] = from_a ? a->atoms[i] : b->atoms[j];
        *(from_a ? &i : &j) += 1;
    }
    sum_add_term(sum, product);
}

static void sum_add_multiple(Sum *sum, Dim dim, const Monomial *factor)
{
    sum_add_product(sum, &(Monomial){dim.constant}, factor);
    for (int i = 0; dim.symbolic && i < dim.symbolic->count; i++)
        sum_add_product(sum, &dim.symbolic->terms[i], factor);
}

static Dim sum_end(const Sum *sum)
{
    if (sum->overflow)
        return unknown_number(sum->pool);
    if (!sum->count)
        return dim_of(sum->constant);
    size_t size = (size_t)sum->count * sizeof(Monomial);
    void **slot = table_slot(&sum->pool->polynomials, sum->terms, size);
    if (!*slot) {
        Polynomial *polynomial = arena_alloc(sum->pool->arena, 1, sizeof *polynomial + size);
        polynomial->count = sum->count;
        memcpy(polynomial->terms, sum->terms, size);
        *slot = polynomial;
    }
    return (Dim){sum->constant, *slot};
}

Dim dim_of_monomial(Monomial term)
{
    if (!term.atoms[0])
        return dim_of(term.coefficient);
    Sum sum;
    sum_begin(&sum, term.atoms[0]->pool);
    sum_add_term(&sum, term);
    return sum_end(&sum);
}

Dim dim_of_atom(const Atom *atom)
{
    return dim_of_monomial((Monomial){1, {atom}});
}

const Atom *dim_atom(Dim dim)
{
    if (dim.constant || !dim.symbolic || dim.symbolic->count != 1)
        return NULL;
    const Monomial *term = &dim.symbolic->terms[0];
    return term->coefficient == 1 && !term->atoms[1] ? term->atoms[0] : NULL;
}

static Dim add_multiple(Dim a, Dim b, int sign)
{
    int64_t constant;
    bool overflow = sign > 0 ? __builtin_add_overflow(a.constant, b.constant, &constant)
                             : __builtin_sub_overflow(a.constant, b.constant, &constant);
    if (!a.symbolic && !b.symbolic)
        return dim_of(!overflow ? constant : a.constant < 0 ? INT64_MIN : INT64_MAX);
    if (!b.symbolic && !overflow)
        return (Dim){constant, a.symbolic};
    Sum sum;
    sum_begin(&sum, dim_pool_of(a, b));
    sum_add_multiple(&sum, a, &(Monomial){1});
    sum_add_multiple(&sum, b, &(Monomial){sign});
    return sum_end(&sum);
}

Dim dim_add(Dim a, Dim b)
{
    return a.symbolic ? add_multiple(a, b, 1) : add_multiple(b, a, 1);
}

Dim dim_sub(Dim a, Dim b)
{
    return add_multiple(a, b, -1);
}

Dim dim_negate(Dim a)
{
    return dim_sub(dim_of(0), a);
}

Dim dim_mul(Dim a, Dim b)
{
    if (!a.symbolic && !b.symbolic) {
        int64_t product;
        if (__builtin_mul_overflow(a.constant, b.constant, &product))
            product = (a.constant < 0) != (b.constant < 0) ? INT64_MIN : INT64_MAX;
        return dim_of(product);
    }
    if (dim_is(a, 1) || dim_is(b, 1))
        return dim_is(a, 1) ? b : a;
    Sum sum;
    sum_begin(&sum, dim_pool_of(a, b));
    sum_add_multiple(&sum, a, &(Monomial){b.constant});
    for (int i = 0; b.symbolic && i < b.symbolic->count; i++)
        sum_add_multiple(&sum, a, &b.symbolic->terms[i]);
    return sum_end(&sum);
}

Dim dim_product(int count, const Dim *factors)
{
    Dim product = dim_of(1);
    for (int i = 0; i < count; i++)
        product = dim_mul(product, factors[i]);
    return product;
}

static bool divide_monomial(const Monomial *a, const Monomial *b, Monomial *quotient)
{
    if (!b->coefficient || a->coefficient == INT64_MIN || a->coefficient % b->coefficient)
        return false;
    *quotient = (Monomial){a->coefficient / b->coefficient};
    int matched = 0, kept = 0, b_degree = monomial_degree(b);
    for (int i = 0; i < monomial_degree(a); i++) {
        if (matched < b_degree && a->atoms[i] == b->atoms[matched])
            matched++;
        else
            quotient->atoms[kept++] = a->atoms[i];
    }
    return matched == b_degree;
}

static bool find_divisible_term(Dim a, const Monomial *divisor, Monomial *quotient)
{
    for (int i = 0; a.symbolic && i < a.symbolic->count; i++)
        if (divide_monomial(&a.symbolic->terms[i], divisor, quotient))
            return true;
    return a.constant && divide_monomial(&(Monomial){a.constant}, divisor, quotient);
}

void dim_long_division(Dim a, Dim b, Dim *quotient, Dim *remainder)
{
    Monomial leading = b.symbolic ? b.symbolic->terms[0] : (Monomial){b.constant}, step;
    *quotient = dim_of(0);
    *remainder = a;
    for (int i = 0; i <= MAX_TERMS && find_divisible_term(*remainder, &leading, &step); i++) {
        *quotient = dim_add(*quotient, dim_of_monomial(step));
        *remainder = dim_sub(*remainder, dim_mul(dim_of_monomial(step), b));
    }
}

bool dim_divide_exactly(Dim a, Dim b, Dim *quotient)
{
    Dim remainder;
    dim_long_division(a, b, quotient, &remainder);
    return !dim_is(b, 0) && dim_is(remainder, 0);
}
