/* How the kernels are called. These functions only launch. */
#ifndef KERNELS_KERNELS_H
#define KERNELS_KERNELS_H

#include "kernels/arguments.h"
#include "kernels/attention/attention.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { WORKSPACE_BYTES = 32 << 20 };

typedef struct {
    cudaStream_t stream;
    int multiprocessors;
    bool overlap; /* let each kernel start before its predecessor ends; only for chips that run our SM 9.0 code */
    InputFault *fault;
    void *workspace; /* for one product at a time */
    AttentionContext *attention;
} KernelStream;

typedef struct {
    KernelDescriptor descriptor;
    cudaError_t (*run)(const void *arguments, const KernelStream *stream);
} KernelDefinition;

/* Stands before the body that launches a declared kernel with `args` on `stream`. The linker gathers them all. */
#define DEFINE_KERNEL(name)                                                                                            \
    static cudaError_t name##_launch(const name##_arguments *args, const KernelStream *stream);                        \
    static cudaError_t name##_untyped(const void *arguments, const KernelStream *stream)                               \
    {                                                                                                                  \
        return name##_launch((const name##_arguments *)arguments, stream);                                             \
    }                                                                                                                  \
    __attribute__((used, aligned(sizeof(void *)),                                                                      \
                   section("kernel_definitions"))) static const KernelDefinition name##_definition = {                 \
        KERNEL_DESCRIPTOR(name), name##_untyped};                                                                      \
    static cudaError_t name##_launch(const name##_arguments *args, const KernelStream *stream)

/* Turns a gated product's halves into its output. */
cudaError_t gate_run(const ProductArgs *args, const KernelStream *stream);

/* Whether `skinny` has its form for Hopper. */
bool has_stream_sm90(const KernelStream *stream);

/* Our own product, for many rows on Hopper. It runs only what it takes. */
bool product_sm90_takes(const ProductArgs *args, const KernelStream *stream);
bool product_sm90_likely_wins(const ProductArgs *args, const KernelStream *stream);
cudaError_t product_sm90_run(const ProductArgs *args, const KernelStream *stream);

#ifdef __cplusplus
}
#endif

#endif
