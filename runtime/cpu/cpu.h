#ifndef RUNTIME_CPU_CPU_H
#define RUNTIME_CPU_CPU_H

#include "runtime/backend.h"
#include "runtime/store.h"

/* `threads` is 0 for one for each core. They start at first need, and end with the arena. */
Status cpu_backend_open(Arena *arena, int threads, Store *store, Backend *backend, Error *err);
/* A DeviceOptions.copy, whose context is such a back end. */
void cpu_copy_bytes(void *backend, void *target, const void *source, size_t bytes);

#endif
