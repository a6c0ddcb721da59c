#ifndef RUNTIME_LANES_H
#define RUNTIME_LANES_H

/*
 * Several runs of one program in step. Each is a lane with values and shapes of its own, so it has no padding, and
 * whatever follows its length or its mask is what it would be alone. A node that works token by token is taken once
 * for all lanes, on their tokens packed end to end, and so reads its weights once.
 */

#include "runtime/planner.h"

typedef struct {
    View *values;
    struct Cache *cache;
    Error *err;
    Status status; /* a lane that has failed takes no further step */
} Lane;

/* The planner then works on this lane. */
void lane_enter(Planner *planner, const Lane *lane);
/* As planner_run. `joint` lends its values to the packed nodes. */
void lanes_run(Planner *planner, Program *program, Lane *lanes, size_t count, const Lane *joint);

#endif
