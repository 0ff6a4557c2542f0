/* The plan cache. A plan is found by its key alone, so nothing here can make a result stale. Addresses and
 * ages only guess which plans will never be asked for again. When new weights arrive, of the plans of their kind:
 *   - one last used at the same addresses goes, since those weights were changed in place;
 *   - of those overdue (idle for twice their longest wait so far) only the latest few stay, since weights
 *     that are computed afresh leave no other sign of having changed.
 * A dropped plan leaves a ghost. If its key comes back the guess was wrong, as when two layers' temporary
 * weights share an address: the new plan inherits the wait, and no longer goes by address. */
#include "registry/lib/internal.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_ENTRIES = 4096, MAX_OVERDUE = 3 };

struct entry {
    struct entry *next; /* in its bucket, or in a list of those to destroy */
    const TenonOperator *op;
    TenonPlan *plan;
    struct digest kind, key;
    size_t bytes;                /* 0 until its first call has ended */
    uint64_t used, longest_wait; /* by the cache's clock */
    uint64_t measured;           /* as in struct lease */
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
    cache->count--;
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

static void trim(struct cache *cache, struct entry **dead) {
    while (cache->bytes > cache->limit || cache->count > MAX_ENTRIES) {
        struct entry *oldest = NULL;
        EACH_ENTRY (cache, entry)
            if (!oldest || entry->used < oldest->used) oldest = entry;
        if (!oldest) return;
        drop(cache, oldest, dead);
    }
}

static void drop_as_stale(struct cache *cache, struct entry *entry, struct entry **dead) {
    cache->ghosts[cache->ghost_count++ % CACHE_GHOSTS] = (struct ghost){entry->key.high, entry->used};
    drop(cache, entry, dead);
}

static void drop_stale(struct cache *cache, const struct entry *fresh, struct entry **dead) {
    struct entry *overdue[MAX_OVERDUE] = {0}; /* the latest first */
    EACH_ENTRY (cache, entry) {
        if (!same_digest(entry->kind, fresh->kind)) continue;
        if (!entry->revived && memcmp(entry->addresses, fresh->addresses, entry->input_count * sizeof(void *)) == 0) {
            drop_as_stale(cache, entry, dead);
        } else if (cache->clock - entry->used >= 2 * entry->longest_wait) {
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

static void insert(struct cache *cache, struct entry *fresh, struct entry **dead) {
    fresh->used = cache->clock + 1;
    for (size_t i = 0; i < CACHE_GHOSTS && i < cache->ghost_count; i++) {
        if (cache->ghosts[i].key != fresh->key.high) continue;
        fresh->used = cache->ghosts[i].used;
        fresh->revived = true;
    }
    drop_stale(cache, fresh, dead);
    *link_to(cache, fresh->key) = fresh;
    fresh->cached = true;
    cache->count++;
}

static void note_addresses(struct entry *entry, const struct held *held) {
    for (size_t i = 0; i < entry->input_count; i++) entry->addresses[i] = held_address(held, i);
}

static struct lease use(struct cache *cache, const struct held *held) {
    struct entry *entry = *link_to(cache, held->key);
    if (!entry) return (struct lease){0};
    cache->clock++;
    if (cache->clock - entry->used > entry->longest_wait) entry->longest_wait = cache->clock - entry->used;
    entry->used = cache->clock;
    entry->users++;
    if (held->hold == HOLD_WEIGHTS_TOO) note_addresses(entry, held);
    return (struct lease){entry, entry->plan, entry->bytes == 0, entry->measured};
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

TenonStatus cache_acquire(struct cache *cache, const struct held *held, const TenonContext *context,
                          struct lease *lease) {
    registry_lock();
    *lease = use(cache, held);
    registry_unlock();
    if (lease->entry) return TENON_OK;

    struct entry *fresh = malloc(sizeof *fresh + held->call->input_count * sizeof(void *));
    if (!fresh) return fail(context, TENON_NO_MEMORY, "%s: cannot allocate a cache entry", held->op->name);
    *fresh =
        (struct entry){.op = held->op, .kind = held->kind, .key = held->key, .input_count = held->call->input_count};
    note_addresses(fresh, held);
    const TenonStatus status = create_plan(held, context, &fresh->plan);
    if (status != TENON_OK) {
        free(fresh);
        return status;
    }
    struct entry *dead = NULL;
    registry_lock();
    if (*link_to(cache, held->key)) dead = fresh; /* another thread was quicker */
    else insert(cache, fresh, &dead);
    *lease = use(cache, held);
    unlock_and_destroy(dead);
    return TENON_OK;
}

void cache_release(struct cache *cache, const struct lease *lease, const TenonNeeds *needs) {
    struct entry *entry = lease->entry;
    const size_t bytes = needs ? sizeof *entry + needs->plan_bytes : 0;
    struct entry *dead = NULL;
    registry_lock();
    entry->measured = lease->measured;
    if (entry->cached && bytes > entry->bytes) {
        cache->bytes += bytes - entry->bytes;
        entry->bytes = bytes;
    }
    /* A plan that can never fit must not push the others out first. One of no known size never ran. */
    if (entry->cached && (entry->bytes > cache->limit || entry->bytes == 0)) drop(cache, entry, &dead);
    entry->users--;
    bury_if_unused(entry, &dead);
    trim(cache, &dead);
    unlock_and_destroy(dead);
}

void tenon_forget(TenonRegistry *registry, const void *data) {
    struct entry *dead = NULL;
    registry_lock();
    EACH_ENTRY (&registry->cache, entry) {
        bool holds = !data;
        for (size_t i = 0; i < entry->input_count && !holds; i++) holds = entry->addresses[i] == data;
        if (holds) drop(&registry->cache, entry, &dead);
    }
    unlock_and_destroy(dead);
}

void tenon_set_cache_limit(TenonRegistry *registry, size_t bytes) {
    struct entry *dead = NULL;
    registry_lock();
    registry->cache.limit = bytes;
    trim(&registry->cache, &dead);
    unlock_and_destroy(dead);
}

size_t tenon_cache_bytes(TenonRegistry *registry) {
    registry_lock();
    const size_t bytes = registry->cache.bytes;
    registry_unlock();
    return bytes;
}
