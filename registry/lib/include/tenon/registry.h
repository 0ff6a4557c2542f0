/* libtenon: the host's side of the plugin interface.
 *
 * A registry opens plugins, sends each call to the first one that takes it, and keeps the plans. Every
 * function but tenon_registry_destroy is thread-safe.
 *
 * A `context` may be NULL. Where it has no parallel_for, the call runs on the library's own threads, at
 * most `concurrency` of them (0: tenon_get_num_threads). Where it has no workspace, a CPU call gets one
 * from the library. */
#ifndef TENON_REGISTRY_H
#define TENON_REGISTRY_H

#include <tenon/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Plugins ---- */

typedef struct TenonRegistry TenonRegistry;

/* Returns an empty registry, or NULL if memory is short. */
TenonRegistry *tenon_registry_create(void);

/* Frees the cached plans and closes the plugins. Free its layers first. */
void tenon_registry_destroy(TenonRegistry *registry);

/* Opens a plugin, which is tried after those opened before it. A NULL path is the libtenon_cpu.so that
 * lies beside this library. */
TenonStatus tenon_registry_open(TenonRegistry *registry, const char *path, const TenonContext *context);

/* The plugins in the order opened; NULL past the last. */
const TenonPlugin *tenon_registry_plugin(TenonRegistry *registry, size_t index);

/* The first operator of that name for that DLDeviceType, or NULL. */
const TenonOperator *tenon_registry_find(TenonRegistry *registry, const char *name, int32_t device_type);

/* ---- Running an operator ---- */

/* As an operator's infer. The device is that of the first input. */
TenonStatus tenon_infer(TenonRegistry *registry, const char *name, const TenonCall *call, const TenonContext *context);

enum {
    /* The weights change between calls, as in training: neither hash nor cache them. */
    TENON_RUN_WEIGHTS_CHANGE = 1
};

/* Runs an operator, with `flags` from TENON_RUN_*. Weights are never stale: where packing them pays, the
 * cached plan is checked against a hash of their whole contents, and otherwise they are read in place.
 * TENON_ARG_CONSTANT skips the check. It promises that the memory of that input stays unchanged and
 * allocated until tenon_forget. */
TenonStatus tenon_run(TenonRegistry *registry, const char *name, const TenonCall *call, const TenonContext *context,
                      uint32_t flags);

/* Drops the cached plans that hold the input whose first element is at `data`; NULL drops them all. */
void tenon_forget(TenonRegistry *registry, const void *data);

/* Drops the cached plans that were found by a hash, which also go after five minutes unused, and idle workspace. */
void tenon_forget_hashed(TenonRegistry *registry);

/* Sets the most bytes that plans may hold: by default a quarter of the memory that the process may use. At the limit
 * the cached plans stay, and other weights are read in place or packed by each call. */
void tenon_set_cache_limit(TenonRegistry *registry, size_t bytes);

/* What the plans hold now, those of layers included. */
size_t tenon_cache_bytes(TenonRegistry *registry);

/* ---- The library's own threads, which all registries share ---- */

/* Sets how many a call uses, the caller included: at most 256. With 0 the default is worked out afresh. That is the
 * least of the CPUs in the process's affinity mask, OMP_NUM_THREADS and the quota of its control group. */
void tenon_set_num_threads(int64_t count);
int64_t tenon_get_num_threads(void);

/* The threads as a TenonParallelFor. `pool` is NULL, or points to an int64_t: the most threads to use.
 * Calls may be concurrent or nested, and may follow a fork. */
void tenon_parallel_for(void *pool, int64_t count, TenonTask task, void *closure);

/* ---- Layers: plans that the host owns ---- */

typedef struct TenonLayer TenonLayer;

/* Copies the inputs marked TENON_ARG_CONSTANT, which the host may then free. The other inputs may have
 * unknown dimensions. Layers with equal constants share one plan. It counts towards the cache's limit, but is never
 * refused or dropped. */
TenonStatus tenon_layer_create(TenonRegistry *registry, const char *name, const TenonCall *call,
                               const TenonContext *context, TenonLayer **layer);

/* Runs it, from any number of threads. Of the constant inputs only the shape and dtype are read. */
TenonStatus tenon_layer_run(TenonLayer *layer, const TenonCall *call, const TenonContext *context);

void tenon_layer_destroy(TenonLayer *layer);

/* ---- Statistics ---- */

typedef struct TenonStat {
    char name[48];    /* The operator. */
    char reason[208]; /* Empty for calls that ran; otherwise why these were declined. */
    uint64_t calls;
    uint64_t nanoseconds;
} TenonStat;

/* Copies up to `capacity` rows, and returns how many there are. */
size_t tenon_stats(TenonRegistry *registry, TenonStat *rows, size_t capacity);

/* As tenon_stats, of the first calls alone: an operator's very first, and those that made a plan or added to it. */
size_t tenon_first_call_stats(TenonRegistry *registry, TenonStat *rows, size_t capacity);

void tenon_reset_stats(TenonRegistry *registry);

/* Counts, and logs under TENON_VERBOSE=1, a call that the host declined before it reached a plugin. */
void tenon_note_declined(TenonRegistry *registry, const char *name, const char *reason);

/* The same for a choice that a host makes once, as for a session. It outlasts tenon_reset_stats until tenon_end_notes
 * is given the same `owner`, which is any address. */
void tenon_note_lasting(TenonRegistry *registry, const void *owner, const char *name, const char *reason);
void tenon_end_notes(TenonRegistry *registry, const void *owner);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
