/* Matrix products with something folded in. */

#include "ops/microsoft/products.h"

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/microsoft/steps.h"
#include "ops/sizes.h"
#include "ops/walk.h"

#include <string.h>

void fused_operand_order(const Node *node, int operand, int rank, int *order)
{
    for (int axis = 0; axis < rank; axis++)
        order[axis] = axis;
    if (rank < 2)
        return;
    if (node_int(node, operand ? "transBatchB" : "transBatchA", 0))
        for (int axis = 0; axis < rank - 1; axis++)
            order[axis] = (axis + 1) % (rank - 1);
    if (node_int(node, operand ? "transB" : "transA", 0)) {
        order[rank - 1] = order[rank - 2];
        order[rank - 2] = rank - 1;
    }
}

static Status fused_matmul_infer(Infer *infer)
{
    Type operands[2];
    for (int i = 0; i < 2; i++) {
        int order[MAX_RANK];
        operands[i] = *infer->in[i];
        fused_operand_order(infer->node, i, operands[i].rank, order);
        for (int axis = 0; axis < operands[i].rank; axis++)
            operands[i].dims[axis] = infer->in[i]->dims[order[axis]];
    }
    Infer permuted = *infer;
    permuted.in = (const Type *[]){&operands[0], &operands[1]};
    return infer_as(&permuted, "MatMul");
}

static Status fused_matmul_eval(Eval *eval)
{
    Steps steps = {eval};
    Tensor operands[2];
    for (int i = 0; i < 2; i++) {
        const Tensor *operand = step_input(&steps, i);
        TRY(steps.status);
        int order[MAX_RANK];
        fused_operand_order(eval->node, i, operand->rank, order);
        operands[i] = *operand;
        TRY(tensor_allocate(eval->arena, &operands[i], eval->err));
        copy_permuted(operand, order, &operands[i]);
    }
    const Tensor *product = step_binary(&steps, "MatMul", &operands[0], &operands[1]);
    const Tensor *alpha = step_scalar(&steps, product, node_float(eval->node, "alpha", 1));
    return steps_finish(&steps, step_binary(&steps, "Mul", product, alpha));
}

static Status fused_gemm_infer(Infer *infer)
{
    const char *name = node_string(infer->node, "activation", "");
    const OpDef *activation = op_find(DOMAIN_ONNX, name, NEWEST_OPSET);
    if (!activation || !(activation->traits & OP_ELEMENTWISE) || activation->inputs.most != 1 ||
        activation->gives[0] != T_AS_0)
        return unsupported(infer, "we do not implement the activation '%s'", name);
    return infer_as(infer, "Gemm");
}

static Status fused_gemm_eval(Eval *eval)
{
    static const char prefix[] = "activation_";
    const Node *node = eval->node;
    Steps steps = {eval, .attributes = node->attributes};
    const Tensor *operands[] = {step_input(&steps, 0), step_input(&steps, 1), step_input(&steps, 2)};
    const Tensor *product = step_with(&steps, "Gemm", node->input_count, operands, 1);
    TRY(steps.status);
    for (size_t i = 0; i < node->attributes.count; i++) {
        const char *name = node->attributes.items[i].name;
        if (strncmp(name, prefix, strlen(prefix)) == 0)
            step_set_float(&steps, name + strlen(prefix), node_float(node, name, 0));
    }
    return steps_finish(&steps, step_unary(&steps, node_string(node, "activation", ""), product));
}

static Status matmul_infer(Infer *infer)
{
    return infer_as(infer, "MatMul");
}

/* `operands` are those of MatMulInteger. */
static Status finish_integer_product(Steps *steps, const Tensor *const *operands, const Tensor *a_scale,
                                     const Tensor *b_scale, int bias)
{
    const Tensor *product = step_converted(steps, step_with(steps, "MatMulInteger", 4, operands, 1), DTYPE_FLOAT32);
    const Tensor *scaled = step_binary(steps, "Mul", product, step_binary(steps, "Mul", a_scale, b_scale));
    return steps_finish(steps, step_add_bias(steps, scaled, bias));
}

static Status integer_to_float_infer(Infer *infer)
{
    enum { A_SCALE = 2 };
    infer->out->dtype = infer->in[A_SCALE]->dtype;
    return matmul_infer(infer);
}

static Status integer_to_float_eval(Eval *eval)
{
    enum { A, B, A_SCALE, B_SCALE, A_ZERO, B_ZERO, BIAS };
    Steps steps = {eval};
    const Tensor *operands[] = {eval->in[A], eval->in[B], eval_input(eval, A_ZERO), eval_input(eval, B_ZERO)};
    return finish_integer_product(&steps, operands, step_input(&steps, A_SCALE), step_input(&steps, B_SCALE), BIAS);
}

static Status dynamic_quantize_eval(Eval *eval)
{
    enum { A, B, B_SCALE, B_ZERO, BIAS };
    enum { CODES, SCALE, ZERO, OUTPUT_COUNT };
    Steps steps = {eval};
    const Tensor *a = step_with(&steps, "DynamicQuantizeLinear", 1, &eval->in[A], OUTPUT_COUNT);
    TRY(steps.status);
    const Tensor *operands[] = {&a[CODES], eval->in[B], &a[ZERO], eval_input(eval, B_ZERO)};
    return finish_integer_product(&steps, operands, &a[SCALE], eval->in[B_SCALE], BIAS);
}

static void fused_matmul_depends(const Link *link, Dependence *on)
{
    if (!node_int(link->node, link->input ? "transBatchB" : "transBatchA", 0))
        depends_as_product(link, on);
}

const OpDef microsoft_product_ops[] = {
    MICROSOFT_OP("FusedMatMul", 1, {2, 2}, {1, 1}, {T_FLOAT, T_AS_0}, {T_AS_0}, .infer = fused_matmul_infer,
                 .eval = fused_matmul_eval, .depends = fused_matmul_depends, .traits = OP_TRANSPOSES,
                 .kind = KIND_PRODUCT, .purposes = {[1] = FOR_WEIGHT}, .halves = HALVES_BOTH,
                 .attributes = "alpha transA transB transBatchA transBatchB", .takes_any_rank = true),
    MICROSOFT_OP("FusedGemm", 1, {2, 3}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0}, {T_AS_0}, .infer = fused_gemm_infer,
                 .eval = fused_gemm_eval, .depends = depends_as_product, .traits = OP_TRANSPOSES, .kind = KIND_PRODUCT,
                 .purposes = {[1] = FOR_WEIGHT, FOR_BIAS},
                 .attributes = "alpha beta transA transB activation activation_alpha activation_beta activation_gamma",
                 .takes_any_rank = true),
    MICROSOFT_OP("MatMulIntegerToFloat", 1, {4, 7}, {1, 1}, {T_BYTE, T_BYTE, T_FLOAT, T_FLOAT, T_AS_0, T_AS_1, T_FLOAT},
                 .infer = integer_to_float_infer, .eval = integer_to_float_eval, .depends = depends_as_product,
                 .kind = KIND_PRODUCT, .purposes = {[1] = FOR_WEIGHT}, .takes_any_rank = true),
    MICROSOFT_OP("DynamicQuantizeMatMul", 1, {3, 5}, {1, 1}, {T_FLOAT32, T_BYTE, T_AS_0, T_AS_1, T_AS_0}, {T_AS_0},
                 .infer = matmul_infer, .eval = dynamic_quantize_eval, .traits = OP_ROUNDS_BY_RANGE,
                 .depends = depends_as_product, .kind = KIND_PRODUCT, .purposes = {[1] = FOR_WEIGHT},
                 .takes_any_rank = true),
    {0},
};
