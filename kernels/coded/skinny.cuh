/* What the kernels for a few rows share. A block takes some pairs of tiles for one group of rows. */
#ifndef KERNELS_CODED_SKINNY_CUH
#define KERNELS_CODED_SKINNY_CUH

#include "kernels/coded/multiply.cuh"

namespace kernels::coded
{

/* Among a pair's sums. The columns move from row to row, which spreads a warp's over all banks. */
__device__ inline int place_of_sum(int row, int column)
{
    return row * PAIR_COLUMNS + (column ^ row / 2 % QUAD * HALF_TILE);
}

struct Params {
    LinearArgs args;
    int slices, slice_pairs; /* for each group of rows */
    int slots, sum_rows;
    bool stages;
};

template <class T> struct Rows {
    const T *input;
    const int32_t *picks;
    int first, count, depth, pitch, picks_in_row;

    __device__ int output_row(int row) const
    {
        return picks ? picks[first + row] : first + row;
    }

    __device__ const T *address(int row) const
    {
        return input + int64_t(picks ? picks[first + row] / picks_in_row : first + row) * pitch;
    }
};

template <class T> struct Task {
    int expert, first_pair, pairs;
    Rows<T> rows;

    /* With experts it waits for the routing. An idle block waits too, and so keeps a second block of the next kernel
     * off its multiprocessor. */
    __device__ explicit Task(const Params &params)
    {
        const LinearArgs &args = params.args;
        const int number = blockIdx.x / params.slices;
        first_pair = (blockIdx.x - number * params.slices) * params.slice_pairs;
        pairs = min(params.slice_pairs, pairs_of(args.weight) - first_pair);
        ExpertGroup group = {0, number * args.group_rows, min(args.group_rows, args.rows - number * args.group_rows)};
        if (args.groups || pairs <= 0)
            wait_for_predecessor();
        if (args.groups)
            group = args.groups[number];
        expert = group.expert;
        rows = {static_cast<const T *>(args.input),
                args.picks,
                group.first,
                group.count,
                args.weight.depth,
                args.weight.depth,
                args.picks_in_row};
    }

    __device__ bool is_idle() const
    {
        return pairs <= 0 || rows.count == 0;
    }
};

template <int BANDS> __device__ void share_sums(const float (&own)[2][BANDS][4], int rows, float *sums)
{
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < BANDS * 4; i++) {
        const int row = i / 4 * NARROW_ROWS + lane % QUAD * 2 + i % 2;
#pragma unroll
        for (int side = 0; side < 2; side++)
            if (row < rows)
                sums[place_of_sum(row, side * RECORD_COLUMNS + i % 4 / 2 * HALF_TILE + lane / QUAD)] =
                    own[side][i / 4][i % 4];
    }
}

/* All of LinearArgs' formula but the residual. `activate` is for any activation but SiLU. */
template <class Activate>
__device__ float finish_product(const LinearArgs &args, float gate, float up, Activate activate)
{
    gate = gate > args.limit ? args.limit : gate;
    const float result = args.activation == MAP_SILU ? gate * sigmoid(args.alpha * gate) : activate(gate);
    if (args.weight.parts == 1)
        return result;
    return result * ((fabsf(up) > args.limit ? copysignf(args.limit, up) : up) + args.beta);
}

/* One element of the output: `own` counts the columns of its pair. */
template <class T> struct Result {
    const LinearArgs &args;
    int row, own, column;
    int64_t place; /* -1 if there is no such element */

    __device__ Result(const LinearArgs &args, const Rows<T> &rows, int pair, int item)
        : args(args), row(item / PAIR_COLUMNS * args.weight.parts + (args.weight.parts == 2 && item & RECORD_COLUMNS)),
          own(item & (PAIR_COLUMNS / args.weight.parts - 1)), column(first_column(args.weight, pair, 0) + own),
          place(row < rows.count && column < args.weight.columns
                    ? int64_t(rows.output_row(row)) * args.weight.columns + column
                    : -1)
    {
    }

    __device__ float load(const void *data, int64_t index) const
    {
        return !data || place < 0                    ? 0
               : args.output_type == ELEMENT_FLOAT32 ? static_cast<const float *>(data)[index]
                                                     : float(static_cast<const T *>(data)[index]);
    }

    __device__ float residual() const
    {
        return load(args.residual, place);
    }

    /* From `count` partial sums, each as share_sums leaves them. */
    __device__ void write(int expert, const float *sums, int count, int stride, float residual) const
    {
        if (place < 0)
            return;
        const int parts = args.weight.parts, columns = args.weight.columns;
        float totals[2] = {};
#pragma unroll
        for (int part = 0; part < 2 && part < parts; part++) {
            const float bias = load(args.bias, int64_t(expert * parts + part) * columns + column);
            const float scale = (args.column_scales ? args.column_scales[part * columns + column] : 1) *
                                (args.input_scale ? *args.input_scale : 1);
#pragma unroll 8
            for (int i = 0; i < count; i++)
                totals[part] += sums[i * stride + place_of_sum(row, part * RECORD_COLUMNS + own)];
            totals[part] = totals[part] * scale + bias;
        }
        const float result =
            finish_product(args, totals[0], totals[1], [&](float x) { return activate(args.activation, x); });
        if (args.output_type == ELEMENT_FLOAT32)
            static_cast<float *>(args.output)[place] = result + residual;
        else
            static_cast<T *>(args.output)[place] = T(result + residual);
    }
};

template <class T, int BITS, int SLOTS, class Multiply, int BANDS, class Refill>
__device__ void take_step(const StoredWeight &weight, const Ring<T, BITS, SLOTS> &ring, const Multiply &multiplier,
                          float (&sums)[2][BANDS][4], Refill &refill)
{
    const char *step = ring.oldest();
    const auto first = Codes<T, BITS>::read(weight, step, threadIdx.x % WARP);
    const auto second = Codes<T, BITS>::read(weight, step + weight.record_bytes, threadIdx.x % WARP);
    refill();
    multiplier.add(first, sums[0]);
    multiplier.add(second, sums[1]);
}

/* Whole waves of blocks with at most `most_pairs` each. Many experts' groups are empty, so theirs are only small. */
inline Params share_out(const LinearArgs &args, const KernelStream &stream, int most_pairs, int &groups)
{
    groups = args.groups ? args.group_count : divide_up(args.rows, args.group_rows);
    const int pairs = pairs_of(args.weight), wave = std::max(stream.multiprocessors / groups, 1);
    const int slices = divide_up(divide_up(pairs, most_pairs), wave) * wave, each = divide_up(pairs, slices);
    return {args, groups == 1 ? slices : divide_up(pairs, each), each, 1, std::min(args.rows, args.group_rows), false};
}

inline cudaError_t find_shared_limit(int &bytes)
{
    int device = 0;
    const cudaError_t error = cudaGetDevice(&device);
    return error != cudaSuccess ? error
                                : cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
}

template <class Run> cudaError_t with_format(const StoredWeight &weight, Run run)
{
    if (weight.bits)
        return with_codes(weight, run);
    return with_float_type(weight.type, [&](auto element) { return run(element, std::integral_constant<int, 0>()); });
}

cudaError_t run_wide(const LinearArgs &args, const KernelStream &stream);

bool stream_sm90_takes(const LinearArgs &args, const KernelStream &stream);
cudaError_t run_stream_sm90(const LinearArgs &args, const KernelStream &stream);

} // namespace kernels::coded

#endif
