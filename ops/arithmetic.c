/* Arithmetic on two or more broadcast inputs. Integers wrap around. */

#include "ops/elements.h"
#include "ops/families.h"
#include "ops/map.h"

#include <tgmath.h>

static int64_t floored_remainder(int64_t x, int64_t y)
{
    return dim_mod(dim_of(x), dim_of(y)).constant;
}

static double floored_real_remainder(double x, double y)
{
    double remainder = fmod(x, y);
    if (remainder == 0)
        return copysign(0.0, y);
    return (remainder < 0) != (y < 0) ? remainder + y : remainder;
}

static uint64_t integer_power(int64_t base, int64_t exponent)
{
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    uint64_t result = 1, square = (uint64_t)base;
    for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, square *= square)
        if (bits & 1)
            result *= square;
    return result;
}

DEFINE_REAL_LOOPS(add, x + y)
DEFINE_LOOP(add_integers, uint64_t, uint64_t, x + y)
const Loops add_loops = {add_floats, add_doubles, add_integers};

DEFINE_REAL_LOOPS(sub, x - y)
DEFINE_LOOP(sub_integers, uint64_t, uint64_t, x - y)
const Loops sub_loops = {sub_floats, sub_doubles, sub_integers};

DEFINE_REAL_LOOPS(mul, (x * y))
DEFINE_LOOP(mul_integers, uint64_t, uint64_t, (x * y))
const Loops mul_loops = {mul_floats, mul_doubles, mul_integers};

DEFINE_REAL_LOOPS(div, x / y)
DEFINE_LOOP(div_integers, int64_t, uint64_t, y == -1 ? -(uint64_t)x : (uint64_t)(x / y))
DEFINE_LOOP(div_naturals, uint64_t, uint64_t, x / y)
const Loops div_loops = {div_floats, div_doubles, div_integers, div_naturals};

DEFINE_REAL_LOOPS(mod, floored_real_remainder(x, y))
DEFINE_LOOP(mod_integers, int64_t, int64_t, floored_remainder(x, y))
DEFINE_LOOP(mod_naturals, uint64_t, uint64_t, x % y)
static const Loops mod_loops = {mod_floats, mod_doubles, mod_integers, mod_naturals};

DEFINE_REAL_LOOPS(fmod, fmod(x, y))
DEFINE_LOOP(fmod_integers, int64_t, int64_t, y == -1 ? 0 : x % y)
static const Loops fmod_loops = {fmod_floats, fmod_doubles, fmod_integers, mod_naturals};

DEFINE_REAL_LOOPS(min, x < y || isnan(x) ? x : y)
DEFINE_LOOP(min_integers, int64_t, int64_t, x < y ? x : y)
DEFINE_LOOP(min_naturals, uint64_t, uint64_t, x < y ? x : y)
const Loops min_loops = {min_floats, min_doubles, min_integers, min_naturals};

DEFINE_REAL_LOOPS(max, x > y || isnan(x) ? x : y)
DEFINE_LOOP(max_integers, int64_t, int64_t, x > y ? x : y)
DEFINE_LOOP(max_naturals, uint64_t, uint64_t, x > y ? x : y)
const Loops max_loops = {max_floats, max_doubles, max_integers, max_naturals};

DEFINE_REAL_LOOPS(pow, y == 2 ? x * x : pow(x, y))
DEFINE_LOOP(pow_integers, int64_t, uint64_t, integer_power(x, y))

#define DEFINE_OPERATION(name)                                                                                         \
    DEFINE_TRACKING_INFER(name##_infer, 2, rule_##name)                                                                \
    static Status name##_eval(Eval *eval)                                                                              \
    {                                                                                                                  \
        return map_inputs(eval, &name##_loops);                                                                        \
    }

DEFINE_OPERATION(add)
DEFINE_OPERATION(sub)
DEFINE_OPERATION(mul)
DEFINE_OPERATION(min)
DEFINE_OPERATION(max)
DEFINE_TRACKING_INFER(div_infer, 2, rule_div)
DEFINE_TRACKING_INFER(mod_infer, 2, node_int(infer->node, "fmod", 0) ? rule_fmod : rule_mod)

static Status divide(Eval *eval, const Loops *loops)
{
    const Tensor *divisor = eval->in[1];
    for (int64_t i = 0, count = dtype_is_float(divisor->dtype) ? 0 : tensor_count(divisor); i < count; i++)
        if (tensor_integer(divisor, i) == 0)
            return fail(eval->err, BAD_INPUT, "integer division by zero");
    return map_inputs(eval, loops);
}

static Status div_eval(Eval *eval)
{
    return divide(eval, &div_loops);
}

static Status mod_eval(Eval *eval)
{
    return divide(eval, node_int(eval->node, "fmod", 0) ? &fmod_loops : &mod_loops);
}

static Status pow_eval(Eval *eval)
{
    bool real_exponent = dtype_is_float(eval->in[1]->dtype);
    return map_inputs(eval, &(Loops){pow_floats, pow_doubles, real_exponent ? NULL : pow_integers});
}

static Status mean_eval(Eval *eval)
{
    Tensor total;
    double count = eval->node->input_count;
    TRY(eval_staging(eval, eval->out, wide_dtype(eval->out->dtype), &total));
    fill_tensor(&total, NULL);
    for (int i = 0; i < eval->node->input_count; i++)
        map_tensors(&add_loops, &total, eval->in[i], &total, 0, 0);
    map_tensors(&div_loops, &total, &(Tensor){DTYPE_FLOAT64, .data = &count}, eval->out, 0, 0);
    return OK;
}

static Status clip_infer(Infer *infer)
{
    TRY(require_scalar(infer, 1));
    TRY(require_scalar(infer, 2));
    TRY(infer_same_shape(infer));

    List value = infer_list(infer, 0, NULL), low = infer_list(infer, 1, NULL), high = infer_list(infer, 2, NULL);
    Dim *elements = value.known && low.known && high.known ? track_output(infer) : NULL;
    for (int i = 0; elements && i < value.count; i++) {
        elements[i] = low.given ? dim_max(list_at(&value, i), list_at(&low, 0)) : list_at(&value, i);
        elements[i] = high.given ? dim_min(elements[i], list_at(&high, 0)) : elements[i];
    }
    return OK;
}

/* Before opset 11 the bounds were attributes. One that is absent is the type's last finite number. */
static void apply_bound(Eval *eval, int input, const char *attribute, double sign, const Loops *loops)
{
    const Tensor *given = eval_input(eval, input);
    double number = given ? tensor_double(given, 0) : node_float(eval->node, attribute, NAN);
    if (!given && isnan(number) && dtype_is_float(eval->out->dtype))
        number = sign * dtype_max(eval->out->dtype);
    Tensor bound = {given ? given->dtype : DTYPE_FLOAT64, .data = given ? given->data : &number};
    if (!isnan(number))
        map_tensors(loops, eval->out, &bound, eval->out, 0, 0);
}

static Status clip_eval(Eval *eval)
{
    TRY(eval_copy(eval));
    apply_bound(eval, 1, "min", -1, &max_loops);
    apply_bound(eval, 2, "max", 1, &min_loops);
    return OK;
}

#define ENTRY(name, since, least, most, rule, infer_function, eval_function, ...)                                      \
    ONNX_OP(name, since, {least, most}, {1, 1}, {rule, T_AS_0}, {T_AS_0}, OP_ELEMENTWISE | OP_EXACT_RULES,             \
            .infer = (infer_function), .eval = (eval_function), __VA_ARGS__)

const OpDef arithmetic_ops[] = {
    ENTRY("Add", 7, 2, 2, T_NUMBER, add_infer, add_eval, .halves = HALVES_BOTH, .formula = {PRIMITIVE_ADD}),
    ENTRY("Sub", 7, 2, 2, T_NUMBER, sub_infer, sub_eval, .halves = HALVES_BOTH, .formula = {PRIMITIVE_SUB}),
    ENTRY("Mul", 7, 2, 2, T_NUMBER, mul_infer, mul_eval, .halves = HALVES_BOTH, .formula = {PRIMITIVE_MUL}),
    ENTRY("Div", 7, 2, 2, T_NUMBER, div_infer, div_eval, .halves = HALVES_BOTH, .formula = {PRIMITIVE_DIV},
          .is_unbounded = true),
    ENTRY("Mod", 10, 2, 2, T_NUMBER, mod_infer, mod_eval, .formula = {PRIMITIVE_MOD}),
    ENTRY("Sum", 6, 1, VARIADIC, T_NUMBER, add_infer, add_eval, .halves = HALVES_BOTH, .formula = {PRIMITIVE_ADD}),
    ENTRY("Mean", 6, 1, VARIADIC, T_FLOAT, infer_broadcast, mean_eval),
    ENTRY("Min", 6, 1, VARIADIC, T_NUMBER, min_infer, min_eval, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_MIN}),
    ENTRY("Max", 6, 1, VARIADIC, T_NUMBER, max_infer, max_eval, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_MAX}),
    ONNX_OP("Pow", 7, {2, 2}, {1, 1}, {T_NUMBER, T_NUMBER}, {T_AS_0}, OP_ELEMENTWISE, .infer = infer_broadcast,
            .eval = pow_eval, .halves = HALVES_FLOAT16, .is_unbounded = true),
    ONNX_OP("Clip", 6, {1, 3}, {1, 1}, {T_NUMBER, T_AS_0, T_AS_0}, {T_AS_0}, OP_ELEMENTWISE, .infer = clip_infer,
            .eval = clip_eval, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_CLIP}),
    {0},
};
