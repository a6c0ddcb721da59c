/* Plans and launches Hopper's kernel for many rows. */

#include "kernels/coded/tiled_sm90.cuh"

namespace kernels::coded::tiled
{
namespace
{

constexpr int SHARED_BYTES = 227 << 10, LIGHT_SHARED_BYTES = 200 << 10, MOST_SPLITS = 16;

Plan divide(const LinearArgs &args, int blocks, int rows, int splits)
{
    Plan plan = {};
    plan.rows = rows;
    plan.groups = args.groups ? args.group_count : divide_up(args.rows, rows);
    plan.across = divide_up(pairs_of(args.weight), PAIRS);
    plan.chunks = chunks_of(args.weight);
    plan.part_chunks = divide_up(plan.chunks, splits);
    plan.splits = divide_up(plan.chunks, plan.part_chunks);
    const int tiles = plan.groups * plan.across;
    plan.whole = plan.splits > 1 ? tiles - tiles % blocks : tiles;
    plan.turns = plan.whole + (tiles - plan.whole) * plan.splits;
    return plan;
}

int64_t partial_bytes(const Plan &plan)
{
    return int64_t(plan.turns - plan.whole) * plan.rows * TILE_WIDTH * sizeof(float);
}

/* In cycles of an H100. */
int64_t estimate(const LinearArgs &args, int blocks, const Plan &plan)
{
    constexpr int DECODING = 500, PER_ROW = 5, WRITING_ROW = 60, JOINING = 1000;
    constexpr int MEMORY_BYTES_PER_CYCLE = 1600, PARTIAL_BYTES_PER_CYCLE = 500;
    const int64_t chunk = DECODING + PER_ROW * plan.rows, writing = WRITING_ROW * plan.rows;
    const int64_t work = divide_up(plan.whole, blocks) * (plan.chunks * chunk + writing) +
                         divide_up(plan.turns - plan.whole, blocks) * (plan.part_chunks * chunk + writing);
    return std::max(work, args.weight.expert_bytes / MEMORY_BYTES_PER_CYCLE + work / 8) +
           (plan.turns > plan.whole ? JOINING + partial_bytes(plan) / PARTIAL_BYTES_PER_CYCLE : 0);
}

/* How many of the experts' groups have rows is not known here, so their tiles stay whole. */
Plan choose_division(const LinearArgs &args, int blocks)
{
    if (args.groups)
        return divide(args, blocks, args.group_rows, 1);
    Plan best = divide(args, blocks, WIDE_ROWS, 1);
    for (int rows = WIDE_ROWS; rows <= TILED_ROWS && rows / 2 < args.rows; rows *= 2)
        for (int splits = 1; splits <= MOST_SPLITS; splits++) {
            const Plan plan = divide(args, blocks, rows, splits);
            if (partial_bytes(plan) <= WORKSPACE_BYTES && estimate(args, blocks, plan) < estimate(args, blocks, best))
                best = plan;
        }
    return best;
}

/* One copy brings a chunk of a tile. */
bool map_weight(const LinearArgs &args, CUtensorMap &map)
{
    const StoredWeight &weight = args.weight;
    const cuuint64_t experts = args.groups ? MOST_EXPERTS : 1, expert_bytes = weight.expert_bytes;
    if (weight.bits) {
        const cuuint64_t records = 2 * chunks_of(weight), pairs = pairs_of(weight), bytes = weight.record_bytes;
        const cuuint32_t words = bytes / sizeof(uint64_t);
        return attention::sm90::encode_boxes(map, CU_TENSOR_MAP_DATA_TYPE_UINT64, weight.data,
                                             {words, records, pairs, experts}, {bytes, records * bytes, expert_bytes},
                                             {words, 2, PAIRS, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
    }
    const cuuint64_t depth = weight.depth, line = depth * sizeof(half), columns = weight.columns, parts = weight.parts;
    return attention::sm90::encode_map(map, weight.data, {depth, columns, parts, experts},
                                       {line, columns * line, expert_bytes}, TILE_WIDTH / parts, parts);
}

template <class T, int BITS, int ROWS> cudaError_t launch_tiles(Params &params, const KernelStream &stream)
{
    constexpr int BESIDE_RING = sizeof(Header) + PAIRS * STAGED_FLOATS<ROWS> * sizeof(float);
    const int room = ROWS > LIGHT_ROWS ? SHARED_BYTES : LIGHT_SHARED_BYTES;
    Plan &plan = params.plan;
    plan.row_bytes = plan.rows * LINE_BYTES;
    plan.slot_bytes = plan.row_bytes + whole_swizzles(PAIRS * 2 * params.args.weight.record_bytes);
    plan.slots = std::min((room - BESIDE_RING) / plan.slot_bytes, MOST_SLOTS);
    Grid grid = {std::min(plan.turns, stream.multiprocessors), THREADS<ROWS>,
                 size_t(plan.slots * plan.slot_bytes + BESIDE_RING)};
    grid.shares_memory = true;
    if (partial_bytes(plan) > WORKSPACE_BYTES || plan.slots < 2)
        return cudaErrorInvalidValue;
    const cudaError_t error = launch(tiled_kernel<T, BITS, ROWS>, grid, stream, params);
    grid = {(plan.turns - plan.whole) / plan.splits, JOIN_ROWS * WARP};
    grid.height = divide_up(std::min(plan.rows, params.args.rows), JOIN_ROWS);
    grid.shares_memory = true;
    return error != cudaSuccess ? error : launch(join_kernel<T>, grid, stream, params);
}

} // namespace
} // namespace kernels::coded::tiled

DEFINE_KERNEL(tiled)
{
    using namespace kernels::coded;
    using namespace tiled;
    tiled::Params params = {
        {}, {}, *args, choose_division(*args, stream->multiprocessors), static_cast<float *>(stream->workspace)};
    const cuuint64_t depth = args->weight.depth, rows = args->rows;
    if (!map_weight(*args, params.weight) || !attention::sm90::encode_map(params.inputs, args->input, {depth, rows},
                                                                          {depth * sizeof(half)}, params.plan.rows))
        return cudaErrorInvalidValue;
    return with_format(args->weight, [&](auto element, auto bits) {
        using T = decltype(element);
        if constexpr (sizeof element == sizeof(half))
            return params.plan.rows > LIGHT_ROWS ? launch_tiles<T, bits, TILED_ROWS>(params, *stream)
                                                 : launch_tiles<T, bits, LIGHT_ROWS>(params, *stream);
        else
            return cudaErrorInvalidValue;
    });
}
