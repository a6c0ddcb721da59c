/*
 * A few rows times a weight, with the pieces streamed through registers. A block fills only a third of a
 * multiprocessor and two run on each, so the next kernel's blocks start beside them with their first pieces in flight.
 */

#include "kernels/matvec.cuh"

namespace kernels::matvec
{
namespace
{

constexpr int BLOCKS_PER_MULTIPROCESSOR = 2;
constexpr int RESIDENT_BLOCKS = 3;     /* with 4, registers spill and the kernel takes half as long again */
constexpr int MAX_PARTIAL_SUMS = 1920; /* in a block; with the input, within 48 KiB */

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

/* The line that a piece lies in, and its first word there. Past the last piece, that is the line's end. */
__device__ const Word *locate(const Share &share, int piece, int &first_word)
{
    const int part = piece >= share.part_stride, within = piece - part * share.part_stride;
    const int line = int(unsigned(within) / unsigned(share.pieces_in_line));
    first_word = piece < share.piece_count ? (within - line * share.pieces_in_line) * PIECE_WORDS : share.words;
    return share.line_at(part, line);
}

__device__ void prefetch_piece(const Share &share, int piece)
{
    static_assert(LOADS * sizeof(Word) == CACHE_LINE, "a lane prefetches one line of each piece");
    int first;
    const Word *line = locate(share, piece, first);
    first += threadIdx.x % WARP * LOADS;
    if (first < share.words)
        prefetch(line + first);
}

/* Returns the place in the line of this lane's first word. */
__device__ int load_piece(const Share &share, int piece, Word (&loaded)[LOADS])
{
    int first;
    const Word *line = locate(share, piece, first);
    first += threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < LOADS; i++)
        loaded[i] = first + i * WARP < share.words ? load_streaming(line + first + i * WARP) : Word{};
    return first;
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
    stage_scale<ROWS>(args, share.words, staged);
    Word loaded[LOADS];
    int first = load_piece(share, warp, loaded);
    prefetch_piece(share, warp + WARPS);
    wait_for_predecessor();

    const T residual = load_residual<T, ROWS>(args, share, threadIdx.x);
    for (int row = 0; row < ROWS; row++)
        stage_row<T>(args, row, staged + row * share.words, [](float part) { return across_block(part, Sum()); });
    __syncthreads();

#pragma unroll 1
    for (int piece = warp; piece < share.piece_count; piece += WARPS) {
        Dot<T> dots[ROWS];
        multiply_piece<T>(loaded, staged, first, share.words, dots);
        first = load_piece(share, piece + WARPS, loaded);
        store_sums<ROWS, T>(dots, partial_sums + piece * ROWS);
    }
    __syncthreads();
    write_items<T, ROWS>(args, share, partial_sums, residual);
}

template <class T> cudaError_t launch_matvec(const MatvecArgs &args, const KernelStream &stream)
{
    static_assert(MATVEC_MAX_ROWS == 4);
    void (*const by_rows[])(MatvecArgs) = {matvec_kernel<T, 1>, matvec_kernel<T, 2>, matvec_kernel<T, 3>,
                                           matvec_kernel<T, 4>};
    const int blocks = block_count<T>(args, BLOCKS_PER_MULTIPROCESSOR * stream.multiprocessors, MAX_PARTIAL_SUMS);
    const size_t shared_bytes = args.rows * (args.depth * sizeof(T) + most_pieces<T>(args, blocks) * sizeof(float));
    return launch(by_rows[args.rows - 1], {blocks, BLOCK, shared_bytes}, stream, args);
}

} // namespace
} // namespace kernels::matvec

DEFINE_KERNEL(matvec)
{
    using namespace kernels;
    if (matvec::sm90_takes(*args, *stream))
        return matvec::run_sm90(*args, *stream);
    return with_float_type(args->type,
                           [&](auto element) { return matvec::launch_matvec<decltype(element)>(*args, *stream); });
}
