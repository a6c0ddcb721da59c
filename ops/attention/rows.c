/* What the integer inputs of an attention node say about each row of the batch. */

#include "ops/attention/attention.h"

#include <inttypes.h>

static int64_t clamp(int64_t value, int64_t least, int64_t most)
{
    return value < least ? least : value > most ? most : value;
}

static Status place_by_last_slot(const AttentionDescription *d, int64_t last_slot, AttentionRow *row, Error *err)
{
    int64_t least = d->first_prompt ? -1 : d->queries - 1;
    int64_t most = d->first_prompt ? d->queries - 1 : clamp(d->past_slots + d->keys, 0, d->key_limit) - 1;
    if (last_slot < least || last_slot > most)
        return fail(err, BAD_INPUT, "seqlens_k holds %" PRId64 ", but the cache allows %" PRId64 " to %" PRId64,
                    last_slot, least, most);
    row->query_slot = d->first_prompt ? 0 : last_slot + 1 - d->queries;
    row->past = row->query_slot + d->queries - d->keys;
    row->key_end = last_slot + 1;
    return OK;
}

static Status place_by_key_count(const AttentionDescription *d, int64_t count, AttentionRow *row, Error *err)
{
    if (count < 0 || count > d->slots)
        return fail(err, BAD_INPUT, "nonpad_kv_seqlen holds %" PRId64 ", but there are %" PRId64 " keys", count,
                    d->slots);
    row->query_slot = count - d->queries;
    row->key_end = clamp(count, 0, d->key_limit);
    return OK;
}

static Status place_packed(const AttentionDescription *d, const Tensor *starts, int64_t index, AttentionRow *row,
                           Error *err)
{
    int64_t begin = tensor_integer(starts, index), end = tensor_integer(starts, index + 1);
    bool spans_all = (index > 0 || begin == 0) && (index + 1 < d->batch || end == d->packed_tokens);
    if (!spans_all || begin < 0 || end < begin || end > d->packed_tokens || end - begin > d->queries)
        return fail(err, BAD_INPUT,
                    "cumulative_sequence_length gives row %" PRId64 " the tokens %" PRId64 " to %" PRId64
                    ", but must rise from 0 to %" PRId64 " in steps of at most %" PRId64,
                    index, begin, end, d->packed_tokens, d->queries);
    row->first_token = begin;
    row->queries = row->keys = row->key_end = end - begin;
    return OK;
}

Status attention_row(const AttentionDescription *description, const Tensor *lengths, int64_t index, AttentionRow *row,
                     Error *err)
{
    const AttentionDescription *d = description;
    *row = (AttentionRow){
        .queries = d->queries,
        .keys = d->keys,
        .past = d->past_slots,
        .query_slot = d->query_slot,
        .key_end = d->key_limit,
        .unmasked_end = d->slots,
    };
    switch (d->lengths_kind) {
    case LENGTHS_LAST_SLOT:
        return place_by_last_slot(d, tensor_integer(lengths, index), row, err);
    case LENGTHS_KEY_COUNT:
        return place_by_key_count(d, tensor_integer(lengths, index), row, err);
    case LENGTHS_PACKED_STARTS:
        return place_packed(d, lengths, index, row, err);
    case LENGTHS_MASK_END:
    case LENGTHS_MASK_END_START:
        row->unmasked_end = clamp(tensor_integer(lengths, index), 0, d->slots);
        if (d->lengths_kind == LENGTHS_MASK_END_START)
            row->unmasked_begin = clamp(tensor_integer(lengths, d->batch + index), 0, row->unmasked_end);
        break;
    case LENGTHS_NONE:
        break;
    }
    return OK;
}

SlotRange attention_visible_slots(const AttentionDescription *description, const AttentionRow *row, int64_t query)
{
    int64_t slot = row->query_slot + query;
    SlotRange range = {0, row->key_end};
    if (description->keys_after != UNBOUNDED)
        range.end = clamp(slot + clamp(description->keys_after, 0, INT32_MAX) + 1, 0, row->key_end);
    if (description->keys_before != UNBOUNDED)
        range.begin = clamp(slot - clamp(description->keys_before, 0, INT32_MAX), 0, range.end);
    range.begin = clamp(row->key_begin, range.begin, range.end);
    return range;
}
