/* What the files of libtenon share. */
#ifndef TENON_REGISTRY_INTERNAL_H
#define TENON_REGISTRY_INTERNAL_H

#include "registry/lib/clock.h"
#include "registry/lib/digest.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <tenon/registry.h>

/* ---- The registry (registry.c) ---- */

/* An operator of an open plugin, and the calls that it ran. */
struct route {
    _Atomic(struct route *) next; /* in the order tried */
    const TenonOperator *op;
    struct tally {
        _Atomic uint64_t calls, nanoseconds;
    } all, first;
    atomic_bool has_run;
};

enum { CACHE_BUCKETS = 512, CACHE_GHOSTS = 512, CACHE_REFUSALS = 1024 };
enum { WORKSPACE_SLOTS = 64, ANSWER_SLOTS = 256, MAX_DECLINE_ROWS = 160 };

struct cache {
    struct entry *buckets[CACHE_BUCKETS];
    size_t count; /* without the plans of layers */
    size_t bytes, limit;
    uint64_t clock;              /* counts look-ups */
    _Atomic uint64_t next_sweep; /* nanoseconds */
    struct ghost {
        uint64_t key, used;
    } ghosts[CACHE_GHOSTS]; /* plans lately dropped as stale */
    size_t ghost_count;
    struct refusal {
        uint64_t kind, place; /* as in struct held */
        size_t bytes;         /* what the plan is known to need at least */
        uint64_t since;       /* the clock at the first of `count` refusals */
        int count;
    } refusals[CACHE_REFUSALS]; /* weights that lately found no room */
    size_t refusal_count;
};

struct workspaces {
    _Atomic(struct workspace *) idle[WORKSPACE_SLOTS];
    atomic_size_t kept_bytes;
    size_t limit;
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
    struct cache cache;
    TenonStat declines[MAX_DECLINE_ROWS];
    size_t decline_count;
    struct kept_reason *kept_reasons;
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

/* HOLD_FOR_LAYER is of the constants alone, but goes by their contents, since the host may free them. */
enum hold { HOLD_NOTHING, HOLD_CONSTANTS, HOLD_WEIGHTS_TOO, HOLD_FOR_LAYER };

struct held {
    const TenonOperator *op;
    const TenonCall *call;
    enum hold hold;
    size_t bytes, hashed_bytes; /* of all that is held, and of the part that goes by its contents */
    struct digest kind;         /* the operator, the inputs' metadata and the addresses of the other part */
    uint64_t place;             /* the kind and all addresses */
    struct digest key;          /* the kind and the contents */
};

/* Whether the call has constant inputs, and whether it has weights that are not constant. */
void held_survey(const struct held *held, bool *constants, bool *weights);

bool held_has(const struct held *held, size_t input);

/* The first element of an input that is held, and otherwise NULL. */
const void *held_address(const struct held *held, size_t input);

/* Sets all but `key`. Returns false if an input is malformed, which is for the plugin to report. */
bool held_describe(struct held *held);

/* Sets `key`, by reading `hashed_bytes`. */
void held_identify(struct held *held, const TenonContext *context);

/* ---- The plan cache (cache.c) ---- */

struct lease {
    struct entry *entry; /* NULL if the cache has no room */
    TenonPlan *plan;
    uint64_t id; /* tells apart plans that hold different things */
};

/* Identifies the weights, and finds or creates their plan, which lives at least until cache_release.
 * A layer's plan always has room. */
TenonStatus cache_acquire(struct cache *cache, struct held *held, const TenonContext *context, struct lease *lease);
void cache_release(struct cache *cache, const struct lease *lease);

/* Whether the plan's bytes were last counted after a call with this answer key. */
bool cache_has_counted(const struct lease *lease, uint64_t key);

/* Notes what the plan holds after that call. Returns whether it has grown. */
bool cache_count(struct cache *cache, const struct lease *lease, uint64_t key, size_t plan_bytes);

/* Now and then, drops the plans found by hash that have long gone unused. */
void cache_sweep(struct cache *cache, uint64_t now);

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

/* Frees those that no call is using. */
void workspaces_free(struct workspaces *workspaces);

/* ---- Statistics (stats.c) ---- */

void stats_count_decline(TenonRegistry *registry, const char *name, const char *reason);
void stats_free(TenonRegistry *registry);

#endif
