#ifndef RUNTIME_PLACEMENT_H
#define RUNTIME_PLACEMENT_H

/* Whether work goes to the device, by where its inputs lie and by its size. */

#include "runtime/planner.h"

/* `out` is the shape of the first output. */
bool belongs_on_device(const Planner *planner, const Step *step, const View *const *in, const View *out);
/* The same for a step that only moves elements. */
bool moves_on_device(const Planner *planner, const Step *step, const View *const *in, const View *out);

/* Says so, once, where it matters that the host does this work. */
void warn_of_host_work(Planner *planner, const Step *step, const View *const *in, const View *out, bool by_reference);

#endif
