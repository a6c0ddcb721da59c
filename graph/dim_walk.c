/* Searching, rewriting and printing Dims. */

#include "graph/dim_pool.h"

#include <inttypes.h>

bool dim_any_atom(Dim dim, bool (*test)(const Atom *atom, const void *context), const void *context)
{
    for (int i = 0; dim.symbolic && i < dim.symbolic->count; i++) {
        const Monomial *term = &dim.symbolic->terms[i];
        for (int j = 0; j < MAX_DEGREE && term->atoms[j]; j++) {
            const Atom *atom = term->atoms[j];
            if (test(atom, context))
                return true;
            if (atom_is_compound(atom) &&
                (dim_any_atom(atom->left, test, context) || dim_any_atom(atom->right, test, context)))
                return true;
        }
    }
    return false;
}

static bool is_atom(const Atom *atom, const void *wanted)
{
    return atom == wanted;
}

bool dim_mentions(Dim dim, const Atom *atom)
{
    return dim_any_atom(dim, is_atom, atom);
}

static bool is_of_kind(const Atom *atom, const void *kind)
{
    return atom->kind == *(const AtomKind *)kind;
}

bool dim_has_kind(Dim dim, AtomKind kind)
{
    return dim_any_atom(dim, is_of_kind, &kind);
}

bool dim_split_linear(Dim dim, const Atom *atom, Dim *slope, Dim *rest)
{
    dim_long_division(dim, dim_of_atom(atom), slope, rest);
    return !dim_mentions(*slope, atom) && !dim_mentions(*rest, atom);
}

static Dim apply(AtomKind kind, Dim left, Dim right)
{
    switch (kind) {
    case ATOM_DIV:
        return dim_div(left, right);
    case ATOM_MOD:
        return dim_mod(left, right);
    case ATOM_BOUNDED:
        return dim_bounded(left, right);
    case ATOM_MIN:
        return dim_min(left, right);
    default:
        return dim_max(left, right);
    }
}

Dim dim_rewrite(Dim dim, bool (*replace)(const Atom *atom, const void *context, Dim *replacement), const void *context)
{
    Dim sum = dim_of(dim.constant);
    for (int i = 0; dim.symbolic && i < dim.symbolic->count; i++) {
        const Monomial *term = &dim.symbolic->terms[i];
        Dim product = dim_of(term->coefficient), factor;
        for (int j = 0; j < MAX_DEGREE && term->atoms[j]; j++) {
            const Atom *atom = term->atoms[j];
            if (!replace(atom, context, &factor))
                factor = atom_is_compound(atom) ? apply(atom->kind, dim_rewrite(atom->left, replace, context),
                                                        dim_rewrite(atom->right, replace, context))
                                                : dim_of_atom(atom);
            product = dim_mul(product, factor);
        }
        sum = dim_add(sum, product);
    }
    return sum;
}

typedef struct {
    const Atom *atom;
    Dim replacement;
} Substitution;

static bool substitute_one(const Atom *atom, const void *context, Dim *replacement)
{
    const Substitution *substitution = context;
    *replacement = substitution->replacement;
    return atom == substitution->atom;
}

Dim dim_substitute(Dim dim, const Atom *atom, Dim replacement)
{
    return dim_mentions(dim, atom) ? dim_rewrite(dim, substitute_one, &(Substitution){atom, replacement}) : dim;
}

static bool drop_bound(const Atom *atom, const void *unused, Dim *replacement)
{
    (void)unused;
    if (atom->kind == ATOM_BOUNDED)
        *replacement = dim_without_bounds(atom->left);
    return atom->kind == ATOM_BOUNDED;
}

Dim dim_without_bounds(Dim dim)
{
    return dim_has_kind(dim, ATOM_BOUNDED) ? dim_rewrite(dim, drop_bound, NULL) : dim;
}

typedef struct {
    bool (*symbol)(const Atom *atom, const void *context, int64_t *value);
    const void *context;
} Symbols;

static bool substitute_number(const Atom *atom, const void *context, Dim *replacement)
{
    const Symbols *symbols = context;
    *replacement = dim_of(0);
    return !atom_is_compound(atom) && symbols->symbol(atom, symbols->context, &replacement->constant);
}

bool dim_evaluate(Dim dim, bool (*symbol)(const Atom *atom, const void *context, int64_t *value), const void *context,
                  int64_t *result)
{
    Dim number = dim_rewrite(dim, substitute_number, &(Symbols){symbol, context});
    *result = number.constant;
    return dim_is_constant(number);
}

static const char *format_atom(Arena *arena, const Atom *atom, const char *(*name_of)(const void *origin))
{
    static const char *const functions[] = {
        [ATOM_DIV] = "div", [ATOM_MOD] = "mod", [ATOM_BOUNDED] = "bounded", [ATOM_MIN] = "min", [ATOM_MAX] = "max"};
    if (atom_is_size(atom))
        return arena_printf(arena, "%s[%d]", name_of(atom->origin), atom->axis);
    if (atom_is_compound(atom))
        return arena_printf(arena, "%s(%s, %s)", functions[atom->kind], dim_format(arena, atom->left, name_of),
                            dim_format(arena, atom->right, name_of));
    return atom->kind == ATOM_INDEX ? arena_printf(arena, "i%d", atom->axis) : "?";
}

static const char *append_term(Arena *arena, const char *text, const Monomial *term,
                               const char *(*name_of)(const void *origin))
{
    bool negative = term->coefficient < 0;
    uint64_t magnitude = negative ? 0 - (uint64_t)term->coefficient : (uint64_t)term->coefficient;
    const char *product = magnitude == 1 && term->atoms[0] ? "" : arena_printf(arena, "%" PRIu64, magnitude);
    for (int i = monomial_degree(term) - 1; i >= 0; i--)
        product = arena_printf(arena, "%s%s%s", product, product[0] ? " * " : "",
                               format_atom(arena, term->atoms[i], name_of));
    const char *sign = text[0] ? (negative ? " - " : " + ") : (negative ? "-" : "");
    return arena_printf(arena, "%s%s%s", text, sign, product);
}

const char *dim_format(Arena *arena, Dim dim, const char *(*name_of)(const void *origin))
{
    const char *text = "";
    for (int i = 0; dim.symbolic && i < dim.symbolic->count; i++)
        text = append_term(arena, text, &dim.symbolic->terms[i], name_of);
    return dim.constant || !dim.symbolic ? append_term(arena, text, &(Monomial){dim.constant}, name_of) : text;
}
