#ifndef RUNTIME_CPU_SIMD_ROUNDING_H
#define RUNTIME_CPU_SIMD_ROUNDING_H

/* Between floats and bytes. */

#include "runtime/cpu/simd/bytes.h"

#include <limits.h>
#include <math.h>

typedef int8_t Bytes __attribute__((vector_size(LANES)));

/* GCC 12 changes the width of a vector of bytes one lane at a time. */
INLINE Ints widen_bytes(Bytes bytes)
{
#if defined(__AVX512F__)
    return (Ints)_mm512_cvtepi8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
    return __builtin_convertvector(bytes, Ints);
#endif
}

/* The numbers must fit. */
INLINE Bytes narrow_to_bytes(Ints numbers)
{
#if defined(__AVX512F__)
    return (Bytes)_mm512_cvtepi32_epi8((__m512i)numbers);
#elif defined(__AVX2__)
    const __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)numbers), _mm256_extracti128_si256((__m256i)numbers, 1));
    return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
#else
    return __builtin_convertvector(numbers, Bytes);
#endif
}

/* `flip` turns unsigned bytes into signed ones that are 128 less, and back. Past the end are zeros. */
INLINE Bytes load_bytes(const int8_t *source, int64_t left, int8_t flip)
{
    Bytes bytes = flip + (Bytes){0};
    if (__builtin_expect(left >= LANES, 1))
        memcpy(&bytes, source, LANES);
    else if (left > 0)
        memcpy(&bytes, source, (size_t)left);
    return bytes ^ flip;
}

INLINE void store_bytes(int8_t *target, int64_t left, Bytes bytes)
{
    if (__builtin_expect(left >= LANES, 1))
        memcpy(target, &bytes, LANES);
    else
        memcpy(target, &bytes, (size_t)left);
}

/* To the nearest, and to the even one of two. For magnitudes below 2^22. */
INLINE Ints round_to_integers(Floats x)
{
    const float rounder = 0x1.8p23F;
    return (Ints)((Bits)(x + rounder) - (Bits)splat(rounder));
}

INLINE int32_t total_of(Ints numbers)
{
#ifdef __AVX512F__
    return _mm512_reduce_add_epi32((__m512i)numbers);
#else
    int32_t total = 0;
    for (int i = 0; i < LANES; i++)
        total += numbers[i];
    return total;
#endif
}

INLINE int32_t largest_of(Ints numbers)
{
#ifdef __AVX512F__
    return _mm512_reduce_max_epi32((__m512i)numbers);
#else
    int32_t largest = numbers[0];
    for (int i = 1; i < LANES; i++)
        largest = numbers[i] > largest ? numbers[i] : largest;
    return largest;
#endif
}

static void widen_range(const float *source, int64_t count, float range[2])
{
    Floats low = splat(range[0]), high = splat(range[1]);
    for (int64_t i = 0; i < count; i += LANES) {
        const Floats x = load_up_to(source + i, count - i, 0);
        __builtin_prefetch(source + i + PREFETCH_DISTANCE);
        low = choose(x < low, x, low);
        high = larger(x, high);
    }
    for (int i = 0; i < LANES; i++) {
        range[0] = low[i] < range[0] ? low[i] : range[0];
        range[1] = high[i] > range[1] ? high[i] : range[1];
    }
}

static void to_bytes(const float *source, ByteScale by, void *target, int64_t count)
{
    const int8_t flip = by.is_signed ? 0 : INT8_MIN;
    const int32_t zero = by.zero + flip;
    const Floats lowest = splat((float)(INT8_MIN - zero)), highest = splat((float)(INT8_MAX - zero));
    for (int64_t i = 0; i < count; i += LANES) {
        const Floats x = larger(load_up_to(source + i, count - i, 0) / by.scale, lowest);
        __builtin_prefetch(source + i + PREFETCH_DISTANCE);
        const Ints codes = round_to_integers(choose(x < highest, x, highest)) + zero;
        store_bytes((int8_t *)target + i, count - i, narrow_to_bytes(codes) ^ flip);
    }
}

static void from_bytes(const void *source, ByteScale by, float *target, int64_t count)
{
    const int8_t flip = by.is_signed ? 0 : INT8_MIN;
    for (int64_t i = 0; i < count; i += LANES) {
        const Ints centred = widen_bytes(load_bytes((const int8_t *)source + i, count - i, flip)) - (by.zero + flip);
        store_up_to(target + i, count - i, __builtin_convertvector(centred, Floats) * by.scale);
    }
}

/* Up to a whole vector of bytes, with `flip` as in load_bytes. */
INLINE Bits load_many_bytes(const int8_t *source, int64_t left, uint32_t flip)
{
    Bits bytes = flip + (Bits){0};
    if (__builtin_expect(left >= (int64_t)sizeof bytes, 1))
        memcpy(&bytes, source, sizeof bytes);
    else if (left > 0)
        memcpy(&bytes, source, (size_t)left);
    return bytes ^ flip;
}

/* Fills all planes of a row from `count` bytes, which may be the first plane itself. Returns their sum. */
INLINE int32_t spread_row(const int8_t *source, int64_t count, uint32_t flip, int8_t *row, int64_t depth)
{
    Bits totals = {0};
    for (int64_t i = 0; i < depth; i += sizeof totals) {
        const Bits bytes = load_many_bytes(source + (i < count ? i : 0), count - i, flip);
        const PairSums even = (PairSums)((CodePairs)bytes << CHAR_BIT) >> CHAR_BIT, odd = (PairSums)bytes >> CHAR_BIT;
        const Floats planes[] = {(Floats)bytes, (Floats)even, (Floats)odd};
        totals += add_up_pairs(even + odd);
        UNROLLED
        for (int plane = 0; plane < BYTE_PLANES; plane++)
            store_up_to((void *)(row + plane * depth + i), (depth - i) / WORD_BYTES, planes[plane]);
    }
    return total_of((Ints)totals);
}

static void take_row(const void *source, int64_t count, ByteScale by, const ByteRows *rows, int64_t row)
{
    const uint32_t top_bits = 0x80808080;
    int8_t *target = rows->codes + row * rows->depth * BYTE_PLANES;
    rows->of_blocks[row] =
        (ByteBlock){by.scale, .total = spread_row(source, count, by.is_signed ? 0 : top_bits, target, rows->depth)};
}

INLINE Floats load_or_zeros(const float *source, int64_t at, int64_t count)
{
    return at < count ? load_up_to(source + at, count - at, 0) : splat(0);
}

/* As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale. */
static void round_row(const float *source, int64_t count, const ByteRows *rows, int64_t row)
{
    const int64_t size = rows->depth / rows->blocks;
    int8_t *target = rows->codes + row * rows->depth * BYTE_PLANES;
    for (int64_t block = 0, first = 0; block < rows->blocks; block++, first += size) {
        Ints peaks = {0}, totals = {0};
        for (int64_t i = first; i < first + size; i += LANES) {
            const Ints x = (Ints)magnitude(load_or_zeros(source, i, count));
            peaks = (Ints)choose(x > peaks, (Floats)x, (Floats)peaks);
        }
        const float peak = ((Floats)(largest_of(peaks) + (Ints){0}))[0], inverse = INT8_MAX / peak;
        for (int64_t i = first; i < first + size; i += LANES) {
            const Ints codes =
                isnormal(inverse) ? round_to_integers(load_or_zeros(source, i, count) * inverse) : (Ints){0};
            store_bytes(target + i, LANES, narrow_to_bytes(codes));
            totals += codes;
        }
        rows->of_blocks[row * rows->blocks + block] =
            (ByteBlock){peak / INT8_MAX, .real_total = (float)total_of(totals)};
    }
    if (BYTE_PLANES > 1)
        spread_row(target, rows->depth, 0, target, rows->depth);
}

#endif
