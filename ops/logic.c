/* Comparisons, truth values, bits and selection. */

#include "ops/elements.h"
#include "ops/families.h"
#include "ops/map.h"
#include "ops/walk.h"

#include <math.h>
#include <string.h>

enum { WORD_BITS = 64 };

#define DEFINE_EVAL(name, ...)                                                                                         \
    static Status name##_eval(Eval *eval)                                                                              \
    {                                                                                                                  \
        map_tensors(&(Loops){__VA_ARGS__}, eval->in[0], eval_input(eval, 1), eval->out, 0, 0);                         \
        return OK;                                                                                                     \
    }

#define DEFINE_REAL_TEST(name, expression)                                                                             \
    DEFINE_LOOP(name##_floats, float, uint8_t, expression)                                                             \
    DEFINE_LOOP(name##_doubles, double, uint8_t, expression)

#define COMPARISON(name, expression)                                                                                   \
    DEFINE_REAL_TEST(name, expression)                                                                                 \
    DEFINE_LOOP(name##_integers, int64_t, uint8_t, expression)                                                         \
    DEFINE_LOOP(name##_naturals, uint64_t, uint8_t, expression)                                                        \
    DEFINE_EVAL(name, name##_floats, name##_doubles, name##_integers, name##_naturals, .gives_bool = true)             \
    DEFINE_TRACKING_INFER(name##_infer, 2, rule_##name)

COMPARISON(equal, x == y)
COMPARISON(less, x < y)
COMPARISON(less_or_equal, x <= y)
COMPARISON(greater, x > y)
COMPARISON(greater_or_equal, x >= y)

#define CONNECTIVE(name, operands, expression)                                                                         \
    DEFINE_LOOP(name##_bools, uint8_t, uint8_t, expression)                                                            \
    DEFINE_EVAL(name, .bools = name##_bools)                                                                           \
    DEFINE_TRACKING_INFER(name##_infer, operands, rule_##name)

CONNECTIVE(not, 1, !x)
CONNECTIVE(and, 2, (x != 0) & (y != 0))
CONNECTIVE(or, 2, (x | y) != 0)
CONNECTIVE(xor, 2, !x != !y)

#define BITWISE(name, expression)                                                                                      \
    DEFINE_LOOP(name##_integers, int64_t, int64_t, expression)                                                         \
    DEFINE_EVAL(name, .integers = name##_integers)

BITWISE(bitwise_not, ~x)
BITWISE(bitwise_and, (x & y))
BITWISE(bitwise_or, x | y)
BITWISE(bitwise_xor, x ^ y)

DEFINE_LOOP(shift_left_integers, uint64_t, uint64_t, y < WORD_BITS ? x << y : 0)
DEFINE_EVAL(shift_left, .integers = shift_left_integers)
DEFINE_LOOP(shift_right_integers, int64_t, int64_t, x >> ((uint64_t)y < WORD_BITS ? y : WORD_BITS - 1))
DEFINE_LOOP(shift_right_naturals, uint64_t, uint64_t, y < WORD_BITS ? x >> y : 0)
DEFINE_EVAL(shift_right, .integers = shift_right_integers, .naturals = shift_right_naturals)

static const char *const directions[] = {"LEFT", "RIGHT", NULL};

static Status shift_infer(Infer *infer)
{
    int direction;
    TRY(infer_choice(infer, "direction", directions, &direction));
    return infer_broadcast(infer);
}

static Status shift_eval(Eval *eval)
{
    return eval_choice(eval, "direction", directions) ? shift_right_eval(eval) : shift_left_eval(eval);
}

DEFINE_REAL_TEST(is_nan, isnan(x) != 0)
DEFINE_EVAL(is_nan, is_nan_floats, is_nan_doubles, .gives_bool = true)
DEFINE_REAL_TEST(is_inf, isinf(x) && (x > 0 ? alpha : beta) != 0)

static Status is_inf_eval(Eval *eval)
{
    bool positive = node_int(eval->node, "detect_positive", 1), negative = node_int(eval->node, "detect_negative", 1);
    map_tensors(&(Loops){is_inf_floats, is_inf_doubles, .gives_bool = true}, eval->in[0], NULL, eval->out, positive,
                negative);
    return OK;
}

DEFINE_TRACKING_INFER(where_infer, 3, rule_where)

enum { CONDITION, IF_TRUE, IF_FALSE, CHOSEN, WHERE_WALKERS };

/* Inlined with a constant size, the memcpy is one move. */
static inline void select_row(int64_t size, const Walk *walk, char *const *rows)
{
    const char *condition = rows[CONDITION], *if_true = rows[IF_TRUE], *if_false = rows[IF_FALSE];
    int64_t step = walk->step[CONDITION], true_step = walk->step[IF_TRUE] * size,
            false_step = walk->step[IF_FALSE] * size;
    char *chosen = rows[CHOSEN];
    for (int64_t i = 0, length = walk->length; i < length; i++)
        memcpy(chosen + i * size, condition[i * step] ? if_true + i * true_step : if_false + i * false_step,
               (size_t)size);
}

static Status where_eval(Eval *eval)
{
    const Tensor *out = eval->out,
                 *tensors[WHERE_WALKERS] = {eval->in[CONDITION], eval->in[IF_TRUE], eval->in[IF_FALSE], out};
    Layout layouts[WHERE_WALKERS];
    for (int i = 0; i < WHERE_WALKERS; i++)
        layouts[i] = broadcast_layout(tensors[i]->rank, tensors[i]->dims, out->rank);
    size_t size = dtype_size(out->dtype);
    Walk walk;
    walk_start(&walk, out->rank, out->dims, WHERE_WALKERS, layouts);
    while (walk_next(&walk)) {
        char *rows[WHERE_WALKERS];
        for (int i = 0; i < WHERE_WALKERS; i++)
            rows[i] = element_at(tensors[i], walk.at[i]);
        if (size == sizeof(float))
            select_row(sizeof(float), &walk, rows);
        else if (size == sizeof(int64_t))
            select_row(sizeof(int64_t), &walk, rows);
        else if (size == sizeof(uint16_t))
            select_row(sizeof(uint16_t), &walk, rows);
        else
            select_row((int64_t)size, &walk, rows);
    }
    return OK;
}

#define ENTRY(name, since, inputs, rule, result, infer_function, eval_function, ...)                                   \
    ONNX_OP(name, since, {inputs, inputs}, {1, 1}, {rule, T_AS_0}, {result}, OP_ELEMENTWISE,                           \
            .infer = (infer_function), .eval = (eval_function), __VA_ARGS__)

const OpDef logic_ops[] = {
    ENTRY("Equal", 7, 2, T_NUMBER, T_BOOL, equal_infer, equal_eval, .halves = HALVES_FLOAT16,
          .formula = {PRIMITIVE_EQUAL}),
    ENTRY("Less", 7, 2, T_NUMBER, T_BOOL, less_infer, less_eval, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_LESS}),
    ENTRY("LessOrEqual", 12, 2, T_NUMBER, T_BOOL, less_or_equal_infer, less_or_equal_eval, .halves = HALVES_FLOAT16,
          .formula = {PRIMITIVE_LESS, .swapped = true, .negated = true}),
    ENTRY("Greater", 7, 2, T_NUMBER, T_BOOL, greater_infer, greater_eval, .halves = HALVES_FLOAT16,
          .formula = {PRIMITIVE_LESS, .swapped = true}),
    ENTRY("GreaterOrEqual", 12, 2, T_NUMBER, T_BOOL, greater_or_equal_infer, greater_or_equal_eval,
          .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_LESS, .negated = true}),
    ENTRY("IsNaN", 9, 1, T_FLOAT, T_BOOL, infer_same_shape, is_nan_eval, .halves = HALVES_FLOAT16,
          .formula = {PRIMITIVE_IS_NAN}),
    ENTRY("IsInf", 10, 1, T_FLOAT, T_BOOL, infer_same_shape, is_inf_eval, .formula = {PRIMITIVE_IS_INFINITE}),
    ENTRY("Not", 1, 1, T_BOOL, T_BOOL, not_infer, not_eval, .formula = {PRIMITIVE_NOT}),
    ENTRY("And", 7, 2, T_BOOL, T_BOOL, and_infer, and_eval, .formula = {PRIMITIVE_MIN}),
    ENTRY("Or", 7, 2, T_BOOL, T_BOOL, or_infer, or_eval, .formula = {PRIMITIVE_MAX}),
    ENTRY("Xor", 7, 2, T_BOOL, T_BOOL, xor_infer, xor_eval, .formula = {PRIMITIVE_EQUAL, .negated = true}),
    ENTRY("BitwiseNot", 18, 1, T_INTEGER, T_AS_0, infer_same_shape, bitwise_not_eval),
    ENTRY("BitwiseAnd", 18, 2, T_INTEGER, T_AS_0, infer_broadcast, bitwise_and_eval),
    ENTRY("BitwiseOr", 18, 2, T_INTEGER, T_AS_0, infer_broadcast, bitwise_or_eval),
    ENTRY("BitwiseXor", 18, 2, T_INTEGER, T_AS_0, infer_broadcast, bitwise_xor_eval),
    ENTRY("BitShift", 11, 2, T_INTEGER, T_AS_0, shift_infer, shift_eval),
    ONNX_OP("Where", 9, {3, 3}, {1, 1}, {T_BOOL, T_ANY, T_AS_1}, {T_AS_1}, OP_ELEMENTWISE, .infer = where_infer,
            .eval = where_eval, .kind = KIND_MOVER, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_SELECT}),
    {0},
};
