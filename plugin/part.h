#ifndef PLUGIN_PART_H
#define PLUGIN_PART_H

/* One part of the host's graph, fused and ready to run. */

#include "plugin/import.h"
#include "runtime/session.h"

#include <pthread.h>

typedef struct Runner Runner;

typedef struct {
    OrtNodeComputeInfo base;
    Arena *arena;
    Imported imported;
    Session *session;
    pthread_mutex_t lock;
    pthread_cond_t has_idle;
    Runner *idle; /* a list, which has them all while nothing runs */
} Part;

/* runners.c: gives the part its first runner, and the host's functions. */
Status open_runners(Part *part, Error *err);
void close_runners(Part *part);

#endif
