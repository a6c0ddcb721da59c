/*
 * Up to 8 rows times a weight of any format. Each warp takes an equal run of the block's steps, and the block meets
 * once, at the end. It takes half of a multiprocessor, so that the next kernel's block fills its rings beside it.
 */

#include "kernels/coded/skinny.cuh"

namespace kernels::coded
{
namespace
{

/* Nibbles take the most instructions for each byte, and so the most warps. */
template <class T, int BITS> constexpr int MOST_WARPS = BITS == CHAR_BIT / 2 && sizeof(T) == 2 ? 16 : 8;
template <class T, int BITS> constexpr int SLOTS = BITS == 0 ? 2 : MOST_WARPS<T, BITS> == 16 ? 3 : 4;

/* Each row gets an equal number of warps, or each warp some rows. */
template <class T> __device__ void normalize(const LinearArgs &args, Word *staged, int pitch, float *squares)
{
    const int warp = threadIdx.x / WARP, warps = blockDim.x / WARP, words = args.weight.depth / PER_WORD<T>;
    const int teams = min(args.rows > 4   ? NARROW_ROWS
                          : args.rows > 2 ? 4
                                          : args.rows,
                          warps),
              team = warp & (teams - 1);
    const int first = warp / teams * WARP + threadIdx.x % WARP, step = warps / teams * WARP;
    float values[PER_WORD<T>], scales[PER_WORD<T>];
    for (int row = team; row < args.rows; row += teams) {
        float total = 0;
        for (int word = first; word < words; word += step) {
            unpack<T>(Word(staged[row * pitch + word]), values);
#pragma unroll
            for (const float value : values)
                total += value * value;
        }
        total = across_warp(total, Sum());
        if (threadIdx.x % WARP == 0)
            squares[row * warps + warp / teams] = total;
    }
    __syncthreads();
    for (int row = team; row < args.rows; row += teams) {
        const int member = threadIdx.x % WARP;
        const float total = across_warp(member < warps / teams ? squares[row * warps + member] : 0, Sum());
        const float factor = rsqrtf(total / float(args.weight.depth) + args.epsilon);
#pragma unroll 2
        for (int word = first; word < words; word += step) {
            unpack<T>(Word(staged[row * pitch + word]), values);
            unpack<T>(__ldg(static_cast<const Word *>(args.norm_scale) + word), scales);
#pragma unroll
            for (int i = 0; i < PER_WORD<T>; i++)
                values[i] *= factor * scales[i];
            store_pack<T>(staged + row * pitch, word, values);
        }
    }
}

/* The rows lie one word further apart than they are long, for the banks' sake. */
template <class T> __device__ void stage(const LinearArgs &args, Word *staged, float *squares, Rows<T> &rows)
{
    const int words = args.weight.depth / PER_WORD<T>;
    for (int row = 0; row < args.rows; row++)
        for (int word = threadIdx.x; word < words; word += blockDim.x)
            start_copy(staged + row * (words + 1) + word, static_cast<const Word *>(args.input) + row * words + word);
    end_copy_group();
    wait_for_copies<0>();
    __syncthreads();
    if (args.norm_scale) {
        normalize<T>(args, staged, words + 1, squares);
        __syncthreads();
    }
    rows.input = reinterpret_cast<const T *>(staged);
    rows.pitch += PER_WORD<T>;
}

template <class T, int BITS>
__global__ void __launch_bounds__(MOST_WARPS<T, BITS> *WARP, 2) narrow_kernel(const __grid_constant__ Params params)
{
    extern __shared__ Word shared[];
    const LinearArgs &args = params.args;
    const StoredWeight &weight = args.weight;
    let_successor_start();
    Task<T> task(params);
    if (task.is_idle())
        return;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), warps = blockDim.x / WARP,
              chunks = chunks_of(weight);
    const int ring_bytes = params.slots * 2 * weight.record_bytes, sums_stride = params.sum_rows * PAIR_COLUMNS;
    const int run = divide_up(task.pairs * chunks, warps), steps = min(run, task.pairs * chunks - warp * run);
    float *sums = reinterpret_cast<float *>(reinterpret_cast<char *>(shared) + warps * ring_bytes);
    int pair = warp * run / chunks, chunk = warp * run - pair * chunks;

    Ring<T, BITS, SLOTS<T, BITS>> ring(weight, task.expert, reinterpret_cast<char *>(shared) + warp * ring_bytes,
                                       params.slots);
    /* Codes lie in the order of the steps, so their chunk just counts on. */
    auto refill = [&, left = steps, next_pair = task.first_pair + pair, next_chunk = chunk]() mutable {
        ring.refill(left-- > 0, next_pair, next_chunk++);
        if (BITS == 0 && next_chunk == chunks) {
            next_chunk = 0;
            next_pair++;
        }
    };
#pragma unroll 1
    for (int slot = 0; slot < params.slots; slot++)
        refill();
    if (args.norm_scale && threadIdx.x * CACHE_LINE < weight.depth * sizeof(T))
        prefetch(static_cast<const char *>(args.norm_scale) + threadIdx.x * CACHE_LINE);
    const int items = task.rows.count * PAIR_COLUMNS / weight.parts;
    const int own_pair = threadIdx.x / items;
    wait_for_predecessor();
    float residual =
        own_pair < task.pairs
            ? Result<T>(args, task.rows, task.first_pair + own_pair, threadIdx.x - own_pair * items).residual()
            : 0;
    if (params.stages)
        stage<T>(args, reinterpret_cast<Word *>(sums + (warps + params.slice_pairs) * sums_stride), sums, task.rows);

    /* A warp's sums for a pair have the place warp + pair, which no other has. */
    Multiplier<T, 1, Rows<T>> multiplier(task.rows);
    multiplier.expect(chunk);
#pragma unroll 1
    for (int left = steps; left > 0; pair++, chunk = 0) {
        const int end = min(chunks, chunk + left);
        float own[2][1][4] = {};
        left -= end - chunk;
#pragma unroll(sizeof(T) == 2 ? 2 : 1)
        for (; chunk < end; chunk++) {
            multiplier.expect(chunk + 1 < chunks ? chunk + 1 : 0);
            take_step(weight, ring, multiplier, own, refill);
        }
        share_sums(own, task.rows.count, sums + (warp + pair) * sums_stride);
    }
    __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x; item < task.pairs * items; item += blockDim.x) {
        pair = item / items;
        const Result<T> result(args, task.rows, task.first_pair + pair, item - pair * items);
        const int first = pair * chunks / run, last = ((pair + 1) * chunks - 1) / run;
        result.write(task.expert, sums + (first + pair) * sums_stride, last - first + 1, sums_stride,
                     item == int(threadIdx.x) ? residual : result.residual());
    }
}

template <class T, int BITS> cudaError_t launch_narrow(const LinearArgs &args, const KernelStream &stream)
{
    constexpr int MOST_SUM_ROWS = 64, EXPERT_PAIRS = 8;
    const StoredWeight &weight = args.weight;
    int groups = 0, limit = 0, warps = MOST_WARPS<T, BITS>;
    Params params = share_out(
        args, stream,
        args.group_count > NARROW_ROWS ? EXPERT_PAIRS : MOST_SUM_ROWS / std::min<int>(args.rows, NARROW_ROWS), groups);
    params.stages =
        !args.groups && args.rows <= NARROW_ROWS && args.rows * weight.depth * sizeof(T) <= MOST_STAGED_BYTES;
    params.slots = SLOTS<T, BITS>;
    const auto bytes = [&] {
        return warps * params.slots * 2 * weight.record_bytes +
               (warps + params.slice_pairs) * params.sum_rows * PAIR_COLUMNS * sizeof(float) +
               (params.stages ? args.rows * (weight.depth * sizeof(T) + sizeof(Word)) : 0);
    };
    const cudaError_t error = find_shared_limit(limit);
    if (bytes() > size_t(limit))
        params.slots = 1;
    while (bytes() > size_t(limit) && warps > 1)
        warps /= 2;
    Grid grid = {int64_t(groups) * params.slices, warps * WARP, bytes()};
    grid.shares_memory = true;
    return error != cudaSuccess ? error : launch(narrow_kernel<T, BITS>, grid, stream, params);
}

} // namespace
} // namespace kernels::coded

DEFINE_KERNEL(skinny)
{
    using namespace kernels::coded;
    if (stream_sm90_takes(*args, *stream))
        return run_stream_sm90(*args, *stream);
    if (args->group_rows == WIDE_ROWS)
        return run_wide(*args, *stream);
    return with_format(args->weight,
                       [&](auto element, auto bits) { return launch_narrow<decltype(element), bits>(*args, *stream); });
}
