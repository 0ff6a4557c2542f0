#include "plugin/ops/conv/recent.h"

#include <stdatomic.h>
#include <string.h>

enum { SETS = 64, WAYS = 4 };

static struct set {
    atomic_bool busy;
    unsigned turn;
    uint64_t hashes[WAYS];
    struct {
        struct plan_key key;
        char plan[MAX_PLAN_BYTES];
    } ways[WAYS];
} sets[SETS];

/* The shapes follow from the geometry. */
static int64_t *describe_view(const struct view *view, int64_t *word) {
    *word++ = view->present | view->add_to << 1 | view->dtype << 2 | view->block << 8;
    for (int d = 0; d < DIMS; d++) *word++ = view->stride[d];
    return word;
}

void describe_problem(const struct problem *p, int64_t workers, struct plan_key *key) {
    const struct geometry *g = &p->g;
    *key = (struct plan_key){0,
                             {workers, g->batch, g->groups, g->in_channels, g->out_channels, g->rank, g->padding_mode,
                              p->input_activation.kind, p->activation.kind,
                              g->transposed | p->constant << 1 | p->fixed_tiles << 2 | (p->load.call != NULL) << 3 |
                                  (p->finish.call != NULL) << 4 | p->integers.has_weight_zero_points << 5}};
    int64_t *word = key->words + 10;
    memcpy(word, g->axes, sizeof g->axes);
    word = (int64_t *)((char *)word + sizeof g->axes);
    word = describe_view(&p->weight, describe_view(&p->y, describe_view(&p->x, word)));
    if (p->residual.present) describe_view(&p->residual, word);
    for (size_t i = 0; i < COUNT_OF(key->words); i++)
        key->hash += ((uint64_t)key->words[i] + 1) * (0x9E3779B97F4A7C15U >> i % 13) * (2 * i + 1);
    key->hash ^= key->hash >> 31;
}

static struct set *take_set(const struct plan_key *key) {
    struct set *set = &sets[(key->hash >> 8) % SETS];
    return atomic_exchange_explicit(&set->busy, true, memory_order_acquire) ? NULL : set;
}

bool recall_plan(const struct plan_key *key, void *plan, size_t bytes) {
    struct set *set = take_set(key);
    if (!set) return false;
    bool found = false;
    for (int way = 0; way < WAYS && !found; way++) {
        found = set->hashes[way] == key->hash && memcmp(&set->ways[way].key, key, sizeof *key) == 0;
        if (found) memcpy(plan, set->ways[way].plan, bytes);
    }
    atomic_store_explicit(&set->busy, false, memory_order_release);
    return found;
}

void remember_plan(const struct plan_key *key, const void *plan, size_t bytes) {
    struct set *set = take_set(key);
    if (!set) return;
    const unsigned way = set->turn++ % WAYS;
    set->hashes[way] = key->hash;
    set->ways[way].key = *key;
    memcpy(set->ways[way].plan, plan, bytes);
    atomic_store_explicit(&set->busy, false, memory_order_release);
}
