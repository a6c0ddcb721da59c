/* Masking and the running softmax on tensor-core fragments. A lane has a share of two queries. */
#ifndef KERNELS_ATTENTION_SOFTMAX_CUH
#define KERNELS_ATTENTION_SOFTMAX_CUH

#include "kernels/attention/tiles.cuh"

namespace attention
{

__device__ inline float fast_exp2(float power)
{
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

/* Plain scores are a positive multiple of the dot product, so the scale can wait until the exponential. */
__host__ __device__ inline bool has_plain_scores(const AttentionArgs &args)
{
    return !args.bias.data && args.softcap == 0 && args.scale > 0;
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

/* Applies scale, softcap and bias, and leaves powers of two. A finite score stays finite, so that a row masked by the
 * lowest finite bias attends evenly, as it does in the unfused model. */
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
    }
    const float scale = args.softcap != 0 ? LOG2_E : args.scale * LOG2_E;
    if (!args.bias.data) {
        for_each_score(scores, half, [&](float &score, int) { score *= scale; });
        return;
    }
    const T *biases = bias_row<T>(args, row, query);
    const int key_stride = int(args.bias.key_stride);
    for_each_score(scores, half, [&](float &score, int distance) {
        const float bias = float(biases[int64_t(min(lane_key + distance, row.keys.end - 1)) * key_stride]);
        score = bias == -INFINITY ? bias : fmaxf(bias * LOG2_E, -FLT_MAX) + score * scale;
    });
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

/* What is left to multiply a finished score by, to make it a power of two. */
template <bool PLAIN> __device__ float remaining_scale(const AttentionArgs &args)
{
    return PLAIN ? args.scale * LOG2_E : 1;
}

/* The reference that scores are measured from moves only when one outgrows it by HEADROOM. Weights then reach 2^8,
 * which costs a floating-point number no precision, and most blocks need neither a shuffle nor a rescaled output. */
struct RunningSoftmax {
    static constexpr float HEADROOM = 8;
    float reference[2] = {-FLT_MAX, -FLT_MAX};
    float sum[2] = {0, 0}; /* of this lane's weights */
    float correction[2];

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
                correction[half] = fast_exp2(reference[half] - raised);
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
                scores[group][i] = fast_exp2(fmaf(scores[group][i], scale, -reference[i / 2]));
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

    template <int GROUPS> __device__ void normalize(float (&output)[GROUPS][4]) const
    {
        scale_rows(output, {inverse_or_zero(lanes_sum<QUAD>(sum[0])), inverse_or_zero(lanes_sum<QUAD>(sum[1]))});
    }
};

} // namespace attention

#endif
