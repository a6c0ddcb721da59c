#include "optimizer/attention/read.h"

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/operands.h"
#include "optimizer/attention/projection.h"

enum { MAX_ANCESTORS = 4096 };

/* The right reading is the one under which the queries come straight from a list of tokens. */
static const Core *choose_reading(const Core *readings, int count)
{
    Operands operands;
    for (int i = 0; i + 1 < count; i++)
        if (read_operands(&readings[i], 0, &operands) && !operands.query.columns.layout.length_first &&
            operands.query.columns.layout.inner == operands.query.columns.layout.width)
            return &readings[i];
    return &readings[count > 1 && readings[count - 2].scores.queries.group_size == 1 ? count - 2 : count - 1];
}

static const Value *projection_input(Rewrite *rw, Value *operand)
{
    Value *result = nearest_projected(rw, operand);
    Projection projection;
    if (result && projection_ending_at(rw, result, &projection))
        return projection.input;
    return result ? result->producer->inputs[0] : NULL;
}

static bool holds_tokens(const Value *value, const Frame *frame)
{
    Dim tokens = dim_mul(frame->batch, frame->length);
    return value->type.rank >= 1 && (dim_equal(type_count(&value->type), tokens) ||
                                     dim_equal(type_count(&value->type), dim_mul(tokens, value_dim(value, -1))));
}

static bool attends(const Rewrite *rw, const Node *node)
{
    return node_kind(node) == KIND_ATTENTION || (is_product(node) && !is_weight_product(rw->flow, node));
}

/* Marks what a value is made from, short of any attention. True if that meets tokens with another's mark. */
static bool mark_ancestors(Rewrite *rw, const Frame *frame, const Value *start, Table *marks)
{
    VECTOR(const Value *) found = {0};
    VECTOR_PUSH(marks->arena, found, start);
    for (size_t next = 0; next < found.count && next < MAX_ANCESTORS; next++) {
        const Value *value = found.items[next];
        const Node *node = value->producer;
        void **mark = table_slot_pointer(marks, value);
        if (*mark && *mark != start && (value->is_input || is_activation(rw->flow, value)) &&
            holds_tokens(value, frame))
            return true;
        bool goes_on = *mark != start && node && !attends(rw, node) && !node_has_trait(node, OP_READS_SHAPE);
        *mark = (void *)start;
        for (int i = 0; goes_on && i < node->input_count; i++)
            if (node->inputs[i] && !node->inputs[i]->type.constant)
                VECTOR_PUSH(marks->arena, found, node->inputs[i]);
    }
    return false;
}

static bool is_cache_length(Dim size)
{
    enum { CACHE_RANK = 4 };
    const Atom *atom = dim_atom(size);
    return atom && atom->kind == ATOM_INPUT_SIZE && ((const Value *)atom->origin)->type.rank >= CACHE_RANK;
}

/* Latent attention, and layers that share their keys, project the two from different values of one stream. */
static bool share_a_stream(Rewrite *rw, const Core *core)
{
    Dim past_length = dim_sub(core->scores.key_count, core->scores.queries.length);
    if (!dim_is(past_length, 0) && !is_cache_length(past_length))
        return false;
    Table marks = {arena_create_child(rw->scratch)};
    mark_ancestors(rw, &core->scores.queries, core->key.value, &marks);
    bool meet =
        core->query.value == core->key.value || mark_ancestors(rw, &core->scores.queries, core->query.value, &marks);
    arena_destroy(marks.arena);
    return meet;
}

bool is_self_attention(Rewrite *rw, const Core *core)
{
    const Value *input = projection_input(rw, core->query.value);
    if (input && input == projection_input(rw, core->key.value))
        return holds_tokens(input, &core->scores.queries) &&
               dim_at_least(core->scores.key_count, core->scores.queries.length);
    return share_a_stream(rw, core);
}

/* The first size of an input that stands in a product of sizes. */
static const Atom *batch_in(Dim product)
{
    for (int i = 0; product.symbolic && i < MAX_DEGREE; i++) {
        const Atom *atom = product.symbolic->terms[0].atoms[i];
        if (atom && atom->kind == ATOM_INPUT_SIZE && atom->axis == 0)
            return atom;
    }
    return NULL;
}

/* Cross-attention reshapes the encoder's states to the decoder's batch, and leaves the number of heads to -1. */
static void assume_one_batch(const Value *operand)
{
    for (int axis = 0; operand && axis < operand->type.rank; axis++) {
        const Atom *quotient = dim_atom(value_dim(operand, axis));
        const Atom *given = quotient && quotient->kind == ATOM_DIV ? batch_in(quotient->left) : NULL;
        const Atom *wanted = given ? batch_in(quotient->right) : NULL;
        if (wanted && wanted != given)
            dim_bind(given, dim_of_atom(wanted), EQUALITY_ASSUMED);
    }
}

static bool mask_is_understood(Rewrite *rw, const Core *core)
{
    return !mask_analyse(rw, &core->scores, &core->addends, is_self_attention(rw, core)).residual.count;
}

/*
 * Where each layer slices one mask to its own length, nothing forces the layers' caches to be equally long. Assume
 * that they are, which a guard will check, if only then this layer's mask makes sense.
 */
static void align_cache(Rewrite *rw, Tracer *tracer, Dim first, Core *core)
{
    Dim past_length = dim_sub(core->scores.key_count, core->scores.queries.length);
    const Atom *own = dim_atom(past_length);
    if (!own || own->kind != ATOM_INPUT_SIZE || !dim_atom(first) || dim_equal(first, past_length) ||
        !node_is(core->anchor, "Softmax") || mask_is_understood(rw, core))
        return;
    size_t before = dim_binding_count(rw->model->dims);
    dim_bind(own, first, EQUALITY_ASSUMED);
    Core readings[MAX_READINGS];
    Obstacle obstacle;
    int count = read_softmax_core(rw, tracer, core->anchor, readings, &obstacle);
    if (count && mask_is_understood(rw, choose_reading(readings, count)))
        *core = *choose_reading(readings, count);
    else
        dim_unbind_to(rw->model->dims, before);
}

bool read_core(Rewrite *rw, Tracer *tracer, Node *anchor, Dim *past_length, Core *core, Obstacle *obstacle)
{
    const Node *end = block_end(rw, anchor);
    assume_one_batch(end ? node_input(end, 1) : NULL);
    Core readings[MAX_READINGS];
    int count =
        (node_is(anchor, "Softmax") ? read_softmax_core : read_standard_core)(rw, tracer, anchor, readings, obstacle);
    if (!count)
        return false;
    *core = *choose_reading(readings, count);
    align_cache(rw, tracer, dim_resolve(*past_length), core);
    Dim own_past = dim_sub(core->scores.key_count, core->scores.queries.length);
    if (dim_is(*past_length, 0) && is_cache_length(own_past))
        *past_length = own_past;
    return true;
}
