/* Issues lists of launches. One that comes again is captured, and from then on costs a single call. */

#include "runtime/cuda_device/context.h"

#include <stdlib.h>
#include <string.h>

enum { KEPT_LISTS = 64, SHORTEST_CAPTURED = 3, MICROSECONDS_PER_MILLISECOND = 1000 };
/* Timing the products' algorithms costs some dozen runs, so a list must first show that it is here to stay. */
enum { TUNING_STREAK = 5, TUNING_RUNS = 1000 };
/* A run may come as a short list and a long one. The long one tunes first, since it has more layers' weights to try. */
enum { LONG_LIST = 40 };

typedef struct {
    Launch *launches;
    size_t count;
    cudaGraphExec_t graph;
    uint64_t last_use; /* in submissions */
    unsigned runs, streak;
    bool tuned;
} Replay;

struct Replays {
    Replay lists[KEPT_LISTS];
    uint64_t submissions;
    const Replay *last_short, *last_long;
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

Status capture_graph(const Context *context, Status (*issue)(void *work, Error *err), void *work,
                     cudaGraphExec_t *graph, Error *err)
{
    cudaStream_t stream = context->kernels.stream;
    TRY(check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a graph", err));
    Status status = issue(work, err);
    cudaGraph_t captured = NULL;
    cudaError_t result = cudaStreamEndCapture(stream, &captured);
    if (status == OK && result == cudaSuccess)
        result = cudaGraphInstantiate(graph, captured, 0);
    if (captured)
        cudaGraphDestroy(captured);
    return status == OK ? check_cuda(result, "capture a graph", err) : status;
}

typedef struct {
    Work work;
    cudaEvent_t *events; /* before each launch, and after the last */
} TimedWork;

static Status issue_between_events(void *state, Error *err)
{
    const TimedWork *timed = state;
    cudaStream_t stream = timed->work.context->kernels.stream;
    for (size_t i = 0; i <= timed->work.count; i++) {
        TRY(check_cuda(cudaEventRecordWithFlags(timed->events[i], stream, cudaEventRecordExternal), "time", err));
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
    TRY(capture_graph(context, issue_between_events, timed, &graph, err));
    cudaError_t result = cudaGraphLaunch(graph, context->kernels.stream);
    if (result == cudaSuccess)
        result = cudaStreamSynchronize(context->kernels.stream);
    cudaGraphExecDestroy(graph);
    for (size_t i = 0; i < timed->work.count && result == cudaSuccess; i++) {
        result = cudaEventElapsedTime(&microseconds[i], timed->events[i], timed->events[i + 1]);
        microseconds[i] *= MICROSECONDS_PER_MILLISECOND;
    }
    return check_cuda(result, "run", err);
}

static Status issue_timed(Work work, float *microseconds, Error *err)
{
    TimedWork timed = {work, calloc(work.count + 1, sizeof(cudaEvent_t))};
    if (!timed.events)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    Status status = measure(&timed, microseconds, err);
    for (size_t i = 0; i <= work.count && timed.events[i]; i++)
        cudaEventDestroy(timed.events[i]);
    free(timed.events);
    return status;
}

static void drop_graph(Replay *replay)
{
    if (replay->graph)
        cudaGraphExecDestroy(replay->graph);
    replay->graph = NULL;
}

static void forget(Replay *replay)
{
    drop_graph(replay);
    free(replay->launches);
    *replay = (Replay){0};
}

Replays *replays_create(void)
{
    return calloc(1, sizeof(Replays));
}

void replays_destroy(Replays *replays)
{
    for (int i = 0; replays && i < KEPT_LISTS; i++)
        forget(&replays->lists[i]);
    free(replays);
}

static bool has_products(const Launch *launches, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (LAUNCH_ARGUMENTS(&launches[i], product))
            return true;
    return false;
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
    oldest->tuned = !has_products(launches, count);
    return oldest;
}

Status submit_launches(void *state, const Launch *launches, size_t count, float *microseconds, Error *err)
{
    const Context *context = state;
    Replays *replays = context->replays;
    Work work = {context, launches, count};
    if (microseconds)
        return issue_timed(work, microseconds, err);
    Replay *replay = count >= SHORTEST_CAPTURED ? find_list(replays, launches, count) : NULL;
    if (!replay)
        return issue_all(&work, err);

    const Replay **last = count < LONG_LIST ? &replays->last_short : &replays->last_long;
    replay->streak = *last == replay ? replay->streak + 1 : 1;
    *last = replay;
    replay->last_use = ++replays->submissions;
    replay->runs++;
    unsigned delay = count < LONG_LIST;
    work.tunes = !replay->tuned && (replay->streak >= TUNING_STREAK + delay || replay->runs >= TUNING_RUNS + delay);
    if (work.tunes) {
        replay->tuned = true;
        drop_graph(replay);
    }
    if (replay->runs == 1 || work.tunes)
        return issue_all(&work, err);
    if (!replay->graph)
        TRY(capture_graph(context, issue_all, &work, &replay->graph, err));
    return check_cuda(cudaGraphLaunch(replay->graph, context->kernels.stream), "launch a graph", err);
}
