/* The cosine and sine tables of a rotation. */

#include "graph/recipe.h"
#include "optimizer/rotary/factor.h"

#include <math.h>

static Value *build_floats(Rewrite *rw, const Factor *factors, int64_t pairs, bool of_scales)
{
    Tensor *tensor = tensor_create(rw->model->arena, DTYPE_FLOAT32, 1, &pairs, NULL);
    for (int64_t i = 0; i < pairs; i++)
        store_double(DTYPE_FLOAT32, tensor->data, i, of_scales ? factors[i].scale : factors[i].frequency);
    return build_constant(rw->build, tensor);
}

static Value *build_scaled(Rewrite *rw, Value *table, const Factor *factors, int64_t pairs)
{
    for (int64_t i = 0; i < pairs; i++)
        if (factors[i].scale != 1)
            return BUILD(rw->build, "Mul", build_cast(rw->build, table, DTYPE_FLOAT32),
                         build_floats(rw, factors, pairs, true));
    return table;
}

/* Engines fold these few nodes at load, so the file stays small. */
static Value *build_waves(Rewrite *rw, const Factor *factors, int64_t pairs, int64_t rows)
{
    Builder *build = rw->build;
    Value *positions = build_cast(build, build_range(build, dim_of(0), dim_of(rows)), DTYPE_FLOAT32);
    Value *angles =
        BUILD(build, "Mul", build_unsqueeze(build, positions, INTS(1)), build_floats(rw, factors, pairs, false));
    return BUILD(build, factors->kind == FACTOR_COS ? "Cos" : "Sin", angles);
}

static Value *build_stored(Rewrite *rw, const Factor *factors, int64_t pairs, int64_t rows)
{
    Arena *arena = rw->model->arena;
    int64_t *columns = NEW_ARRAY(rw->scratch, int64_t, (size_t)pairs);
    for (int64_t i = 0; i < pairs; i++)
        columns[i] = factors[i].column;
    /* The table may be stored once for each row of a fixed batch. */
    const Tensor *matrix =
        tensor_reshaped(arena, factors->table, INTS(tensor_count(factors->table) / factors->stride, factors->stride));
    return build_slice(rw->build, build_constant(rw->build, tensor_gathered(arena, matrix, 1, columns, pairs)), 0, 0,
                       rows);
}

static void build_fixed_tables(Rewrite *rw, const Frame *frame, const Factor *cosines, const Factor *sines,
                               Rotary *rotary)
{
    int64_t pairs = rotary->pairs;
    int64_t rows = cosines->table ? cosines->rows : rw->options->max_positions;
    Value *(*build_table)(Rewrite *, const Factor *, int64_t, int64_t) = cosines->table ? build_stored : build_waves;
    rotary->cos = build_scaled(rw, build_table(rw, cosines, pairs, rows), cosines, pairs);
    rotary->sin = build_scaled(rw, build_table(rw, sines, pairs, rows), sines, pairs);
    rotary->positions = positions_of(rw, &cosines->position, frame->batch, frame->length, rows)->ids;
}

static bool locate_factors(const Frame *frame, const Factor *factors, int64_t pairs, Columns *columns)
{
    *columns = (Columns){.items = NEW_ARRAY(frame->tracer->arena, int64_t, (size_t)pairs), .count = pairs};
    for (int64_t i = 0; i < pairs; i++) {
        TokenLayout layout;
        Dim column;
        if (!factors[i].term || !locate_column(frame, &factors[i].term->at, &layout, &column) ||
            !frame_evaluate(frame, column, -1, factors[i].channel, &columns->items[i]) ||
            (i && !same_layout(&layout, &columns->layout)))
            return false;
        columns->layout = layout;
    }
    return true;
}

static Value *build_token_rows(Rewrite *rw, const Columns *columns, const Factor *factors)
{
    Dim rows = dim_mul(columns->layout.batch, columns->layout.length);
    Value *table = build_reshape(rw->build, build_columns(rw->build, columns), DIMS(rows, dim_of(columns->count)));
    return build_scaled(rw, table, factors, columns->count);
}

/* The graph keeps computing the factors, and each token looks up a row of its own. */
static bool build_computed_tables(Rewrite *rw, const Frame *frame, const Factor *cosines, const Factor *sines,
                                  Rotary *rotary)
{
    Builder *build = rw->build;
    Frame one_row = *frame;
    one_row.batch = dim_of(1);
    one_row.row = dim_of(0);
    const Frame *frames[] = {frame, &one_row};
    for (size_t i = 0; i < COUNT_OF(frames); i++) {
        Columns cos, sin;
        if (!locate_factors(frames[i], cosines, rotary->pairs, &cos) ||
            !locate_factors(frames[i], sines, rotary->pairs, &sin))
            continue;
        rotary->cos = build_token_rows(rw, &cos, cosines);
        rotary->sin = build_token_rows(rw, &sin, sines);
        Value *rows = build_range(build, dim_of(0), dim_mul(frames[i]->batch, frame->length));
        rows = build_reshape(build, rows, DIMS(frames[i]->batch, frame->length));
        rotary->positions = build_expand(build, rows, DIMS(frame->batch, frame->length));
        return true;
    }
    return false;
}

/* With positions on several axes, the waves of one token come together only in what the graph multiplies by. */
static Factor *as_multiplied(Arena *arena, const Factor *factors, int64_t pairs)
{
    Factor *wholes = arena_copy(arena, factors, (size_t)pairs * sizeof *factors);
    for (Factor *whole = wholes; whole < wholes + pairs; whole++) {
        const Term load = {TERM_LOAD, .at = whole->operand};
        whole->term = isnormal(whole->own_scale) ? arena_copy(arena, &load, sizeof load) : NULL;
        whole->scale /= whole->term ? whole->own_scale : 1;
    }
    return wholes;
}

bool build_tables(Rewrite *rw, const Frame *frame, const Factor *cosines, const Factor *sines, Rotary *rotary)
{
    Arena *arena = frame->tracer->arena;
    if (!factors_share_tables(cosines, sines, rotary->pairs))
        return build_computed_tables(rw, frame, cosines, sines, rotary) ||
               build_computed_tables(rw, frame, as_multiplied(arena, cosines, rotary->pairs),
                                     as_multiplied(arena, sines, rotary->pairs), rotary);
    build_fixed_tables(rw, frame, cosines, sines, rotary);
    return true;
}
