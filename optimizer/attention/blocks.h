#ifndef OPTIMIZER_ATTENTION_BLOCKS_H
#define OPTIMIZER_ATTENTION_BLOCKS_H

/* The attention blocks of a graph, as the report lists them. */

#include "optimizer/rewrite.h"

/* Gives each block its entry and its sketch, before any pass changes it. */
Status list_blocks(Rewrite *rw);

/* The block that a projected value goes into, or NULL. */
BlockReport *block_after(const Rewrite *rw, const Value *value);

/* The nodes from the nearest projections down to `last`. */
Sketch sketch_up_from(Rewrite *rw, const Node *last);
/* The name of the first value at or after `value` that fusion leaves as it is. */
const char *witness_after(const Rewrite *rw, const Value *value);

#endif
