#ifndef RUNTIME_CPU_SIMD_BYTES_H
#define RUNTIME_CPU_SIMD_BYTES_H

/*
 * Signed bytes times a panel of codes, in integers. Without an instruction for four products at once, a row is kept as
 * two planes of 16-bit numbers, its even bytes and its odd ones: the instruction on pairs of bytes would saturate.
 */

#include "runtime/cpu/simd/coded.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { BYTE_PLANES = 1, BYTE_TILE_ROWS = TILE_ROWS };
#else
enum { BYTE_PLANES = 2, BYTE_TILE_ROWS = LANES > 8 ? 8 : 4 };
#endif
enum { WORD_BYTES = 4, HALF_WORD_BITS = 16, LOW_NIBBLES = 0x0f0f0f0f, EVEN_BYTES = 0x00ff00ff };

INLINE Ints splat_word(const int8_t *source)
{
    int32_t word;
    memcpy(&word, source, sizeof word);
    return word + (Ints){0};
}

INLINE Ints dot_pairs(Ints a, Ints b)
{
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    const Ints low = (Ints)((Bits)b << HALF_WORD_BITS) >> HALF_WORD_BITS;
    return (a & UINT16_MAX) * low + (a >> HALF_WORD_BITS) * (b >> HALF_WORD_BITS);
#endif
}

/* Each lane gains the dot product of its four codes and the four numbers at `row`. Sums wrap around. */
INLINE Bits add_dots(Bits sums, Bits codes, const int8_t *row, int64_t plane)
{
    (void)plane;
#if defined(__AVX512VNNI__)
    /* With the intrinsic, GCC 12 copies each sum twice. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(splat_word(row)));
    return sums;
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(splat_word(row)));
    return sums;
#else
    return sums + (Bits)dot_pairs((Ints)(codes & EVEN_BYTES), splat_word(row)) +
           (Bits)dot_pairs((Ints)(codes >> BYTE_BITS & EVEN_BYTES), splat_word(row + plane));
#endif
}

typedef Bits ByteTile[BYTE_TILE_ROWS][PANEL_VECTORS];

INLINE void add_four(ByteTile sums, const Bits *codes, const ByteRows *left, const int8_t *row, const int rows)
{
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int j = 0; j < PANEL_VECTORS; j++)
            sums[i][j] = add_dots(sums[i][j], codes[j], row + i * left->depth * BYTE_PLANES, left->depth);
    }
}

INLINE void sum_block(ByteTile sums, const ByteRows *left, int64_t first_row, const CodedPanel *panel, int64_t block,
                      const int rows, const int bits)
{
    const int in_word = WORD_BITS / bits;
    const int8_t *row = left->codes + first_row * left->depth * BYTE_PLANES + block * panel->block_size;
    const uint32_t *words = panel->words + (uint64_t)(block * panel->block_size) / in_word * PANEL_WIDTH;
    UNROLLED
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        sums[i / PANEL_VECTORS][i % PANEL_VECTORS] = (Bits){0};
    for (const int8_t *end = row + panel->block_size; row < end; row += in_word, words += PANEL_WIDTH) {
        Bits low[PANEL_VECTORS], high[PANEL_VECTORS];
        UNROLLED
        for (int j = 0; j < PANEL_VECTORS; j++) {
            if (rows < BYTE_TILE_ROWS)
                __builtin_prefetch(words + PREFETCH_DISTANCE + j * LANES);
            const Bits loaded = load_words(words + j * LANES);
            low[j] = bits == NIBBLE_BITS ? loaded & LOW_NIBBLES : loaded;
            high[j] = loaded >> NIBBLE_BITS & LOW_NIBBLES;
        }
        add_four(sums, low, left, row, rows);
        if (bits == NIBBLE_BITS)
            add_four(sums, high, left, row + WORD_BYTES, rows);
    }
}

/* With one block the zero points come off in integers, where nothing cancels. */
INLINE void multiply_byte_tile(const PanelProduct *product, const ByteRows *left, int64_t first_row,
                               const CodedPanel *panel, const int rows, const int bits, const bool is_exact)
{
    const int64_t blocks = left->blocks, stride = product->result_stride;
    float *result = product->result + first_row * stride;
    UNROLLED
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        __builtin_prefetch(result + i / PANEL_VECTORS * stride + i % PANEL_VECTORS * LANES, 1);
    for (int64_t block = 0; block < blocks; block++) {
        ByteTile sums;
        sum_block(sums, left, first_row, panel, block, rows, bits);
        UNROLLED
        for (int j = 0; j < PANEL_VECTORS; j++) {
            const int64_t at = block * PANEL_WIDTH + j * LANES;
            const Floats zero = zeros_of(panel, at), scale = load(panel->scales + at);
            UNROLLED
            for (int i = 0; i < rows; i++) {
                const ByteBlock *own = left->of_blocks + (first_row + i) * blocks + block;
                const Bits centred =
                    sums[i][j] - (Bits) __builtin_convertvector(zero, Ints) * (uint32_t)own->total -
                    (is_exact ? load_words(panel->totals + j * LANES) : (Bits){0}) * (uint32_t)left->zero;
                const Floats dot = is_exact
                                       ? __builtin_convertvector((Ints)centred, Floats)
                                       : __builtin_convertvector((Ints)sums[i][j], Floats) - zero * own->real_total;
                float *target = result + i * stride + j * LANES;
                store(target, dot * (scale * own->scale) + load(block ? target : product->bias + j * LANES));
            }
        }
    }
}

INLINE void multiply_byte_rows(const PanelProduct *product, const ByteRows *left, const CodedPanel *panel,
                               const int bits, const bool is_exact)
{
    int64_t row = 0;
    for (; row + BYTE_TILE_ROWS <= product->rows; row += BYTE_TILE_ROWS)
        multiply_byte_tile(product, left, row, panel, BYTE_TILE_ROWS, bits, is_exact);
    UNROLLED
    for (int rows = 4; rows > 0; rows /= 2) {
        if (rows < BYTE_TILE_ROWS && row + rows <= product->rows) {
            multiply_byte_tile(product, left, row, panel, rows, bits, is_exact);
            row += rows;
        }
    }
}

static void multiply_bytes(const PanelProduct *product, const ByteRows *rows, const CodedPanel *codes)
{
    /* Copies, which the stores cannot change. */
    const PanelProduct own = *product;
    const ByteRows left = *rows;
    const CodedPanel panel = *codes;
    if (panel.bits == NIBBLE_BITS)
        multiply_byte_rows(&own, &left, &panel, NIBBLE_BITS, false);
    else if (left.is_given)
        multiply_byte_rows(&own, &left, &panel, BYTE_BITS, true);
    else
        multiply_byte_rows(&own, &left, &panel, BYTE_BITS, false);
}

#endif
