#ifndef RUNTIME_CPU_STATE_H
#define RUNTIME_CPU_STATE_H

/* What the CPU back end's kernels share. */

#include "runtime/backend.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/simd.h"
#include "runtime/cpu/threads.h"
#include "runtime/store.h"

typedef struct {
    const Simd *simd;
    ThreadPool *threads;
    Blas blas;
    Store *store;
    /* It grows to what the hungriest kernel wanted, so that a steady run allocates nothing. */
    char *workspace;
    size_t workspace_size, workspace_wanted;
    size_t workspace_taken; /* a kernel may set it back, to use the same room again */
} Cpu;

/* A kernel's first step. It takes back all that cpu_take gave. */
Cpu *cpu_begin(const Call *call);
/* Scratch memory, not zeroed. NULL, with the call's error set to OUT_OF_MEMORY, if there is none. */
float *cpu_take(const Call *call, int64_t count);

/* The same, for each thread. */
typedef struct {
    float *start;
    int64_t stride;
} WorkerScratch;

Status cpu_take_for_workers(const Call *call, int64_t count, WorkerScratch *scratch);

static inline float *worker_scratch(const WorkerScratch *scratch, int worker)
{
    return scratch->start + worker * scratch->stride;
}

static inline int64_t parts_of(int64_t count, int64_t part)
{
    return (count + part - 1) / part;
}

/* The size of the part that starts at `first`: the last one may be short. */
static inline int64_t part_at(int64_t first, int64_t count, int64_t part)
{
    return count - first < part ? count - first : part;
}

/* Each gives NULL for a node that is not of its kind. */
const Kernel *find_attention_kernel(const Node *node);
const Kernel *find_product_kernel(const Node *node);
const Kernel *find_linear_kernel(const Node *node);
const Kernel *find_experts_kernel(const Node *node);
const Kernel *find_quantize_kernel(const Node *node);
const Kernel *find_elementwise_kernel(const Node *node);
const Kernel *find_row_kernel(const Node *node);
const Kernel *find_convolution_kernel(const Node *node);

/* Backend.prepare and Backend.sample. */
Status fuse_for_cpu(void *state, Graph *graph, Error *err);
Status cpu_sample(void *state, const View *logits, const TokenRule *rules, const View *chosen, Error *err);

#endif
