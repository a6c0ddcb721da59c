/* Pools or interpolates along one axis. */

#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

__global__ void __launch_bounds__(BLOCK) resample_kernel(ResampleArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    const Lines &lines = args.lines;
    for (int64_t item = thread_number(); item < lines.outer * args.positions * lines.inner; item += thread_count()) {
        const int64_t row = item / lines.inner, outer = row / args.positions;
        const int64_t first = outer * lines.length * lines.inner + item - row * lines.inner;
        const int64_t first_tap = (row - outer * args.positions) * args.taps;
        float result = args.fill;
        for (int64_t tap = first_tap; tap < first_tap + args.taps && args.sources[tap] >= 0; tap++) {
            const float x = load_element<float>(args.type, args.input, first + args.sources[tap] * lines.inner);
            if (args.weights)
                result = fmaf(args.weights[tap], x, tap == first_tap ? 0 : result);
            else
                result = tap == first_tap ? x : fmaxf(result, x);
        }
        store_element(args.output_type, args.output, item, result);
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(resample)
{
    using namespace kernels;
    const int64_t items = args->lines.outer * args->positions * args->lines.inner;
    return launch(resample_kernel, striding_grid(items, *stream), *stream, *args);
}
