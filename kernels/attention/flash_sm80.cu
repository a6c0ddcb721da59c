/* The SM 8.0 kernel's tile shapes. None needs more than the 99 KiB of shared memory that SM 8.6 has. */
#include "kernels/attention/flash_sm80.cuh"

namespace attention
{
namespace
{

template <class T, int WIDTH, bool PLAIN> cudaError_t run_tuned(const Call &call)
{
    constexpr int WARPS = 4, FRAGMENTS = WIDTH > 128 ? 1 : 2, KEYS = WIDTH == 64 && PLAIN ? 128 : 64, BLOCKS_PER_SM = 2;
    return sm80::run<T, sm80::Shape<WIDTH, WARPS, FRAGMENTS, KEYS, BLOCKS_PER_SM>, PLAIN>(call);
}

} // namespace

cudaError_t run_flash_sm80(const Call &call)
{
    return with_half_type_and_width(call.args, [&](auto element, auto width) {
        using T = decltype(element);
        constexpr int WIDTH = decltype(width)::value;
        return has_plain_scores(call.args) ? run_tuned<T, WIDTH, true>(call) : run_tuned<T, WIDTH, false>(call);
    });
}

} // namespace attention
