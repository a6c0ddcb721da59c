#ifndef RUNTIME_PLANNER_H
#define RUNTIME_PLANNER_H

/*
 * Walks a program with real shapes. Work on shapes, masks and indices is done on the host as it is met; tensor work
 * goes to the device's queue, or to the CPU back end in a session without one.
 */

#include "runtime/memory.h"
#include "runtime/program.h"
#include "runtime/sdpa.h"
#include "runtime/session.h"

struct Planner {
    Memory memory;
    Backend host, device; /* `device.state` is NULL without one */
    Notes notes;
    Profile *profile;    /* NULL unless runs are profiled */
    Arena *scratch;      /* reset after each step */
    View *values;        /* by value id; each that has a buffer holds a reference to it */
    const Run *run;      /* the current one */
    struct Cache *cache; /* of the current run; may be NULL */
    /* Those of the current run that a device's attention takes, or NULL. */
    const Sequences *real_tokens;
    Error *err; /* of the current run */
};

/* The graph's inputs must be set. Its outputs stay set. */
Status planner_run(Planner *planner, Program *program);
/* The two halves of each step of that: the second ends the values that no later step reads. */
Status planner_take_step(Planner *planner, Step *step);
void planner_leave_step(Planner *planner, const Step *step);

/* If and Loop. */
Status run_control_flow(Planner *planner, const Step *step);
/* What an If does before and after its branch runs. */
Status enter_branch(Planner *planner, const Step *step, Program **branch);
void leave_branch(Planner *planner, const Step *step, const Program *branch);

/* Takes over the view's reference. `value` may be NULL, for an output that is left out. */
void planner_set(Planner *planner, const Value *value, View view);
/* On the target's side, with any strides. */
Status planner_copy(Planner *planner, const View *source, const View *target);
/* Rows lie along the last axis but one. The target is dense, and on the source's side. */
Status planner_take_rows(Planner *planner, const View *source, const int32_t *rows, const View *target);
Status planner_clear(Planner *planner, const View *target);
/* A dense copy with one reference: on the source's side, unless it is wanted on the device. */
Status planner_clone(Planner *planner, const View *source, bool for_device, View *clone);
/* Replaces a view that holds a reference by such a copy, unless it is dense. */
Status planner_make_dense(Planner *planner, View *view, bool for_device);
/* The same unless its last axis is adjacent or broadcast. What is broadcast stays so. */
Status planner_make_rows_dense(Planner *planner, View *view, bool for_device);
/* Makes it dense, and gives it a copy on the host. */
Status planner_fetch(Planner *planner, View *view);

#endif
