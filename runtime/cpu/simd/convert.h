#ifndef RUNTIME_CPU_SIMD_CONVERT_H
#define RUNTIME_CPU_SIMD_CONVERT_H

#include "ops/eval.h"
#include "runtime/cpu/simd/vector.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

typedef uint16_t Shorts __attribute__((vector_size(LANES * sizeof(uint16_t))));

enum { HALF_BITS = 16, HALVES_AT_ONCE = 8 };

static void widen(DType from, const void *source, float *target, int64_t count)
{
    const uint16_t *halves = source;
    int64_t done = 0;
    for (; from == DTYPE_BFLOAT16 && done + LANES <= count; done += LANES) {
        Shorts upper;
        memcpy(&upper, halves + done, sizeof upper);
        store(target + done, (Floats)(__builtin_convertvector(upper, Bits) << HALF_BITS));
    }
#ifdef __F16C__
    for (; from == DTYPE_FLOAT16 && done + HALVES_AT_ONCE <= count; done += HALVES_AT_ONCE)
        _mm256_storeu_ps(target + done, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(halves + done))));
#endif
    if (done < count)
        cast_elements(from, done ? halves + done : source, DTYPE_FLOAT32, target + done, count - done);
}

static void narrow(const float *source, DType to, void *target, int64_t count)
{
    uint16_t *halves = target;
    int64_t done = 0;
#ifdef __F16C__
    for (; to == DTYPE_FLOAT16 && done + HALVES_AT_ONCE <= count; done += HALVES_AT_ONCE)
        _mm_storeu_si128((void *)(halves + done),
                         _mm256_cvtps_ph(_mm256_loadu_ps(source + done), _MM_FROUND_TO_NEAREST_INT));
#endif
    if (done < count)
        cast_elements(DTYPE_FLOAT32, source + done, to, done ? halves + done : target, count - done);
}

#endif
