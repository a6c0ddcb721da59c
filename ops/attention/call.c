#include "ops/attention/call.h"

#include "ops/eval.h"
#include "ops/sizes.h"

#include <math.h>
#include <string.h>

static const Tensor *input_at(const AttentionCall *call, int index)
{
    return index == ABSENT ? NULL : call->in[index];
}

static Status widen(Eval *eval, const Tensor *tensor, const float **floats)
{
    Tensor wide = {0};
    if (tensor)
        TRY(eval_converted(eval, tensor, DTYPE_FLOAT32, &wide));
    *floats = wide.data;
    return OK;
}

Status attention_call_open(AttentionCall *call, const Node *node, const Tensor *const *in, Tensor *out, Arena *arena,
                           Error *err)
{
    *call = (AttentionCall){.in = in, .out = out};
    const AttentionDescription *d = &call->description;
    TRY(attention_describe(node, types_of_inputs(node, in, arena), arena, &call->description, err));
    AttentionRow *rows = NEW_ARRAY(arena, AttentionRow, (size_t)d->batch);
    const Tensor *positions = input_at(call, d->rotation.positions);
    for (int64_t row = 0; row < d->batch; row++) {
        TRY(attention_row(d, input_at(call, d->lengths), row, &rows[row], err));
        TRY(rotation_check_row(&d->rotation, positions, row, rows[row].query_slot, rows[row].queries, err));
    }
    call->rows = rows;
    Eval eval = {.node = node, .arena = arena, .err = err};
    TRY(widen(&eval, input_at(call, d->qkv_bias), &call->qkv_bias));
    TRY(widen(&eval, input_at(call, d->query_norm.scale), &call->query_scale));
    return widen(&eval, input_at(call, d->key_norm.scale), &call->key_scale);
}

static void read_floats(const Tensor *tensor, int64_t first, int64_t count, float *channels)
{
    if (tensor->dtype == DTYPE_FLOAT32)
        memcpy(channels, (const float *)tensor->data + first, (size_t)count * sizeof *channels);
    else
        read_elements(tensor, first, 1, count, DTYPE_FLOAT32, channels);
}

typedef enum { PART_QUERY, PART_KEY, PART_VALUE } Part;

static int64_t size_of(const AttentionDescription *d, Part part)
{
    return part == PART_VALUE ? d->value_size : d->head_size;
}

static void normalize_head(const float *scale, float epsilon, int64_t size, float *channels)
{
    float squares = 0;
    for (int64_t i = 0; i < size; i++)
        squares += channels[i] * channels[i];
    const float factor = 1 / sqrtf(squares / (float)size + epsilon);
    for (int64_t i = 0; i < size; i++)
        channels[i] *= factor * scale[i];
}

static void read_new(const AttentionCall *call, Part part, int64_t row, int64_t token, int64_t head, float *channels)
{
    const AttentionDescription *d = &call->description;
    const HeadView *view = part == PART_QUERY ? &d->query : part == PART_KEY ? &d->key : &d->value;
    const Tensor *source = d->weights == ABSENT ? call->in[view->index] : call->projection;
    int64_t size = size_of(d, part);
    read_floats(source, head_offset(view, row, call->rows[row].first_token + token, head), size, channels);
    if (call->qkv_bias && (part == PART_QUERY || !d->bias_on_query_only)) {
        int64_t heads_before = (part > PART_QUERY ? d->heads : 0) + (part > PART_KEY ? d->kv_heads : 0);
        const float *bias = call->qkv_bias + heads_before * d->head_size + head * size;
        for (int64_t i = 0; i < size; i++)
            channels[i] += bias[i];
    }
    if (call->query_scale && part == PART_QUERY)
        normalize_head(call->query_scale, d->query_norm.epsilon, size, channels);
    if (call->key_scale && part == PART_KEY)
        normalize_head(call->key_scale, d->key_norm.epsilon, size, channels);
    const Rotation *rotation = &d->rotation;
    if (rotation->cos != ABSENT && part != PART_VALUE) {
        const Tensor *positions = input_at(call, rotation->positions);
        rotate_head(rotation, call->in, rotation_position(rotation, positions, row, call->rows[row].query_slot, token),
                    channels);
    }
}

static void read_past_or_new(const AttentionCall *call, Part part, int64_t row, int64_t slot, int64_t head,
                             float *channels)
{
    const AttentionDescription *d = &call->description;
    const HeadView *past = part == PART_KEY ? &d->past_key : &d->past_value;
    if (slot < call->rows[row].past)
        read_floats(call->in[past->index], head_offset(past, row, slot, head), size_of(d, part), channels);
    else
        read_new(call, part, row, slot - call->rows[row].past, head, channels);
}

static const HeadView *present_of(const AttentionDescription *d, Part part)
{
    return part == PART_KEY ? &d->present_key : &d->present_value;
}

static Tensor present_head(const AttentionCall *call, Part part, int64_t row, int64_t slot, int64_t head)
{
    const HeadView *present = present_of(&call->description, part);
    const PagedHeads *paged = part == PART_KEY ? &call->paged_keys : &call->paged_values;
    const Tensor *output = &call->out[present->index];
    char *start = paged->pages ? (char *)paged->pages[slot / PAGE_TOKENS] + paged->offset : output->data;
    int64_t first = paged->pages ? (head * PAGE_TOKENS + slot % PAGE_TOKENS) * size_of(&call->description, part)
                                 : head_offset(present, row, slot, head);
    return (Tensor){output->dtype, .data = start + first * (int64_t)dtype_size(output->dtype)};
}

Tensor attention_present_key(const AttentionCall *call, int64_t row, int64_t slot, int64_t kv_head)
{
    return present_head(call, PART_KEY, row, slot, kv_head);
}

Tensor attention_present_value(const AttentionCall *call, int64_t row, int64_t slot, int64_t kv_head)
{
    return present_head(call, PART_VALUE, row, slot, kv_head);
}

static void read_slot(const AttentionCall *call, Part part, int64_t row, int64_t slot, int64_t head, float *channels)
{
    if (present_of(&call->description, part)->index == ABSENT) {
        read_past_or_new(call, part, row, slot, head, channels);
        return;
    }
    Tensor source = present_head(call, part, row, slot, head);
    read_floats(&source, 0, size_of(&call->description, part), channels);
}

void attention_read_query(const AttentionCall *call, int64_t row, int64_t query, int64_t head, float *channels)
{
    read_new(call, PART_QUERY, row, query, head, channels);
}

void attention_read_key(const AttentionCall *call, int64_t row, int64_t slot, int64_t kv_head, float *channels)
{
    read_slot(call, PART_KEY, row, slot, kv_head, channels);
}

void attention_read_value(const AttentionCall *call, int64_t row, int64_t slot, int64_t kv_head, float *channels)
{
    read_slot(call, PART_VALUE, row, slot, kv_head, channels);
}

void attention_write_output(const AttentionCall *call, int64_t row, int64_t query, int64_t head, const float *channels)
{
    const AttentionDescription *d = &call->description;
    int64_t at = head_offset(&d->output, row, call->rows[row].first_token + query, head);
    write_elements(call->out, at, 1, d->value_size, DTYPE_FLOAT32, channels);
}

static void write_present_part(const AttentionCall *call, Part part, int64_t row, int64_t head, float *channels)
{
    const AttentionDescription *d = &call->description;
    const HeadView *present = present_of(d, part);
    if (present->index == ABSENT)
        return;
    int64_t size = size_of(d, part), past = call->rows[row].past, used = past + call->rows[row].keys;
    int64_t first = call->past_is_in_present ? past : 0, end = call->past_is_in_present ? used : d->slots;
    for (int64_t slot = first; slot < end; slot++) {
        if (slot < used)
            read_past_or_new(call, part, row, slot, head, channels);
        else
            memset(channels, 0, (size_t)size * sizeof *channels);
        Tensor target = present_head(call, part, row, slot, head);
        write_elements(&target, 0, 1, size, DTYPE_FLOAT32, channels);
    }
}

void attention_write_present(const AttentionCall *call, int64_t row, int64_t kv_head, float *channels)
{
    write_present_part(call, PART_KEY, row, kv_head, channels);
    write_present_part(call, PART_VALUE, row, kv_head, channels);
}

bool attention_has_terms(const AttentionCall *call, int64_t row)
{
    const AttentionDescription *d = &call->description;
    const AttentionRow *r = &call->rows[row];
    return d->bias.index != ABSENT || d->mask.index != ABSENT || r->unmasked_begin > 0 || r->unmasked_end < r->key_end;
}

static int64_t score_offset(const ScoreView *view, int64_t row, int64_t query, int64_t head, int64_t slot)
{
    return row * view->batch_stride + head * view->head_stride + query * view->query_stride + slot * view->key_stride;
}

static void add_mask(const Tensor *mask, int64_t first, int64_t step, int64_t count, float value, float *terms)
{
    const int32_t *integers = mask->data;
    const uint8_t *flags = mask->data;
    if (mask->dtype == DTYPE_BOOL)
        for (int64_t i = 0; i < count; i++)
            terms[i] += flags[first + i * step] ? 0 : value;
    else
        for (int64_t i = 0; i < count; i++)
            terms[i] += integers[first + i * step] ? 0 : value;
}

void attention_read_terms(const AttentionCall *call, int64_t row, int64_t query, int64_t head, SlotRange slots,
                          float *terms)
{
    const AttentionDescription *d = &call->description;
    int64_t count = slots.end - slots.begin;
    if (d->bias.index == ABSENT)
        memset(terms, 0, (size_t)count * sizeof *terms);
    else
        read_elements(call->in[d->bias.index], score_offset(&d->bias, row, query, head, slots.begin),
                      d->bias.key_stride, count, DTYPE_FLOAT32, terms);
    if (d->mask.index != ABSENT)
        add_mask(call->in[d->mask.index], score_offset(&d->mask, row, query, head, slots.begin), d->mask.key_stride,
                 count, d->mask_value, terms);
    const AttentionRow *r = &call->rows[row];
    for (int64_t slot = slots.begin; slot < slots.end && slot < r->unmasked_begin; slot++)
        terms[slot - slots.begin] += d->mask_value;
    for (int64_t slot = slots.end - 1; slot >= slots.begin && slot >= r->unmasked_end; slot--)
        terms[slot - slots.begin] += d->mask_value;
}

float attention_sink_score(const AttentionCall *call, int64_t head)
{
    const AttentionDescription *d = &call->description;
    if (!d->has_sink)
        return -INFINITY;
    return d->sink == ABSENT ? 0 : (float)tensor_double(call->in[d->sink], head);
}
