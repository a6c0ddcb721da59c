#ifndef OPS_ATTENTION_CALL_H
#define OPS_ATTENTION_CALL_H

/*
 * One run of an attention node on the host: reads and writes single heads as floats, whatever the operator's
 * layout and element type. The reference and the CPU back end differ only in how they multiply.
 */

#include "ops/attention/attention.h"

enum { PAGE_TOKENS = 96 };

/* Where one row's present keys or values lie, as [head, PAGE_TOKENS, channel] at `offset` bytes into each page. */
typedef struct PagedHeads {
    void *const *pages; /* NULL if they lie in the output */
    size_t offset;
} PagedHeads;

typedef struct {
    AttentionDescription description; /* the caller may change the strides of its views */
    const Tensor *const *in;
    Tensor *out;
    const AttentionRow *rows;
    const float *qkv_bias, *query_scale, *key_scale; /* each may be NULL */
    const Tensor *projection;            /* the caller sets it to the product, if the description has `weights` */
    bool past_is_in_present;             /* the caller sets it if so; the past inputs are then never read */
    PagedHeads paged_keys, paged_values; /* only with that */
} AttentionCall;

/* Describes the node, and checks all lengths and positions. Nothing below can fail. */
Status attention_call_open(AttentionCall *call, const Node *node, const Tensor *const *in, Tensor *out, Arena *arena,
                           Error *err);

/* Each gives one head, with its bias, norm and rotation. Keys and values are named by slot, and may be past ones. */
void attention_read_query(const AttentionCall *call, int64_t row, int64_t query, int64_t head, float *channels);
void attention_read_key(const AttentionCall *call, int64_t row, int64_t slot, int64_t kv_head, float *channels);
void attention_read_value(const AttentionCall *call, int64_t row, int64_t slot, int64_t kv_head, float *channels);
void attention_write_output(const AttentionCall *call, int64_t row, int64_t query, int64_t head, const float *channels);

/* A tensor that begins at one head of a present output. Of its fields only the type and the data count. */
Tensor attention_present_key(const AttentionCall *call, int64_t row, int64_t slot, int64_t kv_head);
Tensor attention_present_value(const AttentionCall *call, int64_t row, int64_t slot, int64_t kv_head);

/* Fills one head of the present outputs, which must be done before its keys are read. `channels` is scratch. */
void attention_write_present(const AttentionCall *call, int64_t row, int64_t kv_head, float *channels);

/* False if attention_read_terms gives only zeros for this row. */
bool attention_has_terms(const AttentionCall *call, int64_t row);
/* What the bias and the masks add to one query's scores for these slots, which lie before the row's `key_end`. */
void attention_read_terms(const AttentionCall *call, int64_t row, int64_t query, int64_t head, SlotRange slots,
                          float *terms);
/* The score of the softmax's extra term; minus infinity if there is none. */
float attention_sink_score(const AttentionCall *call, int64_t head);

#endif
