#ifndef OPTIMIZER_ATTENTION_CHOOSE_H
#define OPTIMIZER_ATTENTION_CHOOSE_H

/* How a block's mask is to be applied, and by which operator. */

#include "optimizer/attention/lower.h"
#include "optimizer/attention/survey.h"

/* Sets the block's mask: to the analysed one where that gives the same results, otherwise to the original's addends. */
bool choose_mask(Rewrite *rw, const Finding *finding, const Mask *analysed, Block *block, Obstacle *obstacle);

typedef Node *OperatorWriter(Rewrite *rw, const Block *block);

/* Sets the block's operands and type to suit the operator. NULL if none can compute the block. */
OperatorWriter *choose_operator(const Rewrite *rw, Block *block, Obstacle *obstacle);

#endif
