#ifndef OPS_ATTENTION_ATTENTION_H
#define OPS_ATTENTION_ATTENTION_H

/*
 * Every attention operator as one plain description, so that a back end implements attention once. It follows from
 * shapes alone. What depends on the contents of the small integer inputs is worked out row by row.
 */

#include "ops/attention/rotary.h"

/* An input seen as [batch, head, query, key]. Any stride may be 0. Packed tokens count from their row's start. */
typedef struct {
    int index;
    int64_t batch_stride, head_stride, query_stride, key_stride;
} ScoreView;

/* An RMS norm on each head. */
typedef struct {
    int scale; /* an input, or ABSENT for no norm */
    float epsilon;
} HeadNorm;

/* What the input `lengths` holds. attention_row interprets it. */
typedef enum {
    LENGTHS_NONE,
    LENGTHS_LAST_SLOT,      /* GroupQueryAttention's seqlens_k */
    LENGTHS_KEY_COUNT,      /* Attention's nonpad_kv_seqlen */
    LENGTHS_PACKED_STARTS,  /* where each row's tokens start, then their total */
    LENGTHS_MASK_END,       /* a padding mask, as each row's length */
    LENGTHS_MASK_END_START, /* the same, then each row's start */
} LengthsKind;

/* What an output shows of the [batch, heads, queries, slots] scores. Numbered as in ONNX. */
typedef enum { SCORES_SCALED, SCORES_CAPPED, SCORES_BIASED, SCORES_NORMALIZED } ScoresStage;

enum { UNBOUNDED = -1 };

/* What a mask adds to a hidden key's score, without the attribute mask_filter_value. */
#define DEFAULT_MASK_VALUE (-10000.0F)

/* In a node's metadata: nothing reads the results of its padded queries. */
#define PADDED_QUERIES_KEY "onnx_fuse.padded_queries"
#define PADDED_QUERIES_UNSPECIFIED "unspecified"

/*
 * In a node's metadata, as "BEFORE,AFTER": its bias does nothing but hide the keys beyond that many slots from the
 * query's own. Without the bias, the node has that window. The last query's own slot is the last one.
 */
#define BIAS_IS_WINDOW_KEY "onnx_fuse.bias_is_window"
/* The same, but the bias may hide more. If it is a Concat of two, only the second part does, which may be empty. */
#define BIAS_HAS_WINDOW_KEY "onnx_fuse.bias_has_window"
/* False if the node does not say so, under this key and in that form. */
bool attention_noted_window(const Node *node, const char *key, int64_t *before, int64_t *after);

typedef struct {
    DType dtype;
    int64_t batch, heads, kv_heads; /* query head n reads key head n / (heads / kv_heads) */
    int64_t head_size, value_size;
    int64_t queries, keys; /* new tokens in a row; upper bounds when packed */
    int64_t slots;         /* a row's keys, past included, are among this many */
    bool packed;           /* rows follow each other without padding, and batch strides are 0 */
    int64_t packed_tokens;

    HeadView query, key, value, output;
    int weights;  /* if present, query, key and value are views of the product of input 0 by this input */
    int qkv_bias; /* added to query, key and value: all of Q's channels, then K's, then V's */
    bool bias_on_query_only;
    HeadNorm query_norm, key_norm; /* after that bias; both or neither */
    Rotation rotation;             /* of queries and new keys, after those norms */

    /*
     * The new keys and values follow each row's past. Any of these may be ABSENT. The present outputs have `slots`
     * tokens in a row: the past, the new ones, then zeros.
     */
    HeadView past_key, past_value, present_key, present_value;
    int64_t past_slots;

    int lengths;
    LengthsKind lengths_kind;
    bool first_prompt; /* with LENGTHS_LAST_SLOT: no row has a past, whatever the past inputs hold */

    float scale;
    float softcap;     /* score = softcap * tanh(score / softcap); 0 for none */
    ScoreView bias;    /* numbers, added after the softcap */
    ScoreView mask;    /* integers or bool: where it is 0, `mask_value` is added */
    float mask_value;  /* may be minus infinity */
    int64_t key_limit; /* no query sees this slot or a later one */
    /* A query sees this many slots before and after its own, or UNBOUNDED. Causal attention has keys_after = 0. */
    int64_t keys_before, keys_after;
    int64_t query_slot; /* the first query's own, unless the lengths tell */
    bool has_sink;      /* the softmax has one more term, which carries no value */
    int sink;           /* that term's score for each head; 0 if ABSENT */

    int scores; /* the output that shows them */
    ScoresStage scores_stage;
} AttentionDescription;

/* A query that sees no key, or only keys whose score is minus infinity, gives zeros. */
typedef struct {
    int64_t first_token;                  /* 0 unless packed */
    int64_t queries, keys;                /* new tokens */
    int64_t past;                         /* the slot of the first new key */
    int64_t query_slot;                   /* of the first query, for causality and windows; may be negative */
    int64_t key_end;                      /* no query sees this slot or a later one */
    int64_t unmasked_begin, unmasked_end; /* `mask_value` is added outside these slots */
    int64_t key_begin; /* no query sees an earlier slot. Only a back end sets it, in place of a bias */
} AttentionRow;

bool node_is_attention(const Node *node);
/* The input for past keys, whether or not the node has it; ABSENT if the operator takes none. */
int attention_past_input(const Node *node);

/*
 * Takes types with constant sizes that op_infer has accepted, so GroupQueryAttention's total_sequence_length has its
 * `constant`.
 */
Status attention_describe(const Node *node, const Type *const *in, Arena *scratch, AttentionDescription *description,
                          Error *err);

/* `lengths` is that input's resident tensor, or NULL. Fails if its contents do not fit the shapes. */
Status attention_row(const AttentionDescription *description, const Tensor *lengths, int64_t index, AttentionRow *row,
                     Error *err);

typedef struct {
    int64_t begin, end; /* begin <= end */
} SlotRange;

/* The slots that causality, the windows and the row's end let a query see. Both bounds grow with the query. */
SlotRange attention_visible_slots(const AttentionDescription *description, const AttentionRow *row, int64_t query);

#endif
