/* Reductions. A warp or a thread takes each part of a line. */

#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

template <class Value> __device__ Value term_of(MapOperation term, Value x)
{
    if constexpr (std::is_same_v<Value, float>)
        if (term == MAP_EXP)
            return __expf(x);
    return term == MAP_MULTIPLY ? x * x : term == MAP_ABSOLUTE && x < 0 ? -x : x;
}

template <class T, int N> __global__ void __launch_bounds__(BLOCK) reduce_kernel(ReduceArgs args)
{
    using Value = ValueOf<T>;
    let_successor_start();
    wait_for_predecessor();
    const Lines &lines = args.lines;
    const int lanes = args.by_warps ? WARP : 1, lane = threadIdx.x % lanes;
    const int64_t index = thread_number() / lanes;
    if (index >= lines.outer * args.parts * lines.inner)
        return;
    const int64_t row = index / lines.inner, inner = index - row * lines.inner, outer = row / args.parts;
    const int64_t first = (row - outer * args.parts) * args.part_length;
    const int64_t packs = min(args.part_length, lines.length - first) / N;
    const T *input = static_cast<const T *>(args.input) + (outer * lines.length + first) * lines.inner + inner;
    const Value centre = args.centres ? Value(args.centres[outer * lines.inner + inner]) : 0;

    Value total = with_combination<Value>(args.combination, [&](auto combine, Value result) {
#pragma unroll 4
        for (int64_t at = lane; at < packs; at += lanes) {
            const Pack<T, N> pack = load_pack<T, N>(input, at * lines.inner);
#pragma unroll
            for (int i = 0; i < N; i++)
                result = combine(result, term_of(args.term, Value(pack.items[i]) - centre));
        }
        return args.by_warps ? across_warp(result, combine) : result;
    });
    if constexpr (std::is_same_v<Value, float>) {
        total /= args.divisor;
        total = args.finish == MAP_SQUARE_ROOT ? sqrtf(total) : args.finish == MAP_LOG ? logf(total) : total;
    }
    if (lane == 0)
        store_element(args.output_type, args.output, index, total);
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(reduce)
{
    using namespace kernels;
    const Lines &lines = args->lines;
    const bool vectorised = lines.inner == 1 && lines.length % VECTOR_LENGTH == 0 && is_aligned(args->input);
    const int64_t threads = lines.outer * args->parts * lines.inner * (args->by_warps ? WARP : 1);
    return with_element(args->type, [&](auto element) {
        using T = decltype(element);
        return launch(vectorised ? reduce_kernel<T, VECTOR_LENGTH> : reduce_kernel<T, 1>,
                      {divide_up<int64_t>(threads, BLOCK), BLOCK}, *stream, *args);
    });
}
