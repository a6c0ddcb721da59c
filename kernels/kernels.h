/* Every kernel but attention. These functions only launch. */
#ifndef KERNELS_KERNELS_H
#define KERNELS_KERNELS_H

#include "kernels/arguments.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    cudaStream_t stream;
    int multiprocessors;
    bool overlap; /* let each kernel start before its predecessor ends; only for chips that run our SM 9.0 code */
    IndexFault *fault;
} KernelStream;

cudaError_t map_run(const MapArgs *args, const KernelStream *stream);
cudaError_t gather_run(const GatherArgs *args, const KernelStream *stream);
cudaError_t reduce_run(const ReduceArgs *args, const KernelStream *stream);
cudaError_t norm_run(const NormArgs *args, const KernelStream *stream);
cudaError_t matvec_run(const MatvecArgs *args, const KernelStream *stream);
cudaError_t sample_run(const SampleArgs *args, const KernelStream *stream);

/* Turns a gated product's halves into its output. */
cudaError_t gate_run(const ProductArgs *args, const KernelStream *stream);

/* Our own product, for many rows on Hopper. It runs only what it takes. */
bool product_sm90_takes(const ProductArgs *args, const KernelStream *stream);
bool product_sm90_likely_wins(const ProductArgs *args, const KernelStream *stream);
cudaError_t product_sm90_run(const ProductArgs *args, const KernelStream *stream);

#ifdef __cplusplus
}
#endif

#endif
