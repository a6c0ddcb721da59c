/*
 * Many rows times a weight on Hopper, with what follows the product. Blocks stay resident. In each, one warp has the
 * copy engine fill a ring with both factors, and two warpgroups multiply them. They leave each tile's sums in shared
 * memory and go straight on, while three more warps apply bias, activation, gate and residual, and write the results.
 */

#include "kernels/attention/tma.cuh"
#include "kernels/attention/wgmma.cuh"
#include "kernels/product_tiles.cuh"

namespace kernels::product
{
namespace
{

using namespace attention::sm90;
using attention::Accumulator;
using attention::Barrier;
using attention::lane;
using attention::MMA_ROWS;
using attention::PANEL;
using attention::PANEL_ROW_BYTES;
using attention::shared_address;

constexpr int STAGES = 3;
constexpr int MULTIPLYING_WARPS = TILE_ROWS / MMA_ROWS, FINISHING_WARPS = WARPGROUP_WARPS - 1;
constexpr int THREADS = (MULTIPLYING_WARPS + 1 + FINISHING_WARPS) * WARP;

using LeftTile = attention::Tile<TILE_ROWS, PANEL>;
using RightTile = attention::Tile<TILE_WIDTH, PANEL>;

struct Shared {
    char left[STAGES][LeftTile::BYTES], right[STAGES][RightTile::BYTES], sums[Sums::BYTES];
    RingBarriers<STAGES> factor_barriers;
    uint64_t sums_full, sums_empty;
};

struct Params {
    CUtensorMap left, right[MAX_CUTS + 1]; /* each block copies half of a tile's width, for both */
    ProductArgs args;
    Order order;
    int steps; /* through the depth */
};

__device__ int first_turn()
{
    return blockIdx.x / PAIR;
}

__device__ int turn_step()
{
    return gridDim.x / PAIR;
}

__device__ int rank()
{
    return blockIdx.x % PAIR;
}

__device__ void produce(const Params &params, Shared &shared)
{
    constexpr uint16_t BOTH_BLOCKS = (1 << PAIR) - 1;
    Ring<STAGES> ring(shared.factor_barriers);
    for (int turn = first_turn(); turn < params.order.count; turn += turn_step()) {
        const Place place = params.order.place(turn, rank());
        const int half_bytes = place.width() / PAIR * PANEL_ROW_BYTES;
        const int column = place.column + rank() * (params.args.halves ? params.args.columns : place.width() / PAIR);
#pragma unroll 1
        for (int step = 0; step < params.steps; step++) {
            const auto slot = ring.next_empty();
            slot.full().arrive_expecting(LeftTile::BYTES + PAIR * half_bytes);
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
                             shared_address(shared.right[slot.slot]) + rank() * half_bytes),
                         "l"(&params.right[place.cuts]), "r"(step * PANEL), "r"(column), "r"(slot.full().address),
                         "h"(BOTH_BLOCKS)
                         : "memory");
            start_box_copy(shared_address(shared.left[slot.slot]), params.left, {step * PANEL, place.row}, slot.full());
        }
    }
    /* The block must last until the other's last signals have come. */
    for (int slot = 0; slot < STAGES; slot++)
        ring.next_empty();
}

/* Both producers write into a slot, so both hear when it is free. */
__device__ void release_in_pair(const Ring<STAGES> &slot)
{
    asm volatile("{ .reg .pred arrives; .reg .b32 remote; setp.ne.b32 arrives, %2, 0;\n"
                 "mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "@arrives mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(slot.empty().address),
                 "r"(lane() % PAIR), "r"(int(lane() < PAIR))
                 : "memory");
}

template <class T, int WIDTH>
__device__ void multiply_tile(const Params &params, Shared &shared, Ring<STAGES> &ring, int warp, uint32_t parity)
{
    const int first_row = warp / WARPGROUP_WARPS * WARPGROUP_ROWS;
    const auto left = [&](const Ring<STAGES> &slot) { return LeftTile{shared_address(shared.left[slot.slot])}; };
    const auto right = [&](const Ring<STAGES> &slot) { return RightTile{shared_address(shared.right[slot.slot])}; };
    Accumulator<WIDTH> sums;
    Ring<STAGES> slot = ring.next_full();
    start_dots<T, PANEL>(sums, left(slot), first_row, right(slot));
#pragma unroll 1
    for (int step = 1; step < params.steps; step++) {
        const Ring<STAGES> previous = slot;
        slot = ring.next_full();
        start_dots<T, PANEL, true>(sums, left(slot), first_row, right(slot));
        wait_for_products<1>();
        release_in_pair(previous);
    }
    Barrier{shared_address(&shared.sums_empty)}.wait(parity ^ 1);
    wait_for_products<0>(sums);
    release_in_pair(slot);
    attention::store_fragment<T>(attention::Tile<TILE_ROWS, WIDTH>{shared_address(shared.sums)}, warp * MMA_ROWS, sums);
}

/* No product hides the last tile's finish, so these warps, which are more, do it themselves. */
template <class T> __device__ void multiply(const Params &params, Shared &shared, int warp)
{
    Ring<STAGES> ring(shared.factor_barriers);
    int turn = first_turn();
    for (uint32_t parity = 0;; turn += turn_step(), parity ^= 1) {
        const int cuts = turn < params.order.whole ? 0 : params.order.cuts;
        static_assert(MAX_CUTS == 2);
        if (cuts == 0)
            multiply_tile<T, TILE_WIDTH>(params, shared, ring, warp, parity);
        else if (cuts == 1)
            multiply_tile<T, TILE_WIDTH / 2>(params, shared, ring, warp, parity);
        else
            multiply_tile<T, TILE_WIDTH / 4>(params, shared, ring, warp, parity);
        if (turn + turn_step() >= params.order.count)
            break;
        Barrier{shared_address(&shared.sums_full)}.arrive_if(true);
    }
    __syncwarp();
    Finisher<T>(params.args, params.order.place(turn, rank()), {shared_address(shared.sums)}, warp * MMA_ROWS, MMA_ROWS)
        .run();
}

template <class T> __device__ void finish(const Params &params, Shared &shared, int warp)
{
    constexpr int HEIGHT = divide_up(TILE_ROWS, 2 * FINISHING_WARPS) * 2;
    uint32_t parity = 0;
    for (int turn = first_turn();; turn += turn_step(), parity ^= 1) {
        const Finisher<T> finisher(params.args, params.order.place(turn, rank()), {shared_address(shared.sums)},
                                   warp * HEIGHT, HEIGHT);
        finisher.prefetch_residual();
        if (turn + turn_step() >= params.order.count)
            return;
        Barrier{shared_address(&shared.sums_full)}.wait(parity);
        finisher.run();
        Barrier{shared_address(&shared.sums_empty)}.arrive_if(true);
    }
}

template <class T> __global__ void __launch_bounds__(THREADS, 1) product_kernel(const __grid_constant__ Params params)
{
    extern __shared__ __align__(SWIZZLE_BYTES) char memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int warp = attention::warp_index();
    let_successor_start();
    if (threadIdx.x == 0) {
        prefetch_map(params.left);
        prefetch_map(params.right[0]);
        prefetch_map(params.right[params.order.cuts]);
        Ring(shared.factor_barriers).initialize(PAIR * MULTIPLYING_WARPS);
        Barrier{shared_address(&shared.sums_full)}.initialize(MULTIPLYING_WARPS * WARP);
        Barrier{shared_address(&shared.sums_empty)}.initialize(FINISHING_WARPS * WARP);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); /* both have their barriers */
    wait_for_predecessor();
    if (warp < MULTIPLYING_WARPS)
        multiply<T>(params, shared, warp);
    else if (warp > MULTIPLYING_WARPS)
        finish<T>(params, shared, warp - MULTIPLYING_WARPS - 1);
    else if (lane() == 0)
        produce(params, shared);
}

bool encode(CUtensorMap &map, const Matrix &matrix, int64_t lines, int64_t depth, int tile_rows)
{
    return encode_map(map, matrix.data, {cuuint64_t(depth), cuuint64_t(lines)}, {matrix.stride * sizeof(half)},
                      tile_rows);
}

bool has_aligned_lines(const Matrix &matrix)
{
    return is_aligned(matrix.data) && matrix.stride % VECTOR_LENGTH == 0 && matrix.stride <= INT_MAX;
}

} // namespace
} // namespace kernels::product

using namespace kernels;
using namespace kernels::product;

bool product_sm90_takes(const ProductArgs *args, const KernelStream *stream)
{
    constexpr int64_t LONGEST_SIDE = 1 << 22; /* which keeps the count of tiles within an int */
    return stream->overlap && stream->multiprocessors >= PAIR && args->type != ELEMENT_FLOAT32 && args->batch == 1 &&
           args->scale == 1 && !args->left.transposed && args->right.transposed && has_aligned_lines(args->left) &&
           has_aligned_lines(args->right) && args->columns % VECTOR_LENGTH == 0 && is_aligned(args->bias) &&
           is_aligned(args->residual) && is_aligned(args->output) &&
           std::max({args->rows, args->columns, args->depth}) <= LONGEST_SIDE;
}

/* It saves on what follows the sums. That counts where they are short or gated, and if there are tiles for all,
 * with few of a pair's rows empty. */
bool product_sm90_likely_wins(const ProductArgs *args, const KernelStream *stream)
{
    constexpr int SHORT_DEPTH = 1024, MOST_EMPTY_SHARE = 6;
    const int clusters = stream->multiprocessors / PAIR;
    const int64_t tiled_rows = divide_up<int64_t>(args->rows, PAIR * TILE_ROWS) * PAIR * TILE_ROWS;
    return Order(*args, clusters).whole >= clusters && tiled_rows - args->rows <= tiled_rows / MOST_EMPTY_SHARE &&
           (args->halves || args->depth <= SHORT_DEPTH);
}

cudaError_t product_sm90_run(const ProductArgs *args, const KernelStream *stream)
{
    const int clusters = stream->multiprocessors / PAIR;
    Params params = {{}, {}, *args, Order(*args, clusters), divide_up(int(args->depth), PANEL)};
    bool encoded = encode(params.left, args->left, args->rows, args->depth, TILE_ROWS);
    for (int cuts = 0; cuts <= MAX_CUTS; cuts++)
        encoded &= encode(params.right[cuts], args->right, args->columns * (args->halves ? 2 : 1), args->depth,
                          TILE_WIDTH / PAIR >> cuts);
    if (!encoded)
        return cudaErrorInvalidValue;
    const Grid grid = {PAIR * std::min(params.order.count, clusters), THREADS, sizeof(Shared), PAIR};
    return launch(args->type == ELEMENT_FLOAT16 ? product_kernel<half> : product_kernel<nv_bfloat16>, grid, *stream,
                  params);
}
