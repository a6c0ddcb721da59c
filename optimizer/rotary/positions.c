#include "optimizer/rotary/positions.h"

#include "optimizer/guards.h"
#include "optimizer/mask/mask.h"

#include <inttypes.h>

typedef struct {
    const Value *given;
    Dim start, batch, length;
    int64_t rows;
} Key;

static Positions *create(Rewrite *rw, Value *given, Dim batch, Dim length, int64_t rows)
{
    Builder *build = rw->build;
    Dim given_rows = dim_equal(type_count(&given->type), length) ? dim_of(1) : batch;
    given = build_reshape(build, build_cast(build, given, DTYPE_INT64), DIMS(given_rows, length));
    Positions *positions = NEW(rw->scratch, Positions);
    positions->given = build_expand(build, given, DIMS(batch, length));
    positions->rows = rows;
    Node *placeholder = build_begin(build, DOMAIN_ONNX, "Identity", VALUES(positions->given));
    /* It keeps the placeholders of two tables from being merged. */
    node_set_int(placeholder, "rows", rows);
    positions->ids = build_end(build, placeholder, 1);
    *table_slot_pointer(&rw->positions, positions->ids) = positions;
    return positions;
}

static bool is_alive(const Positions *positions)
{
    return positions && !value_is_removed(positions->ids);
}

Positions *positions_given(Rewrite *rw, Value *given, Dim batch, Dim length, int64_t rows)
{
    void **known = table_slot(&rw->positions, &(Key){given, dim_of(0), batch, length, rows}, sizeof(Key));
    if (!is_alive(*known))
        *known = create(rw, given, batch, length, rows);
    return *known;
}

Positions *positions_counting(Rewrite *rw, Dim start, Dim batch, Dim length, int64_t rows)
{
    void **known = table_slot(&rw->positions, &(Key){NULL, start, batch, length, rows}, sizeof(Key));
    if (!is_alive(*known)) {
        Positions *positions = create(rw, build_range(rw->build, start, dim_add(start, length)), batch, length, rows);
        positions->counts_up = true;
        positions->start = start;
        *known = positions;
    }
    return *known;
}

Positions *positions_behind(const Rewrite *rw, const Value *ids)
{
    return table_get_pointer(&rw->positions, ids);
}

void positions_note_block(Positions *positions, Value *real)
{
    positions->real = !positions->has_block || positions->real == real ? real : NULL;
    positions->has_block = true;
}

Value *build_at_real_tokens(Builder *build, Value *broken, Value *real_keys)
{
    return real_keys ? BUILD(build, "And", broken, build_last_keys(build, real_keys, value_dim(broken, 1))) : broken;
}

static Value *build_checked(Rewrite *rw, const Positions *positions, Value *given)
{
    Builder *build = rw->build;
    if (positions->counts_up && dim_at_least(positions->start, dim_of(0)) &&
        dim_at_least(dim_of(positions->rows), dim_add(positions->start, value_dim(given, 1))))
        return given;
    Value *clamped = BUILD(build, "Clip", given, build_scalar(build, DTYPE_INT64, 0),
                           build_scalar(build, DTYPE_INT64, (double)(positions->rows - 1)));
    Value *real = positions->real && !value_is_removed(positions->real) ? positions->real : NULL;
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
