#ifndef RUNTIME_GIVEN_OUTPUTS_H
#define RUNTIME_GIVEN_OUTPUTS_H

/* Lets the step that makes an output write it where the caller wants it; see Run.find_output. */

#include "runtime/planner.h"

/*
 * Gives a dense view the caller's memory if `value` is an output and that is safe, and otherwise the pool's. `past` may
 * be NULL; else it is what the step only appends to, whose memory may then be the output's too.
 */
Status allocate_result(Planner *planner, const Value *value, const Value *past, bool on_device, View *view);

#endif
