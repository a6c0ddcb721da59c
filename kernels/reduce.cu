/* Reductions and softmax. A warp takes each line of adjacent elements, and a thread each line that is strided. */

#include "kernels/common.cuh"

namespace kernels
{
namespace
{

/* One thread's share of a line, in packs of N elements. */
template <class T, int N> struct Line {
    const T *input;
    T *output;
    int64_t packs, stride;
    int lane, lanes;

    template <class Combine, class Term> __device__ float reduce(Combine combine, Term term) const
    {
        float result = Combine::neutral;
#pragma unroll 4
        for (int64_t index = lane; index < packs; index += lanes) {
            const Pack<T, N> pack = load_pack<T, N>(input, index * stride);
#pragma unroll
            for (int i = 0; i < N; i++)
                result = combine(result, term(float(pack.items[i])));
        }
        return lanes == 1 ? result : across_warp(result, combine);
    }

    template <class Function> __device__ void transform(Function function) const
    {
#pragma unroll 4
        for (int64_t index = lane; index < packs; index += lanes) {
            const Pack<T, N> pack = load_pack<T, N>(input, index * stride);
            float values[N];
#pragma unroll
            for (int i = 0; i < N; i++)
                values[i] = function(float(pack.items[i]));
            store_pack<T>(output, index * stride, values);
        }
    }
};

template <class T, int N> __device__ void normalise(const Line<T, N> &line, bool logarithm)
{
    const float largest = line.reduce(Maximum(), [](float x) { return x; });
    const float total = line.reduce(Sum(), [=](float x) { return __expf(x - largest); });
    const float log_total = logf(total), inverse = 1 / total;
    line.transform([=](float x) { return logarithm ? x - largest - log_total : __expf(x - largest) * inverse; });
}

template <class T, int N> __device__ float summarise(const Line<T, N> &line, Reduction reduction)
{
    const auto itself = [](float x) { return x; };
    if (reduction == REDUCE_MAXIMUM)
        return line.reduce(Maximum(), itself);
    if (reduction == REDUCE_MINIMUM)
        return line.reduce(Minimum(), itself);
    const bool squares = reduction == REDUCE_SUM_OF_SQUARES || reduction == REDUCE_L2;
    const float total = line.reduce(Sum(), [=](float x) {
        return squares ? x * x : reduction == REDUCE_L1 ? fabsf(x) : x;
    });
    return reduction == REDUCE_MEAN ? total / float(line.packs * N) : reduction == REDUCE_L2 ? sqrtf(total) : total;
}

__host__ __device__ int lanes_per_line(const ReduceArgs &args)
{
    return args.inner == 1 ? WARP : 1;
}

template <class T, int N> __global__ void __launch_bounds__(BLOCK) reduce_kernel(ReduceArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    const int lanes = lanes_per_line(args);
    const int64_t index = (int64_t(blockIdx.x) * BLOCK + threadIdx.x) / lanes;
    if (index >= args.outer * args.inner)
        return;
    const int64_t first = index / args.inner * args.length * args.inner + index % args.inner;
    T *output = static_cast<T *>(args.output);
    const Line<T, N> line = {static_cast<const T *>(args.input) + first,
                             output + first,
                             args.length / N,
                             args.inner,
                             int(threadIdx.x) % lanes,
                             lanes};
    if (args.reduction == REDUCE_SOFTMAX || args.reduction == REDUCE_LOG_SOFTMAX) {
        normalise(line, args.reduction == REDUCE_LOG_SOFTMAX);
        return;
    }
    const float result = summarise(line, args.reduction);
    if (line.lane == 0)
        output[index] = T(result);
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(reduce)
{
    using namespace kernels;
    const bool vectorised =
        args->inner == 1 && args->length % VECTOR_LENGTH == 0 && is_aligned(args->input) && is_aligned(args->output);
    const Grid grid = {divide_up<int64_t>(args->outer * args->inner * lanes_per_line(*args), BLOCK), BLOCK};
    return with_float_type(args->type, [&](auto element) {
        using T = decltype(element);
        return launch(vectorised ? reduce_kernel<T, VECTOR_LENGTH> : reduce_kernel<T, 1>, grid, *stream, *args);
    });
}
