#ifndef RUNTIME_CUDA_DEVICE_CONTEXT_H
#define RUNTIME_CUDA_DEVICE_CONTEXT_H

/* One session's state on one GPU. This folder becomes the shared object behind runtime/device.h. */

#include "kernels/kernels.h"
#include "runtime/device.h"

typedef struct Products Products;
typedef struct Replays Replays;

enum { UPLOAD_CHUNKS = 8, UPLOAD_CHUNK_BYTES = 2 << 20, SMALL_UPLOAD_BYTES = 32 << 10, DEVICE_NAME_CAPACITY = 256 };

/* Page-locked host memory, and the event after the last copy that used it. */
typedef struct {
    void *memory;
    size_t bytes;
    cudaEvent_t copied;
} Pinned;

typedef struct {
    int index;
    char name[DEVICE_NAME_CAPACITY];
    KernelStream kernels;
    Products *products;
    Replays *replays;
    Pinned uploads[UPLOAD_CHUNKS], fetches[FETCH_SLOTS];
    unsigned upload_count;
    char small_upload[SMALL_UPLOAD_BYTES];
} Context;

/* `action` completes "CUDA failed to ...". */
Status check_cuda(cudaError_t result, const char *action, Error *err);

/* Captures what `issue` puts on the stream, and makes it a graph. */
Status capture_graph(const Context *context, Status (*issue)(void *work, Error *err), void *work,
                     cudaGraphExec_t *graph, Error *err);

/* Launches lists, as a graph from the second time on. */
Replays *replays_create(void);
void replays_destroy(Replays *replays);
Status submit_launches(void *state, const Launch *launches, size_t count, float *microseconds, Error *err);

/* Matrix products, with a method kept for each shape. */
Status products_open(Products **products, Error *err);
void products_close(Products *products);
Status product_run(const Context *context, const ProductArgs *args, Error *err);
/* Times the methods for the first launch, which is a product that is ready to run, and keeps the fastest. */
Status product_tune(const Context *context, const Launch *launches, size_t count, Error *err);

#endif
