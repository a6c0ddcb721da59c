/*
 * How Hopper's kernel for many rows divides its work. A tile is one group of rows times eight pairs, and resident
 * blocks take the tiles in turn. Those of a last round that would leave many idle are split along the depth.
 */
#ifndef KERNELS_CODED_TILED_PLAN_CUH
#define KERNELS_CODED_TILED_PLAN_CUH

#include "kernels/coded/copy_engine.cuh"
#include "kernels/coded/skinny.cuh"

namespace kernels::coded::tiled
{

constexpr int PAIRS = 8, TILE_WIDTH = PAIRS * PAIR_COLUMNS;
constexpr int BAND = 16; /* groups that run side by side, so that both factors stay in L2 */
constexpr int MOST_SLOTS = 16;

struct Plan {
    int rows, groups, across; /* the most rows in a group; tiles for each */
    int whole, splits, turns; /* tiles that are not split; parts of each other one */
    int chunks, part_chunks;
    int slots, row_bytes, slot_bytes;
};

struct Header {
    uint64_t full[MOST_SLOTS], empty[MOST_SLOTS];
};

struct Params {
    CUtensorMap weight, inputs;
    LinearArgs args;
    Plan plan;
    float *partials; /* [turns after the whole tiles, rows, TILE_WIDTH] */
};

/* What a block does in one turn. */
struct Share {
    ExpertGroup group;
    int first_pair, first_chunk, end_chunk;
    float *partials; /* NULL for a whole tile */

    __device__ Share(const Params &params, int turn) : first_chunk(0), end_chunk(params.plan.chunks), partials(nullptr)
    {
        const Plan &plan = params.plan;
        unsigned tile = turn;
        if (turn >= plan.whole) {
            const unsigned part = turn - plan.whole;
            tile = plan.whole + part / plan.splits;
            first_chunk = part % plan.splits * plan.part_chunks;
            end_chunk = min(first_chunk + plan.part_chunks, plan.chunks);
            partials = params.partials + part * plan.rows * TILE_WIDTH;
        }
        const unsigned top = tile / (BAND * plan.across) * BAND, within = tile - top * plan.across;
        const unsigned height = min(unsigned(BAND), plan.groups - top);
        const int number = top + within % height;
        first_pair = within / height * PAIRS;
        group = params.args.groups
                    ? params.args.groups[number]
                    : ExpertGroup{0, number * plan.rows, min(plan.rows, params.args.rows - number * plan.rows)};
    }
};

} // namespace kernels::coded::tiled

#endif
