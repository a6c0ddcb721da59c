/* Bidirectional attention within each of the sequences that lie end to end in one matrix. */

#include "ops/attention/form.h"

/* Three inputs from `first` on: token_offset, which gives only the padded shape, the starts, and a bias. */
static Status read_sequences(const Infer *infer, int first, AttentionForm *form)
{
    int offsets = first, starts = first + 1, bias = first + 2;
    if (!infer_input(infer, offsets) || !infer_input(infer, starts))
        return reject(infer, "token_offset and cumulative_sequence_length are required");
    TRY(require_rank(infer, offsets, 2, 2));
    form->packed_tokens = infer->in[0]->dims[0];
    declare_sizes(infer, 0, SIZES(form->packed_tokens, dim_mul(form->heads, form->value_size)));

    form->batch = infer->in[offsets]->dims[0];
    form->queries = form->keys = form->slots = infer->in[offsets]->dims[1];
    if (dim_is(form->batch, 0) && sizes_differ(form->packed_tokens, dim_of(0)))
        return reject(infer, "there are tokens, but token_offset has no row for them");
    form->description.packed = true;
    form->description.lengths = starts;
    form->description.lengths_kind = LENGTHS_PACKED_STARTS;
    TRY(require_sizes(infer, starts, "cumulative_sequence_length", SIZES(dim_add(form->batch, dim_of(1)))));
    return read_score_bias(infer, bias, form->keys, form);
}

enum { PROJECTING_OFFSETS = 3 };

Status read_packed_attention(Infer *infer, AttentionForm *form)
{
    TRY(read_head_count(infer, form));
    TRY(require_rank(infer, 0, 2, 2));
    TRY(read_projection(infer, infer->in[0]->dims[1], form));
    return read_sequences(infer, PROJECTING_OFFSETS, form);
}

enum { QUERY, KEY, VALUE, QKV_BIAS, OFFSETS };

static Status read_interleaved(const Infer *infer, AttentionForm *form)
{
    TRY(require_rank(infer, QUERY, 4, 4));
    const Dim *query = infer->in[QUERY]->dims;
    TRY(split_evenly(infer, "a head", query[3], 1, &form->head_size));
    form->value_size = form->head_size;
    form->query_layout = form->key_layout = LAYOUT_INTERLEAVED;
    return require_sizes(infer, QUERY, "the packed query", SIZES(query[0], form->heads, dim_of(3), query[3]));
}

static Status read_separate(const Infer *infer, AttentionForm *form)
{
    TRY(require_rank(infer, QUERY, 2, 2));
    TRY(require_rank(infer, VALUE, 2, 2));
    const Dim *query = infer->in[QUERY]->dims, *value = infer->in[VALUE]->dims;
    TRY(split_evenly(infer, "the query", query[1], form->heads.constant, &form->head_size));
    TRY(split_evenly(infer, "the value", value[1], form->heads.constant, &form->value_size));
    use_qkv_inputs(form, QUERY, KEY, VALUE);
    TRY(require_sizes(infer, KEY, "the key", 2, query));
    return require_sizes(infer, VALUE, "the value", SIZES(query[0], value[1]));
}

Status read_packed_multi_head_attention(Infer *infer, AttentionForm *form)
{
    TRY(read_head_count(infer, form));
    TRY(require_together(infer, KEY, VALUE, "key and value"));
    TRY(infer_input(infer, KEY) ? read_separate(infer, form) : read_interleaved(infer, form));
    TRY(read_qkv_bias(infer, QKV_BIAS, form));
    return read_sequences(infer, OFFSETS, form);
}
