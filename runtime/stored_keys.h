#ifndef RUNTIME_STORED_KEYS_H
#define RUNTIME_STORED_KEYS_H

/*
 * The schema of MultiHeadAttention has no groups of heads, and no cache whose halves differ in size. So a file copies
 * all keys and values into its layout at each run. Ours reads them where they are stored, and appends to such a cache.
 */

#include "graph/graph.h"

/* It needs the inferred shapes, and sweeps. */
Status read_keys_where_stored(Graph *graph, Error *err);

#endif
