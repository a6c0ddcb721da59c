/* Turns a tile's sums into results, a vector of columns at a time. */
#ifndef KERNELS_CODED_TILED_RESULTS_CUH
#define KERNELS_CODED_TILED_RESULTS_CUH

#include "kernels/coded/tiled_plan.cuh"

namespace kernels::coded::tiled
{

using Floats = Pack<float>;

/* One vector of a pair's output columns, in any row of its group. */
template <class T> class Columns
{
  public:
    __device__ Columns(const LinearArgs &args, const ExpertGroup &group, int pair, int vector)
        : args(args), group(group), column(first_column(args.weight, pair, 0) + vector * VECTOR_LENGTH)
    {
    }

    __device__ bool has(int row) const
    {
        return row < group.count && column < args.weight.columns;
    }

    __device__ void prefetch_residual(int row) const
    {
        if (args.residual && has(row))
            prefetch(static_cast<const char *>(args.residual) + dense_place(row) * sizeof(T) * (1 + is_wide()));
    }

    /* One of float32 is left to `write`. */
    __device__ Word early_residual(int row) const
    {
        return args.residual && !is_wide() && has(row)
                   ? *reinterpret_cast<const Word *>(static_cast<const T *>(args.residual) + dense_place(row))
                   : Word{};
    }

    __device__ void write(int row, Floats gate, Floats up, const Word &residual) const
    {
        float(&results)[VECTOR_LENGTH] = gate.items;
        if (args.bias || args.column_scales) {
            adjust(gate, 0);
            if (args.weight.parts == 2)
                adjust(up, 1);
        }
        const auto finish = [&](MapOperation activation) {
#pragma unroll
            for (int i = 0; i < VECTOR_LENGTH; i++)
                results[i] =
                    finish_product(args, results[i], up.items[i], [=](float x) { return activate(activation, x); });
        };
        /* Each call has one case of the activation's switch, which lets the elements overlap. */
        if (args.activation == MAP_SILU)
            finish(MAP_IDENTITY);
        else if (args.activation == MAP_GELU_TANH)
            finish(MAP_GELU_TANH);
        else if (args.activation == MAP_GELU)
            finish(MAP_GELU);
        else if (args.activation == MAP_RELU)
            finish(MAP_RELU);
        else if (args.weight.parts == 2 || args.limit < INFINITY)
            finish(MAP_IDENTITY);
        if (args.residual) {
            Floats addends;
            unpack<T>(residual, addends.items);
            add(gate, is_wide() ? load(args.residual, dense_place(row)) : addends);
        }
        const int64_t place =
            args.picks ? int64_t(args.picks[group.first + row]) * args.weight.columns + column : dense_place(row);
        if (is_wide())
            store_pack<float>(static_cast<float *>(args.output) + place, 0, results);
        else
            store_pack<T>(static_cast<T *>(args.output) + place, 0, results);
    }

    static __device__ void add(Floats &sums, const Floats &addends)
    {
#pragma unroll
        for (int i = 0; i < VECTOR_LENGTH; i++)
            sums.items[i] += addends.items[i];
    }

  private:
    const LinearArgs &args;
    ExpertGroup group;
    int column;

    __device__ bool is_wide() const
    {
        return args.output_type == ELEMENT_FLOAT32;
    }

    __device__ int64_t dense_place(int row) const
    {
        return int64_t(group.first + row) * args.weight.columns + column;
    }

    __device__ Floats load(const void *data, int64_t place) const
    {
        if (is_wide())
            return *reinterpret_cast<const Floats *>(static_cast<const float *>(data) + place);
        Floats floats;
        unpack<T>(*reinterpret_cast<const Word *>(static_cast<const T *>(data) + place), floats.items);
        return floats;
    }

    __device__ void adjust(Floats &sums, int part) const
    {
        const int own = kept(part * args.weight.columns + column);
        if (args.column_scales) {
            const Floats scales = *reinterpret_cast<const Floats *>(args.column_scales + own);
            const float common = args.input_scale ? *args.input_scale : 1;
#pragma unroll
            for (int i = 0; i < VECTOR_LENGTH; i++)
                sums.items[i] *= scales.items[i] * common;
        }
        if (args.bias)
            add(sums, load(args.bias, int64_t(group.expert) * args.weight.parts * args.weight.columns + own));
    }
};

template <int COUNT, int BANDS>
__device__ void stage_piece(const float (&sums)[2][BANDS][4], int first_band, float *staged)
{
    const unsigned lane = kept(attention::lane());
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float *own = staged + place_of_sum(lane % QUAD * 2, i * HALF_TILE + lane / QUAD);
#pragma unroll
        for (int row = 0; row < 2 * COUNT; row++)
            own[(row / 2 * NARROW_ROWS + row % 2) * PAIR_COLUMNS] =
                sums[i / 2][first_band + row / 2][i % 2 * 2 + row % 2];
    }
}

/* A warp's sums have the columns across its lanes, so they pass through shared memory, PIECE rows at a time. */
template <class T, int PIECE, int BANDS>
__device__ void write_pair(const LinearArgs &args, const Share &share, int warp, const float (&sums)[2][BANDS][4],
                           float *staged)
{
    constexpr int TURNS = PIECE / NARROW_ROWS;
    const int lane = kept(attention::lane()), parts = share.partials ? 1 : args.weight.parts;
    const int vector = lane % QUAD & (QUAD / parts - 1), first_row = lane * parts / QUAD, step = NARROW_ROWS * parts;
    const Columns<T> columns(args, share.group, share.first_pair + warp, vector);
#pragma unroll 1
    for (int top = 0; top < share.group.count; top += PIECE) {
        Word residuals[TURNS];
#pragma unroll
        for (int i = 0; i < TURNS; i++)
            residuals[i] = share.partials ? Word{} : columns.early_residual(top + first_row + i * step);
        __syncwarp();
#pragma unroll
        for (int band = 0; band < BANDS; band += TURNS)
            if (band * NARROW_ROWS == top)
                stage_piece<TURNS>(sums, band, staged);
        __syncwarp();
#pragma unroll 1
        for (int row = first_row; row < PIECE && top + row < share.group.count; row += step) {
            const auto at = [&](int column) {
                return *reinterpret_cast<const Floats *>(staged + place_of_sum(row, column + vector * VECTOR_LENGTH));
            };
            if (share.partials)
                reinterpret_cast<Floats *>(share.partials + (top + row) * TILE_WIDTH + warp * PAIR_COLUMNS)[vector] =
                    at(0);
            else if (columns.has(top + row))
                columns.write(top + row, at(0), parts == 2 ? at(RECORD_COLUMNS) : Floats{}, residuals[0]);
#pragma unroll
            for (int i = 1; i < TURNS; i++)
                residuals[i - 1] = residuals[i];
        }
    }
}

constexpr int JOIN_ROWS = 4;

/* Adds up the parts of the tiles that were split. The grid is (tiles, their rows), with a warp for each row. */
template <class T> __global__ void __launch_bounds__(JOIN_ROWS *WARP) join_kernel(const __grid_constant__ Params params)
{
    static_assert(TILE_WIDTH == WARP * VECTOR_LENGTH);
    const Plan &plan = params.plan;
    let_successor_start();
    const Share share(params, plan.whole + blockIdx.x * plan.splits);
    const int lane = attention::lane(), row = blockIdx.y * JOIN_ROWS + threadIdx.x / WARP;
    const Columns<T> columns(params.args, share.group, share.first_pair + lane / QUAD, lane % QUAD);
    const bool writes = columns.has(row) && lane % QUAD < QUAD / params.args.weight.parts;
    wait_for_predecessor();
    const Word residual = writes ? columns.early_residual(row) : Word{};
    Floats sums = {}, up;
#pragma unroll 8
    for (int part = 0; part < (row < share.group.count ? plan.splits : 0); part++)
        columns.add(sums,
                    reinterpret_cast<const Floats *>(share.partials + (part * plan.rows + row) * TILE_WIDTH)[lane]);
#pragma unroll
    for (int i = 0; i < VECTOR_LENGTH; i++)
        up.items[i] = __shfl_down_sync(ALL_LANES, sums.items[i], QUAD / 2);
    if (writes)
        columns.write(row, sums, up, residual);
}

} // namespace kernels::coded::tiled

#endif
