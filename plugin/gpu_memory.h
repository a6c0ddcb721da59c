#ifndef PLUGIN_GPU_MEMORY_H
#define PLUGIN_GPU_MEMORY_H

/* The GPUs' memory as the host sees it. It belongs to the process, since tensors outlive their sessions. */

#include "plugin/host.h"

enum { ON_HOST = -1, NVIDIA = 0x10DE };

/* The number of the GPU that holds it, or ON_HOST. */
int gpu_of_value(const OrtValue *value);
/* NULL if there is no memory. */
const OrtMemoryInfo *gpu_memory_info(int gpu);
OrtAllocator *gpu_allocator(int gpu);
OrtDataTransferImpl *gpu_transfer(void);

/* To or from that GPU, after the work of a CUDA stream, which may be NULL. It is complete on return. */
Status gpu_memory_copy(int gpu, void *stream, void *target, const void *source, size_t bytes, Error *err);
/* Gives back what no tensor holds. */
void gpu_memory_trim(int gpu);

#endif
