/* Softmax. A warp takes each line of adjacent elements, and a thread each line that is strided. */

#include "kernels/elements.cuh"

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

    template <class Combine, class Term> __device__ float reduce(Combine combine, float result, Term term) const
    {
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

__host__ __device__ int lanes_per_line(const Lines &lines)
{
    return lines.inner == 1 ? WARP : 1;
}

template <class T, int N> __global__ void __launch_bounds__(BLOCK) softmax_kernel(SoftmaxArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    const Lines &lines = args.lines;
    const int lanes = lanes_per_line(lines);
    const int64_t index = thread_number() / lanes;
    if (index >= lines.outer * lines.inner)
        return;
    const int64_t first = line_start(lines, index, lines.length);
    const Line<T, N> line = {static_cast<const T *>(args.input) + first,
                             static_cast<T *>(args.output) + first,
                             lines.length / N,
                             lines.inner,
                             int(threadIdx.x) % lanes,
                             lanes};
    const float largest = line.reduce(Maximum(), -INFINITY, [](float x) { return x; });
    const float total = line.reduce(Sum(), 0, [=](float x) { return __expf(x - largest); });
    const float log_total = logf(total), inverse = 1 / total;
    line.transform([=](float x) { return args.logarithm ? x - largest - log_total : __expf(x - largest) * inverse; });
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(softmax)
{
    using namespace kernels;
    const Lines &lines = args->lines;
    const bool vectorised =
        lines.inner == 1 && lines.length % VECTOR_LENGTH == 0 && is_aligned(args->input) && is_aligned(args->output);
    const Grid grid = {divide_up<int64_t>(lines.outer * lines.inner * lanes_per_line(lines), BLOCK), BLOCK};
    return with_float_type(args->type, [&](auto element) {
        using T = decltype(element);
        return launch(vectorised ? softmax_kernel<T, VECTOR_LENGTH> : softmax_kernel<T, 1>, grid, *stream, *args);
    });
}
