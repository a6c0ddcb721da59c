#ifndef RUNTIME_CPU_SIMD_SOFTMAX_H
#define RUNTIME_CPU_SIMD_SOFTMAX_H

#include "runtime/cpu/simd/functions.h"

/* Caps, biases and masks the scores of one vector of queries. */
static void adjust_scores(const SoftmaxStep *step, int64_t column)
{
    for (int64_t key = 0; key < step->keys; key++) {
        int64_t at = key * PANEL_WIDTH + column;
        Floats score = load(step->scores + at);
        if (step->softcap != 0)
            score = step->softcap * hyperbolic_tangent(score / step->softcap);
        if (step->terms) {
            Floats term = step->terms_are_shared ? splat(step->terms[key]) : load(step->terms + at);
            score = choose(term == -INFINITY, term, score + term);
        }
        if (step->begin) {
            int32_t slot = step->first_key + (int32_t)key;
            score = choose(load_ints(step->begin + column) > slot, splat(-INFINITY), score);
            score = choose(load_ints(step->end + column) > slot, score, splat(-INFINITY));
        }
        store(step->scores + at, score);
    }
}

static void softmax_step(const SoftmaxStep *step)
{
    const int64_t keys = step->keys, value_size = step->value_size;
    for (int64_t column = 0; column < step->columns; column += LANES) {
        if (step->softcap != 0 || step->terms || step->begin)
            adjust_scores(step, column);
        float *scores = step->scores + column, *output = step->output + column;
        Floats before = load(step->maximum + column), maximum = before;
        for (int64_t key = 0; key < keys; key++)
            maximum = larger(load(scores + key * PANEL_WIDTH), maximum);
        store(step->maximum + column, maximum);

        /* A query that has seen no key yet must not subtract infinity from itself. */
        Floats shift = choose(maximum == -INFINITY, splat(0), maximum), rescale = decay(before - shift);
        Floats total = splat(0);
        for (int64_t key = 0; key < keys; key++) {
            Floats weight = decay(load(scores + key * PANEL_WIDTH) - shift);
            store(scores + key * PANEL_WIDTH, weight);
            total += weight;
        }
        store(step->total + column, load(step->total + column) * rescale + total);
        for (int64_t i = 0; i < value_size; i++)
            store(output + i * PANEL_WIDTH, load(output + i * PANEL_WIDTH) * rescale);
    }
}

static float find_largest(const float *source, int64_t count)
{
    Floats maxima = splat(-INFINITY);
    Ints has_nan = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load_up_to(source + i, count - i, -INFINITY);
        maxima = larger(x, maxima);
        has_nan |= ~(x >= -INFINITY);
    }
    float maximum = -INFINITY;
    for (int i = 0; i < LANES; i++)
        maximum = has_nan[i] ? NAN : maxima[i] > maximum ? maxima[i] : maximum;
    return maximum;
}

static float weigh(const float *source, float largest, float temperature, float *target, int64_t count)
{
    Floats totals = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats weights = decay((load_up_to(source + i, count - i, -INFINITY) - largest) / temperature);
        store_up_to(target + i, count - i, weights);
        totals += weights;
    }
    return sum_lanes(totals);
}

static void softmax(const float *source, float *target, int64_t count)
{
    Floats maxima = splat(-INFINITY), totals = splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        maxima = larger(load_up_to(source + i, count - i, -INFINITY), maxima);
    float maximum = maxima[0];
    for (int i = 1; i < LANES; i++)
        maximum = maxima[i] > maximum ? maxima[i] : maximum;
    for (int64_t i = 0; i < count; i += LANES) {
        Floats weights = decay(load_up_to(source + i, count - i, -INFINITY) - maximum);
        store_up_to(target + i, count - i, weights);
        totals += weights;
    }
    float inverse = 1 / sum_lanes(totals);
    for (int64_t i = 0; i < count; i += LANES)
        store_up_to(target + i, count - i, load_up_to(target + i, count - i, 0) * inverse);
}

#endif
