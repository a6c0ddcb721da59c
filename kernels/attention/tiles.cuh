/* Tiles of 16-bit elements in shared memory, and how a warp moves 16 rows between them and its registers. */
#ifndef KERNELS_ATTENTION_TILES_CUH
#define KERNELS_ATTENTION_TILES_CUH

#include "kernels/attention/rotary.cuh"

namespace attention
{

constexpr int CHUNK = 8;  /* channels in 16 bytes */
constexpr int PANEL = 64; /* channels in 128 bytes */
constexpr int PANEL_CHUNKS = PANEL / CHUNK;
constexpr int PANEL_ROW_BYTES = PANEL_CHUNKS * VECTOR_BYTES;
constexpr int MMA_ROWS = 16; /* queries in a warp's fragment */
constexpr int MMA_COLUMNS = 8;
constexpr int MMA_DEPTH = 16;
constexpr int QUAD = 4; /* lanes that share a fragment's row */

/* CUDA 12.0's compiler aborts on an alias template that computes an array's bound. */
template <class T, int COUNT> struct Fragments {
    using Array = T[COUNT][4];
};

/* 16 rows of a product. Lane l holds columns 2 (l % 4) and the next of each 8: [0] and [1] in row l / 4, and [2] and
 * [3] in row l / 4 + 8. */
template <int COLUMNS> using Accumulator = typename Fragments<float, COLUMNS / MMA_COLUMNS>::Array;
/* 16 rows of a product's left factor. */
template <int DEPTH> using Operand = typename Fragments<uint32_t, DEPTH / MMA_DEPTH>::Array;

__device__ inline unsigned lane()
{
    return threadIdx.x % WARP;
}

/* The shuffle tells the compiler that the whole warp agrees. */
__device__ inline int warp_index()
{
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

__device__ inline uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

/* Panels of 64 channels, one after the other. A row's chunks are permuted by its number, which keeps both rows and
 * columns free of bank conflicts and is the 128-byte swizzle of Hopper's copy engine and tensor cores. */
template <int ROWS, int WIDTH> struct Tile {
    static constexpr int CHUNKS = WIDTH / CHUNK;
    static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
    static constexpr int BYTES = WIDTH / PANEL * PANEL_BYTES;
    uint32_t base;

    __device__ uint32_t at(unsigned row, unsigned chunk) const
    {
        return base + chunk / PANEL_CHUNKS * PANEL_BYTES + row * PANEL_ROW_BYTES +
               (chunk ^ row) % PANEL_CHUNKS * VECTOR_BYTES;
    }

    /* From an address in the first 16 channels, by whole fragments. It costs far fewer registers than at(). */
    __device__ static uint32_t step(uint32_t address, int down, int right)
    {
        const int chunk = right * MMA_DEPTH / CHUNK;
        return (address ^ (chunk % PANEL_CHUNKS * VECTOR_BYTES)) + chunk / PANEL_CHUNKS * PANEL_BYTES +
               down * MMA_ROWS * PANEL_ROW_BYTES;
    }

    /* This lane's address for load_matrices(), going down first. */
    __device__ uint32_t fragment(int first_row) const
    {
        return at(first_row + lane() % MMA_ROWS, lane() / MMA_ROWS);
    }
};

template <class T> __device__ Vector<T> load_shared(uint32_t address)
{
    uint4 word;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "r"(address)
                 : "memory");
    return reinterpret_cast<const Vector<T> &>(word);
}

template <class T> __device__ void store_shared(uint32_t address, const Vector<T> &vector)
{
    const uint4 word = reinterpret_cast<const uint4 &>(vector);
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(word.x), "r"(word.y), "r"(word.z),
                 "r"(word.w)
                 : "memory");
}

__device__ inline void load_matrices(uint32_t (&matrices)[4], uint32_t address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
}

template <class T> __device__ uint32_t pack(float low, float high)
{
    uint32_t pair;
    if constexpr (std::is_same_v<T, half>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* An accumulator's layout is also that of a left factor, so nothing moves between lanes. */
template <class T, int STEPS, int GROUPS>
__device__ void round_to_operand(uint32_t (&operand)[STEPS][4], const float (&accumulator)[GROUPS][4])
{
#pragma unroll
    for (int step = 0; step < GROUPS / 2; step++)
#pragma unroll
        for (int part = 0; part < 4; part++) {
            const float(&columns)[4] = accumulator[2 * step + part / 2];
            operand[step][part] = pack<T>(columns[part % 2 * 2], columns[part % 2 * 2 + 1]);
        }
}

template <class T, int ROWS, int WIDTH, int GROUPS>
__device__ void store_fragment(Tile<ROWS, WIDTH> tile, int first_row, const float (&accumulator)[GROUPS][4])
{
    constexpr int CHANNELS = GROUPS * MMA_COLUMNS;
    Operand<CHANNELS> rounded;
    round_to_operand<T>(rounded, accumulator);
#pragma unroll
    for (int step = 0; step < CHANNELS / MMA_DEPTH; step++) {
        const uint32_t(&parts)[4] = rounded[step];
#if __CUDA_ARCH__ >= 900
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         tile.step(tile.fragment(first_row), 0, step)),
                     "r"(parts[0]), "r"(parts[1]), "r"(parts[2]), "r"(parts[3])
                     : "memory");
#else
#pragma unroll
        for (int part = 0; part < 4; part++) {
            const uint32_t chunk = tile.at(first_row + lane() / QUAD + part % 2 * (MMA_ROWS / 2), part / 2);
            const uint32_t address = tile.step(chunk, 0, step) + lane() % QUAD * sizeof(uint32_t);
            asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(parts[part]) : "memory");
        }
#endif
    }
}

/* Writes the 16 rows from `first_row`, which are the queries from `first`, to the output in whole lines. */
template <class T, int ROWS, int WIDTH>
__device__ void write_output(const AttentionArgs &args, const Row &row, Query first, Tile<ROWS, WIDTH> tile,
                             int first_row)
{
    constexpr int ROWS_AT_ONCE = WARP / PANEL_CHUNKS;
    const int chunk = lane() % PANEL_CHUNKS, down = lane() / PANEL_CHUNKS;
    T *target = token_at<T>(args.output, row, first.token + down, first.head) + chunk * CHUNK;
    __syncwarp();
#pragma unroll
    for (int offset = 0; offset < MMA_ROWS; offset += ROWS_AT_ONCE) {
#pragma unroll
        for (int panel = 0; panel < WIDTH / PANEL; panel++) {
            const Vector<T> vector =
                load_shared<T>(tile.at(first_row + offset + down, chunk) + panel * tile.PANEL_BYTES);
            if (first.token + offset + down < row.queries && panel * PANEL + chunk * CHUNK < args.value_size)
                store_vector(target + panel * PANEL, vector);
        }
        target += ROWS_AT_ONCE * args.output.token_stride;
    }
}

/* Rotates the 16 rows from `first_row`, which are the queries from `first_token`, in place. */
template <class T, int ROWS, int WIDTH>
__device__ void rotate_queries(const RotaryTables &rotary, const Row &row, int first_token, Tile<ROWS, WIDTH> tile,
                               int first_row)
{
    constexpr int UNITS = WIDTH / (2 * CHUNK), ROWS_AT_ONCE = WARP / UNITS, ROUNDS = MMA_ROWS / ROWS_AT_ONCE;
    const int number = lane() % UNITS, down = lane() / UNITS;
    const Unit unit = find_unit<CHUNK>(number, rotary.pairs, rotary.interleaved, WIDTH);
    if (unit.rotates) {
        int positions[ROUNDS];
        Angles<T> angles[ROUNDS];
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
            positions[round] = table_row(rotary, row, min(first_token + round * ROWS_AT_ONCE + down, row.queries - 1));
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
            angles[round].load(rotary, positions[round], number);
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int tile_row = first_row + round * ROWS_AT_ONCE + down;
            const uint32_t first_at = tile.at(tile_row, unit.first / CHUNK),
                           second_at = tile.at(tile_row, unit.second / CHUNK);
            Vector<T> first = load_shared<T>(first_at), second = load_shared<T>(second_at);
            angles[round].rotate(first, second, rotary.interleaved);
            store_shared(first_at, first);
            store_shared(second_at, second);
        }
    }
    __syncwarp();
}

} // namespace attention

#endif
