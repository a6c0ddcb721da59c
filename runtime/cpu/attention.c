/* Every attention operator, from the planner's views. */

#include "runtime/cpu/flash.h"
#include "runtime/cpu/floats.h"
#include "runtime/cpu/product.h"
#include "runtime/padded_queries.h"

#include <string.h>

static void locate_cache(const Call *call, HeadView *present, PagedHeads *paged)
{
    if (present->index == ABSENT)
        return;
    if (call->out[present->index]->buffer->paged)
        *paged = *call->out[present->index]->buffer->paged;
    const int64_t *strides = call->out[present->index]->strides;
    *present =
        (HeadView){present->index, .batch_stride = strides[0], .head_stride = strides[1], .token_stride = strides[2]};
}

/* A padding bias is a broadcast of [batch, 1, 1, keys], and stays one. */
static void take_score_strides(const Call *call, ScoreView *scores)
{
    if (scores->index == ABSENT)
        return;
    const View *view = call->in[scores->index];
    int64_t *from_the_right[] = {&scores->key_stride, &scores->query_stride, &scores->head_stride,
                                 &scores->batch_stride};
    for (int back = 0; back < view->rank; back++)
        if (view->dims[view->rank - 1 - back] != 1)
            *from_the_right[back] = view->strides[view->rank - 1 - back];
}

static Status project(const Call *call, AttentionCall *attention)
{
    int weights = attention->description.weights;
    Product product;
    TRY(product_of_rows(call, call->in[0], call->in[weights]->dims[1], &product));
    TRY(matrix_panels(call, weights, call->in[weights], &product.right));
    product.bias = attention->qkv_bias;
    product.result = cpu_take(call, product.rows * product.columns);
    if (!product.result)
        return OUT_OF_MEMORY;
    Tensor projection = {DTYPE_FLOAT32, 2, {product.rows, product.columns}, product.result};
    attention->projection = arena_copy(call->scratch, &projection, sizeof projection);
    attention->qkv_bias = NULL;
    return product_run(call, &product);
}

/* False if its real keys have gaps. */
static bool find_real_keys(const Call *call, const AttentionCall *attention, int64_t index, AttentionRow *row)
{
    float *terms = NEW_ARRAY(call->scratch, float, (size_t)row->key_end);
    attention_read_terms(attention, index, 0, 0, (SlotRange){0, row->key_end}, terms);
    while (row->key_end > 0 && terms[row->key_end - 1] != 0)
        row->key_end--;
    while (row->key_begin < row->key_end && terms[row->key_begin] != 0)
        row->key_begin++;
    for (int64_t slot = row->key_begin; slot < row->key_end; slot++)
        if (terms[slot] != 0)
            return false;
    return true;
}

/* Padding at either end becomes a range of keys, and the queries after it give zeros. */
static void leave_out_padding(const Call *call, AttentionCall *attention)
{
    AttentionDescription *d = &attention->description;
    AttentionRow *rows = arena_copy(call->scratch, attention->rows, (size_t)d->batch * sizeof *rows);
    bool is_short = false;
    for (int64_t i = 0; i < d->batch; i++) {
        if (d->bias.index != ABSENT &&
            (d->bias.query_stride || d->bias.head_stride || !find_real_keys(call, attention, i, &rows[i])))
            return;
        int64_t real = rows[i].key_end > rows[i].query_slot ? rows[i].key_end - rows[i].query_slot : 0;
        is_short |= real < rows[i].queries;
        rows[i].queries = real < rows[i].queries ? real : rows[i].queries;
    }
    if (is_short)
        memset(attention->out->data, 0, tensor_bytes(attention->out));
    attention->rows = rows;
    d->bias = (ScoreView){ABSENT};
}

static Status run_attention(const Call *call)
{
    cpu_begin(call);
    Tensor *out = NEW_ARRAY(call->scratch, Tensor, (size_t)call->node->output_count);
    for (int i = 0; i < call->node->output_count; i++)
        if (call->out[i])
            out[i] = view_tensor(call->out[i]);
    AttentionCall attention;
    AttentionDescription *d = &attention.description;
    TRY(attention_call_open(&attention, call->node, input_tensors(call), out, call->scratch, call->err));
    take_score_strides(call, &d->bias);
    if (node_is(call->node, "Attention"))
        take_score_strides(call, &d->mask);
    if (spares_padded_queries(call->node))
        leave_out_padding(call, &attention);
    if (d->weights != ABSENT) {
        TRY(project(call, &attention));
    } else {
        attention.past_is_in_present = true;
        locate_cache(call, &d->present_key, &attention.paged_keys);
        locate_cache(call, &d->present_value, &attention.paged_values);
    }
    return flash_attend(call, &attention);
}

static bool accepts_attention(const Call *call)
{
    enum { SCORES_OUTPUT = 3 };
    return accepts_floats(call) && !call_output(call, SCORES_OUTPUT);
}

/* The past inputs may stay strided only if they are never read, which takes both present outputs. */
#define ATTENTION_KERNELS(bias, past)                                                                                  \
    {                                                                                                                  \
        {"tiled attention", INPUT_BIT(bias), .appends_to_cache = true, accepts_attention, run_attention},              \
            {"tiled attention", INPUT_BIT(bias) | INPUT_BIT(past) | INPUT_BIT((past) + 1), .appends_to_cache = true,   \
             accepts_attention, run_attention},                                                                        \
    }

const Kernel *find_attention_kernel(const Node *node)
{
    enum { GROUP_QUERY_PAST = 3, GROUP_QUERY_BIAS = 10, MULTI_HEAD_BIAS = 5, MULTI_HEAD_PAST, MASK = 3, PAST };
    static const Kernel group_query[] = ATTENTION_KERNELS(GROUP_QUERY_BIAS, GROUP_QUERY_PAST);
    static const Kernel multi_head[] = ATTENTION_KERNELS(MULTI_HEAD_BIAS, MULTI_HEAD_PAST);
    static const Kernel standard[] = ATTENTION_KERNELS(MASK, PAST);
    static const Kernel projecting = {"product and tiled attention", .accepts = accepts_attention, .run = run_attention,
                                      .unloaded_constants = INPUT_BIT(1)};
    static const Kernel plain = {"tiled attention", .accepts = accepts_attention, .run = run_attention};
    bool has_presents = node_output(node, 1) && node_output(node, 2);
    if (node_is_microsoft(node, "GroupQueryAttention"))
        return &group_query[has_presents];
    if (node_is_microsoft(node, "MultiHeadAttention"))
        return &multi_head[has_presents];
    if (node_is(node, "Attention"))
        return &standard[has_presents];
    if (node_is_microsoft(node, "Attention") || node_is_microsoft(node, "PackedAttention"))
        return &projecting;
    return node_is_attention(node) ? &plain : NULL;
}
