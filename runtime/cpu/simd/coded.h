#ifndef RUNTIME_CPU_SIMD_CODED_H
#define RUNTIME_CPU_SIMD_CODED_H

/* Floats times a panel of codes. */

#include "runtime/cpu/simd/multiply.h"

enum { BYTE_BITS = 8, NIBBLE_BITS = 4, WORD_BITS = 32 };

INLINE Bits load_words(const uint32_t *source)
{
    return (Bits)load_ints((const int32_t *)source);
}

INLINE Floats zeros_of(const CodedPanel *panel, int64_t at)
{
    return panel->zeros ? load(panel->zeros + at) : splat(panel->usual_zero);
}

INLINE Floats code_at(Bits words, int place, const int bits)
{
    return __builtin_convertvector((Ints)(words >> code_shift(place, bits) & ((1U << bits) - 1)), Floats);
}

INLINE void dequantize_words(const CodedPanel *panel, int64_t first, int64_t depth, float *target, const int bits)
{
    const int in_word = WORD_BITS / bits;
    for (int64_t k = first, block = first / panel->block_size; k < first + depth; block++) {
        const int64_t next = (block + 1) * panel->block_size, end = next < first + depth ? next : first + depth;
        for (int column = 0; column < PANEL_WIDTH; column += LANES) {
            const int64_t at = block * PANEL_WIDTH + column;
            const Floats zero = zeros_of(panel, at), scale = load(panel->scales + at);
            for (int64_t word = k / in_word; word * in_word < end; word++) {
                const Bits words = load_words(panel->words + word * PANEL_WIDTH + column);
                UNROLLED
                for (int i = 0; i < in_word; i++)
                    store(target + (word * in_word + i - first) * PANEL_WIDTH + column,
                          (code_at(words, i, bits) - zero) * scale);
            }
        }
        k = end;
    }
}

static void dequantize(const CodedPanel *panel, int64_t first, int64_t depth, float *target)
{
    if (panel->bits == NIBBLE_BITS)
        dequantize_words(panel, first, depth, target, NIBBLE_BITS);
    else
        dequantize_words(panel, first, depth, target, BYTE_BITS);
}

/* The same weights and the same order of sums as by way of `dequantize`. */
INLINE void multiply_coded_rows(const PanelProduct *product, const CodedPanel *panel, const int rows, const int bits)
{
    const int in_word = WORD_BITS / bits;
    const uint32_t *words = panel->words;
    Floats sums[FEW_ROWS][PANEL_VECTORS], zero[PANEL_VECTORS], scale[PANEL_VECTORS];
    UNROLLED
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        sums[i / PANEL_VECTORS][i % PANEL_VECTORS] = load(product->bias + i % PANEL_VECTORS * LANES);
    for (int64_t k = 0, at = 0; k < product->depth; at += PANEL_WIDTH) {
        const int64_t end = k + panel->block_size < product->depth ? k + panel->block_size : product->depth;
        UNROLLED
        for (int j = 0; j < PANEL_VECTORS; j++) {
            zero[j] = zeros_of(panel, at + j * LANES);
            scale[j] = load(panel->scales + at + j * LANES);
        }
        for (; k < end; k += in_word, words += PANEL_WIDTH) {
            UNROLLED
            for (int j = 0; j < PANEL_VECTORS; j++)
                __builtin_prefetch(words + PREFETCH_DISTANCE + j * LANES);
            UNROLLED
            for (int step = 0; step < in_word * PANEL_VECTORS; step++) {
                const int place = step / PANEL_VECTORS, j = step % PANEL_VECTORS;
                const Floats weight = (code_at(load_words(words + j * LANES), place, bits) - zero[j]) * scale[j];
                UNROLLED
                for (int i = 0; i < rows; i++)
                    sums[i][j] += product->left.data[i * product->left.row_stride + k + place] * weight;
            }
        }
    }
    UNROLLED
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        store(product->result + i / PANEL_VECTORS * product->result_stride + i % PANEL_VECTORS * LANES,
              sums[i / PANEL_VECTORS][i % PANEL_VECTORS]);
}

static void multiply_coded(const PanelProduct *product, const CodedPanel *panel)
{
    UNROLLED
    for (int rows = 1; rows <= FEW_ROWS; rows++) {
        if (product->rows == rows && panel->bits == NIBBLE_BITS)
            multiply_coded_rows(product, panel, rows, NIBBLE_BITS);
        else if (product->rows == rows)
            multiply_coded_rows(product, panel, rows, BYTE_BITS);
    }
}

#endif
