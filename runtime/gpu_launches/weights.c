/* Puts constants on the device in the order that the kernels read them. */

#include "runtime/gpu_launches/lower.h"

/* The constant goes through the device's memory, where it is reordered, and leaves no copy behind. */
static Status pack_part(const Call *call, const View *part, bool transposed, const View *target)
{
    Gpu *gpu = call->backend;
    void *plain;
    TRY(memory_hold(gpu->memory, view_bytes(part), &plain, call->err));
    View source = *part;
    source.buffer = &(Buffer){.kind = BUFFER_BORROWED, .device = plain, .made_on_device = true};
    if (transposed)
        source = view_transposed(&source, (int64_t[]){1, 0});
    Status status = memory_upload(gpu->memory, part->buffer->constant, plain, call->err);
    if (status == OK)
        status = gpu_copy(gpu, &source, target, call->err);
    if (status == OK)
        status = queue_submit(gpu->queue, call->err);
    memory_let_go(gpu->memory, plain);
    return status;
}

Status gpu_pack(const Call *call, const View *first, const View *second, bool transposed, View *packed)
{
    Gpu *gpu = call->backend;
    const View *parts[] = {first, second};
    *packed = *parts[0];
    if (!parts[1] && !transposed)
        return OK;
    int count = parts[1] ? 2 : 1;
    int64_t rows = parts[0]->dims[transposed];
    *packed = view_dense(packed->dtype, packed->rank, (int64_t[]){count * rows, parts[0]->dims[!transposed]});
    const uintptr_t key[] = {(uintptr_t)parts[0]->buffer, parts[1] ? (uintptr_t)parts[1]->buffer : 0, transposed};
    void **known = table_slot(&gpu->weights, key, sizeof key);
    packed->buffer = *known;
    if (packed->buffer)
        return OK;

    packed->buffer = NEW(call->lasting, Buffer);
    *packed->buffer = (Buffer){.kind = BUFFER_CONSTANT, .bytes = view_bytes(packed), .made_on_device = true};
    Status status = memory_hold(gpu->memory, packed->buffer->bytes, &packed->buffer->device, call->err);
    for (int i = 0; i < count && status == OK; i++) {
        View target = view_narrowed(packed, 0, i * rows, rows);
        status = pack_part(call, parts[i], transposed, &target);
    }
    if (status == OK)
        *known = packed->buffer;
    else
        memory_let_go(gpu->memory, packed->buffer->device);
    return status;
}
