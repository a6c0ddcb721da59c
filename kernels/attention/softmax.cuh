/* Masking and the running softmax on tensor-core fragments. A lane has a share of two queries. */
#ifndef KERNELS_ATTENTION_SOFTMAX_CUH
#define KERNELS_ATTENTION_SOFTMAX_CUH

#include "kernels/attention/tiles.cuh"

namespace attention
{

/* Plain scores are a positive multiple of the dot product, so the scale can wait until the exponential. */
__host__ __device__ inline bool has_plain_scores(const AttentionArgs &args)
{
    return !args.bias.data && !args.mask.data && args.softcap == 0 && args.scale > 0;
}

/* This lane's queries among the 16 from `first`. Those past the row's end repeat its last, to stay inside the bias. */
__device__ inline Query lane_query(const Row &row, Query first, int half)
{
    return {min(first.token + int(lane() / QUAD) + half * MMA_ROWS / 2, row.queries - 1), first.head};
}

/* Calls `visit(score, distance)` for one query's scores, where `distance` counts keys from this lane's first. */
template <int GROUPS, class Visit> __device__ void for_each_score(float (&scores)[GROUPS][4], int half, Visit visit)
{
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        visit(scores[group][2 * half], group * MMA_COLUMNS);
        visit(scores[group][2 * half + 1], group * MMA_COLUMNS + 1);
    }
}

/* Calls `visit(score, element)` with each score's element of a query's row. Keys past the end repeat the last. */
template <class Element, int GROUPS, class Visit>
__device__ void for_each_term(float (&scores)[GROUPS][4], int half, const ScoreTensor &tensor, const Row &row,
                              Query query, int lane_key, Visit visit)
{
    struct alignas(2 * sizeof(Element)) Pair {
        Element even, odd;
    };
    const Element *elements = score_row<Element>(tensor, row, query);
    const int key_stride = int(tensor.key_stride);
    const bool in_pairs = key_stride == 1 && lane_key + (GROUPS - 1) * MMA_COLUMNS + 1 < row.keys.end &&
                          reinterpret_cast<uintptr_t>(elements + lane_key) % sizeof(Pair) == 0;
    if (__all_sync(ALL_LANES, in_pairs)) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const Pair pair = *reinterpret_cast<const Pair *>(elements + lane_key + group * MMA_COLUMNS);
            visit(scores[group][2 * half], pair.even);
            visit(scores[group][2 * half + 1], pair.odd);
        }
        return;
    }
    for_each_score(scores, half, [&](float &score, int distance) {
        visit(score, elements[int64_t(min(lane_key + distance, row.keys.end - 1)) * key_stride]);
    });
}

/* Applies scale, softcap, bias and mask as the unfused model does, so that a huge term absorbs a score in both. */
template <class T, int GROUPS>
__device__ void shape_scores(float (&scores)[GROUPS][4], int half, const AttentionArgs &args, const Row &row,
                             Query query, int lane_key)
{
    if (args.softcap != 0) {
        /* tanh.approx would be off by a thousandth of the cap. */
        const float to_power = __fdividef(2 * LOG2_E * args.scale, args.softcap);
        for_each_score(scores, half, [&](float &score, int) {
            score = args.softcap - __fdividef(2 * args.softcap, fast_exp2(score * to_power) + 1);
        });
    } else {
        for_each_score(scores, half, [&](float &score, int) { score *= args.scale; });
    }
    const auto add = [](float &score, auto term) { score += float(term); };
    if (args.bias.data && args.bias_is_float32)
        for_each_term<float>(scores, half, args.bias, row, query, lane_key, add);
    else if (args.bias.data)
        for_each_term<T>(scores, half, args.bias, row, query, lane_key, add);
    if (args.mask.data)
        for_each_term<uint8_t>(scores, half, args.mask, row, query, lane_key,
                               [&](float &score, uint8_t shown) { score += shown ? 0 : args.mask_value; });
}

/* Turns the dot products with the keys from `first_key` into what RunningSoftmax takes. `common` are the keys that
 * every query of the warp sees, and `query_of(half)` gives this lane's queries. */
template <class T, bool PLAIN, int GROUPS, class QueryOf>
__device__ void finish_scores(float (&scores)[GROUPS][4], const AttentionArgs &args, const Row &row, Span common,
                              int first_key, QueryOf query_of)
{
    const int lane_key = first_key + 2 * (lane() % QUAD);
    if constexpr (!PLAIN) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            shape_scores<T>(scores, half, args, row, query_of(half), lane_key);
    }
    if (first_key + GROUPS * MMA_COLUMNS > common.end) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int end = visible_keys(args, row, query_of(half).token).end - lane_key;
            for_each_score(scores, half,
                           [&](float &score, int distance) { score = distance < end ? score : -INFINITY; });
        }
    }
    if (first_key < common.begin) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int begin = visible_keys(args, row, query_of(half).token).begin - lane_key;
            for_each_score(scores, half,
                           [&](float &score, int distance) { score = distance < begin ? -INFINITY : score; });
        }
    }
}

/* The power of two for each unit of a reference. Plain ones are powers already. Others are scores, since the lowest
 * finite score times log2(e) would overflow: only their differences are converted. */
__host__ __device__ constexpr float power_per_unit(bool plain)
{
    return plain ? 1 : LOG2_E;
}

/* The reference that scores are measured from moves only when one outgrows it by HEADROOM. Weights then reach 2^8,
 * which costs a floating-point number no precision, and most blocks need neither a shuffle nor a rescaled output. */
template <bool PLAIN> struct RunningSoftmax {
    static constexpr float POWER = power_per_unit(PLAIN), HEADROOM = 8 / POWER;
    float reference[2] = {-FLT_MAX, -FLT_MAX};
    float sum[2] = {0, 0}; /* of this lane's weights */
    float correction[2];

    /* From a finished score to the reference's unit. */
    __device__ static float remaining_scale(const AttentionArgs &args)
    {
        return PLAIN ? args.scale * LOG2_E : 1;
    }

    /* Whatever such rows hold can then not move the others' reference, and with it their rounding. */
    __device__ void ignore_rows_from(int first)
    {
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (int(lane() / QUAD) + half * MMA_ROWS / 2 >= first)
                reference[half] = INFINITY;
    }

    /* Returns whether the reference moved. The output must then be corrected before more is added to it. */
    template <int GROUPS> __device__ bool follow(const float (&scores)[GROUPS][4], float scale)
    {
        float highest[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float even = scores[0][2 * half], odd = scores[0][2 * half + 1];
#pragma unroll
            for (int group = 1; group < GROUPS; group++) {
                even = fmaxf(even, scores[group][2 * half]);
                odd = fmaxf(odd, scores[group][2 * half + 1]);
            }
            highest[half] = fmaxf(even, odd) * scale;
        }
        const bool moved =
            __any_sync(ALL_LANES, highest[0] > reference[0] + HEADROOM || highest[1] > reference[1] + HEADROOM);
        if (moved) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float raised = fmaxf(reference[half], lanes_max<QUAD>(highest[half]));
                correction[half] = fast_exp2((reference[half] - raised) * POWER);
                reference[half] = raised;
                sum[half] *= correction[half];
            }
        }
        return moved;
    }

    /* Replaces scores by their weights, in the groups from FROM up to TO. */
    template <int FROM = 0, int TO = INT_MAX, int GROUPS> __device__ void weigh(float (&scores)[GROUPS][4], float scale)
    {
#pragma unroll
        for (int group = FROM; group < min(GROUPS, TO); group++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                scores[group][i] = fast_exp2(fmaf(scores[group][i], scale, -reference[i / 2]) * POWER);
                sum[i / 2] += scores[group][i];
            }
    }

    template <int GROUPS> __device__ static void scale_rows(float (&output)[GROUPS][4], const float (&factors)[2])
    {
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                output[group][i] *= factors[i / 2];
    }

    template <int GROUPS> __device__ void correct(float (&output)[GROUPS][4]) const
    {
        scale_rows(output, correction);
    }

    template <class T, int GROUPS>
    __device__ void normalize(float (&output)[GROUPS][4], const AttentionArgs &args, int head) const
    {
        const auto factor = [&](int half) {
            return normalizer<T>(args, head, reference[half] * (POWER / LOG2_E), lanes_sum<QUAD>(sum[half]));
        };
        scale_rows(output, {factor(0), factor(1)});
    }
};

} // namespace attention

#endif
