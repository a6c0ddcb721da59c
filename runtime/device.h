#ifndef RUNTIME_DEVICE_H
#define RUNTIME_DEVICE_H

/*
 * A GPU as the executor sees it: memory, and one ordered stream of launches. The CUDA shared object provides one, and
 * the tests provide one that only records. All else, from fusions to each launch's arguments, is decided without it.
 */

#include "graph/error.h"
#include "kernels/arguments.h"
#include "kernels/attention/arguments.h"

#include <inttypes.h>
#include <stdalign.h>
#include <stddef.h>
#include <string.h>

/* Whether the host or a kernel finds it. Takes the index and the limit. */
#define BAD_INDEX_FORMAT "index %" PRId64 " is out of range for an axis of size %" PRId64

/* Lists of launches that are equal byte for byte are replayed as one graph. */
typedef struct {
    KernelDescriptor kernel;
    const char *node, *op_type; /* for messages and profiles */
    alignas(int64_t) char arguments[MOST_ARGUMENT_BYTES];
} Launch;

/* NULL if it is another kernel's launch. */
#define LAUNCH_ARGUMENTS(launch, kernel_name)                                                                          \
    (strcmp((launch)->kernel.name, #kernel_name) == 0 ? (const kernel_name##_arguments *)(launch)->arguments : NULL)

typedef struct {
    AttentionKernel kernel;
    size_t workspace_bytes;
} AttentionChoice;

/* What a submission may cost beyond its launches. */
typedef enum {
    SUBMIT_PROMPTLY,
    SUBMIT_ONCE,      /* never becomes a graph */
    SUBMIT_TUNING,    /* times the methods of its products, and loads those for fewer rows */
    SUBMIT_CAPTURING, /* makes its graph at once */
} Submission;

typedef struct {
    int index;
    bool replays;
    /* Within the host, and faster than one thread can. */
    void (*copy)(void *context, void *target, const void *source, size_t bytes);
    void *copy_context;
} DeviceOptions;

enum { DEVICE_ALIGNMENT = 256, FETCH_SLOTS = 4, MOST_GPUS = 64 };

typedef struct {
    void *state;
    const char *name;
    void (*close)(void *state);

    Status (*allocate)(void *state, size_t bytes, void **memory, Error *err);
    /* Waits for the work that may use it. */
    void (*release)(void *state, void *memory);

    /* These two return without waiting, and have read their arguments by then. */
    Status (*upload)(void *state, void *target, const void *source, size_t bytes, Error *err);
    /* With `microseconds`, it times each launch, and does wait. */
    Status (*submit)(void *state, const Launch *launches, size_t count, Submission submission, float *microseconds,
                     Error *err);
    /* Drops the graphs, and the memory that was lent and has come back. */
    void (*forget)(void *state);

    /* These wait, and report an index that a kernel found out of range. */
    Status (*wait)(void *state, Error *err);
    Status (*copy)(void *state, void *target, const void *source, size_t bytes, Error *err);

    /* A copy to the host in two halves, so that later work can be submitted between them. */
    Status (*begin_fetch)(void *state, int slot, const void *source, size_t bytes, Error *err);
    Status (*end_fetch)(void *state, int slot, void *target, size_t bytes, Error *err);

    /* The fastest suited kernel among the bits of `allowed`, or ATTENTION_MATH. */
    AttentionChoice (*choose_attention)(void *state, unsigned allowed, const AttentionArgs *args);
    /* NULL if the kernel suits. */
    const char *(*why_unsuited)(void *state, AttentionKernel kernel, const AttentionArgs *args);

    /* Memory for others, from a pool, so that neither call waits for their streams. It is usable on return. */
    Status (*lend)(void *state, size_t bytes, void **memory, Error *err);
    void (*take_back)(void *state, void *memory);
    /* Later work comes after what another's stream has now. NULL is CUDA's default stream. */
    Status (*follow)(void *state, void *stream, Error *err);

    size_t memory_bytes;
    bool is_hopper; /* it has the tiled kernel, and its skinny one beats cuBLASLt on halves in whole records */
} Device;

/* What the shared object exports. It refuses a caller of another version. */
enum { DEVICE_REVISION = 8, DEVICE_VERSION = DEVICE_REVISION << 24 | sizeof(MapProgram) << 12 | sizeof(Launch) };
typedef Status DeviceOpener(int version, const DeviceOptions *options, Device *device, Error *err);
#define DEVICE_OPENER_NAME "onnx_fuse_open_device"
typedef uint64_t DeviceFinder(void);
#define DEVICE_FINDER_NAME "onnx_fuse_find_devices"

/* Loads the CUDA back end and opens a GPU. */
Status cuda_device_open(const DeviceOptions *options, Device *device, Error *err);
/* A bit for each GPU that it can open. */
uint64_t cuda_devices(void);

#endif
