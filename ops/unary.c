/* Functions of one number. */

#include "ops/elements.h"
#include "ops/families.h"
#include "ops/map.h"

#include <tgmath.h>

#define DEFINE_EVAL(name, ...)                                                                                         \
    static Status name##_eval(Eval *eval)                                                                              \
    {                                                                                                                  \
        map_tensors(&(Loops){name##_floats, name##_doubles, __VA_ARGS__}, eval->in[0], NULL, eval->out, 0, 0);         \
        return OK;                                                                                                     \
    }

#define REAL_FUNCTION(name, expression)                                                                                \
    DEFINE_REAL_LOOPS(name, expression)                                                                                \
    DEFINE_EVAL(name, NULL)

REAL_FUNCTION(acos, acos(x))
REAL_FUNCTION(acosh, acosh(x))
REAL_FUNCTION(asin, asin(x))
REAL_FUNCTION(asinh, asinh(x))
REAL_FUNCTION(atan, atan(x))
REAL_FUNCTION(atanh, atanh(x))
REAL_FUNCTION(ceil, ceil(x))
REAL_FUNCTION(cos, cos(x))
REAL_FUNCTION(cosh, cosh(x))
REAL_FUNCTION(erf, erf(x))
REAL_FUNCTION(exp, exp(x))
REAL_FUNCTION(expm1, expm1(x))
REAL_FUNCTION(floor, floor(x))
REAL_FUNCTION(log, log(x))
REAL_FUNCTION(log1p, log1p(x))
REAL_FUNCTION(reciprocal, 1 / x)
REAL_FUNCTION(round, nearbyint(x))
REAL_FUNCTION(sign, x > 0 ? 1 : x < 0 ? -1 : x)
REAL_FUNCTION(sin, sin(x))
REAL_FUNCTION(sinh, sinh(x))
REAL_FUNCTION(sqrt, sqrt(x))
REAL_FUNCTION(tan, tan(x))
REAL_FUNCTION(tanh, tanh(x))

DEFINE_REAL_LOOPS(neg, -x)
DEFINE_LOOP(neg_integers, uint64_t, uint64_t, -x)
DEFINE_EVAL(neg, neg_integers)

DEFINE_REAL_LOOPS(abs, fabs(x))
DEFINE_LOOP(abs_integers, int64_t, uint64_t, x < 0 ? -(uint64_t)x : (uint64_t)x)
DEFINE_LOOP(abs_naturals, uint64_t, uint64_t, x)
DEFINE_EVAL(abs, abs_integers, abs_naturals)

DEFINE_REAL_LOOPS(relu, x < 0 ? 0 : x)
DEFINE_LOOP(relu_integers, int64_t, int64_t, x < 0 ? 0 : x)
DEFINE_EVAL(relu, relu_integers)

DEFINE_TRACKING_INFER(neg_infer, 1, rule_negate)
DEFINE_TRACKING_INFER(abs_infer, 1, rule_abs)

#define UNARY(name, since, rule, infer_function, eval_function, ...)                                                   \
    ONNX_OP(name, since, {1, 1}, {1, 1}, {rule}, {T_AS_0}, OP_ELEMENTWISE, .infer = (infer_function),                  \
            .eval = (eval_function), __VA_ARGS__)
#define REAL(name, since, eval_function, ...) UNARY(name, since, T_FLOAT, infer_same_shape, eval_function, __VA_ARGS__)

const OpDef unary_ops[] = {
    UNARY("Abs", 6, T_NUMBER, abs_infer, abs_eval, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_ABS}),
    UNARY("Erf", 9, T_NUMBER, infer_same_shape, erf_eval, .halves = HALVES_FLOAT16),
    UNARY("Neg", 6, T_NUMBER, neg_infer, neg_eval, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_NEGATE}),
    UNARY("Relu", 6, T_NUMBER, infer_same_shape, relu_eval, .halves = HALVES_BOTH),
    UNARY("Sign", 9, T_NUMBER, infer_same_shape, sign_eval),
    REAL("Acos", 7, acos_eval),
    REAL("Acosh", 9, acosh_eval),
    REAL("Asin", 7, asin_eval),
    REAL("Asinh", 9, asinh_eval),
    REAL("Atan", 7, atan_eval),
    REAL("Atanh", 9, atanh_eval, .is_unbounded = true),
    REAL("Ceil", 6, ceil_eval),
    REAL("Cos", 7, cos_eval, .formula = {PRIMITIVE_COS}),
    REAL("Cosh", 9, cosh_eval, .is_unbounded = true),
    REAL("Exp", 6, exp_eval, .is_unbounded = true, .formula = {PRIMITIVE_EXP}),
    REAL("Expm1", 29, expm1_eval, .is_unbounded = true),
    REAL("Floor", 6, floor_eval),
    REAL("Log", 6, log_eval, .is_unbounded = true, .formula = {PRIMITIVE_LOG}),
    REAL("Log1p", 29, log1p_eval, .is_unbounded = true),
    REAL("Reciprocal", 6, reciprocal_eval, .is_unbounded = true, .formula = {PRIMITIVE_RECIPROCAL}),
    REAL("Round", 11, round_eval),
    REAL("Sin", 7, sin_eval, .formula = {PRIMITIVE_SIN}),
    REAL("Sinh", 9, sinh_eval, .is_unbounded = true),
    REAL("Sqrt", 6, sqrt_eval, .halves = HALVES_FLOAT16),
    REAL("Tan", 7, tan_eval, .is_unbounded = true),
    REAL("Tanh", 6, tanh_eval, .halves = HALVES_BOTH, .formula = {PRIMITIVE_TANH}),
    {0},
};
