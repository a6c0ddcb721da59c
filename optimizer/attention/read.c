#include "optimizer/attention/read.h"

#include "optimizer/attention/operands.h"
#include "optimizer/attention/projection.h"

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

bool is_self_attention(Rewrite *rw, const Core *core)
{
    const Frame *frame = &core->scores.queries;
    const Value *input = projection_input(rw, core->query.value);
    if (!input || input->type.rank < 1 || input != projection_input(rw, core->key.value))
        return false;
    Dim tokens = dim_mul(frame->batch, frame->length);
    return dim_equal(type_count(&input->type), dim_mul(tokens, value_dim(input, -1))) &&
           dim_at_least(core->scores.key_count, frame->length);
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

bool read_core(Rewrite *rw, Tracer *tracer, Node *anchor, Dim past_length, Core *core, Obstacle *obstacle)
{
    const Node *end = block_end(rw, anchor);
    assume_one_batch(end ? node_input(end, 1) : NULL);
    Core readings[MAX_READINGS];
    int count =
        (node_is(anchor, "Softmax") ? read_softmax_core : read_standard_core)(rw, tracer, anchor, readings, obstacle);
    if (!count)
        return false;
    *core = *choose_reading(readings, count);
    align_cache(rw, tracer, dim_resolve(past_length), core);
    return true;
}
