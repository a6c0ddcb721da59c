/* Opens a GPU, and moves memory. */

#include "runtime/cuda_device/context.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_CAPABILITY = 75, HOPPER_CAPABILITY = 90, MINORS_PER_MAJOR = 10, MEBIBYTE = 1 << 20 };

Status check_cuda(cudaError_t result, const char *action, Error *err)
{
    if (result == cudaSuccess)
        return OK;
    cudaGetLastError(); /* or the next call would report it again */
    return fail(err, result == cudaErrorMemoryAllocation ? OUT_OF_MEMORY : DEVICE_ERROR, "CUDA failed to %s: %s",
                action, cudaGetErrorString(result));
}

/* Any thread may call, and it may have used another GPU last. */
static Context *enter(void *state)
{
    Context *context = state;
    cudaSetDevice(context->index);
    return context;
}

static Status allocate(void *state, size_t bytes, void **memory, Error *err)
{
    enter(state);
    *memory = NULL;
    Status status = check_cuda(cudaMalloc(memory, bytes), "allocate memory", err);
    size_t unused = 0, total = 0;
    if (status == OUT_OF_MEMORY && cudaMemGetInfo(&unused, &total) == cudaSuccess)
        return fail(err, OUT_OF_MEMORY, "out of GPU memory: %zu MiB more are needed, and %zu of %zu MiB are free",
                    (bytes + MEBIBYTE - 1) / MEBIBYTE, unused / MEBIBYTE, total / MEBIBYTE);
    return status;
}

static void release(void *state, void *memory)
{
    cudaStreamSynchronize(enter(state)->kernels.stream);
    cudaFree(memory);
}

/* Waits until the last copy through it has ended, and gives it at least this size. */
static Status claim_pinned(Pinned *pinned, size_t bytes, Error *err)
{
    if (!pinned->copied)
        TRY(check_cuda(cudaEventCreateWithFlags(&pinned->copied, cudaEventDisableTiming), "create an event", err));
    TRY(check_cuda(cudaEventSynchronize(pinned->copied), "run", err));
    if (bytes <= pinned->bytes)
        return OK;
    cudaFreeHost(pinned->memory);
    pinned->memory = NULL;
    pinned->bytes = 0;
    TRY(check_cuda(cudaMallocHost(&pinned->memory, bytes), "allocate page-locked memory", err));
    pinned->bytes = bytes;
    return OK;
}

static void free_pinned(Pinned *pinned, int count)
{
    for (int i = 0; i < count; i++) {
        cudaFreeHost(pinned[i].memory);
        if (pinned[i].copied)
            cudaEventDestroy(pinned[i].copied);
    }
}

static Status copy_through(const Context *context, Pinned *pinned, void *target, const void *source, size_t bytes,
                           Error *err)
{
    cudaStream_t stream = context->kernels.stream;
    TRY(check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copy", err));
    return check_cuda(cudaEventRecord(pinned->copied, stream), "copy", err);
}

static Status upload(void *state, void *target, const void *source, size_t bytes, Error *err)
{
    Context *context = enter(state);
    if (bytes <= sizeof context->small_upload) {
        /* From pageable memory, the driver takes the bytes at once and sends them along with the commands. That spares
         * a switch to the copy engine and back, about 10 microseconds in each run. */
        memcpy(context->small_upload, source, bytes);
        return check_cuda(
            cudaMemcpyAsync(target, context->small_upload, bytes, cudaMemcpyHostToDevice, context->kernels.stream),
            "copy", err);
    }
    for (size_t done = 0; done < bytes; done += UPLOAD_CHUNK_BYTES) {
        size_t size = bytes - done < UPLOAD_CHUNK_BYTES ? bytes - done : UPLOAD_CHUNK_BYTES;
        Pinned *chunk = &context->uploads[context->upload_count++ % UPLOAD_CHUNKS];
        TRY(claim_pinned(chunk, UPLOAD_CHUNK_BYTES, err));
        memcpy(chunk->memory, (const char *)source + done, size);
        TRY(copy_through(context, chunk, (char *)target + done, chunk->memory, size, err));
    }
    return OK;
}

static Status wait_for_all(void *state, Error *err)
{
    const Context *context = enter(state);
    TRY(check_cuda(cudaStreamSynchronize(context->kernels.stream), "run", err));
    InputFault fault = *context->kernels.fault;
    context->kernels.fault->node = NULL;
    if (!fault.node)
        return OK;
    return fault.divides_by_zero
               ? fail(err, BAD_INPUT, "node '%s': integer division by zero", fault.node)
               : fail(err, BAD_INPUT, "node '%s': " BAD_INDEX_FORMAT, fault.node, fault.index, fault.limit);
}

static Status copy(void *state, void *target, const void *source, size_t bytes, Error *err)
{
    cudaStream_t stream = enter(state)->kernels.stream;
    TRY(check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copy", err));
    return wait_for_all(state, err);
}

static Status begin_fetch(void *state, int slot, const void *source, size_t bytes, Error *err)
{
    Context *context = enter(state);
    Pinned *pinned = &context->fetches[slot];
    TRY(claim_pinned(pinned, bytes, err));
    return copy_through(context, pinned, pinned->memory, source, bytes, err);
}

static Status end_fetch(void *state, int slot, void *target, size_t bytes, Error *err)
{
    Context *context = enter(state);
    TRY(check_cuda(cudaEventSynchronize(context->fetches[slot].copied), "run", err));
    memcpy(target, context->fetches[slot].memory, bytes);
    return context->kernels.fault->node ? wait_for_all(state, err) : OK;
}

static Status submit(void *state, const Launch *launches, size_t count, float *microseconds, Error *err)
{
    return submit_launches(enter(state), launches, count, microseconds, err);
}

static AttentionChoice choose_attention(void *state, unsigned allowed, const AttentionArgs *args)
{
    AttentionContext *attention = enter(state)->kernels.attention;
    AttentionKernel kernel = attention_choose(attention, allowed, args);
    return (AttentionChoice){kernel, attention_workspace_size(attention, kernel, args)};
}

static const char *why_unsuited(void *state, AttentionKernel kernel, const AttentionArgs *args)
{
    return attention_why_unsuited(enter(state)->kernels.attention, kernel, args);
}

static void close_context(void *state)
{
    Context *context = enter(state);
    if (context->kernels.stream)
        cudaStreamSynchronize(context->kernels.stream);
    replays_destroy(context->replays);
    products_close(context->products);
    if (context->kernels.attention)
        attention_close(context->kernels.attention);
    free_pinned(context->uploads, UPLOAD_CHUNKS);
    free_pinned(context->fetches, FETCH_SLOTS);
    cudaFreeHost(context->kernels.fault);
    if (context->kernels.stream)
        cudaStreamDestroy(context->kernels.stream);
    free(context);
}

static Status read_properties(Context *context, Error *err)
{
    struct cudaDeviceProp properties;
    TRY(check_cuda(cudaGetDeviceProperties(&properties, context->index), "describe the GPU", err));
    snprintf(context->name, sizeof context->name, "%s", properties.name);
    int capability = properties.major * MINORS_PER_MAJOR + properties.minor;
    if (capability < OLDEST_CAPABILITY)
        return fail(err, DEVICE_ERROR, "%s has compute capability %d.%d, and the CUDA back end needs 7.5",
                    context->name, properties.major, properties.minor);
    context->kernels.multiprocessors = properties.multiProcessorCount;
    context->kernels.overlap = capability == HOPPER_CAPABILITY;
    return OK;
}

static Status open_context(Context *context, Error *err)
{
    KernelStream *kernels = &context->kernels;
    TRY(read_properties(context, err));
    TRY(check_cuda(cudaSetDevice(context->index), "open the GPU", err));
    TRY(check_cuda(cudaStreamCreateWithFlags(&kernels->stream, cudaStreamNonBlocking), "create a stream", err));
    TRY(check_cuda(cudaMallocHost((void **)&kernels->fault, sizeof(InputFault)), "allocate page-locked memory", err));
    *kernels->fault = (InputFault){0};
    TRY(check_cuda(attention_open(&context->kernels.attention), "prepare the attention kernels", err));
    TRY(products_open(&context->products, err));
    context->replays = replays_create();
    return context->replays ? OK : fail(err, OUT_OF_MEMORY, "out of memory");
}

__attribute__((visibility("default"))) DeviceOpener onnx_fuse_open_device;

Status onnx_fuse_open_device(int version, int index, Device *device, Error *err)
{
    if (version != DEVICE_VERSION)
        return fail(err, DEVICE_ERROR, "the installed CUDA back end belongs to another version of onnx-fuse");
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result != cudaSuccess)
        return fail(err, DEVICE_ERROR, "no CUDA GPU: %s", cudaGetErrorString(result));
    if (index < 0 || index >= count)
        return fail(err, DEVICE_ERROR, "no CUDA GPU has the index %d: there are %d", index, count);

    Context *context = calloc(1, sizeof *context);
    if (!context)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    context->index = index;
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
                       .wait = wait_for_all,
                       .copy = copy,
                       .begin_fetch = begin_fetch,
                       .end_fetch = end_fetch,
                       .choose_attention = choose_attention,
                       .why_unsuited = why_unsuited};
    return OK;
}
