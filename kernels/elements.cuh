/* For kernels that take any element type or any strides. They compute in float32 or in int64. */
#ifndef KERNELS_ELEMENTS_CUH
#define KERNELS_ELEMENTS_CUH

#include "kernels/common.cuh"

namespace kernels
{

__host__ __device__ inline bool is_float(ElementType type)
{
    return type == ELEMENT_FLOAT32 || type == ELEMENT_FLOAT16 || type == ELEMENT_BFLOAT16;
}

template <class T> using ValueOf = std::conditional_t<std::is_integral_v<T>, int64_t, float>;

/* Calls `run` with a value of the type, which is no float if Value is none. */
#pragma nv_exec_check_disable
template <class Value = float, class Run> __host__ __device__ auto with_element(ElementType type, Run run)
{
    if constexpr (std::is_same_v<Value, float>) {
        if (type == ELEMENT_FLOAT16)
            return run(half());
        if (type == ELEMENT_FLOAT32)
            return run(float());
        if (type == ELEMENT_BFLOAT16)
            return run(nv_bfloat16());
    }
    switch (type) {
    case ELEMENT_INT8:
        return run(int8_t());
    case ELEMENT_INT16:
        return run(int16_t());
    case ELEMENT_INT32:
        return run(int32_t());
    case ELEMENT_INT64:
        return run(int64_t());
    default:
        return run(uint8_t());
    }
}

template <class Value> __device__ Value load_element(ElementType type, const void *data, int64_t index)
{
    return with_element<Value>(
        type, [=](auto element) { return Value(static_cast<const decltype(element) *>(data)[index]); });
}

template <class Value> __device__ void store_element(ElementType type, void *data, int64_t index, Value value)
{
    with_element<Value>(
        type, [=](auto element) { static_cast<decltype(element) *>(data)[index] = decltype(element)(value); });
}

/* Calls `run` with a value of that many bytes. */
template <class Run> cudaError_t with_unit(int bytes, Run run)
{
    return bytes == sizeof(uint4)      ? run(uint4())
           : bytes == sizeof(uint64_t) ? run(uint64_t())
           : bytes == sizeof(uint32_t) ? run(uint32_t())
           : bytes == sizeof(uint16_t) ? run(uint16_t())
                                       : run(uint8_t());
}

/* Calls `run(combine, neutral)`. */
template <class Value, class Run> __device__ Value with_combination(Combination combination, Run run)
{
    constexpr bool REAL = std::is_same_v<Value, float>;
    switch (combination) {
    case COMBINE_PRODUCT:
        return run(Product(), Value(1));
    case COMBINE_MINIMUM:
        if constexpr (REAL)
            return run(Minimum(), INFINITY);
        else
            return run(Minimum(), Value(INT64_MAX));
    case COMBINE_MAXIMUM:
        if constexpr (REAL)
            return run(Maximum(), -INFINITY);
        else
            return run(Maximum(), Value(INT64_MIN));
    default:
        return run(Sum(), Value(0));
    }
}

__device__ inline int64_t thread_number()
{
    return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ inline int64_t thread_count()
{
    return int64_t(gridDim.x) * blockDim.x;
}

/* Where a line starts, if lines have this length. */
__device__ inline int64_t line_start(const Lines &lines, int64_t line, int64_t length)
{
    return line / lines.inner * length * lines.inner + line % lines.inner;
}

/* Every thread of the block must call it. */
template <class Program> __device__ void share_program(Program &shared, const Program *source)
{
    for (unsigned word = threadIdx.x; word < sizeof shared / sizeof(uint32_t); word += BLOCK)
        memcpy(reinterpret_cast<uint32_t *>(&shared) + word, reinterpret_cast<const uint32_t *>(source) + word,
               sizeof(uint32_t));
    __syncthreads();
}

/* An item's indices along axes that are listed innermost first. */
struct Position {
    uint32_t indices[MAP_MAX_RANK] = {};
    int rank;

    __device__ Position(const uint32_t *dims, int rank, uint32_t item) : rank(rank)
    {
#pragma unroll
        for (int axis = 0; axis < MAP_MAX_RANK; axis++) {
            indices[axis] = item;
            if (axis + 1 >= rank)
                break;
            item /= dims[axis];
            indices[axis] -= item * dims[axis];
        }
    }

    /* Indexing by a variable would move them all to memory. */
    __device__ uint32_t along(int wanted) const
    {
        uint32_t index = 0;
#pragma unroll
        for (int axis = 0; axis < MAP_MAX_RANK; axis++)
            index += indices[axis] * (axis == wanted);
        return index;
    }

    __device__ int64_t offset(const int64_t *strides) const
    {
        int64_t total = 0;
#pragma unroll
        for (int axis = 0; axis < MAP_MAX_RANK; axis++) {
            if (axis >= rank)
                break;
            total += indices[axis] * strides[axis];
        }
        return total;
    }
};

} // namespace kernels

#endif
