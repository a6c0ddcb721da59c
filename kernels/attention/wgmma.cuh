/* Hopper's warpgroup-wide asynchronous products, on tiles. */
#ifndef KERNELS_ATTENTION_WGMMA_CUH
#define KERNELS_ATTENTION_WGMMA_CUH

#include "kernels/attention/tiles.cuh"

namespace attention::sm90
{

constexpr int WARPGROUP_WARPS = 4;
constexpr int WARPGROUP = WARPGROUP_WARPS * WARP;
constexpr int WARPGROUP_ROWS = WARPGROUP_WARPS * MMA_ROWS;
/* The swizzle repeats every 8 rows, and tiles must start where it does. */
constexpr int SWIZZLE_BYTES = PANEL_CHUNKS * PANEL_ROW_BYTES;

/* How the tensor cores find a swizzled matrix in shared memory. All its fields count 16 bytes. */
struct Descriptor {
    static constexpr int PANEL_STRIDE_SHIFT = 16;
    static constexpr uint32_t SWIZZLE_128 = 1u << 30;
    uint32_t low;

    __device__ Descriptor(uint32_t address, int panel_bytes)
        : low(address / VECTOR_BYTES | panel_bytes / VECTOR_BYTES << PANEL_STRIDE_SHIFT)
    {
    }

    __device__ uint64_t plus(int bytes) const
    {
        return uint64_t(SWIZZLE_128 | SWIZZLE_BYTES / VECTOR_BYTES) << 32 | (low + bytes / VECTOR_BYTES);
    }
};

// clang-format off
#define SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3)
#define SUMS_N32 SUMS_16(0)
#define SUMS_N64 SUMS_N32, SUMS_16(4)
#define SUMS_N80 SUMS_N64, SUMS_4(8), SUMS_4(9)
#define SUMS_N96 SUMS_N64, SUMS_16(8)
#define SUMS_N128 SUMS_N64, SUMS_16(8), SUMS_16(12)
#define SUMS_N256 SUMS_N128, SUMS_16(16), SUMS_16(20), SUMS_16(24), SUMS_16(28)
#define NAMES_N32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_N64 NAMES_N32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_N80 NAMES_N64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_N96 NAMES_N80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_N128 NAMES_N96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_N256 NAMES_N128 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_OF(TYPE, N, FACTORS, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_N##N "}, " FACTORS ";" \
                 : SUMS_N##N : __VA_ARGS__)
#define WGMMA(...) \
    do { \
        if constexpr (std::is_same_v<T, half>) WGMMA_OF("f16", __VA_ARGS__); \
        else WGMMA_OF("bf16", __VA_ARGS__); \
    } while (0)
// clang-format on

/* Starts sums = left x right (plus sums, if ADDS) over 16 of the depth, for COLUMNS columns. */
template <class T, int COLUMNS, bool ADDS>
__device__ void start_product(float (*sums)[4], uint64_t left, uint64_t right)
{
    static_assert(COLUMNS == 64 || COLUMNS == 128 || COLUMNS == 256);
    if constexpr (COLUMNS == 64)
        WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int(ADDS)));
    else if constexpr (COLUMNS == 128)
        WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int(ADDS)));
    else
        WGMMA(256, "%128, %129, %130, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int(ADDS)));
}

/* The same with the left factor in registers. The tile's rows are the depth if DEPTH_IN_ROWS, and otherwise columns. */
template <class T, int COLUMNS, bool ADDS, bool DEPTH_IN_ROWS>
__device__ void start_product(float (*sums)[4], const uint32_t (&left)[4], uint64_t right)
{
    static_assert(COLUMNS == 32 || COLUMNS == 64 || COLUMNS == 80 || COLUMNS == 96 || COLUMNS == 128);
#define HELD_FACTORS                                                                                                   \
    "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int(ADDS)), "n"(int(DEPTH_IN_ROWS))
    if constexpr (COLUMNS == 32)
        WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", HELD_FACTORS);
    else if constexpr (COLUMNS == 64)
        WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", HELD_FACTORS);
    else if constexpr (COLUMNS == 80)
        WGMMA(80, "{%40, %41, %42, %43}, %44, %45, 1, 1, %46", HELD_FACTORS);
    else if constexpr (COLUMNS == 96)
        WGMMA(96, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54", HELD_FACTORS);
    else
        WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", HELD_FACTORS);
#undef HELD_FACTORS
}

#undef SUMS_4
#undef SUMS_16
#undef SUMS_N32
#undef SUMS_N64
#undef SUMS_N80
#undef SUMS_N96
#undef SUMS_N128
#undef SUMS_N256
#undef NAMES_N32
#undef NAMES_N64
#undef NAMES_N80
#undef NAMES_N96
#undef NAMES_N128
#undef NAMES_N256
#undef WGMMA_OF
#undef WGMMA

/* Keeps the compiler from moving work on these registers across the start or end of a product. */
template <int GROUPS> __device__ void pin(float (&sums)[GROUPS][4])
{
#pragma unroll
    for (int i = 0; i < GROUPS * 4; i++)
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int STEPS> __device__ void pin(uint32_t (&operand)[STEPS][4])
{
#pragma unroll
    for (int i = 0; i < STEPS * 4; i++)
        asm volatile("" : "+r"(operand[i / 4][i % 4])::"memory");
}

__device__ inline void begin_products()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until no more than PENDING of the latest groups are unfinished. */
template <int PENDING> __device__ void wait_for_products()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* The same, where that completes `sums`. */
template <int PENDING, int GROUPS> __device__ void wait_for_products(float (&sums)[GROUPS][4])
{
    wait_for_products<PENDING>();
    pin(sums);
}

/* Where the channels from 16 x `step` start in a tile. The hardware applies the swizzle. */
template <class TileType> __device__ constexpr int depth_offset(int step)
{
    constexpr int PANEL_STEPS = PANEL / MMA_DEPTH;
    return step / PANEL_STEPS * TileType::PANEL_BYTES + step % PANEL_STEPS * (PANEL_ROW_BYTES / PANEL_STEPS);
}

/* Starts the dot products of the 64 queries from `first_row` with the first keys of the tile, over DEPTH channels. */
template <class T, int DEPTH, bool ADDS = false, int GROUPS, int ROWS, int KEYS, int WIDTH>
__device__ void start_dots(float (&dots)[GROUPS][4], Tile<ROWS, WIDTH> queries, int first_row, Tile<KEYS, WIDTH> keys)
{
    constexpr int COLUMNS = GROUPS * MMA_COLUMNS;
    const Descriptor left(queries.base + first_row * PANEL_ROW_BYTES, VECTOR_BYTES), right(keys.base, VECTOR_BYTES);
    begin_products();
    start_product<T, COLUMNS, ADDS>(dots, left.plus(0), right.plus(0));
#pragma unroll
    for (int step = 1; step < DEPTH / MMA_DEPTH; step++)
        start_product<T, COLUMNS, true>(dots, left.plus(depth_offset<Tile<ROWS, WIDTH>>(step)),
                                        right.plus(depth_offset<Tile<KEYS, WIDTH>>(step)));
    commit_products();
}

template <class T, int DEPTH, int GROUPS, int KEYS, int WIDTH>
__device__ void start_dots(float (&dots)[GROUPS][4], const Operand<DEPTH> &queries, Tile<KEYS, WIDTH> keys)
{
    constexpr int COLUMNS = GROUPS * MMA_COLUMNS;
    const Descriptor right(keys.base, VECTOR_BYTES);
    begin_products();
    start_product<T, COLUMNS, false, false>(dots, queries[0], right.plus(0));
#pragma unroll
    for (int step = 1; step < DEPTH / MMA_DEPTH; step++)
        start_product<T, COLUMNS, true, false>(dots, queries[step], right.plus(depth_offset<Tile<KEYS, WIDTH>>(step)));
    commit_products();
}

/* Starts adding the first values of the tile, by their weights, to the output. */
template <class T, int GROUPS, int STEPS, int KEYS, int WIDTH>
__device__ void start_weighted_sum(float (&output)[GROUPS][4], uint32_t (&weights)[STEPS][4], Tile<KEYS, WIDTH> values)
{
    constexpr int CHANNELS = GROUPS * MMA_COLUMNS, COLUMNS = CHANNELS < 2 * PANEL ? CHANNELS : 2 * PANEL;
    const Descriptor right(values.base, values.PANEL_BYTES);
    pin(output);
    pin(weights);
    begin_products();
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int channel = 0; channel < CHANNELS; channel += COLUMNS) {
            const int offset = channel / PANEL * values.PANEL_BYTES + step * MMA_DEPTH * PANEL_ROW_BYTES;
            start_product<T, COLUMNS, true, true>(output + channel / MMA_COLUMNS, weights[step], right.plus(offset));
        }
    commit_products();
}

} // namespace attention::sm90

#endif
