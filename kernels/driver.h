#ifndef KERNELS_DRIVER_H
#define KERNELS_DRIVER_H

#include <cuda_runtime_api.h>
#include <stddef.h>

/* One of the driver's functions as CUDA 12.0 defines it, without linking to the driver. NULL if it lacks that. */
static inline cudaError_t find_driver_function(const char *name, void **function)
{
#if CUDART_VERSION >= 12050
    enum { CUDA_12 = 12000 };
    return cudaGetDriverEntryPointByVersion(name, function, CUDA_12, cudaEnableDefault, NULL);
#else
    return cudaGetDriverEntryPoint(name, function, cudaEnableDefault, NULL);
#endif
}

#endif
