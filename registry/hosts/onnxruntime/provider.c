/* The plugin execution provider: what ONNX Runtime loads, and the choice of nodes. */
#include "registry/hosts/onnxruntime/kernel.h"

#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define PROVIDER_NAME "TenonExecutionProvider"

static const struct onnx_operator *const operators[] = {&onnx_conv_transpose, &onnx_max_pool, &onnx_max_unpool,
                                                        &onnx_lstm, &onnx_projected_lstm};
enum { OPERATOR_COUNT = sizeof operators / sizeof(void *) };

static const OrtEpApi *ep_api;
static TenonRegistry *shared_registry;

struct factory {
    OrtEpFactory base;
    TenonRegistry *own_registry;
    OrtKernelRegistry *kernels;
    struct kernel_type types[OPERATOR_COUNT];
};

struct provider {
    OrtEp base;
    const struct factory *factory;
    bool has_fallback; /* The session lets the stock provider run what is declined. */
};

/* ---- The provider of one session ---- */

static bool is_tiny(const struct onnx_operator *op, const struct node *node) {
    const DLDataType dtype = node->inputs[0].dtype;
    if (!op->is_tiny || dtype.code != kDLFloat || dtype.bits != 32) return false;
    for (const struct tensor *input = node->inputs; input < node->inputs + MAX_INPUTS; input++) {
        if (input->ndim == TENON_UNKNOWN) return false;
        for (int d = 0; d < input->ndim; d++)
            if (input->shape[d] == TENON_UNKNOWN) return false;
    }
    return op->is_tiny(node);
}

static OrtStatus *check_node(const struct provider *provider, const struct kernel_type *type, const OrtNode *source) {
    struct node node = {0};
    struct request request;
    TRY(node_from_graph(source, &node));
    TRY(request_build(type->registry, type->op, &node, &request));
    if (provider->has_fallback && is_tiny(type->op, &node))
        return REFUSE("the node is so small that the stock provider is quicker");
    return NULL;
}

/* A node that is wrong is declined too, so that the error is the stock provider's. */
static OrtStatus *claim_node(const struct provider *provider, const OrtNode *node, OrtEpGraphSupportInfo *support) {
    const OrtKernelDef *definition;
    const char *owner;
    TRY(ort->Node_GetEpName(node, &owner));
    if (owner && *owner && strcmp(owner, PROVIDER_NAME) != 0) return NULL;
    TRY(ep_api->EpGraphSupportInfo_LookUpKernel(support, node, &definition));
    if (!definition) return NULL;
    const struct kernel_type *type = provider->factory->types;
    while (strcmp(type->op->type, ep_api->KernelDef_GetOperatorType(definition)) != 0) type++;

    OrtStatus *objection = check_node(provider, type, node);
    if (!objection) return ep_api->EpGraphSupportInfo_AddSingleNode(support, node);
    const bool counted = ort->GetErrorCode(objection) == ORT_NOT_IMPLEMENTED; /* The registry saw it declined. */
    if (!counted) tenon_note_declined(type->registry, type->op->name, ort->GetErrorMessage(objection));
    ort->ReleaseStatus(objection);
    return NULL;
}

static OrtStatus *claim_nodes(OrtEp *base, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
    size_t count;
    TRY(ort->Graph_GetNumNodes(graph, &count));
    if (count == 0) return NULL;
    const OrtNode **nodes = calloc(count, sizeof(void *));
    if (!nodes) return failure(ORT_FAIL, "no memory for a list of %zu nodes", count);
    OrtStatus *status = ort->Graph_GetNodes(graph, nodes, count);
    for (size_t i = 0; !status && i < count; i++) status = claim_node((struct provider *)base, nodes[i], support);
    free(nodes);
    return status;
}

static const char *provider_name(const OrtEp *base) {
    (void)base;
    return PROVIDER_NAME;
}

static OrtStatus *provider_kernels(OrtEp *base, const OrtKernelRegistry **kernels) {
    *kernels = ((struct provider *)base)->factory->kernels;
    return NULL;
}

static OrtStatus *read_switch(const OrtSessionOptions *options, const char *key, bool *on) {
    OrtKeyValuePairs *entries;
    TRY(ort->GetSessionOptionsConfigEntries(options, &entries));
    const char *value = ort->GetKeyValue(entries, key);
    *on = value && strcmp(value, "1") == 0;
    ort->ReleaseKeyValuePairs(entries);
    return NULL;
}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t device_count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **created) {
    (void)devices, (void)metadata, (void)device_count, (void)logger;
    bool strict;
    TRY(read_switch(options, "session.disable_cpu_ep_fallback", &strict));
    struct provider *provider = malloc(sizeof *provider);
    if (!provider) return failure(ORT_FAIL, "no memory for the provider");
    *provider = (struct provider){
        {OLDEST_API, .GetName = provider_name, .GetCapability = claim_nodes, .GetKernelRegistry = provider_kernels},
        (struct factory *)factory,
        !strict};
    *created = &provider->base;
    return NULL;
}

static void release_provider(OrtEpFactory *factory, OrtEp *provider) {
    (void)factory;
    free(provider);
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

/* A kernel takes any type: the plugin's infer decides. */
static OrtStatus *add_kernel(OrtKernelRegistry *kernels, OrtKernelDefBuilder *builder, struct kernel_type *type) {
    OrtKernelDef *definition;
    TRY(ep_api->KernelDefBuilder_SetExecutionProvider(builder, PROVIDER_NAME));
    TRY(ep_api->KernelDefBuilder_SetDomain(builder, type->op->domain));
    TRY(ep_api->KernelDefBuilder_SetOperatorType(builder, type->op->type));
    TRY(ep_api->KernelDefBuilder_SetSinceVersion(builder, 1, type->op->last_version));
    TRY(ep_api->KernelDefBuilder_Build(builder, &definition));
    OrtStatus *status = ep_api->KernelRegistry_AddKernel(kernels, definition, kernel_create, type);
    ep_api->ReleaseKernelDef(definition);
    return status;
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
    TRY(ep_api->CreateKernelRegistry(&factory->kernels));
    for (int i = 0; i < OPERATOR_COUNT; i++) {
        OrtKernelDefBuilder *builder;
        factory->types[i] =
            (struct kernel_type){shared_registry ? shared_registry : factory->own_registry, operators[i]};
        TRY(ep_api->CreateKernelDefBuilder(&builder));
        OrtStatus *status = add_kernel(factory->kernels, builder, &factory->types[i]);
        ep_api->ReleaseKernelDefBuilder(builder);
        TRY(status);
    }
    return NULL;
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
    OrtStatus *status = add_kernels(factory);
    if (status) {
        ReleaseEpFactory(&factory->base);
        return status;
    }
    factories[(*count)++] = &factory->base;
    return NULL;
}
