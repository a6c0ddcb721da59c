/* Each warp streams its own steps through its own ring in shared memory, so no warp waits for another. */
#ifndef KERNELS_CODED_RING_CUH
#define KERNELS_CODED_RING_CUH

#include "kernels/coded/record.cuh"

namespace kernels::coded
{

/* Zeros unless it `exists`. Chips before SM 8.0 copy at once. */
__device__ inline void start_copy(void *target, const void *source, bool exists = true)
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(target))),
                 "l"(source), "r"(exists ? VECTOR_BYTES : 0)
                 : "memory");
#else
    *static_cast<Word *>(target) = exists ? *static_cast<const Word *>(source) : Word{};
#endif
}

__device__ inline void end_copy_group()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> __device__ void wait_for_copies()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

/* The words of a line of floats swap places in every other column, so that a warp reads all banks at once. */
template <class T> struct FloatRecord {
    static constexpr int COLUMN_WORDS = RECORD_DEPTH / PER_WORD<T>;

    static __device__ int place(int column, int word)
    {
        return (column * COLUMN_WORDS + (word ^ (column & 1))) * sizeof(Word);
    }
};

/* A step is the two records of a pair at one chunk. The ring has SLOTS of them, or one where memory is short. */
template <class T, int BITS, int SLOTS> class Ring
{
  public:
    __device__ Ring(const StoredWeight &weight, int expert, char *slots, int slot_count)
        : weight(weight), source(static_cast<const char *>(weight.data) + expert * weight.expert_bytes), slots(slots),
          slot_count(slot_count)
    {
    }

    __device__ const char *oldest() const
    {
        if (slot_count == 1)
            wait_for_copies<0>();
        wait_for_copies<SLOTS - 1>();
        __syncwarp();
        return slots + offset;
    }

    /* Once the oldest has been read, this step takes its place. */
    __device__ void refill(bool exists, int pair, int chunk)
    {
        __syncwarp();
        if (exists)
            start_step(slots + offset, pair, chunk);
        end_copy_group();
        offset += 2 * weight.record_bytes;
        offset = offset == slot_count * 2 * weight.record_bytes ? 0 : offset;
    }

  private:
    const StoredWeight &weight;
    const char *source;
    char *slots;
    int slot_count, offset = 0;

    __device__ void start_step(char *target, int pair, int chunk) const
    {
        const int lane = threadIdx.x % WARP;
        if constexpr (BITS) {
            constexpr int MOST_EXTRA_BYTES = 2 * RECORD_COLUMNS * QUAD * sizeof(T);
            const int own = lane * sizeof(Word), bytes = 2 * weight.record_bytes;
            const char *step = source + own + uint64_t(unsigned(pair * chunks_of(weight) + chunk)) * unsigned(bytes);
#pragma unroll
            for (int at = 0; at < 2 * (CODE_BYTES<BITS> + MOST_EXTRA_BYTES); at += WARP_BYTES)
                if (at < 2 * CODE_BYTES<BITS> || at + own < bytes)
                    start_copy(target + at + own, step + at);
        } else {
            constexpr int WORDS = FloatRecord<T>::COLUMN_WORDS;
            const int word = lane % WORDS, k = chunk * RECORD_DEPTH + word * PER_WORD<T>;
#pragma unroll
            for (int side = 0; side < 2; side++) {
                const int first = first_column(weight, pair, side) + lane / WORDS;
                const T *line = reinterpret_cast<const T *>(source) +
                                int64_t(part_of(weight, side) * weight.columns + first) * weight.depth + k;
#pragma unroll
                for (int down = 0; down < RECORD_COLUMNS; down += WARP / WORDS) {
                    const bool exists = k < weight.depth && first + down < weight.columns;
                    start_copy(target + FloatRecord<T>::place(side * RECORD_COLUMNS + down + lane / WORDS, word),
                               exists ? line + down * weight.depth : weight.data, exists);
                }
            }
        }
    }
};

} // namespace kernels::coded

#endif
