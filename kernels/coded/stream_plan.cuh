/*
 * How Hopper's kernel for a few rows divides its work and its shared memory. A cluster takes some pairs of tiles for
 * one group of rows, each of its blocks a part of the depth, and each warp one pair at some of that part's chunks.
 */
#ifndef KERNELS_CODED_STREAM_PLAN_CUH
#define KERNELS_CODED_STREAM_PLAN_CUH

#include "kernels/coded/copy_engine.cuh"
#include "kernels/coded/skinny.cuh"

namespace kernels::coded::stream
{

constexpr int CONSUMERS = 8, CONSUMER_THREADS = CONSUMERS * WARP, THREADS = CONSUMER_THREADS + 2 * WARP;
constexpr int MOST_SLOTS = 12, MOST_BANDS = WIDE_ROWS / NARROW_ROWS;

struct Plan {
    int pairs;                        /* of a cluster */
    int splits;                       /* its blocks */
    unsigned split_inverse;           /* 2^31 over them, rounded up */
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

    __device__ int by_splits(unsigned count) const
    {
        return __umulhi(2 * count, split_inverse);
    }
};

struct Header {
    uint64_t full[MOST_SLOTS], empty[MOST_SLOTS], inbox;
    alignas(Word) float squares[NARROW_ROWS][CONSUMERS];
};

struct Params {
    CUtensorMap floats, inputs;
    LinearArgs args;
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
        const LinearArgs &args = params.args;
        const Plan &plan = params.plan;
        split = blockIdx.x - plan.by_splits(blockIdx.x) * plan.splits;
        first_pair = plan.by_splits(blockIdx.x) * plan.pairs;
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
