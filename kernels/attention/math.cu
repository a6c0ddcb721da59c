/* The plain kernel: one block for each query and head, in float32. */
#include "kernels/attention/rows.cuh"

namespace attention
{
namespace
{

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int MAX_VALUE_SIZE = 8192; /* the sums must fit in shared memory */

/* Each warp takes whole keys, so that its lanes read adjacent channels. */
template <class T>
__device__ void score_keys(const AttentionArgs &args, const Row &row, Query query, Span keys, float *scores)
{
    const T *channels = token_at<T>(args.query, row, query.token, query.head);
    for (int slot = keys.begin + threadIdx.x / WARP; slot < keys.end; slot += WARPS) {
        const T *key = slot_at<T>(args, attended_keys(args), row, slot, query.head / group_size(args));
        float dot = 0;
        for (int channel = threadIdx.x % WARP; channel < args.head_size; channel += WARP)
            dot += float(channels[channel]) * float(key[channel]);
        dot = lanes_sum<WARP>(dot);
        if (threadIdx.x % WARP == 0)
            scores[slot - keys.begin] = exact_score<T>(args, row, query, slot, dot);
    }
}

template <class T> __global__ void __launch_bounds__(THREADS) math_attention(const __grid_constant__ AttentionArgs args)
{
    static_assert(SLOTS_IN_PAGE <= THREADS);
    __shared__ float scores[THREADS], weights[THREADS];
    extern __shared__ float weighted_values[];
    let_successor_start();
    wait_for_predecessor();
    const Row row = load_row(args, blockIdx.x / args.queries / args.heads);
    const Query query = {int(blockIdx.x % args.queries), int(blockIdx.x / args.queries % args.heads)};
    if (query.token >= row.queries)
        return;
    for (int channel = threadIdx.x; channel < args.value_size; channel += THREADS)
        weighted_values[channel] = 0;

    const HeadTensor &values = attended_values(args);
    const Span visible = visible_keys(args, row, query.token);
    float peak = -FLT_MAX, sum = 0;
    for (int first = visible.begin, count; first < visible.end; first += count) {
        count = min(visible.end - first, SLOTS_IN_PAGE - first % SLOTS_IN_PAGE);
        score_keys<T>(args, row, query, {first, first + count}, scores);
        __syncthreads();
        const float old_peak = peak;
        for (int key = 0; key < count; key++)
            peak = fmaxf(peak, scores[key]);
        if (threadIdx.x < count)
            weights[threadIdx.x] = expf(scores[threadIdx.x] - peak);
        __syncthreads();

        const float correction = expf(old_peak - peak);
        sum *= correction;
        for (int key = 0; key < count; key++)
            sum += weights[key];
        const T *value = slot_at<T>(args, values, row, first, query.head / group_size(args));
        for (int channel = threadIdx.x; channel < args.value_size; channel += THREADS) {
            float total = weighted_values[channel] * correction;
            for (int key = 0; key < count; key++)
                total += weights[key] * float(value[key * values.token_stride + channel]);
            weighted_values[channel] = total;
        }
    }
    T *output = token_at<T>(args.output, row, query.token, query.head);
    for (int channel = threadIdx.x; channel < args.value_size; channel += THREADS)
        output[channel] = T(weighted_values[channel] * normalizer<T>(args, query.head, peak, sum));
}

} // namespace

const char *why_not_math(const AttentionArgs &args)
{
    return args.value_size > MAX_VALUE_SIZE ? "it needs value heads of at most 8192 channels" : nullptr;
}

cudaError_t run_math(const Call &call)
{
    const AttentionArgs &args = call.args;
    const Grid grid = {int64_t(args.batch) * args.heads * args.queries, THREADS, args.value_size * sizeof(float)};
    return with_type(args.type,
                     [&](auto element) { return launch(math_attention<decltype(element)>, grid, call, args); });
}

} // namespace attention
