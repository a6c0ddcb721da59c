/* Follows a short program for each element, or vector of elements, of strided tensors. */

#include "kernels/common.cuh"

namespace kernels
{
namespace
{

/* Out of line, so that the code of the common operations stays small. */
__device__ __noinline__ float apply_rare(MapOperation operation, float a, float b, float parameter)
{
    switch (operation) {
    case MAP_POWER:
        return b == 2 ? a * a : b == 3 ? a * a * a : powf(a, b);
    case MAP_SQUARE_ROOT:
        return sqrtf(a);
    case MAP_RECIPROCAL:
        return 1 / a;
    case MAP_EXP:
        return expf(a);
    case MAP_LOG:
        return logf(a);
    case MAP_COS:
        return cosf(a);
    case MAP_SIN:
        return sinf(a);
    case MAP_TANH:
        return tanhf(a);
    case MAP_ERF:
        return erff(a);
    case MAP_FLOOR:
        return floorf(a);
    case MAP_CEIL:
        return ceilf(a);
    case MAP_SOFTPLUS:
        return fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
    case MAP_SCALED_SILU:
        return a * sigmoid(parameter * a);
    case MAP_LEAKY_RELU:
        return a < 0 ? parameter * a : a;
    case MAP_SCALE:
        return a * parameter;
    default:
        return activate(operation, a);
    }
}

template <class Value, int N> struct Lanes {
    Value items[N];
};

/* Sets each lane of `a` to an expression of x and y, its values in `a` and `b`. */
#define EACH_LANE(expression)                                                                                          \
    _Pragma("unroll") for (int lane = 0; lane < N; lane++)                                                             \
    {                                                                                                                  \
        [[maybe_unused]] const auto x = a.items[lane], y = b.items[lane];                                              \
        a.items[lane] = (expression);                                                                                  \
    }                                                                                                                  \
    break

template <int N> __device__ void apply_to_floats(const MapStep &step, Lanes<float, N> &a, const Lanes<float, N> &b)
{
    switch (step.operation) {
    case MAP_DIVIDE:
        EACH_LANE(x / y);
    case MAP_IS_NAN:
        EACH_LANE(x != x);
    case MAP_SIGMOID:
        EACH_LANE(sigmoid(x));
    case MAP_ROUND_TO_FLOAT16:
        EACH_LANE(float(half(x)));
    case MAP_ROUND_TO_BFLOAT16:
        EACH_LANE(float(nv_bfloat16(x)));
    default:
        EACH_LANE(apply_rare(step.operation, x, y, step.parameter));
    }
}

template <class Value, int N>
__device__ void apply(const MapStep &step, Lanes<Value, N> &a, const Lanes<Value, N> &b, const Lanes<Value, N> &c)
{
    switch (step.operation) {
    case MAP_IDENTITY:
        break;
    case MAP_ADD:
        EACH_LANE(x + y);
    case MAP_SUBTRACT:
        EACH_LANE(x - y);
    case MAP_MULTIPLY:
        EACH_LANE(x * y);
    case MAP_MINIMUM:
        EACH_LANE(Minimum()(x, y));
    case MAP_MAXIMUM:
        EACH_LANE(Maximum()(x, y));
    case MAP_NEGATE:
        EACH_LANE(-x);
    case MAP_ABSOLUTE:
        EACH_LANE(x < 0 ? -x : x);
    case MAP_RELU:
        EACH_LANE(x < 0 ? 0 : x);
    case MAP_EQUAL:
        EACH_LANE(x == y);
    case MAP_LESS:
        EACH_LANE(x < y);
    case MAP_LESS_OR_EQUAL:
        EACH_LANE(x <= y);
    case MAP_GREATER:
        EACH_LANE(x > y);
    case MAP_GREATER_OR_EQUAL:
        EACH_LANE(x >= y);
    case MAP_AND:
        EACH_LANE(x != 0 && y != 0);
    case MAP_OR:
        EACH_LANE(x != 0 || y != 0);
    case MAP_XOR:
        EACH_LANE((x != 0) != (y != 0));
    case MAP_NOT:
        EACH_LANE(x == 0);
    case MAP_WHERE:
        EACH_LANE(x != 0 ? y : c.items[lane]);
    default:
        if constexpr (std::is_same_v<Value, float>)
            apply_to_floats(step, a, b);
    }
}

/* Calls `run` with a value of the type. An integer map has no float operands. */
template <class Value, class Run> __device__ void with_element(ElementType type, Run run)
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

struct Position {
    uint32_t indices[MAP_MAX_RANK];
    int rank;

    __device__ Position(const MapProgram &program, uint32_t item, int vector_length) : rank(program.rank)
    {
#pragma unroll
        for (int axis = 0; axis < MAP_MAX_RANK; axis++) {
            indices[axis] = item;
            if (axis + 1 >= rank)
                break;
            item /= program.dims[axis];
            indices[axis] -= item * program.dims[axis];
        }
        indices[0] *= vector_length;
    }

    __device__ int64_t offset_in(const MapOperand &operand) const
    {
        int64_t offset = 0;
#pragma unroll
        for (int axis = 0; axis < MAP_MAX_RANK; axis++) {
            if (axis >= rank)
                break;
            offset += indices[axis] * operand.strides[axis];
        }
        return offset;
    }
};

template <class Value, int N>
__device__ Lanes<Value, N> load(const MapProgram &program, int source, const Position &position, Lanes<Value, N> lanes)
{
    if (source < 0)
        return lanes;
    const MapOperand &operand = program.inputs[source];
    const int64_t offset = position.offset_in(operand);
    with_element<Value>(operand.type, [&](auto element) {
        using T = decltype(element);
        const T *first = static_cast<const T *>(operand.data) + offset;
        if (operand.strides[0] == 0) {
            const Value value = Value(*first);
#pragma unroll
            for (int i = 0; i < N; i++)
                lanes.items[i] = value;
        } else {
            const Pack<T, N> pack = load_pack<T, N>(first, 0);
#pragma unroll
            for (int i = 0; i < N; i++)
                lanes.items[i] = Value(pack.items[i]);
        }
    });
    return lanes;
}

template <class Value, int N>
__device__ void store(const MapOperand &operand, const Position &position, const Lanes<Value, N> &lanes)
{
    const int64_t offset = position.offset_in(operand);
    with_element<Value>(operand.type, [&](auto element) {
        using T = decltype(element);
        const bool is_truth = std::is_same_v<T, uint8_t> && operand.type == ELEMENT_BOOL;
        Pack<T, N> pack;
#pragma unroll
        for (int i = 0; i < N; i++)
            pack.items[i] = T(is_truth ? Value(lanes.items[i] != 0) : lanes.items[i]);
        *reinterpret_cast<Pack<T, N> *>(static_cast<T *>(operand.data) + offset) = pack;
    });
}

template <class Value, int N> __global__ void __launch_bounds__(BLOCK) map_kernel(MapArgs args)
{
    __shared__ MapProgram program;
    let_successor_start();
    for (unsigned word = threadIdx.x; word < sizeof program / sizeof(uint32_t); word += BLOCK)
        memcpy(reinterpret_cast<uint32_t *>(&program) + word, reinterpret_cast<const uint32_t *>(args.program) + word,
               sizeof(uint32_t));
    __syncthreads();
    wait_for_predecessor();

    for (uint32_t item = blockIdx.x * BLOCK + threadIdx.x; item < program.count; item += gridDim.x * BLOCK) {
        const Position position(program, item, N);
        Lanes<Value, N> result = {};
        for (int index = 0; index < program.step_count; index++) {
            const MapStep &step = program.steps[index];
            const Lanes<Value, N> b = load(program, step.sources[1], position, result);
            const Lanes<Value, N> c = load(program, step.sources[2], position, result);
            result = load(program, step.sources[0], position, result);
            apply(step, result, b, c);
        }
        store(program.output, position, result);
    }
}

template <class Value> cudaError_t launch_map(const MapArgs &args, const KernelStream &stream)
{
    auto kernel = args.vectorised ? map_kernel<Value, VECTOR_LENGTH> : map_kernel<Value, 1>;
    return launch(kernel, striding_grid(args.most, stream), stream, args);
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(map)
{
    return args->integers ? kernels::launch_map<int64_t>(*args, *stream) : kernels::launch_map<float>(*args, *stream);
}
