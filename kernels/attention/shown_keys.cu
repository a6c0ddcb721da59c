/* Reads a mask that all heads share as a range of keys for each query. Only its hidden ends are read. */
#include "kernels/attention/shown_keys.cuh"

namespace attention
{
namespace
{

constexpr int WARPS = 8, LOADS_AHEAD = 8;
/* Beside a key with at least SHOWING added, one with the others has a weight of exactly 0. */
constexpr float SHOWING = -1000, HIDING = -1e9, HIDING_IN_FLOAT16 = -65504;

template <class T> __device__ float term_of(const AttentionArgs &args, const Row &row, int query, int key)
{
    return add_terms<T>(args, row, {query, 0}, key, 0);
}

/* How many keys are hidden, from `first` on in steps of `direction`, of `count`. */
template <class T>
__device__ int count_hidden(const AttentionArgs &args, const Row &row, int query, int first, int direction, int count)
{
    const float hiding = args.type == ATTENTION_FLOAT16 ? HIDING_IN_FLOAT16 : HIDING;
    for (int done = 0; done < count; done += WARP * LOADS_AHEAD) {
        float terms[LOADS_AHEAD];
#pragma unroll
        for (int i = 0; i < LOADS_AHEAD; i++) {
            const int index = min(done + i * WARP + int(threadIdx.x % WARP), count - 1);
            terms[i] = term_of<T>(args, row, query, first + direction * index);
        }
#pragma unroll
        for (int i = 0; i < LOADS_AHEAD; i++)
            if (const unsigned shown = __ballot_sync(ALL_LANES, !(terms[i] <= hiding)))
                return done + i * WARP + __ffs(int(shown)) - 1;
    }
    return count;
}

/* A hidden key still counts for a query that has no better one. */
template <class T> __global__ void __launch_bounds__(WARPS *WARP) find_shown_keys(const AttentionArgs args)
{
    wait_for_predecessor();
    const int64_t index = int64_t(blockIdx.x) * WARPS + threadIdx.x / WARP;
    if (index >= int64_t(args.batch) * args.queries)
        return;
    const Row row = load_row(args, int(index / args.queries));
    const int query = int(index % args.queries);
    if (query >= row.queries)
        return;
    Span keys = visible_keys(args, row, query);
    const int first = keys.begin + count_hidden<T>(args, row, query, keys.begin, 1, keys.size());
    if (first < keys.end) {
        const int end = keys.end - count_hidden<T>(args, row, query, keys.end - 1, -1, keys.end - first);
        if (term_of<T>(args, row, query, first) >= SHOWING || term_of<T>(args, row, query, end - 1) >= SHOWING)
            keys = {first, end};
    }
    if (threadIdx.x % WARP == 0)
        shown_keys_of(args, row)[query] = {keys.begin, keys.end};
}

} // namespace

size_t shown_keys_workspace(const AttentionArgs &args)
{
    return has_shown_keys(args) ? workspace_part(size_t(args.batch) * args.queries * sizeof(int2)) : 0;
}

cudaError_t run_shown_keys(const Call &call)
{
    const Grid grid = {divide_up<int64_t>(int64_t(call.args.batch) * call.args.queries, WARPS), WARPS * WARP};
    return with_type(call.args.type,
                     [&](auto element) { return launch(find_shown_keys<decltype(element)>, grid, call, call.args); });
}

} // namespace attention
