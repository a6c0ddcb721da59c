#ifndef OPTIMIZER_ATTENTION_READ_H
#define OPTIMIZER_ATTENTION_READ_H

#include "optimizer/attention/core.h"

/*
 * The best reading of the block around a Softmax or an Attention node. It may assume equalities between sizes, which
 * a guard will check. `*past_length` starts as 0, and keeps that of the first block with a cache.
 */
bool read_core(Rewrite *rw, Tracer *tracer, Node *anchor, Dim *past_length, Core *core, Obstacle *obstacle);

/* True if the queries and the new keys are made from the same tokens. */
bool is_self_attention(Rewrite *rw, const Core *core);

#endif
