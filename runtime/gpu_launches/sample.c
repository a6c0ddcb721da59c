/* Choosing tokens. */

#include "runtime/gpu_launches/lower.h"

static Status send_rules(Gpu *gpu, const TokenRule *rules, SampleArgs *args, Error *err)
{
    Arena *arena = gpu->memory->run;
    SampleRule *sent = NEW_ARRAY(arena, SampleRule, args->rows);
    VECTOR(SeenToken) seen = {0};
    for (int32_t row = 0; row < args->rows; row++) {
        const TokenRule *rule = &rules[row];
        int32_t first = (int32_t)seen.count;
        for (size_t i = 0; i < rule->seen_count; i++)
            if (rule->seen[i] < args->vocabulary)
                VECTOR_PUSH(arena, seen, (SeenToken){(int32_t)rule->seen[i]});
        sent[row] =
            (SampleRule){rule->temperature,           rule->top_p,    rule->draw, rule->penalty, rule->top_k, first,
                         (int32_t)seen.count - first, rule->is_scored};
    }
    TRY(gpu_send(gpu, sent, args->rows * sizeof *sent, (const void **)&args->rules, err));
    return seen.count ? gpu_send(gpu, seen.items, seen.count * sizeof *seen.items, (const void **)&args->seen, err)
                      : OK;
}

Status gpu_sample(void *state, const View *logits, const TokenRule *rules, const View *chosen, Error *err)
{
    Gpu *gpu = state;
    if (!is_gpu_float(logits->dtype) || logits->dims[1] > INT32_MAX / 2)
        return fail(err, UNSUPPORTED, "the CUDA back end cannot sample from %s logits", dtype_name(logits->dtype));
    /* The kernel reads whole words, and writes to each row. */
    View own = *logits;
    if (own.buffer->kind != BUFFER_DEVICE || (own.dims[0] > 1 && own.strides[0] == 0))
        TRY(gpu_clone(gpu, logits, logits->dtype, &own, err));
    SampleArgs args = {.type = element_type(own.dtype),
                       .rows = (int32_t)own.dims[0],
                       .vocabulary = (int32_t)own.dims[1],
                       .logits = device_data(&own),
                       .row_stride = own.dims[0] > 1 ? own.strides[0] : 0,
                       .tokens = device_data(chosen)};
    args.scores = (float *)(args.tokens + args.rows);
    TRY(send_rules(gpu, rules, &args, err));
    *QUEUE_LAUNCH(gpu->queue, sample) = args;
    return OK;
}
