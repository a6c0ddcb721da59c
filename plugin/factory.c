/* The tables of functions through which ONNX Runtime calls a plug-in provider. All tensors arrive on the host. */

#include "plugin/provider.h"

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
    Provider *provider;
} Creation;

static Status create(void *context, Error *err)
{
    Creation *creation = context;
    creation->provider = NEW(creation->arena, Provider);
    *creation->provider = (Provider){{HOST_VERSION, provider_name, get_capability, compile_parts, release_parts},
                                     creation->arena,
                                     creation->logger,
                                     .shared = {creation->arena}};
    return read_provider_options(creation->provider, creation->options, err);
}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t device_count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **created)
{
    (void)factory, (void)devices, (void)metadata, (void)device_count;
    Creation creation = {arena_create(), options, logger};
    OrtStatus *status = enter_from_host(creation.arena, create, &creation);
    if (status)
        arena_destroy(creation.arena);
    *created = status ? NULL : &creation.provider->base;
    return status;
}

static void release_provider(OrtEpFactory *factory, OrtEp *base)
{
    (void)factory;
    arena_destroy(((Provider *)base)->arena);
}

/* The host's own search for GPUs fails on some machines, so we stand on its CPU and ask CUDA for each session. */
static OrtStatus *get_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *devices, size_t count,
                              OrtEpDevice **supported, size_t room, size_t *found)
{
    *found = 0;
    for (size_t i = 0; i < count && room > 0; i++) {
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
    (void)factory, (void)memory, (void)options;
    *allocator = NULL;
    return NULL;
}

static void release_allocator(OrtEpFactory *factory, OrtAllocator *allocator)
{
    (void)factory, (void)allocator;
}

static OrtStatus *create_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer)
{
    (void)factory;
    *transfer = NULL;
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
