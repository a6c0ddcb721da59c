#include "plugin/gpu_memory.h"

#include "runtime/cpu/cpu.h"
#include "runtime/device.h"

#include <pthread.h>

/* A GPU is opened when its first tensor comes. */
typedef struct {
    OrtAllocator base;
    OrtMemoryInfo *info;
    pthread_mutex_t lock;
    Arena *arena;
    Backend host;
    Device device;
} GpuMemory;

static GpuMemory memories[MOST_GPUS];

static Status open_device(void *context, Error *err)
{
    GpuMemory *memory = context;
    TRY(cpu_backend_open(memory->arena, 0, NULL, &memory->host, err));
    return cuda_device_open(&(DeviceOptions){(int)(memory - memories), false, cpu_copy_bytes, &memory->host},
                            &memory->device, err);
}

/* The lock must be held. */
static Status require_open(GpuMemory *memory, Error *err)
{
    if (memory->device.state)
        return OK;
    arena_destroy(memory->arena);
    memory->arena = arena_create();
    return memory->arena ? arena_guard(memory->arena, open_device, memory, err)
                         : fail(err, OUT_OF_MEMORY, "out of memory");
}

static void *allocate(OrtAllocator *base, size_t bytes)
{
    GpuMemory *memory = (GpuMemory *)base;
    void *lent = NULL;
    Error err;
    pthread_mutex_lock(&memory->lock);
    if (bytes > 0 && require_open(memory, &err) == OK)
        memory->device.lend(memory->device.state, bytes, &lent, &err);
    pthread_mutex_unlock(&memory->lock);
    return lent;
}

static void release(OrtAllocator *base, void *lent)
{
    GpuMemory *memory = (GpuMemory *)base;
    if (!lent)
        return;
    pthread_mutex_lock(&memory->lock);
    memory->device.take_back(memory->device.state, lent);
    pthread_mutex_unlock(&memory->lock);
}

static const OrtMemoryInfo *describe(const OrtAllocator *base)
{
    return ((const GpuMemory *)base)->info;
}

/* The host's own name for such memory, so that tensors that are bound as "cuda" count as ours. */
const OrtMemoryInfo *gpu_memory_info(int gpu)
{
    GpuMemory *memory = &memories[gpu];
    if (!memory->info) {
        *memory = (GpuMemory){{HOST_VERSION, allocate, release, describe, allocate}, .lock = PTHREAD_MUTEX_INITIALIZER};
        ort->ReleaseStatus(ort->CreateMemoryInfo_V2("Cuda", OrtMemoryInfoDeviceType_GPU, NVIDIA, gpu,
                                                    OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &memory->info));
    }
    return memory->info;
}

OrtAllocator *gpu_allocator(int gpu)
{
    return &memories[gpu].base;
}

Status gpu_memory_copy(int gpu, void *stream, void *target, const void *source, size_t bytes, Error *err)
{
    GpuMemory *memory = &memories[gpu];
    if (bytes == 0)
        return OK;
    pthread_mutex_lock(&memory->lock);
    Status status = require_open(memory, err);
    if (status == OK)
        status = memory->device.follow(memory->device.state, stream, err);
    if (status == OK)
        status = memory->device.copy(memory->device.state, target, source, bytes, err);
    pthread_mutex_unlock(&memory->lock);
    return status;
}

void gpu_memory_trim(int gpu)
{
    GpuMemory *memory = &memories[gpu];
    pthread_mutex_lock(&memory->lock);
    if (memory->device.state)
        memory->device.forget(memory->device.state);
    pthread_mutex_unlock(&memory->lock);
}

static int gpu_of(const OrtMemoryDevice *device)
{
    const OrtEpApi *api = ort->GetEpApi();
    uint32_t number = api->MemoryDevice_GetDeviceId(device);
    bool is_ours = api->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
                   api->MemoryDevice_GetVendorId(device) == NVIDIA && number < MOST_GPUS && memories[number].info;
    return is_ours && api->MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_DEFAULT ? (int)number : ON_HOST;
}

int gpu_of_value(const OrtValue *value)
{
    return gpu_of(ort->GetEpApi()->Value_GetMemoryDevice(value));
}

static bool is_reachable(const OrtMemoryDevice *device)
{
    return gpu_of(device) != ON_HOST ||
           ort->GetEpApi()->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

static bool can_copy(const OrtDataTransferImpl *transfer, const OrtMemoryDevice *source, const OrtMemoryDevice *target)
{
    (void)transfer;
    return is_reachable(source) && is_reachable(target) && (gpu_of(source) != ON_HOST || gpu_of(target) != ON_HOST);
}

static Status copy_tensor(const OrtValue *source, OrtValue *target, OrtSyncStream *stream, Error *err)
{
    const void *from;
    void *to;
    size_t bytes;
    TRY_HOST(GetTensorSizeInBytes(source, &bytes));
    TRY_HOST(GetTensorData(source, &from));
    TRY_HOST(GetTensorMutableData(target, &to));
    int gpu = gpu_of_value(source) != ON_HOST ? gpu_of_value(source) : gpu_of_value(target);
    if (bytes > 0 && !to)
        return fail(err, OUT_OF_MEMORY, "out of GPU memory for a tensor of %zu bytes", bytes);
    return from == to ? OK
                      : gpu_memory_copy(gpu, stream ? ort->SyncStream_GetHandle(stream) : NULL, to, from, bytes, err);
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *transfer, const OrtValue **sources, OrtValue **targets,
                               OrtSyncStream **streams, size_t count)
{
    (void)transfer;
    Error err;
    for (size_t i = 0; i < count; i++)
        if (copy_tensor(sources[i], targets[i], streams ? streams[i] : NULL, &err) != OK)
            return to_host(&err);
    return NULL;
}

static void release_transfer(OrtDataTransferImpl *transfer)
{
    (void)transfer;
}

OrtDataTransferImpl *gpu_transfer(void)
{
    static OrtDataTransferImpl transfer = {HOST_VERSION, release_transfer, can_copy, copy_tensors};
    return &transfer;
}
