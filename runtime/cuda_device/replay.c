/* Issues lists of launches. One that comes again is captured, and from then on costs a single call. */

#include "runtime/cuda_device/context.h"

#include <stdlib.h>
#include <string.h>

enum { KEPT_LISTS = 256, SHORTEST_CAPTURED = 3, MICROSECONDS_PER_MILLISECOND = 1000 };
/* A capture that failed, as when another thread synchronized the device, is tried again this many runs later. */
enum { RUNS_BEFORE_CAPTURE = 3, RUNS_AFTER_FAILURE = 1000 };

typedef struct {
    Launch *launches;
    size_t count;
    cudaGraph_t captured;
    cudaGraphExec_t graph;
    uint64_t last_use; /* in submissions */
    int runs_until_capture;
} Replay;

struct Replays {
    Replay lists[KEPT_LISTS];
    uint64_t submissions;
};

typedef struct {
    const Context *context;
    const Launch *launches;
    size_t count;
    bool tunes;
} Work;

// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker names a section's bounds
extern const KernelDefinition __start_kernel_definitions[], __stop_kernel_definitions[];

static Status run_kernel(const Context *context, const Launch *launch, Error *err)
{
    for (const KernelDefinition *kernel = __start_kernel_definitions; kernel < __stop_kernel_definitions; kernel++)
        if (memcmp(&kernel->descriptor, &launch->kernel, sizeof launch->kernel) == 0)
            return check_cuda(kernel->run(launch->arguments, &context->kernels), "launch a kernel", err);
    return fail(err, DEVICE_ERROR, "the installed CUDA back end lacks this version's kernel '%s'", launch->kernel.name);
}

/* A product is no single kernel: its method is chosen here. */
static Status issue_one(const Work *work, size_t index, Error *err)
{
    const Launch *launch = &work->launches[index];
    const ProductArgs *product = LAUNCH_ARGUMENTS(launch, product);
    if (!product)
        return run_kernel(work->context, launch, err);
    if (work->tunes)
        TRY(product_tune(work->context, launch, work->count - index, err));
    return product_run(work->context, product, err);
}

static Status issue_all(void *state, Error *err)
{
    const Work *work = state;
    for (size_t i = 0; i < work->count; i++)
        if (issue_one(work, i, err) != OK)
            return add_context(err, "%s node '%s'", work->launches[i].op_type, work->launches[i].node);
    return OK;
}

static Status capture(const Context *context, Status (*issue)(void *work, Error *err), void *work,
                      cudaGraph_t *captured, Error *err)
{
    cudaStream_t stream = context->kernels.stream;
    *captured = NULL;
    TRY(check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a graph", err));
    Status status = issue(work, err);
    Error later;
    Status ended = check_cuda(cudaStreamEndCapture(stream, captured), "capture a graph", status == OK ? err : &later);
    if (ended == OK && status != OK)
        cudaGraphDestroy(*captured);
    if (ended != OK || status != OK)
        *captured = NULL;
    return status == OK ? ended : status;
}

/* Uses up the capture. */
static Status instantiate(cudaGraph_t *captured, cudaGraphExec_t *graph, Error *err)
{
    Status status = check_cuda(cudaGraphInstantiate(graph, *captured, 0), "make a graph", err);
    cudaGraphDestroy(*captured);
    *captured = NULL;
    *graph = status == OK ? *graph : NULL;
    return status;
}

Status capture_graph(const Context *context, Status (*issue)(void *work, Error *err), void *work,
                     cudaGraphExec_t *graph, Error *err)
{
    cudaGraph_t captured;
    TRY(capture(context, issue, work, &captured, err));
    return instantiate(&captured, graph, err);
}

typedef struct {
    Work work;
    cudaEvent_t *events; /* before each launch, and after the last */
    unsigned event_flags;
} TimedWork;

static Status issue_between_events(void *state, Error *err)
{
    const TimedWork *timed = state;
    cudaStream_t stream = timed->work.context->kernels.stream;
    for (size_t i = 0; i <= timed->work.count; i++) {
        TRY(check_cuda(cudaEventRecordWithFlags(timed->events[i], stream, timed->event_flags), "time", err));
        if (i < timed->work.count)
            TRY(issue_all(&(Work){timed->work.context, &timed->work.launches[i], 1}, err));
    }
    return OK;
}

/* As a graph too, or the gaps would show the host's pace rather than the kernels'. */
static Status measure(TimedWork *timed, float *microseconds, Error *err)
{
    const Context *context = timed->work.context;
    for (size_t i = 0; i <= timed->work.count; i++)
        TRY(check_cuda(cudaEventCreate(&timed->events[i]), "create an event", err));
    cudaGraphExec_t graph = NULL;
    cudaError_t result = cudaSuccess;
    timed->event_flags = cudaEventRecordExternal;
    if (context->options.replays && capture_graph(context, issue_between_events, timed, &graph, err) == OK) {
        result = cudaGraphLaunch(graph, context->kernels.stream);
        cudaGraphExecDestroy(graph);
    } else {
        timed->event_flags = cudaEventRecordDefault;
        TRY(issue_between_events(timed, err));
    }
    if (result == cudaSuccess)
        result = cudaStreamSynchronize(context->kernels.stream);
    for (size_t i = 0; i < timed->work.count && result == cudaSuccess; i++) {
        result = cudaEventElapsedTime(&microseconds[i], timed->events[i], timed->events[i + 1]);
        microseconds[i] *= MICROSECONDS_PER_MILLISECOND;
    }
    return check_cuda(result, "run", err);
}

Status time_launches(const Context *context, const Launch *launches, size_t count, float *microseconds, Error *err)
{
    TimedWork timed = {{context, launches, count}, calloc(count + 1, sizeof(cudaEvent_t))};
    if (!timed.events)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    Status status = measure(&timed, microseconds, err);
    for (size_t i = 0; i <= count && timed.events[i]; i++)
        cudaEventDestroy(timed.events[i]);
    free(timed.events);
    return status;
}

static void forget(Replay *replay)
{
    if (replay->captured)
        cudaGraphDestroy(replay->captured);
    if (replay->graph)
        cudaGraphExecDestroy(replay->graph);
    free(replay->launches);
    *replay = (Replay){0};
}

Replays *replays_create(void)
{
    return calloc(1, sizeof(Replays));
}

void replays_forget(Replays *replays)
{
    for (int i = 0; i < KEPT_LISTS; i++)
        forget(&replays->lists[i]);
}

/* A new list takes the place of the one that was used longest ago. NULL if there is no memory to keep it. */
static Replay *find_list(Replays *replays, const Launch *launches, size_t count)
{
    size_t bytes = count * sizeof *launches;
    Replay *oldest = replays->lists;
    for (Replay *replay = replays->lists; replay < replays->lists + KEPT_LISTS; replay++) {
        if (replay->count == count && memcmp(replay->launches, launches, bytes) == 0)
            return replay;
        oldest = replay->last_use < oldest->last_use ? replay : oldest;
    }
    forget(oldest);
    oldest->launches = malloc(bytes);
    if (!oldest->launches)
        return NULL;
    memcpy(oldest->launches, launches, bytes);
    oldest->count = count;
    oldest->runs_until_capture = RUNS_BEFORE_CAPTURE;
    return oldest;
}

/* The list is running meanwhile, and each run takes one of the two steps. A failure only means plain launches. */
static void advance_capture(Replay *replay, Work *work, bool at_once)
{
    Error ignored;
    bool was_captured = replay->captured;
    if (!was_captured && (--replay->runs_until_capture == 0 || at_once)) {
        replay->runs_until_capture = RUNS_AFTER_FAILURE;
        (void)capture(work->context, issue_all, work, &replay->captured, &ignored);
    }
    if (replay->captured && (was_captured || at_once))
        (void)instantiate(&replay->captured, &replay->graph, &ignored);
}

Status submit_launches(const Context *context, const Launch *launches, size_t count, Submission submission, Error *err)
{
    Replays *replays = context->replays;
    Work work = {context, launches, count, submission == SUBMIT_TUNING};
    bool is_kept = context->options.replays && !work.tunes && submission != SUBMIT_ONCE && count >= SHORTEST_CAPTURED;
    Replay *replay = is_kept ? find_list(replays, launches, count) : NULL;
    if (!replay)
        return issue_all(&work, err);
    replay->last_use = ++replays->submissions;
    /* A graph from before the tuning has the old methods. */
    if (submission == SUBMIT_CAPTURING && (replay->graph || replay->captured)) {
        forget(replay);
        return submit_launches(context, launches, count, submission, err);
    }
    if (replay->graph)
        return check_cuda(cudaGraphLaunch(replay->graph, context->kernels.stream), "launch a graph", err);
    TRY(issue_all(&work, err));
    advance_capture(replay, &work, submission == SUBMIT_CAPTURING);
    return OK;
}
