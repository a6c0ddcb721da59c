/* The SM 8.0 kernel's tile shapes. None needs more than the 99 KiB of shared memory that SM 8.6 has. */
#include "kernels/attention/flash_sm80.cuh"

namespace attention
{
namespace
{

template <int WIDTH> struct Tuned;
template <> struct Tuned<64> : sm80::Shape<64, 4, 2, 64, 2> {
};
template <> struct Tuned<128> : sm80::Shape<128, 4, 2, 64, 2> {
};
template <> struct Tuned<256> : sm80::Shape<256, 4, 1, 64, 2> {
};

} // namespace

cudaError_t run_flash_sm80(const Call &call)
{
    return with_half_type_and_width(call.args, [&](auto element, auto width) {
        using T = decltype(element);
        using S = Tuned<decltype(width)::value>;
        return has_plain_scores(call.args) ? sm80::run<T, S, true>(call) : sm80::run<T, S, false>(call);
    });
}

} // namespace attention
