/*
 * Up to 32 rows at a time times a weight of any format, on Hopper. One warp has the copy engine stream the weight
 * through a ring, without waiting for the previous kernel. Another adds the rows, and the others multiply. A block
 * takes half of a multiprocessor, so that the next kernel's block fills its ring beside it.
 */
#ifndef KERNELS_CODED_STREAM_SM90_CUH
#define KERNELS_CODED_STREAM_SM90_CUH

#include "kernels/coded/stream_sums.cuh"
#include "kernels/coded/warpgroup.cuh"

namespace kernels::coded::stream
{

__device__ inline void start_bulk_copy(uint32_t target, const void *source, int bytes, Barrier barrier, uint64_t policy)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(target),
                 "l"(source), "r"(bytes), "r"(barrier.address), "l"(policy)
                 : "memory");
}

template <int BITS> struct WeightLoader {
    const Params &params;
    const Share &share;

    __device__ int code_bytes(int chunk) const
    {
        return min(params.plan.stage_chunks(), share.chunks - chunk) * 2 * params.args.weight.record_bytes;
    }

    /* Each lane has one pair. */
    __device__ const char *codes(int chunk) const
    {
        const StoredWeight &weight = params.args.weight;
        const int64_t step = int64_t(share.first_pair + attention::lane()) * params.chunks + share.first_chunk + chunk;
        return static_cast<const char *>(weight.data) + share.expert * weight.expert_bytes +
               step * 2 * weight.record_bytes;
    }

    __device__ void start(int chunk, uint32_t target, Barrier barrier, uint64_t policy) const
    {
        const StoredWeight &weight = params.args.weight;
        const int lane = attention::lane(), pitch = params.plan.stage_chunks() * 2 * weight.record_bytes;
        if (lane == 0)
            barrier.arrive_expecting(BITS ? share.pairs * code_bytes(chunk) : params.plan.weight_bytes);
        __syncwarp();
        if (BITS && lane < share.pairs)
            start_bulk_copy(target + lane * pitch, codes(chunk), code_bytes(chunk), barrier, policy);
        if (!BITS && lane == 0)
            start_box_copy(
                target, params.floats,
                {0, first_column(weight, share.first_pair, 0), share.expert * weight.parts, share.first_chunk + chunk},
                barrier, policy);
        __syncwarp();
    }
};

template <int BITS> __device__ void load_weight(const Params &params, const Share &share, char *ring, Header &header)
{
    const Plan &plan = params.plan;
    const WeightLoader<BITS> loader = {params, share};
    const int step = plan.stage_chunks();
    const uint64_t policy = cache_policy(gridDim.y == 1 || params.args.groups);
    Slot next, oldest;
#pragma unroll 1
    for (int chunk = 0; chunk < share.chunks; chunk += step, next.advance(plan.slots)) {
        if (chunk + plan.lead * step >= share.chunks)
            let_successor_start();
        if (chunk >= plan.in_flight * step) {
            if (plan.stages_rows || chunk >= plan.slots * step)
                oldest.in(header.full).wait(oldest.parity);
            oldest.advance(plan.slots);
        }
        next.in(header.empty).wait(next.parity ^ 1);
        loader.start(chunk, shared_address(ring) + next.index * plan.slot_bytes, next.in(header.full), policy);
    }
    let_successor_start();
}

__device__ inline void load_rows(const Params &params, const Share &share, char *ring, Header &header)
{
    const Plan &plan = params.plan;
    attention::sm90::prefetch_map(params.inputs);
    wait_for_predecessor();
    Slot next;
#pragma unroll 1
    for (int chunk = 0; chunk < share.chunks; chunk += plan.stage_chunks(), next.advance(plan.slots)) {
        next.in(header.empty).wait(next.parity ^ 1);
        next.in(header.full).arrive_expecting(plan.stage_chunks() * plan.rows * LINE_BYTES);
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {0, %2, %3}], [%4];" ::"r"(shared_address(ring) + next.index * plan.slot_bytes +
                                                            plan.weight_bytes),
                     "l"(&params.inputs), "r"(share.first_row), "r"(share.first_chunk + chunk),
                     "r"(next.in(header.full).address)
                     : "memory");
    }
}

/* Each row gets an equal number of warps, which hold all of it while they find its norm. */
template <class T> __device__ void stage_rows(const Params &params, const Share &share, char *shared, Header &header)
{
    constexpr int HELD = MOST_STAGED_BYTES / sizeof(Word) / CONSUMER_THREADS;
    const LinearArgs &args = params.args;
    const Plan &plan = params.plan;
    const int warp = threadIdx.x / WARP, team_bits = WARP - __clz(share.rows - 1), row = warp & ((1 << team_bits) - 1);
    const int first = (warp >> team_bits) * WARP + threadIdx.x % WARP, step = CONSUMER_THREADS >> team_bits;
    const int words = row < share.rows ? params.chunks * LINE_WORDS : 0;
    const auto for_each_own = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < HELD && i * step < words; i++) {
            const unsigned word = first + i * step, chunk = word / LINE_WORDS - share.first_chunk;
            if (chunk < unsigned(share.chunks))
                visit(i, *reinterpret_cast<Word *>(
                             shared +
                             swizzled(plan.staged_offset + (chunk * plan.rows + row) * LINE_BYTES, word % LINE_WORDS)));
        }
    };
    if (attention::lane() < NARROW_ROWS)
        header.squares[attention::lane()][warp] = 0;
    __syncwarp();
    if (args.norm_scale)
        for_each_own(
            [&](int i, Word &place) { place = __ldg(static_cast<const Word *>(args.norm_scale) + first + i * step); });
    const int source_row = args.picks && words ? args.picks[share.first_row + row] / args.picks_in_row : row;
    const Word *source = static_cast<const Word *>(args.input) + int64_t(source_row) * words + first;
    wait_for_predecessor();
    Word held[HELD];
#pragma unroll
    for (int i = 0; i < HELD && i * step < words; i++)
        held[i] = first + i * step < words ? __ldcg(source + i * step) : Word{};
    if (!args.norm_scale) {
        for_each_own([&](int i, Word &place) { place = held[i]; });
        return sync_consumers();
    }
    float values[PER_WORD<T>], scales[PER_WORD<T>], total = 0;
#pragma unroll
    for (int i = 0; i < HELD && i * step < words; i++) {
        unpack<T>(held[i], values);
#pragma unroll
        for (const float value : values)
            total += value * value;
    }
    total = across_warp(total, Sum());
    if (attention::lane() == 0)
        header.squares[row][warp] = total;
    sync_consumers();
    total = 0;
#pragma unroll
    for (const float part : header.squares[row])
        total += part;
    const float factor = rsqrtf(__fdividef(total, float(args.weight.depth)) + args.epsilon);
    for_each_own([&](int i, Word &place) {
        unpack<T>(held[i], values);
        unpack<T>(Word(place), scales);
#pragma unroll
        for (int j = 0; j < PER_WORD<T>; j++)
            values[j] *= factor * scales[j];
        store_pack<T>(&place, 0, values);
    });
    sync_consumers();
}

/* A lane's 16 neighbours, of which the first half lies at this offset. */
template <class T> __device__ Line<T> read_line(const char *shared, int offset)
{
    return {{*reinterpret_cast<const Word *>(shared + offset),
             *reinterpret_cast<const Word *>(shared + (offset ^ sizeof(Word)))}};
}

/* Reads a lane's part of one pair's records. `at` is the offset of a slot, plus `pitch` for each chunk. */
template <class T, int BITS> struct Reader {
    int first, pitch, side_pitch, to_scales, to_offsets;

    __device__ Reader(const StoredWeight &weight, const Plan &plan, int pair, int chunk)
    {
        const int lane = attention::lane();
        if constexpr (BITS) {
            side_pitch = weight.record_bytes;
            pitch = 2 * side_pitch;
            first = kept((pair * plan.stage_chunks() + chunk) * pitch + place_of_word(lane));
            to_scales = kept(Codes<T, BITS>::place_of_scales(weight, lane) - place_of_word(lane));
            to_offsets = kept(Codes<T, BITS>::distance_to_offsets(weight));
        } else {
            constexpr int TILE_BYTES = RECORD_COLUMNS * LINE_BYTES;
            side_pitch = kept((weight.parts == 1 ? 1 : plan.pairs) * TILE_BYTES);
            pitch = 2 * plan.pairs * TILE_BYTES;
            first = kept(swizzled(chunk * pitch + (3 - weight.parts) * pair * TILE_BYTES + lane / QUAD * LINE_BYTES,
                                  lane % QUAD * Line<T>::WORDS));
        }
    }

    __device__ Codes<T, BITS> read(const char *shared, int at, int side) const
    {
        at += side * side_pitch;
        if constexpr (BITS)
            return Codes<T, BITS>::read(shared + at, shared + at + to_scales, to_offsets);
        else
            return {{read_line<T>(shared, at), read_line<T>(shared + HALF_TILE * LINE_BYTES, at)}};
    }
};

/* Lanes beyond the rows read what happens to lie there, and their sums are dropped. */
template <class T, int BITS, int BANDS>
__device__ void multiply(const Params &params, const Share &share, const char *shared, Header &header, int pair,
                         int slice, float (&sums)[2][BANDS][4])
{
    const Plan &plan = params.plan;
    const int own = slice * plan.turn, lane = attention::lane(), pitch = plan.rows * LINE_BYTES;
    const Reader<T, BITS> reader(params.args.weight, plan, pair, own);
    const int first_line = kept((plan.stages_rows ? plan.staged_offset : plan.weight_bytes) + own * pitch +
                                min(lane / QUAD, plan.rows - 1) * LINE_BYTES);
    const int stage_pitch = kept(plan.stages_rows ? plan.stage_chunks() * pitch : plan.slot_bytes);
    const int word = kept(lane % QUAD * Line<T>::WORDS), step = kept(plan.stage_chunks());
    Slot slot;
#pragma unroll 1
    for (int left = kept(share.chunks - own), stage = 0; left > -own; left -= step, stage++, slot.advance(plan.slots)) {
        int at = reader.first + slot.index * plan.slot_bytes;
        int line = first_line + (plan.stages_rows ? stage : slot.index) * stage_pitch;
        slot.in(header.full).wait(slot.parity);
#pragma unroll 1
        for (int count = min(left, plan.turn); count > 0; count--, at += reader.pitch, line += pitch) {
            uint32_t weights[2][2][LINE / 2];
#pragma unroll
            for (int side = 0; side < 2; side++) {
                const auto codes = reader.read(shared, at, side);
                to_pairs(codes, 0, weights[side][0]);
                to_pairs(codes, 1, weights[side][1]);
            }
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                uint32_t inputs[LINE / 2];
                memcpy(inputs, read_line<T>(shared + band * SWIZZLE_BYTES, swizzled(line, word)).words, sizeof inputs);
#pragma unroll
                for (int i = 0; i < LINE / 2; i++) {
                    const int side = i % 2, k = i - side;
                    const auto &[upper, lower] = weights[side];
                    attention::multiply_add<T>(sums[side][band], {upper[k], lower[k], upper[k + 1], lower[k + 1]},
                                               inputs[k], inputs[k + 1]);
                }
            }
        }
        __syncwarp();
        slot.in(header.empty).arrive_if(lane == 0);
    }
}

/* The same for floats by one warpgroup, whose four pairs read the rows only once. A pair that does not exist multiplies
 * too. */
template <class T, int BANDS>
__device__ void multiply_together(const Params &params, const Share &share, const char *shared, Header &header,
                                  int pair, float (&sums)[2][BANDS][4])
{
    const Plan &plan = params.plan;
    const PairMultiplier<T, 0> multiplier(params.args.weight, pair, WARPGROUP_WARPS);
    Slot slot;
#pragma unroll 1
    for (int chunk = 0; chunk < share.chunks; chunk++, slot.advance(plan.slots)) {
        const uint32_t stage = shared_address(shared) + slot.index * plan.slot_bytes;
        slot.in(header.full).wait(slot.parity);
        multiplier.template start<BANDS * NARROW_ROWS>(sums, stage, stage + plan.weight_bytes, [] {});
        multiplier.wait(sums);
        slot.in(header.empty).arrive_if(attention::lane() == 0);
    }
}

template <class T, int BITS, int BANDS, bool TOGETHER = false>
__global__ void __launch_bounds__(THREADS, 2) stream_kernel(const __grid_constant__ Params params)
{
    extern __shared__ __align__(SWIZZLE_BYTES) char shared[];
    const Plan &plan = params.plan;
    const Share share(params);
    if (share.rows == 0) {
        /* Staying keeps a second block of the next kernel off this multiprocessor. */
        let_successor_start();
        return wait_for_predecessor();
    }
    Header &header = *reinterpret_cast<Header *>(shared + plan.header_offset);
    const Sums<T, BANDS> sums(params, share, shared);
    const int warp = attention::warp_index(), slice = warp / plan.pairs, pair = warp - slice * plan.pairs;
    if (int(threadIdx.x) < plan.slots) {
        Barrier{shared_address(header.full + threadIdx.x)}.initialize(plan.stages_rows ? 1 : 2);
        Barrier{shared_address(header.empty + threadIdx.x)}.initialize((TOGETHER ? plan.pairs : share.pairs) *
                                                                       plan.slices);
        if (threadIdx.x == 0 && plan.splits > 1)
            sums.open();
        attention::sm90::fence_shared_writes();
    }
    __syncthreads();
    if (plan.splits > 1)
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    if (warp == CONSUMERS)
        load_weight<BITS>(params, share, shared, header);
    if (plan.splits > 1)
        asm volatile("barrier.cluster.wait;" ::: "memory"); /* every inbox is open */
    if (threadIdx.x == THREADS - WARP && !plan.stages_rows)
        load_rows(params, share, shared, header);
    if (warp >= CONSUMERS)
        return;
    if (BANDS == 1 && plan.stages_rows) {
        stage_rows<T>(params, share, shared, header);
    } else {
        wait_for_predecessor();
    }
    const auto first = sums.find_element(0);
    if ((TOGETHER || pair < share.pairs) && slice < plan.slices) {
        float own[2][BANDS][4] = {};
        if constexpr (TOGETHER)
            multiply_together<T>(params, share, shared, header, pair, own);
        else
            multiply<T, BITS>(params, share, shared, header, pair, slice, own);
        if (pair < share.pairs)
            sums.send(own, pair, slice);
    }
    sums.finish(first);
}

} // namespace kernels::coded::stream

#endif
