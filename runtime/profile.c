#include "runtime/profile.h"

#include <time.h>

enum { MICROSECONDS_PER_SECOND = 1000000, NANOSECONDS_PER_MICROSECOND = 1000 };

double profile_now(const Profile *profile)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * MICROSECONDS_PER_SECOND + (double)now.tv_nsec / NANOSECONDS_PER_MICROSECOND -
           profile->origin;
}

void profile_begin(Profile *profile, Arena *arena)
{
    *profile = (Profile){.arena = arena};
    profile->origin = profile_now(profile);
}

void profile_add(Profile *profile, ProfileEvent event)
{
    VECTOR_PUSH(profile->arena, profile->events, event);
}
