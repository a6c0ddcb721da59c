#include "optimizer/rotary/positions.h"

#include "optimizer/guards.h"
#include "optimizer/mask/mask.h"

#include <inttypes.h>

static Value *build_positions(Builder *build, const Position *position, Dim batch, Dim length)
{
    Dim end = dim_add(position->start, length);
    if (!position->given)
        return build_expand(build, build_range(build, position->start, end), DIMS(batch, length));
    Dim given_rows = dim_equal(type_count(&position->given->type), position->row_length) ? dim_of(1) : batch;
    Value *ids =
        build_reshape(build, build_cast(build, position->given, DTYPE_INT64), DIMS(given_rows, position->row_length));
    if (!dim_equal(position->row_length, length)) {
        Value *starts = build_shape(build, DIMS(position->start)), *ends = build_shape(build, DIMS(end));
        ids = BUILD(build, "Slice", ids, starts, ends, build_ints(build, INTS(1)));
    }
    return build_expand(build, ids, DIMS(batch, length));
}

Positions *positions_of(Rewrite *rw, const Position *position, Dim batch, Dim length, int64_t rows)
{
    const struct {
        Position position;
        Dim batch, length;
        int64_t rows;
    } key = {*position, batch, length, rows};
    Positions **known = (Positions **)table_slot(&rw->positions, &key, sizeof key);
    if (*known && !value_is_removed((*known)->ids))
        return *known;
    Value *given = build_positions(rw->build, position, batch, length);
    Node *placeholder = build_begin(rw->build, DOMAIN_ONNX, "Identity", VALUES(given));
    /* It keeps the placeholders of two tables from being merged. */
    node_set_int(placeholder, "rows", rows);
    Positions positions = {build_end(rw->build, placeholder, 1), rows, !position->given, position->start};
    *known = arena_copy(rw->scratch, &positions, sizeof positions);
    *table_slot_pointer(&rw->positions, positions.ids) = *known;
    return *known;
}

Positions *positions_behind(const Rewrite *rw, const Value *ids)
{
    return table_get_pointer(&rw->positions, ids);
}

void positions_note_block(Positions *positions, Value *real)
{
    positions->real = !positions->first_block_node || positions->real == real ? real : NULL;
    positions->first_block_node =
        positions->first_block_node ? positions->first_block_node : positions->ids->graph->model->node_count;
}

Value *build_at_real_tokens(Builder *build, Value *broken, Value *real_keys)
{
    return real_keys ? BUILD(build, "And", broken, build_last_keys(build, real_keys, value_dim(broken, 1))) : broken;
}

/* A rotary node from before attention was fused belongs to no block that vouched for its padding. */
static bool serves_only_blocks(const Positions *positions)
{
    for (const Use *use = positions->ids->uses; use; use = use->next)
        if (use->node->id < positions->first_block_node)
            return false;
    return true;
}

static Value *build_checked(Rewrite *rw, const Positions *positions, Value *given)
{
    Builder *build = rw->build;
    if (positions->counts_up && dim_at_least(positions->start, dim_of(0)) &&
        dim_at_least(dim_of(positions->rows), dim_add(positions->start, value_dim(given, 1))))
        return given;
    Value *clamped = BUILD(build, "Clip", given, build_scalar(build, DTYPE_INT64, 0),
                           build_scalar(build, DTYPE_INT64, (double)(positions->rows - 1)));
    Value *real =
        positions->real && !value_is_removed(positions->real) && serves_only_blocks(positions) ? positions->real : NULL;
    Value *outside = BUILD(build, "Not", BUILD(build, "Equal", given, clamped));
    guard(rw, "positions_within_table", GUARD_EVERYWHERE, build_at_real_tokens(build, outside, real),
          arena_printf(rw->scratch, "Positions lie between 0 and %" PRId64 ".", positions->rows - 1));
    return clamped;
}

void positions_finish(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        const Positions *positions = positions_behind(rw, node_output(node, 0));
        if (!positions)
            continue;
        rewrite_at(rw, node);
        if (positions->ids->uses)
            value_replace(positions->ids, build_checked(rw, positions, node->inputs[0]));
    }
}
