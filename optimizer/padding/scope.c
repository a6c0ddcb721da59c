/* The contract at a model's outputs: padding is unspecified at its own place, and where a pooler picks it. */

#include "optimizer/padding/owners.h"

/* An axis of the output, or one of two that are merged into it. */
static bool runs_along_axis(Dim index)
{
    const Atom *atom = dim_atom(index);
    if (atom && (atom->kind == ATOM_DIV || atom->kind == ATOM_MOD))
        atom = dim_has_kind(atom->right, ATOM_INDEX) ? NULL : dim_atom(atom->left);
    return labelled_axis(atom, OWN_LABELS) >= 0;
}

/* An axis with a place for each query or key ends at the last key. A shorter or longer one may also start with them. */
static bool is_at_own_slot(const Scores *scores, Dim slot)
{
    Dim first_query = dim_sub(scores->key_count, scores->queries.length);
    if (runs_along_axis(dim_sub(slot, first_query)) && dim_atom(dim_sub(slot, first_query))->kind != ATOM_INDEX)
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

static bool has_place_for_each_query(const Scores *scores, const Value *output)
{
    for (int axis = 0; axis < output->type.rank; axis++)
        if (dim_equal(value_dim(output, axis), scores->queries.length) &&
            (!dim_is_constant(scores->queries.length) || (axis == 1 && output->type.rank > 2)))
            return true;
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
        if (owner.list || !(dim_is(scores->queries.batch, 1) || runs_along_axis(owner.row)))
            return SCOPE_WHOLE;
        all_picked &= !owner_varies_along((Owner){.slot = owner.slot}, OWN_LABELS, ALL_AXES);
    }
    if (all_picked && !has_place_for_each_query(scores, output))
        return scope_of_picks(needs, owners);
    return owners->count == 1 && is_at_own_slot(scores, owners->items[0].slot) ? SCOPE_BY_TOKEN : SCOPE_WHOLE;
}
