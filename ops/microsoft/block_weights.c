/* MatMulNBits: a product by weights of 2, 4 or 8 bits. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/microsoft/products.h"
#include "ops/microsoft/steps.h"
#include "ops/sizes.h"

#include <limits.h>

enum { INPUT, CODES, SCALES, ZERO_POINTS };
enum { DEFAULT_BITS = 4, SMALLEST_BLOCK = 16 };

static Weight read_sizes(const Node *node)
{
    enum { ROUNDS_TO_BYTES = 4 };
    int bits = (int)node_int(node, "bits", DEFAULT_BITS);
    return (Weight){1,
                    node_int(node, "N", 0),
                    node_int(node, "K", 0),
                    bits,
                    node_int(node, "block_size", 0),
                    .usual_zero = 1 << (bits - 1),
                    .may_round_input = node_int(node, "accuracy_level", 0) == ROUNDS_TO_BYTES};
}

static int64_t zero_point_bytes(const Weight *weight)
{
    return (weight_blocks(weight) * weight->bits + CHAR_BIT - 1) / CHAR_BIT;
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
    Weight weights = read_sizes(infer->node);
    const Type *input = infer->in[INPUT], *zero_points = infer_input(infer, ZERO_POINTS);
    Dim columns = dim_of(weights.columns), blocks = dim_mul(columns, dim_of(weight_blocks(&weights)));
    TRY(require_equal(infer, input->dims[input->rank - 1], dim_of(weights.depth), "the input's width and K"));
    TRY(require_elements(infer, CODES, "B", dim_mul(blocks, dim_of(weights.block_size * weights.bits / CHAR_BIT))));
    TRY(require_elements(infer, SCALES, "scales", blocks));
    if (is_typed(infer, zero_points)) {
        bool packed = zero_points->dtype == DTYPE_UINT8;
        if (!packed && !dtype_is_float(zero_points->dtype))
            return unsupported(infer, "we do not implement zero points of %s", dtype_name(zero_points->dtype));
        TRY(require_elements(infer, ZERO_POINTS, "zero_points",
                             packed ? dim_mul(columns, dim_of(zero_point_bytes(&weights))) : blocks));
    }
    const Type *block_of_depth = infer_input(infer, BLOCK_WEIGHTS_ORDER);
    if (block_of_depth && !dim_is(type_count(block_of_depth), weight_blocks(&weights) * weights.block_size))
        TRY(require_elements(infer, BLOCK_WEIGHTS_ORDER, "g_idx", dim_of(weights.depth)));
    TRY(require_sizes(infer, BLOCK_WEIGHTS_BIAS, "the bias", SIZES(columns)));
    copy_shape(infer->out, input);
    infer->out->dims[input->rank - 1] = columns;
    return OK;
}

Weight block_weight_of(const Node *node, const Tensor *const *in)
{
    Weight weight = read_sizes(node);
    const Tensor *zeros = node_input(node, ZERO_POINTS) ? in[ZERO_POINTS] : NULL;
    int64_t blocks = weight_blocks(&weight);
    weight.elements = (WeightTable){in[CODES], weight.bits, .column_stride = blocks * weight.block_size, 1};
    weight.scales = (WeightTable){in[SCALES], .column_stride = blocks, 1};
    weight.zeros = (WeightTable){zeros, .column_stride = blocks, 1};
    if (zeros && zeros->dtype == DTYPE_UINT8)
        weight.zeros =
            (WeightTable){zeros, weight.bits, .column_stride = zero_point_bytes(&weight) * CHAR_BIT / weight.bits, 1};
    return weight;
}

static Status block_product_eval(Eval *eval)
{
    const Weight weight = block_weight_of(eval->node, eval->in);
    const Tensor *order = eval_input(eval, BLOCK_WEIGHTS_ORDER);
    Tensor matrix = {DTYPE_FLOAT32, 2, {weight.depth, weight.columns}};
    TRY(tensor_allocate(eval->arena, &matrix, eval->err));
    for (int64_t k = 0; k < weight.depth; k++) {
        int64_t block = order ? tensor_integer(order, k) : k / weight.block_size;
        if (block < 0 || block >= weight_blocks(&weight))
            return fail(eval->err, BAD_MODEL, "g_idx holds %" PRId64 ", but there are %" PRId64 " blocks", block,
                        weight_blocks(&weight));
        for (int64_t column = 0; column < weight.columns; column++)
            ((float *)matrix.data)[k * weight.columns + column] =
                (table_number(&weight.elements, 0, column, k) - weight_zero(&weight, 0, column, block)) *
                weight_scale(&weight, 0, column, block);
    }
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
