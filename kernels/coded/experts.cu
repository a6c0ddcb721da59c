/* What stands around the experts' products. */

#include "kernels/coded/arguments.h"
#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

constexpr int ROUTE_THREADS = 1024, HALF_KEY = 32;

/* Orders by the logit, NaN lowest, and then by the lower index. It is never 0. */
__device__ unsigned long long key_of(float logit, int expert)
{
    constexpr uint32_t SIGN = 1U << 31;
    const uint32_t bits = __float_as_uint(logit != logit ? -INFINITY : logit == 0 ? 0 : logit);
    return static_cast<unsigned long long>(bits & SIGN ? ~bits : bits | SIGN) << HALF_KEY | ~uint32_t(expert);
}

__device__ unsigned long long largest_of_warp(unsigned long long key)
{
#if __CUDA_ARCH__ >= 800
    const uint32_t high = __reduce_max_sync(ALL_LANES, uint32_t(key >> HALF_KEY));
    const uint32_t low = __reduce_max_sync(ALL_LANES, key >> HALF_KEY == high ? uint32_t(key) : 0);
    return static_cast<unsigned long long>(high) << HALF_KEY | low;
#else
    return across_warp(key, Maximum());
#endif
}

template <class T> __device__ void route_token(const RouteArgs &args, int token, int *counts)
{
    const int lane = threadIdx.x % WARP;
    const int64_t row = int64_t(token) * args.experts;
    const T *logits = static_cast<const T *>(args.logits) + row;
    /* A lane looks through its experts again only when its best two have been taken. */
    const auto best_below = [&](unsigned long long limit) {
        unsigned long long best = 0;
        for (int expert = lane; expert < args.experts; expert += WARP) {
            const unsigned long long key = key_of(float(logits[expert]), expert);
            best = key < limit && key > best ? key : best;
        }
        return best;
    };
    unsigned long long own = best_below(~0ULL), second = best_below(own);
    float *shares = args.shares + token * args.chosen, total = 0, all = 0;
    const float peak = float(logits[~uint32_t(largest_of_warp(own))]);
    for (int first = 0; first < args.chosen; first += WARP) {
        int expert = -1;
        for (int rank = first; rank < min(first + WARP, args.chosen); rank++) {
            const unsigned long long best = largest_of_warp(own);
            expert = lane == rank - first ? ~uint32_t(best) : expert;
            if (own == best) {
                own = second ? second : best_below(best);
                second = 0;
            }
        }
        if (expert < 0)
            continue;
        total += shares[first + lane] =
            args.mixing ? float(static_cast<const T *>(args.mixing)[row + expert]) : expf(float(logits[expert]) - peak);
        args.choices[token * args.chosen + first + lane] = expert;
        if (counts)
            atomicAdd(counts + expert, 1);
    }
    total = across_warp(total, Sum());
    for (int expert = lane; expert < args.experts; expert += WARP)
        all += expf(float(logits[expert]) - peak);
    all = across_warp(all, Sum());
    const float divisor = args.normalizes ? total : args.mixing ? 1 : all;
    for (int rank = lane; rank < args.chosen; rank += WARP)
        shares[rank] = divisor == 0 ? 0 : shares[rank] / divisor;
}

/* One block is too slow for more tokens than this, so a kernel before it chooses for them. */
constexpr int MOST_ROUTED_TOKENS = 64;

template <class T> __global__ void __launch_bounds__(BLOCK) choose_kernel(RouteArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    for (int token = thread_number() / WARP; token < args.tokens; token += thread_count() / WARP)
        route_token<T>(args, token, nullptr);
}

/* The order of groups, and of picks within them, differs from run to run. No result depends on it. */
template <class T> __global__ void __launch_bounds__(ROUTE_THREADS) route_kernel(RouteArgs args)
{
    extern __shared__ int counts[];
    int &placed = counts[args.experts], &groups = counts[args.experts + 1];
    let_successor_start();
    for (int i = threadIdx.x; i < args.experts + 2; i += blockDim.x)
        counts[i] = 0;
    __syncthreads();
    wait_for_predecessor();
    if (args.tokens > MOST_ROUTED_TOKENS)
        for (int pick = threadIdx.x; pick < args.tokens * args.chosen; pick += blockDim.x)
            atomicAdd(counts + args.choices[pick], 1);
    else
        for (int token = threadIdx.x / WARP; token < args.tokens; token += blockDim.x / WARP)
            route_token<T>(args, token, counts);
    __syncthreads();
    for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
        const int count = counts[expert], first = counts[expert] = atomicAdd(&placed, count);
        /* An expert's groups follow each other, so that they find its weights in L2. */
        ExpertGroup *group = args.groups + atomicAdd(&groups, divide_up(count, args.group_rows));
        for (int done = 0; done < count; done += args.group_rows)
            *group++ = {expert, first + done, min(args.group_rows, count - done)};
    }
    __syncthreads();
    for (int group = groups + threadIdx.x; group < args.group_count; group += blockDim.x)
        args.groups[group] = {};
    for (int pick = threadIdx.x; pick < args.tokens * args.chosen; pick += blockDim.x) {
        const int place = atomicAdd(counts + args.choices[pick], 1);
        args.picks[place] = pick;
        if (args.pickers)
            args.pickers[place] = pick / args.chosen;
    }
}

template <class T> __global__ void __launch_bounds__(BLOCK) mix_kernel(MixArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    const int packs = args.width / VECTOR_LENGTH;
    for (int64_t item = thread_number(); item < int64_t(args.tokens) * packs; item += thread_count()) {
        const int64_t token = item / packs;
        float sums[VECTOR_LENGTH] = {};
#pragma unroll 8
        for (int rank = 0; rank < args.chosen; rank++) {
            const int64_t pick = token * args.chosen + rank;
            const auto row = load_pack<T, VECTOR_LENGTH>(args.rows, (pick - token) * packs + item);
#pragma unroll
            for (int i = 0; i < VECTOR_LENGTH; i++)
                sums[i] += args.shares[pick] * float(row.items[i]);
        }
        store_pack<T>(args.output, item, sums);
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(route)
{
    using namespace kernels;
    const Grid grid = {1, std::clamp(args->tokens, 4, ROUTE_THREADS / WARP) * WARP, (args->experts + 2) * sizeof(int)};
    const int64_t choosers = args->tokens > MOST_ROUTED_TOKENS ? int64_t(args->tokens) * WARP : 0;
    return with_float_type(args->type, [&](auto element) {
        using T = decltype(element);
        const cudaError_t error = launch(choose_kernel<T>, striding_grid(choosers, *stream), *stream, *args);
        return error != cudaSuccess ? error : launch(route_kernel<T>, grid, *stream, *args);
    });
}

DEFINE_KERNEL(mix)
{
    using namespace kernels;
    const Grid grid = striding_grid(int64_t(args->tokens) * args->width / VECTOR_LENGTH, *stream);
    return with_float_type(args->type,
                           [&](auto element) { return launch(mix_kernel<decltype(element)>, grid, *stream, *args); });
}
