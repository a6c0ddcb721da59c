#ifndef RUNTIME_CPU_SIMD_FUNCTIONS_H
#define RUNTIME_CPU_SIMD_FUNCTIONS_H

/* Transcendental functions, each within a few float32 roundings of the truth. NaN stays NaN. */

#include "runtime/cpu/simd/vector.h"

#include <float.h>
#include <math.h>

/* The highest power comes first. */
INLINE Floats polynomial(Floats x, const float *coefficients, size_t count)
{
    Floats sum = splat(coefficients[0]);
    UNROLLED
    for (size_t i = 1; i < count; i++)
        sum = sum * x + coefficients[i];
    return sum;
}

#define POLYNOMIAL(x, coefficients) polynomial(x, coefficients, sizeof(coefficients) / sizeof(float))

/* e^x for x <= 0. A result too small to be a normal float is 0. */
INLINE Floats decay(Floats x)
{
    static const float series[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
    /* Adding `rounder` leaves the nearest integer in the lowest bits. ln 2 comes in two parts, the first exact. */
    const float rounder = 0x1.8p23F, ln2_high = 0x1.63p-1F, ln2_low = (float)(M_LN2 - 0x1.63p-1), underflow = -87;
    Floats shifted = x * (float)M_LOG2E + rounder, twos = shifted - rounder;
    Floats rest = x - twos * ln2_high - twos * ln2_low;
    Floats power = (Floats)(((Bits)shifted + (FLT_MAX_EXP - 1)) << (FLT_MANT_DIG - 1));
    return choose(x < underflow, splat(0), POLYNOMIAL(rest, series) * power);
}

INLINE Floats sigmoid(Floats x)
{
    Floats small = decay(-magnitude(x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

/* Below these, the formulas for tanh and erf cancel, and their series take over. */
#define TANH_SERIES_END 0.25F
#define ERF_SERIES_END 0.6F

INLINE Floats hyperbolic_tangent(Floats x)
{
    static const float series[] = {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
    Floats small = decay(-2 * magnitude(x));
    return choose(magnitude(x) < TANH_SERIES_END, x * POLYNOMIAL(x * x, series),
                  with_sign_of((1 - small) / (1 + small), x));
}

/* 1 - erf(|x|), within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun. */
INLINE Floats error_tail(Floats x)
{
    static const float fit[] = {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
    const float stretch = 0.3275911F;
    Floats t = 1 / (1 + stretch * magnitude(x));
    return t * POLYNOMIAL(t, fit) * decay(-x * x);
}

INLINE Floats error_function(Floats x)
{
    static const float series[] = {-1.0F / 1320, 1.0F / 216, -1.0F / 42, 1.0F / 10, -1.0F / 3, 1};
    Floats near_zero = x * (float)M_2_SQRTPI * POLYNOMIAL(x * x, series);
    return choose(magnitude(x) < ERF_SERIES_END, near_zero, with_sign_of(1 - error_tail(x), x));
}

INLINE Floats gelu(Floats x)
{
    Floats tail = error_tail(x * (float)M_SQRT1_2) / 2;
    return x * choose(x < 0, tail, 1 - tail);
}

/* (1 + tanh u) / 2 is sigmoid(2u). */
INLINE Floats tanh_gelu(Floats x)
{
    const float cubic = 0.044715F, twice_slope = (float)(M_2_SQRTPI * M_SQRT2);
    return x * sigmoid(twice_slope * x * (1 + cubic * x * x));
}

#endif
