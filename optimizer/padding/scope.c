/* The contract at a model's outputs: padding is unspecified at its own place, and where a pooler picks it. */

#include "optimizer/padding/owners.h"

/* An axis of the output, or one of two that are merged into it, which then has all `extent` of its places. */
static bool runs_along_axis(Dim index, Dim extent)
{
    const Atom *atom = dim_atom(index);
    if (!atom || (atom->kind != ATOM_DIV && atom->kind != ATOM_MOD))
        return labelled_axis(atom, OWN_LABELS) >= 0;
    const Atom *merged = dim_atom(atom->left);
    return labelled_axis(merged, OWN_LABELS) >= 0 &&
           (atom->kind == ATOM_MOD ? dim_equal(atom->right, extent)
                                   : dim_equal(merged->left, dim_mul(extent, atom->right)));
}

/* An axis with a place for each query or key ends at the last key. A shorter or longer one may also start with them. */
static bool is_at_own_slot(const Scores *scores, Dim slot)
{
    Dim first_query = dim_sub(scores->key_count, scores->queries.length);
    if (runs_along_axis(dim_sub(slot, first_query), scores->queries.length) &&
        dim_atom(dim_sub(slot, first_query))->kind != ATOM_INDEX)
        return true;
    for (int i = 0; slot.symbolic && i < slot.symbolic->count; i++) {
        const Atom *place = slot.symbolic->terms[i].atoms[0];
        if (labelled_axis(place, OWN_LABELS) < 0)
            continue;
        Dim first = dim_sub(slot, dim_of_atom(place)), size = dim_resolve(place->left);
        bool is_whole = dim_equal(size, scores->queries.length) || dim_equal(size, scores->key_count);
        return dim_equal(first, dim_sub(scores->key_count, size)) ||
               (!is_whole && (dim_is(first, 0) || dim_equal(first, first_query)));
    }
    return dim_is(scores->queries.length, 1) && dim_equal(slot, first_query);
}

static bool may_count_tokens(const Atom *atom, const void *context)
{
    const Scores *scores = context;
    return atom->kind == ATOM_FOUND_SIZE || dim_mentions(dim_resolve(scores->queries.length), atom) ||
           dim_mentions(dim_resolve(scores->key_count), atom);
}

/* A pick that is spread along such an axis becomes part of real tokens' results. */
static bool may_have_token_axis(const Scores *scores, const Value *output, Dim row)
{
    for (int axis = 0; axis < output->type.rank; axis++) {
        const Dim size = value_dim(output, axis);
        if (dim_is_constant(size)
                ? dim_equal(size, scores->queries.length) && axis == 1 && output->type.rank > 2
                : labelled_axis(dim_atom(row), OWN_LABELS) != axis && dim_any_atom(size, may_count_tokens, scores))
            return true;
    }
    return false;
}

static OutputScope scope_of_picks(const Needs *needs, const Owners *owners)
{
    Dim slot = owners->items[0].slot;
    if (owners->count > 1 || !needs->padding.source->is_input)
        return SCOPE_PICKED;
    return dim_is(slot, 0)                                     ? SCOPE_FIRST
           : dim_is(dim_sub(needs->scores.key_count, slot), 1) ? SCOPE_LAST
                                                               : SCOPE_PICKED;
}

OutputScope scope_of_output(const Needs *needs, const Value *output, const Owners *owners)
{
    const Scores *scores = &needs->scores;
    bool all_picked = true;
    for (int i = 0; i < owners->count; i++) {
        Owner owner = owners->items[i];
        if (owner.list || !(dim_is(scores->queries.batch, 1) || runs_along_axis(owner.row, scores->queries.batch)))
            return SCOPE_WHOLE;
        all_picked &= !owner_varies_along((Owner){.slot = owner.slot}, OWN_LABELS, ALL_AXES);
    }
    if (all_picked && !may_have_token_axis(scores, output, owners->items[0].row))
        return scope_of_picks(needs, owners);
    return owners->count == 1 && is_at_own_slot(scores, owners->items[0].slot) ? SCOPE_BY_TOKEN : SCOPE_WHOLE;
}
