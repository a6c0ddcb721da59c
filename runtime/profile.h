#ifndef RUNTIME_PROFILE_H
#define RUNTIME_PROFILE_H

#include "runtime/session.h"

/* The events of one run. */
typedef struct {
    Arena *arena;
    double origin;
    VECTOR(ProfileEvent) events;
} Profile;

/* The events go into `arena`. */
void profile_begin(Profile *profile, Arena *arena);
/* Microseconds since then. */
double profile_now(const Profile *profile);
void profile_add(Profile *profile, ProfileEvent event);

#endif
