#ifndef OPTIMIZER_ATTENTION_LOWER_H
#define OPTIMIZER_ATTENTION_LOWER_H

/* From what was proved of a block to the target's operator. */

#include "optimizer/attention/operands.h"

/* What is done for a query that sees no key. */
typedef enum {
    DEAD_ROWS_FREE,  /* there is none, but for padding that nothing reads */
    DEAD_ROWS_EMPTY, /* it is in a row without real keys, and gets what the original gives it */
    DEAD_ROWS_ANY,   /* the same anywhere: the bias is the original's own */
} DeadRows;

typedef struct {
    BlockReport *report;
    Core core;
    Operands operands;
    Mask mask; /* as it is to be applied */
    DeadRows dead_rows;
    bool frees_padding; /* some of its queries may be padding, and nothing reads their results */
    DType dtype;
} Block;

/* Each makes the node, whose first output is [batch, length, heads * value_size]. */
Node *lower_to_group_query(Rewrite *rw, const Block *block);
Node *lower_to_multi_head(Rewrite *rw, const Block *block);
Node *lower_to_standard(Rewrite *rw, const Block *block);

/* inputs.c */

typedef struct {
    Value *query, *key, *value; /* [batch, length, heads * size]; if key is NULL, query holds all three */
    Value *past_key, *past_value;
} Inputs;

typedef enum { INPUTS_PACKED = 1, INPUTS_UNROTATED = 2 } InputOptions;

/* The options say what the operator can do itself. */
Inputs build_inputs(Rewrite *rw, const Block *block, unsigned options);
/* Of the mask's parts, with its heads in the operator's order; NULL if there is nothing to add. */
Value *build_block_bias(Rewrite *rw, const Block *block, unsigned parts);
/* Puts the heads of [batch, heads or 1, ...] in that order. */
Value *build_in_head_order(Builder *build, const Block *block, Value *by_head);
/* Multiplies [batch, tokens, heads * size] by [batch or 1, heads or 1, tokens or 1, 1] in the original's head order. */
Value *build_scaled_heads(Builder *build, const Block *block, Value *tokens, Value *factors);
/* The same with one of the core's lists of gates. Passes NULL on. */
Value *build_with_gates(Rewrite *rw, const Block *block, const Gates *gates, Value *tokens);
/* [batch or 1, heads or 1, length or 1, 1], in the operator's order. */
Value *build_sink(Rewrite *rw, const Block *block);
/* The keys that are real, or NULL if all are or the results of padding count too. */
Value *build_block_padding(Rewrite *rw, const Block *block);

/* dead_rows.c */

/* False if no bias gives such a query the weights that the original does. */
bool dead_rows_can_be_kept(Rewrite *rw, const Core *core);
/* For any block with padding: bool [batch, keys], and what is to be added where that is false. */
Value *build_shown_keys(Rewrite *rw, const Block *block, float *hidden_score);
/* For a block whose dead rows are not free. */
Value *build_exact_bias(Rewrite *rw, const Block *block);
/* True if the mask may round a dead row's scores away. Its queries are then set to 0, which gives the same weights. */
bool blinds_dead_queries(Rewrite *rw, const Block *block);
/* Both take [batch, length, heads * size], with the heads in the operator's order, and any block. */
Value *build_blinded_queries(Rewrite *rw, const Block *block, Value *queries);
Value *build_without_dead_rows(Rewrite *rw, const Block *block, Value *results);

/* outputs.c */

/* Lets the readers of the old output and cache read the node's. */
void replace_outputs(Rewrite *rw, const Block *block, const Node *node);

#endif
