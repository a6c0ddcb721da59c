/* Activation functions. Those that are gated multiply by a second input. */

#include "ops/families.h"
#include "ops/map.h"

#include <tgmath.h>

#define SELU_ALPHA 1.67326319217681884765625F
#define SELU_GAMMA 1.05070102214813232421875F
#define GELU_CUBIC 0.044715
#define SQRT_2_OVER_PI (M_2_SQRTPI * M_SQRT1_2)

#define SIGMOID(x) (1 / (1 + exp(-(x))))
#define SOFTPLUS(x) (fmax(x, (Number)0) + log1p(exp(-fabs(x))))
#define UNIT_CLAMP(x) ((x) < 0 ? 0 : (x) > 1 ? 1 : (x))
#define GELU(x) ((x) / 2 * erfc(-(x) * (Number)M_SQRT1_2))
#define GELU_TANH(x) ((x)*SIGMOID((Number)(2 * SQRT_2_OVER_PI) * ((x) + (Number)GELU_CUBIC * (x) * (x) * (x))))

static Status activate(Eval *eval, Loop *floats, Loop *doubles, float alpha, float beta)
{
    map_tensors(&(Loops){floats, doubles}, eval->in[0], eval_input(eval, 1), eval->out, alpha, beta);
    return OK;
}

/* The last two arguments give `alpha` and `beta`. */
#define ACTIVATION(name, expression, first, second)                                                                    \
    DEFINE_REAL_LOOPS(name, expression)                                                                                \
    static Status name##_eval(Eval *eval)                                                                              \
    {                                                                                                                  \
        return activate(eval, name##_floats, name##_doubles, first, second);                                           \
    }
#define ATTRIBUTE(name, fallback) node_float(eval->node, name, fallback)

ACTIVATION(celu, x > 0 ? x : alpha * expm1(x / alpha), ATTRIBUTE("alpha", 1), 0)
ACTIVATION(elu, x > 0 ? x : alpha * expm1(x), ATTRIBUTE("alpha", 1), 0)
ACTIVATION(hard_sigmoid, UNIT_CLAMP(alpha *x + beta), ATTRIBUTE("alpha", 0.2F), ATTRIBUTE("beta", 0.5F))
ACTIVATION(hard_swish, UNIT_CLAMP(alpha *x + beta) * x, 1.0F / 6, 0.5F)
ACTIVATION(leaky_relu, x < 0 ? alpha * x : x, ATTRIBUTE("alpha", 0.01F), 0)
ACTIVATION(mish, tanh(SOFTPLUS(x)) * x, 0, 0)
ACTIVATION(prelu, x < 0 ? x * y : x, 0, 0)
ACTIVATION(selu, (x > 0 ? x : alpha * expm1(x)) * beta, ATTRIBUTE("alpha", SELU_ALPHA), ATTRIBUTE("gamma", SELU_GAMMA))
ACTIVATION(shrink, x<-alpha ? x + beta : x> alpha ? x - beta : 0, ATTRIBUTE("lambd", 0.5F), ATTRIBUTE("bias", 0))
ACTIVATION(sigmoid, SIGMOID(x), 0, 0)
ACTIVATION(softplus, isnan(x) ? x : SOFTPLUS(x), 0, 0)
ACTIVATION(softsign, x / (1 + fabs(x)), 0, 0)
ACTIVATION(swiglu, SIGMOID(alpha *x) * x * y, ATTRIBUTE("alpha", 1), 0)
ACTIVATION(swish, SIGMOID(alpha *x) * x, ATTRIBUTE("alpha", 1), 0)
ACTIVATION(thresholded_relu, x > alpha ? x : 0, ATTRIBUTE("alpha", 1), 0)

ACTIVATION(gelu_exact, GELU(x), 0, 0)
ACTIVATION(gelu_tanh, GELU_TANH(x), 0, 0)
ACTIVATION(geglu_exact, GELU(x) * y, 0, 0)
ACTIVATION(geglu_tanh, GELU_TANH(x) * y, 0, 0)

static const char *const approximations[] = {"none", "tanh", NULL};

static Status gated_infer(Infer *infer)
{
    const Type *gate = infer->in[0], *linear = infer_input(infer, 1);
    TRY(require_rank(infer, 1, gate->rank, gate->rank));
    for (int axis = 0; linear && axis < gate->rank; axis++)
        TRY(require_equal(infer, gate->dims[axis], linear->dims[axis], "the sizes of the two inputs"));
    return infer_same_shape(infer);
}

static Status gelu_infer(Infer *infer)
{
    int approximate;
    TRY(infer_choice(infer, "approximate", approximations, &approximate));
    return gated_infer(infer);
}

static Status gelu_eval(Eval *eval)
{
    bool approximate = eval_choice(eval, "approximate", approximations);
    if (eval_input(eval, 1))
        return approximate ? geglu_tanh_eval(eval) : geglu_exact_eval(eval);
    return approximate ? gelu_tanh_eval(eval) : gelu_exact_eval(eval);
}

#define ENTRY(name, since, inputs, rule, infer_function, eval_function, ...)                                           \
    ONNX_OP(name, since, {inputs, inputs}, {1, 1}, {rule, T_AS_0}, {T_AS_0}, OP_ELEMENTWISE,                           \
            .infer = (infer_function), .eval = (eval_function), __VA_ARGS__)
#define PLAIN(name, since, eval_function, ...)                                                                         \
    ENTRY(name, since, 1, T_FLOAT, infer_same_shape, eval_function, __VA_ARGS__)

const OpDef activation_ops[] = {
    PLAIN("Celu", 12, celu_eval),
    PLAIN("Elu", 6, elu_eval, .halves = HALVES_FLOAT16),
    PLAIN("HardSigmoid", 6, hard_sigmoid_eval, .halves = HALVES_FLOAT16),
    PLAIN("HardSwish", 14, hard_swish_eval, .halves = HALVES_FLOAT16),
    PLAIN("LeakyRelu", 6, leaky_relu_eval, .halves = HALVES_FLOAT16),
    PLAIN("Mish", 18, mish_eval),
    PLAIN("Selu", 6, selu_eval, .halves = HALVES_FLOAT16),
    PLAIN("Sigmoid", 6, sigmoid_eval, .halves = HALVES_BOTH, .formula = {PRIMITIVE_SIGMOID}),
    PLAIN("Softplus", 1, softplus_eval, .halves = HALVES_FLOAT16),
    PLAIN("Softsign", 1, softsign_eval),
    PLAIN("Swish", 24, swish_eval),
    PLAIN("ThresholdedRelu", 1, thresholded_relu_eval),
    ENTRY("GeGLU", 29, 2, T_FLOAT, gelu_infer, gelu_eval),
    ENTRY("Gelu", 20, 1, T_FLOAT, gelu_infer, gelu_eval, .halves = HALVES_BOTH),
    ENTRY("PRelu", 7, 2, T_NUMBER, infer_broadcast, prelu_eval, .halves = HALVES_FLOAT16),
    ENTRY("Shrink", 9, 1, T_NUMBER, infer_same_shape, shrink_eval),
    ENTRY("SwiGLU", 28, 2, T_FLOAT, gated_infer, swiglu_eval),
    {0},
};
