#ifndef API_VERIFY_DIAGNOSE_H
#define API_VERIFY_DIAGNOSE_H

/* Looks inside the models for where a failed trial went wrong. Both give a name in `arena`, or "" if none is found. */

#include "api/verify/reference.h"

const char *find_first_differing_block(const Comparison *comparison, const Trial *failed, Arena *arena);
/* The first node of the other model whose result leaves the range of float16; by the original's name for it, if it has
 * one. */
const char *find_overflowing_node(const Comparison *comparison, const Trial *failed, Arena *arena);

#endif
