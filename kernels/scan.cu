/* Running sums and products. A warp takes each line of adjacent elements, and a thread each line that is strided. */

#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

__host__ __device__ int lanes_per_line(const Lines &lines)
{
    return lines.inner == 1 ? WARP : 1;
}

template <class Value> __global__ void __launch_bounds__(BLOCK) scan_kernel(ScanArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    const Lines &lines = args.lines;
    const int lanes = lanes_per_line(lines), lane = threadIdx.x % lanes;
    const int64_t line = thread_number() / lanes;
    if (line >= lines.outer * lines.inner)
        return;
    const auto combine = [&](Value a, Value b) { return args.multiplies ? a * b : a + b; };
    const Value neutral = args.multiplies ? 1 : 0;
    const int64_t first = line_start(lines, line, lines.length);
    const auto place = [&](int64_t rank) {
        return first + (args.reverse ? lines.length - 1 - rank : rank) * lines.inner;
    };
    Value before = neutral;
    for (int64_t rank = lane; rank - lane < lines.length; rank += lanes) {
        const int64_t source = rank - args.exclusive;
        Value total =
            source >= 0 && rank < lines.length ? load_element<Value>(args.type, args.input, place(source)) : neutral;
        for (int distance = 1; distance < lanes; distance *= 2) {
            const Value earlier = __shfl_up_sync(ALL_LANES, total, distance);
            total = lane >= distance ? combine(earlier, total) : total;
        }
        total = combine(before, total);
        if (rank < lines.length)
            store_element(args.type, args.output, place(rank), total);
        before = lanes == 1 ? total : __shfl_sync(ALL_LANES, total, WARP - 1);
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(scan)
{
    using namespace kernels;
    const Lines &lines = args->lines;
    const Grid grid = {divide_up<int64_t>(lines.outer * lines.inner * lanes_per_line(lines), BLOCK), BLOCK};
    return launch(is_float(args->type) ? scan_kernel<float> : scan_kernel<int64_t>, grid, *stream, *args);
}
