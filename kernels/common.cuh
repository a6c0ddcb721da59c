/* What the kernels of this folder share: vectors of elements, sums across threads, and activations. */
#ifndef KERNELS_COMMON_CUH
#define KERNELS_COMMON_CUH

#include "kernels/attention/launch.cuh"
#include "kernels/kernels.h"

namespace kernels
{

using attention::ALL_LANES;
using attention::Grid;
using attention::let_successor_start;
using attention::wait_for_predecessor;
using attention::WARP;

constexpr int BLOCK = 256;
constexpr int CACHE_LINE = 128;

template <class Params>
cudaError_t launch(void (*kernel)(Params), const Grid &grid, const KernelStream &stream, const Params &params)
{
    return attention::launch(kernel, grid, stream.stream, stream.overlap, params);
}

template <class Integer> __host__ __device__ constexpr Integer divide_up(Integer a, Integer b)
{
    return (a + b - 1) / b;
}

/* For a kernel whose threads stride over `items`. */
inline Grid striding_grid(int64_t items, const KernelStream &stream, int64_t blocks_per_multiprocessor = 32)
{
    return {std::min(divide_up<int64_t>(items, BLOCK), blocks_per_multiprocessor * stream.multiprocessors), BLOCK};
}

template <class Run> cudaError_t with_float_type(ElementType type, Run run)
{
    return type == ELEMENT_FLOAT32 ? run(float()) : type == ELEMENT_FLOAT16 ? run(half()) : run(nv_bfloat16());
}

inline bool is_aligned(const void *address)
{
    return reinterpret_cast<uintptr_t>(address) % VECTOR_BYTES == 0;
}

/* Adjacent elements that move in as few instructions as can be. */
template <class T, int N = VECTOR_LENGTH> struct alignas(std::min<size_t>(sizeof(T) * N, VECTOR_BYTES)) Pack {
    T items[N];
};

template <class T, int N> __device__ inline Pack<T, N> load_pack(const void *base, int64_t index)
{
    return static_cast<const Pack<T, N> *>(base)[index];
}

template <class T, int N> __device__ inline void store_pack(void *base, int64_t index, const float (&values)[N])
{
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i++)
        pack.items[i] = T(values[i]);
    static_cast<Pack<T, N> *>(base)[index] = pack;
}

/* Data that is loaded well before its use stays in these, or the compiler would wait for each load to unpack it. */
using Word = uint4;
template <class T> constexpr int PER_WORD = sizeof(Word) / sizeof(T);

template <class T> __device__ void unpack(const Word &word, float (&values)[PER_WORD<T>])
{
    const uint32_t parts[] = {word.x, word.y, word.z, word.w};
    constexpr int PER_PART = sizeof *parts / sizeof(T);
#pragma unroll
    for (int part = 0; part < PER_WORD<T> / PER_PART; part++) {
        Pack<T, PER_PART> pack;
        memcpy(static_cast<void *>(&pack), &parts[part], sizeof pack);
#pragma unroll
        for (int i = 0; i < PER_PART; i++)
            values[part * PER_PART + i] = float(pack.items[i]);
    }
}

/* Brings a line into L2. It never faults or gives stale data, so it may precede the wait for a predecessor. */
__device__ inline void prefetch([[maybe_unused]] const void *address)
{
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

/* The same for whole, aligned vectors. It does nothing before Hopper. */
__device__ inline void prefetch_bytes([[maybe_unused]] const void *address, [[maybe_unused]] unsigned bytes)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
#endif
}

struct Sum {
    template <class T> __device__ T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct Product {
    template <class T> __device__ T operator()(T a, T b) const
    {
        return a * b;
    }
};

/* Unlike fmaxf, these two pass a NaN on. */
struct Maximum {
    template <class T> __device__ T operator()(T a, T b) const
    {
        return a != a || a > b ? a : b;
    }
};

struct Minimum {
    template <class T> __device__ T operator()(T a, T b) const
    {
        return a != a || a < b ? a : b;
    }
};

/* Every lane gets the result. */
template <class T, class Combine> __device__ inline T across_warp(T value, Combine combine)
{
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Every thread of the block must call it, and gets the result. */
template <class T, class Combine> __device__ inline T across_block(T value, Combine combine)
{
    __shared__ T of_warps[WARP];
    value = across_warp(value, combine);
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll 8
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        value = combine(value, of_warps[warp]);
    __syncthreads();
    return value;
}

__device__ inline float sigmoid(float x)
{
    return __fdividef(1, 1 + __expf(-x));
}

/* GELU's tanh form takes the tanh of SLOPE (x + CUBIC x^3). */
constexpr float GELU_SLOPE = 0.79788456F, GELU_CUBIC = 0.044715F;

__device__ inline float activate(MapOperation activation, float x)
{
    constexpr float SQRT_HALF = 0.70710678F;
    switch (activation) {
    case MAP_RELU:
        return x < 0 ? 0 : x;
    case MAP_SILU:
        return x * sigmoid(x);
    case MAP_GELU:
        return 0.5F * x * (1 + erff(x * SQRT_HALF));
    case MAP_GELU_TANH:
        return x * sigmoid(2 * GELU_SLOPE * (x + GELU_CUBIC * x * x * x));
    default:
        return x;
    }
}

} // namespace kernels

#endif
