/*
 * A few rows times a weight on Hopper. One warp has the copy engine stream the block's share through a ring in shared
 * memory, and the others multiply. A block takes half of a multiprocessor, so the next kernel's block starts beside it
 * and fills its own ring while it waits: memory keeps busy from one kernel to the next.
 */

#include "kernels/attention/tma.cuh"
#include "kernels/matvec.cuh"

namespace kernels::matvec
{
namespace
{

using attention::Barrier;
using attention::lane;
using attention::shared_address;

/* One copy brings a stage. With single pieces, starting the copies would be the limit. */
constexpr int STAGE_PIECES = 4, STAGE_WORDS = STAGE_PIECES * PIECE_WORDS;
constexpr int STAGES_A_ROUND = WARPS / STAGE_PIECES;
constexpr int IN_FLIGHT = 2; /* stages; more only lengthen the queues */
/* A warp skips stages, and must not find its slot's previous one still on its way. */
constexpr int MIN_SLOTS = IN_FLIGHT + STAGES_A_ROUND, MAX_SLOTS = 8;
/* While the ring is full and the predecessor still runs, this many more pieces go to L2. */
constexpr int PREFETCHED_PIECES = 24;
/* The next kernel starts this many pieces before the last, so that its first copies follow right after ours. */
constexpr int LEAD_PIECES = 24;
constexpr int SHARED_BYTES = 113 << 10;
constexpr int MAX_PARTIAL_SUMS = 2048;
constexpr int SHORTEST_LINE = PIECE_WORDS / 2; /* in words; shorter lines make stages too small */

/* The ring, the input and the partial sums follow it. */
struct alignas(CACHE_LINE) Header {
    uint64_t full[MAX_SLOTS], empty[MAX_SLOTS];
    float squares[MATVEC_MAX_ROWS][WARPS];
};

struct Params {
    MatvecArgs args;
    int slots;
};

struct Position {
    int slot;
    uint32_t parity;

    __device__ void advance(int stages, int slots)
    {
        slot += stages;
        if (slot >= slots) {
            slot -= slots;
            parity ^= 1;
        }
    }

    __device__ Barrier in(const uint64_t *barriers) const
    {
        return {shared_address(barriers + slot)};
    }
};

/* Finds a piece without dividing. Within a part, pieces lie one after the other in memory. */
class Locator
{
  public:
    __device__ explicit Locator(const Share &share) : share(share), inverse((1 << SHIFT) / share.pieces_in_line + 1)
    {
    }

    __device__ int part(int piece) const
    {
        return piece >= share.part_stride;
    }

    __device__ int within_part(int piece) const
    {
        return piece - part(piece) * share.part_stride;
    }

    __device__ int word_in_line(int within) const
    {
        return (within - line(within) * share.pieces_in_line) * PIECE_WORDS;
    }

    __device__ int word_in_part(int within) const
    {
        return line(within) * share.words + word_in_line(within);
    }

    /* The stage that begins with this piece. */
    __device__ const Word *stage(int piece, int &bytes) const
    {
        const int within = within_part(piece), begin = word_in_part(within);
        bytes = (word_in_part(min(within + STAGE_PIECES, share.pieces_in_part)) - begin) * sizeof(Word);
        return share.line_at(part(piece), 0) + begin;
    }

  private:
    static constexpr int SHIFT = 16;
    static_assert(MAX_PARTIAL_SUMS * (MATVEC_MAX_INPUT_BYTES / (PIECE_WORDS * sizeof(Word))) < 1 << (SHIFT - 1));
    const Share &share;
    unsigned inverse;

    __device__ int line(int within) const
    {
        return within * inverse >> SHIFT;
    }
};

__device__ void prefetch_stages(const Locator &locator, int begin, int end, Barrier first_slot_free)
{
#pragma unroll 1
    for (int piece = begin; piece < end && !first_slot_free.has_passed(0); piece += STAGE_PIECES) {
        int bytes;
        const Word *source = locator.stage(piece, bytes);
        if (lane() == 0)
            prefetch_bytes(source, bytes);
    }
    __syncwarp();
}

/* The whole warp runs this, which lets the compiler keep its numbers in uniform registers. */
__device__ void produce(const Share &share, Header &header, Word *ring, int slots)
{
    const uint64_t read_once = attention::sm90::cache_policy(true);
    const Locator locator(share);
    Position next = {0, 1}, oldest = {0, 0};
#pragma unroll 1
    for (int piece = 0; piece < share.piece_count; piece += STAGE_PIECES, next.advance(1, slots)) {
        int bytes;
        const Word *source = locator.stage(piece, bytes);
        if (piece >= IN_FLIGHT * STAGE_PIECES) {
            oldest.in(header.full).wait(oldest.parity);
            oldest.advance(1, slots);
        }
        if (piece == slots * STAGE_PIECES)
            prefetch_stages(locator, piece, min(piece + PREFETCHED_PIECES, share.piece_count), next.in(header.empty));
        next.in(header.empty).wait(next.parity);
        if (piece + LEAD_PIECES >= share.piece_count)
            let_successor_start();
        asm volatile("{ .reg .pred leads; elect.sync _|leads, 0xffffffff;\n"
                     "@leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
                     "@leads cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                     "[%0], [%1], %2, [%3], %4; }" ::"r"(shared_address(ring + next.slot * STAGE_WORDS)),
                     "l"(source), "r"(bytes), "r"(next.in(header.full).address), "l"(read_once)
                     : "memory");
    }
}

__device__ void sync_consumers()
{
    asm volatile("bar.sync 1, %0;" ::"n"(BLOCK) : "memory");
}

__device__ float sum_of_consumers(float part, float (&of_warps)[WARPS])
{
    part = across_warp(part, Sum());
    if (lane() == 0)
        of_warps[threadIdx.x / WARP] = part;
    sync_consumers();
    float total = 0;
#pragma unroll
    for (const float value : of_warps)
        total += value;
    return total;
}

template <class T, int ROWS>
__device__ void consume(const Share &share, Header &header, const Word *ring, int slots, const Word *staged,
                        float *partial_sums, int warp)
{
    const Locator locator(share);
    Position position = {warp / STAGE_PIECES, 0};
#pragma unroll 1
    for (int piece = warp; piece < share.piece_count; piece += WARPS, position.advance(STAGES_A_ROUND, slots)) {
        const int within = locator.within_part(piece);
        const int first = within < share.pieces_in_part ? locator.word_in_line(within) + lane() : share.words;
        const Word *source = ring + position.slot * STAGE_WORDS + locator.word_in_part(within) -
                             locator.word_in_part(within & -STAGE_PIECES) + lane();
        position.in(header.full).wait(position.parity);
        Word loaded[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            loaded[i] = first + i * WARP < share.words ? source[i * WARP] : Word{};
        Dot<T> dots[ROWS];
        multiply_piece<T>(loaded, staged, first, share.words, dots);
        position.in(header.empty).arrive_if(true);
        store_sums<ROWS, T>(dots, partial_sums + piece * ROWS);
    }
}

template <class T, int ROWS>
__global__ void __launch_bounds__(BLOCK + WARP, 2) streaming_matvec(const __grid_constant__ Params params)
{
    extern __shared__ Header headers[];
    Header &header = headers[0];
    const MatvecArgs &args = params.args;
    const Share share(args, words_per_line<T>(args), STAGE_PIECES);
    Word *ring = reinterpret_cast<Word *>(&header + 1), *staged = ring + params.slots * STAGE_WORDS;
    float *partial_sums = reinterpret_cast<float *>(staged + ROWS * share.words);
    const int warp = attention::warp_index();

    if (threadIdx.x < MAX_SLOTS) {
        Barrier{shared_address(header.full + threadIdx.x)}.initialize(1);
        Barrier{shared_address(header.empty + threadIdx.x)}.initialize(STAGE_PIECES * WARP);
        attention::sm90::fence_shared_writes();
    }
    __syncthreads();
    if (warp == WARPS)
        return produce(share, header, ring, params.slots);

    stage_scale<ROWS>(args, share.words, staged);
    wait_for_predecessor();
    const T residual = load_residual<T, ROWS>(args, share, threadIdx.x);
    for (int row = 0; row < ROWS; row++)
        stage_row<T>(args, row, staged + row * share.words,
                     [&](float part) { return sum_of_consumers(part, header.squares[row]); });
    sync_consumers();
    consume<T, ROWS>(share, header, ring, params.slots, staged, partial_sums, warp);
    sync_consumers();
    write_items<T, ROWS>(args, share, partial_sums, residual);
}

template <class T> cudaError_t launch_streaming(const MatvecArgs &args, const KernelStream &stream)
{
    static_assert(MATVEC_MAX_ROWS == 4);
    void (*const by_rows[])(Params) = {streaming_matvec<T, 1>, streaming_matvec<T, 2>, streaming_matvec<T, 3>,
                                       streaming_matvec<T, 4>};
    constexpr int STAGE_BYTES = STAGE_WORDS * sizeof(Word);
    const int blocks = block_count<T>(args, stream.multiprocessors, MAX_PARTIAL_SUMS);
    const int pieces = most_pieces<T>(args, blocks, STAGE_PIECES);
    const int fixed = sizeof(Header) + args.rows * (args.depth * sizeof(T) + pieces * sizeof(float));
    const int slots =
        std::clamp(std::min((SHARED_BYTES - fixed) / STAGE_BYTES, pieces / STAGE_PIECES), MIN_SLOTS, MAX_SLOTS);
    Grid grid = {blocks, BLOCK + WARP, size_t(fixed + slots * STAGE_BYTES)};
    grid.shares_memory = true;
    return launch(by_rows[args.rows - 1], grid, stream, Params{args, slots});
}

} // namespace

bool sm90_takes(const MatvecArgs &args, const KernelStream &stream)
{
    const int words = args.type == ELEMENT_FLOAT32 ? words_per_line<float>(args) : words_per_line<half>(args);
    return stream.overlap && words >= SHORTEST_LINE;
}

cudaError_t run_sm90(const MatvecArgs &args, const KernelStream &stream)
{
    return with_float_type(args.type, [&](auto element) { return launch_streaming<decltype(element)>(args, stream); });
}

} // namespace kernels::matvec
