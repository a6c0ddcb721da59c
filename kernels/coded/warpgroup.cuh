/* Four warps multiply a pair of tiles each by the same rows. The weights are the left factor, decoded into registers.
 */
#ifndef KERNELS_CODED_WARPGROUP_CUH
#define KERNELS_CODED_WARPGROUP_CUH

#include "kernels/attention/wgmma.cuh"
#include "kernels/coded/copy_engine.cuh"
#include "kernels/coded/multiply.cuh"

namespace kernels::coded
{

using attention::sm90::WARPGROUP_WARPS;

/* In shared memory, a chunk of codes lies as [pairs, 2] records, and one of floats as [parts, columns] swizzled lines.
 */
template <class T, int BITS> class PairMultiplier
{
  public:
    __device__ PairMultiplier(const StoredWeight &weight, int pair, int pairs)
    {
        const unsigned lane = attention::lane();
        if constexpr (BITS) {
            const int first = pair * 2 * weight.record_bytes;
            side_pitch = weight.record_bytes;
            own = kept(first + place_of_word(lane % HALF_TILE * QUAD + lane / HALF_TILE));
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                scales[step] = kept(first + Codes<T, BITS>::place_of_scales(weight, lane / QUAD * QUAD + step));
            to_offsets = Codes<T, BITS>::distance_to_offsets(weight);
        } else {
            side_pitch = (weight.parts == 1 ? 1 : pairs) * RECORD_COLUMNS * LINE_BYTES;
            own = kept(Lines{0}.fragment((3 - weight.parts) * pair * RECORD_COLUMNS));
        }
    }

    /* One side is decoded while the other is multiplied. `passed` runs once the chunk before is no longer read. */
    template <int ROWS, int BANDS, class Passed>
    __device__ void start(float (&sums)[2][BANDS][4], uint32_t weights, uint32_t rows, Passed passed) const
    {
        using namespace attention::sm90;
        const Descriptor right(rows, VECTOR_BYTES);
#pragma unroll
        for (int side = 0; side < 2; side++) {
            Operand operand;
            decode(weights + side * side_pitch, operand);
            pin(operand);
            begin_products();
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                start_product<T, ROWS, true, false>(sums[side], operand[step], right.plus(step * LINE_BYTES / STEPS));
            commit_products();
            wait_for_products<1>();
            if (side == 0)
                passed();
        }
    }

    template <int BANDS> __device__ void wait(float (&sums)[2][BANDS][4]) const
    {
        attention::sm90::wait_for_products<0>(sums[0]);
        attention::sm90::pin(sums[1]);
    }

  private:
    static constexpr int STEPS = RECORD_DEPTH / attention::MMA_DEPTH;
    using Lines = attention::Tile<RECORD_COLUMNS, RECORD_DEPTH>;
    using Operand = attention::Operand<RECORD_DEPTH>;

    int own, side_pitch, scales[STEPS], to_offsets;

    /* Zeros unless it `exists`. */
    static __device__ Pack<T, 2> load_two(uint32_t address, bool exists)
    {
        uint32_t bits = 0;
        if (exists)
            asm volatile("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
        asm("" : "+r"(bits));
        return same_bits<Pack<T, 2>>(bits);
    }

    __device__ void decode(uint32_t record, Operand &operand) const
    {
        if constexpr (BITS == 0) {
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                attention::load_matrices(operand[step], record + Lines::step(own, 0, step));
        } else {
            uint32_t parts[Codes<T, BITS>::WORDS][STEPS];
#pragma unroll
            for (int i = 0; i < Codes<T, BITS>::WORDS; i++)
                attention::load_matrices(parts[i], record + own + i * WARP_BYTES);
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const auto scale = load_two(record + scales[step], true);
                const auto offset = load_two(record + to_offsets + scales[step], to_offsets);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const int line = i % 2, place = i / 2 * LINE / 2;
                    operand[step][i] =
                        decode_pair<T, BITS>(parts[part_at<BITS>(place) / QUAD][step], shift_of<BITS>(line, place),
                                             scale.items[line], offset.items[line]);
                }
            }
        }
    }
};

} // namespace kernels::coded

#endif
