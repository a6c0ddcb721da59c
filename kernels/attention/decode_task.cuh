/* How the decode kernel divides its work and its shared memory. */
#ifndef KERNELS_ATTENTION_DECODE_TASK_CUH
#define KERNELS_ATTENTION_DECODE_TASK_CUH

#include "kernels/attention/tiles.cuh"

namespace attention::decode
{

constexpr int KEYS = 16; /* that a warp takes at a time; also the most new tokens */
constexpr int STAGES = 3;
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

__device__ inline Task find_task(const Params &params)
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

} // namespace attention::decode

#endif
