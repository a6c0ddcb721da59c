/* Flash attention for SM 8.0 and up. A block takes one tile of queries through its keys; the next keys load while the
 * values are multiplied, and the values while the keys are. */
#ifndef KERNELS_ATTENTION_FLASH_SM80_CUH
#define KERNELS_ATTENTION_FLASH_SM80_CUH

#include "kernels/attention/mma.cuh"
#include "kernels/attention/shown_keys.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/tile_order.cuh"

namespace attention::sm80
{

/* Each warp has FRAGMENTS x 16 queries. */
template <int WIDTH_, int WARPS, int FRAGMENTS_, int KEYS_, int BLOCKS_PER_SM_> struct Shape {
    static constexpr int WIDTH = WIDTH_, FRAGMENTS = FRAGMENTS_, KEYS = KEYS_, BLOCKS_PER_SM = BLOCKS_PER_SM_;
    static constexpr int THREADS = WARPS * WARP;
    static constexpr int WARP_ROWS = FRAGMENTS * MMA_ROWS;
    static constexpr int ROWS = WARPS * WARP_ROWS;
    using QueryTile = Tile<ROWS, WIDTH>;
    using KeyTile = Tile<KEYS, WIDTH>;
    static constexpr int SHARED_BYTES = QueryTile::BYTES + 2 * KeyTile::BYTES;
};

struct Params {
    AttentionArgs args;
    TileOrder order;
};

/* One warp's queries and results. */
template <class T, class S, bool PLAIN> struct Worker {
    const AttentionArgs &args;
    const Row &row;
    typename S::QueryTile queries;
    int first_row;
    Query first;
    RunningSoftmax<PLAIN> softmax[S::FRAGMENTS];
    Accumulator<S::WIDTH> output[S::FRAGMENTS];

    __device__ Query first_of(int fragment) const
    {
        return {first.token + fragment * MMA_ROWS, first.head};
    }

    __device__ Span tokens() const
    {
        return {first.token, min(first.token + S::WARP_ROWS, row.queries)};
    }

    __device__ void rotate() const
    {
#pragma unroll 1
        for (int fragment = 0; fragment < S::FRAGMENTS; fragment++)
            rotate_queries<T>(args.rotary, row, first_of(fragment).token, queries, first_row + fragment * MMA_ROWS);
    }

    __device__ void weigh(Accumulator<S::KEYS> (&scores)[S::FRAGMENTS], Span common, int first_key)
    {
#pragma unroll
        for (int fragment = 0; fragment < S::FRAGMENTS; fragment++)
            finish_scores<T, PLAIN>(scores[fragment], args, row, common, first_key,
                                    [&](int half) { return lane_query(row, first_of(fragment), half); });
#pragma unroll
        for (int fragment = 0; fragment < S::FRAGMENTS; fragment++)
            if (softmax[fragment].follow(scores[fragment], RunningSoftmax<PLAIN>::remaining_scale(args)))
                softmax[fragment].correct(output[fragment]);
#pragma unroll
        for (int fragment = 0; fragment < S::FRAGMENTS; fragment++)
            softmax[fragment].weigh(scores[fragment], RunningSoftmax<PLAIN>::remaining_scale(args));
    }

    __device__ void finish()
    {
        __syncwarp();
#pragma unroll
        for (int fragment = 0; fragment < S::FRAGMENTS; fragment++) {
            softmax[fragment].template normalize<T>(output[fragment], args, first.head);
            store_fragment<T>(queries, first_row + fragment * MMA_ROWS, output[fragment]);
            write_output<T>(args, row, first_of(fragment), queries, first_row + fragment * MMA_ROWS);
        }
    }
};

template <class T, class S, bool PLAIN, bool PAGED>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS_PER_SM) flash_attention(const __grid_constant__ Params params)
{
    extern __shared__ __align__(PANEL_ROW_BYTES) char shared[];
    const typename S::QueryTile queries = {shared_address(shared)};
    const typename S::KeyTile keys = {queries.base + queries.BYTES}, values = {keys.base + keys.BYTES};
    const AttentionArgs &args = params.args;
    const TilePlace place = params.order.place(blockIdx.x);
    let_successor_start();
    wait_for_predecessor();
    const Row row = load_row(args, place.row);
    const Span tokens = {place.tile * S::ROWS, min((place.tile + 1) * S::ROWS, row.queries)};
    if (tokens.size() == 0)
        return;

    const Span needed = PLAIN ? keys_seen_by_any(args, row, tokens) : keys_to_weigh(args, row, tokens);
    const Span seen = PAGED ? in_whole_blocks<S::KEYS>(args, needed) : needed;
    const HeadTensor &key_tensor = attended_keys(args), &value_tensor = attended_values(args);
    const int64_t key_stride = key_tensor.token_stride, value_stride = value_tensor.token_stride;
    const Slots<T> key_slots(args, key_tensor, row, place.head / group_size(args));
    const Slots<T> value_slots(args, value_tensor, row, place.head / group_size(args));
    const auto copy_block = [&](typename S::KeyTile tile, const Slots<T> &slots, int64_t stride, int first,
                                int channels) {
        const T *source = PAGED ? slots.in_page(stride, first) : slots.first + first * stride;
        start_copy<S::THREADS>(tile, source, stride, seen.end - first, channels, threadIdx.x);
        commit_copies();
    };
    const auto wait_for_block = [] {
        wait_for_copies<0>();
        __syncthreads();
    };
    start_copy<S::THREADS>(queries, token_at<T>(args.query, row, tokens.begin, place.head), args.query.token_stride,
                           tokens.size(), args.head_size, threadIdx.x);
    if (PAGED && seen.size() == 0)
        commit_copies();
    else
        copy_block(keys, key_slots, key_stride, seen.begin, args.head_size);
    wait_for_block();

    const int first_row = warp_index() * S::WARP_ROWS;
    Worker<T, S, PLAIN> worker = {args, row, queries, first_row, {tokens.begin + first_row, place.head}, {}, {}};
    if (args.rotary.cos)
        worker.rotate();
    const Span common = keys_seen_by_all(args, row, worker.tokens());
    const int warp_end = worker.tokens().size() > 0 ? keys_seen_by_any(args, row, worker.tokens()).end : 0;
    for (int first_key = seen.begin; first_key < seen.end; first_key += S::KEYS) {
        copy_block(values, value_slots, value_stride, first_key, args.value_size);
        Accumulator<S::KEYS> scores[S::FRAGMENTS] = {};
        if (first_key < warp_end)
            multiply_keys<T>(scores, queries, first_row, keys);
        wait_for_block();
        if (first_key + S::KEYS < seen.end)
            copy_block(keys, key_slots, key_stride, first_key + S::KEYS, args.head_size);
        if (first_key < warp_end) {
            worker.weigh(scores, common, first_key);
            multiply_values<T>(worker.output, scores, values);
        }
        wait_for_block();
    }
    worker.finish();
}

template <class T, class S, bool PLAIN> cudaError_t run(const Call &call)
{
    const Params params = {call.args, TileOrder(call, S::ROWS)};
    /* Asking for pages in the loop costs a tenth, since no register is spare. */
    return launch(call.args.cache.pages ? flash_attention<T, S, PLAIN, true> : flash_attention<T, S, PLAIN, false>,
                  {params.order.count(), S::THREADS, S::SHARED_BYTES}, call, params);
}

} // namespace attention::sm80

#endif
