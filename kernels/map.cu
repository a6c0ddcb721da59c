/* Follows a short program for each element, or vector of elements, of strided tensors. */

#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

struct MapParams {
    const MapProgram *program;
    InputFault *fault;
};

__device__ float softplus(float x)
{
    return x != x ? x : fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

__device__ float within_unit(float x)
{
    return x < 0 ? 0 : x > 1 ? 1 : x;
}

/* From the remainder with the dividend's sign to the one with the divisor's. */
template <class Value> __device__ Value floored(Value remainder, Value divisor)
{
    return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

/* Out of line, so that the code of the common operations stays small. */
__device__ __noinline__ float apply_rare(MapOperation operation, float a, float b, float parameter, float second)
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
        /* Rounded as on the host: buckets of relative positions cut it to an integer right at their edges. */
        return float(log(double(a)));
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
        return softplus(a);
    case MAP_SCALED_SILU:
        return a * sigmoid(parameter * a);
    case MAP_LEAKY_RELU:
        return a < 0 ? parameter * a : a;
    case MAP_TAN:
        return tanf(a);
    case MAP_COSH:
        return coshf(a);
    case MAP_SINH:
        return sinhf(a);
    case MAP_ACOS:
        return acosf(a);
    case MAP_ASIN:
        return asinf(a);
    case MAP_ATAN:
        return atanf(a);
    case MAP_ACOSH:
        return acoshf(a);
    case MAP_ASINH:
        return asinhf(a);
    case MAP_ATANH:
        return atanhf(a);
    case MAP_EXPM1:
        return expm1f(a);
    case MAP_LOG1P:
        return log1pf(a);
    case MAP_ROUND:
        return rintf(a);
    case MAP_REMAINDER:
        return fmodf(a, b);
    case MAP_MODULO:
        return floored(fmodf(a, b), b);
    case MAP_THRESHOLDED_RELU:
        return a > parameter ? a : 0;
    case MAP_SELU:
        return second * (a > 0 ? a : parameter * expm1f(a));
    case MAP_CELU:
        return a > 0 ? a : parameter * expm1f(a / parameter);
    case MAP_HARD_SIGMOID:
        return within_unit(parameter * a + second);
    case MAP_SHRINK:
        return a < -parameter ? a + second : a > parameter ? a - second : 0;
    case MAP_HARD_SWISH:
        return a * within_unit(a / 6 + 0.5F);
    case MAP_MISH:
        return a * tanhf(softplus(a));
    case MAP_SOFTSIGN:
        return a / (1 + fabsf(a));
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
    case MAP_IS_INFINITE:
        EACH_LANE(isinf(x) && (x > 0 ? step.parameter : step.second_parameter) != 0);
    case MAP_SCALE:
        EACH_LANE(x * step.parameter);
    case MAP_CLAMP:
        EACH_LANE(Minimum()(Maximum()(x, step.parameter), step.second_parameter));
    case MAP_OFFSET:
        EACH_LANE(x + step.parameter);
    case MAP_GELU:
        EACH_LANE(activate(MAP_GELU, x));
    case MAP_SIGMOID:
        EACH_LANE(sigmoid(x));
    case MAP_ROUND_TO_FLOAT16:
        EACH_LANE(float(half(x)));
    case MAP_ROUND_TO_BFLOAT16:
        EACH_LANE(float(nv_bfloat16(x)));
    default:
        EACH_LANE(apply_rare(step.operation, x, y, step.parameter, step.second_parameter));
    }
}

__device__ __noinline__ int64_t divide(MapOperation operation, int64_t a, int64_t b)
{
    if (b == 0 || b == -1)
        return operation == MAP_DIVIDE ? int64_t(uint64_t(a) * uint64_t(b)) : 0;
    return operation == MAP_DIVIDE ? a / b : operation == MAP_REMAINDER ? a % b : floored(a % b, b);
}

/* False after a division by zero. */
template <int N>
__device__ bool apply_to_integers(const MapStep &step, Lanes<int64_t, N> &a, const Lanes<int64_t, N> &b)
{
    constexpr uint64_t BITS = 64;
    bool valid = true;
    switch (step.operation) {
    case MAP_BITWISE_NOT:
        EACH_LANE(~x);
    case MAP_BITWISE_AND:
        EACH_LANE(x & y);
    case MAP_BITWISE_OR:
        EACH_LANE(x | y);
    case MAP_BITWISE_XOR:
        EACH_LANE(x ^ y);
    case MAP_SHIFT_LEFT:
        EACH_LANE(uint64_t(y) < BITS ? int64_t(uint64_t(x) << y) : 0);
    case MAP_SHIFT_RIGHT:
        EACH_LANE(x >> (uint64_t(y) < BITS ? y : BITS - 1));
    default:
        EACH_LANE((valid &= y != 0, divide(step.operation, x, y)));
    }
    return valid;
}

template <class Value, int N> __device__ bool apply(const MapStep &step, Lanes<Value, N> &a, const Lanes<Value, N> &b)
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
    case MAP_SIGN:
        EACH_LANE(x > 0 ? 1 : x < 0 ? -1 : x);
    case MAP_PRELU:
        EACH_LANE(x < 0 ? x * y : x);
    default:
        if constexpr (std::is_same_v<Value, float>)
            apply_to_floats(step, a, b);
        else
            return apply_to_integers(step, a, b);
    }
    return true;
}

/* One thread's elements. */
struct Share {
    Position position;
    int count; /* less than all lanes only where operands are scattered */
};

/* `lanes` stay as they are for a source that is no input. Those past the count repeat the first. */
template <class Value, int N>
__device__ void load(const MapProgram &program, int source, const Share &share, Lanes<Value, N> &lanes)
{
    if (source < 0)
        return;
    const MapOperand &operand = program.inputs[source];
    const int64_t offset = share.position.offset(operand.strides), stride = operand.lane_stride;
    with_element<Value>(operand.type, [&](auto element) {
        using T = decltype(element);
        const T *first = static_cast<const T *>(operand.data) + offset;
        if (N == 1 || stride == 0) {
            const Value value = Value(*first);
#pragma unroll
            for (int i = 0; i < N; i++)
                lanes.items[i] = value;
        } else if (operand.is_scattered) {
#pragma unroll
            for (int i = 0; i < N; i++)
                lanes.items[i] = Value(first[(i < share.count ? i : 0) * stride]);
        } else {
            const Pack<T, N> pack = load_pack<T, N>(first, 0);
#pragma unroll
            for (int i = 0; i < N; i++)
                lanes.items[i] = Value(pack.items[i]);
        }
    });
}

template <class Value, int N>
__device__ void store(const MapOperand &operand, const Share &share, const Lanes<Value, N> &lanes)
{
    const int64_t offset = share.position.offset(operand.strides);
    with_element<Value>(operand.type, [&](auto element) {
        using T = decltype(element);
        const bool is_truth = std::is_same_v<T, uint8_t> && operand.type == ELEMENT_BOOL;
        T *first = static_cast<T *>(operand.data) + offset;
        Pack<T, N> pack;
#pragma unroll
        for (int i = 0; i < N; i++)
            pack.items[i] = T(is_truth ? Value(lanes.items[i] != 0) : lanes.items[i]);
        if (N == VECTOR_LENGTH && operand.is_scattered) {
#pragma unroll
            for (int i = 0; i < N; i++)
                if (i < share.count)
                    first[i * operand.lane_stride] = pack.items[i];
        } else {
            *reinterpret_cast<Pack<T, N> *>(first) = pack;
        }
    });
}

/* False after a division by zero. */
template <class Value, int N>
__device__ bool take_step(const MapProgram &program, const MapStep &step, const Share &share, Lanes<Value, N> &result)
{
    Lanes<Value, N> b = result;
    if (step.operation != MAP_WHERE) {
        load(program, step.sources[0], share, result);
        load(program, step.sources[1], share, b);
        return apply(step, result, b);
    }
    load(program, step.sources[0], share, b);
    unsigned truths = 0;
#pragma unroll
    for (int i = 0; i < N; i++)
        truths |= unsigned(b.items[i] != 0) << i;
    b = result;
    load(program, step.sources[1], share, result);
    load(program, step.sources[2], share, b);
#pragma unroll
    for (int i = 0; i < N; i++)
        result.items[i] = truths >> i & 1 ? result.items[i] : b.items[i];
    return true;
}

constexpr int resident_blocks(int lanes)
{
    return lanes > VECTOR_LENGTH ? 2 : 3;
}

template <class Value, int N> __global__ void __launch_bounds__(BLOCK, resident_blocks(N)) map_kernel(MapParams params)
{
    __shared__ MapProgram program;
    let_successor_start();
    share_program(program, params.program);
    wait_for_predecessor();

    for (uint32_t item = blockIdx.x * BLOCK + threadIdx.x; item < program.count; item += gridDim.x * BLOCK) {
        Share share = {Position(program.dims, program.rank, item), N};
        if constexpr (N == VECTOR_LENGTH)
            share.count = int(program.lane_extent - share.position.along(program.lane_axis) * N);
        Lanes<Value, N> result = {};
        for (int index = 0; index < program.step_count; index++)
            if (!take_step(program, program.steps[index], share, result))
                *params.fault = {program.node, 0, 0, true};
        store(program.output, share, result);
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(map)
{
    using namespace kernels;
    auto kernel = args->integers ? map_kernel<int64_t, 1> : map_kernel<float, 1>;
    if (args->lanes == VECTOR_LENGTH)
        kernel = args->integers ? map_kernel<int64_t, VECTOR_LENGTH> : map_kernel<float, VECTOR_LENGTH>;
    else if (args->lanes > VECTOR_LENGTH)
        kernel = map_kernel<float, 2 * VECTOR_LENGTH>;
    /* Each block starts by waiting for the program, so there is only one wave of them. */
    const Grid grid = striding_grid(args->most, *stream, resident_blocks(args->lanes));
    return launch(kernel, grid, *stream, MapParams{args->program, stream->fault});
}
