#include "tests/gpu/attention/reference.h"

#include "tests/gpu/attention/buffers.h"

#include <math.h>
#include <string.h>

double *head_at(const HeadTensor *tensor, int batch, int token, int head)
{
    return (double *)tensor->data + batch * tensor->batch_stride + token * tensor->token_stride +
           head * tensor->head_stride;
}

double *cached_head(const AttentionArgs *args, const HeadTensor *tensor, int row, int slot, int head)
{
    if (!args->cache.pages)
        return head_at(tensor, row, slot, head);
    const int64_t page = args->cache.pages[(row * args->cache.capacity + slot) / SLOTS_IN_PAGE];
    return head_at(tensor, 0, slot % SLOTS_IN_PAGE, head) + (page - FAR_BYTES) / type_bytes(args->type);
}

double *token_head(const AttentionArgs *args, const HeadTensor *tensor, int row, int token, int head)
{
    return args->starts ? head_at(tensor, 0, args->starts[row] + token, head) : head_at(tensor, row, token, head);
}

int row_queries(const AttentionArgs *args, int row)
{
    return args->starts ? args->starts[row + 1] - args->starts[row] : args->queries;
}

int row_new_keys(const AttentionArgs *args, int row)
{
    return args->starts ? row_queries(args, row) : args->keys;
}

int row_past(const AttentionArgs *args, int row)
{
    return args->past_lengths ? args->past_lengths[row] : 0;
}

static int64_t position_of(const AttentionArgs *args, int row, int token)
{
    const RotaryTables *rotary = &args->rotary;
    const int64_t first = row * rotary->position_batch_stride;
    if (!rotary->positions)
        return first + row_past(args, row) + token;
    if (rotary->positions_are_starts)
        return rotary->positions[first] + token;
    return rotary->positions[(args->starts ? args->starts[row] : first) + token];
}

static void rotate(const AttentionArgs *args, int row, int token, double *channels)
{
    const RotaryTables *rotary = &args->rotary;
    const int64_t position = (int64_t)fmin(fmax((double)position_of(args, row, token), 0), rotary->rows - 1);
    for (int pair = 0; pair < rotary->pairs; pair++) {
        const double cosine = ((const double *)rotary->cos)[position * rotary->pairs + pair];
        const double sine = ((const double *)rotary->sin)[position * rotary->pairs + pair];
        double *x = channels + (rotary->interleaved ? 2 * pair : pair);
        double *y = x + (rotary->interleaved ? 1 : rotary->pairs);
        const double rotated = *x * cosine - round_to_type(args->type, *y * sine);
        *y = round_to_type(args->type, *y * cosine + round_to_type(args->type, *x * sine));
        *x = round_to_type(args->type, rotated);
    }
}

static void prepare_token(const AttentionArgs *args, int row, int token)
{
    const int slot = row_past(args, row) + token;
    for (int head = 0; args->rotary.cos && head < args->heads; head++)
        rotate(args, row, token, token_head(args, &args->query, row, token, head));
    for (int head = 0; head < args->kv_heads; head++) {
        double *key = token_head(args, &args->key, row, token, head);
        if (args->rotary.cos)
            rotate(args, row, token, key);
        if (!args->cache.key.data || slot >= args->cache.capacity)
            continue;
        memcpy(cached_head(args, &args->cache.key, row, slot, head), key, args->head_size * sizeof(double));
        memcpy(cached_head(args, &args->cache.value, row, slot, head), token_head(args, &args->value, row, token, head),
               args->value_size * sizeof(double));
    }
}

void reference_prepare(const AttentionArgs *args)
{
    for (int row = 0; row < args->batch; row++)
        for (int token = 0; token < row_new_keys(args, row); token++)
            prepare_token(args, row, token);
}

static bool sees(const AttentionArgs *args, int row, int query, int key)
{
    const int slot = row_past(args, row) + query;
    if (args->key_ranges && (key < args->key_ranges[2 * row] || key >= args->key_ranges[2 * row + 1]))
        return false;
    if (args->cache.key.data && key >= args->cache.capacity)
        return false;
    return !(args->causal && key > slot + args->lookahead) && !(args->window > 0 && key <= slot - args->window);
}

static int64_t score_index(const ScoreTensor *tensor, int row, int query, int head, int key)
{
    return row * tensor->batch_stride + head * tensor->head_stride + query * tensor->query_stride +
           key * tensor->key_stride;
}

static double score_of(const AttentionArgs *args, int row, int query, int head, int key, const double *key_channels)
{
    const double *query_channels = token_head(args, &args->query, row, query, head);
    double score = 0;
    for (int channel = 0; channel < args->head_size; channel++)
        score += query_channels[channel] * key_channels[channel];
    score *= args->scale;
    if (args->softcap != 0)
        score = args->softcap * tanh(score / args->softcap);
    if (args->bias.data)
        score += ((const double *)args->bias.data)[score_index(&args->bias, row, query, head, key)];
    if (args->mask.data && !((const uint8_t *)args->mask.data)[score_index(&args->mask, row, query, head, key)])
        score += args->mask_value;
    /* Two huge terms overflow in the kernels' float32. */
    return isinf((float)score) ? -INFINITY : score;
}

void reference_attend(const AttentionArgs *args, int row, int query, int head, double *result)
{
    const bool cached = args->cache.key.data != NULL;
    const int keys = row_new_keys(args, row) + (cached ? row_past(args, row) : 0);
    const int kv_head = head / (args->heads / args->kv_heads);
    double peak = args->sinks ? ((const double *)args->sinks)[head] : -INFINITY, sum = args->sinks ? 1 : 0;
    memset(result, 0, args->value_size * sizeof(double));
    for (int key = 0; key < keys; key++) {
        if (!sees(args, row, query, key))
            continue;
        const double *key_channels = cached ? cached_head(args, &args->cache.key, row, key, kv_head)
                                            : token_head(args, &args->key, row, key, kv_head);
        const double *value = cached ? cached_head(args, &args->cache.value, row, key, kv_head)
                                     : token_head(args, &args->value, row, key, kv_head);
        const double score = score_of(args, row, query, head, key, key_channels);
        if (score == -INFINITY)
            continue;
        const double raised = fmax(peak, score), kept = exp(peak - raised), weight = exp(score - raised);
        for (int channel = 0; channel < args->value_size; channel++)
            result[channel] = result[channel] * kept + weight * value[channel];
        sum = sum * kept + weight;
        peak = raised;
    }
    for (int channel = 0; sum > 0 && channel < args->value_size; channel++)
        result[channel] /= sum;
}
