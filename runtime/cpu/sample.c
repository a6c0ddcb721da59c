#include "runtime/cpu/sample.h"

#include "runtime/cpu/floats.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Weights are at most 1, so their bits are ordered as they are and the two highest are 0. */
enum { DIGIT_BITS = 10, DIGITS = 1 << DIGIT_BITS, WEIGHT_BITS = 3 * DIGIT_BITS };

/* The tokens that may still be drawn, in the order of their ids. */
typedef struct {
    float *weights;
    int32_t *ids; /* NULL while they are all */
    int64_t count;
    double total;
} Candidates;

void read_logits(const Tensor *logits, int64_t row, float *target)
{
    int64_t count = logits->dims[1];
    const char *source = (const char *)logits->data + (size_t)(row * count) * dtype_size(logits->dtype);
    if (logits->dtype == DTYPE_FLOAT16 || logits->dtype == DTYPE_BFLOAT16)
        simd_available(0)->widen(logits->dtype, source, target, count);
    else
        convert_elements(logits->dtype, source, DTYPE_FLOAT32, target, count);
}

static uint32_t bits_of(float weight)
{
    uint32_t bits;
    memcpy(&bits, &weight, sizeof bits);
    return bits;
}

/* The bits of the largest weight from which on the number of weights, or else their sum, reaches `wanted`. */
static uint32_t find_cut(const Candidates *candidates, double wanted, bool by_number, float *scratch)
{
    const float *weights = candidates->weights;
    int64_t count = candidates->count;
    uint32_t cut = 0;
    for (int shift = WEIGHT_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double measures[DIGITS] = {0};
        for (int64_t i = 0; i < count; i++)
            measures[bits_of(weights[i]) >> shift & (DIGITS - 1)] += by_number ? 1 : weights[i];
        uint32_t digit = DIGITS - 1;
        for (; digit > 0 && measures[digit] < wanted; digit--)
            wanted -= measures[digit];
        cut |= digit << shift;
        int64_t left = 0;
        for (int64_t i = 0; i < count && shift > 0; i++) {
            scratch[left] = weights[i];
            left += bits_of(weights[i]) >> shift == cut >> shift;
        }
        weights = scratch;
        count = left;
    }
    return cut;
}

static void keep_from(Candidates *candidates, uint32_t cut, int32_t *ids)
{
    int64_t left = 0;
    for (int64_t i = 0; i < candidates->count; i++) {
        float weight = candidates->weights[i];
        candidates->weights[left] = weight;
        ids[left] = candidates->ids ? candidates->ids[i] : (int32_t)i;
        left += bits_of(weight) >= cut;
    }
    *candidates = (Candidates){candidates->weights, ids, left};
    for (int64_t i = 0; i < left; i++)
        candidates->total += candidates->weights[i];
}

static int64_t likeliest(const float *logits, int64_t count, float largest)
{
    int64_t id = 0;
    while (id < count - 1 && logits[id] != largest)
        id++;
    return id;
}

static int64_t draw_token(const float *logits, int64_t count, const TokenRule *rule, float *scratch)
{
    const Simd *simd = simd_available(0);
    float largest = simd->largest(logits, count);
    if (rule->temperature == 0 || !isfinite(largest))
        return likeliest(logits, count, largest);
    Candidates candidates = {scratch, NULL, count, simd->weigh(logits, largest, rule->temperature, scratch, count)};
    int32_t *ids = (int32_t *)(scratch + 2 * count);
    if (rule->top_k > 0 && rule->top_k < count)
        keep_from(&candidates, find_cut(&candidates, rule->top_k, true, scratch + count), ids);
    if (rule->top_p < 1)
        keep_from(&candidates, find_cut(&candidates, rule->top_p * candidates.total, false, scratch + count), ids);

    double goal = rule->draw * candidates.total, sum = 0;
    for (int64_t i = 0; i < candidates.count; i++) {
        sum += candidates.weights[i];
        if (sum > goal)
            return candidates.ids ? candidates.ids[i] : i;
    }
    return likeliest(logits, count, largest);
}

static const float *penalize(const float *logits, int64_t count, const TokenRule *rule, float *target)
{
    if (rule->seen_count == 0)
        return logits;
    memcpy(target, logits, (size_t)count * sizeof *target);
    for (size_t i = 0; i < rule->seen_count; i++) {
        int64_t token = rule->seen[i];
        if (token < count)
            target[token] = logits[token] > 0 ? logits[token] / rule->penalty : logits[token] * rule->penalty;
    }
    return target;
}

ChosenToken choose_by_rule(const float *logits, int64_t count, const TokenRule *rule, float *scratch)
{
    const Simd *simd = simd_available(0);
    float largest = simd->largest(logits, count);
    if (!isfinite(largest))
        return (ChosenToken){0, INFINITY};
    int64_t token = draw_token(penalize(logits, count, rule, scratch), count, rule, scratch + count);
    if (!rule->is_scored)
        return (ChosenToken){token, NAN};
    return (ChosenToken){token, logits[token] - (largest + logf(simd->weigh(logits, largest, 1, scratch, count)))};
}

Status cpu_sample(void *state, const View *logits, const TokenRule *rules, const View *chosen, Error *err)
{
    const Cpu *cpu = state;
    int64_t rows = logits->dims[0], count = logits->dims[1], *tokens = view_data(chosen);
    float *scores = (float *)(tokens + rows);
    float *buffer = count <= INT32_MAX ? reallocarray(NULL, (size_t)count, (1 + SAMPLING_ROOM) * sizeof *buffer) : NULL;
    if (!buffer)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    FloatReader reader = float_reader(cpu->simd, logits, logits);
    for (int64_t row = 0; row < rows; row++) {
        ChosenToken own =
            choose_by_rule(reader_run(&reader, row * count, count, buffer), count, &rules[row], buffer + count);
        tokens[row] = own.token;
        scores[row] = own.score;
    }
    free(buffer);
    return OK;
}
