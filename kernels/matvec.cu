/*
 * A few rows times a weight, at the speed of memory. Each block takes a range of columns, cut into pieces that its
 * warps stream in turn. A block fills only a quarter of a multiprocessor and two run on each, so the next kernel's
 * blocks start beside them and have their first pieces in flight before this one ends: memory never idles between.
 */

#include "kernels/common.cuh"

namespace kernels
{
namespace
{

constexpr int WARPS = BLOCK / WARP;
constexpr int BLOCKS_PER_MULTIPROCESSOR = 2;
constexpr int PIECE_BYTES = WARP * CACHE_LINE; /* what a warp has in flight */
constexpr int PREFETCHED_PIECES = 1;           /* more for each warp, into L2 */
constexpr int MAX_PARTIAL_SUMS = 1920;         /* in a block; with the input, within 48 KiB */

template <class T> constexpr int LOADS = CACHE_LINE / sizeof(Pack<T>);

template <class T> __host__ __device__ int pieces_per_line(const MatvecArgs &args)
{
    return divide_up<int>(args.depth * sizeof(T), PIECE_BYTES);
}

/* Weights are read once, so they bypass L1. Being volatile keeps the first loads ahead of the wait. */
template <class T> __device__ Pack<T> load_streaming(const Pack<T> *address)
{
    uint4 words[sizeof(Pack<T>) / sizeof(uint4)];
    const uint4 *source = reinterpret_cast<const uint4 *>(address);
    for (uint4 &word : words) {
#ifdef __CUDA_ARCH__
        asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                     : "l"(source++));
#else
        word = *source++;
#endif
    }
    Pack<T> pack;
    memcpy(static_cast<void *>(&pack), words, sizeof pack);
    return pack;
}

/* A block's share of the weight. Its lines are each column's, with the up projection's after the gate's. */
template <class T> struct Share {
    const Pack<T> *weight;
    int columns, first_column, column_count;
    int packs, pieces_in_line, parts, piece_count;

    __device__ explicit Share(const MatvecArgs &args)
        : weight(static_cast<const Pack<T> *>(args.weight)), columns(args.columns),
          first_column(int(int64_t(columns) * blockIdx.x / gridDim.x)),
          column_count(int(int64_t(columns) * (blockIdx.x + 1) / gridDim.x) - first_column),
          packs(args.depth / VECTOR_LENGTH), pieces_in_line(pieces_per_line<T>(args)), parts(args.gated ? 2 : 1),
          piece_count(column_count * parts * pieces_in_line)
    {
    }

    __device__ int first_pack(int piece) const
    {
        return piece % pieces_in_line * WARP * LOADS<T>;
    }

    __device__ const Pack<T> *line_of(int piece) const
    {
        const int line = piece / pieces_in_line, part = line & (parts - 1), column = line >> (parts - 1);
        return weight + int64_t(part * columns + first_column + column) * packs;
    }

    __device__ void load(int piece, Pack<T> (&loaded)[LOADS<T>]) const
    {
        if (piece >= piece_count)
            return;
        const int first = first_pack(piece) + threadIdx.x % WARP;
        const Pack<T> *line = line_of(piece);
#pragma unroll
        for (int i = 0; i < LOADS<T>; i++)
            if (first + i * WARP < packs)
                loaded[i] = load_streaming(line + first + i * WARP);
    }

    __device__ void prefetch_piece(int piece) const
    {
        const int pack = first_pack(piece) + threadIdx.x % WARP * LOADS<T>;
        if (piece < piece_count && pack < packs)
            prefetch(line_of(piece) + pack);
    }
};

/* Copies one row into shared memory. With a norm, `staged` holds its scale already. */
template <class T> __device__ void stage_row(const MatvecArgs &args, int row, Pack<T> *staged)
{
    const int packs = args.depth / VECTOR_LENGTH;
    const Pack<T> *input = static_cast<const Pack<T> *>(args.input) + row * packs;
    if (!args.norm_scale) {
        for (int index = threadIdx.x; index < packs; index += BLOCK)
            staged[index] = input[index];
        return;
    }
    float squares = 0;
    for (int index = threadIdx.x; index < packs; index += BLOCK) {
        const Pack<T> pack = input[index];
#pragma unroll
        for (int i = 0; i < VECTOR_LENGTH; i++)
            squares += float(pack.items[i]) * float(pack.items[i]);
    }
    const float factor = rsqrtf(across_block(squares, Sum()) / float(args.depth) + args.epsilon);
    for (int index = threadIdx.x; index < packs; index += BLOCK) {
        const Pack<T> pack = input[index];
        Pack<T> scaled = staged[index];
#pragma unroll
        for (int i = 0; i < VECTOR_LENGTH; i++)
            scaled.items[i] = T(float(pack.items[i]) * factor * float(scaled.items[i]));
        staged[index] = scaled;
    }
}

template <class T, int ROWS>
__device__ void multiply_piece(const Share<T> &share, int piece, const Pack<T> (&loaded)[LOADS<T>],
                               const Pack<T> *staged, float (&sums)[ROWS])
{
    const int first = share.first_pack(piece) + threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < LOADS<T>; i++) {
        if (first + i * WARP >= share.packs)
            break;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const Pack<T> input = staged[row * share.packs + first + i * WARP];
#pragma unroll
            for (int element = 0; element < VECTOR_LENGTH; element++)
                sums[row] += float(loaded[i].items[element]) * float(input.items[element]);
        }
    }
}

/* An item is one row of one of the block's columns. */
template <class T, int ROWS> __device__ int64_t place_of(const Share<T> &share, int item)
{
    return int64_t(item % ROWS) * share.columns + share.first_column + item / ROWS;
}

template <class T, int ROWS> __device__ T load_residual(const MatvecArgs &args, const Share<T> &share, int item)
{
    const bool exists = args.residual && item < share.column_count * ROWS;
    return exists ? static_cast<const T *>(args.residual)[place_of<T, ROWS>(share, item)] : T(0.0F);
}

template <class T, int ROWS>
__device__ float finish_item(const MatvecArgs &args, const Share<T> &share, const float *partial_sums, int item)
{
    const int column = item / ROWS;
    const auto total = [&](int part) {
        const T *bias = static_cast<const T *>(args.bias);
        float sum = bias ? float(bias[part * share.columns + share.first_column + column]) : 0;
        const int first = (column * share.parts + part) * share.pieces_in_line;
        for (int piece = first; piece < first + share.pieces_in_line; piece++)
            sum += partial_sums[piece * ROWS + item % ROWS];
        return sum;
    };
    const float activated = activate(args.activation, total(0));
    return args.gated ? activated * total(1) : activated;
}

template <class T, int ROWS>
__global__ void __launch_bounds__(BLOCK, (ROWS == 1 ? 2 : 1) * BLOCKS_PER_MULTIPROCESSOR) matvec_kernel(MatvecArgs args)
{
    extern __shared__ uint4 shared[];
    const Share<T> share(args);
    Pack<T> *staged = reinterpret_cast<Pack<T> *>(shared);
    float *partial_sums = reinterpret_cast<float *>(staged + ROWS * share.packs);
    const int warp = threadIdx.x / WARP;

    let_successor_start();
    for (int index = threadIdx.x; args.norm_scale && index < share.packs; index += BLOCK)
        for (int row = 0; row < ROWS; row++)
            staged[row * share.packs + index] = load_pack<T, VECTOR_LENGTH>(args.norm_scale, index);
    Pack<T> loaded[LOADS<T>];
    share.load(warp, loaded);
    for (int ahead = 1; ahead <= PREFETCHED_PIECES; ahead++)
        share.prefetch_piece(warp + ahead * WARPS);
    wait_for_predecessor();

    T residual = load_residual<T, ROWS>(args, share, threadIdx.x);
    for (int row = 0; row < ROWS; row++)
        stage_row(args, row, staged + row * share.packs);
    __syncthreads();

    for (int piece = warp; piece < share.piece_count; piece += WARPS) {
        float sums[ROWS] = {};
        multiply_piece(share, piece, loaded, staged, sums);
        share.load(piece + WARPS, loaded);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float sum = across_warp(sums[row], Sum());
            if (threadIdx.x % WARP == 0)
                partial_sums[piece * ROWS + row] = sum;
        }
    }
    __syncthreads();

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
    const int sums_per_column = args.rows * (args.gated ? 2 : 1) * pieces_per_line<T>(args);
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
