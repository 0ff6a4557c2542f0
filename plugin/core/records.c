/* What a call allocates to work out its schedule, and the few such records that a plan keeps for calls like it. A call
 * takes a record out of its slot for as long as it uses it, so it may write to it and nobody needs a lock. */
#include "plugin/core/internal.h"

#include <stdlib.h>

struct allocation {
    struct allocation *next;
    size_t total; /* its bytes and those of all that follow */
    max_align_t data[];
};

struct record {
    uint64_t key;
    void *root;
    struct allocation *allocations; /* this struct is one of them */
};

void *call_allocate(struct call *call, size_t bytes) {
    struct call *owner = call->nesting.parent ? call->nesting.parent : call;
    struct allocation *allocation = calloc(1, sizeof *allocation + bytes);
    if (!allocation) {
        call_fail(call, TENON_NO_MEMORY, "cannot allocate %zu bytes for the record of a call", bytes);
        return NULL;
    }
    allocation->next = owner->allocations;
    allocation->total = sizeof *allocation + bytes + (allocation->next ? allocation->next->total : 0);
    owner->allocations = allocation;
    return allocation->data;
}

static void free_allocations(struct allocation *allocation) {
    for (struct allocation *next; allocation; allocation = next) {
        next = allocation->next;
        free(allocation);
    }
}

static void free_record(struct record *record) {
    if (record) free_allocations(record->allocations);
}

bool call_keep(struct call *call, uint64_t key, void *root) {
    if (!call->plan) return true;
    call->record = call_allocate(call, sizeof(struct record));
    if (call->record) *call->record = (struct record){key, root, NULL};
    return call->record;
}

void *call_resume(struct call *call, uint64_t key) {
    struct shelf *shelf = call->plan ? plan_shelf(call->plan) : NULL;
    for (int slot = 0; shelf && slot < KEPT_RECORDS; slot++) {
        struct record *record = shelf->keys[slot] == key ? atomic_exchange(&shelf->records[slot], NULL) : NULL;
        if (record && record->key == key) {
            call->record = record;
            call->allocations = record->allocations;
            return record->root;
        }
        free_record(record);
    }
    return NULL;
}

void release_memory(struct call *call) {
    if (!call->record || call->status != TENON_OK) {
        free_allocations(call->allocations);
        return;
    }
    struct shelf *shelf = plan_shelf(call->plan);
    for (size_t seen = shelf->largest; seen < call->allocations->total;)
        if (atomic_compare_exchange_weak(&shelf->largest, &seen, call->allocations->total)) break;
    unsigned slot = 0;
    while (slot < KEPT_RECORDS && shelf->records[slot]) slot++;
    if (slot == KEPT_RECORDS) slot = shelf->turn++ % KEPT_RECORDS;
    call->record->allocations = call->allocations;
    shelf->keys[slot] = call->record->key;
    free_record(atomic_exchange(&shelf->records[slot], call->record));
}

void shelf_clear(struct shelf *shelf) {
    for (int slot = 0; slot < KEPT_RECORDS; slot++) free_record(shelf->records[slot]);
}
