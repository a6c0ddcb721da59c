/* Opens a GPU, and enters it for each call. */

#include "kernels/driver.h"
#include "runtime/cuda_device/context.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OLDEST_CAPABILITY = 75, HOPPER_CAPABILITY = 90, MINORS_PER_MAJOR = 10, MEBIBYTE = 1 << 20 };

Status check_cuda(cudaError_t result, const char *action, Error *err)
{
    if (result == cudaSuccess)
        return OK;
    cudaGetLastError(); /* or the next call would report it again */
    return fail(err, result == cudaErrorMemoryAllocation ? OUT_OF_MEMORY : DEVICE_ERROR, "CUDA failed to %s: %s",
                action, cudaGetErrorString(result));
}

typedef struct {
    Context *context; /* NULL in a forked child */
    CUcontext before;
} Visit;

static Visit begin_visit(Context *context)
{
    if (context->process != getpid())
        return (Visit){0};
    Visit visit = {context};
    context->get_current(&visit.before);
    if (visit.before != context->driver_context)
        context->set_current(context->driver_context);
    return visit;
}

static void end_visit(const Visit *visit)
{
    if (visit->context && visit->before != visit->context->driver_context)
        visit->context->set_current(visit->before);
}

/* Declares `context`. Any thread may call, and gets its own current GPU back at the end of the block. */
#define ENTER(state, in_forked_child)                                                                                  \
    __attribute__((cleanup(end_visit))) const Visit visit = begin_visit(state);                                        \
    Context *context = visit.context;                                                                                  \
    if (!context)                                                                                                      \
    return in_forked_child

static Status refuse_child(Error *err)
{
    return fail(err, DEVICE_ERROR,
                "a session on a GPU does not survive a fork; start workers by spawn or exec instead");
}

static Status allocate(void *state, size_t bytes, void **memory, Error *err)
{
    *memory = NULL;
    ENTER(state, refuse_child(err));
    Status status = check_cuda(cudaMalloc(memory, bytes), "allocate memory", err);
    size_t unused = 0, total = 0;
    if (status == OUT_OF_MEMORY && cudaMemGetInfo(&unused, &total) == cudaSuccess)
        return fail(err, OUT_OF_MEMORY, "out of GPU memory: %zu MiB more are needed, and %zu of %zu MiB are free",
                    (bytes + MEBIBYTE - 1) / MEBIBYTE, unused / MEBIBYTE, total / MEBIBYTE);
    return status;
}

static void release(void *state, void *memory)
{
    ENTER(state, );
    cudaStreamSynchronize(context->kernels.stream);
    cudaFree(memory);
}

static Status lend(void *state, size_t bytes, void **memory, Error *err)
{
    ENTER(state, refuse_child(err));
    if (!context->lent) {
        const struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                                    .location = {cudaMemLocationTypeDevice, context->options.index}};
        TRY(check_cuda(cudaMemPoolCreate(&context->lent, &properties), "create a pool", err));
        cudaMemPoolSetAttribute(context->lent, cudaMemPoolAttrReleaseThreshold, &(uint64_t){UINT64_MAX});
    }
    cudaStream_t stream = context->kernels.stream;
    TRY(check_cuda(cudaMallocFromPoolAsync(memory, bytes, context->lent, stream), "allocate memory", err));
    return check_cuda(cudaStreamSynchronize(stream), "allocate memory", err);
}

static void take_back(void *state, void *memory)
{
    ENTER(state, );
    cudaFreeAsync(memory, context->kernels.stream);
}

static Status follow(void *state, void *stream, Error *err)
{
    ENTER(state, refuse_child(err));
    cudaStream_t other = stream ? stream : cudaStreamLegacy;
    if (cudaStreamQuery(other) == cudaSuccess)
        return OK;
    TRY(check_cuda(cudaEventRecord(context->followed, other), "wait for the inputs", err));
    return check_cuda(cudaStreamWaitEvent(context->kernels.stream, context->followed, 0), "wait for the inputs", err);
}

static Status upload(void *state, void *target, const void *source, size_t bytes, Error *err)
{
    ENTER(state, refuse_child(err));
    return transfer_upload(context, target, source, bytes, err);
}

static Status finish(const Context *context, Error *err)
{
    TRY(check_cuda(cudaStreamSynchronize(context->kernels.stream), "run", err));
    InputFault fault = *context->kernels.fault;
    context->kernels.fault->node = NULL;
    if (!fault.node)
        return OK;
    return fault.divides_by_zero
               ? fail(err, BAD_INPUT, "node '%s': integer division by zero", fault.node)
               : fail(err, BAD_INPUT, "node '%s': " BAD_INDEX_FORMAT, fault.node, fault.index, fault.limit);
}

static Status wait_for_all(void *state, Error *err)
{
    ENTER(state, refuse_child(err));
    return finish(context, err);
}

static Status copy(void *state, void *target, const void *source, size_t bytes, Error *err)
{
    ENTER(state, refuse_child(err));
    TRY(transfer_copy(context, target, source, bytes, err));
    return finish(context, err);
}

static Status begin_fetch(void *state, int slot, const void *source, size_t bytes, Error *err)
{
    ENTER(state, refuse_child(err));
    return transfer_begin_fetch(context, slot, source, bytes, err);
}

static Status end_fetch(void *state, int slot, void *target, size_t bytes, Error *err)
{
    ENTER(state, refuse_child(err));
    TRY(transfer_end_fetch(context, slot, target, bytes, err));
    return context->kernels.fault->node ? finish(context, err) : OK;
}

static Status submit(void *state, const Launch *launches, size_t count, Submission submission, float *microseconds,
                     Error *err)
{
    ENTER(state, refuse_child(err));
    return microseconds ? time_launches(context, launches, count, microseconds, err)
                        : submit_launches(context, launches, count, submission, err);
}

static void forget(void *state)
{
    ENTER(state, );
    replays_forget(context->replays);
    if (context->lent && cudaStreamSynchronize(context->kernels.stream) == cudaSuccess)
        cudaMemPoolTrimTo(context->lent, 0);
}

static AttentionChoice choose_attention(void *state, unsigned allowed, const AttentionArgs *args)
{
    /* In a child the launch will fail, and say why. */
    ENTER(state, (AttentionChoice){ATTENTION_FLASH});
    AttentionKernel kernel = attention_choose(context->kernels.attention, allowed, args);
    return (AttentionChoice){kernel, attention_workspace_size(context->kernels.attention, kernel, args)};
}

static const char *why_unsuited(void *state, AttentionKernel kernel, const AttentionArgs *args)
{
    ENTER(state, NULL);
    return attention_why_unsuited(context->kernels.attention, kernel, args);
}

static void release_all(void *state)
{
    ENTER(state, );
    if (context->kernels.stream)
        cudaStreamSynchronize(context->kernels.stream);
    if (context->replays)
        replays_forget(context->replays);
    products_close(context->products);
    cudaFree(context->kernels.workspace);
    attention_close(context->kernels.attention);
    transfers_close(context);
    cudaFreeHost(context->kernels.fault);
    if (context->lent)
        cudaMemPoolDestroy(context->lent);
    if (context->followed)
        cudaEventDestroy(context->followed);
    if (context->kernels.stream)
        cudaStreamDestroy(context->kernels.stream);
}

static void close_context(void *state)
{
    Context *context = state;
    if (context->driver_context)
        release_all(context);
    free(context->replays);
    free(context);
}

static Status read_properties(Context *context, Error *err)
{
    struct cudaDeviceProp properties;
    TRY(check_cuda(cudaGetDeviceProperties(&properties, context->options.index), "describe the GPU", err));
    snprintf(context->name, sizeof context->name, "%s", properties.name);
    int capability = properties.major * MINORS_PER_MAJOR + properties.minor;
    if (capability < OLDEST_CAPABILITY)
        return fail(err, DEVICE_ERROR, "%s has compute capability %d.%d, and the CUDA back end needs 7.5",
                    context->name, properties.major, properties.minor);
    context->memory_bytes = properties.totalGlobalMem;
    context->kernels.multiprocessors = properties.multiProcessorCount;
    context->kernels.overlap = capability == HOPPER_CAPABILITY;
    return OK;
}

static Status find_in_driver(const char *name, void **function, Error *err)
{
    TRY(check_cuda(find_driver_function(name, function), "open the GPU", err));
    return *function ? OK : fail(err, DEVICE_ERROR, "the NVIDIA driver lacks %s", name);
}

/* The driver's own calls can restore a thread that had no GPU, where cudaSetDevice would open the first. */
static Status find_driver_context(Context *context, Error *err)
{
    TRY(find_in_driver("cuCtxGetCurrent", (void **)&context->get_current, err));
    TRY(find_in_driver("cuCtxSetCurrent", (void **)&context->set_current, err));
    CUcontext before = NULL;
    context->get_current(&before);
    Status status = check_cuda(cudaSetDevice(context->options.index), "open the GPU", err);
    if (status == OK)
        context->get_current(&context->driver_context);
    context->set_current(before);
    return status;
}

static Status open_context(void *state, Error *err)
{
    TRY(read_properties(state, err));
    TRY(find_driver_context(state, err));
    ENTER(state, refuse_child(err));
    KernelStream *kernels = &context->kernels;
    TRY(check_cuda(cudaStreamCreateWithFlags(&kernels->stream, cudaStreamNonBlocking), "create a stream", err));
    TRY(check_cuda(cudaMallocHost((void **)&kernels->fault, sizeof(InputFault)), "allocate page-locked memory", err));
    *kernels->fault = (InputFault){0};
    TRY(check_cuda(cudaEventCreateWithFlags(&context->followed, cudaEventDisableTiming), "create an event", err));
    TRY(check_cuda(attention_open(&context->kernels.attention), "prepare the attention kernels", err));
    TRY(transfers_open(context, err));
    TRY(check_cuda(cudaMalloc(&kernels->workspace, WORKSPACE_BYTES), "allocate memory", err));
    TRY(products_open(&context->products, kernels->workspace, err));
    context->replays = replays_create();
    return context->replays ? OK : fail(err, OUT_OF_MEMORY, "out of memory");
}

static Status explain_no_gpu(cudaError_t result, Error *err)
{
    enum { MAJOR = 1000, MINOR = 10 };
    int driver = 0;
    if (result != cudaErrorInsufficientDriver || cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return fail(err, DEVICE_ERROR, "no CUDA GPU: %s", cudaGetErrorString(result));
    return fail(
        err, DEVICE_ERROR,
        "no CUDA GPU: the NVIDIA driver goes up to CUDA %d.%d, and this was built with %d.%d. Update the driver, "
        "or build with an older toolkit",
        driver / MAJOR, driver % MAJOR / MINOR, CUDART_VERSION / MAJOR, CUDART_VERSION % MAJOR / MINOR);
}

__attribute__((visibility("default"))) DeviceOpener onnx_fuse_open_device;
__attribute__((visibility("default"))) DeviceFinder onnx_fuse_find_devices;

uint64_t onnx_fuse_find_devices(void)
{
    uint64_t found = 0;
    int count = 0;
    cudaGetDeviceCount(&count);
    for (int index = 0; index < count && index < MOST_GPUS; index++) {
        int major = 0, minor = 0;
        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index);
        cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index);
        found |= (uint64_t)(major * MINORS_PER_MAJOR + minor >= OLDEST_CAPABILITY) << index;
    }
    return found;
}

Status onnx_fuse_open_device(int version, const DeviceOptions *options, Device *device, Error *err)
{
    if (version != DEVICE_VERSION)
        return fail(err, DEVICE_ERROR, "the installed CUDA back end belongs to another version of onnx-fuse");
    int count = 0, index = options->index;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result != cudaSuccess)
        return explain_no_gpu(result, err);
    if (index < 0 || index >= count)
        return fail(err, DEVICE_ERROR, "no CUDA GPU has the index %d: there are %d", index, count);

    Context *context = calloc(1, sizeof *context);
    if (!context)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    context->options = *options;
    context->process = getpid();
    Status status = open_context(context, err);
    if (status != OK) {
        close_context(context);
        return status;
    }
    *device = (Device){.state = context,
                       .name = context->name,
                       .close = close_context,
                       .allocate = allocate,
                       .release = release,
                       .upload = upload,
                       .submit = submit,
                       .forget = forget,
                       .wait = wait_for_all,
                       .copy = copy,
                       .begin_fetch = begin_fetch,
                       .end_fetch = end_fetch,
                       .choose_attention = choose_attention,
                       .why_unsuited = why_unsuited,
                       .lend = lend,
                       .take_back = take_back,
                       .follow = follow,
                       .memory_bytes = context->memory_bytes,
                       .is_hopper = has_stream_sm90(&context->kernels)};
    return OK;
}
