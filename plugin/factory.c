/* The tables of functions through which ONNX Runtime calls a plug-in provider. */

#include "plugin/provider.h"
#include "runtime/device.h"

#include <stdio.h>

ONNXFUSE_API OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base, const OrtLogger *logger,
                                          OrtEpFactory **factories, size_t room, size_t *count);
ONNXFUSE_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory);

static const char *provider_name(const OrtEp *provider)
{
    (void)provider;
    return PROVIDER_NAME;
}

typedef struct {
    Provider *provider;
    const OrtGraph *graph;
    OrtEpGraphSupportInfo *support;
} Question;

static Status answer(void *context, Error *err)
{
    const Question *question = context;
    return claim_parts(question->provider, question->graph, question->support, err);
}

static OrtStatus *get_capability(OrtEp *base, const OrtGraph *graph, OrtEpGraphSupportInfo *support)
{
    Provider *provider = (Provider *)base;
    return enter_from_host(provider->arena, answer, &(Question){provider, graph, support});
}

static void release_parts(OrtEp *base, OrtNodeComputeInfo **infos, size_t count)
{
    (void)base;
    for (size_t i = 0; i < count; i++)
        release_part(infos[i]);
}

static OrtStatus *compile_parts(OrtEp *base, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                                OrtNodeComputeInfo **infos, OrtNode **context_nodes)
{
    (void)context_nodes;
    for (size_t i = 0; i < count; i++) {
        OrtStatus *status = compile_part((Provider *)base, graphs[i], fused[i], &infos[i]);
        if (!status)
            continue;
        while (i-- > 0) {
            release_part(infos[i]);
            infos[i] = NULL;
        }
        return status;
    }
    return NULL;
}

typedef struct {
    Arena *arena;
    const OrtSessionOptions *options;
    const OrtLogger *logger;
    int gpu;
    Provider *provider;
} Creation;

static Status create(void *context, Error *err)
{
    Creation *creation = context;
    creation->provider = NEW(creation->arena, Provider);
    *creation->provider = (Provider){{HOST_VERSION, provider_name, get_capability, compile_parts, release_parts},
                                     creation->arena,
                                     creation->logger,
                                     creation->gpu,
                                     .shared = {creation->arena}};
    return read_provider_options(creation->provider, creation->options, err);
}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t device_count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **created)
{
    (void)factory, (void)metadata;
    bool is_gpu = device_count > 0 && ort->HardwareDevice_Type(devices[0]) == OrtHardwareDeviceType_GPU;
    Creation creation = {arena_create(), options, logger,
                         is_gpu ? (int)ort->HardwareDevice_DeviceId(devices[0]) : ON_HOST};
    OrtStatus *status = enter_from_host(creation.arena, create, &creation);
    if (status)
        arena_destroy(creation.arena);
    *created = status ? NULL : &creation.provider->base;
    return status;
}

static void release_provider(OrtEpFactory *factory, OrtEp *base)
{
    (void)factory;
    const Provider *provider = (Provider *)base;
    if (provider->gpu != ON_HOST)
        gpu_memory_trim(provider->gpu);
    arena_destroy(provider->arena);
}

static Status offer_gpu(OrtEpFactory *factory, int gpu, OrtEpDevice **offered, Error *err)
{
    static OrtHardwareDevice *hardware[MOST_GPUS];
    const OrtMemoryInfo *memory = gpu_memory_info(gpu);
    if (!memory)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    if (!hardware[gpu])
        TRY_HOST(GetEpApi()->CreateHardwareDevice(OrtHardwareDeviceType_GPU, NVIDIA, (uint32_t)gpu, "NVIDIA", NULL,
                                                  &hardware[gpu]));
    char number[sizeof "-2147483648"];
    snprintf(number, sizeof number, "%d", gpu);
    OrtKeyValuePairs *options;
    ort->CreateKeyValuePairs(&options);
    ort->AddKeyValuePair(options, "device_id", number);
    OrtStatus *status = ort->GetEpApi()->CreateEpDevice(factory, hardware[gpu], NULL, options, offered);
    ort->ReleaseKeyValuePairs(options);
    TRY(from_host(status, err));
    TRY_HOST(GetEpApi()->EpDevice_AddAllocatorInfo(*offered, memory));
    return OK;
}

/* The host's own search for GPUs fails on some machines, so we ask CUDA. Without one, we stand on the host's CPU. */
static OrtStatus *get_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *devices, size_t count,
                              OrtEpDevice **supported, size_t room, size_t *found)
{
    const uint64_t gpus = cuda_devices();
    Error err;
    *found = 0;
    for (int gpu = 0; gpu < MOST_GPUS && *found < room; gpu++)
        if (gpus >> gpu & 1 && offer_gpu(factory, gpu, &supported[(*found)++], &err) != OK)
            return to_host(&err);
    for (size_t i = 0; i < count && room > 0 && !gpus; i++) {
        if (ort->HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU)
            continue;
        OrtStatus *status = ort->GetEpApi()->CreateEpDevice(factory, devices[i], NULL, NULL, supported);
        *found = !status;
        return status;
    }
    return NULL;
}

static const char *factory_name(const OrtEpFactory *factory)
{
    (void)factory;
    return PROVIDER_NAME;
}

static const char *vendor(const OrtEpFactory *factory)
{
    (void)factory;
    return "onnx-fuse";
}

static uint32_t vendor_id(const OrtEpFactory *factory)
{
    (void)factory;
    return 0;
}

static const char *version(const OrtEpFactory *factory)
{
    (void)factory;
    return ONNXFUSE_VERSION;
}

static OrtStatus *create_allocator(OrtEpFactory *factory, const OrtMemoryInfo *memory, const OrtKeyValuePairs *options,
                                   OrtAllocator **allocator)
{
    (void)factory, (void)options;
    int gpu = 0;
    OrtStatus *status = memory ? ort->MemoryInfoGetId(memory, &gpu) : NULL;
    *allocator = memory && !status ? gpu_allocator(gpu) : NULL;
    return status;
}

static void release_allocator(OrtEpFactory *factory, OrtAllocator *allocator)
{
    (void)factory, (void)allocator;
}

static OrtStatus *create_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer)
{
    (void)factory;
    *transfer = gpu_transfer();
    return NULL;
}

static bool is_stream_aware(const OrtEpFactory *factory)
{
    (void)factory;
    return false;
}

OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base, const OrtLogger *logger,
                             OrtEpFactory **factories, size_t room, size_t *count)
{
    static OrtEpFactory factory = {
        .ort_version_supported = HOST_VERSION,
        .GetName = factory_name,
        .GetVendor = vendor,
        .GetSupportedDevices = get_devices,
        .CreateEp = create_provider,
        .ReleaseEp = release_provider,
        .GetVendorId = vendor_id,
        .GetVersion = version,
        .CreateAllocator = create_allocator,
        .ReleaseAllocator = release_allocator,
        .CreateDataTransfer = create_transfer,
        .IsStreamAware = is_stream_aware,
    };
    (void)name, (void)logger;
    if (!(ort = base->GetApi(HOST_VERSION)))
        return base->GetApi(1)->CreateStatus(ORT_FAIL, "onnx-fuse needs ONNX Runtime 1.24 or later");
    *count = room > 0;
    if (room > 0)
        factories[0] = &factory;
    return NULL;
}

OrtStatus *ReleaseEpFactory(OrtEpFactory *factory)
{
    (void)factory;
    return NULL;
}
