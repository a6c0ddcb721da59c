#ifndef RUNTIME_TOKEN_PLACES_H
#define RUNTIME_TOKEN_PLACES_H

/*
 * GroupQueryAttention's padded chunks (query_seqlens) and window-sized caches (sliding_window_cache), as a plain node
 * between two steps of the planner. The first says where the tokens go, and the second drops what left the window.
 */

#include "runtime/program.h"

Status spell_token_places(Graph *graph, Error *err);
/* NULL for any other node. */
Shortcut *find_place_shortcut(const Node *node);
/* What a present output of attention becomes after the second step, or else itself. */
const Value *after_eviction(const Value *present);

#endif
