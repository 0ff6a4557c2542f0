/* The plan cache. A plan is found by its key alone, so nothing here can make a result stale. Addresses and
 * ages only guess which plans will never be asked for again. When new weights arrive, of the plans of their kind:
 *   - one last used at the same addresses goes, since those weights were changed in place;
 *   - of those overdue (idle for twice their longest wait so far) only the latest few stay, since weights
 *     that are computed afresh leave no other sign of having changed.
 * A dropped plan leaves a ghost. If its key comes back the guess was wrong, as when two layers' temporary
 * weights share an address: the new plan inherits the wait, and no longer goes by address.
 *
 * A full cache keeps what it has, and new weights run without a plan. A model calls its layers in a circle, so
 * dropping the least recently used plan would drop each one just before its turn. Weights that are refused again and
 * again do take the place of plans that were idle all that while.
 *
 * A layer's plan is an entry that its layers keep in use. It is counted and shared, and goes with the last of them. */
#include "registry/lib/internal.h"

#include <stdlib.h>

enum { MAX_ENTRIES = 4096, MAX_OVERDUE = 3 };
enum { REFUSALS_BEFORE_EVICTING = 8 }; /* So at worst one call in this many packs weights in vain. */
enum { IDLE_SECONDS = 300, SWEEP_SECONDS = 10 };
#define NANOSECONDS(seconds) ((uint64_t)(seconds)*1000000000)

struct entry {
    struct entry *next; /* in its bucket, or in a list of those to destroy */
    const TenonOperator *op;
    TenonPlan *plan;
    enum hold hold;
    struct digest kind, key;
    uint64_t place;
    size_t bytes;                /* 0 until its first call has ended; in a layer's, the constants' size until then */
    uint64_t used, longest_wait; /* by the cache's clock */
    uint64_t used_at;            /* nanoseconds, to within a sweep */
    _Atomic uint64_t counted;    /* the answer key of the call after which `bytes` was counted, or 0 */
    int users;
    bool cached, revived;
    size_t input_count;
    const void *addresses[];
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `entry` is declared here. */
#define EACH_ENTRY(cache, entry)                                                                                       \
    for (size_t bucket = 0; bucket < CACHE_BUCKETS; bucket++)                                                          \
        for (struct entry *entry = (cache)->buckets[bucket], *following; (entry) && (following = (entry)->next, true); \
             (entry) = following)
/* NOLINTEND(bugprone-macro-parentheses) */

static bool same_digest(struct digest a, struct digest b) {
    return a.low == b.low && a.high == b.high;
}

static struct entry **link_to(struct cache *cache, struct digest key) {
    struct entry **link = &cache->buckets[key.low % CACHE_BUCKETS];
    while (*link && !same_digest((*link)->key, key)) link = &(*link)->next;
    return link;
}

static void bury_if_unused(struct entry *entry, struct entry **dead) {
    if (entry->cached || entry->users > 0) return;
    entry->next = *dead;
    *dead = entry;
}

static void drop(struct cache *cache, struct entry *entry, struct entry **dead) {
    *link_to(cache, entry->key) = entry->next;
    cache->count -= entry->hold != HOLD_FOR_LAYER;
    cache->bytes -= entry->bytes;
    entry->cached = false;
    bury_if_unused(entry, dead);
}

static void unlock_and_destroy(struct entry *dead) {
    registry_unlock();
    for (struct entry *next; dead; dead = next) {
        next = dead->next;
        dead->op->destroy(dead->op, dead->plan);
        free(dead);
    }
}

/* For when the limit falls, or layers take the room. The least recently used go first. */
static void trim(struct cache *cache, struct entry **dead) {
    while (cache->bytes > cache->limit) {
        struct entry *oldest = NULL;
        EACH_ENTRY (cache, entry)
            if (entry->hold != HOLD_FOR_LAYER && (!oldest || entry->used < oldest->used)) oldest = entry;
        if (!oldest) return;
        drop(cache, oldest, dead);
    }
}

/* ---- Plans that will not be asked for again ---- */

static bool is_overdue(const struct cache *cache, const struct entry *entry) {
    return cache->clock - entry->used >= 2 * entry->longest_wait;
}

static void drop_as_stale(struct cache *cache, struct entry *entry, struct entry **dead) {
    cache->ghosts[cache->ghost_count++ % CACHE_GHOSTS] = (struct ghost){entry->key.high, entry->used};
    drop(cache, entry, dead);
}

static void drop_stale(struct cache *cache, const struct held *fresh, struct entry **dead) {
    struct entry *overdue[MAX_OVERDUE] = {0}; /* the latest first */
    EACH_ENTRY (cache, entry) {
        if (!same_digest(entry->kind, fresh->kind)) continue;
        if (!entry->revived && entry->place == fresh->place) {
            drop_as_stale(cache, entry, dead);
        } else if (is_overdue(cache, entry)) {
            struct entry *spare = entry;
            for (int i = 0; i < MAX_OVERDUE && spare; i++) {
                struct entry *other = overdue[i];
                if (other && other->used > spare->used) continue;
                overdue[i] = spare;
                spare = other;
            }
            if (spare) drop_as_stale(cache, spare, dead);
        }
    }
}

void cache_sweep(struct cache *cache, uint64_t now) {
    if (now < cache->next_sweep) return;
    struct entry *dead = NULL;
    registry_lock();
    cache->next_sweep = now + NANOSECONDS(SWEEP_SECONDS);
    EACH_ENTRY (cache, entry)
        if (entry->hold == HOLD_WEIGHTS_TOO && now >= entry->used_at + NANOSECONDS(IDLE_SECONDS))
            drop(cache, entry, &dead);
    unlock_and_destroy(dead);
}

/* ---- Room ---- */

static bool has_room(const struct cache *cache, size_t bytes) {
    return cache->count < MAX_ENTRIES && cache->bytes + bytes <= cache->limit;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `refusal` is declared here. */
#define EACH_REFUSAL(cache, refusal)                                                                           \
    for (struct refusal *refusal = (cache)->refusals;                                                          \
         refusal < (cache)->refusals + CACHE_REFUSALS && refusal < (cache)->refusals + (cache)->refusal_count; \
         refusal++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Packs are made by the first run, so until a plan of this kind has outgrown the room only its copies are known. */
static size_t expected_bytes(struct cache *cache, const struct held *held) {
    EACH_REFUSAL (cache, refusal)
        if (refusal->kind == held->kind.high) return refusal->bytes;
    return sizeof(struct entry) + held->bytes;
}

static struct refusal *note_refusal(struct cache *cache, struct digest kind, uint64_t place, size_t bytes) {
    struct refusal *found = NULL;
    EACH_REFUSAL (cache, refusal) {
        if (refusal->kind != kind.high) continue;
        refusal->bytes = bytes;
        if (refusal->place == place) found = refusal;
    }
    if (!found) {
        found = &cache->refusals[cache->refusal_count++ % CACHE_REFUSALS];
        *found = (struct refusal){.kind = kind.high, .place = place, .bytes = bytes};
    }
    if (found->count++ == 0) found->since = cache->clock;
    return found;
}

static bool gives_way(const struct cache *cache, const struct entry *entry, const struct refusal *refusal) {
    return entry->hold != HOLD_FOR_LAYER && entry->used < refusal->since && is_overdue(cache, entry);
}

/* For weights that find no room: returns whether it is their turn to get some. */
static bool make_room(struct cache *cache, const struct held *held, size_t bytes, struct entry **dead) {
    cache->clock++;
    struct refusal *refusal = note_refusal(cache, held->kind, held->place, bytes);
    if (refusal->count < REFUSALS_BEFORE_EVICTING) return false;
    refusal->count = 0;
    size_t staying = 0;
    EACH_ENTRY (cache, entry)
        if (!gives_way(cache, entry, refusal)) staying += entry->bytes;
    if (staying + bytes > cache->limit) return false;
    EACH_ENTRY (cache, entry)
        if (!has_room(cache, bytes) && gives_way(cache, entry, refusal)) drop_as_stale(cache, entry, dead);
    return has_room(cache, bytes);
}

/* A full cache can serve only weights that it has. If it last saw none at these addresses, a hash would be wasted. */
static bool refuses_unread(struct cache *cache, const struct held *held) {
    struct entry *dead = NULL;
    registry_lock();
    const size_t bytes = expected_bytes(cache, held);
    bool refuses = !has_room(cache, bytes);
    if (refuses) {
        EACH_ENTRY (cache, entry) refuses = refuses && entry->place != held->place;
    }
    refuses = refuses && !make_room(cache, held, bytes, &dead);
    unlock_and_destroy(dead);
    return refuses;
}

static bool admits(struct cache *cache, const struct held *held, struct entry **dead) {
    if (held->hold == HOLD_FOR_LAYER) return true;
    drop_stale(cache, held, dead);
    const size_t bytes = expected_bytes(cache, held);
    return has_room(cache, bytes) || make_room(cache, held, bytes, dead);
}

/* ---- Leases ---- */

static void insert(struct cache *cache, struct entry *fresh) {
    fresh->used = cache->clock + 1;
    for (size_t i = 0; i < CACHE_GHOSTS && i < cache->ghost_count; i++) {
        if (cache->ghosts[i].key != fresh->key.high) continue;
        fresh->used = cache->ghosts[i].used;
        fresh->revived = true;
    }
    *link_to(cache, fresh->key) = fresh;
    fresh->cached = true;
    cache->count += fresh->hold != HOLD_FOR_LAYER;
    cache->bytes += fresh->bytes;
}

static void note_addresses(struct entry *entry, const struct held *held) {
    entry->place = held->place;
    for (size_t i = 0; i < entry->input_count; i++) entry->addresses[i] = held_address(held, i);
}

static struct lease use(struct cache *cache, const struct held *held) {
    struct entry *entry = *link_to(cache, held->key);
    if (!entry) return (struct lease){0};
    cache->clock++;
    if (cache->clock - entry->used > entry->longest_wait) entry->longest_wait = cache->clock - entry->used;
    entry->used = cache->clock;
    entry->used_at = cache->next_sweep;
    entry->users++;
    if (entry->place != held->place) note_addresses(entry, held);
    return (struct lease){entry, entry->plan, entry->key.low};
}

static TenonStatus create_plan(const struct held *held, const TenonContext *context, TenonPlan **plan) {
    TenonCall call = *held->call;
    TenonArg *inputs = malloc(call.input_count * sizeof *inputs);
    if (!inputs) return fail(context, TENON_NO_MEMORY, "%s: cannot allocate a plan's arguments", held->op->name);
    for (size_t i = 0; i < call.input_count; i++) {
        inputs[i] = call.inputs[i];
        if (held_has(held, i)) inputs[i].flags |= TENON_ARG_CONSTANT;
    }
    call.inputs = inputs;
    const TenonStatus status = held->op->create(held->op, &call, context, plan);
    free(inputs);
    return status;
}

static TenonStatus add_plan(struct cache *cache, const struct held *held, const TenonContext *context,
                            struct lease *lease) {
    const size_t input_count = held->hold == HOLD_FOR_LAYER ? 0 : held->call->input_count;
    struct entry *fresh = malloc(sizeof *fresh + input_count * sizeof(void *));
    if (!fresh) return fail(context, TENON_NO_MEMORY, "%s: cannot allocate a cache entry", held->op->name);
    *fresh = (struct entry){.op = held->op,
                            .hold = held->hold,
                            .kind = held->kind,
                            .key = held->key,
                            .bytes = held->hold == HOLD_FOR_LAYER ? held->bytes : 0,
                            .input_count = input_count};
    note_addresses(fresh, held);
    const TenonStatus status = create_plan(held, context, &fresh->plan);
    if (status != TENON_OK) {
        free(fresh);
        return status;
    }
    struct entry *dead = NULL;
    registry_lock();
    if (*link_to(cache, held->key)) dead = fresh; /* another thread was quicker */
    else insert(cache, fresh);
    *lease = use(cache, held);
    trim(cache, &dead);
    unlock_and_destroy(dead);
    return TENON_OK;
}

TenonStatus cache_acquire(struct cache *cache, struct held *held, const TenonContext *context, struct lease *lease) {
    *lease = (struct lease){0};
    if (held->hold == HOLD_WEIGHTS_TOO && refuses_unread(cache, held)) return TENON_OK;
    held_identify(held, context);
    struct entry *dead = NULL;
    registry_lock();
    *lease = use(cache, held);
    const bool adds = !lease->entry && admits(cache, held, &dead);
    unlock_and_destroy(dead);
    return adds ? add_plan(cache, held, context, lease) : TENON_OK;
}

bool cache_has_counted(const struct lease *lease, uint64_t key) {
    return key != 0 && lease->entry->counted == key;
}

bool cache_count(struct cache *cache, const struct lease *lease, uint64_t key, size_t plan_bytes) {
    struct entry *entry = lease->entry, *dead = NULL;
    const size_t bytes = sizeof *entry + plan_bytes;
    registry_lock();
    entry->counted = key;
    const bool grown = bytes > entry->bytes;
    if (grown && entry->cached) {
        cache->bytes += bytes - entry->bytes;
        entry->bytes = bytes;
        if (cache->bytes > cache->limit && entry->hold != HOLD_FOR_LAYER) {
            note_refusal(cache, entry->kind, entry->place, bytes);
            drop(cache, entry, &dead);
        }
        trim(cache, &dead);
    }
    unlock_and_destroy(dead);
    return grown;
}

void cache_release(struct cache *cache, const struct lease *lease) {
    struct entry *entry = lease->entry, *dead = NULL;
    registry_lock();
    /* A plan of no known size never ran. */
    if (entry->cached && entry->users == 1 && (entry->hold == HOLD_FOR_LAYER || entry->bytes == 0))
        drop(cache, entry, &dead);
    entry->users--;
    bury_if_unused(entry, &dead);
    unlock_and_destroy(dead);
}

/* ---- What hosts ask for ---- */

void tenon_forget(TenonRegistry *registry, const void *data) {
    struct entry *dead = NULL;
    registry_lock();
    EACH_ENTRY (&registry->cache, entry) {
        bool holds = !data && entry->hold != HOLD_FOR_LAYER;
        for (size_t i = 0; i < entry->input_count && !holds; i++) holds = entry->addresses[i] == data;
        if (holds) drop(&registry->cache, entry, &dead);
    }
    if (!data) registry->cache.refusal_count = 0;
    unlock_and_destroy(dead);
}

void tenon_forget_hashed(TenonRegistry *registry) {
    struct entry *dead = NULL;
    registry_lock();
    EACH_ENTRY (&registry->cache, entry)
        if (entry->hold == HOLD_WEIGHTS_TOO) drop(&registry->cache, entry, &dead);
    unlock_and_destroy(dead);
    workspaces_free(&registry->workspaces);
}

void tenon_set_cache_limit(TenonRegistry *registry, size_t bytes) {
    struct entry *dead = NULL;
    registry_lock();
    registry->cache.limit = bytes;
    trim(&registry->cache, &dead);
    unlock_and_destroy(dead);
}

size_t tenon_cache_bytes(TenonRegistry *registry) {
    cache_sweep(&registry->cache, clock_nanoseconds());
    registry_lock();
    const size_t bytes = registry->cache.bytes;
    registry_unlock();
    return bytes;
}
