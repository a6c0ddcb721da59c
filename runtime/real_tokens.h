#ifndef RUNTIME_REAL_TOKENS_H
#define RUNTIME_REAL_TOKENS_H

/*
 * Runs what lies between a decoder's attention nodes on its real tokens alone, as [1, tokens, channels]. No file can
 * say that, since the packed operators know neither causality nor a cache. A run without padding moves nothing.
 */

#include "runtime/program.h"

/* The graph must be sorted and inferred, and is sorted afterwards. On a device, attention takes the real tokens too. */
void pack_real_tokens(Graph *graph, bool for_device);
/* NULL for a node that the pass above did not make. */
Shortcut *find_packing_shortcut(const Node *node);
/* What it is handed on as, in a run that has no padding to restore; otherwise itself. */
const Value *after_idle_unpacking(const Planner *planner, const Value *value);

#endif
