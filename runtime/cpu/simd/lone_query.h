#ifndef RUNTIME_CPU_SIMD_LONE_QUERY_H
#define RUNTIME_CPU_SIMD_LONE_QUERY_H

/* Attention for a query that would leave most of a panel's lanes empty. Its vectors run along the channels. */

#include "runtime/cpu/simd/softmax.h"

enum { VALUE_VECTORS = 4 };

/* It asks for the values meanwhile, since memory is faster with two streams than with one. */
static void score_keys(const LoneStep *step)
{
    const int64_t size = step->head_size, whole = size / LANES * LANES;
    for (int64_t key = 0; key < step->count; key++) {
        const float *channels = step->keys.data + key * step->keys.row_stride;
        for (int64_t i = 0; i < step->value_size; i += LINE_FLOATS)
            __builtin_prefetch(step->values.data + key * step->values.row_stride + i);
        Floats sums = splat(0);
        for (int64_t i = 0; i < whole; i += LANES)
            sums += load(step->query + i) * load(channels + i);
        float score = sum_lanes(sums);
        for (int64_t i = whole; i < size; i++)
            score += step->query[i] * channels[i];
        step->scores[key] = score;
    }
}

/* Returns the largest, or what was the largest before. The lanes after the last key get minus infinity. */
static float adjust_lone_scores(const LoneStep *step)
{
    Floats maxima = splat(*step->maximum);
    for (int64_t key = 0; key < step->count; key += LANES) {
        Floats score = load_up_to(step->scores + key, step->count - key, 0);
        if (step->softcap != 0)
            score = step->softcap * hyperbolic_tangent(score / step->softcap);
        Floats term = load_up_to(step->terms + key, step->count - key, -INFINITY);
        score = choose(term == -INFINITY, term, score + term);
        store(step->scores + key, score);
        maxima = larger(score, maxima);
    }
    float maximum = maxima[0];
    for (int i = 1; i < LANES; i++)
        maximum = maxima[i] > maximum ? maxima[i] : maximum;
    return maximum;
}

INLINE void add_values(const LoneStep *step, int64_t first, float rescale, const int vectors)
{
    Floats sums[VALUE_VECTORS];
    UNROLLED
    for (int j = 0; j < vectors; j++)
        sums[j] = load(step->output + first + j * LANES) * rescale;
    const float *channels = step->values.data + first;
    for (int64_t key = 0; key < step->count; key++, channels += step->values.row_stride) {
        UNROLLED
        for (int j = 0; j < vectors; j++)
            sums[j] += step->scores[key] * load(channels + j * LANES);
    }
    UNROLLED
    for (int j = 0; j < vectors; j++)
        store(step->output + first + j * LANES, sums[j]);
}

static void lone_step(const LoneStep *step)
{
    score_keys(step);
    float maximum = adjust_lone_scores(step), shift = maximum == -INFINITY ? 0 : maximum;
    float rescale = decay(splat(*step->maximum - shift))[0];
    *step->maximum = maximum;
    *step->total =
        *step->total * rescale + weigh(step->scores, shift, 1, step->scores, (step->count + LANES - 1) / LANES * LANES);
    int64_t first = 0;
    UNROLLED
    for (int vectors = VALUE_VECTORS; vectors > 0; vectors /= 2)
        for (; first + vectors * LANES <= step->value_size; first += vectors * LANES)
            add_values(step, first, rescale, vectors);
    for (; first < step->value_size; first++) {
        float sum = step->output[first] * rescale;
        for (int64_t key = 0; key < step->count; key++)
            sum += step->scores[key] * step->values.data[key * step->values.row_stride + first];
        step->output[first] = sum;
    }
}

#endif
