#ifndef OPS_MAP_H
#define OPS_MAP_H

/* Runs a loop over dense elements on tensors of any type and any broadcast. */

#include "ops/eval.h"

typedef struct {
    const void *x, *y;
    void *out; /* may be `x` */
    int64_t count;
    double alpha, beta; /* the operator's attributes */
} Row;

typedef void Loop(const Row *row);

/* One operation, for each type to compute in. Where a loop is missing, the one before it serves. */
typedef struct {
    Loop *floats, *doubles, *integers, *naturals, *bools; /* `bools` falls back on `integers` */
    bool gives_bool;
} Loops;

/* Defines a Loop. The expression sees `x`, `y`, `alpha` and `beta`; for one operand, `y` is `x`. */
#define DEFINE_LOOP(name, In, Out, expression)                                                                         \
    static void name(const Row *row)                                                                                   \
    {                                                                                                                  \
        typedef In Number;                                                                                             \
        typedef Out Result;                                                                                            \
        const Number *xs = row->x, *ys = row->y;                                                                       \
        Result *out = row->out;                                                                                        \
        __attribute__((unused)) const Number alpha = (Number)row->alpha, beta = (Number)row->beta;                     \
        for (int64_t i = 0, count = row->count; i < count; i++) {                                                      \
            __attribute__((unused)) const Number x = xs[i], y = ys[i];                                                 \
            out[i] = (Result)(expression);                                                                             \
        }                                                                                                              \
    }

/* Defines name_floats and name_doubles. Write the expression with <tgmath.h>. */
#define DEFINE_REAL_LOOPS(name, expression)                                                                            \
    DEFINE_LOOP(name##_floats, float, float, expression)                                                               \
    DEFINE_LOOP(name##_doubles, double, double, expression)

/* Computes in the type that suits `x`. `y` may be NULL, and `out` may be `x`. */
void map_tensors(const Loops *loops, const Tensor *x, const Tensor *y, Tensor *out, double alpha, double beta);
/* Folds the loops over all inputs, and rounds once. */
Status map_inputs(Eval *eval, const Loops *loops);

extern const Loops add_loops, sub_loops, mul_loops, div_loops, min_loops, max_loops;

#endif
