/* The plugin execution provider: what ONNX Runtime loads, and a session's options. */
#include "registry/hosts/onnxruntime/claim.h"
#include "registry/hosts/onnxruntime/kernel.h"
#include "registry/hosts/onnxruntime/region.h"

#include <string.h>

#define EXPORT __attribute__((visibility("default")))

/* How a provider's options appear among the session's. */
#define OPTION_PREFIX "ep.tenonexecutionprovider."

/* Before this release, fused nodes of two graphs of one model get the same name. */
enum { FIRST_RELEASE_WITH_NESTED_REGIONS = 25 };

static TenonRegistry *shared_registry;

struct factory {
    OrtEpFactory base;
    TenonRegistry *registry, *own_registry;
    OrtKernelRegistry *kernels;
    long release; /* 24 for ONNX Runtime 1.24 */
};

/* ---- The provider of one session ---- */

static const char *provider_name(const OrtEp *base) {
    (void)base;
    return PROVIDER_NAME;
}

static OrtStatus *provider_kernels(OrtEp *base, const OrtKernelRegistry **kernels) {
    *kernels = ((struct session *)base)->kernels;
    return NULL;
}

static OrtStatus *read_option(struct session *session, const char *key, const char *value) {
    const bool on = strcmp(value, "1") == 0;
    if (strcmp(key, "session.disable_cpu_ep_fallback") == 0) session->strict = on;
    if (strcmp(key, "ep.context_enable") == 0 && on) session->no_regions = "the session saves a compiled model";
    if (strncmp(key, OPTION_PREFIX, strlen(OPTION_PREFIX)) != 0) return NULL;
    const char *name = key + strlen(OPTION_PREFIX);
    const bool is_fuse = strcmp(name, "fuse") == 0;
    if (!is_fuse && strcmp(name, "regions") != 0)
        return REFUSE(PROVIDER_NAME " has no option '%s'; its options are regions and fuse", name);
    if (!on && strcmp(value, "0") != 0) return REFUSE(PROVIDER_NAME ": %s is '%s'; it must be 0 or 1", name, value);
    if (is_fuse) session->fuse = on;
    else if (!on) session->no_regions = "the option regions is 0, as it must be to save an optimized model";
    return NULL;
}

static OrtStatus *read_options(struct session *session, const OrtSessionOptions *options) {
    OrtKeyValuePairs *entries;
    const char *const *keys, *const *values;
    size_t count;
    TRY(ort->GetSessionOptionsConfigEntries(options, &entries));
    ort->GetKeyValuePairs(entries, &keys, &values, &count);
    OrtStatus *status = NULL;
    for (size_t i = 0; !status && i < count; i++) status = read_option(session, keys[i], values[i]);
    ort->ReleaseKeyValuePairs(entries);
    return status;
}

static void release_provider(OrtEpFactory *factory, OrtEp *provider) {
    (void)factory;
    struct session *session = (struct session *)provider;
    tenon_end_notes(session->registry, session);
    regions_free(session->pending);
    free(session);
}

static OrtStatus *create_provider(OrtEpFactory *base, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t device_count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **created) {
    (void)devices, (void)metadata, (void)device_count, (void)logger;
    const struct factory *factory = (struct factory *)base;
    struct session *session;
    TRY(ALLOCATE(session, 1));
    session->base = (OrtEp){OLDEST_API,
                            .GetName = provider_name,
                            .GetCapability = claim_nodes,
                            .GetKernelRegistry = provider_kernels,
                            .Compile = regions_compile,
                            .ReleaseNodeComputeInfos = regions_release};
    session->registry = factory->registry;
    session->kernels = factory->kernels;
    session->fuse = true;
    session->nested_regions = factory->release >= FIRST_RELEASE_WITH_NESTED_REGIONS;
    OrtStatus *status = read_options(session, options);
    if (status) release_provider(base, &session->base);
    else *created = &session->base;
    return status;
}

/* ---- The factory ---- */

static const char *factory_name(const OrtEpFactory *factory) {
    (void)factory;
    return PROVIDER_NAME;
}

static const char *vendor(const OrtEpFactory *factory) {
    (void)factory;
    return "Tenon";
}

static uint32_t vendor_id(const OrtEpFactory *factory) {
    (void)factory;
    return 0;
}

static const char *version(const OrtEpFactory *factory) {
    (void)factory;
    return TENON_VERSION;
}

static bool is_stream_aware(const OrtEpFactory *factory) {
    (void)factory;
    return false;
}

static OrtStatus *no_data_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer) {
    (void)factory;
    *transfer = NULL;
    return NULL;
}

static OrtStatus *offer_cpu(OrtEpFactory *factory, const OrtHardwareDevice *const *devices, size_t device_count,
                            OrtEpDevice **offers, size_t capacity, size_t *count) {
    *count = 0;
    for (size_t i = 0; i < device_count && *count == 0 && capacity > 0; i++) {
        if (ort->HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
        TRY(ep_api->CreateEpDevice(factory, devices[i], NULL, NULL, offers));
        *count = 1;
    }
    return NULL;
}

static OrtStatus *open_registry(TenonRegistry **registry) {
    char message[512];
    const TenonContext context = {.size = TENON_CONTEXT_SIZE, .message = message, .message_bytes = sizeof message};
    *registry = tenon_registry_create();
    if (!*registry) return failure(ORT_FAIL, "no memory for a registry");
    return status_from_tenon(tenon_registry_open(*registry, NULL, &context), message);
}

static OrtStatus *add_kernels(struct factory *factory) {
    if (!shared_registry) TRY(open_registry(&factory->own_registry));
    factory->registry = shared_registry ? shared_registry : factory->own_registry;
    TRY(ep_api->CreateKernelRegistry(&factory->kernels));
    return kernels_register(factory->kernels);
}

/* ---- What the library exports ---- */

/* Optional, before the library is registered: run through the caller's registry, which must outlive it. */
EXPORT void tenon_onnxruntime_use_registry(TenonRegistry *registry) {
    shared_registry = registry;
}

EXPORT OrtStatus *ReleaseEpFactory(OrtEpFactory *base) {
    struct factory *factory = (struct factory *)base;
    ep_api->ReleaseKernelRegistry(factory->kernels);
    tenon_registry_destroy(factory->own_registry);
    free(factory);
    return NULL;
}

EXPORT OrtStatus *CreateEpFactories(const char *registration_name, const OrtApiBase *api_base, const OrtLogger *logger,
                                    OrtEpFactory **factories, size_t capacity, size_t *count) {
    (void)registration_name, (void)logger;
    *count = 0;
    ort = api_base->GetApi(OLDEST_API);
    if (!ort) return api_base->GetApi(1)->CreateStatus(ORT_FAIL, "Tenon needs ONNX Runtime 1.24 or later");
    ep_api = ort->GetEpApi();
    struct factory *factory = capacity ? calloc(1, sizeof *factory) : NULL;
    if (!factory) return failure(ORT_FAIL, "no room for the provider's factory");
    factory->base = (OrtEpFactory){OLDEST_API,
                                   .GetName = factory_name,
                                   .GetVendor = vendor,
                                   .GetVendorId = vendor_id,
                                   .GetVersion = version,
                                   .GetSupportedDevices = offer_cpu,
                                   .CreateEp = create_provider,
                                   .ReleaseEp = release_provider,
                                   .CreateDataTransfer = no_data_transfer,
                                   .IsStreamAware = is_stream_aware};
    factory->release = strtol(api_base->GetVersionString() + strlen("1."), NULL, 10);
    OrtStatus *status = add_kernels(factory);
    if (status) {
        ReleaseEpFactory(&factory->base);
        return status;
    }
    factories[(*count)++] = &factory->base;
    return NULL;
}
