/* For each block: read its core, join its projections, analyse its mask, choose an operator, and replace it. */

#include "optimizer/attention/attention.h"

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/lower.h"
#include "optimizer/attention/projection.h"
#include "optimizer/padding/padding.h"

#include <math.h>

enum { GROUP_QUERY_HEAD_MULTIPLE = 8 };

typedef Node *Lowering(Rewrite *rw, const Block *block);

typedef struct {
    Rewrite *rw;
    FusedBlocks *fused;
    bool looked_for_mixer;
    const Node *mixer; /* of a decoder's positions */
    Dim past_length;   /* of the first block with a cache */
} AttentionPass;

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

static bool is_self_attention(Rewrite *rw, const Core *core)
{
    const Frame *frame = &core->scores.queries;
    const Value *input = projection_input(rw, core->query.value);
    if (!input || input->type.rank < 1 || input != projection_input(rw, core->key.value))
        return false;
    Dim tokens = dim_mul(frame->batch, frame->length);
    return dim_equal(type_count(&input->type), dim_mul(tokens, value_dim(input, -1))) &&
           dim_at_least(core->scores.key_count, frame->length);
}

/* In a decoder, a padded query that sees no key gets other values from us than from the original. */
static bool padded_queries_matter(AttentionPass *pass, const Core *core, const Mask *mask)
{
    if (!mask->causal || dim_is(core->scores.queries.length, 1))
        return mask->padded_queries_differ && !mask->causal;
    if (mask->padding.source && !pass->looked_for_mixer) {
        pass->mixer = find_position_mixer(pass->rw, core->output, &core->scores, &mask->padding);
        pass->looked_for_mixer = true;
        if (pass->mixer)
            report_note(pass->rw, "%s %s mixes padded positions into real ones, so attention keeps its mask as a bias.",
                        pass->mixer->op_type, node_label(pass->mixer));
    }
    return mask->padding.source && pass->mixer;
}

/* A score that is replaced is lost; one that is added to is lost only beside a huge number. */
static bool fills_absorb_scores(const Addends *addends)
{
    for (size_t i = 0; i < addends->count; i++)
        if (addends->items[i].fill < 0 && addends->items[i].fill > ABSORBING_SCORE)
            return false;
    return true;
}

static void choose_mask(AttentionPass *pass, Block *block, const Mask *mask)
{
    Rewrite *rw = pass->rw;
    const Core *core = &block->core;
    bool may_have_dead_rows = core->zeroes_dead_rows && addends_may_be_infinite(rw, &mask->residual);
    if (may_have_dead_rows || mask->may_hide_own_key || padded_queries_matter(pass, core, mask)) {
        block->mask = (Mask){.residual = core->addends, .is_verbatim = !core->has_floor};
        block->zeroes_dead_rows = core->zeroes_dead_rows && addends_may_be_infinite(rw, &core->addends);
        return;
    }
    block->mask = *mask;
    if (mask->is_weak)
        report_assumption(rw, "A mask value of %.0f or less hides a key altogether.", MASKED_SCORE);
    if (mask->padding.source || (mask->causal && mask->residual.count))
        report_assumption(
            rw, "Each real token sees at least one key. Values at padded positions are finite but unspecified.");
}

static bool suits_group_query(Block *block)
{
    const Core *core = &block->core;
    const Frame *frame = &core->scores.queries;
    return block->mask.causal && frame->size % GROUP_QUERY_HEAD_MULTIPLE == 0 && core->value_size == frame->size &&
           read_operands(core, TAKE_GROUPS | TAKE_PAST | TAKE_FIRST_PRESENT, &block->operands) &&
           (block->operands.key.present || dim_equal(core->scores.key_count, frame->length));
}

static Lowering *choose_operator(const Rewrite *rw, Block *block, Obstacle *obstacle)
{
    const Core *core = &block->core;
    bool is_standard = rw->options->target == TARGET_ONNX;
    if (!is_standard && suits_group_query(block))
        return lower_to_group_query;
    if (!is_standard && core->softcap)
        obstruct(obstacle, core->anchor, "ONNX Runtime's own operators cap scores only in causal attention",
                 "Use --target onnx.");
    else if (!read_operands(core, is_standard ? TAKE_GROUPS | TAKE_PAST : TAKE_PAST, &block->operands))
        obstruct(obstacle, core->anchor, "its operands cannot be brought into a layout of tokens and heads", "");
    else
        return is_standard ? lower_to_standard : lower_to_multi_head;
    return NULL;
}

/* Fused kernels sum in float32 anyway, so casts up from a half type are dropped. */
static DType choose_dtype(const Block *block)
{
    const Operands *operands = &block->operands;
    DType dtype = operands->value.columns.layout.source->type.dtype;
    bool all_agree = operands->query.columns.layout.source->type.dtype == dtype &&
                     operands->key.columns.layout.source->type.dtype == dtype;
    return all_agree ? dtype : block->core.output->type.dtype;
}

static bool numbers_suit(const Block *block, Obstacle *obstacle)
{
    float scale = (float)block->operands.scale;
    if (block->dtype != DTYPE_FLOAT32 && block->dtype != DTYPE_FLOAT16 && block->dtype != DTYPE_BFLOAT16)
        return obstruct(obstacle, block->core.anchor, "fused attention takes only float32, float16 and bfloat16", "");
    if (!(scale > 0) || !isfinite(scale) || !isfinite((float)block->core.softcap))
        return obstruct(obstacle, block->core.anchor, "its scale is not a positive number", "");
    return true;
}

static void record(AttentionPass *pass, const Block *block, const Mask *mask, bool self_attention, Node *node)
{
    const Scores *scores = &block->core.scores;
    BlockReport *report = block->report;
    report->became = node->op_type;
    report->outcomes[PASS_ATTENTION] = OUTCOME_DONE;
    report->heads = scores->queries.heads;
    report->kv_heads = block->operands.kv_heads;
    report->head_size = scores->queries.size;
    report->value_head_size = block->core.value_size;
    report->cache = block->operands.key.present != NULL;
    report->causal = mask->causal && (report->cache || !dim_is(scores->queries.length, 1));
    report->key_padding = mask->padding.source != NULL;
    report->bias = mask->residual.count > 0;
    report->window = mask->window;
    report->scale = (float)block->operands.scale;
    report->softcap = (float)block->core.softcap;
    if (block->operands.query.is_rotated && report->outcomes[PASS_ROTARY] == OUTCOME_ABSENT) {
        report->outcomes[PASS_ROTARY] = OUTCOME_DONE;
        report->rotary_channels = 2 * block->operands.query.rotary.pairs;
        report->rotary_interleaved = block->operands.query.rotary.interleaved;
    }
    if (block->operands.key.past && dim_is(pass->past_length, 0))
        pass->past_length = value_dim(block->operands.key.past, 2);
    bool is_encoder = self_attention && !mask->causal && dim_equal(scores->key_count, scores->queries.length);
    VECTOR_PUSH(
        pass->rw->scratch, *pass->fused,
        (FusedBlock){report, node, scores->queries.batch, scores->key_count, mask->padding, is_encoder, report->bias});
    pass->rw->changed = true;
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
static void align_cache(AttentionPass *pass, Tracer *tracer, Core *core)
{
    Rewrite *rw = pass->rw;
    Dim past_length = dim_sub(core->scores.key_count, core->scores.queries.length),
        first = dim_resolve(pass->past_length);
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

/* True if the mask, as it will be applied, hides every key whose score a gate changes. */
static bool gates_are_covered(Rewrite *rw, const Block *block)
{
    Mask gates = mask_analyse(rw, &block->core.scores, &block->core.gates, false);
    const Mask *mask = &block->mask;
    return !gates.residual.count && (!gates.causal || mask->causal) &&
           (!gates.window || (mask->window && mask->window <= gates.window)) &&
           (!gates.padding.source || (same_padding(&gates.padding, &mask->padding) &&
                                      gates.padding.assumes_binary <= mask->padding.assumes_binary));
}

static bool fuse_block(AttentionPass *pass, Tracer *tracer, Node *anchor, BlockReport *report, Obstacle *obstacle)
{
    Rewrite *rw = pass->rw;
    const Node *end = block_end(rw, anchor);
    assume_one_batch(end ? node_input(end, 1) : NULL);
    Core readings[MAX_READINGS];
    int count =
        (node_is(anchor, "Softmax") ? read_softmax_core : read_standard_core)(rw, tracer, anchor, readings, obstacle);
    if (!count)
        return false;
    Block block = {report, *choose_reading(readings, count)};
    Core *core = &block.core;
    align_cache(pass, tracer, core);
    bool self_attention = is_self_attention(rw, core);
    if (!rw->options->skip[PASS_QKV])
        join_projections(rw, report, (Value * *[]){&core->query.value, &core->key.value, &core->value.value});

    Mask mask = mask_analyse(rw, &core->scores, &core->addends, self_attention);
    choose_mask(pass, &block, &mask);
    if (block.mask.is_verbatim && !fills_absorb_scores(&core->addends))
        return obstruct(obstacle, anchor, "a query may see no key, and then no bias gives the same weights", "");
    if (core->gates.count && !gates_are_covered(rw, &block))
        return obstruct(obstacle, anchor, "its scores are multiplied by something other than one constant", "");
    Lowering *lower = choose_operator(rw, &block, obstacle);
    if (!lower)
        return false;
    block.dtype = choose_dtype(&block);
    if (!numbers_suit(&block, obstacle))
        return false;
    Node *node = lower(rw, &block);
    if (rw->build->status == OK) {
        replace_outputs(rw, &block, node);
        record(pass, &block, &mask, self_attention, node);
    }
    return true;
}

Status fuse_attention(Rewrite *rw, FusedBlocks *fused)
{
    AttentionPass pass = {rw, fused};
    FOR_EACH_NODE (node, rw->graph) {
        BlockReport *report = table_get_pointer(&rw->blocks, node);
        if (!report || rw->build->status != OK)
            continue;
        Arena *arena = arena_create_child(rw->scratch);
        Tracer tracer = tracer_create(arena, rw->model->dims, &rw->patterns);
        Obstacle obstacle;
        rewrite_at(rw, node);
        if (!fuse_block(&pass, &tracer, node, report, &obstacle))
            decline(rw, report, PASS_ATTENTION, obstacle.node, obstacle.advice, "%s", obstacle.reason);
        arena_destroy(arena);
    }
    return OK;
}
