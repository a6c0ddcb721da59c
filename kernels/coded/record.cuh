/*
 * How a warp shares a record. Lane 4g + t has the columns g and g + 8, and of each the 16 neighbours along the depth
 * from 16t on. That is a tensor core's left operand with the depth in another order, and it lies within one group.
 * Its i-th 32 bits hold the neighbours 2i, 2i + 1, 2i + 8 and 2i + 9, so ldmatrix gives the operand in the plain order.
 */
#ifndef KERNELS_CODED_RECORD_CUH
#define KERNELS_CODED_RECORD_CUH

#include "kernels/coded/arguments.h"
#include "kernels/elements.cuh"

namespace kernels::coded
{

constexpr int QUAD = 4, HALF_TILE = RECORD_COLUMNS / 2, LINE = RECORD_DEPTH / QUAD;
constexpr int WORD_PARTS = sizeof(Word) / sizeof(uint32_t), WARP_BYTES = WARP * sizeof(Word);
static_assert(LINE == SHORTEST_GROUP);

template <int BITS> constexpr int CODE_BYTES = RECORD_COLUMNS *RECORD_DEPTH *BITS / CHAR_BIT;
template <int BITS> constexpr int MIDDLE = 1 << (BITS - 1);

__host__ __device__ inline int chunks_of(const StoredWeight &weight)
{
    return divide_up<int>(weight.depth, RECORD_DEPTH);
}

__host__ __device__ inline int pairs_of(const StoredWeight &weight)
{
    return divide_up<int>(weight.columns * weight.parts, PAIR_COLUMNS);
}

/* Of a pair's first or second tile. */
__device__ inline int first_column(const StoredWeight &weight, int pair, int side)
{
    return (weight.parts == 1 ? 2 * pair + side : pair) * RECORD_COLUMNS;
}

__device__ inline int part_of(const StoredWeight &weight, int side)
{
    return side & (weight.parts - 1);
}

/* In bytes. A quad's words swap places by its number, so that both ways of reading them use all banks at once. */
__device__ inline int place_of_word(unsigned lane)
{
    return (lane ^ lane / (2 * QUAD)) * sizeof(Word);
}

/* Which 32 bits of a lane's hold a place of either line. */
template <int BITS> __device__ constexpr int part_at(int place)
{
    return place / 2 % (BITS == CHAR_BIT ? 2 * QUAD : QUAD);
}

/* Nibbles that are neighbours lie 16 bits apart, so that one mask gives a pair of halves. */
template <int BITS> __device__ constexpr int shift_of(int line, int place)
{
    return BITS == CHAR_BIT ? (2 * line + place % 2) * BITS : (place / 8 * 2 + line) * BITS + place % 2 * 16;
}

/* A code in the low bits of 2^23 is a float without a conversion. */
template <int BITS> __device__ float centred_code(uint32_t part, int shift)
{
    constexpr uint32_t LARGE = 0x4b000000;
    return __uint_as_float(LARGE | (part >> shift & ((1 << BITS) - 1))) - (__uint_as_float(LARGE) + MIDDLE<BITS>);
}

/* A lane's part of a record. */
template <class T, int BITS> struct Codes {
    static constexpr int WORDS = CODE_BYTES<BITS> / WARP_BYTES;
    uint32_t parts[WORDS * WORD_PARTS];
    Pack<T, 2> scales, offsets;

    /* Of a lane's scales, in bytes. */
    static __device__ int place_of_scales(const StoredWeight &weight, unsigned lane)
    {
        return CODE_BYTES<BITS> + (lane / QUAD * weight.groups + lane % QUAD * weight.groups / QUAD) * sizeof scales;
    }

    /* In bytes from there, past all scales; 0 without offsets. */
    static __device__ int distance_to_offsets(const StoredWeight &weight)
    {
        return weight.has_offsets * HALF_TILE * weight.groups * sizeof scales;
    }

    static __device__ Codes read(const StoredWeight &weight, const char *record, int lane)
    {
        return read(record + place_of_word(lane), record + place_of_scales(weight, lane), distance_to_offsets(weight));
    }

    static __device__ Codes read(const char *first_word, const char *own_scales, int to_offsets)
    {
        Codes codes;
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const Word word = reinterpret_cast<const Word *>(first_word)[i * WARP];
            memcpy(codes.parts + i * WORD_PARTS, &word, sizeof word);
        }
        /* Chosen as bits, or the compiler takes the halves apart. */
        using Bits = std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>;
        const Bits scales = *reinterpret_cast<const Bits *>(own_scales);
        Bits offsets = to_offsets ? *reinterpret_cast<const Bits *>(own_scales + to_offsets) : 0;
        if constexpr (sizeof(T) == 2)
            asm("" : "+r"(offsets));
        memcpy(static_cast<void *>(&codes.scales), &scales, sizeof scales);
        memcpy(static_cast<void *>(&codes.offsets), &offsets, sizeof offsets);
        return codes;
    }

    __device__ void write(const StoredWeight &weight, char *record, int lane) const
    {
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            Word word;
            memcpy(&word, parts + i * WORD_PARTS, sizeof word);
            reinterpret_cast<Word *>(record + place_of_word(lane))[i * WARP] = word;
        }
        if (lane % QUAD * weight.groups % QUAD)
            return;
        auto *pairs = reinterpret_cast<Pack<T, 2> *>(record + place_of_scales(weight, lane));
        pairs[0] = scales;
        if (weight.has_offsets)
            pairs[HALF_TILE * weight.groups] = offsets;
    }

    __device__ void to_floats(int line, float (&weights)[LINE]) const
    {
        const float scale = float(scales.items[line]), offset = float(offsets.items[line]);
#pragma unroll
        for (int place = 0; place < LINE; place++)
            weights[place] =
                centred_code<BITS>(parts[part_at<BITS>(place)], shift_of<BITS>(line, place)) * scale + offset;
    }
};

template <class Run> cudaError_t with_codes(const StoredWeight &weight, Run run)
{
    return with_float_type(weight.type, [&](auto element) {
        return weight.bits == CHAR_BIT ? run(element, std::integral_constant<int, CHAR_BIT>())
                                       : run(element, std::integral_constant<int, CHAR_BIT / 2>());
    });
}

} // namespace kernels::coded

#endif
