/* Opening plugins and finding their operators. */
#include "registry/lib/cgroup.h"
#include "registry/lib/internal.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Of the memory that the process may use. */
#define SHARE_FOR_PLANS 0.25
#define SHARE_FOR_WORKSPACE 0.125

struct library {
    _Atomic(struct library *) next;
    void *handle;
    const TenonPlugin *plugin;
    struct route routes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char default_plugin[PATH_MAX + 32] = "libtenon_cpu.so";

void registry_lock(void) {
    pthread_mutex_lock(&lock);
}

void registry_unlock(void) {
    pthread_mutex_unlock(&lock);
}

/* This library's path may be relative, so it is resolved before the host can change directory. */
__attribute__((constructor)) static void start(void) {
    pthread_atfork(registry_lock, registry_unlock, registry_unlock);
    Dl_info self;
    char path[PATH_MAX];
    if (dladdr(&lock, &self) && realpath(self.dli_fname, path))
        snprintf(default_plugin, sizeof default_plugin, "%s/libtenon_cpu.so", dirname(path));
}

TenonStatus fail(const TenonContext *context, TenonStatus status, const char *format, ...) {
    if (!context || !TENON_HAS(context, TenonContext, message_bytes) || !context->message) return status;
    va_list values;
    va_start(values, format);
    vsnprintf(context->message, context->message_bytes, format, values);
    va_end(values);
    return status;
}

static double usable_memory_bytes(void) {
    struct rlimit addresses = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_AS, &addresses);
    const double physical = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return fmin(fmin(physical, (double)addresses.rlim_cur), cgroup_memory_bytes(""));
}

TenonRegistry *tenon_registry_create(void) {
    TenonRegistry *registry = calloc(1, sizeof *registry);
    if (!registry) return NULL;
    const double memory = usable_memory_bytes();
    registry->cache.limit = (size_t)(SHARE_FOR_PLANS * memory);
    registry->workspaces.limit = (size_t)(SHARE_FOR_WORKSPACE * memory);
    return registry;
}

void tenon_registry_destroy(TenonRegistry *registry) {
    if (!registry) return;
    tenon_forget(registry, NULL);
    stats_free(registry);
    workspaces_free(&registry->workspaces);
    for (struct library *library = registry->libraries, *next; library; library = next) {
        next = library->next;
        dlclose(library->handle);
        free(library);
    }
    free(registry);
}

/* What an operator's record lacks, or NULL. */
static const char *record_fault(const TenonOperator *op) {
    if (!op) return "is NULL";
    if (!TENON_HAS(op, TenonOperator, destroy)) return "has a size below that of ABI 1.0";
    if (!op->name) return "has no name";
    if (!op->infer || !op->create || !op->query || !op->run || !op->destroy) return "lacks one of its five functions";
    if ((op->input_count && !op->inputs) || (op->output_count && !op->outputs) || (op->attr_count && !op->attrs) ||
        (op->sample_count && !op->samples))
        return "counts inputs, outputs, attributes or samples at a NULL pointer";
    return NULL;
}

static TenonStatus check_table(const TenonPlugin *plugin, const char *path, const TenonContext *context) {
    if (!plugin)
        return fail(context, TENON_UNSUPPORTED, "%s does not support ABI version %d.%d", path, TENON_ABI_MAJOR,
                    TENON_ABI_MINOR);
    if (TENON_HAS(plugin, TenonPlugin, abi_major) && plugin->abi_major != TENON_ABI_MAJOR)
        return fail(context, TENON_UNSUPPORTED, "%s has the major ABI version %u; it must be %d", path,
                    plugin->abi_major, TENON_ABI_MAJOR);
    if (!TENON_HAS(plugin, TenonPlugin, operator_count))
        return fail(context, TENON_INVALID, "%s: the table has size %zu; it must be TENON_PLUGIN_SIZE", path,
                    plugin->size);
    if (!plugin->name || !plugin->version || (plugin->operator_count && !plugin->operators))
        return fail(context, TENON_INVALID, "%s: the table's name, version or operators are NULL", path);
    for (size_t i = 0; i < plugin->operator_count; i++) {
        const char *fault = record_fault(plugin->operators[i]);
        if (fault) return fail(context, TENON_INVALID, "%s: operator %zu %s", path, i, fault);
    }
    return TENON_OK;
}

/* Returns false if the registry has that plugin already. */
static bool append(TenonRegistry *registry, struct library *library) {
    registry_lock();
    _Atomic(struct library *) *link = &registry->libraries;
    while (*link && (*link)->plugin != library->plugin) link = &(*link)->next;
    const bool is_new = !*link;
    if (is_new) *link = library;
    _Atomic(struct route *) *last = &registry->routes;
    while (*last) last = &(*last)->next;
    for (size_t i = 0; is_new && i < library->plugin->operator_count; i++) {
        library->routes[i].op = library->plugin->operators[i];
        *last = &library->routes[i];
        last = &library->routes[i].next;
    }
    registry_unlock();
    return is_new;
}

static TenonStatus read_library(void *handle, const char *path, const TenonContext *context, struct library **library) {
    const TenonGetPlugin get_plugin = (TenonGetPlugin)dlsym(handle, "tenon_get_plugin");
    if (!get_plugin) return fail(context, TENON_INVALID, "%s is no plugin: it does not export tenon_get_plugin", path);
    const TenonPlugin *plugin = get_plugin(TENON_ABI_MAJOR, TENON_ABI_MINOR);
    const TenonStatus status = check_table(plugin, path, context);
    if (status != TENON_OK) return status;
    *library = calloc(1, sizeof **library + plugin->operator_count * sizeof(struct route));
    if (!*library) return fail(context, TENON_NO_MEMORY, "cannot allocate the record of %s", path);
    (*library)->handle = handle;
    (*library)->plugin = plugin;
    return TENON_OK;
}

TenonStatus tenon_registry_open(TenonRegistry *registry, const char *path, const TenonContext *context) {
    if (!path) path = default_plugin;
    if (!*path) return fail(context, TENON_INVALID, "cannot open a plugin: its path is empty");
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle) return fail(context, TENON_INVALID, "cannot open a plugin: %s", dlerror());
    struct library *library = NULL;
    const TenonStatus status = read_library(handle, path, context, &library);
    if (!library || !append(registry, library)) {
        free(library);
        dlclose(handle);
    }
    return status;
}

const TenonPlugin *tenon_registry_plugin(TenonRegistry *registry, size_t index) {
    const struct library *library = registry->libraries;
    for (; library && index > 0; index--) library = library->next;
    return library ? library->plugin : NULL;
}

struct route *route_find(struct route *route, const char *name, int32_t device_type) {
    for (; route; route = route->next)
        if (route->op->device_type == device_type && route->op->name[0] == name[0] &&
            strcmp(route->op->name, name) == 0)
            break;
    return route;
}

const TenonOperator *tenon_registry_find(TenonRegistry *registry, const char *name, int32_t device_type) {
    const struct route *route = route_find(registry->routes, name, device_type);
    return route ? route->op : NULL;
}
