/* DynamicQuantizeLinear: the ranges of some parts, and then the codes. */

#include "kernels/coded/arguments.h"
#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

constexpr int RANGE_THREADS = 1024;
static_assert(RANGE_PARTS <= BLOCK);

struct Params {
    RoundingArgs args;
    unsigned parts;
};

__global__ void __launch_bounds__(RANGE_THREADS) range_kernel(Params params)
{
    const RoundingArgs &args = params.args;
    let_successor_start();
    wait_for_predecessor();
    float low = 0, high = 0;
#pragma unroll 8
    for (int64_t i = thread_number(); i < args.count; i += thread_count()) {
        low = fminf(low, args.input[i]);
        high = fmaxf(high, args.input[i]);
    }
    low = across_block(low, Minimum());
    high = across_block(high, Maximum());
    if (threadIdx.x < 2)
        args.ranges[2 * blockIdx.x + threadIdx.x] = threadIdx.x ? high : low;
}

__device__ float saturated(float code)
{
    return fminf(fmaxf(code, 0), UINT8_MAX);
}

__global__ void __launch_bounds__(BLOCK) rounding_kernel(Params params)
{
    const RoundingArgs &args = params.args;
    let_successor_start();
    wait_for_predecessor();
    const float low = across_block(threadIdx.x < params.parts ? args.ranges[2 * threadIdx.x] : 0, Minimum());
    const float high = across_block(threadIdx.x < params.parts ? args.ranges[2 * threadIdx.x + 1] : 0, Maximum());
    const float scale = high == low ? 1 : (high - low) / UINT8_MAX, zero = saturated(rintf(-low / scale));
    if (thread_number() == 0) {
        *args.scale = scale;
        *args.zero = uint8_t(zero);
    }
#pragma unroll 8
    for (int64_t i = thread_number(); i < args.count; i += thread_count())
        args.codes[i] = uint8_t(saturated(rintf(args.input[i] / scale) + zero));
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(rounding)
{
    using namespace kernels;
    constexpr int BLOCKS_PER_MULTIPROCESSOR = 8;
    const Params params = {*args, unsigned(std::clamp<int64_t>(args->count / (4 * RANGE_THREADS), 1, RANGE_PARTS))};
    const cudaError_t error = launch(range_kernel, {params.parts, RANGE_THREADS}, *stream, params);
    const Grid grid = striding_grid(args->count / 4 + 1, *stream, BLOCKS_PER_MULTIPROCESSOR);
    return error != cudaSuccess ? error : launch(rounding_kernel, grid, *stream, params);
}
