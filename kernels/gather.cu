/* Copies slices by index. */

#include "kernels/elements.cuh"

namespace kernels
{
namespace
{

struct GatherParams {
    const GatherProgram *program;
    InputFault *fault;
};

template <class Unit> __global__ void __launch_bounds__(BLOCK) gather_kernel(GatherParams params)
{
    let_successor_start();
    const GatherProgram p = *params.program;
    const Unit *source = static_cast<const Unit *>(p.source);
    Unit *target = static_cast<Unit *>(p.target);
    wait_for_predecessor();

    const int64_t units = p.outer * p.count * p.slice;
    for (int64_t unit = int64_t(blockIdx.x) * BLOCK + threadIdx.x; unit < units; unit += int64_t(gridDim.x) * BLOCK) {
        const int64_t slice = unit / p.slice, outer = slice / p.count, entry = slice - outer * p.count;
        const int64_t index = p.wide_indices ? static_cast<const int64_t *>(p.indices)[entry]
                                             : static_cast<const int32_t *>(p.indices)[entry];
        const bool in_range = index >= -p.limit && index < p.limit;
        if (!in_range && p.node && unit == slice * p.slice)
            *params.fault = {p.node, index, p.limit, false};

        const int64_t picked = !in_range ? 0 : index < 0 ? index + p.limit : index;
        const int64_t place = (outer * p.limit + picked) * p.slice + unit - slice * p.slice;
        target[unit] = in_range ? source[place] : Unit{};
    }
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(gather)
{
    using namespace kernels;
    return with_unit(args->unit, [&](auto unit) {
        return launch(gather_kernel<decltype(unit)>, striding_grid(args->most, *stream), *stream,
                      GatherParams{args->program, stream->fault});
    });
}
