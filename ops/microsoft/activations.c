#include "ops/families.h"
#include "ops/microsoft/defaults.h"
#include "ops/microsoft/steps.h"
#include "ops/sizes.h"

static Status biased_infer(Infer *infer)
{
    TRY(require_rank(infer, 0, infer_input(infer, 1) ? 1 : 0, MAX_RANK));
    const Type *x = infer->in[0];
    if (x->rank > 0)
        TRY(require_sizes(infer, 1, "the bias", SIZES(x->dims[x->rank - 1])));
    return infer_same_shape(infer);
}

static Status gelu_eval(Eval *eval)
{
    Steps steps = {eval};
    const Tensor *x = step_add_bias(&steps, step_input(&steps, 0), 1);
    if (node_is_microsoft(eval->node, "FastGelu"))
        step_set_string(&steps, "approximate", "tanh");
    return steps_finish(&steps, step_unary(&steps, "Gelu", x));
}

static Status quick_gelu_eval(Eval *eval)
{
    Steps steps = {eval};
    const Tensor *x = step_input(&steps, 0);
    const Tensor *alpha = step_scalar(&steps, x, node_float(eval->node, "alpha", QUICK_GELU_ALPHA));
    const Tensor *gate = step_unary(&steps, "Sigmoid", step_binary(&steps, "Mul", x, alpha));
    return steps_finish(&steps, step_binary(&steps, "Mul", x, gate));
}

const OpDef microsoft_activation_ops[] = {
    MICROSOFT_OP("Gelu", 1, {1, 1}, {1, 1}, {T_FLOAT}, {T_AS_0}, OP_ELEMENTWISE, .infer = infer_same_shape,
                 .eval = gelu_eval, .halves = HALVES_BOTH),
    MICROSOFT_OP("BiasGelu", 1, {2, 2}, {1, 1}, {T_FLOAT, T_AS_0}, {T_AS_0}, OP_ELEMENTWISE, .infer = biased_infer,
                 .eval = gelu_eval, .halves = HALVES_BOTH),
    MICROSOFT_OP("FastGelu", 1, {1, 2}, {1, 1}, {T_FLOAT, T_AS_0}, {T_AS_0}, OP_ELEMENTWISE, .infer = biased_infer,
                 .eval = gelu_eval, .halves = HALVES_BOTH),
    MICROSOFT_OP("QuickGelu", 1, {1, 1}, {1, 1}, {T_FLOAT}, {T_AS_0}, OP_ELEMENTWISE, .infer = infer_same_shape,
                 .eval = quick_gelu_eval, .halves = HALVES_BOTH, .attributes = "alpha"),
    {0},
};
