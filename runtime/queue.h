#ifndef RUNTIME_QUEUE_H
#define RUNTIME_QUEUE_H

/*
 * The segment being planned: launches, and the small host data that they read. Submitting it takes one upload and one
 * list of launches. Sizes, lengths and indices travel in the upload, so the list repeats from run to run.
 */

#include "graph/graph.h"
#include "runtime/device.h"
#include "runtime/profile.h"

typedef struct {
    Arena *arena;
    const Device *device;
    Profile *profile; /* NULL unless launches are timed */
    const Node *node; /* that the next launches serve, or NULL */
    Submission submission;
    bool is_unlikely_to_repeat;
    VECTOR(Launch) launches;
    char *staged, *staged_on_device;
    size_t staged_bytes, sent_bytes;
    bool device_is_idle; /* as after a wait */
    uint64_t round;      /* staged data holds until this changes */
} Queue;

/* The arena releases it. */
Status queue_open(Queue *queue, Arena *arena, const Device *device, Profile *profile, Error *err);
/* Drops what a failed run left, and begins a round. */
void queue_reset(Queue *queue);
/* Call this between steps, where no address of staged data is held: it may submit, and begin a new round. */
Status queue_make_room(Queue *queue, Error *err);

/* Gives the launch's arguments, which are zeroed, and valid until the next call. */
#define QUEUE_LAUNCH(queue, name) ((name##_arguments *)queue_add(queue, (KernelDescriptor)KERNEL_DESCRIPTOR(name)))
void *queue_add(Queue *queue, KernelDescriptor kernel);
/* True if data of this size may be staged. A kernel's program always may. */
bool queue_can_stage(const Queue *queue, size_t bytes);
/* Where the device will find a copy of these bytes. */
Status queue_stage(Queue *queue, const void *data, size_t bytes, void **address, Error *err);
Status queue_submit(Queue *queue, Error *err);

/* Rounds a count up by less than 2%, or to the next 16, so that similar runs have the same launches. */
int64_t round_to_bucket(int64_t count);
int64_t round_to_power_of_two(int64_t count);

#endif
