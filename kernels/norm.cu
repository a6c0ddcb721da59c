/* A sum of rows and its norm in one pass: each row stays in the registers of a warp, or of a block. */

#include "kernels/common.cuh"

namespace kernels
{
namespace
{

constexpr int MAX_THREADS = 1024;
constexpr int MOST_WORDS = 4; /* of a row in each thread */
constexpr int WARP_ROWS = 4;  /* rows in a block, if a warp takes each */
constexpr int FEW_ROWS = 512; /* too few to fill the chip, so that each is spread over as many threads as can be */
constexpr int MOST_SCALARS = NORM_MAX_WIDTH / MAX_THREADS;

struct NormParams {
    NormArgs args;
    int lanes; /* threads for each row */
};

/* One thread's part of a row: HELD units, which are words if the row is aligned and single elements if not. */
template <class T, class Unit, int HELD> struct Row {
    static constexpr int N = sizeof(Unit) / sizeof(T);
    struct Loaded {
        Unit units[HELD];
    };

    float values[HELD][N] = {};
    int units, lane, lanes;

    __device__ bool holds(int held) const
    {
        return lane + held * lanes < units;
    }

    /* Zeros if there is no data. */
    __device__ Loaded fetch(const void *data, int64_t first = 0) const
    {
        Loaded loaded;
#pragma unroll
        for (int held = 0; held < HELD; held++)
            loaded.units[held] =
                data && holds(held)
                    ? reinterpret_cast<const Unit *>(static_cast<const T *>(data) + first)[lane + held * lanes]
                    : Unit{};
        return loaded;
    }

    __device__ Loaded fetch(const NormTerm &term, int64_t row) const
    {
        return fetch(term.data, (term.rows ? term.rows[row] : row) * term.stride);
    }

    /* Sets each value to combine(value, its element in `loaded`). */
    template <class Combine> __device__ void merge(const Loaded &loaded, Combine combine)
    {
#pragma unroll
        for (int held = 0; held < HELD; held++) {
            float elements[N];
            if constexpr (N == 1)
                elements[0] = float(loaded.units[held]);
            else
                unpack<T>(loaded.units[held], elements);
#pragma unroll
            for (int i = 0; i < N; i++)
                values[held][i] = combine(values[held][i], elements[i]);
        }
    }

    template <class Term> __device__ float mean(Term term) const
    {
        float total = 0;
#pragma unroll
        for (int held = 0; held < HELD; held++) {
            float part = 0;
#pragma unroll
            for (const float value : values[held])
                part += term(value);
            total += holds(held) ? part : 0;
        }
        return __fdividef(lanes == WARP ? across_warp(total, Sum()) : across_block(total, Sum()), float(units * N));
    }

    __device__ void store(void *data, int64_t row) const
    {
#pragma unroll
        for (int held = 0; held < HELD; held++)
            if (holds(held))
                store_pack<T>(data, row * units + lane + held * lanes, values[held]);
    }
};

template <class T> __device__ void prefetch_vector(const void *vector, int width)
{
    const int element = threadIdx.x * (CACHE_LINE / sizeof(T));
    if (vector && element < width)
        prefetch(static_cast<const T *>(vector) + element);
}

/* Each block asks for an equal part. */
__device__ void fetch_ahead(const Ahead &ahead)
{
    const unsigned lines = ahead.bytes / CACHE_LINE, part = divide_up(lines, gridDim.x), first = blockIdx.x * part;
    if (first < lines)
        prefetch_bytes(static_cast<const char *>(ahead.data) + first * CACHE_LINE,
                       min(part, lines - first) * CACHE_LINE);
}

template <class T, class Unit, int HELD> __global__ void __launch_bounds__(MAX_THREADS) norm_kernel(NormParams params)
{
    const NormArgs &args = params.args;
    let_successor_start();
    if (blockIdx.x == 0) {
        prefetch_vector<T>(args.bias, args.width);
        prefetch_vector<T>(args.scale, args.width);
        prefetch_vector<T>(args.shift, args.width);
    }
    if (args.ahead[0].data && threadIdx.x == 0)
        for (const Ahead &ahead : args.ahead)
            fetch_ahead(ahead);
    Row<T, Unit, HELD> row;
    row.units = args.width / row.N;
    row.lanes = params.lanes;
    row.lane = params.lanes == WARP ? threadIdx.x % WARP : threadIdx.x;
    const int turn = params.lanes == WARP ? blockIdx.x * WARP_ROWS + threadIdx.x / WARP : blockIdx.x;
    /* The last rows were written last, and are the likeliest to be in L2 still. */
    const int index = args.rows - 1 - turn;
    wait_for_predecessor();
    if (turn >= args.rows)
        return;

    /* Where registers allow, all loads start together, so that a row waits for memory only once. */
    const auto first = row.fetch(args.terms[0], index), second = row.fetch(args.terms[1], index);
    auto scale = first, shift = first, bias = first;
    if constexpr (HELD == 1) {
        bias = row.fetch(args.bias);
        scale = row.fetch(args.scale);
        shift = row.fetch(args.shift);
    }
    row.merge(first, [](float, float x) { return x; });
    if (args.terms[1].data)
        row.merge(second, Sum());
    if (args.terms[2].data)
        row.merge(row.fetch(args.terms[2], index), Sum());
    if (args.bias)
        row.merge(HELD == 1 ? bias : row.fetch(args.bias), Sum());
    if (args.sum)
        row.store(args.sum, index);

    const float centre = args.centred ? row.mean([](float x) { return x; }) : 0;
    const float factor = rsqrtf(row.mean([=](float x) { return (x - centre) * (x - centre); }) + args.epsilon);
    row.merge(HELD == 1 ? scale : row.fetch(args.scale), [=](float x, float by) { return (x - centre) * factor * by; });
    if (args.shift)
        row.merge(HELD == 1 ? shift : row.fetch(args.shift), Sum());
    row.store(args.output, index);
}

template <class T> bool moves_in_words(const NormArgs &args)
{
    bool aligned = is_aligned(args.bias) && is_aligned(args.scale) && is_aligned(args.shift) &&
                   is_aligned(args.output) && is_aligned(args.sum);
    for (const NormTerm &term : args.terms)
        aligned &= is_aligned(term.data) && term.stride % PER_WORD<T> == 0;
    return aligned && args.width % PER_WORD<T> == 0;
}

cudaError_t launch_rows(void (*kernel)(NormParams), const NormArgs &args, int lanes, const KernelStream &stream)
{
    const Grid grid = lanes == WARP ? Grid{divide_up(args.rows, WARP_ROWS), WARP_ROWS * WARP} : Grid{args.rows, lanes};
    return launch(kernel, grid, stream, NormParams{args, lanes});
}

int lanes_for(int units, int held)
{
    return std::min(divide_up(units, held * WARP) * WARP, MAX_THREADS);
}

template <class T> cudaError_t launch_norm(const NormArgs &args, const KernelStream &stream)
{
    static_assert(NORM_MAX_TERMS == 3 && NORM_MAX_WIDTH <= MAX_THREADS * MOST_WORDS * PER_WORD<T>);
    if (!moves_in_words<T>(args))
        return launch_rows(norm_kernel<T, T, MOST_SCALARS>, args, lanes_for(args.width, MOST_SCALARS), stream);
    void (*const by_words[MOST_WORDS])(NormParams) = {norm_kernel<T, Word, 1>, norm_kernel<T, Word, 2>,
                                                      norm_kernel<T, Word, 3>, norm_kernel<T, Word, 4>};
    const int words = args.width / PER_WORD<T>, lanes = lanes_for(words, args.rows <= FEW_ROWS ? 1 : MOST_WORDS);
    return launch_rows(by_words[divide_up(words, lanes) - 1], args, lanes, stream);
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(norm)
{
    return kernels::with_float_type(
        args->type, [&](auto element) { return kernels::launch_norm<decltype(element)>(*args, *stream); });
}
