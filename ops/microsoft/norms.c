#include "ops/eval.h"
#include "ops/families.h"
#include "ops/microsoft/defaults.h"
#include "ops/microsoft/steps.h"
#include "ops/sizes.h"

#include <math.h>
#include <string.h>

typedef struct {
    int64_t width;
    bool centered;
    double epsilon;
    const Tensor *gamma, *beta;
    double *row;
    double mean, inverse_deviation; /* of the row last normalised */
} Norm;

static Status open_norm(Eval *eval, Norm *norm)
{
    norm->width = tensor_count(norm->gamma);
    norm->row = eval_scratch(eval, DTYPE_FLOAT64, norm->width);
    return norm->row ? OK : OUT_OF_MEMORY;
}

static void clear_row(const Norm *norm)
{
    memset(norm->row, 0, (size_t)norm->width * sizeof *norm->row);
}

/* Both take NULL for the tensor. */
static void add_row(const Norm *norm, const Tensor *tensor, int64_t row)
{
    for (int64_t i = 0; tensor && i < norm->width; i++)
        norm->row[i] += load_double(tensor->dtype, tensor->data, row * norm->width + i);
}

static void write_row(const Norm *norm, Tensor *tensor, int64_t row)
{
    if (tensor)
        write_elements(tensor, row * norm->width, 1, norm->width, DTYPE_FLOAT64, norm->row);
}

static void normalize_row(Norm *norm)
{
    double sum = 0, squares = 0;
    for (int64_t i = 0; norm->centered && i < norm->width; i++)
        sum += norm->row[i];
    norm->mean = sum / (double)norm->width;
    for (int64_t i = 0; i < norm->width; i++) {
        norm->row[i] -= norm->mean;
        squares += norm->row[i] * norm->row[i];
    }
    norm->inverse_deviation = 1 / sqrt(squares / (double)norm->width + norm->epsilon);
    for (int64_t i = 0; i < norm->width; i++)
        norm->row[i] *= norm->inverse_deviation * load_double(norm->gamma->dtype, norm->gamma->data, i);
    add_row(norm, norm->beta, 0);
}

static void write_statistic(Tensor *tensor, int64_t row, double value)
{
    if (tensor)
        store_double(tensor->dtype, tensor->data, row, value);
}

/* Shaped like the input, with ones from `axis` on. */
static void declare_statistic(const Infer *infer, int output, int axis)
{
    Type shape = *infer->in[0];
    for (int i = axis; i < shape.rank; i++)
        shape.dims[i] = dim_of(1);
    declare_sizes(infer, output, shape.rank, shape.dims);
}

enum { SKIP = 1, SKIP_GAMMA, SKIP_BETA };
enum { MEAN = 1, INVERSE_DEVIATION, SKIP_SUM };

static Status skip_infer(Infer *infer)
{
    enum { BATCH_AXIS = 1 << 0 };
    TRY(require_rank(infer, 0, 2, 3));
    const Type *x = infer->in[0];
    TRY(require_rank(infer, SKIP, 2, x->rank));
    int rank = infer->in[SKIP]->rank;
    TRY(require_sizes_or_one(infer, SKIP, "skip", rank == 3 ? BATCH_AXIS : 0, rank, x->dims + x->rank - rank));
    Dim width;
    TRY(split_evenly(infer, "the last axis", x->dims[x->rank - 1], 1, &width));
    for (int i = SKIP_GAMMA; i < infer->node->input_count; i++)
        TRY(require_sizes(infer, i, i == SKIP_GAMMA ? "gamma" : "beta or bias", SIZES(width)));
    declare_statistic(infer, MEAN, x->rank - 1);
    declare_statistic(infer, INVERSE_DEVIATION, x->rank - 1);
    declare_sizes(infer, SKIP_SUM, x->rank, x->dims);
    return infer_same_shape(infer);
}

static Status skip_eval(Eval *eval)
{
    bool centered = node_is_microsoft(eval->node, "SkipLayerNormalization");
    const Tensor *bias = eval_input(eval, centered ? SKIP_BETA + 1 : SKIP_BETA);
    Norm norm = {
        .centered = centered,
        .epsilon = node_float(eval->node, "epsilon", SKIP_NORM_EPSILON),
        .gamma = eval->in[SKIP_GAMMA],
        .beta = centered ? eval_input(eval, SKIP_BETA) : NULL,
    };
    TRY(open_norm(eval, &norm));
    int64_t rows = tensor_count(eval->in[0]) / norm.width, skip_rows = tensor_count(eval->in[SKIP]) / norm.width;
    for (int64_t row = 0; row < rows; row++) {
        clear_row(&norm);
        add_row(&norm, eval->in[0], row);
        add_row(&norm, eval->in[SKIP], row % skip_rows);
        add_row(&norm, bias, 0);
        write_row(&norm, eval_output(eval, SKIP_SUM), row);
        normalize_row(&norm);
        write_row(&norm, eval->out, row);
        write_statistic(eval_output(eval, MEAN), row, norm.mean);
        write_statistic(eval_output(eval, INVERSE_DEVIATION), row, norm.inverse_deviation);
    }
    return OK;
}

enum { WORDS, SEGMENTS, WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE, EMBED_GAMMA, EMBED_BETA, EMBED_MASK, POSITIONS };
enum { LENGTHS = 1, EMBED_SUM };
/* In the quantised form, the scale and the zero point of a table, gamma or beta lie this far after it. */
enum { TO_SCALE = 6, TO_ZERO_POINT = 11 };

static bool is_quantized(const Node *node)
{
    return node_is_microsoft(node, "QEmbedLayerNormalization");
}

static Status check_quantization(const Infer *infer)
{
    for (int i = WORD_TABLE; i <= EMBED_BETA; i++) {
        const Type *zero_point = infer_input(infer, i + TO_ZERO_POINT);
        TRY(require_together(infer, i, i + TO_SCALE, "a quantised input and its scale"));
        TRY(require_scalar(infer, i + TO_SCALE));
        TRY(require_scalar(infer, i + TO_ZERO_POINT));
        if (is_typed(infer, zero_point) && !dtype_is_integer(zero_point->dtype))
            return reject(infer, "a zero point is %s, but must be an integer", dtype_name(zero_point->dtype));
    }
    return OK;
}

static Status embed_infer(Infer *infer)
{
    enum { BATCH_AXIS = 1 << 0 };
    for (int i = WORD_TABLE; i <= EMBED_BETA; i++)
        if (i != SEGMENT_TABLE && !infer_input(infer, i))
            return reject(infer, "input %d is missing", i);
    TRY(require_together(infer, SEGMENTS, SEGMENT_TABLE, "segment_ids and segment_embedding"));
    TRY(require_rank(infer, WORDS, 2, 2));
    TRY(require_rank(infer, EMBED_GAMMA, 1, 1));
    const Dim *ids = infer->in[WORDS]->dims;
    Dim width;
    TRY(split_evenly(infer, "gamma", infer->in[EMBED_GAMMA]->dims[0], 1, &width));
    for (int i = WORD_TABLE; i <= SEGMENT_TABLE; i++) {
        TRY(require_rank(infer, i, 2, 2));
        if (infer->in[i])
            TRY(require_sizes(infer, i, "an embedding table", SIZES(infer->in[i]->dims[0], width)));
    }
    TRY(require_sizes(infer, EMBED_BETA, "beta", SIZES(width)));
    TRY(require_sizes(infer, SEGMENTS, "segment_ids", 2, ids));
    TRY(require_sizes(infer, EMBED_MASK, "the mask", 2, ids));
    bool quantized = is_quantized(infer->node);
    TRY(quantized ? check_quantization(infer)
                  : require_sizes_or_one(infer, POSITIONS, "position_ids", BATCH_AXIS, 2, ids));
    infer->out->dtype = quantized ? DTYPE_FLOAT32 : infer->in[WORD_TABLE]->dtype;
    declare_sizes(infer, 0, SIZES(ids[0], ids[1], width));
    declare_sizes(infer, LENGTHS, SIZES(ids[0]));
    if (EMBED_SUM < infer->node->output_count)
        infer->out[EMBED_SUM] = *infer->out;
    return OK;
}

/* Without ids, a token's is its place in its row. */
static Status add_embedding(Eval *eval, const Norm *norm, int ids_input, int table_input, int64_t token)
{
    const Tensor *ids = eval_input(eval, ids_input), *table = eval->in[table_input];
    if (!table)
        return OK;
    int64_t id = ids ? tensor_integer(ids, token % tensor_count(ids)) : token % eval->in[WORDS]->dims[1];
    if (id < 0 || id >= table->dims[0])
        return fail(eval->err, BAD_INPUT, "the id %" PRId64 " lies outside an embedding table of %" PRId64 " rows", id,
                    table->dims[0]);
    if (!is_quantized(eval->node)) {
        add_row(norm, table, id);
        return OK;
    }
    const Tensor *zero_point = eval_input(eval, table_input + TO_ZERO_POINT);
    double scale = tensor_double(eval->in[table_input + TO_SCALE], 0),
           zero = zero_point ? tensor_double(zero_point, 0) : 0;
    for (int64_t i = 0; i < norm->width; i++)
        norm->row[i] += (load_double(table->dtype, table->data, id * norm->width + i) - zero) * scale;
    return OK;
}

static void count_real_tokens(const Tensor *mask, Tensor *lengths)
{
    fill_tensor(lengths, NULL);
    for (int64_t token = 0; mask && token < tensor_count(mask); token++)
        ((int32_t *)lengths->data)[token / mask->dims[1]] += tensor_integer(mask, token) == 1;
}

static Status embed_eval(Eval *eval)
{
    Norm norm = {
        .centered = true,
        .epsilon = node_float(eval->node, "epsilon", SKIP_NORM_EPSILON),
        .gamma = eval->in[EMBED_GAMMA],
        .beta = eval->in[EMBED_BETA],
    };
    int positions = POSITIONS;
    if (is_quantized(eval->node)) {
        Steps steps = {eval};
        norm.gamma = step_dequantized(&steps, EMBED_GAMMA, EMBED_GAMMA + TO_SCALE, EMBED_GAMMA + TO_ZERO_POINT);
        norm.beta = step_dequantized(&steps, EMBED_BETA, EMBED_BETA + TO_SCALE, EMBED_BETA + TO_ZERO_POINT);
        TRY(steps.status);
        positions = NO_INPUT;
    }
    TRY(open_norm(eval, &norm));
    for (int64_t token = 0; token < tensor_count(eval->in[WORDS]); token++) {
        clear_row(&norm);
        TRY(add_embedding(eval, &norm, WORDS, WORD_TABLE, token));
        TRY(add_embedding(eval, &norm, positions, POSITION_TABLE, token));
        TRY(add_embedding(eval, &norm, SEGMENTS, SEGMENT_TABLE, token));
        write_row(&norm, eval_output(eval, EMBED_SUM), token);
        normalize_row(&norm);
        write_row(&norm, eval->out, token);
    }
    if (eval_output(eval, LENGTHS))
        count_real_tokens(eval_input(eval, EMBED_MASK), &eval->out[LENGTHS]);
    return OK;
}

const OpDef microsoft_norm_ops[] = {
    MICROSOFT_OP("SkipLayerNormalization", 1, {3, 5}, {1, 4}, {T_FLOAT, T_AS_0, T_AS_0, T_AS_0, T_AS_0},
                 {T_AS_0, T_FLOAT32, T_FLOAT32, T_AS_0}, .infer = skip_infer, .eval = skip_eval,
                 .depends = depends_along_last_axis, .kind = KIND_NORM, .halves = HALVES_BOTH, .attributes = "epsilon",
                 .takes_any_rank = true),
    MICROSOFT_OP("SkipSimplifiedLayerNormalization", 1, {3, 4}, {1, 4}, {T_FLOAT, T_AS_0, T_AS_0, T_AS_0},
                 {T_AS_0, T_FLOAT32, T_FLOAT32, T_AS_0}, .infer = skip_infer, .eval = skip_eval,
                 .depends = depends_along_last_axis, .kind = KIND_NORM, .traits = OP_KEEPS_MEAN, .halves = HALVES_BOTH,
                 .attributes = "epsilon", .takes_any_rank = true),
    MICROSOFT_OP("EmbedLayerNormalization", 1, {1, 9}, {1, 3},
                 {T_INT32, T_INT32, T_FLOAT, T_FLOAT, T_FLOAT, T_FLOAT, T_FLOAT, T_INT32, T_INT32},
                 {T_CUSTOM, T_INT32, T_CUSTOM}, .infer = embed_infer, .eval = embed_eval,
                 .purposes = {FOR_INDICES, FOR_INDICES, [POSITIONS] = FOR_POSITIONS}, .kind = KIND_NORM,
                 .halves = HALVES_FLOAT16, .attributes = "epsilon mask_index_type"),
    MICROSOFT_OP("QEmbedLayerNormalization", 1, {1, 18}, {1, 2},
                 {T_INT32, T_INT32, T_BYTE, T_BYTE, T_BYTE, T_BYTE, T_BYTE, T_INT32, T_FLOAT32, T_FLOAT32, T_FLOAT32,
                  T_FLOAT32, T_FLOAT32},
                 {T_FLOAT32, T_INT32}, .infer = embed_infer, .eval = embed_eval, .purposes = {FOR_INDICES, FOR_INDICES},
                 .kind = KIND_NORM, .attributes = "epsilon"),
    {0},
};
