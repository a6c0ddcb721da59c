/* What the kernels share in which Hopper's copy engine fills a ring with weights and rows. */
#ifndef KERNELS_CODED_COPY_ENGINE_CUH
#define KERNELS_CODED_COPY_ENGINE_CUH

#include "kernels/attention/tma.cuh"
#include "kernels/coded/record.cuh"

namespace kernels::coded
{

using attention::Barrier;
using attention::shared_address;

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

/* A weight that is read only once should not push anything else out of L2. */
__device__ inline uint64_t cache_policy(bool reads_once)
{
    uint64_t policy;
    if (reads_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

} // namespace kernels::coded

#endif
