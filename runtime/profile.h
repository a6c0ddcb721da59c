#ifndef RUNTIME_PROFILE_H
#define RUNTIME_PROFILE_H

#include "runtime/session.h"

/* The events of one run. They follow each other without a gap, so that their sum is the run's time. */
typedef struct {
    Arena *arena;
    double origin, covered; /* the time up to which the events account */
    VECTOR(ProfileEvent) events;
} Profile;

/* The events go into `arena`. */
void profile_begin(Profile *profile, Arena *arena);
/* These two charge the time since the last event to the host. They take a NULL profile, and the first a NULL node. */
void profile_host(Profile *profile, const Node *node, const char *kernel);
void profile_planning(Profile *profile);
/* Adds an event of the device, which has ended by now, after the last. */
void profile_device(Profile *profile, const char *node, const char *op_type, const char *kernel, double duration);

#endif
