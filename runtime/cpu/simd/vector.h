#ifndef RUNTIME_CPU_SIMD_VECTOR_H
#define RUNTIME_CPU_SIMD_VECTOR_H

/* Vectors as wide as the including file's instruction set, by the compiler's vector extensions. */

#include "runtime/cpu/simd.h"

#include <string.h>

/* A tile of a product has TILE_ROWS * PANEL_VECTORS sums, which must fit in the registers. */
#if defined(__AVX512F__)
enum { LANES = 16, TILE_ROWS = 8 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_ROWS = 6 };
#else
enum { LANES = 4, TILE_ROWS = 4 };
#endif
enum { PANEL_VECTORS = 2, PANEL_WIDTH = PANEL_VECTORS * LANES, LINE_FLOATS = 16 };

typedef float Floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t Ints __attribute__((vector_size(LANES * sizeof(int32_t))));
typedef uint32_t Bits __attribute__((vector_size(LANES * sizeof(uint32_t))));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE Floats splat(float value)
{
    return value - (Floats){0};
}

INLINE Floats load(const float *source)
{
    Floats vector;
    memcpy(&vector, source, sizeof vector);
    return vector;
}

INLINE Ints load_ints(const int32_t *source)
{
    Ints vector;
    memcpy(&vector, source, sizeof vector);
    return vector;
}

INLINE void store(float *target, Floats vector)
{
    memcpy(target, &vector, sizeof vector);
}

static __attribute__((noinline)) Floats load_few(const float *source, int64_t count, float filler)
{
    Floats vector = splat(filler);
    memcpy(&vector, source, (size_t)count * sizeof *source);
    return vector;
}

static __attribute__((noinline)) void store_few(float *target, int64_t count, Floats vector)
{
    memcpy(target, &vector, (size_t)count * sizeof *target);
}

/* These two stop at the end of an array that has `left` elements to go. */
INLINE Floats load_up_to(const float *source, int64_t left, float filler)
{
    return __builtin_expect(left >= LANES, 1) ? load(source) : load_few(source, left, filler);
}

INLINE void store_up_to(float *target, int64_t left, Floats vector)
{
    if (__builtin_expect(left >= LANES, 1))
        store(target, vector);
    else
        store_few(target, left, vector);
}

INLINE Floats choose(Ints condition, Floats chosen, Floats otherwise)
{
    return (Floats)((condition & (Ints)chosen) | (~condition & (Ints)otherwise));
}

/* `b` if either is NaN. */
INLINE Floats larger(Floats a, Floats b)
{
    return choose(a > b, a, b);
}

INLINE Floats magnitude(Floats x)
{
    return (Floats)((Ints)x & INT32_MAX);
}

/* `value` must not be negative. */
INLINE Floats with_sign_of(Floats value, Floats x)
{
    return (Floats)((Ints)value | ((Ints)x & INT32_MIN));
}

INLINE float sum_lanes(Floats vector)
{
    typedef float Quad __attribute__((vector_size(4 * sizeof(float))));
    Quad quads[LANES / 4];
    memcpy(quads, &vector, sizeof quads);
    UNROLLED
    for (int i = 1; i < LANES / 4; i++)
        quads[0] += quads[i];
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

#endif
