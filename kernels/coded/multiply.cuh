/* One record times some rows. The sums lie as a tensor core leaves them: columns g and g + 8 of rows 2t and 2t + 1. */
#ifndef KERNELS_CODED_MULTIPLY_CUH
#define KERNELS_CODED_MULTIPLY_CUH

#include "kernels/coded/ring.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#include "kernels/attention/mma.cuh"
#endif

namespace kernels::coded
{

/* 16 neighbours along the depth. */
template <class T> struct Line {
    static constexpr int WORDS = LINE / PER_WORD<T>;
    Word words[WORDS];

    /* Zeros where there is no row, and past the depth. */
    static __device__ Line load(const T *row, int chunk, int depth)
    {
        const int first = chunk * RECORD_DEPTH + threadIdx.x % QUAD * LINE;
        Line line;
#pragma unroll
        for (int i = 0; i < WORDS; i++)
            line.words[i] =
                row && first + i * PER_WORD<T> < depth ? reinterpret_cast<const Word *>(row + first)[i] : Word{};
        return line;
    }

    __device__ void to_floats(float (&values)[LINE]) const
    {
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            float some[PER_WORD<T>];
            unpack<T>(words[i], some);
            memcpy(values + i * PER_WORD<T>, some, sizeof some);
        }
    }
};

/* A lane's part of a record of floats. */
template <class T> struct Codes<T, 0> {
    Line<T> lines[2];

    static __device__ Codes read(const StoredWeight &, const char *record, int lane)
    {
        Codes codes;
#pragma unroll
        for (int i = 0; i < 2 * Line<T>::WORDS; i++) {
            const int line = i / Line<T>::WORDS, word = i % Line<T>::WORDS;
            const int place =
                FloatRecord<T>::place(line * HALF_TILE + lane / QUAD, lane % QUAD * Line<T>::WORDS + word);
            codes.lines[line].words[word] = *reinterpret_cast<const Word *>(record + place);
        }
        return codes;
    }

    __device__ void to_floats(int line, float (&weights)[LINE]) const
    {
        lines[line].to_floats(weights);
    }
};

/* `Rows` has `count`, `depth` and `address(row)`. */
template <class T, int BANDS, class Rows> class ScalarMultiplier
{
  public:
    __device__ explicit ScalarMultiplier(const Rows &rows) : rows(rows)
    {
    }

    __device__ void expect(int upcoming)
    {
        chunk = next;
        next = upcoming;
    }

    template <int BITS> __device__ void add(const Codes<T, BITS> &codes, float (&sums)[BANDS][4]) const
    {
        float weights[2][LINE], inputs[LINE];
        codes.to_floats(0, weights[0]);
        codes.to_floats(1, weights[1]);
#pragma unroll 1
        for (int row = 0; row < rows.count; row++) {
            Line<T>::load(rows.address(row), chunk, rows.depth).to_floats(inputs);
#pragma unroll
            for (int line = 0; line < 2; line++) {
                float dot = 0;
#pragma unroll
                for (int place = 0; place < LINE; place++)
                    dot += weights[line][place] * inputs[place];
                dot += __shfl_xor_sync(ALL_LANES, dot, 1);
                dot += __shfl_xor_sync(ALL_LANES, dot, 2);
#pragma unroll
                for (int i = 0; i < 2 * BANDS; i++)
                    sums[i / 2][2 * line + i % 2] +=
                        row == int(i / 2 * NARROW_ROWS + threadIdx.x % QUAD * 2 + i % 2) ? dot : 0;
            }
        }
    }

  private:
    const Rows &rows;
    int chunk = 0, next = 0;
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800

template <class To, class From> __device__ To same_bits(From from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

/* The compiler would make two instructions of it, having two constants. */
__device__ inline uint32_t masked_into(uint32_t bits, uint32_t mask, uint32_t background)
{
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(background));
    return result;
}

/* Two neighbours less the middle code. Codes in the low bits of 1,024, or of 128, need no conversion. */
template <class T, int BITS> __device__ auto centred_pair(uint32_t part, int shift)
{
    constexpr uint32_t NIBBLES = 0x000f000f, HALVES = 0x64006400, BFLOATS = 0x43004300;
    constexpr float HALF = 1024, BFLOAT = 128, NIBBLE = 16;
    if constexpr (std::is_same_v<T, nv_bfloat16>) {
        return __hsub2(same_bits<nv_bfloat162>(masked_into(part >> shift, NIBBLES, BFLOATS)),
                       __float2bfloat162_rn(BFLOAT + MIDDLE<BITS>));
    } else if constexpr (BITS == CHAR_BIT) {
        constexpr uint32_t LOW_BYTES = 0x5150, HIGH_BYTES = 0x5352;
        return __hsub2(same_bits<half2>(__byte_perm(part, HALVES, shift ? HIGH_BYTES : LOW_BYTES)),
                       __float2half2_rn(HALF + MIDDLE<BITS>));
    } else {
        const float unit = shift % CHAR_BIT ? 1 / NIBBLE : 1;
        const uint32_t placed = masked_into(part >> (shift & CHAR_BIT), NIBBLES << shift % CHAR_BIT, HALVES);
        return __hfma2(same_bits<half2>(placed), __float2half2_rn(unit), __float2half2_rn(-HALF * unit - MIDDLE<BITS>));
    }
}

/* The weights of the two neighbours of which the first lies at this shift. */
template <class T, int BITS> __device__ uint32_t decode_pair(uint32_t part, int shift, T scale, T offset)
{
    if constexpr (BITS == CHAR_BIT && std::is_same_v<T, nv_bfloat16>) {
        const auto weight = [&](int at) { return centred_code<BITS>(part, at) * float(scale) + float(offset); };
        return same_bits<uint32_t>(__floats2bfloat162_rn(weight(shift), weight(shift + BITS)));
    } else {
        return same_bits<uint32_t>(__hfma2(centred_pair<T, BITS>(part, shift), {scale, scale}, {offset, offset}));
    }
}

template <class T, int BITS>
__device__ void to_pairs(const Codes<T, BITS> &codes, int line, uint32_t (&pairs)[LINE / 2])
{
    if constexpr (BITS == 0) {
        memcpy(pairs, codes.lines[line].words, sizeof pairs);
    } else {
#pragma unroll
        for (int place = 0; place < LINE; place += 2)
            pairs[place / 2] = decode_pair<T, BITS>(codes.parts[part_at<BITS>(place)], shift_of<BITS>(line, place),
                                                    codes.scales.items[line], codes.offsets.items[line]);
    }
}

/* The rows are the right operand, in bands of 8. Their next chunk is on its way while this one is multiplied. */
template <class T, int BANDS, class Rows> class TensorMultiplier
{
  public:
    __device__ explicit TensorMultiplier(const Rows &rows) : rows(rows)
    {
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            const int row = band * NARROW_ROWS + threadIdx.x % WARP / QUAD;
            addresses[band] = row < rows.count ? rows.address(row) : nullptr;
        }
    }

    __device__ void expect(int upcoming)
    {
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            memcpy(inputs[band], next[band].words, sizeof inputs[band]);
            next[band] = Line<T>::load(addresses[band], upcoming, rows.depth);
        }
    }

    template <int BITS> __device__ void add(const Codes<T, BITS> &codes, float (&sums)[BANDS][4]) const
    {
        uint32_t upper[LINE / 2], lower[LINE / 2];
        to_pairs(codes, 0, upper);
        to_pairs(codes, 1, lower);
#pragma unroll
        for (int pair = 0; pair < LINE / 2; pair += 2) {
            const uint32_t left[] = {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]};
#pragma unroll
            for (int band = 0; band < BANDS; band++)
                if (band < 2 || rows.count > 2 * NARROW_ROWS)
                    attention::multiply_add<T>(sums[band], left, inputs[band][pair], inputs[band][pair + 1]);
        }
    }

  private:
    const Rows &rows;
    const T *addresses[BANDS];
    uint32_t inputs[BANDS][LINE / 2];
    Line<T> next[BANDS] = {};
};

template <class T, int BANDS, class Rows>
using Multiplier =
    std::conditional_t<std::is_same_v<T, float>, ScalarMultiplier<T, BANDS, Rows>, TensorMultiplier<T, BANDS, Rows>>;
#else
template <class T, int BANDS, class Rows> using Multiplier = ScalarMultiplier<T, BANDS, Rows>;
#endif

} // namespace kernels::coded

#endif
