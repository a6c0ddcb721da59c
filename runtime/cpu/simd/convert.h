#ifndef RUNTIME_CPU_SIMD_CONVERT_H
#define RUNTIME_CPU_SIMD_CONVERT_H

#include "ops/eval.h"
#include "runtime/cpu/simd/vector.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

typedef uint16_t Shorts __attribute__((vector_size(LANES * sizeof(uint16_t))));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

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

/* GCC 12 widens a vector of bytes one lane at a time. */
INLINE Floats load_bytes(const uint8_t *source)
{
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)source)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)source)));
#else
    Bytes bytes;
    memcpy(&bytes, source, sizeof bytes);
    return __builtin_convertvector(bytes, Floats);
#endif
}

static void dequantize(const uint8_t *codes, const float *zeros, const float *scales, int64_t depth, float *target)
{
    for (int column = 0; column < PANEL_WIDTH; column += LANES) {
        Floats zero = load(zeros + column), scale = load(scales + column);
        for (int64_t at = column; at < depth * PANEL_WIDTH; at += PANEL_WIDTH)
            store(target + at, (load_bytes(codes + at) - zero) * scale);
    }
}

#endif
