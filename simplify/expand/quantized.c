#include "ops/microsoft/qlinear.h"
#include "simplify/expand/expand.h"

static bool is_single(const Value *value)
{
    return !value || value->type.rank == 0 || (value->type.rank == 1 && dim_is(value->type.dims[0], 1));
}

/* The operand's codes, scale and zero point stand from input `first` on. */
static Value *build_dequantized(Builder *build, const Node *node, int first, int axis)
{
    Value *scale = node->inputs[first + QLINEAR_SCALE];
    Node *made = build_begin(build, DOMAIN_ONNX, "DequantizeLinear",
                             VALUES(node->inputs[first], scale, node_input(node, first + QLINEAR_ZERO)));
    if (!is_single(scale))
        node_set_int(made, "axis", axis);
    return build_end(build, made, 1);
}

static bool finish_quantized(Builder *build, const Node *node, Value *result, int scale)
{
    Value *zero = node_input(node, scale + 1);
    zero = zero ? zero : build_scalar(build, node->outputs[0]->type.dtype, 0);
    return hand_over(node, 0, BUILD(build, "QuantizeLinear", result, node->inputs[scale], zero));
}

static bool has_parameters(const Node *node, int scale)
{
    return node_input(node, scale) && is_single(node->inputs[scale]) && is_single(node_input(node, scale + 1));
}

static bool expand_qlinear(Builder *build, const Node *node, QLinear form)
{
    for (int i = 0; i < form.operand_count; i++) {
        const int first = form.first_operand + i * QLINEAR_OPERAND;
        if (!node_input(node, first) || !has_parameters(node, first + QLINEAR_SCALE))
            return false;
    }
    const DType codes = node->inputs[form.first_operand]->type.dtype;
    const bool may_flatten =
        qlinear_softmax_flattens(node) || model_opset(build->graph->model, DOMAIN_ONNX) < BUILDER_OPSET;
    if (!has_parameters(node, form.result_scale) || codes == DTYPE_UNKNOWN ||
        (node_is_microsoft(node, "QLinearSoftmax") && may_flatten && node_int(node, "axis", -1) != -1))
        return false;
    node->outputs[0]->type.dtype = codes;
    Value **in = NEW_ARRAY(build->graph->model->arena, Value *, form.plain_inputs + form.operand_count);
    in[0] = node->inputs[0];
    for (int i = 0; i < form.operand_count; i++)
        in[form.plain_inputs + i] = build_dequantized(build, node, form.first_operand + i * QLINEAR_OPERAND, 0);
    Node *inner = build_begin(build, DOMAIN_ONNX, form.inner, form.plain_inputs + form.operand_count, in);
    if (node_attribute(node, "alpha"))
        node_set_attribute(inner, *node_attribute(node, "alpha"));
    if (node_attribute(node, "axis") || node_is_microsoft(node, "QLinearSoftmax"))
        node_set_int(inner, "axis", node_int(node, "axis", -1));
    return finish_quantized(build, node, build_end(build, inner, 1), form.result_scale);
}

enum { LEFT = 0, RIGHT = QLINEAR_OPERAND, AFTER_FACTORS = 2 * QLINEAR_OPERAND };

/* The left one as a whole, and the right one so or by columns. */
static bool has_plain_factors(const Node *node)
{
    const Value *scale = node->inputs[RIGHT + QLINEAR_SCALE], *zero = node->inputs[RIGHT + QLINEAR_ZERO];
    return has_parameters(node, LEFT + QLINEAR_SCALE) && scale->type.dtype == DTYPE_FLOAT32 &&
           node->inputs[LEFT + QLINEAR_SCALE]->type.dtype == DTYPE_FLOAT32 &&
           (has_parameters(node, RIGHT + QLINEAR_SCALE) ||
            (scale->type.rank == 1 && type_same_shape(&scale->type, &zero->type)));
}

static bool expand_static_product(Builder *build, const Node *node)
{
    if (!has_plain_factors(node) || !has_parameters(node, AFTER_FACTORS))
        return false;
    Value *left = build_dequantized(build, node, LEFT, 0);
    return finish_quantized(build, node, BUILD(build, "MatMul", left, build_dequantized(build, node, RIGHT, -1)),
                            AFTER_FACTORS);
}

static bool expand_static_gemm(Builder *build, const Node *node)
{
    enum { BIAS = AFTER_FACTORS, RESULT_SCALE };
    if (!has_plain_factors(node) || (node_input(node, RESULT_SCALE) && !node_input(node, RESULT_SCALE + 1)))
        return false;
    Value *left = build_dequantized(build, node, LEFT, 0), *bias = node_input(node, BIAS);
    Value *right = build_dequantized(build, node, RIGHT, !node_int(node, "transB", 0));
    if (bias)
        bias = BUILD(build, "Mul", build_cast(build, bias, DTYPE_FLOAT32),
                     BUILD(build, "Mul", node->inputs[LEFT + QLINEAR_SCALE], node->inputs[RIGHT + QLINEAR_SCALE]));
    Node *gemm = build_begin(build, DOMAIN_ONNX, "Gemm", VALUES(left, right, bias));
    for (size_t i = 0; i < node->attributes.count; i++)
        node_set_attribute(gemm, node->attributes.items[i]);
    node_set_float(gemm, "beta", node_float(node, "alpha", 1));
    Value *result = build_end(build, gemm, 1);
    return node_input(node, RESULT_SCALE) ? finish_quantized(build, node, result, RESULT_SCALE)
                                          : hand_over(node, 0, result);
}

static bool expand_dynamic_product(Builder *build, const Node *node)
{
    enum { WEIGHT = 1, WEIGHT_SCALE, WEIGHT_ZERO, BIAS, OUTPUTS = 3 };
    Node *rounding = build_begin(build, DOMAIN_ONNX, "DynamicQuantizeLinear", VALUES(node->inputs[0]));
    Value *codes = build_end(build, rounding, OUTPUTS);
    return hand_over(node, 0,
                     build_microsoft(build, "MatMulIntegerToFloat",
                                     VALUES(codes, node->inputs[WEIGHT], rounding->outputs[QLINEAR_SCALE],
                                            node->inputs[WEIGHT_SCALE], rounding->outputs[QLINEAR_ZERO],
                                            node_input(node, WEIGHT_ZERO), node_input(node, BIAS))));
}

static bool expand_integer_product(Builder *build, const Node *node)
{
    enum { WEIGHT = 1, SCALE, WEIGHT_SCALE, ZERO, WEIGHT_ZERO, BIAS };
    const DType dtype = node->inputs[SCALE]->type.dtype;
    if (dtype == DTYPE_UNKNOWN)
        return false;
    Value *scale = build_cast(build, node->inputs[SCALE], DTYPE_FLOAT32), *bias = node_input(node, BIAS);
    scale = BUILD(build, "Mul", scale, build_cast(build, node->inputs[WEIGHT_SCALE], DTYPE_FLOAT32));
    Value *sums = BUILD(build, "MatMulInteger", node->inputs[0], node->inputs[WEIGHT], node_input(node, ZERO),
                        node_input(node, WEIGHT_ZERO));
    Value *result = BUILD(build, "Mul", build_cast(build, sums, DTYPE_FLOAT32), scale);
    result = build_biased(build, result, bias ? build_cast(build, bias, DTYPE_FLOAT32) : NULL);
    return hand_over(node, 0, build_cast(build, result, dtype));
}

bool expand_quantized(Builder *build, Node *node)
{
    QLinear form;
    if (read_qlinear(node, &form))
        return expand_qlinear(build, node, form);
    if (node_is(node, "QLinearMatMul"))
        return expand_static_product(build, node);
    if (node_is_microsoft(node, "QGemm"))
        return expand_static_gemm(build, node);
    if (node_is_microsoft(node, "DynamicQuantizeMatMul"))
        return expand_dynamic_product(build, node);
    if (node_is_microsoft(node, "MatMulIntegerToFloat"))
        return expand_integer_product(build, node);
    return node_is_microsoft(node, "QAttention") && expand_projection(build, node);
}
