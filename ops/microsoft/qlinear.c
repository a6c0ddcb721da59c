#include "ops/microsoft/qlinear.h"

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/microsoft/steps.h"
#include "ops/sizes.h"

bool read_qlinear(const Node *node, QLinear *form)
{
    static const struct {
        const char *name;
        QLinear form;
    } forms[] = {
        {"QLinearAdd", {"Add", 0, 0, 2, 6}},         {"QLinearMul", {"Mul", 0, 0, 2, 6}},
        {"QLinearSigmoid", {"Sigmoid", 0, 0, 1, 3}}, {"QLinearLeakyRelu", {"LeakyRelu", 0, 0, 1, 3}},
        {"QLinearSoftmax", {"Softmax", 0, 0, 1, 3}}, {"QLinearWhere", {"Where", 1, 1, 2, 7}},
        {"QLinearConcat", {"Concat", 0, 2, 0, 0}},
    };
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        if (!node_is_microsoft(node, forms[i].name))
            continue;
        *form = forms[i].form;
        if (!form->operand_count)
            form->operand_count = (node->input_count - form->first_operand) / QLINEAR_OPERAND;
        return true;
    }
    return false;
}

bool qlinear_softmax_flattens(const Node *node)
{
    enum { FIRST_SOFTMAX_ON_ONE_AXIS = 13 };
    return node_int(node, "opset", FIRST_SOFTMAX_ON_ONE_AXIS) < FIRST_SOFTMAX_ON_ONE_AXIS;
}

static Status check_parameters(const Infer *infer, int scale, DType codes)
{
    const Type *factor = infer_input(infer, scale), *zero = infer_input(infer, scale + 1);
    if (!factor)
        return reject(infer, "the scale, input %d, is required", scale);
    if ((is_typed(infer, factor) && factor->dtype != DTYPE_FLOAT32) ||
        (is_typed(infer, zero) && codes && zero->dtype != codes))
        return reject(infer, "input %d must be float32, and the next of the codes' type", scale);
    TRY(require_scalar(infer, scale));
    return require_scalar(infer, scale + 1);
}

static Status qlinear_infer(Infer *infer)
{
    QLinear form;
    read_qlinear(infer->node, &form);
    const Type **in = NEW_ARRAY(infer->arena, const Type *, form.plain_inputs + form.operand_count);
    in[0] = infer->in[0];
    const DType codes = infer->in[form.first_operand]->dtype;
    for (int i = 0, at = form.first_operand; i < form.operand_count; i++, at += QLINEAR_OPERAND) {
        const Type *operand = in[form.plain_inputs + i] = infer_input(infer, at);
        if (!operand || operand->dtype != codes || (codes != DTYPE_UINT8 && codes != DTYPE_INT8))
            return reject(infer, "its operands must all be uint8 or all int8");
        TRY(check_parameters(infer, at + QLINEAR_SCALE, codes));
    }
    TRY(check_parameters(infer, form.result_scale, codes));
    int64_t axis = node_int(infer->node, "axis", -1);
    if (qlinear_softmax_flattens(infer->node) && axis != -1 && axis != in[0]->rank - 1)
        return unsupported(infer, "we do not implement a Softmax over several axes");
    Node inner = *infer->node;
    inner.input_count = form.plain_inputs + form.operand_count;
    Infer plain = *infer;
    plain.node = &inner;
    plain.in = in;
    plain.opset = NEWEST_OPSET;
    TRY(infer_as(&plain, form.inner));
    infer->out->dtype = codes;
    return OK;
}

/* The type of the codes is that of the node's output. */
static Status finish_quantized(Steps *steps, const Tensor *result, int scale)
{
    const Eval *eval = steps->eval;
    const Tensor *zero = eval_input(eval, scale + 1);
    zero = zero ? zero : tensor_create(eval->arena, eval->out->dtype, 0, NULL, NULL);
    return steps_finish(steps,
                        step_with(steps, "QuantizeLinear", 3, (const Tensor *[]){result, eval->in[scale], zero}, 1));
}

static Status qlinear_eval(Eval *eval)
{
    QLinear form;
    read_qlinear(eval->node, &form);
    Steps steps = {eval};
    const Tensor **in = NEW_ARRAY(eval->arena, const Tensor *, form.plain_inputs + form.operand_count);
    in[0] = eval->in[0];
    for (int i = 0, at = form.first_operand; i < form.operand_count; i++, at += QLINEAR_OPERAND)
        in[form.plain_inputs + i] = step_with(
            &steps, "DequantizeLinear", 3,
            (const Tensor *[]){eval->in[at], eval->in[at + QLINEAR_SCALE], eval_input(eval, at + QLINEAR_ZERO)}, 1);
    steps.attributes = eval->node->attributes;
    return finish_quantized(&steps, step_with(&steps, form.inner, form.plain_inputs + form.operand_count, in, 1),
                            form.result_scale);
}

enum { GEMM_LEFT = 0, GEMM_RIGHT = 3, GEMM_BIAS = 6, GEMM_RESULT_SCALE };

static Status quantized_gemm_infer(Infer *infer)
{
    TRY(check_parameters(infer, GEMM_LEFT + QLINEAR_SCALE, infer->in[GEMM_LEFT]->dtype));
    TRY(require_together(infer, GEMM_RESULT_SCALE, GEMM_RESULT_SCALE + 1, "y_scale and y_zero_point"));
    const Type *zero = infer_input(infer, GEMM_RESULT_SCALE + 1);
    if (zero)
        TRY(check_parameters(infer, GEMM_RESULT_SCALE, zero->dtype));
    Node inner = *infer->node;
    inner.input_count = 3;
    Infer plain = *infer;
    plain.node = &inner;
    plain.in = (const Type *[]){infer->in[GEMM_LEFT], infer->in[GEMM_RIGHT], infer_input(infer, GEMM_BIAS)};
    TRY(infer_as(&plain, "Gemm"));
    infer->out->dtype = zero ? zero->dtype : DTYPE_FLOAT32;
    for (int i = GEMM_RIGHT + QLINEAR_SCALE; i <= GEMM_RIGHT + QLINEAR_ZERO; i++)
        TRY(require_broadcast_to(infer, i, 1, &infer->out->dims[1]));
    return OK;
}

static Status quantized_gemm_eval(Eval *eval)
{
    Steps steps = {eval};
    const Tensor *right = step_converted(&steps, eval->in[GEMM_RIGHT], DTYPE_FLOAT32);
    right = node_int(eval->node, "transB", 0) ? step_unary(&steps, "Transpose", right) : right;
    const Tensor *left = step_converted(&steps, eval->in[GEMM_LEFT], DTYPE_FLOAT32);
    left = node_int(eval->node, "transA", 0) ? step_unary(&steps, "Transpose", left) : left;
    left = step_binary(&steps, "Sub", left, step_converted(&steps, eval->in[GEMM_LEFT + QLINEAR_ZERO], DTYPE_FLOAT32));
    right =
        step_binary(&steps, "Sub", right, step_converted(&steps, eval->in[GEMM_RIGHT + QLINEAR_ZERO], DTYPE_FLOAT32));
    const Tensor *sums = step_binary(&steps, "MatMul", left, right);
    if (eval_input(eval, GEMM_BIAS))
        sums = step_binary(&steps, "Add", sums, step_converted(&steps, eval->in[GEMM_BIAS], DTYPE_FLOAT32));
    const Tensor *scale =
        step_binary(&steps, "Mul", eval->in[GEMM_LEFT + QLINEAR_SCALE], eval->in[GEMM_RIGHT + QLINEAR_SCALE]);
    scale = step_binary(&steps, "Mul", scale, step_scalar(&steps, scale, node_float(eval->node, "alpha", 1)));
    const Tensor *result = step_binary(&steps, "Mul", sums, scale);
    return eval_input(eval, GEMM_RESULT_SCALE) ? finish_quantized(&steps, result, GEMM_RESULT_SCALE)
                                               : steps_finish(&steps, result);
}

#define QLINEAR_OP(name, least, most, ...)                                                                             \
    MICROSOFT_OP(name, 1, {least, most}, {1, 1}, .infer = qlinear_infer, .eval = qlinear_eval, __VA_ARGS__)

const OpDef qlinear_ops[] = {
    QLINEAR_OP("QLinearAdd", 2, 8, .depends = depends_elementwise),
    QLINEAR_OP("QLinearMul", 2, 8, .depends = depends_elementwise),
    QLINEAR_OP("QLinearSigmoid", 2, 5, .depends = depends_on_same_element),
    QLINEAR_OP("QLinearLeakyRelu", 2, 5, .depends = depends_on_same_element, .attributes = "alpha"),
    QLINEAR_OP("QLinearSoftmax", 2, 5, .attributes = "axis opset"),
    QLINEAR_OP("QLinearWhere", 9, 9, .takes = {T_BOOL}, .depends = depends_elementwise),
    QLINEAR_OP("QLinearConcat", 5, VARIADIC, .attributes = "axis"),
    MICROSOFT_OP("QGemm", 1, {6, 9}, {1, 1},
                 {T_BYTE, T_FLOAT32, T_AS_0, T_BYTE, T_FLOAT32, T_BYTE, T_INT32, T_FLOAT32, T_BYTE},
                 .infer = quantized_gemm_infer, .eval = quantized_gemm_eval, .attributes = "alpha transA transB"),
    {0},
};
