/* Lets a tile of queries pass over the keys that its mask hides; shown_keys.cu finds them. */
#ifndef KERNELS_ATTENTION_SHOWN_KEYS_CUH
#define KERNELS_ATTENTION_SHOWN_KEYS_CUH

#include "kernels/attention/rows.cuh"

namespace attention
{

/* Each query's first and end key. */
__device__ inline int2 *shown_keys_of(const AttentionArgs &args, const Row &row)
{
    return static_cast<int2 *>(args.workspace) + int64_t(row.index) * args.queries;
}

/* Those that count for at least one of `queries`. The whole warp must call it. */
__device__ inline Span keys_to_weigh(const AttentionArgs &args, const Row &row, Span queries)
{
    constexpr int ALIGNED_KEYS = 64; /* keeps the terms in whole vectors */
    const Span seen = keys_seen_by_any(args, row, queries);
    if (!has_shown_keys(args) || queries.size() == 0)
        return seen;
    Span shown = {INT_MAX, 0};
    for (int query = queries.begin + threadIdx.x % WARP; query < queries.end; query += WARP) {
        const int2 own = __ldcg(shown_keys_of(args, row) + query);
        shown = {min(shown.begin, own.x), max(shown.end, own.y)};
    }
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
        shown = {min(shown.begin, __shfl_xor_sync(ALL_LANES, shown.begin, distance)),
                 max(shown.end, __shfl_xor_sync(ALL_LANES, shown.end, distance))};
    return {max(seen.begin, shown.begin & -ALIGNED_KEYS), min(seen.end, shown.end)};
}

} // namespace attention

#endif
