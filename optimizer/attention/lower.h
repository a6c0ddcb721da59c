#ifndef OPTIMIZER_ATTENTION_LOWER_H
#define OPTIMIZER_ATTENTION_LOWER_H

/* From what was proved of a block to the target's operator. */

#include "optimizer/attention/operands.h"

typedef struct {
    BlockReport *report;
    Core core;
    Operands operands;
    Mask mask; /* as it is to be applied */
    bool zeroes_dead_rows;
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
/* The keys that are real, or NULL if all are. */
Value *build_block_padding(Rewrite *rw, const Block *block);

/* outputs.c */

/* Lets the readers of the old output and cache read the node's. */
void replace_outputs(Rewrite *rw, const Block *block, const Node *node);

#endif
