/* How the decode kernel divides its work and its shared memory. A launch is so short that every instruction before the
 * first load shows in its time, so nothing here divides. */
#ifndef KERNELS_ATTENTION_DECODE_TASK_CUH
#define KERNELS_ATTENTION_DECODE_TASK_CUH

#include "kernels/attention/tiles.cuh"

namespace attention::decode
{

constexpr int KEYS = 16; /* that a warp takes at a time; also the most new tokens */
constexpr int MAX_STAGES = 3;
constexpr int FLOATS = 4; /* that a thread merges at a time */

/* Exact while the dividend times the divisor stays below 2^24 and the quotient below 2^8. */
struct SmallDivisor {
    static constexpr int SHIFT = 24;
    unsigned inverse;

    explicit SmallDivisor(int divisor) : inverse((1u << SHIFT) / divisor + 1)
    {
    }

    __device__ int divide(int dividend) const
    {
        return dividend * inverse >> SHIFT;
    }
};

/* The grid is (splits, key heads x fragments, rows). A team is the splits of one fragment. */
struct Plan {
    int fragment_bits; /* a key head's queries make up to 2^fragment_bits fragments */
    int splits, warps;
    int stages;     /* MAX_STAGES or 1 */
    bool clustered; /* the splits merge through each other's shared memory rather than the workspace */
};

struct Params {
    AttentionArgs args;
    Plan plan;
    int group;
    SmallDivisor by_group, by_splits;
    int *counters;
    bool appends;
    float power; /* see power_per_unit() */
};

/* One query's attention over some of its keys, not yet divided by the sum of the weights. */
template <int WIDTH> struct Partial {
    static constexpr int USED_BYTES = (WIDTH + 2) * sizeof(float);
    float4 weighted[WIDTH / FLOATS];
    float reference, sum;
};

/* Where a block of a cluster receives every split's results for the queries that it merges. */
template <int WIDTH> struct Inbox {
    static constexpr int MAX_SPLITS = 8;
    uint64_t barrier;
    Partial<WIDTH> partials[MMA_ROWS + MAX_SPLITS];
};

enum CommonTile { QUERIES, NEW_KEYS, NEW_VALUES, COMMON_TILES };

/* Shared memory holds the common tiles, each warp's stages, which its results then reuse, and in a cluster the inbox.
 */
template <int WIDTH> struct Layout {
    using Block = Tile<KEYS, WIDTH>;
    static constexpr int COMMON_BYTES = COMMON_TILES * Block::BYTES;
    static constexpr int STAGE_BYTES = 2 * Block::BYTES, RESULT_BYTES = MMA_ROWS * sizeof(Partial<WIDTH>);
    char *shared;
    int warp_bytes;

    __host__ __device__ Layout(char *shared, int stages)
        : shared(shared), warp_bytes(stages > 1 ? stages * STAGE_BYTES : RESULT_BYTES)
    {
        static_assert(STAGE_BYTES <= RESULT_BYTES && RESULT_BYTES <= MAX_STAGES * STAGE_BYTES);
    }

    int bytes(int warps, bool clustered) const
    {
        return COMMON_BYTES + warps * warp_bytes + (clustered ? sizeof(Inbox<WIDTH>) : 0);
    }

    __device__ Block common(int index) const
    {
        return {shared_address(shared) + index * Block::BYTES};
    }

    __device__ Block staged(int warp, int stage, bool values) const
    {
        return {shared_address(shared) + COMMON_BYTES + warp * warp_bytes + (2 * stage + values) * Block::BYTES};
    }

    __device__ Partial<WIDTH> *warp_partials(int warp) const
    {
        return reinterpret_cast<Partial<WIDTH> *>(shared + COMMON_BYTES + warp * warp_bytes);
    }

    __device__ Inbox<WIDTH> &inbox(int warps) const
    {
        return *reinterpret_cast<Inbox<WIDTH> *>(warp_partials(warps));
    }
};

/* What one block does. */
struct Task {
    int split, kv_head;
    int first_query, query_count; /* numbered token by token, then head by head within the group */
    Row row;
    Span tokens;
    Span to_read; /* the keys that the queries see, without those that this launch appends */
};

__device__ inline Task find_task(const Params &params)
{
    Task task;
    task.row = load_row(params.args, blockIdx.z);
    task.split = blockIdx.x;
    task.kv_head = blockIdx.y >> params.plan.fragment_bits;
    task.first_query = (blockIdx.y - (task.kv_head << params.plan.fragment_bits)) * MMA_ROWS;
    task.query_count = min(task.row.queries * params.group - task.first_query, MMA_ROWS);
    task.tokens = {params.by_group.divide(task.first_query),
                   params.by_group.divide(task.first_query + task.query_count - 1) + 1};
    task.to_read = in_whole_blocks<KEYS>(params.args, keys_seen_by_any(params.args, task.row, task.tokens));
    if (params.appends)
        task.to_read.end = min(task.to_read.end, task.row.past);
    return task;
}

__device__ inline Query query_of(const Params &params, const Task &task, int index)
{
    const int number = task.first_query + index, token = params.by_group.divide(number);
    return {token, (task.kv_head - token) * params.group + number};
}

} // namespace attention::decode

#endif
