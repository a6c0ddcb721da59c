/* Products of 8-bit integers. Less their zero points these are exact as floats, and so are their sums in float64. */

#include "ops/families.h"
#include "ops/map.h"
#include "ops/matmul.h"
#include "ops/quantize.h"
#include "ops/window.h"

/* Which inputs make up one factor. */
typedef struct {
    int values, scale, zero_point;
} Factor;

enum { LEFT, RIGHT, FACTORS };
enum { RESULT_SCALE = 6, RESULT_ZERO_POINT, RESULT_BIAS };

static const Factor plain_factors[FACTORS] = {{0, NO_INPUT, 2}, {1, NO_INPUT, 3}};
static const Factor scaled_factors[FACTORS] = {{0, 1, 2}, {3, 4, 5}};

static bool is_scaled(const Node *node)
{
    return node_is(node, "QLinearMatMul") || node_is(node, "QLinearConv");
}

static bool is_convolution(const Node *node)
{
    return node_is(node, "ConvInteger") || node_is(node, "QLinearConv");
}

static const Factor *factors_of(const Node *node)
{
    return is_scaled(node) ? scaled_factors : plain_factors;
}

/* A vector of parameters runs along the left matrix's rows, the right one's columns, or a convolution's filters. */
static int axes_after_vector(const Node *node, int side, int factor_rank)
{
    if (is_convolution(node))
        return factor_rank - 1;
    return side == LEFT && factor_rank > 1;
}

static Status check_parameter(const Infer *infer, int side, int input)
{
    const Type *factor = infer->in[factors_of(infer->node)[side].values], *parameter = infer_input(infer, input);
    if (!parameter)
        return OK;
    if (factor->rank == 1 || (is_convolution(infer->node) && side == LEFT))
        return require_scalar(infer, input);
    TRY(require_rank(infer, input, 0, is_convolution(infer->node) ? 1 : factor->rank));
    if (parameter->rank <= 1)
        return require_broadcast_to(infer, input, factor->rank - axes_after_vector(infer->node, side, factor->rank),
                                    factor->dims);
    Type reduced = *factor;
    reduced.dims[reduced.rank - 1 - side] = dim_of(1);
    return require_broadcast_to(infer, input, reduced.rank, reduced.dims);
}

static Status product_infer(Infer *infer)
{
    const Node *node = infer->node;
    const Factor *factors = factors_of(node);
    if (is_convolution(node))
        TRY(infer_convolution(infer, factors[RIGHT].values, RESULT_BIAS));
    else
        TRY(infer_product(infer, infer->in[0], infer->in[factors[RIGHT].values]));
    for (int side = LEFT; side < FACTORS; side++) {
        TRY(check_parameter(infer, side, factors[side].scale));
        TRY(check_parameter(infer, side, factors[side].zero_point));
    }
    if (!is_scaled(node))
        return OK;
    for (int side = LEFT; side < FACTORS; side++)
        if (infer->in[factors[side].values]->rank == 1)
            return unsupported(infer, "a vector as a factor is not implemented");
    infer->out->dtype = infer->in[RESULT_ZERO_POINT]->dtype;
    TRY(require_scalar(infer, RESULT_SCALE));
    return require_scalar(infer, RESULT_ZERO_POINT);
}

/* Shaped so that it broadcasts along the right axis. */
static Tensor aligned_parameter(const Tensor *parameter, int axes_after)
{
    Tensor aligned = *parameter;
    if (tensor_count(parameter) == 1)
        aligned.rank = 0;
    for (int i = 0; aligned.rank > 0 && parameter->rank == 1 && i < axes_after; i++)
        aligned.dims[aligned.rank++] = 1;
    return aligned;
}

static Status centre_factor(Eval *eval, int side, Tensor *centred)
{
    Factor factor = factors_of(eval->node)[side];
    TRY(eval_converted(eval, eval->in[factor.values], DTYPE_FLOAT32, centred));
    const Tensor *zero_point = eval_input(eval, factor.zero_point);
    if (zero_point) {
        Tensor aligned = aligned_parameter(zero_point, axes_after_vector(eval->node, side, centred->rank));
        map_tensors(&sub_loops, centred, &aligned, centred, 0, 0);
    }
    return OK;
}

static Status sum_products(Eval *eval, Tensor *sums)
{
    Tensor left, right;
    TRY(centre_factor(eval, LEFT, &left));
    TRY(centre_factor(eval, RIGHT, &right));
    if (is_convolution(eval->node))
        return convolve(eval, &left, &right, eval_input(eval, RESULT_BIAS), sums);
    return multiply_tensors(eval, &left, &right, sums);
}

static Status plain_eval(Eval *eval)
{
    return sum_products(eval, eval->out);
}

static Status scaled_eval(Eval *eval)
{
    Tensor sums, *out = eval->out;
    TRY(eval_staging(eval, out, DTYPE_FLOAT64, &sums));
    TRY(sum_products(eval, &sums));
    for (int side = LEFT; side < FACTORS; side++) {
        int axes_after = is_convolution(eval->node) ? out->rank - FIRST_SPATIAL_AXIS : side == LEFT;
        Tensor scale = aligned_parameter(eval->in[scaled_factors[side].scale], axes_after);
        map_tensors(&mul_loops, &sums, &scale, &sums, 0, 0);
    }
    double scale = tensor_double(eval->in[RESULT_SCALE], 0);
    int64_t zero_point = tensor_integer(eval->in[RESULT_ZERO_POINT], 0);
    for (int64_t i = 0, count = tensor_count(out); i < count; i++)
        store_integer(out->dtype, out->data, i,
                      quantize_number(((double *)sums.data)[i] / scale, zero_point, out->dtype));
    return OK;
}

#define PLAIN(name, ...)                                                                                               \
    ONNX_OP(name, 10, {2, 4}, {1, 1}, {T_BYTE, T_BYTE, T_AS_0, T_AS_1}, {T_INT32}, .infer = product_infer,             \
            .eval = plain_eval, __VA_ARGS__)
#define SCALED(name, most_inputs, ...)                                                                                 \
    ONNX_OP(name, 10, {8, most_inputs}, {1, 1},                                                                        \
            {T_BYTE, T_FLOAT, T_AS_0, T_BYTE, T_FLOAT, T_BYTE, T_FLOAT, T_BYTE, T_INT32}, .infer = product_infer,      \
            .eval = scaled_eval, __VA_ARGS__)

const OpDef quantized_product_ops[] = {
    PLAIN("MatMulInteger", .depends = depends_as_product, .kind = KIND_PRODUCT, .purposes = {[1] = FOR_WEIGHT},
          .takes_any_rank = true),
    PLAIN("ConvInteger", .depends = depends_on_window, .kind = KIND_CONVOLUTION, .purposes = {[1] = FOR_WEIGHT}),
    SCALED("QLinearMatMul", 8, .depends = depends_as_product, .kind = KIND_PRODUCT, .purposes = {[3] = FOR_WEIGHT}),
    SCALED("QLinearConv", 9, .depends = depends_on_window, .kind = KIND_CONVOLUTION, .purposes = {[3] = FOR_WEIGHT}),
    {0},
};
