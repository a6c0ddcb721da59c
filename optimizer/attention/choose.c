#include "optimizer/attention/choose.h"

#include "optimizer/padding/padding.h"

#include <math.h>

enum { GROUP_QUERY_HEAD_MULTIPLE = 8 };

/* In a decoder, a padded query that sees no key gets other values from us than from the original. */
static bool padded_queries_matter(Rewrite *rw, MixerSearch *mixers, const Core *core, const Mask *mask)
{
    if (!mask->causal || dim_is(core->scores.queries.length, 1))
        return mask->padded_queries_differ && !(mask->causal && mask->padding.is_declared);
    if (mask->padding.source && !mask->padding.is_declared)
        return true;
    if (mask->padding.source && !mixers->is_done) {
        mixers->found = find_position_mixer(rw, core->output, &core->scores, &mask->padding);
        mixers->is_done = true;
        if (mixers->found)
            report_note(rw, "%s %s mixes padded positions into real ones, so attention keeps its mask as a bias.",
                        mixers->found->op_type, node_label(mixers->found));
    }
    return mask->padding.source && mixers->found;
}

/* A score that is replaced is lost; one that is added to is lost only beside a huge number. */
static bool fills_absorb_scores(const Addends *addends)
{
    for (size_t i = 0; i < addends->count; i++)
        if (addends->items[i].fill < 0 && addends->items[i].fill > ABSORBING_SCORE)
            return false;
    return true;
}

static void set_mask(Rewrite *rw, MixerSearch *mixers, const Mask *mask, Block *block)
{
    const Core *core = &block->core;
    bool may_have_dead_rows = core->zeroes_dead_rows && (mask->own_key_in_doubt || !mask->causal) &&
                              addends_may_be_infinite(rw, &mask->residual);
    if (may_have_dead_rows || mask->may_hide_own_key || padded_queries_matter(rw, mixers, core, mask)) {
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

bool choose_mask(Rewrite *rw, MixerSearch *mixers, const Mask *analysed, Block *block, Obstacle *obstacle)
{
    const Core *core = &block->core;
    set_mask(rw, mixers, analysed, block);
    if (block->mask.is_verbatim && !fills_absorb_scores(&core->addends))
        return obstruct(obstacle, core->anchor, "a query may see no key, and then no bias gives the same weights", "");
    if (core->gates.count && !gates_are_covered(rw, block))
        return obstruct(obstacle, core->anchor, "its scores are multiplied by something other than one constant", "");
    return true;
}

static bool suits_group_query(Block *block)
{
    const Core *core = &block->core;
    const Frame *frame = &core->scores.queries;
    /* Only recent runtimes take it without causality, but MultiHeadAttention has no cap. */
    return (block->mask.causal || core->softcap) && frame->size % GROUP_QUERY_HEAD_MULTIPLE == 0 &&
           core->value_size == frame->size &&
           read_operands(core, TAKE_GROUPS | TAKE_PAST | TAKE_FIRST_PRESENT, &block->operands) &&
           (block->operands.key.present || dim_equal(core->scores.key_count, frame->length));
}

static Lowering *find_operator(const Rewrite *rw, Block *block, Obstacle *obstacle)
{
    const Core *core = &block->core;
    bool is_standard = rw->options->target == TARGET_ONNX;
    /* ONNX Runtime's MultiHeadAttention wants both halves of a cache to have one head size. */
    unsigned multi_head_takes = core->value_size == core->scores.queries.size ? TAKE_PAST : 0;
    if (!is_standard && suits_group_query(block))
        return lower_to_group_query;
    if (!is_standard && core->softcap)
        obstruct(obstacle, core->anchor,
                 "only GroupQueryAttention caps scores, and it takes no heads or keys like these",
                 "Use --target onnx.");
    else if (!read_operands(core, is_standard ? TAKE_GROUPS | TAKE_PAST : multi_head_takes, &block->operands))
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

Lowering *choose_operator(const Rewrite *rw, Block *block, Obstacle *obstacle)
{
    Lowering *lower = find_operator(rw, block, obstacle);
    if (!lower)
        return NULL;
    block->dtype = choose_dtype(block);
    return numbers_suit(block, obstacle) ? lower : NULL;
}
