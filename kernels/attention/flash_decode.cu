/* Flash attention for a few new tokens, where the time goes into reading the cache.
 *
 * The queries that share a key head make up one fragment, so the head is read once for its whole group. Its keys are
 * dealt out 16 at a time to the warps of several blocks (the splits), and each warp runs a copy pipeline of its own.
 * Results are merged first within a block, then across the splits. */
#include "kernels/attention/decode_merge.cuh"
#include "kernels/attention/mma.cuh"

namespace attention
{
namespace
{

using namespace decode;

constexpr int MAX_WARPS = 8;
/* Up to here one cluster reads a head fast enough, and merges sooner than more splits would. */
constexpr int CLUSTER_KEYS = 16384;
constexpr int MAX_FRAGMENTS = 4; /* more queries than this are better served by the larger tiles */

/* The first key of a warp's turn. */
__device__ int first_key_of(const Plan &plan, const Task &task, int warp, int turn)
{
    return task.to_read.begin + ((turn * plan.splits + task.split) * plan.warps + warp) * KEYS;
}

/* While the predecessor finishes, fetch the first turns into L2. If it is still writing the lengths, no harm is done.
 */
template <class T, int WIDTH> __device__ void prefetch(const Params &params, int warp)
{
    const AttentionArgs &args = params.args;
    const Task task = find_task(params);
    const bool values = lane() >= KEYS;
    const HeadTensor &tensor = values ? args.cache.value : args.cache.key;
#pragma unroll 1
    for (int turn = 0; turn < MAX_STAGES; turn++) {
        const int slot = first_key_of(params.plan, task, warp, turn) + lane() % KEYS;
        if (!task.to_read.holds(slot))
            break;
        const T *head = slot_at<T>(args, tensor, task.row, slot, task.kv_head);
#pragma unroll
        for (int channel = 0; channel < WIDTH; channel += PANEL)
            if (channel < (values ? args.value_size : args.head_size))
                asm volatile("prefetch.global.L2 [%0];" ::"l"(head + channel));
    }
    __syncwarp();
}

/* Brings one unit of a query, a new key or a new value into its tile, and the last two into the cache as well. */
template <class T, int WIDTH>
__device__ void stage_unit(const Params &params, const Task &task, Layout<WIDTH> layout, CommonTile tile, int index,
                           int number)
{
    const AttentionArgs &args = params.args;
    const Row &row = task.row;
    const bool is_query = tile == QUERIES, is_value = tile == NEW_VALUES;
    const Query place = is_query ? query_of(params, task, index) : Query{index, task.kv_head};
    const int channels = is_value ? args.value_size : args.head_size;
    const Unit unit = find_unit<CHUNK>(number, is_value ? 0 : args.rotary.pairs, args.rotary.interleaved, WIDTH);
    const HeadTensor &tensor = is_query ? args.query : is_value ? args.value : args.key;
    const T *source = token_at<T>(tensor, row, place.token, place.head);
    Vector<T> first = {}, second = {};
    if (unit.first < channels)
        first = load_vector<CHUNK>(source + unit.first);
    if (unit.second < channels)
        second = load_vector<CHUNK>(source + unit.second);
    if (unit.rotates) {
        Angles<T> angles;
        angles.load(args.rotary, table_row(args.rotary, row, place.token), number);
        angles.rotate(first, second, args.rotary.interleaved);
    }
    const int slot = row.past + index;
    if (!is_query && task.first_query == 0 && slot < args.cache.capacity) {
        T *target = slot_at<T>(args, is_value ? args.cache.value : args.cache.key, row, slot, place.head);
        if (unit.first < channels)
            store_vector(target + unit.first, first);
        if (unit.second < channels)
            store_vector(target + unit.second, second);
    }
    if (is_value && !row.keys.holds(slot))
        first = second = {};
    store_shared(layout.common(tile).at(index, unit.first / CHUNK), first);
    store_shared(layout.common(tile).at(index, unit.second / CHUNK), second);
}

/* Unused rows of queries and keys are left as they are, since their scores are dropped or masked. */
template <class T, int WIDTH>
__device__ void stage_new_tokens(const Params &params, const Task &task, Layout<WIDTH> layout, int new_keys)
{
    constexpr unsigned UNITS = WIDTH / (2 * CHUNK), CHUNKS = WIDTH / CHUNK;
    const int keys_from = task.query_count, values_from = keys_from + new_keys;
#pragma unroll 1
    for (unsigned item = new_keys * CHUNKS + threadIdx.x; new_keys > 0 && item < KEYS * CHUNKS; item += blockDim.x)
        store_shared(layout.common(NEW_VALUES).at(item / CHUNKS, item % CHUNKS), Vector<T>{});
#pragma unroll 1
    for (int index = threadIdx.x / UNITS; index < values_from + new_keys; index += blockDim.x / UNITS) {
        const CommonTile tile = index < keys_from ? QUERIES : index < values_from ? NEW_KEYS : NEW_VALUES;
        const int first = tile == QUERIES ? 0 : tile == NEW_KEYS ? keys_from : values_from;
        stage_unit<T>(params, task, layout, tile, index - first, threadIdx.x % UNITS);
    }
}

/* One warp's share of the keys. */
template <class T, int WIDTH, bool PLAIN> struct Worker {
    using Block = Tile<KEYS, WIDTH>;
    const Params &params;
    const Task &task;
    Layout<WIDTH> layout;
    int warp;
    Slots<T> key_slots, value_slots;
    RunningSoftmax<PLAIN> softmax;
    Accumulator<WIDTH> output[1];

    __device__ void start_turn(int turn, int stage) const
    {
        const AttentionArgs &args = params.args;
        const int first = first_key_of(params.plan, task, warp, turn);
        const auto copy = [&](bool values, const HeadTensor &tensor, int channels) {
            start_copy<WARP>(layout.staged(warp, stage, values),
                             (values ? value_slots : key_slots).at(args, tensor, first), tensor.token_stride,
                             task.to_read.end - first, channels, lane());
        };
        if (first < task.to_read.end) {
            copy(false, attended_keys(args), args.head_size);
            copy(true, attended_values(args), args.value_size);
        }
        commit_copies();
    }

    __device__ void attend(Span slots, Block keys, Block values)
    {
        const AttentionArgs &args = params.args;
        Row row = task.row;
        row.keys.end = slots.end;
        Accumulator<KEYS> scores[1] = {};
        multiply_keys<T>(scores, layout.common(QUERIES), 0, keys);
        finish_scores<T, PLAIN>(
            scores[0], args, row, keys_seen_by_all(args, row, task.tokens), slots.begin, [&](int half) {
                return query_of(params, task, min(int(lane() / QUAD) + half * MMA_ROWS / 2, task.query_count - 1));
            });
        if (softmax.follow(scores[0], RunningSoftmax<PLAIN>::remaining_scale(args)))
            softmax.correct(output[0]);
        softmax.weigh(scores[0], RunningSoftmax<PLAIN>::remaining_scale(args));
        multiply_values<T>(output, scores, values);
    }

    /* The new keys are turn -1, so that one copy of the code serves both kinds. */
    __device__ void attend_to_all(bool with_new_keys)
    {
        const int stages = params.plan.stages;
        for (int turn = with_new_keys ? -1 : 0, stage = 0;; turn++) {
            const bool stored = turn >= 0;
            const Span slots = stored ? Span{first_key_of(params.plan, task, warp, turn), task.to_read.end}
                                      : Span{task.row.past, task.row.keys.end};
            if (stored && slots.size() == 0)
                break;
            if (stored && stages == MAX_STAGES)
                wait_for_copies<MAX_STAGES - 1>();
            else if (stored)
                wait_for_copies<0>();
            __syncwarp();
            attend(slots, stored ? layout.staged(warp, stage, false) : layout.common(NEW_KEYS),
                   stored ? layout.staged(warp, stage, true) : layout.common(NEW_VALUES));
            __syncwarp();
            if (stored) {
                start_turn(turn + stages, stage);
                stage = stage + 1 < stages ? stage + 1 : 0;
            }
        }
    }

    __device__ void publish() const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int index = lane() / QUAD + half * MMA_ROWS / 2;
            const float sum = lanes_sum<QUAD>(softmax.sum[half]);
            if (index >= task.query_count)
                continue;
            Partial<WIDTH> &partial = layout.warp_partials(warp)[index];
            float2 *pairs = reinterpret_cast<float2 *>(partial.weighted) + lane() % QUAD;
#pragma unroll
            for (int group = 0; group < WIDTH / MMA_COLUMNS; group++)
                pairs[group * QUAD] = {output[0][group][2 * half], output[0][group][2 * half + 1]};
            if (lane() % QUAD == 0) {
                partial.reference = softmax.reference[half];
                partial.sum = sum;
            }
        }
    }
};

template <class T, int WIDTH, bool PLAIN>
__global__ void __launch_bounds__(MAX_WARPS *WARP, 1) flash_decode(const __grid_constant__ Params params)
{
    extern __shared__ __align__(PANEL_ROW_BYTES) char shared[];
    const Layout<WIDTH> layout(shared, params.plan.stages);
    const Plan &plan = params.plan;
    const int warp = warp_index();
    let_successor_start();
    if (params.args.overlap_launch && has_cache(params.args))
        prefetch<T, WIDTH>(params, warp);
    wait_for_predecessor();
    const Task task = find_task(params);
    if (task.query_count <= 0)
        return;

    Worker<T, WIDTH, PLAIN> worker = {params,
                                      task,
                                      layout,
                                      warp,
                                      {params.args, attended_keys(params.args), task.row, task.kv_head},
                                      {params.args, attended_values(params.args), task.row, task.kv_head},
                                      {},
                                      {}};
    worker.softmax.ignore_rows_from(task.query_count);
#pragma unroll 1
    for (int turn = 0; turn < plan.stages; turn++)
        worker.start_turn(turn, turn);
#if __CUDA_ARCH__ >= 900 && SENDS_IN_CLUSTERS
    if (plan.clustered)
        open_inbox(params, task, layout);
#endif
    /* The last warp of the last split has the fewest stored keys. */
    const int new_keys = params.appends && task.split == plan.splits - 1 ? task.row.new_keys : 0;
    stage_new_tokens<T>(params, task, layout, new_keys);
    __syncthreads();
    worker.attend_to_all(new_keys > 0 && warp == plan.warps - 1 && task.row.keys.end > task.row.past);
    worker.publish();
    __syncthreads();
#if __CUDA_ARCH__ >= 900 && SENDS_IN_CLUSTERS
    if (plan.clustered)
        return merge_in_cluster<T>(params, task, layout);
#endif
    merge_in_workspace<T>(params, task, layout);
}

int64_t team_count(const AttentionArgs &args, const Plan &plan)
{
    return int64_t(args.batch) * args.kv_heads << plan.fragment_bits;
}

template <int WIDTH> Plan make_plan(const AttentionContext &context, const AttentionArgs &args)
{
    /* Clusters do not pack the chip: each needs its multiprocessors side by side. */
    constexpr int CLUSTER_SHARE = 2;
    Plan plan = {};
    plan.stages = MAX_STAGES;
    const Layout<WIDTH> layout(nullptr, plan.stages);
    while (MMA_ROWS << plan.fragment_bits < args.queries * group_size(args))
        plan.fragment_bits++;
    const int64_t teams = team_count(args, plan);
    const int blocks_per_sm = teams > context.multiprocessors ? 2 : 1;
    const int spare_bytes =
        context.shared_bytes / blocks_per_sm - layout.bytes(0, blocks_per_sm == 1 && context.capability == HOPPER);
    const int turns = std::max(divide_up(most_keys(args), KEYS), 1);
    plan.warps = std::clamp(std::min(spare_bytes / layout.warp_bytes, turns), 1, MAX_WARPS);
    plan.splits = std::clamp(int(std::min(context.multiprocessors, COUNTERS) / teams), 1, divide_up(turns, plan.warps));
    const int cluster = std::min(plan.splits, Inbox<WIDTH>::MAX_SPLITS);
    const bool fits = cluster <= 2 || teams * cluster <= context.multiprocessors / CLUSTER_SHARE;
    plan.clustered = SENDS_IN_CLUSTERS && context.capability == HOPPER && cluster > 1 && fits &&
                     (cluster == plan.splits || most_keys(args) <= CLUSTER_KEYS);
    if (plan.clustered)
        plan.splits = cluster;
    /* With one stage a block fits beside those of the kernels around it, which pays while L2 holds its few turns. */
    if (plan.clustered && args.overlap_launch && has_cache(args) && turns <= MAX_STAGES * plan.warps * plan.splits)
        plan.stages = 1;
    return plan;
}

} // namespace

bool flash_decode_takes(const AttentionArgs &args)
{
    return args.queries <= KEYS && args.queries * group_size(args) <= MAX_FRAGMENTS * MMA_ROWS &&
           (!has_cache(args) || args.keys <= KEYS) && args.batch <= MAX_GRID_SIDE &&
           args.kv_heads <= MAX_GRID_SIDE / MAX_FRAGMENTS;
}

size_t flash_decode_workspace(const AttentionContext &context, const AttentionArgs &args)
{
    return with_tile_width(widest_head(args), [&](auto width) {
        constexpr int WIDTH = decltype(width)::value;
        const Plan plan = make_plan<WIDTH>(context, args);
        const size_t blocks = plan.splits > 1 && !plan.clustered ? team_count(args, plan) * plan.splits : 0;
        return workspace_part(blocks * MMA_ROWS * sizeof(Partial<WIDTH>));
    });
}

cudaError_t run_flash_decode(const Call &call, bool appends)
{
    const AttentionArgs &args = call.args;
    return with_half_type_and_width(args, [&](auto element, auto width) {
        using T = decltype(element);
        constexpr int WIDTH = decltype(width)::value;
        const Plan plan = make_plan<WIDTH>(*call.context, args);
        const int group = group_size(args);
        const Params params = {args,
                               plan,
                               group,
                               SmallDivisor(group),
                               SmallDivisor(plan.splits),
                               call.context->counters,
                               appends,
                               power_per_unit(has_plain_scores(args))};
        Grid grid = {plan.splits, plan.warps * WARP,
                     size_t(Layout<WIDTH>(nullptr, plan.stages).bytes(plan.warps, plan.clustered))};
        grid.cluster = plan.clustered ? plan.splits : 1;
        grid.height = args.kv_heads << plan.fragment_bits;
        grid.depth = args.batch;
        grid.shares_memory = plan.stages < MAX_STAGES;
        return launch(has_plain_scores(args) ? flash_decode<T, WIDTH, true> : flash_decode<T, WIDTH, false>, grid, call,
                      params);
    });
}

} // namespace attention
