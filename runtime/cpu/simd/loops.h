#ifndef RUNTIME_CPU_SIMD_LOOPS_H
#define RUNTIME_CPU_SIMD_LOOPS_H

/* Defines every inner loop for the instruction set of the file that includes it. */

#include "runtime/cpu/simd/convert.h"
#include "runtime/cpu/simd/lone_query.h"
#include "runtime/cpu/simd/rounding.h"

/* Two passes, since the mean of squares less the squared mean cancels where the mean is large. */
static void normalize(const RowNorm *norm, const float *source, float *target)
{
    const int64_t width = norm->width;
    const float *gamma = norm->gamma, *beta = norm->beta;
    Floats sums = splat(0), squares = splat(0);
    for (int64_t i = 0; norm->centered && i < width; i += LANES)
        sums += load_up_to(source + i, width - i, 0);
    float mean = sum_lanes(sums) / (float)width;
    for (int64_t i = 0; i < width; i += LANES) {
        Floats deviation = load_up_to(source + i, width - i, mean) - mean;
        squares += deviation * deviation;
    }
    float inverse = 1 / sqrtf(sum_lanes(squares) / (float)width + norm->epsilon);
    for (int64_t i = 0; i < width; i += LANES) {
        Floats y = (load_up_to(source + i, width - i, 0) - mean) * inverse * load_up_to(gamma + i, width - i, 0);
        store_up_to(target + i, width - i, beta ? y + load_up_to(beta + i, width - i, 0) : y);
    }
}

#define UNARY_CASE(operation, formula)                                                                                 \
    case operation:                                                                                                    \
        for (int64_t i = 0; i < count; i += LANES) {                                                                   \
            Floats x = load_up_to(source + i, count - i, 0);                                                           \
            store_up_to(target + i, count - i, formula);                                                               \
        }                                                                                                              \
        break

static void unary(Unary operation, float alpha, const float *source, float *target, int64_t count)
{
    switch (operation) {
        UNARY_CASE(UNARY_IDENTITY, x);
        UNARY_CASE(UNARY_SCALE, alpha * x);
        UNARY_CASE(UNARY_SQUARE, x * x);
        UNARY_CASE(UNARY_RELU, larger(splat(0), x));
        UNARY_CASE(UNARY_SIGMOID, sigmoid(x));
        UNARY_CASE(UNARY_TANH, hyperbolic_tangent(x));
        UNARY_CASE(UNARY_ERF, error_function(x));
        UNARY_CASE(UNARY_GELU, gelu(x));
        UNARY_CASE(UNARY_TANH_GELU, tanh_gelu(x));
        UNARY_CASE(UNARY_SWISH, x * sigmoid(alpha * x));
    }
}

#define BINARY_CASE(operation, formula)                                                                                \
    case operation:                                                                                                    \
        for (int64_t i = 0; i < count; i += LANES) {                                                                   \
            Floats x = load_up_to(a + i, count - i, 0), y = load_up_to(b + i, count - i, 1);                           \
            store_up_to(target + i, count - i, formula);                                                               \
        }                                                                                                              \
        break

static void binary(Binary operation, const float *a, const float *b, float *target, int64_t count)
{
    switch (operation) {
        BINARY_CASE(BINARY_ADD, x + y);
        BINARY_CASE(BINARY_SUBTRACT, x - y);
        BINARY_CASE(BINARY_MULTIPLY, x * y);
        BINARY_CASE(BINARY_DIVIDE, x / y);
    }
}

static void select_by(const float *condition, const float *chosen, const float *otherwise, float *target, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load_up_to(chosen + i, count - i, 0), y = load_up_to(otherwise + i, count - i, 0);
        store_up_to(target + i, count - i, choose(load_up_to(condition + i, count - i, 0) != 0, x, y));
    }
}

static void fill(float value, float *target, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        store_up_to(target + i, count - i, splat(value));
}

#define SIMD_LOOPS(name)                                                                                               \
    {                                                                                                                  \
        name, LANES, PANEL_WIDTH, TILE_ROWS, BYTE_PLANES, multiply, dequantize, multiply_coded, multiply_bytes,        \
            take_row, round_row, widen_range, to_bytes, from_bytes, softmax_step, lone_step, softmax, find_largest,    \
            weigh, normalize, unary, binary, select_by, fill, widen, narrow                                            \
    }

#endif
