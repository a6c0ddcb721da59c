#ifndef OPTIMIZER_PADDING_PADDING_H
#define OPTIMIZER_PADDING_PADDING_H

#include "optimizer/attention/attention.h"

/* Runs masked encoders on their real tokens alone, wherever no result depends on the values at padded positions. */
Status remove_padding(Rewrite *rw, FusedBlocks *blocks);

/* A node after `start` that may combine or shift the queries' positions without masking them, or NULL. */
const Node *find_position_mixer(Rewrite *rw, const Value *start, const Scores *scores, const Padding *padding);

#endif
