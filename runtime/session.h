#ifndef RUNTIME_SESSION_H
#define RUNTIME_SESSION_H

/*
 * Runs a model. A session belongs to one thread at a time, and stays usable after an
 * error. These functions guard against a failed allocation themselves.
 */

#include "graph/graph.h"
#include "runtime/options.h"
#include "runtime/sequences.h"

typedef struct Session Session;
typedef struct Cache Cache;

/* Rewrites the model for its own use. The session lives in the model's arena, and is closed with it at the latest. */
Status session_open(Model *model, const SessionOptions *options, Session **opened, Error *err);
void session_close(Session *session);

/* Not under a limit on its GPU memory, which the others would escape. */
bool session_can_share(const Session *session);
/*
 * A session on the same weights, for session_run on another thread. `origin` may be running meanwhile, and must outlast
 * it. Call this under the guard of `arena`, which is of another family than the origin's.
 */
Status session_share(const Session *origin, Arena *arena, Session **opened, Error *err);

/* Its ports are the inputs and outputs. An input whose value has an initializer need not be fed. */
const Graph *session_graph(const Session *session);
/* Never DEVICE_AUTO. */
DeviceKind session_device(const Session *session);
/* Its number, or -1. */
int session_gpu(const Session *session);
/* "cpu", or the GPU's name. */
const char *session_device_name(const Session *session);
/* Why DEVICE_AUTO took the CPU; NULL if it did not. */
const char *session_why_no_gpu(const Session *session);
/* Gives the caller each distinct warning once. Call it under arena_guard. */
void session_warn(Session *session, const char *line);
/* The path of the CUDA back end's shared object, or NULL if none is installed. It is not loaded. */
const char *cuda_library_path(Arena *arena);

/* An input or output: dense, aligned to its element size, and with `data` set. */
typedef struct {
    const char *name;
    Tensor tensor;
    bool on_device; /* in the GPU's memory; never so in a CPU session */
} NamedTensor;

typedef struct {
    /*
     * In any order. Integers of another width are converted if they fit. Those on the host are read before
     * session_run returns; those on the device must be complete when it is called, and stay until the run has ended.
     * Masks are best left on the host: planning reads them.
     */
    const NamedTensor *inputs;
    size_t input_count;
    Cache *cache;             /* feeds its inputs and takes its outputs; may be NULL */
    const Sampling *sampling; /* may be NULL */
    bool last_position_only;  /* an output projected token by token, such as logits, may hold the last token alone */
    bool leave_on_device;     /* a GPU session leaves its outputs there, and returns without waiting for them */
    const size_t *logits;     /* the index of an output whose last position the host wants; may be NULL */
    /* The run's one row holds these, whose past lies in the cache's pages. It must sample. May be NULL. */
    const Sequences *sequences;
    /*
     * May be NULL. Asked as soon as an output's shape is known, it may set `data` to memory on the session's device.
     * The result tells whether the output was written there. It is not where that would spoil an input.
     */
    Status (*find_output)(void *context, size_t index, Tensor *output, Error *err);
    void *context;
} Run;

/* The session's memory, valid until its next run begins. To feed an output to that run, copy it first. */
typedef struct {
    const NamedTensor *outputs; /* in the graph's order; `data` is NULL for those that went to the cache */
    size_t output_count;
    /* With `sampling`: int64 [batch, 1] and without a name. The next run may read it as it is, with no wait. */
    NamedTensor tokens;
    Tensor logits; /* if they were asked for: [batch, vocabulary], on the host */
} RunResult;

Status session_run(Session *session, const Run *run, RunResult *result, Error *err);

typedef struct {
    Tensor logits;
    Error err; /* its status is OK if the run ended well */
} LaneResult;

/*
 * Several runs that ask only for logits, side by side; see lanes.h. Each gives what it gives alone, and fails alone.
 * Only on the CPU.
 */
Status session_run_lanes(Session *session, const Run *runs, size_t count, LaneResult *results, Error *err);
/*
 * On a GPU, runs it a few times so that later runs of its shape are the fastest and none pays for tuning. A cache keeps
 * its length, so the run must only append to it.
 */
Status session_warm_up(Session *session, const Run *run, Error *err);
/* Gives back the memory of activations, and so ends the last run's results. */
void session_trim(Session *session);
/* Waits for all runs, and reports what only the device could see, such as a token id outside the vocabulary. */
Status session_wait(Session *session, Error *err);

/* Later runs come after the work that a CUDA stream has now. NULL is the default stream. */
Status session_follow(Session *session, void *stream, Error *err);

/* Waits for the oldest sampled run whose tokens were not yet taken, and not for later ones. */
enum { MAX_PENDING_TOKENS = 4 };
Status session_take_tokens(Session *session, ChosenToken *chosen, Error *err);
/* Forgets those not yet taken, as when generation stops early. */
void session_drop_tokens(Session *session);

/* Memory on the session's device, which for a CPU session is the host. Release it before closing the session. */
Status session_allocate(Session *session, size_t bytes, void **memory, Error *err);
void session_release(Session *session, void *memory);
/* From and to the host or the device. It comes after all earlier runs, and has ended on return. */
Status session_copy(Session *session, void *target, const void *source, size_t bytes, Error *err);
/* The bytes of device memory that the session holds: weights, arena and caches. */
size_t session_device_bytes(const Session *session);
/* All that it may hold on its device, which for a CPU session is the host. */
size_t session_most_bytes(const Session *session);

typedef enum {
    CACHE_GROWING,      /* empty at first; each run appends to it in place */
    CACHE_PAGED,        /* the same, but in the pages of cache_use_pages. Only for one row, where cache_can_page */
    CACHE_REPLACED,     /* of a fixed shape, and zero at first */
    CACHE_WRITTEN_ONCE, /* empty at first, and then the first run's present or what cache_load gave it */
} CacheKind;

#define NO_OUTPUT SIZE_MAX

/* An input that stays on the device from run to run. */
typedef struct {
    size_t input, output;   /* indices of the past and of the present, which may be NO_OUTPUT if it is written once */
    int axis;               /* of the tokens */
    int64_t dims[MAX_RANK]; /* the input's sizes; along `axis`, the tokens that it has room for */
    CacheKind kind;
    size_t page_offset; /* in bytes */
} CacheEntry;

/* Each run sets an entry's length to its present's; beyond its room, that is BAD_INPUT. */
Status cache_open(Session *session, const CacheEntry *entries, size_t count, Cache **opened, Error *err);
void cache_close(Cache *cache);
/* Forgets the tokens from `length` on, so that a step can be repeated or a new prompt begun. */
void cache_truncate(Cache *cache, int64_t length);
/* Gives the growing entries room for that many more tokens. */
Status cache_make_room(Cache *cache, int64_t tokens, Error *err);
/* Sets an entry that is not paged to a tensor on the host. */
Status cache_load(Cache *cache, size_t entry, const Tensor *tensor, Error *err);

/* True if nothing but one attention kernel that knows pages reads the elements of this input and this output. */
bool cache_can_page(const Session *session, size_t input, size_t output);
/* How many tokens a page holds. */
int64_t session_page_tokens(const Session *session);
/* The paged entries now have `length` tokens in these pages, and that much room. The list is kept, not copied. */
void cache_use_pages(Cache *cache, void *const *pages, int64_t room, int64_t length);

/* By node id: the heavy work that follows from these inputs alone, such as a cross-attention's keys. */
const bool *find_nodes_to_run_once(Arena *arena, const Session *session, const bool *is_fixed_input);
/* Only the first run with this cache takes those nodes, whose results it keeps. */
void cache_run_once(Cache *cache, const bool *nodes);

/* With the option `profile`, launches are timed one by one instead of being replayed as a graph. */
typedef struct {
    const char *node, *op_type, *kernel;
    bool on_device;
    double start, duration; /* microseconds; `start` counts from the beginning of the run */
} ProfileEvent;

/* Those of the last run, valid until the next. */
const ProfileEvent *session_profile(const Session *session, size_t *count);

#endif
