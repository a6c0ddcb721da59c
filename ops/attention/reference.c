/* Attention as plain loops, one query at a time. */

#include "ops/attention/call.h"
#include "ops/attention/form.h"
#include "ops/eval.h"
#include "ops/microsoft/steps.h"

#include <math.h>

typedef struct {
    AttentionCall call;
    int64_t row, head, query;
    float *keys, *values; /* of the current row and head */
    float *channels, *scores, *terms;
} Reference;

static void show_scores(const Reference *r, ScoresStage stage)
{
    const AttentionDescription *d = &r->call.description;
    if (d->scores == ABSENT || d->scores_stage != stage)
        return;
    int64_t first = ((r->row * d->heads + r->head) * d->queries + r->query) * d->slots;
    write_elements(&r->call.out[d->scores], first, 1, d->slots, DTYPE_FLOAT32, r->scores);
}

static void score_keys(const Reference *r, SlotRange slots)
{
    const AttentionDescription *d = &r->call.description;
    attention_read_query(&r->call, r->row, r->query, r->head, r->channels);
    for (int64_t slot = slots.begin; slot < slots.end; slot++) {
        double sum = 0;
        for (int64_t i = 0; i < d->head_size; i++)
            sum += (double)r->channels[i] * r->keys[slot * d->head_size + i];
        r->scores[slot] = (float)(sum * d->scale);
    }
    show_scores(r, SCORES_SCALED);
    for (int64_t slot = slots.begin; d->softcap != 0 && slot < slots.end; slot++)
        r->scores[slot] = d->softcap * tanhf(r->scores[slot] / d->softcap);
    show_scores(r, SCORES_CAPPED);
}

static void mask_scores(const Reference *r, SlotRange visible)
{
    attention_read_terms(&r->call, r->row, r->query, r->head, visible, r->terms);
    for (int64_t slot = 0; slot < r->call.description.slots; slot++) {
        float term = slot >= visible.begin && slot < visible.end ? r->terms[slot - visible.begin] : -INFINITY;
        r->scores[slot] = term == -INFINITY ? term : r->scores[slot] + term;
    }
    show_scores(r, SCORES_BIASED);
}

static void normalize_scores(const Reference *r)
{
    int64_t slots = r->call.description.slots;
    float sink = attention_sink_score(&r->call, r->head), top = sink;
    for (int64_t slot = 0; slot < slots; slot++)
        top = fmaxf(top, r->scores[slot]);
    if (top == -INFINITY)
        top = 0;
    double total = expf(sink - top);
    for (int64_t slot = 0; slot < slots; slot++) {
        r->scores[slot] = expf(r->scores[slot] - top);
        total += r->scores[slot];
    }
    for (int64_t slot = 0; total != 0 && slot < slots; slot++)
        r->scores[slot] = (float)(r->scores[slot] / total);
    show_scores(r, SCORES_NORMALIZED);
}

static void attend(const Reference *r, int64_t loaded_slots)
{
    const AttentionDescription *d = &r->call.description;
    SlotRange visible = attention_visible_slots(d, &r->call.rows[r->row], r->query);
    score_keys(r, d->scores == ABSENT ? visible : (SlotRange){0, loaded_slots});
    mask_scores(r, visible);
    normalize_scores(r);
    for (int64_t i = 0; i < d->value_size; i++) {
        double sum = 0;
        for (int64_t slot = visible.begin; slot < visible.end; slot++)
            sum += (double)r->scores[slot] * r->values[slot * d->value_size + i];
        r->channels[i] = (float)sum;
    }
    attention_write_output(&r->call, r->row, r->query, r->head, r->channels);
}

static void attend_group(Reference *r, int64_t kv_head)
{
    const AttentionDescription *d = &r->call.description;
    const AttentionRow *row = &r->call.rows[r->row];
    int64_t used = row->past + row->keys, group = d->heads / d->kv_heads;
    attention_write_present(&r->call, r->row, kv_head, r->channels);
    for (int64_t slot = 0; slot < used; slot++) {
        attention_read_key(&r->call, r->row, slot, kv_head, r->keys + slot * d->head_size);
        attention_read_value(&r->call, r->row, slot, kv_head, r->values + slot * d->value_size);
    }
    for (r->head = kv_head * group; r->head < (kv_head + 1) * group; r->head++)
        for (r->query = 0; r->query < row->queries; r->query++)
            attend(r, used);
}

Status attention_eval(Eval *eval)
{
    Reference r;
    const AttentionDescription *d = &r.call.description;
    TRY(attention_call_open(&r.call, eval->node, eval->in, eval->out, eval->arena, eval->err));
    if (d->weights != ABSENT) {
        Steps steps = {eval};
        r.call.projection = step_binary(&steps, "MatMul", step_input(&steps, 0), step_input(&steps, d->weights));
        TRY(steps.status);
    }
    r.keys = eval_scratch(eval, DTYPE_FLOAT32, d->slots * d->head_size);
    r.values = eval_scratch(eval, DTYPE_FLOAT32, d->slots * d->value_size);
    r.channels = eval_scratch(eval, DTYPE_FLOAT32, d->head_size + d->value_size);
    r.scores = eval_scratch(eval, DTYPE_FLOAT32, d->slots);
    r.terms = eval_scratch(eval, DTYPE_FLOAT32, d->slots);
    if (!r.keys || !r.values || !r.channels || !r.scores || !r.terms)
        return OUT_OF_MEMORY;
    for (r.row = 0; r.row < d->batch; r.row++)
        for (int64_t kv_head = 0; kv_head < d->kv_heads; kv_head++)
            attend_group(&r, kv_head);
    return OK;
}
