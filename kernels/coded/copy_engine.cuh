/* What the kernels share in which Hopper's copy engine fills a ring with weights and rows. */
#ifndef KERNELS_CODED_COPY_ENGINE_CUH
#define KERNELS_CODED_COPY_ENGINE_CUH

#include "kernels/attention/tma.cuh"
#include "kernels/coded/record.cuh"

namespace kernels::coded
{

using attention::Barrier;
using attention::shared_address;
using attention::sm90::cache_policy;
using attention::sm90::start_box_copy;

constexpr int LINE_BYTES = RECORD_DEPTH * sizeof(half), LINE_WORDS = LINE_BYTES / sizeof(Word);
constexpr int SWIZZLE_BYTES = LINE_WORDS * LINE_BYTES;

inline int whole_swizzles(int bytes)
{
    return divide_up(bytes, SWIZZLE_BYTES) * SWIZZLE_BYTES;
}

/* A position in a ring whose length the plan sets. */
struct Slot {
    int index = 0;
    uint32_t parity = 0;

    __device__ void advance(int slots)
    {
        if (++index == slots) {
            index = 0;
            parity ^= 1;
        }
    }

    __device__ Barrier in(const uint64_t *barriers) const
    {
        return {shared_address(barriers + index)};
    }
};

/* Stops the compiler from working it out again in each turn of a loop. */
__device__ inline int kept(int value)
{
    asm volatile("" : "+r"(value));
    return value;
}

} // namespace kernels::coded

#endif
