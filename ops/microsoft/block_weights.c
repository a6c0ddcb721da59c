/* MatMulNBits: a product by weights of 2, 4 or 8 bits. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/microsoft/products.h"
#include "ops/microsoft/steps.h"
#include "ops/sizes.h"

#include <limits.h>

enum { INPUT, CODES, SCALES, ZERO_POINTS };
enum { DEFAULT_BITS = 4, SMALLEST_BLOCK = 16 };

static BlockWeights read_sizes(const Node *node)
{
    BlockWeights weights = {node_int(node, "K", 0), node_int(node, "N", 0), node_int(node, "bits", DEFAULT_BITS),
                            node_int(node, "block_size", 0)};
    weights.blocks = (weights.depth + weights.block_size - 1) / weights.block_size;
    return weights;
}

static int64_t zero_point_bytes(const BlockWeights *weights)
{
    return (weights->blocks * weights->bits + CHAR_BIT - 1) / CHAR_BIT;
}

static Status check_attributes(const Infer *infer)
{
    int64_t count, block_size, bits = node_int(infer->node, "bits", DEFAULT_BITS);
    TRY(require_count(infer, "K", &count));
    TRY(require_count(infer, "N", &count));
    TRY(require_count(infer, "block_size", &block_size));
    if (block_size < SMALLEST_BLOCK || (block_size & (block_size - 1)))
        return reject(infer, "block_size is %" PRId64 ", but must be a power of two from 16 on", block_size);
    if (bits != 2 && bits != 4 && bits != CHAR_BIT)
        return unsupported(infer, "we implement weights of 2, 4 and 8 bits, not of %" PRId64, bits);
    if (node_int(infer->node, "weight_prepacked", 0))
        return unsupported(infer, "we do not implement weights that were packed for another engine's kernels");
    return OK;
}

static Status block_product_infer(Infer *infer)
{
    TRY(check_attributes(infer));
    TRY(require_rank(infer, INPUT, 1, MAX_RANK));
    BlockWeights weights = read_sizes(infer->node);
    const Type *input = infer->in[INPUT], *zero_points = infer_input(infer, ZERO_POINTS);
    Dim columns = dim_of(weights.columns), blocks = dim_mul(columns, dim_of(weights.blocks));
    TRY(require_equal(infer, input->dims[input->rank - 1], dim_of(weights.depth), "the input's width and K"));
    TRY(require_elements(infer, CODES, "B", dim_mul(blocks, dim_of(weights.block_size * weights.bits / CHAR_BIT))));
    TRY(require_elements(infer, SCALES, "scales", blocks));
    if (is_typed(infer, zero_points)) {
        bool packed = zero_points->dtype == DTYPE_UINT8;
        TRY(require_elements(infer, ZERO_POINTS, "zero_points",
                             packed ? dim_mul(columns, dim_of(zero_point_bytes(&weights))) : blocks));
    }
    const Type *block_of_depth = infer_input(infer, BLOCK_WEIGHTS_ORDER);
    if (block_of_depth && !dim_is(type_count(block_of_depth), weights.blocks * weights.block_size))
        TRY(require_elements(infer, BLOCK_WEIGHTS_ORDER, "g_idx", dim_of(weights.depth)));
    TRY(require_sizes(infer, BLOCK_WEIGHTS_BIAS, "the bias", SIZES(columns)));
    copy_shape(infer->out, input);
    infer->out->dims[input->rank - 1] = columns;
    return OK;
}

Status block_weights_open(const Node *node, const Tensor *const *in, BlockWeights *weights, Error *err)
{
    *weights = read_sizes(node);
    weights->codes = in[CODES]->data;
    weights->scales = in[SCALES];
    weights->zero_points = node_input(node, ZERO_POINTS) ? in[ZERO_POINTS] : NULL;
    weights->block_of_depth = node_input(node, BLOCK_WEIGHTS_ORDER) ? in[BLOCK_WEIGHTS_ORDER]->data : NULL;
    for (int64_t k = 0; weights->block_of_depth && k < weights->depth; k++)
        if (weights->block_of_depth[k] < 0 || weights->block_of_depth[k] >= weights->blocks)
            return fail(err, BAD_MODEL, "g_idx holds %" PRId32 ", but there are %" PRId64 " blocks",
                        weights->block_of_depth[k], weights->blocks);
    return OK;
}

int packed_code(const uint8_t *codes, int64_t bits, int64_t index)
{
    return codes[index * bits / CHAR_BIT] >> (index * bits % CHAR_BIT) & ((1 << bits) - 1);
}

float block_zero_point(const BlockWeights *weights, int64_t column, int64_t block)
{
    const Tensor *points = weights->zero_points;
    if (!points)
        return (float)(1 << (weights->bits - 1));
    if (points->dtype != DTYPE_UINT8)
        return (float)tensor_double(points, column * weights->blocks + block);
    return (float)packed_code((const uint8_t *)points->data + column * zero_point_bytes(weights), weights->bits, block);
}

float block_scale(const BlockWeights *weights, int64_t column, int64_t block)
{
    return (float)tensor_double(weights->scales, column * weights->blocks + block);
}

uint8_t block_code(const BlockWeights *weights, int64_t column, int64_t depth)
{
    return (uint8_t)packed_code(weights->codes, weights->bits, column * weights->blocks * weights->block_size + depth);
}

static float weight_at(const BlockWeights *weights, int64_t column, int64_t depth)
{
    int64_t block = weights->block_of_depth ? weights->block_of_depth[depth] : depth / weights->block_size;
    float code = block_code(weights, column, depth);
    return (code - block_zero_point(weights, column, block)) * block_scale(weights, column, block);
}

static Status block_product_eval(Eval *eval)
{
    BlockWeights weights;
    TRY(block_weights_open(eval->node, eval->in, &weights, eval->err));
    Tensor matrix = {DTYPE_FLOAT32, 2, {weights.depth, weights.columns}};
    TRY(tensor_allocate(eval->arena, &matrix, eval->err));
    for (int64_t k = 0; k < weights.depth; k++)
        for (int64_t column = 0; column < weights.columns; column++)
            ((float *)matrix.data)[k * weights.columns + column] = weight_at(&weights, column, k);
    Steps steps = {eval};
    const Tensor *product = step_binary(&steps, "MatMul", step_input(&steps, INPUT), &matrix);
    return steps_finish(&steps, step_add_bias(&steps, product, BLOCK_WEIGHTS_BIAS));
}

static void block_product_depends(const Link *link, Dependence *on)
{
    if (link->input == 0)
        depends_along_last_axis(link, on);
}

const OpDef block_weight_ops[] = {
    MICROSOFT_OP("MatMulNBits", 1, {3, 6}, {1, 1}, {T_FLOAT, T_UINT8, T_AS_0, T_NUMBER, T_INT32, T_AS_0}, {T_AS_0},
                 .infer = block_product_infer, .eval = block_product_eval, .depends = block_product_depends,
                 .kind = KIND_PRODUCT, .purposes = {[1] = FOR_WEIGHT}, .halves = HALVES_BOTH,
                 .attributes = "K N bits block_size accuracy_level weight_prepacked", .takes_any_rank = true),
    {0},
};
