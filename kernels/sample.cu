/*
 * Chooses a token for each row, one block each, without sorting: the cuts for top-k and top-p come from histograms of
 * the logits' bits. Sums are of integers or have a fixed order, so equal draws give equal tokens.
 */

#include "kernels/attention/rows.cuh"
#include "kernels/common.cuh"

namespace kernels
{
namespace
{

constexpr int THREADS = 1024, WARPS = THREADS / WARP;
constexpr int DIGIT_BITS = 12, DIGITS = 1 << DIGIT_BITS, OWN_DIGITS = DIGITS / THREADS;
constexpr float WHOLE_WEIGHT = 0x1p31F;

template <class T> constexpr int KEY_BITS = sizeof(T) * CHAR_BIT;

/* Keys are ordered as their logits are. */
template <class T> __device__ uint32_t key_of(float logit)
{
    constexpr uint32_t SIGN = 1U << (KEY_BITS<T> - 1);
    const T own = T(logit + 0.0F);
    std::conditional_t<sizeof(T) == sizeof(float), uint32_t, uint16_t> bits;
    memcpy(&bits, &own, sizeof own);
    return bits & SIGN ? decltype(bits)(~bits) : bits | SIGN;
}

/* Minus infinity for a key below all logits, and NaN for one above. */
template <class T> __device__ float logit_of(uint32_t key)
{
    constexpr uint32_t SIGN = 1U << (KEY_BITS<T> - 1);
    const std::conditional_t<sizeof(T) == sizeof(float), uint32_t, uint16_t> bits = key & SIGN ? key ^ SIGN : ~key;
    T own;
    memcpy(static_cast<void *>(&own), &bits, sizeof own);
    return key & SIGN ? float(own) : fmaxf(float(own), -INFINITY);
}

template <class T> using Two = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;

/* NaN if it holds one. */
template <class T> __device__ float largest_in(const Word &word)
{
    if constexpr (sizeof(T) == sizeof(float)) {
        float values[PER_WORD<T>];
        unpack<T>(word, values);
        return Maximum()(Maximum()(values[0], values[1]), Maximum()(values[2], values[3]));
    } else {
        Two<T> pairs[PER_WORD<T> / 2];
        memcpy(static_cast<void *>(pairs), &word, sizeof word);
        const auto most = __hmax2_nan(__hmax2_nan(pairs[0], pairs[1]), __hmax2_nan(pairs[2], pairs[3]));
        return float(__hmax_nan(most.x, most.y));
    }
}

template <class T> __device__ bool has_any_between(const Word &word, float low, float high)
{
    bool has_none = true;
    if constexpr (sizeof(T) == sizeof(float)) {
        float values[PER_WORD<T>];
        unpack<T>(word, values);
#pragma unroll
        for (const float value : values)
            has_none &= fminf(fmaxf(value, low), high) != value;
    } else {
        Two<T> pairs[PER_WORD<T> / 2];
        memcpy(static_cast<void *>(pairs), &word, sizeof word);
#pragma unroll
        for (const Two<T> pair : pairs)
            has_none &= __hbne2(__hmin2(__hmax2(pair, {T(low), T(low)}), {T(high), T(high)}), pair);
    }
    return !has_none;
}

/* A row in whole words. What they hold before and after it counts as minus infinity. */
template <class T> struct Logits {
    static constexpr int N = PER_WORD<T>;
    using Values = float[N];
    T *row;
    int count, before, words;
    float own_largest = 0; /* among this thread's words */
    float largest = 0, power_per_unit = attention::LOG2_E;

    __device__ Logits(T *row, int count)
        : row(row), count(count), before(reinterpret_cast<uintptr_t>(row) % sizeof(Word) / sizeof(T)),
          words(divide_up(before + count, N))
    {
    }

    __device__ Word fetch(int word) const
    {
        return reinterpret_cast<const Word *>(row - before)[word];
    }

    __device__ Word trimmed(int word, Word fetched) const
    {
        if (word > 0 && word < words - 1)
            return fetched;
        T items[N];
        memcpy(static_cast<void *>(items), &fetched, sizeof fetched);
#pragma unroll
        for (int i = 0; i < N; i++)
            items[i] = unsigned(word * N + i - before) < unsigned(count) ? items[i] : T(-INFINITY);
        memcpy(&fetched, items, sizeof fetched);
        return fetched;
    }

    __device__ void read(int word, Values &values) const
    {
        unpack<T>(trimmed(word, fetch(word)), values);
    }

    /* Calls `visit(place, word)`. Several words are on their way at a time. */
    template <class Visit> __device__ void each_word(int first, int end, int step, Visit visit) const
    {
        constexpr int AT_ONCE = 4;
#pragma unroll 1
        for (; first < end; first += AT_ONCE * step) {
            Word fetched[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                fetched[i] = fetch(min(first + i * step, end - 1));
#pragma unroll
            for (int i = 0; i < AT_ONCE && first + i * step < end; i++)
                visit(first + i * step, trimmed(first + i * step, fetched[i]));
        }
    }

    /* Visits all from `floor` to `ceiling`, and some others. */
    template <class Visit>
    __device__ void each(float floor, float ceiling, int first, int end, int step, Visit visit) const
    {
        each_word(first, end, step, [&](int, const Word &word) {
            if (ceiling == INFINITY ? largest_in<T>(word) < floor : !has_any_between<T>(word, floor, ceiling))
                return;
            Values values;
            unpack<T>(word, values);
#pragma unroll
            for (const float value : values)
                visit(value);
        });
    }

    template <class Visit> __device__ void each(float floor, float ceiling, Visit visit) const
    {
        if (own_largest >= floor)
            each(floor, ceiling, threadIdx.x, words, THREADS, visit);
    }

    __device__ float weight(float logit, float floor = -INFINITY) const
    {
        return logit >= floor ? attention::fast_exp2((logit - largest) * power_per_unit) : 0;
    }

    __device__ float weight_from(float floor) const
    {
        float total = 0;
        each(floor, INFINITY, [&](float logit) { total += weight(logit, floor); });
        return across_block(total, Sum());
    }
};

/* Sets `largest`, to NaN if there is one, and gives its first place. */
template <class T> __device__ int find_likeliest(Logits<T> &logits)
{
    float best = -INFINITY;
    int best_word = 0;
    logits.each_word(threadIdx.x, logits.words, THREADS, [&](int place, const Word &word) {
        const float most = largest_in<T>(word);
        best_word = most > best ? place : best_word;
        best = Maximum()(best, most);
    });
    logits.own_largest = best;
    logits.largest = across_block(best, Maximum());
    if (!isfinite(logits.largest))
        return 0;
    const int word = across_block(best == logits.largest ? best_word : INT_MAX, Minimum());
    float values[PER_WORD<T>];
    logits.read(word, values);
    int place = 0;
#pragma unroll
    for (int i = PER_WORD<T> - 1; i >= 0; i--)
        place = values[i] == logits.largest ? i : place;
    return word * PER_WORD<T> + place - logits.before;
}

struct Choice {
    uint32_t digit, above; /* the measure of all higher digits */
};

/* The highest digit from which on the measures reach `wanted`, or else 0. */
__device__ Choice choose_digit(const uint32_t *measures, uint32_t wanted)
{
    __shared__ uint32_t of_warps[WARPS];
    __shared__ Choice choice;
    const int lane = threadIdx.x % WARP, highest = DIGITS - 1 - threadIdx.x * OWN_DIGITS;
    uint32_t own = 0;
    for (int i = 0; i < OWN_DIGITS; i++)
        own += measures[highest - i];
    uint32_t running = own;
    for (int distance = 1; distance < WARP; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(ALL_LANES, running, distance);
        running += lane >= distance ? earlier : 0;
    }
    if (lane == WARP - 1)
        of_warps[threadIdx.x / WARP] = running;
    __syncthreads();
    uint32_t above = running - own + across_warp(lane < int(threadIdx.x / WARP) ? of_warps[lane] : 0, Sum());
    for (int digit = highest; digit > highest - OWN_DIGITS; above += measures[digit--])
        if (above < wanted && (above + measures[digit] >= wanted || digit == 0))
            choice = {uint32_t(digit), above};
    __syncthreads();
    return choice;
}

/* The highest logit, not below `floor`, from which on the logits measure at least `wanted`, which is not 0. */
template <class T, class Each, class Measure>
__device__ float find_cut(uint32_t *measures, Each each, float floor, uint32_t wanted, Measure measure)
{
    uint32_t cut = 0;
    float low = floor, high = INFINITY;
#pragma unroll 1
    for (int shift = KEY_BITS<T>; shift > 0;) {
        const uint32_t digits = 1 << min(shift, DIGIT_BITS);
        shift = max(shift - DIGIT_BITS, 0);
        for (int digit = threadIdx.x; digit < DIGITS; digit += THREADS)
            measures[digit] = 0;
        __syncthreads();
        each(low, high, [&](float logit) {
            if (!(logit >= low && logit <= high))
                return;
            const uint32_t digit = (key_of<T>(logit) - cut) >> shift;
            if (digit < digits)
                atomicAdd(measures + digit, measure(logit));
        });
        __syncthreads();
        const Choice choice = choose_digit(measures, wanted);
        wanted -= choice.above;
        cut += choice.digit << shift;
        low = fmaxf(logit_of<T>(cut), floor);
        high = logit_of<T>(cut + ((1U << shift) - 1));
    }
    return low;
}

/* Narrows the range of words to one warp's part of it at a time. If rounding carries the target past the end, the last
 * candidate is taken. */
template <class T> __device__ int draw_token(const Logits<T> &logits, float floor, float draw)
{
    __shared__ float of_parts[WARPS];
    float target = 0;
    const auto choose = [&](int count, auto weight_of) {
        int chosen = 0;
        float before = 0, running = 0;
#pragma unroll
        for (int part = 0; part < count; part++) {
            if (running <= target && weight_of(part) > 0) {
                chosen = part;
                before = running;
            }
            running += weight_of(part);
        }
        target -= before;
        return chosen;
    };
    int first = 0, end = logits.words;
    do {
        const int length = divide_up(end - first, WARPS), start = first + int(threadIdx.x) / WARP * length;
        float sum = 0;
        logits.each(floor, INFINITY, start + threadIdx.x % WARP, min(start + length, end), WARP,
                    [&](float logit) { sum += logits.weight(logit, floor); });
        sum = across_warp(sum, Sum());
        if (threadIdx.x % WARP == 0)
            of_parts[threadIdx.x / WARP] = sum;
        __syncthreads();
        if (end - first == logits.words)
            target = draw * across_warp(of_parts[threadIdx.x % WARP], Sum());
        first += choose(WARPS, [&](int part) { return of_parts[part]; }) * length;
        end = min(first + length, end);
        __syncthreads();
    } while (end - first > 1);
    float values[PER_WORD<T>];
    logits.read(first, values);
    return first * PER_WORD<T> + choose(PER_WORD<T>, [&](int i) { return logits.weight(values[i], floor); }) -
           logits.before;
}

template <class T> __device__ int sample(Logits<T> logits, const SampleRule &rule)
{
    __shared__ uint32_t measures[DIGITS];
    const auto all = [&](float floor, float ceiling, auto visit) { logits.each(floor, ceiling, visit); };
    const auto once = [](float) { return 1U; };
    logits.power_per_unit = fminf(attention::LOG2_E / rule.temperature, FLT_MAX);
    float floor = -INFINITY;
    if (rule.top_k > 0 && rule.top_k < logits.count) {
        /* The cut among the threads' largest lies little lower, and lets the passes skip nearly all words. */
        floor = find_cut<T>(
            measures, [&](float, float, auto visit) { visit(logits.own_largest); }, floor, rule.top_k, once);
        floor = find_cut<T>(measures, all, floor, rule.top_k, once);
    }
    if (rule.top_p < 1) {
        const float total = logits.weight_from(floor), unit = WHOLE_WEIGHT / total;
        /* All that weigh less than this hold at most half of what top-p leaves out. */
        const float least = (1 - rule.top_p) * total / float(2 * logits.count);
        floor = fmaxf(floor, logits.largest + log2f(least) / logits.power_per_unit);
        floor = find_cut<T>(measures, all, floor, max(uint32_t(rule.top_p * WHOLE_WEIGHT), 1U),
                            [&](float logit) { return __float2uint_rn(logits.weight(logit) * unit); });
    }
    return draw_token(logits, floor, rule.draw);
}

/* All are read before any is written, so a token that came twice is penalised once. No logit becomes infinite. */
template <class T> __device__ void penalize(const Logits<T> &logits, const SampleRule &rule, SeenToken *seen)
{
    const float most = logit_of<T>(key_of<T>(INFINITY) - 1);
    for (int i = threadIdx.x; i < rule.seen_count; i += THREADS)
        seen[i].logit = float(logits.row[seen[i].token]);
    __syncthreads();
    for (int i = threadIdx.x; i < rule.seen_count; i += THREADS) {
        const float logit = seen[i].logit, changed = logit > 0 ? logit / rule.penalty : logit * rule.penalty;
        logits.row[seen[i].token] = T(isfinite(logit) ? fmaxf(fminf(changed, most), -most) : logit);
    }
    __syncthreads();
}

template <class T> __global__ void __launch_bounds__(THREADS) sample_kernel(SampleArgs args)
{
    let_successor_start();
    const SampleRule rule = args.rules[blockIdx.x];
    wait_for_predecessor();
    Logits<T> logits(static_cast<T *>(args.logits) + blockIdx.x * args.row_stride, args.vocabulary);
    int token = find_likeliest(logits);
    float score = INFINITY;
    if (isfinite(logits.largest)) {
        const float log_of_total = rule.is_scored ? logits.largest + logf(logits.weight_from(-INFINITY)) : NAN;
        SeenToken *seen = args.seen + rule.first_seen;
        if (rule.seen_count > 0) {
            penalize(logits, rule, seen);
            token = find_likeliest(logits);
        }
        if (rule.temperature > 0)
            token = sample(logits, rule);
        __syncthreads();
        for (int i = threadIdx.x; i < rule.seen_count; i += THREADS)
            logits.row[seen[i].token] = T(seen[i].logit);
        __syncthreads();
        score = float(logits.row[token]) - log_of_total;
    }
    if (threadIdx.x == 0) {
        args.tokens[blockIdx.x] = token;
        args.scores[blockIdx.x] = score;
    }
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
