/* A sum of rows and its norm in one pass: each row stays in the registers of a warp, or of a block if it is wide. */

#include "kernels/common.cuh"

namespace kernels
{
namespace
{

constexpr int HELD = 32; /* elements in each thread */
constexpr int MAX_THREADS = NORM_MAX_WIDTH / HELD;
constexpr int WARP_ROWS = 4; /* rows in a block, if a warp takes each */

struct NormParams {
    NormArgs args;
    int lanes; /* threads for each row */
};

template <class T, int N> struct Row {
    static constexpr int PACKS = HELD / N;
    float values[PACKS][N] = {};
    int packs, lane, lanes;

    /* Calls `visit(values, index)` for each pack that this thread holds. */
    template <class Visit> __device__ void each_pack(Visit visit)
    {
#pragma unroll
        for (int held = 0; held < PACKS; held++)
            if (lane + held * lanes < packs)
                visit(values[held], lane + held * lanes);
    }

    /* Sets each value to combine(value, the element of this row of `data`). All loads start before the first use. */
    template <class Combine> __device__ void merge(const void *data, int64_t row, Combine combine)
    {
        if (!data)
            return;
        Pack<T, N> loaded[PACKS];
#pragma unroll
        for (int held = 0; held < PACKS; held++)
            loaded[held] = load_pack<T, N>(data, row * packs + min(lane + held * lanes, packs - 1));
#pragma unroll
        for (int held = 0; held < PACKS; held++)
#pragma unroll
            for (int i = 0; i < N; i++)
                values[held][i] = combine(values[held][i], float(loaded[held].items[i]));
    }

    template <class Term> __device__ float mean(Term term)
    {
        float total = 0;
        each_pack([&](const float(&pack)[N], int) {
#pragma unroll
            for (int i = 0; i < N; i++)
                total += term(pack[i]);
        });
        return (lanes == WARP ? across_warp(total, Sum()) : across_block(total, Sum())) / float(packs * N);
    }

    __device__ void store(void *data, int64_t row)
    {
        each_pack([&](const float(&pack)[N], int index) { store_pack<T>(data, row * packs + index, pack); });
    }
};

template <class T> __device__ void prefetch_vector(const void *vector, int width)
{
    const int element = threadIdx.x * (CACHE_LINE / sizeof(T));
    if (vector && element < width)
        prefetch(static_cast<const T *>(vector) + element);
}

template <class T, int N> __global__ void __launch_bounds__(MAX_THREADS) norm_kernel(NormParams params)
{
    const NormArgs &args = params.args;
    let_successor_start();
    if (blockIdx.x == 0) {
        prefetch_vector<T>(args.bias, args.width);
        prefetch_vector<T>(args.scale, args.width);
        prefetch_vector<T>(args.shift, args.width);
    }
    wait_for_predecessor();
    const int64_t index = params.lanes == WARP ? int64_t(blockIdx.x) * WARP_ROWS + threadIdx.x / WARP : blockIdx.x;
    if (index >= args.rows)
        return;

    Row<T, N> row;
    row.packs = args.width / N;
    row.lanes = params.lanes;
    row.lane = threadIdx.x % params.lanes;
#pragma unroll
    for (const NormTerm &term : args.terms)
        row.merge(term.data, term.rows ? term.rows[index] : index, Sum());
    row.merge(args.bias, 0, Sum());
    if (args.sum)
        row.store(args.sum, index);

    const float centre = args.centred ? row.mean([](float x) { return x; }) : 0;
    const float factor = rsqrtf(row.mean([=](float x) { return (x - centre) * (x - centre); }) + args.epsilon);
    row.merge(args.scale, 0, [=](float x, float scale) { return (x - centre) * factor * scale; });
    row.merge(args.shift, 0, Sum());
    row.store(args.output, index);
}

bool moves_in_vectors(const NormArgs &args)
{
    bool aligned = is_aligned(args.bias) && is_aligned(args.scale) && is_aligned(args.shift) &&
                   is_aligned(args.output) && is_aligned(args.sum);
    for (const NormTerm &term : args.terms)
        aligned &= is_aligned(term.data);
    return aligned && args.width % VECTOR_LENGTH == 0;
}

} // namespace
} // namespace kernels

cudaError_t norm_run(const NormArgs *args, const KernelStream *stream)
{
    using namespace kernels;
    const NormParams params = {*args, divide_up(args->width, HELD * WARP) * WARP};
    const Grid grid = params.lanes == WARP ? Grid{divide_up(args->rows, WARP_ROWS), WARP_ROWS * WARP}
                                           : Grid{args->rows, params.lanes};
    return with_float_type(args->type, [&](auto element) {
        using T = decltype(element);
        return launch(moves_in_vectors(*args) ? norm_kernel<T, VECTOR_LENGTH> : norm_kernel<T, 1>, grid, *stream,
                      params);
    });
}
