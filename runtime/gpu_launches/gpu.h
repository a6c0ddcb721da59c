#ifndef RUNTIME_GPU_LAUNCHES_GPU_H
#define RUNTIME_GPU_LAUNCHES_GPU_H

/* The back end that turns nodes into launches. It knows the kernels' arguments, and nothing of CUDA. */

#include "runtime/backend.h"
#include "runtime/memory.h"
#include "runtime/sdpa.h"

/* `memory` must have a queue. The back end lives in its lasting arena. */
void gpu_backend_open(Memory *memory, Notes *notes, Backend *backend);

#endif
