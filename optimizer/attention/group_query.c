/*
 * GroupQueryAttention. ONNX Runtime reads seqlens_k as the last slot in use, never as a mask, so it is always
 * total - 1 here; padding goes into the bias or, to keep the fast CUDA kernels, is ruled out by guards.
 */

#include "optimizer/attention/lower.h"
#include "optimizer/guards.h"
#include "optimizer/rotary/positions.h"

enum { ROTARY_HEAD_MULTIPLE = 16, ROTARY_PAIRS_MULTIPLE = 8, OUTPUTS = 3 };

static Dim first_slot(const Scores *scores)
{
    return dim_sub(scores->key_count, scores->queries.length);
}

/* True the first time that it is asked about these three. */
static bool is_first_time(Rewrite *rw, const char *rule, const Value *a, const Value *b)
{
    const void *key[] = {rule, a, b};
    void **seen = table_slot(&rw->masks, key, sizeof key);
    bool first = !*seen;
    *seen = rw;
    return first;
}

static void guard_right_padding(Rewrite *rw, const Block *block, Value *real)
{
    static const char rule[] = "right_padding";
    Builder *build = rw->build;
    if (!real || !block->mask.padding.source || !is_first_time(rw, rule, real, NULL))
        return;
    Value *earlier = build_slice(build, real, 1, 0, -1), *later = build_slice(build, real, 1, 1, INT64_MAX);
    guard(rw, rule, GUARD_EVERYWHERE, BUILD(build, "And", later, BUILD(build, "Not", earlier)),
          arena_printf(rw->scratch, "%s has no padding before a real token.", block->mask.padding.source->name));
}

static Value *build_differs(Builder *build, Value *a, Value *b, Value *real)
{
    return build_at_real_tokens(build, BUILD(build, "Not", BUILD(build, "Equal", a, b)), real);
}

static void guard_positions_are_slots(Rewrite *rw, const Scores *scores, Value *positions, Value *real)
{
    static const char rule[] = "slots";
    if (!is_first_time(rw, rule, positions, real))
        return;
    /* Counted back from the total, since a cache that is bound in place is longer than its past. */
    Value *total = build_size(rw->build, scores->key_count);
    Value *slots =
        BUILD(rw->build, "Add", build_range(rw->build, dim_negate(scores->queries.length), dim_of(0)), total);
    guard_rotary_positions(rw, true, build_differs(rw->build, positions, slots, real));
}

/* In a first prompt, ONNX Runtime's CPU kernel counts every row up from the first position of the first row. */
static void guard_first_prompt(Rewrite *rw, const Scores *scores, Value *positions, Value *real)
{
    static const char rule[] = "first prompt";
    Builder *build = rw->build;
    if (dim_at_least(first_slot(scores), dim_of(1)) || !is_first_time(rw, rule, positions, real))
        return;
    Value *first = build_slice(build, build_slice(build, positions, 0, 0, 1), 1, 0, 1);
    Value *counted = BUILD(build, "Add", first, build_range(build, dim_of(0), scores->queries.length));
    Value *broken = build_differs(build, positions, counted, real);
    if (!dim_is(first_slot(scores), 0)) {
        Value *past = build_size(build, first_slot(scores));
        broken = BUILD(build, "And", broken, BUILD(build, "Equal", past, build_scalar(build, DTYPE_INT64, 0)));
    }
    guard_rotary_positions(rw, false, broken);
}

/* How far each slot lies beyond its position, where positions count up. A fixed-shape export cuts its table so. */
static Dim table_shift(const Rewrite *rw, const Block *block)
{
    const Positions *positions = positions_behind(rw, block->operands.query.rotary.positions);
    return positions && positions->counts_up ? dim_sub(first_slot(&block->core.scores), dim_resolve(positions->start))
                                             : dim_of(0);
}

static bool can_rotate(Rewrite *rw, const Block *block, bool by_guards)
{
    const Operand *query = &block->operands.query, *key = &block->operands.key;
    if (!query->is_rotated || !key->is_rotated || !same_rotary(&query->rotary, &key->rotary)) {
        if (query->is_rotated || key->is_rotated)
            report_note(rw, "Rotary stays a node of its own where queries and keys are not rotated alike.");
        return false;
    }
    if (query->rotary.head_size % ROTARY_HEAD_MULTIPLE || query->rotary.pairs % ROTARY_PAIRS_MULTIPLE) {
        report_note(rw, "Rotary stays a node of its own: GroupQueryAttention turns only multiples of 16 channels.");
        return false;
    }
    if (!dim_is_constant(value_dim(query->rotary.cos, 0)) || has_row_for_each_token(rw, &query->rotary)) {
        report_note(rw, "Rotary stays a node of its own: its angles are no fixed function of the position.");
        return false;
    }
    /* The operator wants a row of the table for every slot. */
    Dim shift = table_shift(rw, block);
    if (!dim_is_constant(shift) || dim_at_least(block->core.scores.key_count,
                                                dim_add(dim_add(value_dim(query->rotary.cos, 0), shift), dim_of(1)))) {
        report_note(rw, "Rotary stays a node of its own: its table lacks a row for some slots of the cache.");
        return false;
    }
    return by_guards || rw->options->target == TARGET_BUNDLED;
}

static Value *build_table(Rewrite *rw, const Block *block, Value *table)
{
    Builder *build = rw->build;
    int64_t shift = table_shift(rw, block).constant;
    if (shift > 0)
        table = BUILD(build, "Pad", table, build_ints(build, INTS(shift, 0, 0, 0)));
    return build_cast(build, build_slice(build, table, 0, shift < 0 ? -shift : 0, INT64_MAX), block->dtype);
}

/* NULL where each token's slot is its position, as the operator assumes without them. */
static Value *position_input(Rewrite *rw, const Block *block, bool by_guards)
{
    const Scores *scores = &block->core.scores;
    Value *ids = block->operands.query.rotary.positions, *real = build_block_padding(rw, block);
    const Positions *positions = positions_behind(rw, ids);
    if (positions && positions->counts_up) {
        report_assumption(rw, "Sequences have at most %lld tokens. Otherwise the run stops.",
                          (long long)dim_add(dim_of(positions->rows), table_shift(rw, block)).constant);
        return NULL;
    }
    if (by_guards) {
        guard_positions_are_slots(rw, scores, ids, real);
        return NULL;
    }
    guard_first_prompt(rw, scores, ids, real);
    return ids;
}

static Value *build_head_sinks(Rewrite *rw, const Block *block)
{
    Value *sinks = BUILD(rw->build, "Reshape", build_sink(rw, block), build_ints(rw->build, INTS(-1)));
    return build_expand(rw->build, sinks, DIMS(dim_of(block->core.scores.queries.heads)));
}

static void advise(Rewrite *rw, const Block *block, bool has_bias)
{
    Target target = rw->options->target;
    if (!block->mask.causal)
        report_needs_onnxruntime(rw, "1.30");
    if (block->mask.window || block->core.sink.at.value)
        report_needs_onnxruntime(rw, "1.24");
    if (target != TARGET_ORT_CPU && block->dtype == DTYPE_FLOAT32 && !rw->options->dtype)
        report_note(rw, "On CUDA, ONNX Runtime leaves a float32 GroupQueryAttention to the CPU: add --dtype fp16.");
    if (target == TARGET_BUNDLED)
        report_note(rw, "For a decoder in ONNX Runtime, --target ort-cuda keeps the fast CUDA kernels, and --target "
                        "ort-cpu takes any padding.");
    else if (target == TARGET_ORT_CUDA && has_bias)
        report_note(rw, "Attention with a bias needs ONNX Runtime 1.30 on CUDA, and runs its slowest kernel there.");
    if (block->operands.key.past)
        report_assumption(rw, "ONNX Runtime stops on several new tokens after a cache in a batch of several rows; "
                              "onnx-run and --target onnx take that.");
}

Node *lower_to_group_query(Rewrite *rw, const Block *block)
{
    Builder *build = rw->build;
    const Scores *scores = &block->core.scores;
    const Rotary *rotary = &block->operands.query.rotary;
    bool by_guards = rw->options->target == TARGET_ORT_CUDA && block->mask.causal && !block->mask.residual.count &&
                     (!block->mask.padding.source || (block->frees_padding && block->mask.padding.is_declared));
    bool rotates = block->mask.causal && can_rotate(rw, block, by_guards);
    Inputs in = build_inputs(rw, block, INPUTS_PACKED | (rotates ? INPUTS_UNROTATED : 0));
    Value *bias = by_guards ? NULL : build_block_bias(rw, block, BIAS_PADDING);
    if (by_guards)
        guard_right_padding(rw, block, build_block_padding(rw, block));

    Value *total = build_cast(build, build_size(build, scores->key_count), DTYPE_INT32);
    Value *last_slot = BUILD(build, "Sub", total, build_scalar(build, DTYPE_INT32, 1));
    Value *last_slots = build_expand(build, last_slot, DIMS(scores->queries.batch));
    Value *cos = rotates ? build_table(rw, block, rotary->cos) : NULL;
    Value *sin = rotates ? build_table(rw, block, rotary->sin) : NULL;
    Value *positions = rotates ? position_input(rw, block, by_guards) : NULL;
    Value *sinks = block->core.sink.at.value ? build_head_sinks(rw, block) : NULL;
    Node *node = build_begin(build, DOMAIN_MICROSOFT, "GroupQueryAttention",
                             VALUES(in.query, in.key, in.value, in.past_key, in.past_value, last_slots, total, cos, sin,
                                    positions, bias, sinks));
    node_set_int(node, "num_heads", scores->queries.heads);
    node_set_int(node, "kv_num_heads", block->operands.kv_heads);
    node_set_float(node, "scale", (float)block->operands.scale);
    if (!block->mask.causal)
        node_set_int(node, "causal", 0);
    if (block->core.softcap)
        node_set_float(node, "softcap", (float)block->core.softcap);
    if (block->mask.window)
        node_set_int(node, "local_window_size", block->mask.window);
    if (rotates) {
        node_set_int(node, "do_rotary", 1);
        node_set_int(node, "rotary_interleaved", rotary->interleaved);
    }
    build_end(build, node, OUTPUTS); /* older runtimes insist on the cache outputs */
    advise(rw, block, bias != NULL);
    return node;
}
