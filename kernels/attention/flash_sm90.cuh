/* Flash attention for Hopper. Blocks stay resident. In each, one producer warp draws tiles of queries and has the copy
 * engine fill two rings, one of queries and one of keys and values; consumer warpgroups of 64 queries each empty them.
 * A consumer computes one block's softmax while the tensor cores multiply the previous block's values. */
#ifndef KERNELS_ATTENTION_FLASH_SM90_CUH
#define KERNELS_ATTENTION_FLASH_SM90_CUH

#include "kernels/attention/sm90_schedule.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/tma.cuh"
#include "kernels/attention/wgmma.cuh"

namespace attention::sm90
{

template <int CHANNELS_, int CONSUMERS_, int KEYS_, int QUERY_SLOTS_, int KEY_SLOTS_, bool HOLDS_QUERIES_,
          int VALUE_CHANNELS_ = CHANNELS_>
struct Shape {
    /* Tiles have whole panels, but the products stop after the head's channels. */
    static constexpr int CHANNELS = CHANNELS_, WIDTH = divide_up(CHANNELS, PANEL) * PANEL;
    static constexpr int VALUE_CHANNELS = VALUE_CHANNELS_, VALUE_WIDTH = divide_up(VALUE_CHANNELS, PANEL) * PANEL;
    static constexpr int CONSUMERS = CONSUMERS_, KEYS = KEYS_;
    static constexpr int QUERY_SLOTS = QUERY_SLOTS_, KEY_SLOTS = KEY_SLOTS_;
    static constexpr bool HOLDS_QUERIES = HOLDS_QUERIES_; /* in registers */
    static constexpr int ROWS = CONSUMERS * WARPGROUP_ROWS;
    static constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
    static constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 56 : 32;
    static constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 224 : CONSUMERS == 3 ? 160 : 112;
    using QueryTile = Tile<ROWS, WIDTH>;
    using KeyTile = Tile<KEYS, WIDTH>;
    using ValueTile = Tile<KEYS, VALUE_WIDTH>;
    using OutputTile = Tile<ROWS, VALUE_WIDTH>;
    static_assert(VALUE_WIDTH <= WIDTH);
};

/* A slot of queries also carries their job to the consumers, and their results to the output. */
template <class S> struct Shared {
    char queries[S::QUERY_SLOTS][S::QueryTile::BYTES];
    char blocks[S::KEY_SLOTS][S::KeyTile::BYTES];
    RingBarriers<S::QUERY_SLOTS> query_barriers;
    RingBarriers<S::KEY_SLOTS> block_barriers;
    Job jobs[S::QUERY_SLOTS];

    __device__ typename S::QueryTile query_tile(const Ring<S::QUERY_SLOTS> &place) const
    {
        return {shared_address(queries) + place.slot * S::QueryTile::BYTES};
    }

    template <class BlockTile = typename S::KeyTile>
    __device__ BlockTile block_tile(const Ring<S::KEY_SLOTS> &place) const
    {
        return {shared_address(blocks) + place.slot * S::KeyTile::BYTES};
    }
};

struct Params {
    RaggedMap queries, keys, values;
    AttentionArgs args;
    TileOrder order;
    int *counter;
    bool waits_only_for_keys;
};

/* Blocks of keys go from last to first, so that the one that needs a mask comes before the loop. */
template <class S> __device__ int last_block(Span keys)
{
    return keys.begin + (divide_up(keys.size(), S::KEYS) - 1) * S::KEYS;
}

/* One thread's part of the producer. */
template <class S> struct Loader {
    using KeyTile = typename S::KeyTile;
    using ValueTile = typename S::ValueTile;
    const Params &params;
    Shared<S> &shared;
    Ring<S::QUERY_SLOTS> query_ring;
    Ring<S::KEY_SLOTS> block_ring;

    /* In the order of use: each block's keys come before the previous block's values. */
    __device__ void load(const Job &job)
    {
        const AttentionArgs &args = params.args;
        const auto slot = query_ring.next_empty();
        shared.jobs[slot.slot] = job;
        const int query_end = token_offset(args.query, job.row, job.tokens.end, job.head) / CHUNK;
        params.queries.start_copy(shared.query_tile(slot), query_end, job.tokens.size(), slot.full());
        if (job.keys.size() == 0)
            return;
        wait_for_predecessor();
        const int kv_head = job.head / group_size(args);
        if (args.cache.pages)
            return load_pages(job, kv_head);
        const int key_end = slot_offset(args, attended_keys(args), job.row, job.keys.end, kv_head) / CHUNK;
        const int value_end = slot_offset(args, attended_values(args), job.row, job.keys.end, kv_head) / CHUNK;
        int tokens = job.keys.end - last_block<S>(job.keys);
        load_block<KeyTile>(params.keys, key_end, tokens);
#pragma unroll 1
        for (; tokens < job.keys.size(); tokens += S::KEYS) {
            load_block<KeyTile>(params.keys, key_end, tokens + S::KEYS);
            load_block<ValueTile>(params.values, value_end, tokens);
        }
        load_block<ValueTile>(params.values, value_end, tokens);
    }

    __device__ void load_pages(const Job &job, int kv_head)
    {
        const AttentionArgs &args = params.args;
        const auto load = [&](auto tile, const RaggedMap &map, const HeadTensor &tensor, int first) {
            const int tokens = min(job.keys.end - first, S::KEYS);
            const int64_t begin = reinterpret_cast<intptr_t>(slot_at<half>(args, tensor, job.row, first, kv_head)) -
                                  reinterpret_cast<intptr_t>(args.query.data);
            const auto slot = block_ring.next_empty();
            tile.base = shared.block_tile(slot).base;
            map.start_far_copy(tile, begin, tokens, int(tensor.token_stride), slot.full());
        };
#pragma unroll 1
        for (int first = last_block<S>(job.keys); first >= job.keys.begin - S::KEYS; first -= S::KEYS) {
            if (first >= job.keys.begin)
                load(KeyTile(), params.keys, args.cache.key, first);
            if (first + S::KEYS < job.keys.end)
                load(ValueTile(), params.values, args.cache.value, first + S::KEYS);
        }
    }

    template <class BlockTile> __device__ void load_block(const RaggedMap &map, int end, int tokens)
    {
        const auto slot = block_ring.next_empty();
        map.start_copy(shared.template block_tile<BlockTile>(slot), end, tokens, slot.full());
    }

    __device__ void dismiss_consumers()
    {
        const auto slot = query_ring.next_empty();
        shared.jobs[slot.slot].tokens = {0, 0};
        slot.full().arrive_expecting(0);
        wait_for_predecessor(); /* no block may end before it, since the next kernel waits for this one alone */
    }
};

template <class S, bool PLAIN> __device__ void produce(const Params &params, Shared<S> &shared)
{
    Loader<S> loader = {params, shared, Ring(shared.query_barriers), Ring(shared.block_barriers)};
    Schedule<S::ROWS, S::KEYS, PLAIN> schedule(params.args, params.order, params.counter);
    for (Job job; schedule.find(job);) {
        /* A short job would end before the next is drawn. After a long one, drawing late balances better. */
        const bool is_short = job.keys.size() <= S::KEYS;
        const int early = is_short ? schedule.draw() : 0;
        if (lane() == 0)
            loader.load(job);
        __syncwarp();
        schedule.move_to(is_short ? early : schedule.draw());
    }
    if (lane() == 0)
        loader.dismiss_consumers();
}

/* With BANDED, each warpgroup sees only some of its job's blocks, and goes through them at its own pace. */
template <class T, class S, bool PLAIN, bool BANDED> class Consumer
{
  public:
    __device__ Consumer(const AttentionArgs &args, Shared<S> &shared, int warp)
        : args(args), shared(shared), warp(warp), block_ring(shared.block_barriers)
    {
    }

    __device__ void run()
    {
        Ring<S::QUERY_SLOTS> query_ring(shared.query_barriers);
        if (!BANDED && group() == S::CONSUMERS - 1)
            pass_turn_to(0);
        while (true) {
            const auto slot = query_ring.next_full();
            const Job &job = shared.jobs[slot.slot];
            const int tokens = agreed(job.tokens.size());
            if (tokens == 0)
                return;
            busy_groups = divide_up<unsigned>(tokens, WARPGROUP_ROWS);
            if (group() < busy_groups)
                attend(job, shared.query_tile(slot));
            else
                skip(job);
            slot.empty().arrive_if(true); /* every thread has read from this slot */
        }
    }

  private:
    using QueryTile = typename S::QueryTile;
    using Slot = Ring<S::KEY_SLOTS>;
    static constexpr int FIRST_TURN_BARRIER = 1, FIRST_GROUP_BARRIER = FIRST_TURN_BARRIER + S::CONSUMERS;
    const AttentionArgs &args;
    Shared<S> &shared;
    const int warp;
    Slot block_ring;
    int busy_groups; /* those with queries in the present job */

    /* Tells the compiler that all lanes hold the same value. */
    __device__ static int agreed(int value)
    {
        return __shfl_sync(ALL_LANES, value, 0);
    }

    __device__ auto value_tile(const Slot &slot) const
    {
        return shared.template block_tile<typename S::ValueTile>(slot);
    }

    __device__ int group() const
    {
        return warp / WARPGROUP_WARPS;
    }

    /* The busy consumers take their exponentials in rotation. Left alone they bunch up, and slow each other at the
     * one unit for those while the tensor cores idle. */
    __device__ void wait_for_turn() const
    {
        if (!BANDED && busy_groups > 1)
            asm volatile("bar.sync %0, %1;" ::"r"(FIRST_TURN_BARRIER + group()), "n"(2 * WARPGROUP) : "memory");
    }

    __device__ void pass_turn_to(int next) const
    {
        asm volatile("bar.arrive %0, %1;" ::"r"(FIRST_TURN_BARRIER + next), "n"(2 * WARPGROUP) : "memory");
    }

    /* `sum` is never negative. Asking stops the assembler from passing the turn before it is computed. */
    __device__ void pass_turn(float sum = 0) const
    {
        if (!BANDED && busy_groups > 1)
            pass_turn_to((group() + 1 < busy_groups ? group() + 1 : 0) + (sum < 0));
    }

    __device__ void forgo_turns(int count) const
    {
#pragma unroll 1
        for (; count > 0; count--) {
            wait_for_turn();
            pass_turn();
        }
    }

    /* A warpgroup without queries still has to hand every block back. */
    __device__ void skip(const Job &job)
    {
#pragma unroll 1
        for (int left = 2 * divide_up(agreed(job.keys.size()), S::KEYS); left > 0; left--)
            block_ring.next_full().release();
    }

    __device__ void rotate(const Job &job, QueryTile tile, int first_token) const
    {
        rotate_queries<T>(args.rotary, job.row, first_token, tile, warp * MMA_ROWS);
        if constexpr (!S::HOLDS_QUERIES) {
            fence_shared_writes();
            asm volatile("bar.sync %0, %1;" ::"r"(FIRST_GROUP_BARRIER + group()), "n"(WARPGROUP) : "memory");
        }
    }

    __device__ void attend(const Job &job, QueryTile tile)
    {
        const Query first = {agreed(job.tokens.begin) + warp * MMA_ROWS, job.head};
        const Span keys = {agreed(job.keys.begin), agreed(job.keys.end)};
        Accumulator<S::VALUE_CHANNELS> output = {};
        if (keys.size() > 0) {
            if (args.rotary.cos)
                rotate(job, tile, first.token);
            accumulate(output, job.row, tile, first, keys);
        }
        store_fragment<T>(tile, warp * MMA_ROWS, output);
        fence_shared_writes();
        const Row row = job.row;
        write_output<T>(args, row, first, typename S::OutputTile{tile.base}, warp * MMA_ROWS);
    }

    __device__ void accumulate(Accumulator<S::VALUE_CHANNELS> &output, const Row &row, QueryTile tile, Query first,
                               Span keys)
    {
        Operand<S::CHANNELS> held;
        if constexpr (S::HOLDS_QUERIES) {
#pragma unroll
            for (int step = 0; step < S::CHANNELS / MMA_DEPTH; step++)
                load_matrices(held[step], tile.step(tile.fragment(warp * MMA_ROWS), 0, step));
        }
        Span common = keys_seen_by_all(args, row, {first.token, first.token + MMA_ROWS});
        common = {agreed(common.begin), agreed(common.end)};
        const float scale = RunningSoftmax<PLAIN>::remaining_scale(args);
        RunningSoftmax<PLAIN> softmax;
        Operand<S::KEYS> weights = {};

        const auto start_scores = [&](auto &scores, const Slot &slot) {
            if constexpr (S::HOLDS_QUERIES)
                start_dots<T, S::CHANNELS>(scores, held, shared.block_tile(slot));
            else
                start_dots<T, S::CHANNELS>(scores, tile, group() * WARPGROUP_ROWS, shared.block_tile(slot));
        };
        const auto weigh = [&](auto &scores, int first_key) {
            finish_scores<T, PLAIN>(scores, args, row, common, first_key,
                                    [&](int half) { return lane_query(row, first, half); });
            const bool moved = softmax.follow(scores, scale);
            /* The last quarter covers the time that the turn takes to pass. */
            constexpr int EARLY = std::extent_v<std::remove_reference_t<decltype(scores)>> * 3 / 4;
            wait_for_turn();
            softmax.template weigh<0, EARLY>(scores, scale);
            pass_turn(softmax.sum[0] + softmax.sum[1]);
            softmax.template weigh<EARLY>(scores, scale);
            return moved;
        };

        const int last_token = first.token + (WARPGROUP_WARPS - warp % WARPGROUP_WARPS) * MMA_ROWS - 1;
        const int own_end = agreed(visible_keys(args, row, last_token).end);
        int first_key = last_block<S>(keys), skipped = 0;
        Slot slot = block_ring.next_full();
        /* Blocks that only the later warpgroups see. */
#pragma unroll 1
        for (; first_key >= own_end && first_key > keys.begin; first_key -= S::KEYS, skipped++) {
            slot.release();
            slot = block_ring.next_full();
            block_ring.next_full().release();
        }
        forgo_turns(skipped);
        const int own_begin =
            BANDED
                ? max(agreed(visible_keys(args, row, last_token + 1 - WARPGROUP_ROWS).begin) - S::KEYS + 1, keys.begin)
                : keys.begin;
        const auto weigh_last_block = [&](auto &scores) {
            start_scores(scores, slot);
            wait_for_products<0>(scores);
            slot.release();
            weigh(scores, first_key);
            round_to_operand<T>(weights, scores);
        };
        Accumulator<S::KEYS> scores;
        Accumulator<PANEL> few_scores;
        if (S::KEYS > PANEL && own_end <= first_key + PANEL)
            weigh_last_block(few_scores);
        else
            weigh_last_block(scores);
        slot = block_ring.next_full();
        while ((first_key -= S::KEYS) >= own_begin) {
            start_scores(scores, slot);
            const Slot value_slot = block_ring.next_full();
            start_weighted_sum<T>(output, weights, value_tile(value_slot));
            wait_for_products<1>(scores);
            slot.release();
            const bool moved = weigh(scores, first_key);
            pin(scores);
            /* Waiting here also stops the assembler from moving the next wait ahead of the exponentials. */
            slot = block_ring.next_full();
            wait_for_products<0>(output);
            value_slot.release();
            round_to_operand<T>(weights, scores);
            if (moved)
                softmax.correct(output);
        }
        const int unseen = BANDED && first_key >= keys.begin ? (first_key - keys.begin) / S::KEYS + 1 : 0;
        if (unseen > 0) {
            slot.release();
            slot = block_ring.next_full();
        }
        start_weighted_sum<T>(output, weights, value_tile(slot));
        wait_for_products<0>(output);
        slot.release();
#pragma unroll 1
        for (int left = 2 * unseen - 1; left > 0; left--)
            block_ring.next_full().release();
        softmax.template normalize<T>(output, args, first.head);
    }
};

template <class T, class S, bool PLAIN, bool BANDED>
__global__ void __launch_bounds__(S::THREADS, 1) flash_attention(const __grid_constant__ Params params)
{
    extern __shared__ __align__(SWIZZLE_BYTES) char memory[];
    Shared<S> &shared = *reinterpret_cast<Shared<S> *>(memory);
    const int warp = warp_index();
    let_successor_start();
    if (threadIdx.x == 0) {
        prefetch_map(params.queries.map);
        prefetch_map(params.keys.map);
        prefetch_map(params.values.map);
        Ring(shared.query_barriers).initialize(S::CONSUMERS * WARPGROUP);
        Ring(shared.block_barriers).initialize(S::CONSUMERS * WARPGROUP_WARPS);
        fence_shared_writes();
    }
    __syncthreads();
    if (!params.waits_only_for_keys)
        wait_for_predecessor();
    if (warp < WARPGROUP_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::PRODUCER_REGISTERS));
        if (warp == 0)
            produce<S, PLAIN>(params, shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::CONSUMER_REGISTERS));
        Consumer<T, S, PLAIN, BANDED>(params.args, shared, warp - WARPGROUP_WARPS).run();
    }
}

template <class T, class S, bool PLAIN, bool BANDED = false> cudaError_t run(const Call &call)
{
    const AttentionContext &context = *call.context;
    const AttentionArgs &args = call.args;
    Params params = {{}, {}, {}, args, TileOrder(call, S::ROWS), context.counters, call.follows_pass_over_keys};
    /* Pages count from the queries, since the copy engine may touch a map's first address. */
    HeadTensor keys = attended_keys(args), values = attended_values(args);
    if (args.cache.pages)
        keys.data = values.data = args.query.data;
    if (!params.queries.encode(args.query, args.head_size, S::ROWS) ||
        !params.keys.encode(keys, args.head_size, S::KEYS) || !params.values.encode(values, args.value_size, S::KEYS))
        return cudaErrorInvalidValue;
    const Grid grid = {std::min<int64_t>(params.order.count(), context.multiprocessors), S::THREADS, sizeof(Shared<S>)};
    return launch(flash_attention<T, S, PLAIN, BANDED>, grid, call, params);
}

} // namespace attention::sm90

#endif
