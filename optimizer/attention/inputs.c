/* The inputs that all fused operators share. */

#include "optimizer/attention/lower.h"
#include "optimizer/attention/projection.h"
#include "optimizer/guards.h"
#include "optimizer/rotary/positions.h"

#include <string.h>

/* All queries, then all keys, then all values, if one product makes just these; otherwise NULL. */
static Value *build_packed(Rewrite *rw, const Operands *operands)
{
    const Columns *parts[] = {&operands->query.columns, &operands->key.columns, &operands->value.columns};
    Columns all = {parts[0]->layout};
    if (!same_layout(&all.layout, &parts[1]->layout) || !same_layout(&all.layout, &parts[2]->layout) ||
        parts[0]->count + parts[1]->count + parts[2]->count != all.layout.width)
        return NULL;
    Arena *arena = arena_create_child(rw->scratch);
    all.items = NEW_ARRAY(arena, int64_t, (size_t)all.layout.width);
    for (size_t i = 0; i < COUNT_OF(parts); all.count += parts[i++]->count)
        memcpy(all.items + all.count, parts[i]->items, (size_t)parts[i]->count * sizeof *all.items);

    Projection projection;
    bool in_order = columns_are_run(&all, 0);
    if (!in_order && !rw->options->skip[PASS_QKV] && all.layout.inner == all.layout.width &&
        projection_ending_at(rw, all.layout.source, &projection) && projection.width == all.count) {
        all.layout.source = build_reordered(rw, &projection, all.items, all.count);
        in_order = true;
    }
    arena_destroy(arena);
    return in_order ? build_tokens(rw->build, &all.layout) : NULL;
}

static Value *finish_operand(Rewrite *rw, const Block *block, const Operand *operand, Value *tokens, unsigned options)
{
    if (!operand->is_rotated || options & INPUTS_UNROTATED)
        return build_cast(rw->build, tokens, block->dtype);
    if (dtype_size(block->dtype) > dtype_size(tokens->type.dtype))
        tokens = build_cast(rw->build, tokens, block->dtype);
    return build_cast(rw->build, build_rotary(rw, &operand->rotary, tokens), block->dtype);
}

static Value *build_past(Rewrite *rw, const Block *block, const Operand *operand)
{
    if (!operand->past)
        return NULL;
    guards_note_cache(rw, operand->past);
    return build_cast(rw->build, operand->past, block->dtype);
}

/* Only a causal block may ignore what stands at padded positions: elsewhere their values can still count. */
static void note_positions(Rewrite *rw, const Block *block, const Operand *operand)
{
    Positions *positions = operand->is_rotated ? positions_behind(rw, operand->rotary.positions) : NULL;
    if (positions)
        positions_note_block(positions, block->mask.causal ? build_block_padding(rw, block) : NULL);
}

Value *build_scaled_heads(Builder *build, const Block *block, Value *tokens, Value *factors)
{
    const Type type = tokens->type;
    if (build->status != OK)
        return tokens;
    if (dim_is(value_dim(factors, 1), 1))
        return BUILD(build, "Mul", tokens,
                     build_reshape(build, factors, DIMS(value_dim(factors, 0), value_dim(factors, 2), dim_of(1))));
    factors = build_transpose(build, build_in_head_order(build, block, factors), INTS(0, 2, 1, 3));
    Dim heads = dim_of(block->core.scores.queries.heads);
    tokens = build_reshape(build, tokens,
                           DIMS(value_dim(tokens, 0), value_dim(tokens, 1), heads, dim_div(type.dims[2], heads)));
    return build_reshape(build, BUILD(build, "Mul", tokens, factors), type.rank, type.dims);
}

Value *build_with_gates(Rewrite *rw, const Block *block, const Gates *gates, Value *tokens)
{
    for (size_t i = 0; tokens && i < gates->count; i++) {
        Value *factors = build_gate(rw, &block->core.scores, gates->items[i], tokens->type.dtype);
        if (gates == &block->core.on_values)
            factors = build_transpose(rw->build, factors, INTS(0, 1, 3, 2));
        tokens = build_scaled_heads(rw->build, block, tokens, factors);
    }
    return tokens;
}

Value *build_sink(Rewrite *rw, const Block *block)
{
    Addend sink = block->core.sink;
    return build_in_head_order(rw->build, block,
                               build_addends(rw, &block->core.scores, &(Addends){&sink, 1}, block->dtype));
}

Inputs build_inputs(Rewrite *rw, const Block *block, unsigned options)
{
    const Operand *operands[] = {&block->operands.query, &block->operands.key, &block->operands.value};
    Value *packed = build_packed(rw, &block->operands), *tokens[COUNT_OF(operands)] = {0};
    bool rotates_here = (operands[0]->is_rotated || operands[1]->is_rotated) && !(options & INPUTS_UNROTATED);
    if (packed && options & INPUTS_PACKED && !rotates_here && !block->core.on_queries.count &&
        !blinds_dead_queries(rw, block)) {
        tokens[0] = packed;
    } else if (packed) {
        const Node *split =
            build_split(rw->build, packed,
                        INTS(operands[0]->columns.count, operands[1]->columns.count, operands[2]->columns.count));
        memcpy(tokens, split->outputs, sizeof tokens);
    } else {
        for (size_t i = 0; i < COUNT_OF(operands); i++)
            tokens[i] = build_columns(rw->build, &operands[i]->columns);
    }
    for (size_t i = 0; i < COUNT_OF(operands); i++) {
        note_positions(rw, block, operands[i]);
        if (tokens[i])
            tokens[i] = finish_operand(rw, block, operands[i], tokens[i], options);
    }
    Value *queries = build_with_gates(rw, block, &block->core.on_queries, tokens[0]);
    Inputs inputs = {build_blinded_queries(rw, block, queries), tokens[1],
                     build_with_gates(rw, block, &block->core.on_values, tokens[2])};
    inputs.past_key = build_past(rw, block, operands[1]);
    inputs.past_value = build_past(rw, block, operands[2]);
    return inputs;
}

Value *build_in_head_order(Builder *build, const Block *block, Value *by_head)
{
    if (!block->operands.heads_moved || dim_is(value_dim(by_head, 1), 1))
        return by_head;
    Value *order = build_ints(build, (int)block->core.scores.queries.heads, block->operands.head_order);
    return build_on_axis(build, "Gather", 1, VALUES(by_head, order));
}

Value *build_block_bias(Rewrite *rw, const Block *block, unsigned parts)
{
    Value *bias = NULL;
    if (block->dead_rows == DEAD_ROWS_FREE)
        bias = build_bias(rw, &block->core.scores, &block->mask,
                          parts | (block->core.sink.at.value ? BIAS_UNCENTRED : 0), block->dtype);
    else if (block->dead_rows == DEAD_ROWS_ANY || parts & BIAS_PADDING)
        bias = build_exact_bias(rw, block);
    return bias ? build_in_head_order(rw->build, block, bias) : NULL;
}

Value *build_block_padding(Rewrite *rw, const Block *block)
{
    return block->frees_padding ? build_real_keys(rw, &block->core.scores, &block->mask.padding) : NULL;
}
