/* Samples an image at the points of a grid. A thread makes each element. */

#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

constexpr int CUBIC_TAPS = 4;

__device__ float bring_inside(const GridSampleArgs &args, float position, float size)
{
    const float low = args.aligns_corners ? 0 : -0.5F, span = args.aligns_corners ? size - 1 : size;
    if (args.padding == GRID_ZEROS)
        return position;
    if (args.padding == GRID_REFLECTION && span > 0)
        position = low + fabsf(remainderf(position - low, 2 * span));
    return fminf(fmaxf(position, 0), size - 1);
}

__device__ float position_of(const GridSampleArgs &args, float coordinate, float size)
{
    const float position = args.aligns_corners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
    return args.taps == CUBIC_TAPS ? position : bring_inside(args, position, size);
}

__device__ float weight_at(int taps, float distance)
{
    constexpr float A = -0.75F; /* of Keys' cubic kernel */
    const float x = fabsf(distance);
    if (taps < CUBIC_TAPS)
        return taps == 1 ? 1 : 1 - x;
    return x <= 1 ? (x - 1) * ((A + 2) * x * x - x - 1) : A * (x - 1) * (x - 2) * (x - 2);
}

__device__ float sample_plane(const GridSampleArgs &args, int64_t plane, int64_t point)
{
    float positions[GRID_MAX_RANK], total = 0;
    int corners = 1;
#pragma unroll
    for (int axis = 0; axis < GRID_MAX_RANK; axis++) {
        if (axis >= args.rank)
            break;
        /* Coordinates name the last axis first. */
        const float coordinate = load_element<float>(args.grid_type, args.grid, (point + 1) * args.rank - 1 - axis);
        positions[axis] = position_of(args, coordinate, args.dims[axis]);
        corners *= args.taps;
    }
    for (int corner = 0; corner < corners; corner++) {
        int64_t offset = plane;
        float weight = 1;
        bool inside = true;
#pragma unroll
        for (int axis = 0, rest = corner; axis < GRID_MAX_RANK; axis++, rest /= args.taps) {
            if (axis >= args.rank)
                break;
            const float position = positions[axis];
            const float tap =
                args.taps == 1 ? rintf(position) : floorf(position) + 1 - args.taps / 2 + rest % args.taps;
            const float at = bring_inside(args, tap, args.dims[axis]);
            inside &= at >= 0 && at < args.dims[axis];
            offset = offset * args.dims[axis] + (inside ? int(at) : 0);
            weight *= weight_at(args.taps, tap - position);
        }
        if (inside)
            total += weight * load_element<float>(args.type, args.image, offset);
    }
    return total;
}

__global__ void __launch_bounds__(BLOCK) grid_sample_kernel(GridSampleArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    for (int64_t item = thread_number(); item < args.batch * args.channels * args.points; item += thread_count()) {
        const int64_t plane = item / args.points, point = item + (plane / args.channels - plane) * args.points;
        store_element(args.type, args.output, item, sample_plane(args, plane, point));
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(grid_sample)
{
    using namespace kernels;
    return launch(grid_sample_kernel, striding_grid(args->batch * args->channels * args->points, *stream), *stream,
                  *args);
}
