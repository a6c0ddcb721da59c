/*
 * Many rows times a weight of any format, on Hopper. One warp has the copy engine fill a ring with the weight as it is
 * stored, and another adds the rows. Two warpgroups decode and multiply, and then write their results.
 */
#ifndef KERNELS_CODED_TILED_SM90_CUH
#define KERNELS_CODED_TILED_SM90_CUH

#include "kernels/coded/tiled_results.cuh"
#include "kernels/coded/warpgroup.cuh"

namespace kernels::coded::tiled
{

/* Up to LIGHT_ROWS a block leaves registers for the small kernels around it, and fills its ring while they run. */
constexpr int LIGHT_ROWS = WIDE_ROWS;
template <int ROWS> constexpr int THREADS = (PAIRS + (ROWS > LIGHT_ROWS ? WARPGROUP_WARPS : 2)) * WARP;
template <int ROWS> constexpr int PIECE = ROWS > LIGHT_ROWS ? 32 : 16;
template <int ROWS> constexpr int STAGED_FLOATS = PIECE<ROWS> *PAIR_COLUMNS;

/* Calls `start` with each chunk of the block's turns, once its slot is free. */
template <class Start> __device__ void fill_ring(const Params &params, Header &header, Start start)
{
    Slot slot;
    for (int turn = blockIdx.x; turn < params.plan.turns; turn += gridDim.x) {
        const Share share(params, turn);
#pragma unroll 1
        for (int chunk = share.first_chunk; chunk < share.end_chunk && share.group.count > 0; chunk++) {
            slot.in(header.empty).wait(slot.parity ^ 1);
            start(share, chunk, slot.index * params.plan.slot_bytes, slot.in(header.full));
            slot.advance(params.plan.slots);
        }
    }
}

template <int BITS> __device__ void load_weight(const Params &params, uint32_t ring, Header &header)
{
    const StoredWeight &weight = params.args.weight;
    const uint64_t policy = cache_policy(params.plan.groups == 1);
    fill_ring(params, header, [&](const Share &share, int chunk, int offset, Barrier full) {
        const int4 corner =
            BITS ? int4{0, 2 * chunk, share.first_pair, share.group.expert}
                 : int4{chunk * RECORD_DEPTH, first_column(weight, share.first_pair, 0), 0, share.group.expert};
        full.arrive_expecting(PAIRS * 2 * weight.record_bytes);
        start_box_copy(ring + offset, params.weight, corner, full, policy);
    });
}

/* What lies past a group's rows is multiplied too, and its sums are dropped. */
__device__ inline void load_rows(const Params &params, uint32_t ring, Header &header)
{
    attention::sm90::prefetch_map(params.inputs);
    wait_for_predecessor();
    fill_ring(params, header, [&](const Share &share, int chunk, int offset, Barrier full) {
        full.arrive_expecting(params.plan.row_bytes);
        start_box_copy(ring + offset, params.inputs, {chunk * RECORD_DEPTH, share.group.first}, full);
    });
}

template <class T, int BITS, int MOST_ROWS> class Consumer
{
  public:
    __device__ Consumer(const Params &params, char *shared, Header &header, int warp)
        : params(params), header(header), ring(shared_address(shared)), warp(warp),
          staged(reinterpret_cast<float *>(&header + 1) + warp * STAGED_FLOATS<MOST_ROWS>),
          multiplier(params.args.weight, warp, PAIRS)
    {
    }

    __device__ void run()
    {
        wait_for_predecessor();
        for (int turn = blockIdx.x; turn < params.plan.turns; turn += gridDim.x) {
            const Share share(params, turn);
            const int rows = __shfl_sync(ALL_LANES, share.group.count, 0);
            if (rows == 0)
                continue;
            const Columns<T> columns(params.args, share.group, share.first_pair + warp, 0);
#pragma unroll 1
            for (int row = attention::lane(); row < rows && share.first_chunk == 0; row += WARP)
                columns.prefetch_residual(row);
            multiply<MOST_ROWS>(share, rows);
        }
    }

  private:
    const Params &params;
    Header &header;
    uint32_t ring;
    int warp;
    float *staged;
    PairMultiplier<T, BITS> multiplier;
    Slot slot;

    template <int ROWS> __device__ void multiply(const Share &share, int rows)
    {
        if constexpr (ROWS > WIDE_ROWS)
            if (rows <= ROWS / 2)
                return multiply<ROWS / 2>(share, rows);
        const int chunks = share.end_chunk - share.first_chunk;
        float sums[2][ROWS / NARROW_ROWS][4] = {};
        Barrier previous = slot.in(header.empty);
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++, slot.advance(params.plan.slots)) {
            const uint32_t stage = ring + slot.index * params.plan.slot_bytes;
            slot.in(header.full).wait(slot.parity);
            multiplier.template start<ROWS>(sums, stage + params.plan.row_bytes, stage,
                                            [&] { previous.arrive_if(chunk > 0 && attention::lane() == 0); });
            previous = slot.in(header.empty);
        }
        multiplier.wait(sums);
        previous.arrive_if(attention::lane() == 0);
        write_pair<T, PIECE<MOST_ROWS>>(params.args, share, warp, sums, staged);
    }
};

template <class T, int BITS, int ROWS>
__global__ void __launch_bounds__(THREADS<ROWS>, ROWS > LIGHT_ROWS ? 1 : 2)
    tiled_kernel(const __grid_constant__ Params params)
{
    constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;
    extern __shared__ __align__(SWIZZLE_BYTES) char shared[];
    const Plan &plan = params.plan;
    Header &header = *reinterpret_cast<Header *>(shared + plan.slots * plan.slot_bytes);
    const int warp = attention::warp_index();
    let_successor_start();
    if (int(threadIdx.x) < plan.slots) {
        Barrier{shared_address(header.full + threadIdx.x)}.initialize(2);
        Barrier{shared_address(header.empty + threadIdx.x)}.initialize(PAIRS);
        attention::sm90::fence_shared_writes();
    }
    __syncthreads();
    if (params.args.groups)
        wait_for_predecessor();
    if (warp >= PAIRS) {
        if constexpr (ROWS > LIGHT_ROWS)
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        if (threadIdx.x == PAIRS * WARP)
            load_weight<BITS>(params, shared_address(shared) + plan.row_bytes, header);
        else if (threadIdx.x == (PAIRS + 1) * WARP)
            load_rows(params, shared_address(shared), header);
    } else {
        if constexpr (ROWS > LIGHT_ROWS)
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        Consumer<T, BITS, ROWS>(params, shared, header, warp).run();
    }
}

} // namespace kernels::coded::tiled

#endif
