/* Follows one token's elements up the graph. The two counts may enter only as its position, past + token. */

#include "runtime/generation/splitting.h"

#include "graph/table.h"
#include "ops/attention/form.h"
#include "runtime/generation/counts.h"
#include "runtime/load.h"

#include <string.h>

/* Apart from those of the analyses that share the pool. */
enum { TOKEN_LABEL = 1000, KEY_LABEL, FIRST_AXIS_LABEL };

typedef struct {
    const Value *value;
    Dim index[MAX_RANK];
    int64_t is_last; /* on the way from logits that hold the last token alone */
} Place;

typedef struct {
    Counts counts;
    DimPool *pool;
    Dim token, key; /* an index into the new tokens, and one into all slots */
    Table seen;
    VECTOR(Place) pending;
} Proof;

static bool is_size(const Atom *atom, const void *context)
{
    (void)context;
    return atom->kind == ATOM_INPUT_SIZE || atom->kind == ATOM_FOUND_SIZE;
}

static bool varies(Dim dim)
{
    return dim_any_atom(dim, is_size, NULL);
}

static bool follows_position(const Proof *proof, Dim dim)
{
    if (proof->counts.hides_positions)
        return !varies(dim) && !dim_mentions(dim, dim_atom(proof->token));
    Dim position = dim_number(proof->pool, &proof->token);
    return !varies(dim_substitute(dim, dim_atom(proof->token), dim_sub(position, proof->counts.past)));
}

static Dim total_of(const Proof *proof)
{
    return dim_add(proof->counts.past, proof->counts.length);
}

static Dim any_index(const Proof *proof, int axis, Dim size)
{
    return dim_index(proof->pool, FIRST_AXIS_LABEL + axis, size);
}

/* Indices into channels are all alike, which keeps the places few. */
static void follow(Proof *proof, Place place)
{
    for (int axis = 0; axis < MAX_RANK; axis++) {
        if (axis >= place.value->type.rank) {
            place.index[axis] = dim_of(0);
            continue;
        }
        Dim size = counts_size(&proof->counts, place.value, axis),
            at = counts_restate(&proof->counts, place.index[axis]);
        if (place.is_last && dim_equal(size, proof->counts.length) && dim_equal(at, dim_sub(size, dim_of(1)))) {
            at = proof->token;
            place.is_last = false;
        } else if (!dim_is_constant(at) && !varies(size) && follows_position(proof, at) &&
                   !dim_mentions(at, dim_atom(proof->token))) {
            at = any_index(proof, axis, size);
        }
        place.index[axis] = at;
    }
    void **slot = table_slot(&proof->seen, &place, sizeof place);
    if (!*slot) {
        *slot = proof;
        VECTOR_PUSH(proof->seen.arena, proof->pending, place);
    }
}

/* All elements of the token. False if some other axis is as long as the run makes it. */
static bool follow_token(Proof *proof, const Value *value, int token_axis, int key_axis)
{
    Place place = {value};
    for (int axis = 0; axis < value->type.rank; axis++) {
        Dim size = counts_size(&proof->counts, value, axis);
        if (axis == token_axis && dim_equal(size, proof->counts.length))
            place.index[axis] = proof->token;
        else if (axis == key_axis && dim_equal(size, total_of(proof)))
            place.index[axis] = proof->key;
        else if (!varies(size) && (dim_is(size, 1) || (axis != token_axis && axis != key_axis)))
            place.index[axis] = any_index(proof, axis, size);
        else
            return false;
    }
    follow(proof, place);
    return value->type.rank != RANK_UNKNOWN;
}

static bool has_element(const Proof *proof, const Value *value, Dim wanted)
{
    Dim element;
    return counts_element(&proof->counts, value, (Dim[MAX_RANK]){0}, &element) && dim_equal(element, wanted);
}

/* In a row without padding. */
static bool adds_nothing(const Proof *proof, const Value *bias)
{
    const Node *spread = value_made_by(bias, "Expand");
    const Node *choice = value_made_by(spread ? spread->inputs[0] : bias, "Where");
    if (!choice)
        return false;
    const Value *condition = choice->inputs[0];
    Dim index[MAX_RANK] = {0}, holds;
    for (int axis = 0; axis < condition->type.rank; axis++)
        index[axis] = any_index(proof, axis, counts_size(&proof->counts, condition, axis));
    double added;
    return counts_element(&proof->counts, condition, index, &holds) && dim_is_constant(holds) &&
           value_scalar(choice->inputs[holds.constant ? 1 : 2], &added) && added == 0;
}

static bool follow_attention_input(Proof *proof, const Node *node, const AttentionForm *form, int input)
{
    const AttentionDescription *d = &form->description;
    const Value *value = node->inputs[input];
    int rank = value->type.rank;
    if (input == d->past_key.index || input == d->past_value.index)
        return counts_role(&proof->counts, value) && counts_role(&proof->counts, value)->role == ROLE_CACHE;
    if (input == d->query.index || input == d->key.index || input == d->value.index) {
        HeadLayout layout = input == d->query.index ? form->query_layout : form->key_layout;
        return follow_token(proof, value, layout == LAYOUT_BY_HEADS ? 2 : 1, -1);
    }
    if (input == d->lengths)
        return d->lengths_kind != LENGTHS_MASK_END_START &&
               has_element(proof, value, dim_sub(total_of(proof), dim_of(d->lengths_kind == LENGTHS_LAST_SLOT)));
    if (input == GROUP_QUERY_TOTAL_LENGTH && d->lengths_kind == LENGTHS_LAST_SLOT)
        return has_element(proof, value, total_of(proof));
    if (input == d->bias.index && proof->counts.hides_positions)
        return adds_nothing(proof, value);
    if (input == d->bias.index || input == d->mask.index)
        return follow_token(proof, value, rank - 2, rank - 1);
    return follow_token(proof, value, input == d->rotation.positions ? 1 : -1, -1);
}

static bool follow_attention(Proof *proof, const Place *place)
{
    const Node *node = place->value->producer;
    AttentionForm form;
    if (proof->counts.hides_positions && !node_is_microsoft(node, "GroupQueryAttention"))
        return false;
    if (place->value->output_index != 0 || !attention_read_form(node, proof->seen.arena, &form) ||
        form.description.keys_after != 0 || form.description.past_key.index == ABSENT ||
        !dim_equal(place->index[form.query_layout == LAYOUT_BY_HEADS ? 2 : 1], proof->token))
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !follow_attention_input(proof, node, &form, i))
            return false;
    return true;
}

/* The output's axes that an input's axis is, with the same size and index. */
static unsigned find_same_axes(const Proof *proof, const Place *place, Dim size, Dim at)
{
    unsigned axes = 0;
    for (int axis = 0; axis < place->value->type.rank; axis++)
        if (dim_equal(size, counts_size(&proof->counts, place->value, axis)) && dim_equal(at, place->index[axis]))
            axes |= 1U << axis;
    return axes;
}

static bool follow_input(Proof *proof, const Place *place, int input, unsigned *carried)
{
    const Node *node = place->value->producer;
    Place source = {node->inputs[input], .is_last = place->is_last};
    Dependence on = node_dependence(node, place->value->output_index, input, place->index);
    bool is_mapped = node->op->index_map && input == 0 && !on.combined;
    for (int axis = 0; axis < source.value->type.rank; axis++) {
        Dim size = counts_size(&proof->counts, source.value, axis);
        bool is_combined = on.combined >> axis & 1;
        source.index[axis] =
            is_combined ? any_index(proof, axis, size) : counts_restate(&proof->counts, on.index[axis]);
        if (is_mapped || !varies(size))
            continue;
        unsigned same = is_combined ? 0 : find_same_axes(proof, place, size, source.index[axis]);
        if (!same)
            return false;
        *carried |= same;
    }
    *carried |= is_mapped ? ALL_AXES : 0;
    follow(proof, source);
    return source.value->type.rank != RANK_UNKNOWN;
}

/* As Trilu does: it computes nothing, yet neither a map nor an input says which elements it takes. */
static bool chooses_by_index(const Node *node)
{
    const OpDef *op = node->op;
    return op->kind == KIND_MOVER && !op->index_map && !op->takes_any_rank && !op->formula.primitive &&
           !(op->traits & OP_ELEMENTWISE) && node_place_for(node, FOR_INDICES) < 0;
}

/* An axis of the run's length must come from an input as it is, or the operator may heed the index, as Concat does. */
static bool follow_inputs(Proof *proof, const Place *place)
{
    const Node *node = place->value->producer;
    const OpDef *op = node->op;
    if (op->traits & (OP_RANDOM | OP_CONTROL_FLOW | OP_READS_SHAPE) || chooses_by_index(node))
        return false;
    unsigned carried = 0;
    for (int i = 0; i < node->input_count && !(op->index_map && carried == ALL_AXES); i++)
        if (node->inputs[i] && !follow_input(proof, place, i, &carried))
            return false;
    for (int axis = 0; axis < place->value->type.rank; axis++)
        if (!(carried >> axis & 1) && varies(counts_size(&proof->counts, place->value, axis)))
            return false;
    return true;
}

static bool index_follows_position(const Proof *proof, const Place *place)
{
    for (int axis = 0; axis < place->value->type.rank; axis++)
        if (!follows_position(proof, place->index[axis]))
            return false;
    return true;
}

static bool input_follows_position(const Proof *proof, const Place *place)
{
    const InputRole *input = counts_role(&proof->counts, place->value);
    int rank = place->value->type.rank;
    if (input->role == ROLE_TOKENS)
        return dim_equal(place->index[1], proof->token);
    if (input->role == ROLE_POSITIONS)
        return rank > 0 && dim_equal(place->index[rank - 1], proof->token);
    if (input->role == ROLE_MASK && proof->counts.hides_positions)
        return rank <= 2;
    if (input->role == ROLE_MASK)
        return rank <= 2 ||
               (dim_equal(place->index[rank - 2], proof->token) && follows_position(proof, place->index[rank - 1]));
    return input->role == ROLE_SEGMENTS || (input->role == ROLE_DEFAULTED && index_follows_position(proof, place));
}

static bool visit(Proof *proof, const Place *place)
{
    const Value *value = place->value;
    const Node *node = value->producer;
    Dim element;
    if (counts_element(&proof->counts, value, place->index, &element))
        return follows_position(proof, element);
    if (value->is_input)
        return input_follows_position(proof, place);
    if (!node)
        return index_follows_position(proof, place);
    if (!node->op || value->type.rank == RANK_UNKNOWN)
        return false;
    if (node_is(node, "ConstantOfShape"))
        return true;
    if (node_has_guard_rule(node))
        return follow_token(proof, node->inputs[0], -1, -1);
    return node_is_attention(node) ? follow_attention(proof, place) : follow_inputs(proof, place);
}

static const char *follow_states(Proof *proof, Arena *arena)
{
    const Decoder *decoder = proof->counts.decoder;
    for (size_t i = 0; i < decoder->roles.count; i++) {
        const InputRole *input = &decoder->roles.inputs[i];
        if (input->role != ROLE_CACHE)
            continue;
        const Node *node =
            decoder->kinds[i] == CACHE_GROWING ? graph_output(proof->counts.graph, input->present)->producer : NULL;
        AttentionForm form;
        if (!node || !node_is_attention(node))
            return arena_printf(arena, "'%s' is not the growing cache of a fused attention", input->port->name);
        if (!attention_read_form(node, proof->seen.arena, &form) || !node_output(node, 0) ||
            !follow_token(proof, node->outputs[0], form.query_layout == LAYOUT_BY_HEADS ? 2 : 1, -1))
            return arena_printf(arena, "the sizes of node '%s' are not known", node_label(node));
    }
    return NULL;
}

static const char *prove(Proof *proof, Arena *arena)
{
    const char *why = follow_states(proof, arena);
    if (why)
        return why;
    const Value *logits = graph_output(proof->counts.graph, proof->counts.decoder->logits);
    Place start = {logits, .is_last = true};
    for (int axis = 0; axis < logits->type.rank; axis++) {
        Dim size = counts_size(&proof->counts, logits, axis);
        start.index[axis] = axis == logits->type.rank - 1 ? any_index(proof, axis, size) : dim_sub(size, dim_of(1));
    }
    follow(proof, start);
    for (size_t i = 0; i < proof->pending.count; i++) {
        Place place = proof->pending.items[i];
        const Node *node = place.value->producer;
        if (!visit(proof, &place))
            return arena_printf(arena, "%s '%s' may depend on %s", node ? node->op_type : "what is read of",
                                node ? node_label(node) : place.value->name,
                                proof->counts.hides_positions ? "where a token lies in its row"
                                                              : "later tokens or on the length of a run");
    }
    return NULL;
}

static const char *find_why_not(Arena *arena, const Graph *graph, const Decoder *decoder, bool packs)
{
    const InputRole *given = roles_first(&decoder->roles, ROLE_DATA);
    if (given)
        return arena_printf(arena, "its results depend on the input '%s'", given->port->name);
    if (decoder->roles.length > 0)
        return "it takes one token at a time";
    Proof proof = {.pool = graph->model->dims};
    if (!counts_open(&proof.counts, graph, decoder))
        return "the sizes of its inputs are not known to follow the text";
    proof.counts.hides_positions = packs;
    proof.token = dim_index(proof.pool, TOKEN_LABEL, proof.counts.length);
    proof.key = dim_index(proof.pool, KEY_LABEL, total_of(&proof));
    proof.seen.arena = arena_create_child(arena);
    const char *why = prove(&proof, arena);
    arena_destroy(proof.seen.arena);
    return why;
}

const char *find_why_whole(Arena *arena, const Graph *graph, const Decoder *decoder)
{
    return find_why_not(arena, graph, decoder, false);
}

const char *find_why_unpacked(Arena *arena, const Graph *graph, const Decoder *decoder)
{
    return decoder->why_whole ? decoder->why_whole : find_why_not(arena, graph, decoder, true);
}
