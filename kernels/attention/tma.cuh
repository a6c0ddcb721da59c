/* Hopper's copy engine, and the rings of buffers that it fills. */
#ifndef KERNELS_ATTENTION_TMA_CUH
#define KERNELS_ATTENTION_TMA_CUH

#include "kernels/attention/barrier.cuh"
#include "kernels/attention/tiles.cuh"
#include "kernels/driver.h"

#include <cudaTypedefs.h>
#include <iterator>

namespace attention::sm90
{

template <int SLOTS> struct RingBarriers {
    uint64_t full[SLOTS], empty[SLOTS];
};

/* A position in a ring of buffers. The producer and each consumer walk the ring with one of their own. */
template <int SLOTS> struct Ring {
    uint32_t barriers;
    uint32_t slot = 0, parity = 0;

    __device__ explicit Ring(const RingBarriers<SLOTS> &shared) : barriers(shared_address(&shared))
    {
    }

    __device__ Barrier full() const
    {
        return {barriers + slot * uint32_t(sizeof(uint64_t))};
    }

    __device__ Barrier empty() const
    {
        return {full().address + SLOTS * uint32_t(sizeof(uint64_t))};
    }

    /* Returns the position before the step. */
    __device__ Ring advance()
    {
        const Ring before = *this;
        if (++slot == SLOTS) {
            slot = 0;
            parity ^= 1;
        }
        return before;
    }

    __device__ void initialize(int releases)
    {
        for (int i = 0; i < SLOTS; i++, advance()) {
            full().initialize(1);
            empty().initialize(releases);
        }
    }

    __device__ Ring next_empty()
    {
        empty().wait(parity ^ 1);
        return advance();
    }

    __device__ Ring next_full()
    {
        full().wait(parity);
        return advance();
    }

    /* Counts once for the whole warp. */
    __device__ void release() const
    {
        empty().arrive_if(lane() == 0);
    }
};

/* Orders this thread's writes to shared memory before the copy engine's and the tensor cores' use of it. */
__device__ inline void fence_shared_writes()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Strides are in bytes, from the second axis on. `box` has the sizes of one copy. */
template <int RANK>
bool encode_boxes(CUtensorMap &map, CUtensorMapDataType type, const void *data, const cuuint64_t (&sizes)[RANK],
                  const cuuint64_t (&strides)[RANK - 1], const cuuint32_t (&box)[4], CUtensorMapSwizzle swizzle)
{
    static const auto encode = [] {
        void *function = nullptr;
        find_driver_function("cuTensorMapEncodeTiled", &function);
        return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
    }();
    const cuuint32_t steps[] = {1, 1, 1, 1};
    static_assert(RANK <= std::size(steps));
    return encode &&
           encode(&map, type, RANK, const_cast<void *>(data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/* For 16-bit elements, to be copied into swizzled tiles. The last three parameters follow a box's first size. */
template <int RANK>
bool encode_map(CUtensorMap &map, const void *data, const cuuint64_t (&sizes)[RANK],
                const cuuint64_t (&strides)[RANK - 1], int tile_rows, int tiles = 1, int layers = 1)
{
    return encode_boxes(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, data, sizes, strides,
                        {PANEL, cuuint32_t(tile_rows), cuuint32_t(tiles), cuuint32_t(layers)},
                        CU_TENSOR_MAP_SWIZZLE_128B);
}

__device__ inline void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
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

/* Copies the map's box at this corner. The barrier must expect its bytes. */
__device__ inline void start_box_copy(uint32_t target, const CUtensorMap &map, int2 corner, Barrier barrier)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(target),
                 "l"(&map), "r"(corner.x), "r"(corner.y), "r"(barrier.address)
                 : "memory");
}

__device__ inline void start_box_copy(uint32_t target, const CUtensorMap &map, int4 corner, Barrier barrier,
                                      uint64_t policy)
{
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
                 "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier.address),
                 "l"(policy)
                 : "memory");
}

/* The copy engine fills what lies past a dimension's end with zeros, but a tensor map fixes that end on the host, and
 * ours differs by row and lives on the device. So a map has 2^30 tokens, and a copy of n tokens asks for the last n.
 * A third dimension, in steps of 16 bytes, moves them to the wanted place, and a fourth takes the 2^30 tokens away
 * again by making the address wrap at 2^64. Nothing outside the wanted tokens is read, and NaN there does no harm. */
struct RaggedMap {
    static constexpr int TOKENS = 1 << 30, WRAP_BITS = 34;
    static constexpr uint64_t WRAP_BYTES = uint64_t(1) << WRAP_BITS; /* times TOKENS is 2^64 */
    static constexpr int64_t MAX_ELEMENTS = int64_t(INT_MAX) * CHUNK;
    CUtensorMap map;

    bool encode(const HeadTensor &tensor, int channels, int tile_rows)
    {
        const uint64_t token_bytes = tensor.token_stride * sizeof(uint16_t);
        return encode_map(map, tensor.data, {cuuint64_t(channels), TOKENS, INT_MAX, INT_MAX},
                          {token_bytes, VECTOR_BYTES, WRAP_BYTES - token_bytes}, tile_rows);
    }

    /* Fills the tile from the `tokens` tokens that end at chunk `end` of the tensor, and completes the barrier. */
    template <int ROWS, int WIDTH>
    __device__ void start_copy(Tile<ROWS, WIDTH> tile, int end, int tokens, Barrier barrier, int wraps = 0) const
    {
        barrier.arrive_expecting(tile.BYTES);
#pragma unroll
        for (int panel = 0; panel < WIDTH / PANEL; panel++)
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(tile.base + panel * tile.PANEL_BYTES),
                         "l"(&map), "r"(panel * PANEL), "r"(TOKENS - tokens), "r"(end), "r"(TOKENS + wraps),
                         "r"(barrier.address)
                         : "memory");
    }

    /* The same from tokens that begin at any byte, also before the tensor: the fourth dimension takes the steps that
     * the third cannot, and leaves that one well inside its range. */
    template <int ROWS, int WIDTH>
    __device__ void start_far_copy(Tile<ROWS, WIDTH> tile, int64_t begin, int tokens, int token_stride,
                                   Barrier barrier) const
    {
        const int wraps = int((begin - int64_t(WRAP_BYTES / 2)) >> WRAP_BITS);
        const int end = int((begin - wraps * WRAP_BYTES) / VECTOR_BYTES) + (wraps + tokens) * (token_stride / CHUNK);
        start_copy(tile, end, tokens, barrier, wraps);
    }
};

} // namespace attention::sm90

#endif
