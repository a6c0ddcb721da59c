/* Plans and launches Hopper's kernel for a few rows. */

#include "kernels/attention/barrier.cuh"
#include "kernels/coded/skinny.cuh"

bool has_stream_sm90(const KernelStream *stream)
{
    return SENDS_IN_CLUSTERS && stream->overlap;
}

#if SENDS_IN_CLUSTERS
#include "kernels/coded/stream_sm90.cuh"

namespace kernels::coded
{
namespace stream
{
namespace
{

constexpr int SHARED_BYTES = 113 << 10, SMALL_SHARE_BYTES = 96 << 10;
constexpr int MOST_SPLITS = 8, LONGEST_TURN = 4, FEWEST_SLOTS = 3;
constexpr int FLOAT_WARPS = 4; /* they keep up, and stages are half as large */
/* More on their way only lengthen the queues. The next kernel starts this far before the end. */
constexpr int IN_FLIGHT_BYTES = 32 << 10, LEAD_BYTES = 48 << 10;

int log_of_next_power(int count)
{
    int bits = 0;
    while (1 << bits < count)
        bits++;
    return bits;
}

int group_rows(const LinearArgs &args)
{
    return std::min(args.rows, args.group_rows);
}

int group_count(const LinearArgs &args)
{
    return args.groups ? args.group_count : divide_up(args.rows, args.group_rows);
}

int bands_for(int rows)
{
    return rows <= NARROW_ROWS ? 1 : rows <= 2 * NARROW_ROWS ? 2 : MOST_BANDS;
}

bool can_stage(const LinearArgs &args)
{
    const int teams = 1 << log_of_next_power(group_rows(args));
    return teams <= NARROW_ROWS && (args.groups || args.rows <= NARROW_ROWS) &&
           teams * args.weight.depth * sizeof(half) <= MOST_STAGED_BYTES;
}

/*
 * Many rows weigh as much as the weights of a pair, so several pairs share them, and the depth is split instead. Large
 * clusters cannot use every place for a block, and floats run best if they leave some more to the next kernel.
 */
void share_many_rows(const StoredWeight &weight, int multiprocessors, Plan &plan)
{
    constexpr int FEWEST_CHUNKS = 4;
    const int pairs = pairs_of(weight), blocks = weight.bits ? multiprocessors * 7 / 4 : multiprocessors * 3 / 2;
    plan.splits = std::clamp(std::min(blocks / divide_up(pairs, WARPGROUP_WARPS), chunks_of(weight) / FEWEST_CHUNKS), 1,
                             MOST_SPLITS);
    plan.pairs = std::min(divide_up(pairs * plan.splits, multiprocessors), WARPGROUP_WARPS);
}

/*
 * Blocks start wherever there is room, so a grid of one for each multiprocessor often ends up on half of them. Two for
 * each cannot, and only a weight that their rings would hold anyway is better off with fewer.
 */
void share_out(const LinearArgs &args, const KernelStream &stream, Plan &plan)
{
    const StoredWeight &weight = args.weight;
    const int groups = group_count(args), pairs = pairs_of(weight), chunks = chunks_of(weight);
    const bool is_small = weight.expert_bytes * groups <= int64_t(stream.multiprocessors) * SMALL_SHARE_BYTES;
    const bool has_many_rows = bands_for(plan.rows) == MOST_BANDS && groups == 1;
    if (has_many_rows && pairs <= 2 * stream.multiprocessors && !(weight.bits && is_small))
        return share_many_rows(weight, stream.multiprocessors, plan);
    const int blocks = std::max(stream.multiprocessors * (is_small ? 1 : 2) / groups, 1);
    const bool stages_much = plan.stages_rows && plan.rows * chunks * LINE_BYTES > MOST_STAGED_BYTES / 2;
    /* Decoding for many rows is bound by its warps, and two halves of the depth may need one less. */
    const bool saves_warp = has_many_rows && weight.bits && divide_up(2 * pairs, blocks) == CONSUMERS - 1;
    const bool has_room = pairs * (has_many_rows ? 2 : 1) <= blocks;
    plan.splits = chunks > 1 && (has_room || (stages_much && !args.groups) || saves_warp) ? 2 : 1;
    plan.pairs = std::clamp(divide_up(pairs, std::max(blocks / plan.splits, 1)), 1, std::min(pairs, CONSUMERS));
    if (plan.pairs == CONSUMERS && !weight.bits)
        plan.pairs = FLOAT_WARPS;
}

/* A stage is as long as leaves the ring enough of them. */
void lay_out_ring(const LinearArgs &args, Plan &plan)
{
    const int staged_bytes = plan.stages_rows ? plan.block_chunks * plan.rows * LINE_BYTES : 0;
    const int units = divide_up(plan.pairs * bands_for(plan.rows), plan.splits);
    const int inbox_bytes = units * plan.senders * 2 * plan.places * sizeof(float4);
    const int room = SHARED_BYTES - staged_bytes - inbox_bytes - int(sizeof(Header));
    for (plan.turn = args.weight.bits ? LONGEST_TURN : 1;; plan.turn /= 2) {
        const int row_bytes = plan.stages_rows ? 0 : plan.stage_chunks() * plan.rows * LINE_BYTES;
        plan.weight_bytes = whole_swizzles(plan.pairs * plan.stage_chunks() * 2 * args.weight.record_bytes);
        plan.slot_bytes = plan.weight_bytes + whole_swizzles(row_bytes);
        if (plan.turn == 1 || room >= FEWEST_SLOTS * plan.slot_bytes)
            break;
    }
    const int stages = divide_up(plan.block_chunks, plan.stage_chunks());
    plan.slots = std::min({std::max(room / plan.slot_bytes, 2), stages, MOST_SLOTS});
    plan.staged_offset = plan.slots * plan.slot_bytes;
    plan.inbox_offset = plan.staged_offset + staged_bytes;
    plan.header_offset = plan.inbox_offset + inbox_bytes;
    plan.turns = divide_up(units << plan.unit_bits, CONSUMER_THREADS);
    plan.in_flight = std::min(plan.slots, divide_up(IN_FLIGHT_BYTES, plan.weight_bytes));
    plan.lead = divide_up(LEAD_BYTES, plan.weight_bytes);
}

Plan make_plan(const LinearArgs &args, const KernelStream &stream)
{
    const int rows = group_rows(args), band_rows = std::min<int>(rows, NARROW_ROWS);
    Plan plan = {};
    plan.rows = bands_for(rows) == 1 ? rows : bands_for(rows) * NARROW_ROWS;
    plan.places = divide_up(band_rows, 2) * HALF_TILE;
    plan.stages_rows = args.norm_scale || args.groups;
    share_out(args, stream, plan);
    plan.block_chunks = divide_up(chunks_of(args.weight), plan.splits);
    plan.slices = std::clamp((args.weight.bits ? CONSUMERS : FLOAT_WARPS) / plan.pairs, 1, plan.block_chunks);
    plan.split_inverse = divide_up<unsigned>(1U << 31, plan.splits);
    plan.senders = plan.slices * plan.splits;
    plan.width_bits = log_of_next_power(PAIR_COLUMNS / args.weight.parts);
    plan.unit_bits = plan.width_bits + log_of_next_power(band_rows);
    plan.adjusts = args.bias || args.column_scales || args.input_scale;
    lay_out_ring(args, plan);
    return plan;
}

/* Both have the chunks as their last axis, so that one copy brings a stage. */
bool encode_maps(Params &params)
{
    using attention::sm90::encode_map;
    const Plan &plan = params.plan;
    const LinearArgs &args = params.args;
    const StoredWeight &weight = args.weight;
    const cuuint64_t line = weight.depth * sizeof(half), columns = weight.columns, chunks = params.chunks;
    const cuuint64_t matrices = weight.parts * (args.groups ? MOST_EXPERTS : 1);
    return (weight.bits || encode_map(params.floats, weight.data, {RECORD_DEPTH, columns, matrices, chunks},
                                      {line, columns * line, LINE_BYTES}, plan.pairs * PAIR_COLUMNS / weight.parts,
                                      weight.parts, plan.stage_chunks())) &&
           (plan.stages_rows || encode_map(params.inputs, args.input, {RECORD_DEPTH, cuuint64_t(args.rows), chunks},
                                           {line, LINE_BYTES}, plan.rows, plan.stage_chunks()));
}

template <class T, int BITS> cudaError_t launch_stream(const LinearArgs &args, const KernelStream &stream)
{
    Params params = {{}, {}, args, make_plan(args, stream), chunks_of(args.weight), pairs_of(args.weight)};
    const Plan &plan = params.plan;
    if (!encode_maps(params))
        return cudaErrorInvalidValue;
    const int clusters = divide_up(params.pairs, plan.pairs);
    Grid grid = {int64_t(clusters) * plan.splits, THREADS, plan.header_offset + sizeof(Header), plan.splits,
                 unsigned(group_count(args))};
    grid.shares_memory = true;
    const int bands = bands_for(plan.rows);
    static_assert(FLOAT_WARPS == WARPGROUP_WARPS, "a stage of four pairs of floats is one chunk");
    const bool is_together = plan.pairs == WARPGROUP_WARPS;
    return launch(bands == 1    ? stream_kernel<T, BITS, 1>
                  : bands == 2  ? stream_kernel<T, BITS, 2>
                  : is_together ? stream_kernel<T, BITS, MOST_BANDS, BITS == 0> /* codes gain nothing by it */
                                : stream_kernel<T, BITS, MOST_BANDS>,
                  grid, stream, params);
}

} // namespace
} // namespace stream

bool stream_sm90_takes(const LinearArgs &args, const KernelStream &stream)
{
    return has_stream_sm90(&stream) && args.weight.type != ELEMENT_FLOAT32 && args.weight.depth % RECORD_DEPTH == 0 &&
           is_aligned(args.weight.data) && stream::group_count(args) <= attention::MAX_GRID_SIDE &&
           (!(args.norm_scale || args.groups) || stream::can_stage(args));
}

cudaError_t run_stream_sm90(const LinearArgs &args, const KernelStream &stream)
{
    return with_format(args.weight, [&](auto element, auto bits) {
        if constexpr (sizeof element == sizeof(half))
            return stream::launch_stream<decltype(element), bits>(args, stream);
        else
            return cudaErrorInvalidValue;
    });
}

} // namespace kernels::coded

#else

bool kernels::coded::stream_sm90_takes(const LinearArgs &, const KernelStream &)
{
    return false;
}

cudaError_t kernels::coded::run_stream_sm90(const LinearArgs &, const KernelStream &)
{
    return cudaErrorNotSupported;
}

#endif
