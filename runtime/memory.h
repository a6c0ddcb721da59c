#ifndef RUNTIME_MEMORY_H
#define RUNTIME_MEMORY_H

/* The buffers of a session, and their way between host and device. */

#include "runtime/pool.h"
#include "runtime/queue.h"
#include "runtime/store.h"
#include "runtime/view.h"

typedef struct {
    Arena *lasting, *run; /* `run` is reset when a run begins */
    Pool host, device;
    Queue *queue;               /* NULL without a device */
    Store *store;               /* for the constants that have to be worked out or uploaded */
    const Device *store_device; /* that of the session which owns the store */
    Buffer *unused;
    uint64_t buffer_count, run_count;
    VECTOR(View) temporaries;
    VECTOR(Range) held; /* device memory outside the pool */
} Memory;

/* The arena releases it. A limit of 0 bytes is none. */
void memory_open(Memory *memory, Arena *arena, Queue *queue, Store *store, size_t device_limit);
/* Ends all buffers but the constants. */
void memory_begin_run(Memory *memory);

/* Gives a dense view a buffer with one reference. On the device its rows have room up to their bucket. */
Status memory_allocate(Memory *memory, View *view, bool on_device, Error *err);
/* The same on the device, for one step. */
Status memory_temporary(Memory *memory, View *view, Error *err);
void memory_end_step(Memory *memory);
/* A buffer, with one reference, over memory that someone else owns. */
Buffer *memory_borrow(Memory *memory, void *data, size_t bytes, bool on_device);
/* The same for the length of one copy, which may come between runs. */
Buffer memory_outside(void *data, size_t bytes, bool on_device);
/* A view that lasts as long as the session. Nothing is read yet. */
View memory_constant(Memory *memory, const Tensor *tensor);

View view_retain(const View *view);
/* Leaves the view without a buffer. Takes one that has none. */
void memory_release(Memory *memory, View *view);

/* True if the elements were computed on the device or given there, whether or not the host has a copy by now. */
bool view_is_on_device(const View *view);
/* Both do nothing if that side has a copy. The way to the host ends the segment, and waits. */
Status memory_to_host(Memory *memory, Buffer *buffer, Error *err);
Status memory_to_device(Memory *memory, Buffer *buffer, Error *err);
/* Streams a tensor from its file or recipe, after all that is queued. */
Status memory_upload(Memory *memory, const Tensor *tensor, void *target, Error *err);

/* Memory on the device, or on the host if there is none, that outlasts runs. Closing the session releases it. */
Status memory_hold(Memory *memory, size_t bytes, void **held, Error *err);
void memory_let_go(Memory *memory, void *held);

/* Memory on the device that all sessions of a store share. `fill` queues the work that writes it. */
typedef struct {
    const void *key;
    size_t key_size, bytes;
    Status (*fill)(void *context, void *target, Error *err);
    void *context;
} SharedWeight;

/* Finds it, or else makes it. It counts among the bytes of the session that made it. */
Status memory_share(Memory *memory, const SharedWeight *weight, void **address, Error *err);
size_t memory_device_bytes(const Memory *memory);

#endif
