#ifndef OPTIMIZER_GUARDS_H
#define OPTIMIZER_GUARDS_H

/*
 * A guard stops a run whose input breaks an assumption, in any engine: it reshapes one zero to 1 + the number of
 * violations. The zeros are added to something that the result needs, so that no engine can drop them.
 */

#include "optimizer/rewrite.h"

typedef enum { GUARD_EVERYWHERE, GUARD_ONNXRUNTIME_ONLY } GuardScope;

/* Call before the graph is inferred: the equalities assumed from then on are the ones to check. */
Guards *guards_create(Rewrite *rw);

/* Stops the run where any element of the bool tensor `broken` is true. `sentence` also goes into the report. */
void guard(Rewrite *rw, const char *rule, GuardScope scope, Value *broken, const char *sentence);

/* Call once the graph is inferred. */
void guards_note_inferred(Rewrite *rw);
/* Where a broadcast made two caches equally long, no check is needed: the original fails unless they are. */
void guards_note_cache(Rewrite *rw, const Value *past);

/* Adds the guard on assumed sizes, and ties all guards into the graph. */
Status guards_finish(Rewrite *rw);

#endif
