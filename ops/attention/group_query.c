#include "ops/attention/form.h"

#include <math.h>

enum {
    QUERY,
    KEY,
    VALUE,
    PAST_KEY,
    PAST_VALUE,
    LAST_SLOTS,
    TOTAL_LENGTH = GROUP_QUERY_TOTAL_LENGTH,
    COS,
    SIN,
    POSITIONS,
    BIAS,
    SINK,
    KEY_SCALE,
    VALUE_SCALE,
    QUERY_NORM,
    KEY_NORM,
};
enum { SCORES_OUTPUT = 3 };

bool places_tokens_itself(const Node *node)
{
    return node_input(node, GROUP_QUERY_COUNTS) || node_int(node, "sliding_window_cache", 0);
}

const char *lack_in_placing_tokens(const Node *node)
{
    if (!node_input(node, PAST_KEY) || !node_input(node, PAST_VALUE) || !node_int(node, "causal", 1) ||
        node_input(node, BIAS))
        return "a past, causality and no attention_bias";
    return node_int(node, "sliding_window_cache", 0) && node_int(node, "local_window_size", 0) < 1
               ? "a local_window_size"
               : NULL;
}

static Status read_qkv(const Infer *infer, AttentionForm *form)
{
    TRY(require_rank(infer, QUERY, 3, 3));
    TRY(require_together(infer, KEY, VALUE, "key and value"));
    const Dim *query = infer->in[QUERY]->dims;
    bool joined = !infer_input(infer, KEY);
    int64_t parts = form->heads.constant + (joined ? 2 * form->kv_heads.constant : 0);
    TRY(split_evenly(infer, "the query", query[2], parts, &form->head_size));
    form->batch = query[0];
    form->queries = form->keys = query[1];
    form->value_size = form->head_size;
    if (joined) {
        form->query_layout = form->key_layout = LAYOUT_JOINED;
        return OK;
    }
    use_qkv_inputs(form, QUERY, KEY, VALUE);
    /* A layer without keys of its own reads another's cache, which holds the new tokens already. */
    if (infer_input(infer, PAST_KEY) && infer->in[KEY]->rank == 3 && dim_is(infer->in[KEY]->dims[1], 0))
        form->keys = dim_of(0);
    Dim width = dim_mul(form->kv_heads, form->head_size);
    TRY(require_sizes(infer, KEY, "the key", SIZES(form->batch, form->keys, width)));
    return require_sizes(infer, VALUE, "the value", SIZES(form->batch, form->keys, width));
}

/* ONNX Runtime takes longer rows too, and reads them as if they were no longer than it needs. */
static Status check_positions(const Infer *infer, const AttentionForm *form)
{
    const Type *positions = infer_input(infer, POSITIONS);
    Dim row = form->queries;
    if (positions && positions->rank == 2 && dim_at_least(positions->dims[1], dim_add(row, dim_of(1)))) {
        note_oddity(infer, "it has more positions than tokens");
        row = positions->dims[1];
    }
    return require_sizes(infer, POSITIONS, "position_ids", SIZES(form->batch, row));
}

static Status read_rotation(const Infer *infer, AttentionForm *form)
{
    if (!node_int(infer->node, "do_rotary", 0))
        return OK;
    if (!infer_input(infer, COS) || !infer_input(infer, SIN))
        return reject(infer, "do_rotary needs cos_cache and sin_cache");
    TRY(require_rank(infer, COS, 2, 2));
    TRY(check_positions(infer, form));
    const Type *table = infer_input(infer, COS);
    TRY(require_sizes(infer, SIN, "sin_cache", table->rank, table->dims));
    Dim pairs = table->dims[1];
    if (dim_is_constant(pairs) && dim_is_constant(form->head_size) && pairs.constant > form->head_size.constant / 2)
        return reject(infer, "cos_cache has %" PRId64 " columns, but a head has only %" PRId64 " channels",
                      pairs.constant, form->head_size.constant);
    form->description.rotation = (Rotation){
        .cos = COS,
        .sin = SIN,
        .rows = table->dims[0].constant,
        .pairs = pairs.constant,
        .interleaved = node_int(infer->node, "rotary_interleaved", 0),
        .positions = given_index(infer, POSITIONS),
        .position_batch_stride = infer_input(infer, POSITIONS) ? form->queries.constant : 0,
    };
    return OK;
}

static Status read_norms(const Infer *infer, AttentionForm *form)
{
    const float usual_epsilon = 1e-6F, both = node_float(infer->node, "qk_norm_epsilon", usual_epsilon);
    AttentionDescription *d = &form->description;
    d->query_norm = (HeadNorm){given_index(infer, QUERY_NORM), node_float(infer->node, "q_norm_epsilon", both)};
    d->key_norm = (HeadNorm){given_index(infer, KEY_NORM), node_float(infer->node, "k_norm_epsilon", both)};
    TRY(require_together(infer, QUERY_NORM, KEY_NORM, "q_norm_weight and k_norm_weight"));
    TRY(require_sizes(infer, QUERY_NORM, "q_norm_weight", SIZES(form->head_size)));
    return require_sizes(infer, KEY_NORM, "k_norm_weight", SIZES(form->head_size));
}

static Status read_options(const Infer *infer, AttentionForm *form)
{
    const Node *node = infer->node;
    AttentionDescription *d = &form->description;
    int64_t window = node_int(node, "local_window_size", -1);
    d->keys_before = window > 0 ? window - 1 : UNBOUNDED;
    d->keys_after = node_int(node, "causal", 1) ? 0 : UNBOUNDED;
    d->softcap = fmaxf(node_float(node, "softcap", 0), 0);
    d->sink = given_index(infer, SINK);
    d->has_sink = infer_input(infer, SINK) || node_int(node, "smooth_softmax", 0) == 1;

    if (window == 0)
        return unsupported(infer, "we do not implement a local_window_size of 0");
    if (places_tokens_itself(node) && lack_in_placing_tokens(node))
        return unsupported(infer, "query_seqlens and sliding_window_cache need %s", lack_in_placing_tokens(node));
    if (node_output(node, SCORES_OUTPUT))
        return unsupported(infer, "we do not implement the scores as an output");
    if (infer_input(infer, KEY_SCALE) || infer_input(infer, VALUE_SCALE))
        return unsupported(infer, "we do not implement a quantised cache");
    return require_sizes(infer, SINK, "head_sink", SIZES(form->heads));
}

/* False if the total length is known only at run time, and there is no symbol to stand for it. */
static bool find_total(const Infer *infer, const AttentionForm *form, Dim *total)
{
    List list = infer_list(infer, TOTAL_LENGTH, NULL);
    if (list.known)
        *total = list_at(&list, 0);
    else if (!infer_input(infer, PAST_KEY))
        *total = form->queries;
    else if (infer->pool)
        *total = dim_found_size(infer->pool, infer->node->inputs[TOTAL_LENGTH], MAX_RANK);
    else
        return false;
    return true;
}

static Status type_cache(const Infer *infer, DType dtype)
{
    for (int i = PAST_KEY; i <= PAST_VALUE; i++) {
        const Type *past = infer_input(infer, i);
        if (is_typed(infer, past) && past->dtype != dtype && dtype != DTYPE_UNKNOWN)
            return reject(infer, "input %d is %s, but must be %s", i, dtype_name(past->dtype), dtype_name(dtype));
    }
    for (int i = 1; i < SCORES_OUTPUT && i < infer->node->output_count; i++)
        infer->out[i].dtype = dtype;
    return OK;
}

static Status read_cache(const Infer *infer, AttentionForm *form)
{
    AttentionDescription *d = &form->description;
    Dim total;
    TRY(type_cache(infer, d->dtype));
    TRY(read_past(infer, PAST_KEY, form));
    if (!find_total(infer, form, &total))
        return OK;
    Dim most = form->slots;
    if (places_tokens_itself(infer->node)) {
        form->slots =
            node_int(infer->node, "sliding_window_cache", 0) ? form->past_slots : dim_max(form->past_slots, total);
        declare_present(infer, form);
        return OK;
    }
    if (dim_is_constant(total) && dim_is_constant(most) && dim_is_constant(form->queries) &&
        (total.constant < form->queries.constant || total.constant > most.constant))
        return fail(infer->err, BAD_INPUT,
                    "total_sequence_length is %" PRId64 ", but there are %" PRId64 " new tokens and room for %" PRId64
                    " past ones",
                    total.constant, form->queries.constant, form->past_slots.constant);
    form->slots = infer_input(infer, PAST_KEY) ? dim_max(form->past_slots, total) : form->queries;
    d->lengths = LAST_SLOTS;
    d->lengths_kind = LENGTHS_LAST_SLOT;
    d->first_prompt = dim_equal(total, form->queries);
    d->key_limit = total.constant;
    declare_present(infer, form);
    return read_score_bias(infer, BIAS, total, form);
}

Status read_group_query_attention(Infer *infer, AttentionForm *form)
{
    TRY(read_grouped_head_counts(infer, form));
    if (!infer_input(infer, LAST_SLOTS) || !infer_input(infer, TOTAL_LENGTH))
        return reject(infer, "seqlens_k and total_sequence_length are required");
    TRY(read_options(infer, form));
    TRY(read_qkv(infer, form));
    TRY(require_elements(infer, LAST_SLOTS, "seqlens_k", form->batch));
    TRY(require_scalar(infer, TOTAL_LENGTH));
    TRY(read_norms(infer, form));
    TRY(read_rotation(infer, form));
    declare_sizes(infer, 0, SIZES(form->batch, form->queries, dim_mul(form->heads, form->head_size)));
    return read_cache(infer, form);
}
