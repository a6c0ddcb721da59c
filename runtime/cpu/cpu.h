#ifndef RUNTIME_CPU_CPU_H
#define RUNTIME_CPU_CPU_H

#include "runtime/backend.h"

/* The arena releases it. */
Status cpu_backend_open(Arena *arena, int threads, Backend *backend, Error *err);

#endif
