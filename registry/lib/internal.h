/* What the files of libtenon share. */
#ifndef TENON_REGISTRY_INTERNAL_H
#define TENON_REGISTRY_INTERNAL_H

#include "registry/lib/digest.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <tenon/registry.h>

/* ---- The registry (registry.c) ---- */

/* An operator of an open plugin, and the calls that it ran. */
struct route {
    _Atomic(struct route *) next; /* in the order tried */
    const TenonOperator *op;
    _Atomic uint64_t calls, nanoseconds;
};

enum { CACHE_BUCKETS = 512, CACHE_GHOSTS = 512, WORKSPACE_SLOTS = 64, ANSWER_SLOTS = 256, MAX_DECLINE_ROWS = 160 };

struct cache {
    struct entry *buckets[CACHE_BUCKETS];
    size_t count, bytes, limit;
    uint64_t clock; /* counts look-ups */
    struct ghost {
        uint64_t key, used;
    } ghosts[CACHE_GHOSTS]; /* plans lately dropped as stale */
    size_t ghost_count;
};

struct workspaces {
    _Atomic(struct workspace *) idle[WORKSPACE_SLOTS];
    atomic_size_t kept_bytes;
};

struct answers {
    struct {
        _Atomic uint64_t value, check;
    } slots[ANSWER_SLOTS];
};

/* The two lists only grow, so readers take no lock. */
struct TenonRegistry {
    _Atomic(struct library *) libraries;
    _Atomic(struct route *) routes;
    struct workspaces workspaces;
    struct answers answers;
    _Atomic uint64_t layer_count;
    struct cache cache;
    TenonStat declines[MAX_DECLINE_ROWS];
    size_t decline_count;
};

/* One lock guards every registry, so that fork can take it. No plugin or host code runs under it. */
void registry_lock(void);
void registry_unlock(void);

/* The first route for that name and device, starting at `route`; or NULL. */
struct route *route_find(struct route *route, const char *name, int32_t device_type);

/* Writes to the context's message buffer, if there is one, and returns `status`. */
__attribute__((format(printf, 3, 4))) TenonStatus fail(const TenonContext *context, TenonStatus status,
                                                       const char *format, ...);

/* ---- Which inputs a plan holds, and their identity (weights.c) ---- */

enum hold { HOLD_NOTHING, HOLD_CONSTANTS, HOLD_WEIGHTS_TOO };

struct held {
    const TenonOperator *op;
    const TenonCall *call;
    enum hold hold;
    struct digest kind; /* the operator, the inputs' metadata and the constants' addresses */
    struct digest key;  /* the kind and the other weights' contents */
};

/* Whether the call has constant inputs, and whether it has weights that are not constant. */
void held_survey(const struct held *held, bool *constants, bool *weights);

bool held_has(const struct held *held, size_t input);

/* The first element of an input that is held, and otherwise NULL. */
const void *held_address(const struct held *held, size_t input);

/* Sets `kind` and `key`. Returns false if an input is malformed, which is for the plugin to report. */
bool held_identify(struct held *held, const TenonContext *context);

/* ---- The plan cache (cache.c) ---- */

struct lease {
    struct entry *entry;
    TenonPlan *plan;
    bool created;
    uint64_t measured; /* the answer key of the last call after which the plan's bytes were counted, or 0 */
};

/* Finds or creates the plan, which lives at least until cache_release. */
TenonStatus cache_acquire(struct cache *cache, const struct held *held, const TenonContext *context,
                          struct lease *lease);

/* `needs` is NULL if the plan's query failed. */
void cache_release(struct cache *cache, const struct lease *lease, const TenonNeeds *needs);

/* ---- Answers of query (answers.c) ---- */

/* `plan_id` tells apart plans that hold different things. Returns 0 for a call that is not remembered. */
uint64_t answer_key(const TenonOperator *op, uint64_t plan_id, const TenonCall *call, const TenonContext *context);

/* Of the needs, only workspace_bytes and TENON_NEEDS_REUSE_WEIGHTS are kept. */
bool answer_recall(struct answers *answers, uint64_t key, TenonNeeds *needs);
void answer_keep(struct answers *answers, uint64_t key, const TenonNeeds *needs);

/* ---- Workspace (workspace.c) ---- */

/* Returns NULL if memory is short. */
void *workspace_take(struct workspaces *workspaces, size_t bytes);
void workspace_return(struct workspaces *workspaces, void *memory);
void workspaces_free(struct workspaces *workspaces);

/* ---- The default threads (threads.c) ---- */

uint64_t clock_nanoseconds(void);

/* ---- Statistics (stats.c) ---- */

void stats_count_decline(TenonRegistry *registry, const char *name, const char *reason);

#endif
