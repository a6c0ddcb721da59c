/* Attention and rotary embedding on the GPU. */
#ifndef KERNELS_ATTENTION_ATTENTION_H
#define KERNELS_ATTENTION_ATTENTION_H

#include "kernels/attention/arguments.h"

#include <cuda_runtime_api.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What the kernels need to know and keep for one stream of the current device. */
typedef struct AttentionContext AttentionContext;

/* Allocates, so it must not be called during a capture. */
cudaError_t attention_open(AttentionContext **context);
void attention_close(AttentionContext *context);

/* Treats the device as no newer than `capability` (80 for SM 8.0), to test and time the older chips' kernels. */
void attention_limit_capability(AttentionContext *context, int capability);

/* These three look at whether a pointer is NULL and at its alignment, never at what it points to. */

/* NULL if the kernel takes these arguments; otherwise a static phrase such as "it needs fp16 or bf16". */
const char *attention_why_unsuited(AttentionContext *context, AttentionKernel kernel, const AttentionArgs *args);
/* The fastest suited kernel among the bits of `allowed`, or ATTENTION_MATH if there is none. */
AttentionKernel attention_choose(AttentionContext *context, unsigned allowed, const AttentionArgs *args);
size_t attention_workspace_size(AttentionContext *context, AttentionKernel kernel, const AttentionArgs *args);

/* Only launches. Returns cudaErrorInvalidValue for a kernel that does not suit. */
cudaError_t attention_run(AttentionContext *context, AttentionKernel kernel, const AttentionArgs *args,
                          cudaStream_t stream);

cudaError_t rotary_run(const RotaryArgs *args, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
