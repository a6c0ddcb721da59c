/* The gated activation between the two products of an MLP. */

#include "kernels/common.cuh"

namespace kernels
{
namespace
{

template <class T> __global__ void __launch_bounds__(BLOCK) gate_kernel(ProductArgs args)
{
    let_successor_start();
    const unsigned packs = args.columns / VECTOR_LENGTH, blocks_per_row = divide_up<unsigned>(packs, BLOCK);
    /* The last rows were written last, and are the likeliest to be in L2 still. */
    const int64_t row = args.rows - 1 - blockIdx.x / blocks_per_row;
    const unsigned index = blockIdx.x % blocks_per_row * BLOCK + threadIdx.x;
    wait_for_predecessor();
    if (index >= packs)
        return;

    const Pack<T> gate = load_pack<T, VECTOR_LENGTH>(args.halves, 2 * row * packs + index);
    const Pack<T> up = load_pack<T, VECTOR_LENGTH>(args.halves, (2 * row + 1) * packs + index);
    float values[VECTOR_LENGTH];
    const auto fill = [&](MapOperation activation) {
#pragma unroll
        for (int i = 0; i < VECTOR_LENGTH; i++)
            values[i] = activate(activation, float(gate.items[i])) * float(up.items[i]);
    };
    /* The usual one gets code without a branch for each element. */
    if (args.activation == MAP_SILU)
        fill(MAP_SILU);
    else
        fill(args.activation);
    store_pack<T>(args.output, row * packs + index, values);
}

} // namespace
} // namespace kernels

cudaError_t gate_run(const ProductArgs *args, const KernelStream *stream)
{
    using namespace kernels;
    const Grid grid = {args->rows * divide_up<int64_t>(args->columns / VECTOR_LENGTH, BLOCK), BLOCK};
    return with_float_type(args->type,
                           [&](auto element) { return launch(gate_kernel<decltype(element)>, grid, *stream, *args); });
}
