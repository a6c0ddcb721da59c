#ifndef RUNTIME_LAST_POSITION_H
#define RUNTIME_LAST_POSITION_H

/*
 * Where only the last token of a tensor is read, the operators before it that work token by token need no other.
 * In a decoder that spares all but one row of the last layer's MLP and of the vocabulary's projection.
 */

#include "ops/op.h"

/* Keeps the last index of the axis before the last: always, or in runs that ask for the last position only. */
extern const OpDef op_last_position;
bool is_always_last(const Node *node);

/* Places such nodes as early as they can stand. The graph must be sorted and inferred. */
void cut_to_last_position(Graph *graph, const bool *is_state);

#endif
