/* Adds one gather to the transpose of another in one pass. Each is read along its own lines. */

#include "kernels/common.cuh"

namespace kernels
{
namespace
{

constexpr int SIDE = 64, THREADS = 512, LINE_STEP = THREADS / SIDE, HELD = SIDE / LINE_STEP;
constexpr int DEPTH = 16; /* matrices for each block, which usually share their indices */

struct CrossedParams {
    CrossedArgs args;
    InputFault *fault;
};

/* One thread's elements of a tile: one position in each of HELD lines. Those beyond the edge repeat the last. */
template <class T> struct Picker {
    const PickedLines &lines;
    int first_line, line_count, position;
    int places[HELD];

    __device__ int line(int held) const
    {
        return min(first_line + held * LINE_STEP, line_count - 1);
    }

    __device__ void find_places(const CrossedParams &params, int matrix)
    {
#pragma unroll
        for (int held = 0; held < HELD; held++) {
            const int64_t at = matrix * lines.index_batch_stride + line(held) * lines.index_line_stride + position;
            int64_t index = lines.wide_indices ? static_cast<const int64_t *>(lines.indices)[at]
                                               : static_cast<const int32_t *>(lines.indices)[at];
            if (index < -lines.limit || index >= lines.limit) {
                *params.fault = {params.args.node, index, lines.limit, false};
                index = 0;
            }
            places[held] = int(line(held) * lines.line_stride + (index < 0 ? index + lines.limit : index));
        }
    }

    __device__ void load(int matrix, T (&elements)[HELD]) const
    {
        const T *data = static_cast<const T *>(lines.data) + matrix * lines.batch_stride;
#pragma unroll
        for (int held = 0; held < HELD; held++)
            elements[held] = data[places[held]];
    }
};

template <class T>
__global__ void __launch_bounds__(THREADS, 2) crossed_kernel(const __grid_constant__ CrossedParams params)
{
    __shared__ float turned[2][SIDE][SIDE + 1];
    const CrossedArgs &args = params.args;
    let_successor_start();
    const int across = divide_up(args.columns, SIDE), tiles = across * divide_up(args.rows, SIDE);
    const int top = blockIdx.x % tiles / across * SIDE, left = blockIdx.x % across * SIDE;
    const int first = blockIdx.x / tiles * DEPTH, down = threadIdx.x / SIDE, along = threadIdx.x % SIDE;
    Picker<T> by_rows = {args.by_rows, top + down, args.rows, min(left + along, args.columns - 1)};
    Picker<T> by_columns = {args.by_columns, left + down, args.columns, min(top + along, args.rows - 1)};
    wait_for_predecessor();

    for (int matrix = first; matrix < min(first + DEPTH, args.batch); matrix++) {
        if (matrix == first || args.by_rows.index_batch_stride != 0)
            by_rows.find_places(params, matrix);
        if (matrix == first || args.by_columns.index_batch_stride != 0)
            by_columns.find_places(params, matrix);
        T straight[HELD], crossing[HELD];
        by_columns.load(matrix, crossing);
        by_rows.load(matrix, straight);
        auto &tile = turned[matrix % 2];
#pragma unroll
        for (int held = 0; held < HELD; held++)
            tile[along][down + held * LINE_STEP] = float(crossing[held]) * args.by_columns.factor;
        __syncthreads();
        T *output =
            static_cast<T *>(args.output) + (int64_t(matrix) * args.rows + top + down) * args.columns + left + along;
#pragma unroll
        for (int held = 0; held < HELD; held++, output += LINE_STEP * int64_t(args.columns))
            if (top + down + held * LINE_STEP < args.rows && left + along < args.columns)
                *output = T(fmaf(float(straight[held]), args.by_rows.factor, tile[down + held * LINE_STEP][along]));
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(crossed)
{
    using namespace kernels;
    const int64_t tiles = int64_t(divide_up(args->rows, SIDE)) * divide_up(args->columns, SIDE);
    return with_float_type(args->type, [&](auto element) {
        return launch(crossed_kernel<decltype(element)>, {tiles * divide_up(args->batch, DEPTH), THREADS}, *stream,
                      CrossedParams{*args, stream->fault});
    });
}
