#ifndef OPS_ATTENTION_FORM_H
#define OPS_ATTENTION_FORM_H

/*
 * Each attention operator has one reader, which checks the node and declares its outputs with sizes that may be
 * symbolic. Shape inference stops there; attention_describe goes on to work out the strides.
 */

#include "ops/attention/attention.h"
#include "ops/sizes.h"

typedef enum {
    LAYOUT_BY_TOKENS,   /* [batch, token, head * channel] */
    LAYOUT_BY_HEADS,    /* [batch, head, token, channel] */
    LAYOUT_JOINED,      /* [batch, token, all of Q's heads, then K's, then V's] */
    LAYOUT_INTERLEAVED, /* [batch, token, head, part, channel], with the parts Q, K and V, or K and V alone */
} HeadLayout;

typedef struct AttentionForm {
    AttentionDescription description; /* the reader sets all but its sizes and strides */
    Dim batch, heads, kv_heads, head_size, value_size, queries, keys, slots, past_slots, packed_tokens;
    HeadLayout query_layout, key_layout; /* the value's is the key's */
    bool mask_has_batch_first;           /* [batch, query?, key], where others broadcast from the right */
    bool queries_are_last;               /* otherwise they follow the past */
} AttentionForm;

enum { GROUP_QUERY_TOTAL_LENGTH = 6, GROUP_QUERY_COUNTS = 16 };

/* True for a GroupQueryAttention with query_seqlens or a cache of the window's size. */
bool places_tokens_itself(const Node *node);
/* NULL, or what such a node lacks. */
const char *lack_in_placing_tokens(const Node *node);

typedef Status AttentionReader(Infer *infer, AttentionForm *form);

AttentionReader read_group_query_attention, read_multi_head_attention, read_projecting_attention,
    read_standard_attention, read_packed_attention, read_packed_multi_head_attention;

/* From the inferred types of the node's inputs. False if they do not tell. */
bool attention_read_form(const Node *node, Arena *scratch, AttentionForm *form);

/* The `eval` of every attention operator. */
Status attention_eval(Eval *eval);

/* Steps that the readers share. */

/* Takes num_heads for both head counts. */
Status read_head_count(const Infer *infer, AttentionForm *form);
Status read_grouped_head_counts(const Infer *infer, AttentionForm *form);
void use_qkv_inputs(AttentionForm *form, int query, int key, int value);
/* Input 0 is multiplied by the weights of input 1, and input 2 is their bias. */
Status read_projection(const Infer *infer, Dim input_width, AttentionForm *form);
Status read_qkv_bias(const Infer *infer, int index, AttentionForm *form);
/* Two inputs, from `first` on, that are [batch, kv_heads, past, size] or both absent. Adds the past to the slots. */
Status read_past(const Infer *infer, int first, AttentionForm *form);
/* Outputs 1 and 2. */
void declare_present(const Infer *infer, AttentionForm *form);
/* Floats of [batch or 1, heads or 1, queries, keys]. */
Status read_score_bias(const Infer *infer, int index, Dim keys, AttentionForm *form);

#endif
