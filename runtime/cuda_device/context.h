#ifndef RUNTIME_CUDA_DEVICE_CONTEXT_H
#define RUNTIME_CUDA_DEVICE_CONTEXT_H

/* One session's state on one GPU. This folder becomes the shared object behind runtime/device.h. */

#include "kernels/kernels.h"
#include "runtime/device.h"

#include <cudaTypedefs.h>
#include <sys/types.h>

typedef struct Products Products;
typedef struct Replays Replays;

enum { CHUNKS = 8, CHUNK_BYTES = 4 << 20, SMALL_UPLOAD_BYTES = 32 << 10, DEVICE_NAME_CAPACITY = 256 };

/* Page-locked host memory, and the event after the last copy that used it. */
typedef struct {
    void *memory;
    size_t bytes;
    cudaEvent_t copied;
} Pinned;

typedef struct {
    DeviceOptions options;
    pid_t process; /* CUDA does not survive a fork */
    CUcontext driver_context;
    PFN_cuCtxGetCurrent_v4000 get_current;
    PFN_cuCtxSetCurrent_v4000 set_current;
    char name[DEVICE_NAME_CAPACITY];
    size_t memory_bytes;
    KernelStream kernels;
    Products *products;
    Replays *replays;
    cudaMemPool_t lent; /* NULL until something is */
    cudaEvent_t followed;
    Pinned chunks[CHUNKS], fetches[FETCH_SLOTS];
    unsigned chunks_used;
    char small_upload[SMALL_UPLOAD_BYTES];
} Context;

/* `action` completes "CUDA failed to ...". */
Status check_cuda(cudaError_t result, const char *action, Error *err);

/* The ways between host and device; see Device. A fault that a kernel found stays for the next wait. */
Status transfers_open(Context *context, Error *err);
void transfers_close(Context *context);
Status transfer_upload(Context *context, void *target, const void *source, size_t bytes, Error *err);
Status transfer_copy(Context *context, void *target, const void *source, size_t bytes, Error *err);
Status transfer_begin_fetch(Context *context, int slot, const void *source, size_t bytes, Error *err);
Status transfer_end_fetch(Context *context, int slot, void *target, size_t bytes, Error *err);

/* Captures what `issue` puts on the stream, and makes it a graph. */
Status capture_graph(const Context *context, Status (*issue)(void *work, Error *err), void *work,
                     cudaGraphExec_t *graph, Error *err);

/* Launches lists, as a graph once they have come a few times. */
Replays *replays_create(void);
void replays_forget(Replays *replays);
Status submit_launches(const Context *context, const Launch *launches, size_t count, Submission submission, Error *err);
Status time_launches(const Context *context, const Launch *launches, size_t count, float *microseconds, Error *err);

/* Matrix products, with a method kept for each shape. */
Status products_open(Products **products, void *workspace, Error *err);
void products_close(Products *products);
Status product_run(const Context *context, const ProductArgs *args, Error *err);
/* As SUBMIT_TUNING says, for the first launch, which is a product that is ready to run. */
Status product_tune(const Context *context, const Launch *launches, size_t count, Error *err);

#endif
