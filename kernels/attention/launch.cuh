/* Launching, and picking a kernel's instance for an element type and head size. */
#ifndef KERNELS_ATTENTION_LAUNCH_CUH
#define KERNELS_ATTENTION_LAUNCH_CUH

#include "kernels/attention/call.h"

#include <algorithm>
#include <climits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

namespace attention
{

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

constexpr int MAX_GRID_SIDE = 65535;

struct Grid {
    int64_t blocks;
    int threads;
    size_t shared_bytes = 0;
    int cluster = 1;
    unsigned height = 1, depth = 1; /* each at most MAX_GRID_SIDE */
    bool shares_memory = false;     /* leave room in shared memory for the next kernel's blocks, at L1's cost */
};

template <class Params>
cudaError_t launch(void (*kernel)(Params), const Grid &grid, cudaStream_t stream, bool overlap, const Params &params)
{
    constexpr size_t DEFAULT_SHARED_LIMIT = 48 << 10;
    if (grid.blocks == 0)
        return cudaSuccess;
    if (grid.blocks > INT_MAX)
        return cudaErrorInvalidConfiguration;
    if (grid.shared_bytes > DEFAULT_SHARED_LIMIT) {
        /* Always the device's limit, so that sessions on other threads cannot lower it under this launch. */
        int device = 0, limit = 0;
        cudaError_t error = cudaGetDevice(&device);
        if (error == cudaSuccess)
            error = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
        if (error == cudaSuccess)
            error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit);
        if (error != cudaSuccess)
            return error;
    }
    cudaLaunchAttribute attributes[3] = {};
    unsigned count = 0;
    if (overlap) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {unsigned(grid.cluster), 1, 1};
    }
    if (grid.shares_memory) {
#if CUDART_VERSION >= 12050
        attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
        attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
#else
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
#endif
    }
    const cudaLaunchConfig_t config = {
        dim3(grid.blocks, grid.height, grid.depth), dim3(grid.threads), grid.shared_bytes, stream, attributes, count};
    return cudaLaunchKernelEx(&config, kernel, params);
}

/* Later chips run our SM 8.0 PTX, which cannot wait for a predecessor, so only Hopper overlaps launches. */
inline bool overlaps(const Call &call)
{
    return call.args.overlap_launch && call.context->capability == HOPPER;
}

template <class Params>
cudaError_t launch(void (*kernel)(Params), const Grid &grid, const Call &call, const Params &params)
{
    return launch(kernel, grid, call.stream, overlaps(call), params);
}

__device__ inline void let_successor_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_predecessor()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* These call `run` with a value whose type carries the choice. */

template <class Run> cudaError_t with_half_type(AttentionType type, Run run)
{
    return type == ATTENTION_FLOAT16 ? run(half()) : run(nv_bfloat16());
}

template <class Run> cudaError_t with_type(AttentionType type, Run run)
{
    return type == ATTENTION_FLOAT32 ? run(float()) : with_half_type(type, run);
}

/* Tiles are 64, 128 or 256 channels wide, and hold zeros past a narrower head. */
template <class Run> auto with_tile_width(int channels, Run run)
{
    if (channels <= 64)
        return run(std::integral_constant<int, 64>());
    if (channels <= 128)
        return run(std::integral_constant<int, 128>());
    return run(std::integral_constant<int, MAX_TILED_HEAD>());
}

inline int widest_head(const AttentionArgs &args)
{
    return std::max(args.head_size, args.value_size);
}

template <class Run> cudaError_t with_half_type_and_width(const AttentionArgs &args, Run run)
{
    return with_half_type(args.type, [&](auto element) {
        return with_tile_width(widest_head(args), [&](auto width) { return run(element, width); });
    });
}

} // namespace attention

#endif
