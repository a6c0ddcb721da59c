/*
 * Chooses a token for each row, one block each, without sorting: the cuts for top-k and top-p are found a few bits at
 * a time. All sums have a fixed order, so equal draws give equal tokens.
 */

#include "kernels/common.cuh"

namespace kernels
{
namespace
{

constexpr int THREADS = 1024, WARPS = THREADS / WARP;
constexpr int KEY_BITS = 32, DIGIT_BITS = 4, DIGITS = 1 << DIGIT_BITS;
constexpr uint32_t SIGN = 1U << (KEY_BITS - 1);

/* The leading bits of a key that can tell two logits of this type apart, in whole digits. */
template <class T> constexpr int TELLING_BITS = std::is_same_v<T, float> ? KEY_BITS : std::is_same_v<T, half> ? 20 : 16;

/* Keys are ordered as their logits are. */
__device__ uint32_t key_of(float logit)
{
    const uint32_t bits = __float_as_uint(logit);
    return logit < 0 ? ~bits : bits | SIGN;
}

template <class T> struct Logits {
    const T *values;
    int count;
    float largest, temperature;

    /* A NaN is never chosen over a number. */
    __device__ float at(int token) const
    {
        const float value = float(values[token]);
        return value == value ? value : -INFINITY;
    }

    __device__ float weight(float logit) const
    {
        return logit == largest ? 1 : expf((logit - largest) / temperature);
    }

    template <class Visit> __device__ void each(Visit visit) const
    {
#pragma unroll 8
        for (int token = threadIdx.x; token < count; token += THREADS)
            visit(token, at(token));
    }
};

template <class T> __device__ int likeliest(const Logits<T> &logits)
{
    unsigned long long best = 0;
    logits.each([&](int token, float logit) {
        best = Maximum()(best, static_cast<unsigned long long>(key_of(logit)) << KEY_BITS | ~uint32_t(token));
    });
    return int(~uint32_t(across_block(best, Maximum())));
}

/* Leaves each digit's sum over the block in `totals`. */
__device__ void add_up(const float (&sums)[DIGITS], float *totals)
{
    __shared__ float of_warps[WARPS][DIGITS];
#pragma unroll
    for (int digit = 0; digit < DIGITS; digit++) {
        const float sum = across_warp(sums[digit], Sum());
        if (threadIdx.x % WARP == 0)
            of_warps[threadIdx.x / WARP][digit] = sum;
    }
    __syncthreads();
    if (threadIdx.x < DIGITS) {
        float total = 0;
        for (int warp = 0; warp < WARPS; warp++)
            total += of_warps[warp][threadIdx.x];
        totals[threadIdx.x] = total;
    }
    __syncthreads();
}

/* The highest cut, not below `floor`, such that the logits whose keys reach it measure at least `wanted`. */
template <class T, class Measure>
__device__ uint32_t find_cut(const Logits<T> &logits, uint32_t floor, float wanted, Measure measure)
{
    __shared__ float totals[DIGITS];
    uint32_t cut = 0;
    for (int shift = KEY_BITS - DIGIT_BITS; shift >= KEY_BITS - TELLING_BITS<T>; shift -= DIGIT_BITS) {
        float sums[DIGITS] = {};
        logits.each([&](int, float logit) {
            const uint32_t key = key_of(logit), own = (key - cut) >> shift;
            if (key < floor || key < cut || own >= DIGITS)
                return;
            const float amount = measure(logit);
#pragma unroll
            for (uint32_t digit = 0; digit < DIGITS; digit++)
                sums[digit] += digit == own ? amount : 0;
        });
        add_up(sums, totals);
        uint32_t digit = DIGITS - 1;
        for (; digit > 0 && (totals[digit] < wanted || totals[digit] == 0); digit--)
            wanted -= totals[digit];
        cut |= digit << shift;
    }
    return max(cut, floor);
}

template <class T> __device__ float weight_from(const Logits<T> &logits, uint32_t cut)
{
    float total = 0;
    logits.each([&](int, float logit) { total += key_of(logit) >= cut ? logits.weight(logit) : 0; });
    return across_block(total, Sum());
}

/* Narrows the range of ids to one warp's part of it at a time. */
template <class T> __device__ int draw_token(const Logits<T> &logits, uint32_t cut, float target)
{
    __shared__ float of_parts[WARPS];
    int first = 0, end = logits.count;
    while (end - first > 1) {
        const int length = divide_up(end - first, WARPS), start = first + int(threadIdx.x) / WARP * length;
        float sum = 0;
#pragma unroll 4
        for (int token = start + threadIdx.x % WARP; token < min(start + length, end); token += WARP)
            sum += key_of(logits.at(token)) >= cut ? logits.weight(logits.at(token)) : 0;
        sum = across_warp(sum, Sum());
        if (threadIdx.x % WARP == 0)
            of_parts[threadIdx.x / WARP] = sum;
        __syncthreads();

        /* If rounding carries the target past the end, the last part with a candidate is taken. */
        int chosen = 0;
        float before = 0, running = 0;
        for (int part = 0; part < WARPS && running <= target; part++) {
            if (of_parts[part] > 0) {
                chosen = part;
                before = running;
            }
            running += of_parts[part];
        }
        __syncthreads();
        target -= before;
        first += chosen * length;
        end = min(first + length, end);
    }
    return first;
}

template <class T> __global__ void __launch_bounds__(THREADS) sample_kernel(SampleArgs args)
{
    let_successor_start();
    wait_for_predecessor();
    Logits<T> logits = {static_cast<const T *>(args.logits) + blockIdx.x * args.row_stride, args.vocabulary, 0,
                        args.temperature};
    int token = likeliest(logits);
    if (args.temperature > 0) {
        logits.largest = logits.at(token);
        uint32_t cut = 0;
        if (args.top_k > 0 && args.top_k < args.vocabulary)
            cut = find_cut(logits, cut, float(args.top_k), [](float) { return 1.0F; });
        if (args.top_p < 1)
            cut = find_cut(logits, cut, args.top_p * weight_from(logits, cut),
                           [&](float logit) { return logits.weight(logit); });
        token = draw_token(logits, cut, args.draws[blockIdx.x] * weight_from(logits, cut));
    }
    if (threadIdx.x == 0)
        args.tokens[blockIdx.x] = token;
}

} // namespace
} // namespace kernels

DEFINE_KERNEL(sample)
{
    using namespace kernels;
    return with_float_type(args->type, [&](auto element) {
        return launch(sample_kernel<decltype(element)>, {args->rows, THREADS}, *stream, *args);
    });
}
