/*
 * A few rows times a weight, at the speed of memory. Each block takes a range of columns, cut into pieces that its
 * warps stream in turn. A block fills only a third of a multiprocessor and two run on each, so the next kernel's
 * blocks start beside them and have their first pieces in flight before this one ends: memory never idles between.
 */

#include "kernels/common.cuh"

#if __CUDA_ARCH__ >= 800
#include "kernels/attention/mma.cuh"
#endif

namespace kernels
{
namespace
{

constexpr int WARPS = BLOCK / WARP;
constexpr int BLOCKS_PER_MULTIPROCESSOR = 2;
constexpr int RESIDENT_BLOCKS = 3; /* with 4, registers spill and the kernel takes half as long again */
constexpr int LOADS = 8;           /* words that each lane has in flight */
constexpr int PIECE_WORDS = WARP * LOADS;
constexpr int PREFETCHED_PIECES = 1;   /* more for each warp, into L2 */
constexpr int MAX_PARTIAL_SUMS = 1920; /* in a block; with the input, within 48 KiB */

static_assert(LOADS * sizeof(Word) == CACHE_LINE, "a lane prefetches one line of each piece");

template <class T> __host__ __device__ int words_per_line(const MatvecArgs &args)
{
    return args.depth / PER_WORD<T>;
}

/* Weights are read once, so they bypass L1. Being volatile keeps the first loads ahead of the wait. */
__device__ Word load_streaming(const Word *address)
{
#ifdef __CUDA_ARCH__
    Word word;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(address));
    return word;
#else
    return *address;
#endif
}

/* A block's share of the weight. Its lines are each column's, with the up projection's after the gate's. */
struct Share {
    const Word *weight;
    int columns, first_column, column_count;
    int words, pieces_in_line, parts, piece_count;

    /* The first `extra` blocks take one column more. */
    __device__ Share(const MatvecArgs &args, int words_in_line)
        : weight(static_cast<const Word *>(args.weight)), columns(args.columns), words(words_in_line),
          pieces_in_line(divide_up(words, PIECE_WORDS)), parts(args.gated ? 2 : 1)
    {
        const unsigned each = unsigned(columns) / gridDim.x, extra = unsigned(columns) - each * gridDim.x;
        first_column = int(blockIdx.x * each + min(blockIdx.x, extra));
        column_count = int(each + (blockIdx.x < extra));
        piece_count = column_count * parts * pieces_in_line;
    }

    /* The line that a piece lies in, and its first word there. Past the last piece, that is the line's end. */
    __device__ const Word *locate(int piece, int &first_word) const
    {
        const int line = int(unsigned(piece) / unsigned(pieces_in_line));
        first_word = piece < piece_count ? (piece - line * pieces_in_line) * PIECE_WORDS : words;
        return weight + int64_t((line & (parts - 1)) * columns + first_column + (line >> (parts - 1))) * words;
    }

    /* Returns the place in the line of this lane's first word. */
    __device__ int load(int piece, Word (&loaded)[LOADS]) const
    {
        int first;
        const Word *line = locate(piece, first);
        first += threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            loaded[i] = first + i * WARP < words ? load_streaming(line + first + i * WARP) : Word{};
        return first;
    }

    __device__ void prefetch_piece(int piece) const
    {
        int first;
        const Word *line = locate(piece, first);
        first += threadIdx.x % WARP * LOADS;
        if (first < words)
            prefetch(line + first);
    }
};

/* Copies one row into shared memory. With a norm, `staged` holds its scale already. */
template <class T> __device__ void stage_row(const MatvecArgs &args, int row, Word *staged)
{
    const int words = words_per_line<T>(args);
    const Word *input = static_cast<const Word *>(args.input) + row * words;
    if (!args.norm_scale) {
#pragma unroll 4
        for (int index = threadIdx.x; index < words; index += BLOCK)
            staged[index] = input[index];
        return;
    }
    float squares = 0, values[PER_WORD<T>];
#pragma unroll 2
    for (int index = threadIdx.x; index < words; index += BLOCK) {
        unpack<T>(Word(input[index]), values);
#pragma unroll
        for (const float value : values)
            squares += value * value;
    }
    const float factor = rsqrtf(across_block(squares, Sum()) / float(args.depth) + args.epsilon);
#pragma unroll 1
    for (int index = threadIdx.x; index < words; index += BLOCK) {
        float scales[PER_WORD<T>];
        unpack<T>(Word(input[index]), values);
        unpack<T>(Word(staged[index]), scales);
#pragma unroll
        for (int i = 0; i < PER_WORD<T>; i++)
            values[i] *= factor * scales[i];
        store_pack<T>(staged, index, values);
    }
}

/* One lane's part of a warp's dot product. */
template <class T> struct ScalarDot {
    float sum = 0;

    __device__ void add(const Word &weight, const Word &input)
    {
        float weights[PER_WORD<T>], inputs[PER_WORD<T>];
        unpack<T>(weight, weights);
        unpack<T>(input, inputs);
#pragma unroll
        for (int i = 0; i < PER_WORD<T>; i++)
            sum += weights[i] * inputs[i];
    }

    __device__ float part() const
    {
        return sum;
    }
};

#if __CUDA_ARCH__ >= 800
/*
 * The same in a tenth of the instructions. Four lanes' words form two rows of a tensor core's left matrix, and their
 * inputs a column of the right one, so the sums appear on the diagonals of the results. The rest is thrown away.
 */
template <class T> struct TensorDot {
    float upper[4] = {}, lower[4] = {};

    __device__ void add(const Word &weight, const Word &input)
    {
        const uint32_t left[] = {weight.x, weight.y, weight.z, weight.w};
        attention::multiply_add<T>(upper, left, input.x, input.z);
        attention::multiply_add<T>(lower, left, input.y, input.w);
    }

    __device__ float part() const
    {
        constexpr int QUAD = 4;
        const int lane = threadIdx.x % WARP, row = lane / QUAD;
        return lane % QUAD != row / 2 ? 0 : row % 2 ? upper[1] + lower[3] : upper[0] + lower[2];
    }
};

template <class T> using Dot = std::conditional_t<std::is_same_v<T, float>, ScalarDot<T>, TensorDot<T>>;
#else
template <class T> using Dot = ScalarDot<T>;
#endif

template <class T, int ROWS>
__device__ void multiply_piece(const Word (&loaded)[LOADS], const Word *staged, int first, int words,
                               Dot<T> (&dots)[ROWS])
{
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            Word input = {};
            if (first + i * WARP < words)
                input = staged[row * words + first + i * WARP];
            dots[row].add(loaded[i], input);
        }
    }
}

/* An item is one row of one of the block's columns. */
template <class T, int ROWS> __device__ int64_t place_of(const Share &share, int item)
{
    return int64_t(item % ROWS) * share.columns + share.first_column + item / ROWS;
}

template <class T, int ROWS> __device__ T load_residual(const MatvecArgs &args, const Share &share, int item)
{
    const bool exists = args.residual && item < share.column_count * ROWS;
    return exists ? static_cast<const T *>(args.residual)[place_of<T, ROWS>(share, item)] : T(0.0F);
}

template <class T, int ROWS>
__device__ float finish_item(const MatvecArgs &args, const Share &share, const float *partial_sums, int item)
{
    const int column = item / ROWS;
    const auto total = [&](int part) {
        const T *bias = static_cast<const T *>(args.bias);
        float sum = bias ? float(bias[part * share.columns + share.first_column + column]) : 0;
        const int first = (column * share.parts + part) * share.pieces_in_line;
#pragma unroll 1
        for (int piece = first; piece < first + share.pieces_in_line; piece++)
            sum += partial_sums[piece * ROWS + item % ROWS];
        return sum;
    };
    const float activated = activate(args.activation, total(0));
    return args.gated ? activated * total(1) : activated;
}

template <class T, int ROWS>
__global__ void __launch_bounds__(BLOCK, ROWS == 1 ? RESIDENT_BLOCKS : BLOCKS_PER_MULTIPROCESSOR)
    matvec_kernel(MatvecArgs args)
{
    extern __shared__ uint4 shared[];
    const Share share(args, words_per_line<T>(args));
    Word *staged = shared;
    float *partial_sums = reinterpret_cast<float *>(staged + ROWS * share.words);
    const int warp = threadIdx.x / WARP;

    let_successor_start();
#pragma unroll 1
    for (int index = threadIdx.x; args.norm_scale && index < share.words; index += BLOCK)
        for (int row = 0; row < ROWS; row++)
            staged[row * share.words + index] = static_cast<const Word *>(args.norm_scale)[index];
    Word loaded[LOADS];
    int first = share.load(warp, loaded);
    for (int ahead = 1; ahead <= PREFETCHED_PIECES; ahead++)
        share.prefetch_piece(warp + ahead * WARPS);
    wait_for_predecessor();

    T residual = load_residual<T, ROWS>(args, share, threadIdx.x);
    for (int row = 0; row < ROWS; row++)
        stage_row<T>(args, row, staged + row * share.words);
    __syncthreads();

#pragma unroll 1
    for (int piece = warp; piece < share.piece_count; piece += WARPS) {
        Dot<T> dots[ROWS];
        multiply_piece<T>(loaded, staged, first, share.words, dots);
        first = share.load(piece + WARPS, loaded);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float sum = across_warp(dots[row].part(), Sum());
            if (threadIdx.x % WARP == 0)
                partial_sums[piece * ROWS + row] = sum;
        }
    }
    __syncthreads();

#pragma unroll 1
    for (int item = threadIdx.x; item < share.column_count * ROWS; item += BLOCK) {
        const float result = finish_item<T, ROWS>(args, share, partial_sums, item) + float(residual);
        static_cast<T *>(args.output)[place_of<T, ROWS>(share, item)] = T(result);
        residual = load_residual<T, ROWS>(args, share, item + BLOCK);
    }
}

template <class T> cudaError_t launch_matvec(const MatvecArgs &args, const KernelStream &stream)
{
    static_assert(MATVEC_MAX_ROWS == 4);
    void (*const by_rows[])(MatvecArgs) = {matvec_kernel<T, 1>, matvec_kernel<T, 2>, matvec_kernel<T, 3>,
                                           matvec_kernel<T, 4>};
    const int sums_per_column = args.rows * (args.gated ? 2 : 1) * divide_up(words_per_line<T>(args), PIECE_WORDS);
    const int wave = BLOCKS_PER_MULTIPROCESSOR * stream.multiprocessors;
    const int waves = divide_up(divide_up(args.columns, MAX_PARTIAL_SUMS / sums_per_column), wave);
    const int blocks = std::min(waves * wave, args.columns);
    const size_t shared_bytes =
        args.rows * args.depth * sizeof(T) + divide_up(args.columns, blocks) * sums_per_column * sizeof(float);
    return launch(by_rows[args.rows - 1], {blocks, BLOCK, shared_bytes}, stream, args);
}

} // namespace
} // namespace kernels

cudaError_t matvec_run(const MatvecArgs *args, const KernelStream *stream)
{
    return kernels::with_float_type(
        args->type, [&](auto element) { return kernels::launch_matvec<decltype(element)>(*args, *stream); });
}
