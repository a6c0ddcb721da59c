#ifndef RUNTIME_GENERATION_EVIDENCE_H
#define RUNTIME_GENERATION_EVIDENCE_H

/* What an inferred graph shows of a decoder's ports, beyond runtime/inputs/clues.h. */

#include "runtime/inputs/roles.h"

/* Whether a product by a weight gives it, with at most scaling, capping or a change of layout after that. */
bool is_projected(const Value *output);
/* The graph output that is this input with some elements overwritten, or -1. */
int64_t find_overwritten(const Value *input);
/* One of the three roles of lengths, or ROLE_DATA. */
Role find_length_role(const Value *input);
/* Whether the last axis of one input is as long as some axis of the other, beyond the first. */
bool shares_length(const Port *port, const Port *other);

#endif
