/* Chooses the next token of each row, by the rule in runtime/options.h. */

#include "runtime/cpu/floats.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static int64_t likeliest(const float *logits, int64_t count)
{
    int64_t best = 0;
    float largest = -INFINITY;
    for (int64_t id = 0; id < count; id++) {
        if (logits[id] > largest) {
            largest = logits[id];
            best = id;
        }
    }
    return best;
}

/* The number, or else the sum, of the weights that are at least `least`. */
static double measure(const float *weights, int64_t count, float least, bool by_number)
{
    double total = 0;
    for (int64_t id = 0; id < count; id++)
        if (weights[id] >= least)
            total += by_number ? 1 : weights[id];
    return total;
}

static float float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The largest bound up to 1 whose measure reaches `wanted`. Positive floats are ordered as their bits are. */
static float find_bound(const float *weights, int64_t count, double wanted, bool by_number)
{
    enum { HIGHEST_BIT_OF_ONE = 29 };
    uint32_t bits = 0;
    for (uint32_t bit = UINT32_C(1) << HIGHEST_BIT_OF_ONE; bit; bit >>= 1) {
        float bound = float_of_bits(bits | bit);
        if (bound <= 1 && measure(weights, count, bound, by_number) >= wanted)
            bits |= bit;
    }
    return float_of_bits(bits);
}

static int64_t draw_token(const float *logits, int64_t count, const Sampling *sampling, float draw, float *weights)
{
    int64_t best = likeliest(logits, count);
    if (sampling->temperature == 0 || !isfinite(logits[best]))
        return best;
    float largest = logits[best], least = 0;
    for (int64_t id = 0; id < count; id++)
        weights[id] = expf((logits[id] - largest) / sampling->temperature);
    if (sampling->top_k > 0 && sampling->top_k < count)
        least = find_bound(weights, count, sampling->top_k, true);
    if (sampling->top_p < 1)
        least =
            fmaxf(least, find_bound(weights, count, sampling->top_p * measure(weights, count, least, false), false));

    double goal = draw * measure(weights, count, least, false), sum = 0;
    for (int64_t id = 0; id < count; id++) {
        sum += weights[id] >= least ? weights[id] : 0;
        if (sum > goal)
            return id;
    }
    return best;
}

Status cpu_sample(void *state, const View *logits, const Sampling *sampling, const View *tokens, Error *err)
{
    const Cpu *cpu = state;
    int64_t count = logits->dims[1], *chosen = view_data(tokens);
    float *buffer = malloc((size_t)count * sizeof *buffer);
    if (!buffer)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    FloatReader reader = float_reader(cpu->simd, logits, logits);
    for (int64_t row = 0; row < logits->dims[0]; row++) {
        float draw = sampling->temperature == 0 ? 0 : sampling->draws[row];
        chosen[row] = draw_token(reader_run(&reader, row * count, count, buffer), count, sampling, draw, buffer);
    }
    free(buffer);
    return OK;
}
