#include "runtime/profile.h"

#include <time.h>

enum { MICROSECONDS_PER_SECOND = 1000000, NANOSECONDS_PER_MICROSECOND = 1000 };

static double profile_now(const Profile *profile)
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

static void add_event(Profile *profile, ProfileEvent event)
{
    event.start = profile->covered;
    profile->covered += event.duration;
    VECTOR_PUSH(profile->arena, profile->events, event);
}

void profile_host(Profile *profile, const Node *node, const char *kernel)
{
    if (!profile)
        return;
    double duration = profile_now(profile) - profile->covered;
    if (duration > 0)
        add_event(profile, (ProfileEvent){node ? node_label(node) : "", node ? node->op_type : "Session", kernel,
                                          .duration = duration});
}

void profile_planning(Profile *profile)
{
    profile_host(profile, NULL, "planning");
}

void profile_device(Profile *profile, const char *node, const char *op_type, const char *kernel, double duration)
{
    add_event(profile, (ProfileEvent){node, op_type, kernel, true, .duration = duration});
}
