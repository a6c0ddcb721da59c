/* Moves bytes between the host's ordinary memory and the device, through a ring of page-locked chunks. */

#include "runtime/cuda_device/context.h"

/* Below this the driver's own staging is as fast. */
enum { LARGE_COPY_BYTES = 1 << 20 };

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

/* Locking pages takes milliseconds, which no later run should pay. */
Status transfers_open(Context *context, Error *err)
{
    for (int i = 0; i < CHUNKS; i++)
        TRY(claim_pinned(&context->chunks[i], CHUNK_BYTES, err));
    return OK;
}

void transfers_close(Context *context)
{
    free_pinned(context->chunks, CHUNKS);
    free_pinned(context->fetches, FETCH_SLOTS);
}

static Status copy_directly(const Context *context, void *target, const void *source, size_t bytes, Error *err)
{
    return check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, context->kernels.stream), "copy", err);
}

static Status copy_through(const Context *context, Pinned *pinned, void *target, const void *source, size_t bytes,
                           Error *err)
{
    TRY(copy_directly(context, target, source, bytes, err));
    return check_cuda(cudaEventRecord(pinned->copied, context->kernels.stream), "copy", err);
}

static void copy_on_host(const Context *context, void *target, const void *source, size_t bytes)
{
    context->options.copy(context->options.copy_context, target, source, bytes);
}

static size_t chunk_at(size_t offset, size_t bytes)
{
    return bytes - offset < CHUNK_BYTES ? bytes - offset : CHUNK_BYTES;
}

Status transfer_upload(Context *context, void *target, const void *source, size_t bytes, Error *err)
{
    if (bytes <= sizeof context->small_upload) {
        /* From pageable memory, the driver takes the bytes at once and sends them along with the commands. That spares
         * a switch to the copy engine and back, about 10 microseconds in each run. */
        memcpy(context->small_upload, source, bytes);
        return check_cuda(
            cudaMemcpyAsync(target, context->small_upload, bytes, cudaMemcpyHostToDevice, context->kernels.stream),
            "copy", err);
    }
    for (size_t done = 0; done < bytes; done += CHUNK_BYTES) {
        Pinned *chunk = &context->chunks[context->chunks_used++ % CHUNKS];
        TRY(claim_pinned(chunk, CHUNK_BYTES, err));
        copy_on_host(context, chunk->memory, (const char *)source + done, chunk_at(done, bytes));
        TRY(copy_through(context, chunk, (char *)target + done, chunk->memory, chunk_at(done, bytes), err));
    }
    return OK;
}

/* The copy engine stays a ring ahead of the host. The stream's order protects the chunks of earlier uploads. */
static Status download(Context *context, char *target, const char *source, size_t bytes, Error *err)
{
    size_t asked = 0;
    for (size_t done = 0; done < bytes; done += CHUNK_BYTES) {
        for (; asked < bytes && asked < done + (size_t)CHUNKS * CHUNK_BYTES; asked += CHUNK_BYTES) {
            Pinned *ahead = &context->chunks[asked / CHUNK_BYTES % CHUNKS];
            TRY(copy_through(context, ahead, ahead->memory, source + asked, chunk_at(asked, bytes), err));
        }
        const Pinned *chunk = &context->chunks[done / CHUNK_BYTES % CHUNKS];
        TRY(check_cuda(cudaEventSynchronize(chunk->copied), "run", err));
        copy_on_host(context, target + done, chunk->memory, chunk_at(done, bytes));
    }
    return OK;
}

static enum cudaMemoryType memory_type(const void *address)
{
    struct cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, address) == cudaSuccess ? attributes.type : cudaMemoryTypeManaged;
}

Status transfer_copy(Context *context, void *target, const void *source, size_t bytes, Error *err)
{
    enum cudaMemoryType from = memory_type(source), to = memory_type(target);
    if (from == cudaMemoryTypeUnregistered && to == cudaMemoryTypeUnregistered) {
        copy_on_host(context, target, source, bytes);
        return OK;
    }
    if (bytes >= LARGE_COPY_BYTES && from == cudaMemoryTypeUnregistered && to == cudaMemoryTypeDevice)
        return transfer_upload(context, target, source, bytes, err);
    if (bytes >= LARGE_COPY_BYTES && from == cudaMemoryTypeDevice && to == cudaMemoryTypeUnregistered)
        return download(context, target, source, bytes, err);
    return copy_directly(context, target, source, bytes, err);
}

Status transfer_begin_fetch(Context *context, int slot, const void *source, size_t bytes, Error *err)
{
    Pinned *pinned = &context->fetches[slot];
    TRY(claim_pinned(pinned, bytes, err));
    return copy_through(context, pinned, pinned->memory, source, bytes, err);
}

Status transfer_end_fetch(Context *context, int slot, void *target, size_t bytes, Error *err)
{
    TRY(check_cuda(cudaEventSynchronize(context->fetches[slot].copied), "run", err));
    memcpy(target, context->fetches[slot].memory, bytes);
    return OK;
}
