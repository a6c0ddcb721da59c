#ifndef RUNTIME_ATTENTION_FEATURES_H
#define RUNTIME_ATTENTION_FEATURES_H

/* Moves into attention what a file spells beside it, because other engines' operators lack it. The caller sweeps. */

#include "graph/graph.h"

/* Drops the Casts around an operator whose schema has no bfloat16, and the biases that only spell a window. */
Status free_attention_from_schemas(Graph *graph, Error *err);
/* Takes in an RMS norm on each head of the queries and the keys. It needs the inferred shapes. */
void absorb_head_norms(Graph *graph);

#endif
