/* A plan is its copies of the constant inputs and a list of their packed forms. The list only grows, so
 * readers need no lock. Nor do writers take one: a thread that held it while it waited on the host's pool
 * could be handed a task that wants it. Threads that race for one pack each build it, and one is kept. */
#include "plugin/core/internal.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct pack {
    struct pack *next;
    void *data;
    size_t key_bytes;
    char key[];
};

struct TenonPlan {
    _Atomic(struct pack *) packs;
    atomic_size_t bytes;
    struct shelf shelf;
    int count;
    struct view constants[];
};

/* Weights are streamed on every call, so large ones go on huge pages to spare the TLB. */
static void *allocate(struct call *call, size_t bytes) {
    const size_t huge_page = (size_t)2 << 20;
    void *data = NULL;
    if (posix_memalign(&data, bytes >= huge_page ? huge_page : 64, bytes + (bytes == 0)) != 0) {
        call_fail(call, TENON_NO_MEMORY, "cannot allocate %zu bytes for weights", bytes);
        return NULL;
    }
    if (bytes >= huge_page) madvise(data, bytes / huge_page * huge_page, MADV_HUGEPAGE);
    return data;
}

TenonPlan *plan_new(struct call *call) {
    const int count = (int)call->given->input_count;
    const size_t bytes = sizeof(TenonPlan) + count * sizeof(struct view);
    TenonPlan *plan = calloc(1, bytes);
    if (!plan) {
        call_fail(call, TENON_NO_MEMORY, "cannot allocate %zu bytes for a plan", bytes);
        return NULL;
    }
    plan->count = count;
    plan->bytes = bytes;
    for (int i = 0; i < count; i++) {
        if (!call->in[i].present || !(call->given->inputs[i].flags & TENON_ARG_CONSTANT)) continue;
        struct view *copy = &plan->constants[i];
        *copy = call->in[i];
        const size_t copy_bytes = view_set_dense(copy, false);
        copy->data = allocate(call, copy_bytes);
        if (!copy->data) {
            plan_free(plan);
            return NULL;
        }
        view_copy_bytes(copy, &call->in[i]);
        plan->bytes += copy_bytes;
    }
    return plan;
}

void plan_free(TenonPlan *plan) {
    if (!plan) return;
    for (struct pack *pack = plan->packs, *next; pack; pack = next) {
        next = pack->next;
        free(pack->data);
        free(pack);
    }
    for (int i = 0; i < plan->count; i++) free(plan->constants[i].data);
    shelf_clear(&plan->shelf);
    free(plan);
}

struct shelf *plan_shelf(TenonPlan *plan) {
    return &plan->shelf;
}

/* Records come and go, and a host counts on a size that never falls. So they count as the most that they can be. */
size_t plan_bytes(const TenonPlan *plan) {
    return plan ? plan->bytes + KEPT_RECORDS * plan->shelf.largest : 0;
}

const struct view *plan_constant(const TenonPlan *plan, int input) {
    return plan && input < plan->count && plan->constants[input].present ? &plan->constants[input] : NULL;
}

bool input_is_constant(const struct call *call, int input) {
    if (call->nesting.parent) return (size_t)input < call->given->input_count && call->nesting.constant[input];
    return plan_constant(call->plan, input) != NULL;
}

static const void *find_pack(const struct pack *pack, const void *key, size_t key_bytes) {
    for (; pack; pack = pack->next)
        if (pack->key_bytes == key_bytes && memcmp(pack->key, key, key_bytes) == 0) return pack->data;
    return NULL;
}

const void *plan_pack(struct call *call, const void *key, size_t key_bytes, size_t bytes,
                      void (*fill)(struct call *call, void *job, void *pack), void *job) {
    char nested_key[sizeof call->nesting.key + key_bytes];
    if (call->nesting.parent) {
        memcpy(mempcpy(nested_key, &call->nesting.key, sizeof call->nesting.key), key, key_bytes);
        key = nested_key;
        key_bytes = sizeof nested_key;
    }
    TenonPlan *plan = call->plan;
    struct pack *head = plan->packs;
    const void *found = find_pack(head, key, key_bytes);
    if (found) return found;

    struct pack *pack = malloc(sizeof *pack + key_bytes);
    if (!pack) {
        call_fail(call, TENON_NO_MEMORY, "cannot allocate the record of packed weights");
        return NULL;
    }
    pack->key_bytes = key_bytes;
    memcpy(pack->key, key, key_bytes);
    pack->data = allocate(call, bytes);
    if (pack->data) fill(call, job, pack->data);
    while (call->status == TENON_OK && !found) {
        pack->next = head;
        if (atomic_compare_exchange_strong(&plan->packs, &head, pack)) {
            plan->bytes += bytes;
            return pack->data;
        }
        found = find_pack(head, key, key_bytes);
    }
    free(pack->data);
    free(pack);
    return found;
}
