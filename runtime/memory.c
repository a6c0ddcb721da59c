#include "runtime/memory.h"

#include "graph/recipe.h"

static void close_memory(void *resource)
{
    Memory *memory = resource;
    pool_clear(&memory->host);
    pool_clear(&memory->device);
    for (size_t i = 0; i < memory->held.count; i++)
        side_release(memory->device.device, memory->held.items[i].start);
}

void memory_open(Memory *memory, Arena *arena, Queue *queue, Store *store, size_t device_limit)
{
    *memory =
        (Memory){.lasting = arena,
                 .run = arena_create_child(arena),
                 .host = {.arena = arena},
                 .device = {.arena = arena, .device = queue ? queue->device : NULL, .limit = queue ? device_limit : 0},
                 .queue = queue,
                 .store = store,
                 .store_device = queue ? queue->device : NULL};
    arena_defer(arena, close_memory, memory);
}

void memory_begin_run(Memory *memory)
{
    arena_reset(memory->run);
    memory->run_count++;
    memory->unused = NULL;
    memory->temporaries.count = 0;
    pool_reset(&memory->host);
    pool_reset(&memory->device);
    if (memory->queue)
        queue_reset(memory->queue);
}

static Buffer *new_buffer(Memory *memory, BufferKind kind, size_t bytes)
{
    Buffer *buffer = memory->unused ? memory->unused : NEW(memory->run, Buffer);
    memory->unused = buffer->next_unused;
    *buffer = (Buffer){.kind = kind, .bytes = bytes, .serial = ++memory->buffer_count, .references = 1};
    return buffer;
}

static size_t bytes_with_spare_rows(const View *view)
{
    size_t bytes = view_bytes(view);
    if (view->rank < 2 || bytes == 0)
        return bytes;
    int64_t rows = shape_count(view->rank - 1, view->dims);
    size_t roomy = bytes / (size_t)rows * (size_t)round_to_bucket(rows);
    return roomy > bytes ? roomy : bytes;
}

Status memory_allocate(Memory *memory, View *view, bool on_device, Error *err)
{
    if (!shape_is_sane(view->rank, view->dims))
        return fail(err, OUT_OF_MEMORY, "a tensor of shape %s is too large",
                    shape_format(memory->run, view->rank, view->dims));
    Buffer *buffer = on_device ? new_buffer(memory, BUFFER_DEVICE, bytes_with_spare_rows(view))
                               : new_buffer(memory, BUFFER_HOST, view_bytes(view));
    Status status = on_device ? pool_take(&memory->device, buffer->bytes, &buffer->device, err)
                              : pool_take(&memory->host, buffer->bytes, &buffer->host, err);
    if (status != OK)
        return add_context(err, "a %s tensor of shape %s", dtype_name(view->dtype),
                           shape_format(memory->run, view->rank, view->dims));
    buffer->owns_device = buffer->made_on_device = on_device;
    buffer->owns_host = !on_device;
    view->buffer = buffer;
    return OK;
}

Status memory_temporary(Memory *memory, View *view, Error *err)
{
    TRY(memory_allocate(memory, view, true, err));
    VECTOR_PUSH(memory->lasting, memory->temporaries, *view);
    return OK;
}

void memory_end_step(Memory *memory)
{
    while (memory->temporaries.count > 0)
        memory_release(memory, &memory->temporaries.items[--memory->temporaries.count]);
}

Buffer *memory_borrow(Memory *memory, void *data, size_t bytes, bool on_device)
{
    Buffer *buffer = new_buffer(memory, BUFFER_BORROWED, bytes);
    *(on_device ? &buffer->device : &buffer->host) = data;
    buffer->made_on_device = on_device;
    return buffer;
}

Buffer memory_outside(void *data, size_t bytes, bool on_device)
{
    return (Buffer){BUFFER_BORROWED, bytes, on_device ? NULL : data, on_device ? data : NULL,
                    .made_on_device = on_device};
}

View memory_constant(Memory *memory, const Tensor *tensor)
{
    View view = view_dense(tensor->dtype, tensor->rank, tensor->dims);
    view.buffer = NEW(memory->lasting, Buffer);
    *view.buffer =
        (Buffer){.kind = BUFFER_CONSTANT, .bytes = view_bytes(&view), .host = tensor->data, .constant = tensor};
    return view;
}

View view_retain(const View *view)
{
    if (view->buffer->kind != BUFFER_CONSTANT)
        view->buffer->references++;
    return *view;
}

void memory_release(Memory *memory, View *view)
{
    Buffer *buffer = view->buffer;
    view->buffer = NULL;
    if (!buffer || buffer->kind == BUFFER_CONSTANT || --buffer->references > 0)
        return;
    if (buffer->owns_host)
        pool_give_back(&memory->host, buffer->host, buffer->bytes);
    if (buffer->owns_device)
        pool_give_back(&memory->device, buffer->device, buffer->bytes);
    buffer->next_unused = memory->unused;
    memory->unused = buffer;
}

bool view_is_on_device(const View *view)
{
    return view->buffer->made_on_device;
}

static Status download(Memory *memory, Buffer *buffer, Error *err)
{
    const Device *device = memory->device.device;
    TRY(pool_take(&memory->host, buffer->bytes, &buffer->host, err));
    buffer->owns_host = true;
    if (buffer->bytes == 0)
        return OK;
    TRY(queue_submit(memory->queue, err));
    profile_planning(memory->queue->profile);
    TRY(device->copy(device->state, buffer->host, buffer->device, buffer->bytes, err));
    profile_host(memory->queue->profile, NULL, "download");
    return OK;
}

static Status make_resident(void *context, Arena *lasting, Arena *scratch, void **made, Error *err)
{
    const Tensor *resident;
    (void)scratch;
    TRY(tensor_make_resident(lasting, context, &resident, err));
    *made = resident->data ? resident->data : NEW(lasting, char);
    return OK;
}

Status memory_to_host(Memory *memory, Buffer *buffer, Error *err)
{
    if (buffer->host)
        return OK;
    if (buffer->kind != BUFFER_CONSTANT)
        return download(memory, buffer, err);
    const intptr_t key = (intptr_t)buffer->constant;
    void *elements;
    TRY(store_get(memory->store, &key, sizeof key, make_resident, (void *)buffer->constant, &elements, err));
    buffer->host = elements;
    return OK;
}

typedef struct {
    const Device *device;
    char *target;
} Upload;

static Status upload_piece(void *context, const void *bytes, size_t size, Error *err)
{
    Upload *upload = context;
    TRY(upload->device->upload(upload->device->state, upload->target, bytes, size, err));
    upload->target += size;
    return OK;
}

static Status stream_to_device(Memory *memory, const Tensor *tensor, void *target, Error *err)
{
    Arena *scratch = arena_create_child(memory->run);
    profile_planning(memory->queue->profile);
    Status status = tensor_stream(scratch, tensor, upload_piece, &(Upload){memory->device.device, target}, err);
    profile_host(memory->queue->profile, NULL, "weights");
    arena_destroy(scratch);
    return status;
}

Status memory_upload(Memory *memory, const Tensor *tensor, void *target, Error *err)
{
    TRY(queue_submit(memory->queue, err));
    return stream_to_device(memory, tensor, target, err);
}

typedef struct {
    Memory *memory;
    const Tensor *tensor;
} Constant;

static Status fill_constant(void *context, void *target, Error *err)
{
    const Constant *constant = context;
    return stream_to_device(constant->memory, constant->tensor, target, err);
}

static Status upload_constant(Memory *memory, Buffer *buffer, Error *err)
{
    const void *key[] = {buffer->constant, memory->store_device};
    const SharedWeight weight = {key, sizeof key, buffer->bytes, fill_constant, &(Constant){memory, buffer->constant}};
    return memory_share(memory, &weight, &buffer->device, err);
}

Status memory_to_device(Memory *memory, Buffer *buffer, Error *err)
{
    Queue *queue = memory->queue;
    if (buffer->device && (!buffer->staged_in || buffer->staged_in == queue->round))
        return OK;
    if (buffer->kind == BUFFER_CONSTANT)
        return upload_constant(memory, buffer, err);
    buffer->staged_in = queue_can_stage(queue, buffer->bytes) ? queue->round : 0;
    if (buffer->staged_in)
        return queue_stage(queue, buffer->host, buffer->bytes, &buffer->device, err);
    /* Queued launches may still use the range that this takes, so they go first. */
    TRY(queue_submit(queue, err));
    TRY(pool_take(&memory->device, buffer->bytes, &buffer->device, err));
    buffer->owns_device = true;
    profile_planning(queue->profile);
    TRY(queue->device->upload(queue->device->state, buffer->device, buffer->host, buffer->bytes, err));
    profile_host(queue->profile, NULL, "upload");
    return OK;
}

/* Such memory counts towards the pool's limit. */
static Status take_beside_pool(Pool *pool, size_t bytes, void **address, Error *err)
{
    TRY(pool_check_limit(pool, bytes, err));
    TRY(side_allocate(pool->device, bytes, address, err));
    pool->taken_elsewhere += bytes;
    return OK;
}

static void release_beside_pool(Pool *pool, void *address, size_t bytes)
{
    side_release(pool->device, address);
    pool->taken_elsewhere -= bytes;
}

Status memory_hold(Memory *memory, size_t bytes, void **held, Error *err)
{
    VECTOR_PUSH(memory->lasting, memory->held, (Range){0});
    memory->held.count--;
    TRY(take_beside_pool(&memory->device, bytes, held, err));
    memory->held.items[memory->held.count++] = (Range){*held, bytes};
    return OK;
}

void memory_let_go(Memory *memory, void *held)
{
    for (size_t i = memory->held.count; i-- > 0;) {
        if (memory->held.items[i].start == held) {
            release_beside_pool(&memory->device, held, memory->held.items[i].bytes);
            memory->held.items[i] = memory->held.items[--memory->held.count];
            return;
        }
    }
}

typedef struct {
    const Device *device;
    void *address;
} Stored;

static void release_stored(void *resource)
{
    const Stored *stored = resource;
    if (stored->address)
        side_release(stored->device, stored->address);
}

typedef struct {
    Memory *memory;
    const SharedWeight *weight;
    void *address;
} Sharing;

/* The others have streams of their own, so it must be complete before they see it. */
static Status fill_shared(void *context, Error *err)
{
    const Sharing *sharing = context;
    const Device *device = sharing->memory->device.device;
    TRY(sharing->weight->fill(sharing->weight->context, sharing->address, err));
    return device->wait(device->state, err);
}

static Status make_shared(void *context, Arena *lasting, Arena *scratch, void **made, Error *err)
{
    Sharing *sharing = context;
    Memory *memory = sharing->memory;
    Stored *stored = NEW(lasting, Stored);
    (void)scratch;
    arena_defer(lasting, release_stored, stored);
    TRY(take_beside_pool(&memory->device, sharing->weight->bytes, &sharing->address, err));
    /* The store is locked, so a lack of memory in the session's arenas must end here. */
    if (arena_guard(memory->lasting, fill_shared, sharing, err) != OK) {
        release_beside_pool(&memory->device, sharing->address, sharing->weight->bytes);
        return err->status;
    }
    *stored = (Stored){memory->store_device, *made = sharing->address};
    return OK;
}

Status memory_share(Memory *memory, const SharedWeight *weight, void **address, Error *err)
{
    return store_get(memory->store, weight->key, weight->key_size, make_shared, &(Sharing){memory, weight}, address,
                     err);
}

size_t memory_device_bytes(const Memory *memory)
{
    return memory->queue ? pool_bytes(&memory->device) + memory->device.taken_elsewhere : 0;
}
