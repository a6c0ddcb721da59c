/* Flash attention for a few new tokens, where the time goes into reading the cache.
 *
 * The queries that share a key head make up one fragment, so the head is read once for its whole group. Its keys are
 * dealt out 16 at a time to the warps of several blocks (the splits), and each warp runs a copy pipeline of its own.
 * Results are merged first within a block, then across the splits. */
#include "kernels/attention/mma.cuh"
#include "kernels/attention/softmax.cuh"

#include <cooperative_groups.h>

namespace attention
{
namespace
{

constexpr int KEYS = 16; /* that a warp takes at a time; also the most new tokens */
constexpr int STAGES = 3;
constexpr int MAX_WARPS = 8;
constexpr int MAX_FRAGMENTS = 4; /* more queries than this are better served by the larger tiles */
constexpr int MAX_CLUSTER = 8;
constexpr int FLOATS = 4; /* that a thread merges at a time */

struct Plan {
    int fragments; /* for each key head */
    int teams;     /* a team is the splits of one fragment */
    int splits, warps;
    bool clustered; /* the splits merge through each other's shared memory rather than the workspace */
};

struct Params {
    AttentionArgs args;
    Plan plan;
    int *counters;
    bool appends;
};

/* One query's attention over some of its keys, not yet divided by the sum of the weights. */
template <int WIDTH> struct Partial {
    float4 weighted[WIDTH / FLOATS];
    float reference, sum;
};

/* Shared memory holds the queries, the new keys and values, and then each warp's stages. Partial results reuse it. */
template <int WIDTH> struct Layout {
    using Block = Tile<KEYS, WIDTH>;
    static constexpr int COMMON_BYTES = 3 * Block::BYTES;
    static constexpr int WARP_BYTES = STAGES * 2 * Block::BYTES;
    static_assert(MMA_ROWS * sizeof(Partial<WIDTH>) <= COMMON_BYTES);
    char *shared;

    __device__ Block common(int index) const
    {
        return {shared_address(shared) + index * Block::BYTES};
    }

    __device__ Block staged(int warp, int stage, bool values) const
    {
        return {shared_address(shared) + COMMON_BYTES + warp * WARP_BYTES + (2 * stage + values) * Block::BYTES};
    }

    __device__ Partial<WIDTH> *block_partials() const
    {
        return reinterpret_cast<Partial<WIDTH> *>(shared);
    }

    __device__ Partial<WIDTH> *warp_partials(int warp) const
    {
        return reinterpret_cast<Partial<WIDTH> *>(shared + COMMON_BYTES + warp * WARP_BYTES);
    }
};

enum CommonTile { QUERIES, NEW_KEYS, NEW_VALUES, COMMON_TILES };

/* What one block does. */
struct Task {
    int team, split, kv_head;
    int first_query, query_count; /* numbered as by grouped_query() */
    Row row;
    Span tokens;
    Row stored;   /* the row without the keys that this launch appends */
    Span to_read; /* the stored keys that the queries see */
};

__device__ Task find_task(const Params &params)
{
    const AttentionArgs &args = params.args;
    Task task;
    task.team = blockIdx.x / params.plan.splits;
    task.split = blockIdx.x % params.plan.splits;
    const int head_of_batch = task.team / params.plan.fragments, group = group_size(args);
    task.kv_head = head_of_batch % args.kv_heads;
    task.first_query = task.team % params.plan.fragments * MMA_ROWS;
    task.row = task.stored = load_row(args, head_of_batch / args.kv_heads);
    task.query_count = min(task.row.queries * group - task.first_query, MMA_ROWS);
    task.tokens = {task.first_query / group, divide_up(task.first_query + task.query_count, group)};
    if (params.appends)
        task.stored.keys.end = min(task.row.keys.end, task.row.past);
    task.to_read = keys_seen_by_any(args, task.stored, task.tokens);
    return task;
}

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

/* Four channels of a Partial. */
struct Piece {
    float4 weighted;
    float reference, sum;
};

/* Merges `count` partial results, loading several at once to pay their latency once. */
template <class PartialAt> __device__ Piece merge(int count, int column, PartialAt partial_at)
{
    constexpr int AT_ONCE = 8;
    Piece total = {{0, 0, 0, 0}, -FLT_MAX, 0};
    for (int first = 0; first < count; first += AT_ONCE) {
        Piece pieces[AT_ONCE];
        float reference = total.reference;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const auto *partial = partial_at(min(first + i, count - 1));
            pieces[i] = {partial->weighted[column], partial->reference, partial->sum};
            reference = fmaxf(reference, pieces[i].reference);
        }
        Piece next = {{0, 0, 0, 0}, reference, 0};
        const auto add = [&](const Piece &piece, bool counts) {
            const float factor = counts ? fast_exp2(piece.reference - reference) : 0;
            next.weighted.x += factor * piece.weighted.x;
            next.weighted.y += factor * piece.weighted.y;
            next.weighted.z += factor * piece.weighted.z;
            next.weighted.w += factor * piece.weighted.w;
            next.sum += factor * piece.sum;
        };
        add(total, true);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            add(pieces[i], first + i < count);
        total = next;
    }
    return total;
}

template <class T>
__device__ void write_piece(const AttentionArgs &args, const Task &task, int index, int column, const Piece &piece)
{
    if (column * FLOATS >= args.value_size)
        return;
    const Query query = grouped_query(args, task.kv_head, task.first_query + index);
    const float inverse = inverse_or_zero(piece.sum);
    const float4 &sums = piece.weighted;
    reinterpret_cast<uint2 *>(token_at<T>(args.output, task.row, query.token, query.head))[column] = {
        pack<T>(sums.x * inverse, sums.y * inverse), pack<T>(sums.z * inverse, sums.w * inverse)};
}

/* Calls `visit(index, column)` for each piece of the task's queries, dealt out to `threads` threads. */
template <int WIDTH, class Visit> __device__ void for_each_piece(const Task &task, int thread, int threads, Visit visit)
{
    constexpr int COLUMNS = WIDTH / FLOATS;
    for (int item = thread; item < task.query_count * COLUMNS; item += threads)
        visit(item / COLUMNS, item % COLUMNS);
}

template <class T, int WIDTH> __device__ void merge_cluster(const Params &params, const Task &task, Partial<WIDTH> *own)
{
#if __CUDA_ARCH__ >= 900
    const auto cluster = cooperative_groups::this_cluster();
    const int splits = params.plan.splits;
    cluster.sync();
    for_each_piece<WIDTH>(task, (threadIdx.x / WARP * splits + task.split) * WARP + lane(), splits * blockDim.x,
                          [&](int index, int column) {
                              const auto partial_at = [&](int split) {
                                  return cluster.map_shared_rank(own + index, split);
                              };
                              write_piece<T>(params.args, task, index, column, merge(splits, column, partial_at));
                          });
    /* No block may leave while another reads its memory. */
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

/* The last split to arrive merges them all. */
template <class T, int WIDTH>
__device__ void merge_workspace(const Params &params, const Task &task, const Partial<WIDTH> *team_partials)
{
    const int splits = params.plan.splits;
    bool last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        int arrived;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(arrived)
                     : "l"(params.counters + task.team), "r"(splits - 1)
                     : "memory");
        last = arrived == splits - 1;
    }
    if (!__syncthreads_or(last))
        return;
    for_each_piece<WIDTH>(task, threadIdx.x, blockDim.x, [&](int index, int column) {
        const auto partial_at = [&](int split) { return team_partials + split * MMA_ROWS + index; };
        write_piece<T>(params.args, task, index, column, merge(splits, column, partial_at));
    });
}

template <class T, int WIDTH>
__device__ void merge_results(const Params &params, const Task &task, Layout<WIDTH> layout)
{
    const Plan &plan = params.plan;
    auto *team_partials = static_cast<Partial<WIDTH> *>(params.args.workspace) + task.team * plan.splits * MMA_ROWS;
    Partial<WIDTH> *own = plan.clustered ? layout.block_partials() : team_partials + task.split * MMA_ROWS;
    for_each_piece<WIDTH>(task, threadIdx.x, blockDim.x, [&](int index, int column) {
        const Piece piece = merge(plan.warps, column, [&](int warp) { return layout.warp_partials(warp) + index; });
        if (plan.splits == 1) {
            write_piece<T>(params.args, task, index, column, piece);
            return;
        }
        own[index].weighted[column] = piece.weighted;
        if (column == 0) {
            own[index].reference = piece.reference;
            own[index].sum = piece.sum;
        }
    });
    if (plan.clustered)
        merge_cluster<T>(params, task, own);
    else if (plan.splits > 1)
        merge_workspace<T>(params, task, team_partials);
}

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
