#ifndef OPTIMIZER_ATTENTION_CHOOSE_H
#define OPTIMIZER_ATTENTION_CHOOSE_H

/* How a block's mask is to be applied, and by which operator. */

#include "optimizer/attention/lower.h"

/* One search serves all the blocks of a decoder. */
typedef struct {
    bool is_done;
    const Node *found;
} MixerSearch;

/* Sets the block's mask: to the analysed one where that gives the same results, otherwise to the original's addends. */
bool choose_mask(Rewrite *rw, MixerSearch *mixers, const Mask *analysed, Block *block, Obstacle *obstacle);

typedef Node *Lowering(Rewrite *rw, const Block *block);

/* Sets the block's operands and type to suit the operator. NULL if none can compute the block. */
Lowering *choose_operator(const Rewrite *rw, Block *block, Obstacle *obstacle);

#endif
