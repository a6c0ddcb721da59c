#ifndef RUNTIME_CPU_SIMD_BYTES_H
#define RUNTIME_CPU_SIMD_BYTES_H

/*
 * Signed bytes times a panel of codes, in integers. Without an instruction for four products at once, the one on pairs
 * of bytes serves where it cannot saturate. For other codes a row is also kept as two planes of 16-bit numbers, its
 * even bytes and its odd ones.
 */

#include "runtime/cpu/simd/coded.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { BYTE_PLANES = 1, BYTE_TILE_ROWS = TILE_ROWS };
#else
enum { BYTE_PLANES = 3, BYTE_TILE_ROWS = LANES > 8 ? 8 : 4 };
#endif
enum { USES_BYTE_PAIRS = BYTE_PLANES > 1 && LANES > 4 };
/* The depth over which 16 bits hold the sums of nibbles times bytes. */
enum { SHORT_DEPTH = 32 };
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

typedef int16_t PairSums __attribute__((vector_size(sizeof(Ints))));
typedef uint16_t CodePairs __attribute__((vector_size(sizeof(Ints))));

/* Each is the sum of two products. Only where USES_BYTE_PAIRS. */
INLINE PairSums dot_byte_pairs(Bits codes, const int8_t *row)
{
#if defined(__AVX512F__)
    return (PairSums)_mm512_maddubs_epi16((__m512i)codes, (__m512i)splat_word(row));
#elif defined(__AVX2__)
    return (PairSums)_mm256_maddubs_epi16((__m256i)codes, (__m256i)splat_word(row));
#else
    (void)codes, (void)row;
    __builtin_unreachable();
#endif
}

INLINE Bits add_up_pairs(PairSums numbers)
{
    return (Bits)dot_pairs((Ints)(1 + (PairSums){0}), (Ints)numbers);
}

/* Keeps GCC from regrouping the sums, which takes more registers than there are. */
INLINE Bits settled(Bits sums)
{
#ifdef __AVX2__
    __asm__("" : "+v"(sums));
#endif
    return sums;
}

/* How four codes are multiplied. */
typedef enum { BY_QUADS, BY_PLANES, BY_BYTE_PAIRS, BY_NIBBLE_PAIRS } Way;

/* Each lane gains the dot product of its four codes and the four numbers at `row`. Sums wrap around. */
INLINE Bits add_dots(Bits sums, Bits codes, const int8_t *row, int64_t plane, const Way way)
{
    if (way == BY_NIBBLE_PAIRS)
        return settled((Bits)((PairSums)sums + dot_byte_pairs(codes, row)));
    if (way == BY_BYTE_PAIRS)
        return sums + add_up_pairs(dot_byte_pairs(codes, row));
    if (way == BY_PLANES) {
        sums = settled(sums + (Bits)dot_pairs((Ints)(codes & EVEN_BYTES), splat_word(row + plane)));
        return settled(sums + (Bits)dot_pairs((Ints)((CodePairs)codes >> BYTE_BITS), splat_word(row + 2 * plane)));
    }
#if defined(__AVX512VNNI__)
    /* With the intrinsic, GCC 12 copies each sum twice. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(splat_word(row)));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(splat_word(row)));
#endif
    return sums;
}

typedef Bits ByteTile[BYTE_TILE_ROWS][PANEL_VECTORS];

/* What is fixed for one form of the loops. */
typedef struct {
    int bits;
    bool is_exact;
    Way way;
} ByteForm;

INLINE void add_four(ByteTile sums, const Bits *codes, const ByteRows *left, const int8_t *row, const int rows,
                     const Way way)
{
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int j = 0; j < PANEL_VECTORS; j++)
            sums[i][j] = add_dots(sums[i][j], codes[j], row + i * left->depth * BYTE_PLANES, left->depth, way);
    }
}

/* What is taken off each code of these columns before it is multiplied. */
INLINE Bits bases_of(const CodedPanel *panel, int vector, const ByteForm form)
{
    return form.way == BY_BYTE_PAIRS ? load_words(panel->bases + vector * LANES) : (Bits){0};
}

INLINE void sum_stretch(ByteTile sums, const ByteRows *left, int64_t first_row, const CodedPanel *panel, int64_t first,
                        int64_t depth, const int rows, const ByteForm form)
{
    const int in_word = WORD_BITS / form.bits;
    const int8_t *row = left->codes + first_row * left->depth * BYTE_PLANES + first;
    const uint32_t *words = panel->words + (uint64_t)first / in_word * PANEL_WIDTH;
    UNROLLED
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        sums[i / PANEL_VECTORS][i % PANEL_VECTORS] = (Bits){0};
    for (const int8_t *end = row + depth; row < end; row += in_word, words += PANEL_WIDTH) {
        Bits low[PANEL_VECTORS], high[PANEL_VECTORS];
        UNROLLED
        for (int j = 0; j < PANEL_VECTORS; j++) {
            if (rows < BYTE_TILE_ROWS)
                __builtin_prefetch(words + PREFETCH_DISTANCE + j * LANES);
            const Bits loaded = load_words(words + j * LANES);
            low[j] = form.bits == NIBBLE_BITS ? loaded & LOW_NIBBLES : loaded - bases_of(panel, j, form);
            high[j] = loaded >> NIBBLE_BITS & LOW_NIBBLES;
        }
        add_four(sums, low, left, row, rows, form.way);
        if (form.bits == NIBBLE_BITS)
            add_four(sums, high, left, row + WORD_BYTES, rows, form.way);
    }
}

INLINE void sum_block(ByteTile sums, const ByteRows *left, int64_t first_row, const CodedPanel *panel, int64_t block,
                      const int rows, const ByteForm form)
{
    const int64_t size = panel->block_size, first = block * size;
    sum_stretch(sums, left, first_row, panel, first,
                form.way == BY_NIBBLE_PAIRS && size > SHORT_DEPTH ? SHORT_DEPTH : size, rows, form);
    if (form.way != BY_NIBBLE_PAIRS)
        return;
    UNROLLED
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        sums[i / PANEL_VECTORS][i % PANEL_VECTORS] = add_up_pairs((PairSums)sums[i / PANEL_VECTORS][i % PANEL_VECTORS]);
    for (int64_t done = SHORT_DEPTH; done < size; done += SHORT_DEPTH) {
        ByteTile more;
        sum_stretch(more, left, first_row, panel, first + done, size - done < SHORT_DEPTH ? size - done : SHORT_DEPTH,
                    rows, form);
        UNROLLED
        for (int i = 0; i < rows * PANEL_VECTORS; i++)
            sums[i / PANEL_VECTORS][i % PANEL_VECTORS] +=
                add_up_pairs((PairSums)more[i / PANEL_VECTORS][i % PANEL_VECTORS]);
    }
}

/* With one block the zero points come off in integers, where nothing cancels. */
INLINE void multiply_byte_tile(const PanelProduct *product, const ByteRows *left, int64_t first_row,
                               const CodedPanel *panel, const int rows, const ByteForm form)
{
    const int64_t blocks = left->blocks, stride = product->result_stride;
    float *result = product->result + first_row * stride;
    UNROLLED
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        __builtin_prefetch(result + i / PANEL_VECTORS * stride + i % PANEL_VECTORS * LANES, 1);
    for (int64_t block = 0; block < blocks; block++) {
        ByteTile sums;
        sum_block(sums, left, first_row, panel, block, rows, form);
        UNROLLED
        for (int j = 0; j < PANEL_VECTORS; j++) {
            const int64_t at = block * PANEL_WIDTH + j * LANES;
            const Floats scale = load(panel->scales + at);
            const Floats zero =
                zeros_of(panel, at) - __builtin_convertvector((Ints)(bases_of(panel, j, form) & UINT8_MAX), Floats);
            UNROLLED
            for (int i = 0; i < rows; i++) {
                const ByteBlock *own = left->of_blocks + (first_row + i) * blocks + block;
                const Bits centred =
                    sums[i][j] - (Bits) __builtin_convertvector(zero, Ints) * (uint32_t)own->total -
                    (form.is_exact ? load_words(panel->totals + j * LANES) : (Bits){0}) * (uint32_t)left->zero;
                const Floats dot = form.is_exact
                                       ? __builtin_convertvector((Ints)centred, Floats)
                                       : __builtin_convertvector((Ints)sums[i][j], Floats) - zero * own->real_total;
                float *target = result + i * stride + j * LANES;
                store(target, dot * (scale * own->scale) + load(block ? target : product->bias + j * LANES));
            }
        }
    }
}

INLINE void multiply_byte_rows(const PanelProduct *product, const ByteRows *left, const CodedPanel *panel,
                               const ByteForm form)
{
    int64_t row = 0;
    for (; row + BYTE_TILE_ROWS <= product->rows; row += BYTE_TILE_ROWS)
        multiply_byte_tile(product, left, row, panel, BYTE_TILE_ROWS, form);
    UNROLLED
    for (int rows = 4; rows > 0; rows /= 2) {
        if (rows < BYTE_TILE_ROWS && row + rows <= product->rows) {
            multiply_byte_tile(product, left, row, panel, rows, form);
            row += rows;
        }
    }
}

static bool has_narrow_codes(const CodedPanel *panel)
{
    bool are_narrow = USES_BYTE_PAIRS;
    for (int i = 0; i < PANEL_WIDTH && are_narrow; i++)
        are_narrow = panel->bases[i] != NO_BASE;
    return are_narrow;
}

static void multiply_bytes(const PanelProduct *product, const ByteRows *rows, const CodedPanel *codes)
{
    /* Copies, which the stores cannot change. */
    const PanelProduct own = *product;
    const ByteRows left = *rows;
    const CodedPanel panel = *codes;
    const Way way = BYTE_PLANES == 1 ? BY_QUADS : BY_PLANES;
    if (panel.bits == NIBBLE_BITS)
        multiply_byte_rows(&own, &left, &panel,
                           (ByteForm){NIBBLE_BITS, false, USES_BYTE_PAIRS ? BY_NIBBLE_PAIRS : way});
    else if (left.is_given && has_narrow_codes(&panel))
        multiply_byte_rows(&own, &left, &panel, (ByteForm){BYTE_BITS, true, BY_BYTE_PAIRS});
    else if (left.is_given)
        multiply_byte_rows(&own, &left, &panel, (ByteForm){BYTE_BITS, true, way});
    else
        multiply_byte_rows(&own, &left, &panel, (ByteForm){BYTE_BITS, false, way});
}

#endif
