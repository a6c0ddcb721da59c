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
constexpr int MOST_SPLIT_BITS = 3, SHARING_PAIRS = 4, LONGEST_TURN = 4, FEWEST_SLOTS = 3;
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

int group_rows(const SkinnyArgs &args)
{
    return std::min(args.rows, args.group_rows);
}

int group_count(const SkinnyArgs &args)
{
    return args.groups ? args.group_count : divide_up(args.rows, args.group_rows);
}

int bands_for(int rows)
{
    return rows <= NARROW_ROWS ? 1 : rows <= 2 * NARROW_ROWS ? 2 : 4;
}

bool can_stage(const SkinnyArgs &args)
{
    const int teams = 1 << log_of_next_power(group_rows(args));
    return teams <= NARROW_ROWS && (args.groups || args.rows <= NARROW_ROWS) &&
           teams * args.weight.depth * sizeof(half) <= MOST_STAGED_BYTES;
}

int whole_swizzles(int bytes)
{
    return divide_up(bytes, SWIZZLE_BYTES) * SWIZZLE_BYTES;
}

/*
 * Blocks start wherever there is room, so a grid of one for each multiprocessor often ends up on half of them. Two for
 * each cannot, and only a weight that their rings would hold anyway is better off with fewer.
 */
void share_out(const SkinnyArgs &args, const KernelStream &stream, Plan &plan)
{
    const StoredWeight &weight = args.weight;
    const int groups = group_count(args), pairs = pairs_of(weight), chunks = chunks_of(weight);
    const bool is_small = weight.expert_bytes * groups <= int64_t(stream.multiprocessors) * SMALL_SHARE_BYTES;
    const int blocks = std::max(stream.multiprocessors * (is_small ? 1 : 2) / groups, 1);
    const bool stages_much = plan.stages_rows && plan.rows * chunks * LINE_BYTES > MOST_STAGED_BYTES / 2;
    plan.split_bits = pairs <= blocks || (stages_much && !args.groups);
    /* Many rows weigh more than the codes of one pair, so several pairs share them. */
    while (weight.bits && plan.rows > 2 * NARROW_ROWS && plan.split_bits < MOST_SPLIT_BITS &&
           pairs <= stream.multiprocessors && pairs << (plan.split_bits + 1) <= SHARING_PAIRS * blocks)
        plan.split_bits++;
    while (plan.split_bits > 0 && chunks >> plan.split_bits == 0)
        plan.split_bits--;
    plan.pairs = std::clamp(divide_up(pairs, std::max(blocks >> plan.split_bits, 1)), 1, std::min(pairs, CONSUMERS));
    if (plan.pairs == CONSUMERS && !weight.bits)
        plan.pairs = FLOAT_WARPS;
}

/* A stage is as long as leaves the ring enough of them. */
void lay_out_ring(const SkinnyArgs &args, Plan &plan)
{
    const int staged_bytes = plan.stages_rows ? plan.block_chunks * plan.rows * LINE_BYTES : 0;
    const int units = divide_up(plan.pairs * bands_for(plan.rows), 1 << plan.split_bits);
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

Plan make_plan(const SkinnyArgs &args, const KernelStream &stream)
{
    const int rows = group_rows(args), band_rows = std::min<int>(rows, NARROW_ROWS);
    Plan plan = {};
    plan.rows = bands_for(rows) == 1 ? rows : bands_for(rows) * NARROW_ROWS;
    plan.places = divide_up(band_rows, 2) * HALF_TILE;
    plan.stages_rows = args.norm_scale || args.groups;
    share_out(args, stream, plan);
    plan.block_chunks = divide_up(chunks_of(args.weight), 1 << plan.split_bits);
    plan.slices = std::clamp((args.weight.bits ? CONSUMERS : FLOAT_WARPS) / plan.pairs, 1, plan.block_chunks);
    plan.senders = plan.slices << plan.split_bits;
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
    const SkinnyArgs &args = params.args;
    const StoredWeight &weight = args.weight;
    const cuuint64_t line = weight.depth * sizeof(half), columns = weight.columns, chunks = params.chunks;
    const cuuint64_t matrices = weight.parts * (args.groups ? MOST_EXPERTS : 1);
    return (weight.bits || encode_map(params.floats, weight.data, {RECORD_DEPTH, columns, matrices, chunks},
                                      {line, columns * line, LINE_BYTES}, plan.pairs * PAIR_COLUMNS / weight.parts,
                                      weight.parts, plan.stage_chunks())) &&
           (plan.stages_rows || encode_map(params.inputs, args.input, {RECORD_DEPTH, cuuint64_t(args.rows), chunks},
                                           {line, LINE_BYTES}, plan.rows, plan.stage_chunks()));
}

template <class T, int BITS> cudaError_t launch_stream(const SkinnyArgs &args, const KernelStream &stream)
{
    Params params = {{}, {}, args, make_plan(args, stream), chunks_of(args.weight), pairs_of(args.weight)};
    const Plan &plan = params.plan;
    if (!encode_maps(params))
        return cudaErrorInvalidValue;
    const int clusters = divide_up(params.pairs, plan.pairs);
    Grid grid = {int64_t(clusters) << plan.split_bits, THREADS, plan.header_offset + sizeof(Header),
                 1 << plan.split_bits, unsigned(group_count(args))};
    grid.shares_memory = true;
    const int bands = bands_for(plan.rows);
    return launch(bands == 1   ? stream_kernel<T, BITS, 1>
                  : bands == 2 ? stream_kernel<T, BITS, 2>
                               : stream_kernel<T, BITS, 4>,
                  grid, stream, params);
}

} // namespace
} // namespace stream

bool stream_sm90_takes(const SkinnyArgs &args, const KernelStream &stream)
{
    return has_stream_sm90(&stream) && args.weight.type != ELEMENT_FLOAT32 && args.weight.depth % RECORD_DEPTH == 0 &&
           is_aligned(args.weight.data) && stream::group_count(args) <= attention::MAX_GRID_SIDE &&
           (!(args.norm_scale || args.groups) || stream::can_stage(args));
}

cudaError_t run_stream_sm90(const SkinnyArgs &args, const KernelStream &stream)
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

bool kernels::coded::stream_sm90_takes(const SkinnyArgs &, const KernelStream &)
{
    return false;
}

cudaError_t kernels::coded::run_stream_sm90(const SkinnyArgs &, const KernelStream &)
{
    return cudaErrorNotSupported;
}

#endif
