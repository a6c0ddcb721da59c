/*
 * How Hopper's kernel for a few rows divides its work and its shared memory. A cluster takes some pairs of tiles for
 * one group of rows, each of its blocks a part of the depth, and each warp one pair at some of that part's chunks.
 */
#ifndef KERNELS_CODED_STREAM_PLAN_CUH
#define KERNELS_CODED_STREAM_PLAN_CUH

#include "kernels/attention/tma.cuh"
#include "kernels/coded/skinny.cuh"

namespace kernels::coded::stream
{

using attention::Barrier;
using attention::shared_address;

constexpr int CONSUMERS = 8, CONSUMER_THREADS = CONSUMERS * WARP, THREADS = CONSUMER_THREADS + 2 * WARP;
constexpr int MOST_SLOTS = 12;
constexpr int LINE_BYTES = RECORD_DEPTH * sizeof(half), LINE_WORDS = LINE_BYTES / sizeof(Word);
constexpr int SWIZZLE_BYTES = LINE_WORDS * LINE_BYTES;

struct Plan {
    int pairs;                        /* of a cluster */
    int split_bits;                   /* it has 2^split_bits blocks */
    int block_chunks;                 /* of each */
    int slices, turn;                 /* a stage has `turn` chunks for each of a pair's `slices` warps */
    int rows;                         /* the most in a group */
    int places;                       /* the lanes of a warp whose sums belong to such rows */
    bool stages_rows;                 /* the block keeps its part of them, rather than a chunk at a time in the ring */
    int senders;                      /* the warps of a cluster that have a part in one pair */
    int width_bits, unit_bits, turns; /* of writing: a unit has 2^unit_bits elements in rows of 2^width_bits */
    bool adjusts;                     /* there are scales or a bias */
    int slots, weight_bytes, slot_bytes;
    int staged_offset, inbox_offset, header_offset;
    int in_flight, lead; /* stages */

    __host__ __device__ int stage_chunks() const
    {
        return slices * turn;
    }
};

struct Header {
    uint64_t full[MOST_SLOTS], empty[MOST_SLOTS], inbox;
    alignas(Word) float squares[NARROW_ROWS][CONSUMERS];
};

struct Params {
    CUtensorMap floats, inputs;
    SkinnyArgs args;
    Plan plan;
    int chunks, pairs;
};

/* What one block does. */
struct Share {
    int split, expert;
    int first_pair, pairs, first_chunk, chunks;
    int first_row, rows;

    /* With experts it waits for the routing. */
    __device__ explicit Share(const Params &params)
    {
        const SkinnyArgs &args = params.args;
        const Plan &plan = params.plan;
        split = blockIdx.x & ((1 << plan.split_bits) - 1);
        first_pair = (blockIdx.x >> plan.split_bits) * plan.pairs;
        pairs = min(plan.pairs, params.pairs - first_pair);
        first_chunk = split * plan.block_chunks;
        chunks = max(min(plan.block_chunks, params.chunks - first_chunk), 0);
        ExpertGroup group = {0, int(blockIdx.y) * plan.rows, min(plan.rows, args.rows - int(blockIdx.y) * plan.rows)};
        if (args.groups) {
            wait_for_predecessor();
            group = args.groups[blockIdx.y];
        }
        expert = group.expert;
        first_row = group.first;
        rows = group.count;
    }
};

/* Where the copy engine's swizzle puts a word of the line at this offset. */
__device__ inline int swizzled(int line_offset, int word)
{
    return line_offset + (word ^ line_offset / unsigned(LINE_BYTES) % LINE_WORDS) * int(sizeof(Word));
}

__device__ inline void sync_consumers()
{
    asm volatile("bar.sync 1, %0;" ::"n"(CONSUMER_THREADS) : "memory");
}

} // namespace kernels::coded::stream

#endif
