#ifndef OPTIMIZER_PADDING_PADDING_H
#define OPTIMIZER_PADDING_PADDING_H

#include "optimizer/attention/attention.h"

/* Runs masked encoders on their real tokens alone, wherever no result depends on the values at padded positions. */
Status remove_padding(Rewrite *rw, FusedBlocks *blocks);

#endif
