/* The best elements of each line. A block takes a line, and goes through it once for each element that it picks. */

#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

constexpr int MAX_THREADS = 1024, ELEMENTS_PER_THREAD = 8;

/* Orders like the number, with both zeros alike and NaN above all. */
__device__ int64_t key_of(float value)
{
    const int64_t magnitude = __float_as_int(fabsf(value));
    return value != value ? INT32_MAX : value < 0 ? -magnitude : magnitude;
}

__device__ int64_t key_of(int64_t value)
{
    return value;
}

/* No two elements of a line are equal. */
struct Merit {
    int64_t key, tie;

    __device__ bool operator<(const Merit &other) const
    {
        return key != other.key ? key < other.key : tie < other.tie;
    }
};

template <class Value> __global__ void __launch_bounds__(MAX_THREADS) top_kernel(TopArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    const Lines &lines = args.lines;
    const int64_t first = line_start(lines, blockIdx.x, lines.length);
    const auto element = [&](int64_t index) {
        return load_element<Value>(args.type, args.input, first + index * lines.inner);
    };
    Merit last = {INT64_MAX, INT64_MAX};
    for (int64_t rank = 0; rank < args.count; rank++) {
        Merit best = {INT64_MIN, INT64_MIN};
        for (int64_t index = threadIdx.x; index < lines.length; index += blockDim.x) {
            const int64_t key = key_of(element(index));
            const Merit merit = {args.largest ? key : ~key, args.prefers_last ? index : -index};
            best = best < merit && merit < last ? merit : best;
        }
        last.key = across_block(best.key, Maximum());
        last.tie = across_block(best.key == last.key ? best.tie : INT64_MIN, Maximum());
        if (threadIdx.x > 0)
            continue;
        const int64_t place = line_start(lines, blockIdx.x, args.count) + rank * lines.inner, index = llabs(last.tie);
        args.indices[place] = index;
        if (args.values)
            store_element(args.type, args.values, place, element(index));
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(top)
{
    using namespace kernels;
    const Lines &lines = args->lines;
    const int64_t threads = divide_up<int64_t>(lines.length, WARP * ELEMENTS_PER_THREAD) * WARP;
    const Grid grid = {lines.outer * lines.inner, int(std::min<int64_t>(threads, MAX_THREADS))};
    return launch(is_float(args->type) ? top_kernel<float> : top_kernel<int64_t>, grid, *stream, *args);
}
