#ifndef RUNTIME_CUDA_DEVICE_CUBLAS_H
#define RUNTIME_CUDA_DEVICE_CUBLAS_H

/* Products by cuBLASLt. It has no gate, so these take only products without one. */

#include "runtime/cuda_device/context.h"

#include <cublasLt.h>

typedef struct {
    cublasLtHandle_t handle;
    void *workspace; /* borrowed */
} Cublas;

/* `cublas` starts as zeros, and must be closed even if this fails. */
Status cublas_open(Cublas *cublas, void *workspace, Error *err);
void cublas_close(Cublas *cublas);

/* All that the library's choice asks of an address. */
int32_t cublas_alignment(const void *address);

/* Best first, by the library's estimate. `count` is first the room, and then the number found. */
Status cublas_list_algorithms(const Cublas *cublas, const ProductArgs *args, cublasLtMatmulHeuristicResult_t *found,
                              int *count, Error *err);
Status cublas_multiply(const Cublas *cublas, const ProductArgs *args, const cublasLtMatmulAlgo_t *algorithm,
                       cudaStream_t stream, Error *err);

#endif
