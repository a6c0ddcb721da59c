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
constexpr int MAX_FRAGMENTS = 4; /* more queries than this are better served by the larger tiles */
constexpr int MAX_CLUSTER = 8;

/* The first key of a warp's turn. */
__device__ int first_key_of(const Plan &plan, const Task &task, int warp, int turn)
{
    return task.to_read.begin + ((turn * plan.splits + task.split) * plan.warps + warp) * KEYS;
}

/* While the predecessor finishes, fetch the first turns into L2. If it is still writing the lengths, no harm is done.
 */
template <class T> __device__ void prefetch(const Params &params, int warp)
{
    const AttentionArgs &args = params.args;
    const Task task = find_task(params);
    const bool values = lane() >= KEYS;
    const HeadTensor &tensor = values ? args.cache.value : args.cache.key;
    for (int turn = 0; turn < STAGES; turn++) {
        const int slot = first_key_of(params.plan, task, warp, turn) + lane() % KEYS;
        if (!task.to_read.holds(slot))
            break;
        const T *head = slot_at<T>(args, tensor, task.row, slot, task.kv_head);
        for (int channel = 0; channel < (values ? args.value_size : args.head_size); channel += PANEL)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(head + channel));
    }
    __syncwarp();
}

/* Brings one unit of a query, a new key or a new value into its tile, and the last two into the cache as well. */
template <class T, int WIDTH>
__device__ void stage_unit(const AttentionArgs &args, const Task &task, Layout<WIDTH> layout, int tile, int index,
                           int number)
{
    const Row &row = task.row;
    const bool is_query = tile == QUERIES, is_value = tile == NEW_VALUES;
    const Query place =
        is_query ? grouped_query(args, task.kv_head, task.first_query + index) : Query{index, task.kv_head};
    const int channels = is_value ? args.value_size : args.head_size;
    const Unit unit = find_unit<CHUNK>(number, is_value ? 0 : args.rotary.pairs, args.rotary.interleaved, WIDTH);
    Vector<T> first = {}, second = {};
    if (index < (is_query ? task.query_count : row.new_keys)) {
        const T *source = token_at<T>(is_query   ? args.query
                                      : is_value ? args.value
                                                 : args.key,
                                      row, place.token, place.head);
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
        if (!is_query && !row.keys.holds(slot))
            first = second = {};
    }
    store_shared(layout.common(tile).at(index, unit.first / CHUNK), first);
    store_shared(layout.common(tile).at(index, unit.second / CHUNK), second);
}

/* The tiles' rows alternate, so that the few real ones all load in the first round. */
template <class T, int WIDTH>
__device__ void stage_new_tokens(const AttentionArgs &args, const Task &task, Layout<WIDTH> layout, bool with_keys)
{
    constexpr int UNITS = WIDTH / (2 * CHUNK);
    const int tiles = with_keys ? COMMON_TILES : 1;
    for (int item = threadIdx.x; item < tiles * KEYS * UNITS; item += blockDim.x)
        stage_unit<T>(args, task, layout, item / UNITS % tiles, item / UNITS / tiles, item % UNITS);
}

/* One warp's share of the keys. */
template <class T, int WIDTH> struct Worker {
    using Block = Tile<KEYS, WIDTH>;
    const Params &params;
    const Task &task;
    Layout<WIDTH> layout;
    int warp;
    RunningSoftmax softmax;
    Accumulator<WIDTH> output[1];

    __device__ void start_turn(int turn, int stage) const
    {
        const AttentionArgs &args = params.args;
        const int first = first_key_of(params.plan, task, warp, turn);
        const auto copy = [&](bool values, const HeadTensor &tensor, int channels) {
            start_copy<WARP>(layout.staged(warp, stage, values),
                             slot_at<T>(args, tensor, task.row, first, task.kv_head), tensor.token_stride,
                             task.to_read.end - first, channels, lane());
        };
        if (first < task.to_read.end) {
            copy(false, attended_keys(args), args.head_size);
            copy(true, attended_values(args), args.value_size);
        }
        commit_copies();
    }

    __device__ void attend(const Row &row, int first_key, Block keys, Block values)
    {
        const AttentionArgs &args = params.args;
        Accumulator<KEYS> scores[1] = {};
        multiply_keys<T>(scores, layout.common(QUERIES), 0, keys);
        finish_scores<T, false>(
            scores[0], args, row, keys_seen_by_all(args, row, task.tokens), first_key, [&](int half) {
                const int index = min(int(lane() / QUAD) + half * MMA_ROWS / 2, task.query_count - 1);
                return grouped_query(args, task.kv_head, task.first_query + index);
            });
        if (softmax.follow(scores[0], 1))
            softmax.correct(output[0]);
        softmax.weigh(scores[0], 1);
        multiply_values<T>(output, scores, values);
    }

    __device__ void attend_to_stored()
    {
        for (int turn = 0, stage = 0;; turn++, stage = stage + 1 < STAGES ? stage + 1 : 0) {
            const int first = first_key_of(params.plan, task, warp, turn);
            if (first >= task.to_read.end)
                break;
            wait_for_copies<STAGES - 1>();
            __syncwarp();
            attend(task.stored, first, layout.staged(warp, stage, false), layout.staged(warp, stage, true));
            __syncwarp();
            start_turn(turn + STAGES, stage);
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

template <class T, int WIDTH>
__global__ void __launch_bounds__(MAX_WARPS *WARP, 1) flash_decode(const __grid_constant__ Params params)
{
    extern __shared__ __align__(PANEL_ROW_BYTES) char shared[];
    const Layout<WIDTH> layout = {shared};
    const int warp = warp_index();
    let_successor_start();
    if (params.args.overlap_launch && has_cache(params.args))
        prefetch<T>(params, warp);
    wait_for_predecessor();
    const Task task = find_task(params);
    if (task.query_count <= 0)
        return;

    Worker<T, WIDTH> worker = {params, task, layout, warp, {}, {}};
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++)
        worker.start_turn(stage, stage);
    /* The last warp of the last split has the fewest stored keys. */
    const bool takes_new_keys = params.appends && task.split == params.plan.splits - 1;
    stage_new_tokens<T>(params.args, task, layout, takes_new_keys);
    __syncthreads();
    if (takes_new_keys && warp == params.plan.warps - 1 && task.row.keys.size() > 0)
        worker.attend(task.row, task.row.past, layout.common(NEW_KEYS), layout.common(NEW_VALUES));
    worker.attend_to_stored();
    worker.publish();
    __syncthreads();
    merge_results<T>(params, task, layout);
}

template <int WIDTH> Plan make_plan(const AttentionContext &context, const AttentionArgs &args)
{
    /* Up to here a cluster reads the cache fast enough, and merges sooner than more splits would. */
    constexpr int CLUSTER_KEYS = 4096;
    Plan plan;
    plan.fragments = divide_up(args.queries * group_size(args), MMA_ROWS);
    plan.teams = args.batch * args.kv_heads * plan.fragments;
    const int blocks_per_sm = plan.teams > context.multiprocessors ? 2 : 1;
    const int spare_bytes = context.shared_bytes / blocks_per_sm - Layout<WIDTH>::COMMON_BYTES;
    const int turns = std::max(divide_up(most_keys(args), KEYS), 1);
    plan.warps = std::clamp(std::min(spare_bytes / Layout<WIDTH>::WARP_BYTES, turns), 1, MAX_WARPS);
    plan.splits = std::clamp(std::min(context.multiprocessors, COUNTERS) / plan.teams, 1, divide_up(turns, plan.warps));
    plan.clustered = context.capability == HOPPER && plan.splits > 1 && most_keys(args) <= CLUSTER_KEYS;
    if (plan.clustered)
        plan.splits = std::min(plan.splits, MAX_CLUSTER);
    return plan;
}

} // namespace

bool flash_decode_takes(const AttentionArgs &args)
{
    return args.queries <= KEYS && args.queries * group_size(args) <= MAX_FRAGMENTS * MMA_ROWS &&
           (!has_cache(args) || args.keys <= KEYS);
}

size_t flash_decode_workspace(const AttentionContext &context, const AttentionArgs &args)
{
    return with_tile_width(widest_head(args), [&](auto width) {
        constexpr int WIDTH = decltype(width)::value;
        const Plan plan = make_plan<WIDTH>(context, args);
        const size_t blocks = plan.splits > 1 && !plan.clustered ? size_t(plan.teams) * plan.splits : 0;
        return workspace_part(blocks * MMA_ROWS * sizeof(Partial<WIDTH>));
    });
}

cudaError_t run_flash_decode(const Call &call, bool appends)
{
    return with_half_type_and_width(call.args, [&](auto element, auto width) {
        constexpr int WIDTH = decltype(width)::value;
        const Plan plan = make_plan<WIDTH>(*call.context, call.args);
        const Grid grid = {int64_t(plan.teams) * plan.splits, plan.warps * WARP,
                           size_t(Layout<WIDTH>::COMMON_BYTES + plan.warps * Layout<WIDTH>::WARP_BYTES),
                           plan.clustered ? plan.splits : 1};
        return launch(flash_decode<decltype(element), WIDTH>, grid, call,
                      Params{call.args, plan, call.context->counters, appends});
    });
}

} // namespace attention
