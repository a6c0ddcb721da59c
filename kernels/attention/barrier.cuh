/* Hopper's barrier in shared memory, which counts arrivals and bytes. */
#ifndef KERNELS_ATTENTION_BARRIER_CUH
#define KERNELS_ATTENTION_BARRIER_CUH

#include <cstdint>
#include <cuda_runtime_api.h>

/* CUDA 12.0 has no st.async. */
#define SENDS_IN_CLUSTERS (CUDART_VERSION >= 12010)

namespace attention
{

struct Barrier {
    uint32_t address;

    __device__ void initialize(int arrivals) const
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    /* Not a branch, after which the assembler would doubt that the warp's lanes agree on the rings' positions. */
    __device__ void arrive_if(bool arrives) const
    {
        asm volatile("{ .reg .pred arrives; setp.ne.b32 arrives, %1, 0;\n"
                     "@arrives mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address),
                     "r"(int(arrives))
                     : "memory");
    }

    __device__ void arrive_expecting(int bytes) const
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    __device__ bool has_passed(uint32_t parity) const
    {
        uint32_t passed;
        asm volatile("{ .reg .pred passed; mbarrier.test_wait.parity.shared::cta.b64 passed, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, passed; }"
                     : "=r"(passed)
                     : "r"(address), "r"(parity)
                     : "memory");
        return passed;
    }

    /* The tests bound every wait, so that a fault ends the kernel with an error rather than hang the GPU. */
    __device__ void wait(uint32_t parity) const
    {
#ifdef ATTENTION_MAX_WAITS
        asm volatile("{ .reg .pred passed, patient; .reg .u32 waits; mov.u32 waits, 0;\n"
                     "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 passed, [%0], %1; @passed bra DONE;\n"
                     "add.u32 waits, waits, 1; setp.lt.u32 patient, waits, %2; @patient bra AGAIN;\n"
                     "trap; DONE: }" ::"r"(address),
                     "r"(parity), "n"(ATTENTION_MAX_WAITS)
                     : "memory");
#else
        asm volatile(
            "{ .reg .pred passed;\n"
            "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 passed, [%0], %1; @!passed bra AGAIN; }" ::"r"(address),
            "r"(parity)
            : "memory");
#endif
    }
};

#if SENDS_IN_CLUSTERS

/* The same place in the shared memory of another block of the cluster. */
__device__ inline uint32_t address_in_block(int block, uint32_t own)
{
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own), "r"(block));
    return address;
}

/* Writes there, and counts the bytes on that block's barrier. Unlike a cluster's barrier, it needs no memory fence. */
template <int COUNT>
__device__ void send_to_block(int block, void *place, const float (&values)[COUNT], Barrier barrier)
{
    const uint32_t target = address_in_block(block, uint32_t(__cvta_generic_to_shared(place)));
    const uint32_t counter = address_in_block(block, barrier.address);
    if constexpr (COUNT == 2)
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(target),
                     "f"(values[0]), "f"(values[1]), "r"(counter)
                     : "memory");
    else
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target),
            "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(counter)
            : "memory");
}

#endif

} // namespace attention

#endif
