/* What the two matrix-vector kernels share. Each block takes a range of columns, cut into pieces for its warps. */
#ifndef KERNELS_MATVEC_CUH
#define KERNELS_MATVEC_CUH

#include "kernels/common.cuh"

#if __CUDA_ARCH__ >= 800
#include "kernels/attention/mma.cuh"
#endif

namespace kernels::matvec
{

constexpr int WARPS = BLOCK / WARP;
constexpr int LOADS = 8; /* words of a piece for each lane */
constexpr int PIECE_WORDS = WARP * LOADS;

template <class T> __host__ __device__ int words_per_line(const MatvecArgs &args)
{
    return args.depth / PER_WORD<T>;
}

/* Whole waves of blocks, enough of them that each has at most `most_sums` partial sums. */
template <class T> int block_count(const MatvecArgs &args, int wave, int most_sums)
{
    const int sums_per_column = args.rows * (args.gated ? 2 : 1) * divide_up(words_per_line<T>(args), PIECE_WORDS);
    return std::min(divide_up(divide_up(args.columns, most_sums / sums_per_column), wave) * wave, args.columns);
}

/* The `piece_count` of the largest share. */
template <class T> int most_pieces(const MatvecArgs &args, int blocks, int alignment = 1)
{
    const int in_part = divide_up(args.columns, blocks) * divide_up(words_per_line<T>(args), PIECE_WORDS);
    return (args.gated ? 2 : 1) * divide_up(in_part, alignment) * alignment;
}

/* A block's share of the weight. Its parts are the gate's lines and the up projection's; a plain weight has one. */
struct Share {
    const Word *weight;
    int columns, first_column, column_count;
    int words, pieces_in_line, parts;
    int pieces_in_part, part_stride, piece_count;

    /* The first `extra` blocks take one column more. Each part starts at a multiple of `alignment` pieces. */
    __device__ Share(const MatvecArgs &args, int words_in_line, int alignment = 1)
        : weight(static_cast<const Word *>(args.weight)), columns(args.columns), words(words_in_line),
          pieces_in_line(divide_up(words, PIECE_WORDS)), parts(args.gated ? 2 : 1)
    {
        const unsigned each = unsigned(columns) / gridDim.x, extra = unsigned(columns) - each * gridDim.x;
        first_column = int(blockIdx.x * each + min(blockIdx.x, extra));
        column_count = int(each + (blockIdx.x < extra));
        pieces_in_part = column_count * pieces_in_line;
        part_stride = divide_up(pieces_in_part, alignment) * alignment;
        piece_count = parts * part_stride;
    }

    __device__ const Word *line_at(int part, int line) const
    {
        return weight + int64_t(part * columns + first_column + line) * words;
    }
};

template <int ROWS> __device__ void stage_scale(const MatvecArgs &args, int words, Word *staged)
{
#pragma unroll 1
    for (int index = threadIdx.x; args.norm_scale && index < words; index += BLOCK)
        for (int row = 0; row < ROWS; row++)
            staged[row * words + index] = static_cast<const Word *>(args.norm_scale)[index];
}

/* Copies one row into shared memory. With a norm, `staged` holds its scale already. */
template <class T, class Total> __device__ void stage_row(const MatvecArgs &args, int row, Word *staged, Total total)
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
    const float factor = rsqrtf(total(squares) / float(args.depth) + args.epsilon);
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
        const int first = part * share.part_stride + column * share.pieces_in_line;
#pragma unroll 1
        for (int piece = first; piece < first + share.pieces_in_line; piece++)
            sum += partial_sums[piece * ROWS + item % ROWS];
        return sum;
    };
    const float activated = activate(args.activation, total(0));
    return args.gated ? activated * total(1) : activated;
}

template <int ROWS, class T> __device__ void store_sums(const Dot<T> (&dots)[ROWS], float *sums)
{
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const float sum = across_warp(dots[row].part(), Sum());
        if (threadIdx.x % WARP == 0)
            sums[row] = sum;
    }
}

/* `residual` is that of this thread's first item, loaded long before. */
template <class T, int ROWS>
__device__ void write_items(const MatvecArgs &args, const Share &share, const float *partial_sums, T residual)
{
#pragma unroll 1
    for (int item = threadIdx.x; item < share.column_count * ROWS; item += BLOCK) {
        const float result = finish_item<T, ROWS>(args, share, partial_sums, item) + float(residual);
        static_cast<T *>(args.output)[place_of<T, ROWS>(share, item)] = T(result);
        residual = load_residual<T, ROWS>(args, share, item + BLOCK);
    }
}

bool sm90_takes(const MatvecArgs &args, const KernelStream &stream);
cudaError_t run_sm90(const MatvecArgs &args, const KernelStream &stream);

} // namespace kernels::matvec

#endif
