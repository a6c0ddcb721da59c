/* Gathers and scatters elements by tuples of indices, with any strides. */

#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

struct IndexParams {
    IndexArgs args;
    InputFault *fault;
};

/* False if an index is out of range. */
__device__ bool find_place(const IndexProgram &p, const Position &position, InputFault *fault, int64_t &place)
{
    place = position.offset(p.data_strides);
    int64_t at = position.offset(p.index_strides);
#pragma unroll 1
    for (int axis = 0; axis < p.depth; axis++, at += p.tuple_stride) {
        const int64_t index =
            p.wide_indices ? static_cast<const int64_t *>(p.indices)[at] : static_cast<const int32_t *>(p.indices)[at];
        const int64_t limit = p.limits[axis];
        if (index < -limit || index >= limit) {
            *fault = {p.node, index, limit, false};
            return false;
        }
        place += (index < 0 ? index + limit : index) * p.steps[axis];
    }
    return true;
}

template <class Value> __device__ void combine_atomically(Combination combination, Value *target, Value update)
{
    using Bits = std::conditional_t<sizeof(Value) == sizeof(unsigned), unsigned, unsigned long long>;
    Bits *word = reinterpret_cast<Bits *>(target), seen = *word, assumed, combined;
    do {
        Value value;
        assumed = seen;
        memcpy(&value, &assumed, sizeof value);
        value = with_combination<Value>(combination, [&](auto combine, Value) { return combine(value, update); });
        memcpy(&combined, &value, sizeof value);
        seen = atomicCAS(word, assumed, combined);
    } while (seen != assumed);
}

template <class Unit> __device__ void write_unit(Combination, Unit *target, Unit unit)
{
    *target = unit;
}

__device__ void write_unit(Combination combination, float *target, float update)
{
    if (combination == COMBINE_SUM)
        atomicAdd(target, update);
    else
        combine_atomically(combination, target, update);
}

__device__ void write_unit(Combination combination, int64_t *target, int64_t update)
{
    if (combination == COMBINE_SUM)
        atomicAdd(reinterpret_cast<unsigned long long *>(target), update);
    else
        combine_atomically(combination, target, update);
}

/* Units that are numbers combine, and unsigned ones are only moved. */
template <class Unit> __global__ void __launch_bounds__(BLOCK) index_kernel(IndexParams params)
{
    __shared__ IndexProgram p;
    let_successor_start();
    share_program(p, params.args.program);
    wait_for_predecessor();

    const uint32_t items = p.count * uint32_t(divide_up<int64_t>(p.repeats, INDEX_REPEATS));
    for (uint32_t item = blockIdx.x * BLOCK + threadIdx.x; item < items; item += gridDim.x * BLOCK) {
        const int64_t first = int64_t(item / p.count) * INDEX_REPEATS, repeats = p.repeats - first;
        const Position position(p.dims, p.rank, item % p.count);
        int64_t place;
        if (!find_place(p, position, params.fault, place))
            continue;
        Unit *walked =
            static_cast<Unit *>(p.walked) + position.offset(p.walked_strides) + first * p.walked_repeat_stride;
        Unit *data = static_cast<Unit *>(p.data) + place + first * p.data_repeat_stride;
        Unit *source = p.scatters ? walked : data, *target = p.scatters ? data : walked, units[INDEX_REPEATS];
        const int64_t source_stride = p.scatters ? p.walked_repeat_stride : p.data_repeat_stride;
        const int64_t target_stride = p.scatters ? p.data_repeat_stride : p.walked_repeat_stride;
#pragma unroll
        for (int i = 0; i < INDEX_REPEATS; i++)
            units[i] = i < repeats ? source[i * source_stride] : Unit{};
#pragma unroll
        for (int i = 0; i < INDEX_REPEATS; i++)
            if (i < repeats)
                write_unit(params.args.combination, target + i * target_stride, units[i]);
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(index)
{
    using namespace kernels;
    const auto run = [&](auto unit) {
        return launch(index_kernel<decltype(unit)>, striding_grid(args->most, *stream), *stream,
                      IndexParams{*args, stream->fault});
    };
    if (args->combination == COMBINE_NOTHING)
        return with_unit(args->unit, run);
    return args->unit == sizeof(float) ? run(float()) : run(int64_t());
}
