#include "optimizer/attention/choose.h"

#include "optimizer/attention/attention.h"

#include <math.h>

enum { GROUP_QUERY_HEAD_MULTIPLE = 8 };

static DeadRows choose_dead_rows(const Rewrite *rw, const Finding *finding, const Core *core, const Mask *mask)
{
    bool is_banded = mask->window || (mask->causal && !dim_is(core->scores.queries.length, 1));
    bool is_proved = same_padding(&finding->padding, &mask->padding) && !finding->reader.node;
    /* An encoder that keeps its padding gains nothing by changing it. */
    bool stays = rw->options->skip[PASS_PADDING] || (mask->padded_queries_differ && !removes_padding(rw->options));
    if (!core->addends.count)
        return DEAD_ROWS_FREE;
    if (!finding->may_see_no_key && (!mask->padding.source || (is_proved && (mask->causal || !stays))))
        return DEAD_ROWS_FREE;
    return mask->padding.source && !is_banded && !mask->residual.count && !isnan(mask->padded_score) ? DEAD_ROWS_EMPTY
                                                                                                     : DEAD_ROWS_ANY;
}

static void report_mask(Rewrite *rw, const Finding *finding, const Mask *mask, const Block *block)
{
    const Reader *reader = &finding->reader;
    if (block->dead_rows == DEAD_ROWS_FREE && mask->is_weak)
        report_assumption(rw, "A mask value of %.0f or less hides a key altogether.", MASKED_SCORE);
    if (block->frees_padding && mask->padding.is_declared)
        report_assumption(rw, "Values at padded positions are finite but unspecified.");
    if (block->dead_rows == DEAD_ROWS_ANY && mask->causal && reader->node)
        report_note(rw, "Causal attention keeps its whole mask as a bias because of %s %s: %s.", reader->node->op_type,
                    node_label(reader->node), reader_reason(reader));
}

/* A sink takes the weight of a query that sees no key, so the mask's own bias is right for every query. */
static Mask mask_beside_sink(const Core *core, const Mask *analysed, bool frees_padding)
{
    if (analysed->padded_queries_differ && !frees_padding)
        return (Mask){.residual = core->addends};
    Mask mask = *analysed;
    if (mask.shift != 0)
        mask.residual = core->addends;
    mask.both_sides = (Window){0};
    return mask;
}

bool choose_mask(Rewrite *rw, const Finding *finding, const Mask *analysed, Block *block, Obstacle *obstacle)
{
    const Core *core = &block->core;
    block->dead_rows = choose_dead_rows(rw, finding, core, analysed);
    block->frees_padding = block->dead_rows == DEAD_ROWS_FREE && analysed->padding.source && finding->is_self_attention;
    block->mask = block->dead_rows == DEAD_ROWS_ANY ? (Mask){.residual = core->addends} : *analysed;
    if (core->sink.at.value) {
        block->dead_rows = DEAD_ROWS_FREE;
        block->mask = mask_beside_sink(core, analysed, block->frees_padding);
    }
    if (block->dead_rows != DEAD_ROWS_FREE && !dead_rows_can_be_kept(rw, core))
        return obstruct(obstacle, core->anchor, "a query may see no key, and then no bias gives the same weights", "");
    report_mask(rw, finding, analysed, block);
    return true;
}

static bool suits_group_query(Block *block)
{
    const Core *core = &block->core;
    const Frame *frame = &core->scores.queries;
    /* Only recent runtimes take it without causality, but MultiHeadAttention has no cap. */
    return (block->mask.causal || core->softcap) && frame->size % GROUP_QUERY_HEAD_MULTIPLE == 0 &&
           core->value_size == frame->size && !core->on_values.count &&
           (!core->sink.at.value || sink_is_by_head(core)) &&
           read_operands(core, TAKE_GROUPS | TAKE_PAST | TAKE_FIRST_PRESENT, &block->operands) &&
           (block->operands.key.present || dim_equal(core->scores.key_count, frame->length));
}

static OperatorWriter *find_operator(const Rewrite *rw, Block *block, Obstacle *obstacle)
{
    const Core *core = &block->core;
    bool is_standard = rw->options->target == TARGET_ONNX;
    unsigned takes = is_standard && !core->on_values.count ? TAKE_GROUPS : 0;
    /* ONNX Runtime's MultiHeadAttention wants both halves of a cache to have one head size. */
    if ((is_standard || core->value_size == core->scores.queries.size) && !core->on_values.count &&
        !core->sink.at.value)
        takes |= TAKE_PAST;
    if (!is_standard && suits_group_query(block))
        return lower_to_group_query;
    if (!is_standard && core->softcap)
        obstruct(obstacle, core->anchor,
                 "only GroupQueryAttention caps scores, and it takes no heads or keys like these",
                 "Use --target onnx.");
    else if (!read_operands(core, takes, &block->operands))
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

OperatorWriter *choose_operator(const Rewrite *rw, Block *block, Obstacle *obstacle)
{
    OperatorWriter *lower = find_operator(rw, block, obstacle);
    if (!lower)
        return NULL;
    block->dtype = choose_dtype(block);
    return numbers_suit(block, obstacle) ? lower : NULL;
}
