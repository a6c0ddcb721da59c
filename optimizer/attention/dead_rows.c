/*
 * A query that sees no key. The original's Softmax then gives the usual weights if the mask is weak, equal ones if it
 * rounds the scores away or replaces them, and NaN or, behind a filter, zeros if it is infinite. Engines and half types
 * differ in what they round away, so the last two cases are spelled out.
 */

#include "optimizer/attention/lower.h"

#include <math.h>

enum { KEY_AXIS = 3 };

/* ONNX Runtime adds this to a padded key's score. Added to the lowest bias, it still gives a finite number. */
static const float padded_key_score = -1e30F;

/* The narrowest type in which the original adds to its scores. */
static DType sum_type(const Addends *addends)
{
    for (size_t i = 0; i < addends->count; i++)
        if (dtype_size(addends->items[i].at.value->type.dtype) < sizeof(float))
            return addends->items[i].at.value->type.dtype;
    return DTYPE_FLOAT32;
}

/* From here down the type's numbers lie at least 16 apart, and a score is lost in the sum. */
static double absorbing_score(const Addends *addends)
{
    DType dtype = sum_type(addends);
    return dtype == DTYPE_FLOAT32 ? -0x1p27 : dtype == DTYPE_FLOAT16 ? -0x1p14 : -0x1p11;
}

static bool is_weak_fill(const Addends *addends, const Addend *addend)
{
    return addend->fill && addend->fill > absorbing_score(addends);
}

static bool has_weak_fill(const Addends *addends)
{
    for (size_t i = 0; i < addends->count; i++)
        if (is_weak_fill(addends, &addends->items[i]))
            return true;
    return false;
}

/* A row whose best key is this far down has lost its scores. */
static double losing_score(const Addends *addends)
{
    return has_weak_fill(addends) ? MASKED_SCORE / 2 : fmin(absorbing_score(addends), MASKED_SCORE / 2);
}

/* Beside a weak fill, a weak sum would leave some hidden keys their scores and not others. */
bool dead_rows_can_be_kept(Rewrite *rw, const Core *core)
{
    const Addends *addends = &core->addends;
    if (core->dead_rows_differ || (core->floor && core->floor > absorbing_score(addends)))
        return false;
    for (size_t i = 0; i < addends->count && has_weak_fill(addends); i++)
        if (!addends->items[i].fill && reach_of_addends(rw, &(Addends){&addends->items[i], 1}) & REACHES_HUGE)
            return false;
    return true;
}

static bool is_lost(const Block *block, double score)
{
    return score <= losing_score(&block->core.addends);
}

/* bool [batch, 1] */
static Value *build_has_real_key(Builder *build, Value *real)
{
    return build_cast(build, build_reduce(build, "ReduceSum", build_cast(build, real, DTYPE_INT64), 1, true),
                      DTYPE_BOOL);
}

Value *build_shown_keys(Rewrite *rw, const Block *block, float *hidden_score)
{
    Builder *build = rw->build;
    Value *real = build_real_keys(rw, &block->core.scores, &block->mask.padding);
    bool is_weak = block->dead_rows == DEAD_ROWS_EMPTY && !is_lost(block, block->mask.padded_score);
    *hidden_score = is_weak ? (float)block->mask.padded_score : padded_key_score;
    if (is_weak || block->dead_rows == DEAD_ROWS_FREE)
        return real;
    return BUILD(build, "Or", real, BUILD(build, "Not", build_has_real_key(build, real)));
}

/* float32 [batch or 1, heads or 1, length or 1, keys or 1] */
static Value *build_original_bias(Rewrite *rw, const Core *core)
{
    Builder *build = rw->build;
    Value *bias =
        build_cast(build, build_addends(rw, &core->scores, &core->addends, sum_type(&core->addends)), DTYPE_FLOAT32);
    return core->floor ? BUILD(build, "Max", bias, build_scalar(build, DTYPE_FLOAT32, core->floor)) : bias;
}

static Value *build_is_above(Builder *build, Value *value, double limit)
{
    return BUILD(build, "Greater", value, build_scalar(build, DTYPE_FLOAT32, limit));
}

/* bool [batch or 1, heads or 1, length or 1, 1]: whether a query has a key whose bias is above the limit. */
static Value *build_sees_above(Rewrite *rw, const Block *block, double limit)
{
    Builder *build = rw->build;
    if (block->dead_rows == DEAD_ROWS_EMPTY)
        return build_unsqueeze(
            build, build_has_real_key(build, build_real_keys(rw, &block->core.scores, &block->mask.padding)),
            INTS(1, 2));
    return build_is_above(
        build, build_reduce(build, "ReduceMax", build_original_bias(rw, &block->core), KEY_AXIS, true), limit);
}

static Value *build_for_empty_rows(Rewrite *rw, const Block *block)
{
    Builder *build = rw->build;
    float hidden_score;
    Value *shown = build_unsqueeze(build, build_shown_keys(rw, block, &hidden_score), INTS(1, 2));
    Value *hidden = build_scalar(build, block->dtype, fmax(hidden_score, -dtype_max(block->dtype) / 2));
    return BUILD(build, "Where", shown, build_scalar(build, block->dtype, 0), hidden);
}

/* A row that has lost its scores is lifted until its best keys have 0. One that is all infinite gets 0 throughout. */
static Value *build_for_any_row(Rewrite *rw, const Block *block)
{
    Builder *build = rw->build;
    const Addends *addends = &block->core.addends;
    Value *bias = build_original_bias(rw, &block->core), *zero = build_scalar(build, DTYPE_FLOAT32, 0);
    Value *top = build_reduce(build, "ReduceMax", bias, KEY_AXIS, true), *lift = top;
    if (!bias_needs_centring(rw, addends, block->dtype))
        lift = BUILD(build, "Where", build_is_above(build, top, losing_score(addends)), zero, top);
    bias = BUILD(build, "Where", build_is_above(build, top, -INFINITY), BUILD(build, "Sub", bias, lift), zero);
    return build_cast(build, bias, block->dtype);
}

Value *build_exact_bias(Rewrite *rw, const Block *block)
{
    Value *bias = block->dead_rows == DEAD_ROWS_EMPTY ? build_for_empty_rows(rw, block) : build_for_any_row(rw, block);
    return build_whole_bias(rw->build, &block->core.scores, bias);
}

static Value *build_gated(Rewrite *rw, const Block *block, Value *tokens, double limit)
{
    return build_scaled_heads(rw->build, block, tokens,
                              build_cast(rw->build, build_sees_above(rw, block, limit), tokens->type.dtype));
}

bool blinds_dead_queries(Rewrite *rw, const Block *block)
{
    double score = block->mask.padded_score;
    if (block->dead_rows == DEAD_ROWS_EMPTY)
        return is_lost(block, score) && (score > -INFINITY || block->core.floor);
    return block->dead_rows == DEAD_ROWS_ANY &&
           (reach_of_addends(rw, &block->core.addends) & REACHES_HUGE || block->core.floor);
}

Value *build_blinded_queries(Rewrite *rw, const Block *block, Value *queries)
{
    return blinds_dead_queries(rw, block) ? build_gated(rw, block, queries, losing_score(&block->core.addends))
                                          : queries;
}

Value *build_without_dead_rows(Rewrite *rw, const Block *block, Value *results)
{
    bool may_be_infinite =
        block->dead_rows == DEAD_ROWS_EMPTY
            ? block->mask.padded_score == -INFINITY
            : block->dead_rows == DEAD_ROWS_ANY && reach_of_addends(rw, &block->core.addends) & REACHES_HIDING;
    return block->core.zeroes_dead_rows && !block->core.floor && may_be_infinite
               ? build_gated(rw, block, results, -INFINITY)
               : results;
}
