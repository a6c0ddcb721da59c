/* SM 8.0's asynchronous copies and warp-wide tensor-core products, on tiles. */
#ifndef KERNELS_ATTENTION_MMA_CUH
#define KERNELS_ATTENTION_MMA_CUH

#include "kernels/attention/tiles.cuh"

namespace attention
{

/* Starts copying `rows` rows of `channels` channels, and fills the rest of the tile with zeros without reading it.
 * `thread` numbers the THREADS threads that share the work. */
template <int THREADS, class T, int ROWS, int WIDTH>
__device__ void start_copy(Tile<ROWS, WIDTH> tile, const T *source, int64_t stride, int rows, int channels,
                           unsigned thread)
{
    constexpr int ROWS_AT_ONCE = THREADS / PANEL_CHUNKS;
    const int chunk = thread % PANEL_CHUNKS, down = thread / PANEL_CHUNKS;
    source += down * stride + chunk * CHUNK;
#pragma unroll
    for (int offset = 0; offset < ROWS; offset += ROWS_AT_ONCE) {
        const uint32_t target = tile.at(down + offset % MMA_ROWS, chunk);
#pragma unroll
        for (int panel = 0; panel < WIDTH / PANEL; panel++) {
            const bool outside = offset >= rows - down || panel * PANEL >= channels - chunk * CHUNK;
            asm volatile("{ .reg .pred outside; setp.ne.b32 outside, %2, 0;\n"
                         "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, outside; }" ::"r"(
                             tile.step(target, offset / MMA_ROWS, panel * PANEL / MMA_DEPTH)),
                         "l"(source + panel * PANEL), "r"(int(outside))
                         : "memory");
        }
        source += ROWS_AT_ONCE * stride;
    }
}

__device__ inline void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until no more than PENDING of this thread's latest groups are unfinished. */
template <int PENDING> __device__ void wait_for_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ inline void load_transposed_matrices(uint32_t (&matrices)[4], uint32_t address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
}

#define MMA_16X8X16(TYPE)                                                                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                                 \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                              \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                   \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower))

template <class T>
__device__ void multiply_add(float (&sums)[4], const uint32_t (&left)[4], uint32_t upper, uint32_t lower)
{
    if constexpr (std::is_same_v<T, half>)
        MMA_16X8X16("f16");
    else
        MMA_16X8X16("bf16");
}

#undef MMA_16X8X16

/* Adds the dot products of FRAGMENTS x 16 queries from `first_row` with all the keys. */
template <class T, int FRAGMENTS, int ROWS, int KEYS, int WIDTH>
__device__ void multiply_keys(Accumulator<KEYS> (&dots)[FRAGMENTS], Tile<ROWS, WIDTH> queries, int first_row,
                              Tile<KEYS, WIDTH> keys)
{
    const uint32_t query_address = queries.fragment(first_row);
    /* Going across first leaves each product's two registers side by side. */
    const uint32_t key_address =
        keys.at(lane() % MMA_COLUMNS + lane() / MMA_ROWS * MMA_COLUMNS, lane() / MMA_COLUMNS % 2);
#pragma unroll
    for (int step = 0; step < WIDTH / MMA_DEPTH; step++) {
        uint32_t query[FRAGMENTS][4];
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; fragment++)
            load_matrices(query[fragment], queries.step(query_address, fragment, step));
#pragma unroll
        for (int down = 0; down < KEYS / MMA_ROWS; down++) {
            uint32_t key[4];
            load_matrices(key, keys.step(key_address, down, step));
#pragma unroll
            for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
                multiply_add<T>(dots[fragment][2 * down], query[fragment], key[0], key[1]);
                multiply_add<T>(dots[fragment][2 * down + 1], query[fragment], key[2], key[3]);
            }
        }
    }
}

template <class T, int FRAGMENTS, int KEYS, int WIDTH>
__device__ void multiply_values(Accumulator<WIDTH> (&output)[FRAGMENTS], const Accumulator<KEYS> (&weights)[FRAGMENTS],
                                Tile<KEYS, WIDTH> values)
{
    Operand<KEYS> rounded[FRAGMENTS];
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++)
        round_to_operand<T>(rounded[fragment], weights[fragment]);
    const uint32_t address = values.fragment(0);
#pragma unroll
    for (int down = 0; down < KEYS / MMA_DEPTH; down++)
#pragma unroll
        for (int right = 0; right < WIDTH / MMA_DEPTH; right++) {
            uint32_t value[4];
            load_transposed_matrices(value, values.step(address, down, right));
#pragma unroll
            for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
                multiply_add<T>(output[fragment][2 * right], rounded[fragment][down], value[0], value[1]);
                multiply_add<T>(output[fragment][2 * right + 1], rounded[fragment][down], value[2], value[3]);
            }
        }
}

} // namespace attention

#endif
