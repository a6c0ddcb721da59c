#include "ops/attention/rotary.h"

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/sizes.h"

int64_t rotation_position(const Rotation *rotation, const Tensor *positions, int64_t row, int64_t first_slot,
                          int64_t token)
{
    int64_t first = row * rotation->position_batch_stride;
    if (!positions)
        return first + first_slot + token;
    const int64_t *given = positions->data;
    return rotation->positions_are_starts ? given[first] + token : given[first + token];
}

Status rotation_check_row(const Rotation *rotation, const Tensor *positions, int64_t row, int64_t first_slot,
                          int64_t tokens, Error *err)
{
    for (int64_t token = 0; rotation->cos != ABSENT && token < tokens; token++) {
        int64_t position = rotation_position(rotation, positions, row, first_slot, token);
        if (position < 0 || position >= rotation->rows)
            return fail(err, BAD_INPUT, "position %" PRId64 " lies outside the rotary table of %" PRId64 " rows",
                        position, rotation->rows);
    }
    return OK;
}

static inline void rotate_pairs(float *restrict first, float *restrict second, int step, const float *cos,
                                const float *sin, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        float x = first[i * step], y = second[i * step];
        first[i * step] = x * cos[i] - y * sin[i];
        second[i * step] = y * cos[i] + x * sin[i];
    }
}

void rotate_head(const Rotation *rotation, const Tensor *const *in, int64_t position, float *head)
{
    enum { CHUNK = 64 };
    float cos[CHUNK], sin[CHUNK];
    for (int64_t first = 0; first < rotation->pairs; first += CHUNK) {
        int64_t count = rotation->pairs - first < CHUNK ? rotation->pairs - first : CHUNK;
        read_elements(in[rotation->cos], position * rotation->pairs + first, 1, count, DTYPE_FLOAT32, cos);
        read_elements(in[rotation->sin], position * rotation->pairs + first, 1, count, DTYPE_FLOAT32, sin);
        if (rotation->interleaved)
            rotate_pairs(head + 2 * first, head + 2 * first + 1, 2, cos, sin, count);
        else
            rotate_pairs(head + first, head + rotation->pairs + first, 1, cos, sin, count);
    }
}

typedef struct {
    Dim batch, tokens, heads, head_size, pairs;
    Rotation rotation;
} RotaryForm;

static Status read_heads(const Infer *infer, RotaryForm *form)
{
    const Type *x = infer->in[0];
    form->batch = x->dims[0];
    form->tokens = x->dims[x->rank - 2];
    if (x->rank == 4) {
        form->heads = x->dims[1];
        form->head_size = x->dims[3];
        return OK;
    }
    if (node_is_microsoft(infer->node, "RotaryEmbedding") && !node_int(infer->node, "num_heads", 0)) {
        /* With no head count, a head is as wide as what the tables rotate. */
        form->head_size = dim_mul(form->pairs, dim_of(2));
        form->heads = dim_div(x->dims[2], form->head_size);
        if (sizes_differ(dim_mul(form->heads, form->head_size), x->dims[2]))
            return reject(infer, "the input's width is no multiple of twice the tables'");
        return OK;
    }
    int64_t heads;
    TRY(require_count(infer, "num_heads", &heads));
    form->heads = dim_of(heads);
    return split_evenly(infer, "the input", x->dims[2], heads, &form->head_size);
}

static Status read_pairs(const Infer *infer, RotaryForm *form)
{
    int64_t channels = node_int(infer->node, "rotary_embedding_dim", 0);
    if (channels < 0 || (dim_is_constant(form->head_size) && channels > form->head_size.constant))
        return reject(infer, "rotary_embedding_dim is %" PRId64 ", which does not fit a head", channels);
    Dim pairs = dim_div(channels ? dim_of(channels) : form->head_size, dim_of(2));
    /* ONNX Runtime takes tables for whole heads too, and reads them as if their rows were no wider than it needs. */
    bool may_be_wide = channels && node_is_microsoft(infer->node, "RotaryEmbedding");
    if (may_be_wide && !sizes_differ(form->pairs, dim_div(form->head_size, dim_of(2))) &&
        dim_at_least(form->pairs, pairs))
        form->rotation.pairs = pairs.constant;
    else if (sizes_differ(pairs, form->pairs))
        return reject(infer, "the tables need one column for each pair of rotated channels, but have %" PRId64,
                      form->pairs.constant);
    return OK;
}

static Status read_positions(const Infer *infer, RotaryForm *form)
{
    enum { BATCH_AXIS = 1 << 0 };
    Rotation *rotation = &form->rotation;
    const Type *table = infer->in[rotation->cos];
    bool by_position = rotation->positions != ABSENT;
    const Type *per_token = by_position ? infer->in[rotation->positions] : table;
    rotation->positions_are_starts = by_position && per_token->rank < 2;
    if (rotation->positions_are_starts)
        return require_scalar(infer, rotation->positions);
    rotation->position_batch_stride = dim_is(per_token->dims[0], 1) ? 0 : form->tokens.constant;
    if (by_position)
        return require_sizes_or_one(infer, rotation->positions, "position_ids", BATCH_AXIS,
                                    SIZES(form->batch, form->tokens));
    return require_sizes_or_one(infer, rotation->cos, "cos_cache", BATCH_AXIS,
                                SIZES(form->batch, form->tokens, form->pairs));
}

static Status read_form(const Infer *infer, RotaryForm *form)
{
    /* The two operators order their inputs differently. */
    enum { STANDARD_COS = 1, STANDARD_POSITIONS = 3, MICROSOFT_POSITIONS = 1, MICROSOFT_COS = 2 };
    bool standard = node_is(infer->node, "RotaryEmbedding");
    int cos = standard ? STANDARD_COS : MICROSOFT_COS;
    int positions = given_index(infer, standard ? STANDARD_POSITIONS : MICROSOFT_POSITIONS);
    int table_rank = positions == ABSENT ? 3 : 2;
    const Type *table = infer->in[cos];
    if (node_int(infer->node, "is_packed_batching", 0)) /* which only lifts a limit that we do not have */
        note_oddity(infer, "it has is_packed_batching");
    TRY(require_rank(infer, 0, 3, 4));
    TRY(require_rank(infer, cos, table_rank, table_rank));
    TRY(require_sizes(infer, cos + 1, "sin_cache", table->rank, table->dims));
    *form = (RotaryForm){.pairs = table->dims[table_rank - 1]};
    form->rotation = (Rotation){
        .cos = cos,
        .sin = cos + 1,
        .rows = dim_product(table_rank - 1, table->dims).constant,
        .pairs = form->pairs.constant,
        .interleaved = node_int(infer->node, "interleaved", 0),
        .positions = positions,
    };
    TRY(read_heads(infer, form));
    TRY(read_pairs(infer, form));
    return read_positions(infer, form);
}

static Status rotary_infer(Infer *infer)
{
    RotaryForm form;
    TRY(read_form(infer, &form));
    return infer_same_shape(infer);
}

Status rotary_describe(const Node *node, const Type *const *in, Arena *scratch, RotaryDescription *description,
                       Error *err)
{
    Infer infer = infer_again(node, in, scratch, err);
    RotaryForm form;
    TRY(read_form(&infer, &form));
    int64_t tokens = form.tokens.constant, heads = form.heads.constant, size = form.head_size.constant;
    *description = (RotaryDescription){
        .dtype = in[0]->dtype,
        .batch = form.batch.constant,
        .tokens = tokens,
        .heads = heads,
        .head_size = size,
        .view = in[0]->rank == 4 ? view_by_heads(0, tokens, heads, size) : view_by_tokens(0, tokens, heads, size),
        .rotation = form.rotation,
    };
    return OK;
}

static Status rotary_eval(Eval *eval)
{
    RotaryDescription d;
    TRY(rotary_describe(eval->node, types_of_inputs(eval->node, eval->in, eval->arena), eval->arena, &d, eval->err));
    const Tensor *positions = d.rotation.positions == ABSENT ? NULL : eval->in[d.rotation.positions];
    float *channels = eval_scratch(eval, DTYPE_FLOAT32, d.head_size);
    if (!channels)
        return OUT_OF_MEMORY;
    for (int64_t row = 0; row < d.batch; row++) {
        TRY(rotation_check_row(&d.rotation, positions, row, 0, d.tokens, eval->err));
        for (int64_t token = 0; token < d.tokens; token++) {
            int64_t position = rotation_position(&d.rotation, positions, row, 0, token);
            for (int64_t head = 0; head < d.heads; head++) {
                int64_t at = head_offset(&d.view, row, token, head);
                read_elements(eval->in[0], at, 1, d.head_size, DTYPE_FLOAT32, channels);
                rotate_head(&d.rotation, eval->in, position, channels);
                write_elements(eval->out, at, 1, d.head_size, DTYPE_FLOAT32, channels);
            }
        }
    }
    return OK;
}

static void rotary_depends(const Link *link, Dependence *on)
{
    int rank = link->infer->in[link->input]->rank;
    bool is_for_positions = node_purpose(link->node, link->input) == FOR_POSITIONS;
    if (link->input == 0) {
        depends_along_last_axis(link, on);
    } else if (rank == (is_for_positions ? 2 : 3)) {
        follow_result_axis(link, 0, 0, on);
        follow_result_axis(link, 1, link->infer->in[0]->rank - 2, on);
    }
}

const OpDef rotary_ops[] = {
    ONNX_OP("RotaryEmbedding", 23, {3, 4}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0, T_INT64}, {T_AS_0}, .infer = rotary_infer,
            .eval = rotary_eval, .depends = rotary_depends, .kind = KIND_ROTARY, .purposes = {[3] = FOR_POSITIONS},
            .halves = HALVES_BOTH, .flags = "interleaved"),
    MICROSOFT_OP("RotaryEmbedding", 1, {4, 4}, {1, 1}, {T_FLOAT, T_INT64, T_AS_0, T_AS_0}, {T_AS_0},
                 .infer = rotary_infer, .eval = rotary_eval, .depends = rotary_depends, .kind = KIND_ROTARY,
                 .purposes = {[1] = FOR_POSITIONS}, .halves = HALVES_BOTH,
                 .attributes = "num_heads rotary_embedding_dim interleaved is_packed_batching scale",
                 .flags = "interleaved"),
    {0},
};
