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

bool logits_are_usable(const float *logits, int64_t count)
{
    return isfinite(simd_available(0)->largest(logits, count));
}

float log_of_total(const float *logits, int64_t count, float *scratch)
{
    const Simd *simd = simd_available(0);
    float largest = simd->largest(logits, count);
    return largest + logf(simd->weigh(logits, largest, 1, scratch, count));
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

/* A NaN is never chosen over a number. */
static int64_t likeliest(const float *logits, int64_t count, float largest)
{
    for (int64_t id = 0; id < count; id++)
        if (logits[id] == largest)
            return id;
    int64_t best = 0;
    for (int64_t id = 1; id < count; id++)
        best = logits[id] > logits[best] || isnan(logits[best]) ? id : best;
    return best;
}

int64_t draw_token(const float *logits, int64_t count, const Sampling *sampling, float *scratch)
{
    const Simd *simd = simd_available(0);
    float largest = simd->largest(logits, count);
    if (sampling->temperature == 0 || !isfinite(largest))
        return likeliest(logits, count, largest);
    Candidates candidates = {scratch, NULL, count, simd->weigh(logits, largest, sampling->temperature, scratch, count)};
    int32_t *ids = (int32_t *)(scratch + 2 * count);
    if (sampling->top_k > 0 && sampling->top_k < count)
        keep_from(&candidates, find_cut(&candidates, sampling->top_k, true, scratch + count), ids);
    if (sampling->top_p < 1)
        keep_from(&candidates, find_cut(&candidates, sampling->top_p * candidates.total, false, scratch + count), ids);

    double goal = sampling->draws[0] * candidates.total, sum = 0;
    for (int64_t i = 0; i < candidates.count; i++) {
        sum += candidates.weights[i];
        if (sum > goal)
            return candidates.ids ? candidates.ids[i] : i;
    }
    return likeliest(logits, count, largest);
}

Status cpu_sample(void *state, const View *logits, const Sampling *sampling, const View *tokens, Error *err)
{
    const Cpu *cpu = state;
    int64_t count = logits->dims[1], *chosen = view_data(tokens);
    float *buffer = count <= INT32_MAX ? reallocarray(NULL, (size_t)count, (1 + SAMPLING_ROOM) * sizeof *buffer) : NULL;
    if (!buffer)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    FloatReader reader = float_reader(cpu->simd, logits, logits);
    for (int64_t row = 0; row < logits->dims[0]; row++) {
        Sampling own = *sampling;
        own.draws = &(float){own.temperature == 0 ? 0 : sampling->draws[row]};
        chosen[row] = draw_token(reader_run(&reader, row * count, count, buffer), count, &own, buffer + count);
    }
    free(buffer);
    return OK;
}
