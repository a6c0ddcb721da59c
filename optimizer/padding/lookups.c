/* Owners through reads and writes at indices: a pooler's pick, and the lists by which experts take their tokens. */

#include "optimizer/mask/declared.h"
#include "optimizer/padding/owners.h"

/* The one entry of one list whose coordinates make up some addresses. */
typedef struct {
    Tracer *tracer;
    const Value *list;
    Dim entry;
    bool is_mixed;
} Listing;

/* A flat address is a sum of products, of which only some factors are data. */
static Dim as_polynomial(Tracer *tracer, const Term *term)
{
    bool is_arithmetic = term->kind == TERM_ADD || term->kind == TERM_SUB || term->kind == TERM_MUL;
    if (!is_arithmetic || !dtype_is_integer(term->dtype))
        return term_as_dim(tracer, term);
    Dim a = as_polynomial(tracer, term->operands[0]), b = as_polynomial(tracer, term->operands[1]);
    return term->kind == TERM_ADD ? dim_add(a, b) : term->kind == TERM_SUB ? dim_sub(a, b) : dim_mul(a, b);
}

static bool replace_coordinate(const Atom *atom, const void *context, Dim *replacement)
{
    Listing *listing = *(Listing *const *)context;
    const Term *term = term_of_atom(listing->tracer, atom);
    const Element *at = term && term->kind == TERM_LOAD ? &term->at : NULL;
    if (!at || !node_has_trait(at->value->producer, OP_LISTS_NONZERO) || !dim_is_constant(at->index[0]))
        return false;
    listing->is_mixed |= listing->list && (listing->list != at->value || !dim_equal(listing->entry, at->index[1]));
    listing->list = at->value;
    listing->entry = at->index[1];
    *replacement = any_element(at->value->producer->inputs[0], LISTED_LABELS).index[at->index[0].constant];
    return true;
}

/* Puts the index of the listed element in the place of its coordinates. */
static Dim with_listed_index(Listing *listing, Dim address)
{
    const Term *term = term_of_atom(listing->tracer, dim_atom(address));
    return dim_rewrite(term ? as_polynomial(listing->tracer, term) : address, replace_coordinate, &listing);
}

/* False unless the elements that a list was made from have one owner. */
static bool listed_owner(const Needs *needs, const Value *list, Owner *owner)
{
    Value *source = list->producer->inputs[0];
    const Owners *owners = owners_of(needs, source);
    if (owners->count == 1)
        *owner = owner_at(owners->items[0], OWN_LABELS, any_element(source, LISTED_LABELS).index);
    return owners->count == 1;
}

static Fate follow_listed(Needs *needs, const Listing *listing, Owner *owner)
{
    Owner listed;
    double number;
    if (listing->is_mixed)
        return FATE_READ;
    if (listed_owner(needs, listing->list, &listed) && same_owner(listed, *owner)) {
        *owner = (Owner){.slot = listing->entry, .list = listing->list};
        return FATE_PASSES;
    }
    Element source = any_element(listing->list->producer->inputs[0], LISTED_LABELS);
    return number_at_owner(needs, source, *owner, &number) && number == 0 ? FATE_SILENCED : FATE_READ;
}

static bool is_no_row(const Atom *atom, const void *batch)
{
    return atom->kind == ATOM_NUMBER || (atom->kind == ATOM_INDEX && !dim_equal(atom->left, *(const Dim *)batch));
}

static bool is_no_pooler_number(const Atom *atom, const void *context);

/* A pooler works out one position for each row. One that the caller names may well be a hidden token's. */
static bool is_pooler_position(const Needs *needs, const Term *term)
{
    const Dim *batch = &needs->scores.queries.batch;
    for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++)
        if (!is_pooler_position(needs, term->operands[i]))
            return false;
    if (term->kind != TERM_LOAD)
        return !dim_any_atom(term->integer, is_no_pooler_number, needs);
    for (int axis = 0; axis < term->at.value->type.rank; axis++)
        if (dim_any_atom(term->at.index[axis], is_no_row, batch))
            return false;
    return !term->at.value->is_input;
}

static bool is_no_pooler_number(const Atom *atom, const void *context)
{
    const Needs *needs = context;
    const Term *term = term_of_atom(&needs->tracer, atom);
    return term ? !is_pooler_position(needs, term) : is_no_row(atom, &needs->scores.queries.batch);
}

/* The mask's own count of real tokens, or the place of its first hidden one. */
static bool points_at_padding(Needs *needs, const Term *term)
{
    const Node *search = term && term->kind == TERM_LOAD ? term->at.value->producer : NULL;
    Primitive primitive = node_primitive(search);
    if (!search || !primitive || node_has_trait(search, OP_ELEMENTWISE) || search->inputs[0]->type.rank == RANK_UNKNOWN)
        return false;
    Element flag = any_element(search->inputs[0], OWN_LABELS);
    double hidden, real;
    if (!value_if_all_are(needs->rw, &needs->tracer, flag, false, &hidden) ||
        !value_if_all_are(needs->rw, &needs->tracer, flag, true, &real))
        return false;
    return primitive == PRIMITIVE_MAX ? hidden > real : hidden < real;
}

static bool zero_kind(const Atom *atom, const void *kind, Dim *replacement)
{
    *replacement = dim_of(0);
    return atom->kind == *(const AtomKind *)kind;
}

/* An address that is a row's start plus a position found at run time gets an index of its own for that position. */
static Fate pick_position(Needs *needs, Dim size, Dim *address)
{
    if (dim_any_atom(*address, is_no_pooler_number, needs))
        return FATE_READ;
    Dim known = dim_rewrite(*address, zero_kind, &(AtomKind){ATOM_NUMBER});
    Dim row_start = dim_sub(known, dim_rewrite(known, zero_kind, &(AtomKind){ATOM_INDEX}));
    if (points_at_padding(needs, term_of_atom(&needs->tracer, dim_atom(dim_sub(*address, row_start)))))
        return FATE_SELECTED;
    Dim length = dim_is(row_start, 0) ? size : dim_div(size, needs->scores.queries.batch);
    *address = dim_add(row_start, dim_index(needs->tracer.pool, PICKED_LABEL, length));
    return FATE_PASSES;
}

Fate follow_lookup(Needs *needs, const Node *node, Owner *owner)
{
    Element result = any_element(node->outputs[0], OWN_LABELS);
    Dependence data;
    Listing listing = {&needs->tracer};
    if (!read_addresses(&needs->tracer, &result, &data))
        return FATE_READ;
    for (int axis = 0; axis < node->inputs[0]->type.rank; axis++) {
        if (!(data.combined >> axis & 1) || !owner_varies_along(*owner, OWN_LABELS, 1U << axis))
            continue;
        Dim size = value_dim(node->inputs[0], axis), *address = &data.index[axis];
        *address = with_listed_index(&listing, *address);
        Fate fate = dim_has_kind(*address, ATOM_NUMBER) ? pick_position(needs, size, address) : FATE_PASSES;
        if (fate != FATE_PASSES)
            return fate;
        *address = dim_at_least(*address, dim_of(0)) ? *address : dim_mod(*address, size);
    }
    *owner = owner_at(*owner, OWN_LABELS, data.index);
    return listing.list ? follow_listed(needs, &listing, owner) : FATE_PASSES;
}

/* For each axis of the updates and of a listed source: its index, as far as that follows from the result's. */
typedef struct {
    Dim updates[MAX_RANK], listed[MAX_RANK];
} Inverse;

/* An address that is one index plus a size tells that index. */
static void invert(Dim address, Dim written, Inverse *inverse)
{
    for (int i = 0; address.symbolic && i < address.symbolic->count; i++) {
        const Atom *atom = address.symbolic->terms[i].atoms[0];
        int update = labelled_axis(atom, UPDATE_LABELS), listed = labelled_axis(atom, LISTED_LABELS);
        Dim shift = dim_sub(address, dim_of_atom(atom));
        if ((update >= 0 || listed >= 0) && !dim_has_kind(shift, ATOM_INDEX) && !dim_has_kind(shift, ATOM_NUMBER) &&
            dim_at_least(shift, dim_of(0)))
            *(update >= 0 ? &inverse->updates[update] : &inverse->listed[listed]) = dim_sub(written, shift);
    }
}

static bool is_among(const Dependence *on, int rank, Dim index)
{
    for (int axis = 0; axis < rank; axis++)
        if (!(on->combined >> axis & 1) && dim_equal(on->index[axis], index))
            return true;
    return false;
}

Fate follow_scatter(Needs *needs, const Node *node, int input, const Dependence *on, Owner *owner)
{
    Value *updates = node_input_for(node, FOR_UPDATES), *indices = node_input_for(node, FOR_INDICES);
    if (input == 0 || updates->type.rank == RANK_UNKNOWN || indices->type.rank == RANK_UNKNOWN)
        return FATE_READ;
    Element result = any_element(node->outputs[0], OWN_LABELS), update = any_element(updates, UPDATE_LABELS);
    Dependence kept = node_dependence(node, 0, node_place_for(node, FOR_UPDATES), result.index);
    bool has_tuples = node_has_trait(node, OP_INDEXES_BY_TUPLES);
    int last = indices->type.rank - 1;
    if (has_tuples && node->inputs[input] == indices &&
        owner_varies_along(*owner, OWN_LABELS, on->combined & 1U << last))
        return FATE_READ;

    Inverse inverse = {0};
    Listing listing = {&needs->tracer};
    for (int axis = 0; axis < MAX_RANK; axis++) {
        inverse.updates[axis] = kept.combined >> axis & 1 ? update.index[axis] : kept.index[axis];
        inverse.listed[axis] = dim_index(needs->tracer.pool, LISTED_LABELS + axis, dim_of(INT32_MAX));
    }
    for (int axis = 0; axis < result.value->type.rank; axis++) {
        if (has_tuples ? !dim_within(dim_of(axis), value_dim(indices, last))
                       : dim_is_constant(result.index[axis]) || is_among(&kept, updates->type.rank, result.index[axis]))
            continue;
        Element place = element_of(indices, update.index);
        if (has_tuples)
            place.index[last] = dim_of(axis);
        Dim address = term_as_dim(&needs->tracer, trace(&needs->tracer, place));
        invert(dim_without_bounds(with_listed_index(&listing, address)), result.index[axis], &inverse);
    }
    *owner = owner_at(*owner, OWN_LABELS, update.index);
    if (owner->list && (listing.is_mixed || !same_owner(*owner, (Owner){.slot = listing.entry, .list = listing.list}) ||
                        !listed_owner(needs, listing.list, owner)))
        return FATE_READ;
    *owner = owner_at(owner_at(*owner, UPDATE_LABELS, inverse.updates), LISTED_LABELS, inverse.listed);
    bool is_lost =
        owner_varies_along(*owner, UPDATE_LABELS, ALL_AXES) || owner_varies_along(*owner, LISTED_LABELS, ALL_AXES);
    return is_lost ? FATE_READ : FATE_PASSES;
}

static bool holds_length(const Value *sizes, const Atom *length)
{
    if (!sizes->type.elements || !length)
        return true;
    for (int64_t i = 0; i < type_count(&sizes->type).constant; i++)
        if (dim_mentions(dim_resolve(sizes->type.elements[i]), length))
            return true;
    return false;
}

bool length_only_shapes(const Value *sizes, const Value *list)
{
    const Atom *length = dim_atom(value_dim(list, 1));
    for (const Use *use = holds_length(sizes, length) ? sizes->uses : NULL; use; use = use->next) {
        const Node *reader = use->node;
        const Value *result = node_output(reader, 0);
        bool shapes_entries = use->index > 0 && is_layout(reader) && length && reader->inputs[0]->type.rank > 0 &&
                              dim_mentions(dim_resolve(type_count(&reader->inputs[0]->type)), length);
        if (!shapes_entries &&
            (!result || !result->type.elements || reader->output_count > 1 || !length_only_shapes(result, list)))
            return false;
    }
    return true;
}
