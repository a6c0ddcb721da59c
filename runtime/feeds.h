#ifndef RUNTIME_FEEDS_H
#define RUNTIME_FEEDS_H

#include "runtime/planner.h"
#include "runtime/session.h"

/* Checks the caller's tensors against the graph's inputs, and sets them. Those of a cache are set already. */
Status feed_inputs(Planner *planner, const Graph *graph, const Run *run, const ValueFacts *facts);
/* Fails unless the shape has the port's rank and fixed sizes. */
Status check_input_shape(const Port *port, const View *view, Arena *arena, Error *err);

#endif
