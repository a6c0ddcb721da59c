/*
 * Up to 32 rows times a weight of any format. Reading the rows costs as much as reading the weight, so a warp
 * multiplies each of its chunks of them with several pairs, and the warps add up their sums after each such pass.
 */

#include "kernels/coded/skinny.cuh"

namespace kernels::coded
{
namespace
{

constexpr int WARPS = BLOCK / WARP, BANDS = WIDE_ROWS / NARROW_ROWS, PASS = 4;
template <int BITS> constexpr int SLOTS = BITS == 0 ? 4 : 6;

template <class T>
__device__ __noinline__ void write_pair(const LinearArgs &args, Rows<T> rows, int expert, int pair, const float *sums,
                                        int stride)
{
    constexpr int ITEMS = WIDE_ROWS * PAIR_COLUMNS / BLOCK;
    float residuals[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        residuals[i] = Result<T>(args, rows, pair, i * BLOCK + threadIdx.x).residual();
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        Result<T>(args, rows, pair, i * BLOCK + threadIdx.x).write(expert, sums, WARPS, stride, residuals[i]);
}

template <class T, int BITS>
__global__ void __launch_bounds__(BLOCK, 1) wide_kernel(const __grid_constant__ Params params)
{
    extern __shared__ Word shared[];
    const StoredWeight &weight = params.args.weight;
    let_successor_start();
    const Task<T> task(params);
    if (task.is_idle())
        return;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), chunks = chunks_of(weight);
    const int ring_bytes = params.slots * 2 * weight.record_bytes, sums_stride = params.sum_rows * PAIR_COLUMNS;
    float *sums = reinterpret_cast<float *>(reinterpret_cast<char *>(shared) + WARPS * ring_bytes);

    Ring<T, BITS, SLOTS<BITS>> ring(weight, task.expert, reinterpret_cast<char *>(shared) + warp * ring_bytes,
                                    params.slots);
    auto refill = [&, pair = warp < chunks ? 0 : task.pairs, chunk = warp]() mutable {
        ring.refill(pair < task.pairs, task.first_pair + pair, chunk);
        if (pair < task.pairs && (++pair == task.pairs || pair % PASS == 0)) {
            const bool ends_pass = chunk + WARPS >= chunks;
            chunk = ends_pass ? warp : chunk + WARPS;
            pair = ends_pass ? pair : (pair - 1) & -PASS;
        }
    };
#pragma unroll 1
    for (int slot = 0; slot < params.slots; slot++)
        refill();
    wait_for_predecessor();

    Multiplier<T, BANDS, Rows<T>> multiplier(task.rows);
    multiplier.expect(warp);
#pragma unroll 1
    for (int first = 0; first < task.pairs; first += PASS) {
        float own[PASS][2][BANDS][4] = {};
#pragma unroll 1
        for (int chunk = warp; chunk < chunks; chunk += WARPS) {
            multiplier.expect(chunk + WARPS < chunks ? chunk + WARPS : warp);
#pragma unroll
            for (int i = 0; i < PASS && first + i < task.pairs; i++)
                take_step(weight, ring, multiplier, own[i], refill);
        }
#pragma unroll
        for (int i = 0; i < PASS && first + i < task.pairs; i++) {
            __syncthreads();
            share_sums(own[i], task.rows.count, sums + warp * sums_stride);
            __syncthreads();
            write_pair<T>(params.args, task.rows, task.expert, task.first_pair + first + i, sums, sums_stride);
        }
    }
}

template <class T, int BITS> cudaError_t launch_wide(const LinearArgs &args, const KernelStream &stream)
{
    int groups = 0, limit = 0;
    Params params = share_out(args, stream, args.group_count > NARROW_ROWS ? 2 * PASS : pairs_of(args.weight), groups);
    const int sums_bytes = WARPS * params.sum_rows * PAIR_COLUMNS * sizeof(float),
              slot_bytes = WARPS * 2 * args.weight.record_bytes;
    const cudaError_t error = find_shared_limit(limit);
    params.slots = sums_bytes + SLOTS<BITS> * slot_bytes <= limit ? SLOTS<BITS> : 1;
    const Grid grid = {int64_t(groups) * params.slices, BLOCK, size_t(sums_bytes + params.slots * slot_bytes)};
    return error != cudaSuccess ? error : launch(wide_kernel<T, BITS>, grid, stream, params);
}

} // namespace

cudaError_t run_wide(const LinearArgs &args, const KernelStream &stream)
{
    return with_format(args.weight, [&](auto element, auto bits) {
        if constexpr (sizeof element == sizeof(half))
            return launch_wide<decltype(element), bits>(args, stream);
        else
            return cudaErrorInvalidValue;
    });
}

} // namespace kernels::coded
