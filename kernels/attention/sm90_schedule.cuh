/* Hands tiles of queries to the Hopper kernel's resident blocks as they come free. */
#ifndef KERNELS_ATTENTION_SM90_SCHEDULE_CUH
#define KERNELS_ATTENTION_SM90_SCHEDULE_CUH

#include "kernels/attention/shown_keys.cuh"
#include "kernels/attention/tile_order.cuh"
#include "kernels/attention/wgmma.cuh"

namespace attention::sm90
{

struct Job {
    Row row;
    int head;
    Span tokens; /* empty when there are no more jobs */
    Span keys;
};

/* Run by one whole warp. A block starts with the tile of its own number, and draws the others from a counter. */
template <int ROWS, int KEYS, bool PLAIN> class Schedule
{
  public:
    __device__ Schedule(const AttentionArgs &args, const TileOrder &order, int *counter)
        : args(args), order(order), counter(counter)
    {
    }

    __device__ bool find(Job &job)
    {
        TilePlace place;
        Span tokens = {0, 0};
        if (args.starts ? !place_packed(place, tokens) : !place_dense(place))
            return false;
        job.row = load_row(args, place.row, tokens);
        job.head = place.head;
        /* Idle warpgroups go to the first tile, which a causal mask makes the shortest. */
        const int idle =
            unsigned(divide_up(job.row.queries, ROWS) * ROWS - job.row.queries) / WARPGROUP_ROWS * WARPGROUP_ROWS;
        job.tokens = {max(place.tile * ROWS - idle, 0), min((place.tile + 1) * ROWS - idle, job.row.queries)};
        job.keys = in_whole_blocks<KEYS>(args, PLAIN ? keys_seen_by_any(args, job.row, job.tokens)
                                                     : keys_to_weigh(args, job.row, job.tokens));
        return true;
    }

    /* The ticket may be used much later. The compiler would wait for an atomicAdd at once, to share it among lanes. */
    __device__ int draw() const
    {
        return lane() == 0 ? int(atomicInc(reinterpret_cast<unsigned *>(counter), INT_MAX)) : 0;
    }

    __device__ void move_to(int ticket)
    {
        index = gridDim.x + __shfl_sync(ALL_LANES, ticket, 0);
    }

  private:
    const AttentionArgs &args;
    const TileOrder &order;
    int *counter;
    int index = blockIdx.x;
    /* Packed rows are walked once for each class of length, the longest first, so that short tiles even out the end.
     * Each lane holds one row of a window that only moves forward. */
    static constexpr int MAX_CLASSES = 4;
    int length_class = min(order.tiles_per_head, MAX_CLASSES) - 1;
    int window = -WARP;
    Span lane_tokens = {0, 0};
    int lane_end = 0; /* tiles up to and including this lane's row */

    /* Each tile is followed by one draw, so whoever holds the last ticket knows that no other will be drawn. */
    __device__ bool run_out(int tiles) const
    {
        if (index - int(gridDim.x) == tiles - 1 && lane() == 0)
            *counter = 0;
        return false;
    }

    __device__ bool place_dense(TilePlace &place) const
    {
        if (index >= order.count())
            return run_out(int(order.count()));
        place = order.place(index);
        return true;
    }

    __device__ int tiles_of(Span tokens) const
    {
        return divide_up(min(tokens.size(), args.queries), ROWS);
    }

    __device__ void move_window(int tiles_before)
    {
        window += WARP;
        if (window >= args.batch) {
            window = 0;
            length_class--;
        }
        lane_tokens = window + int(lane()) < args.batch ? packed_tokens(args, window + lane()) : Span{0, 0};
        const int tiles = tiles_of(lane_tokens);
        lane_end = min(tiles, MAX_CLASSES) - 1 == length_class ? tiles * args.heads : 0;
#pragma unroll
        for (unsigned distance = 1; distance < WARP; distance *= 2) {
            const int earlier = __shfl_up_sync(ALL_LANES, lane_end, distance);
            lane_end += lane() >= distance ? earlier : 0;
        }
        lane_end += tiles_before;
    }

    /* Only tiles that hold tokens are numbered: row by row, then head by head, so that neighbours share their keys. */
    __device__ bool place_packed(TilePlace &place, Span &tokens)
    {
        for (int end; index >= (end = __shfl_sync(ALL_LANES, lane_end, WARP - 1)); move_window(end))
            if (window + WARP >= args.batch && length_class == 0)
                return run_out(end);
        const int owner = __popc(__ballot_sync(ALL_LANES, lane_end <= index));
        tokens = {__shfl_sync(ALL_LANES, lane_tokens.begin, owner), __shfl_sync(ALL_LANES, lane_tokens.end, owner)};
        const unsigned from_end = __shfl_sync(ALL_LANES, lane_end, owner) - 1 - index, tiles = tiles_of(tokens);
        place = {window + owner, args.heads - 1 - int(from_end / tiles), int(from_end % tiles)};
        return true;
    }
};

} // namespace attention::sm90

#endif
