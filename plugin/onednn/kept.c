#include "plugin/onednn/kept.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static _Atomic(struct kept *) table[256];

static void destroy(struct kept *kept) {
    for (int i = 0; i < KEPT_PRIMITIVES; i++) dnnl_primitive_destroy(kept->primitives[i]);
    free(kept);
}

struct kept *kept_acquire(bool (*create)(struct kept *kept), const void *shape, size_t bytes) {
    if (!heap_has_room(120 << 10)) return NULL;
    size_t slot = 0;
    for (struct kept *found; slot < COUNT_OF(table) && (found = table[slot]); slot++)
        if (found->create == create && memcmp(found->shape, shape, bytes) == 0) return found;
    struct kept *kept = calloc(1, sizeof *kept);
    if (!kept) return NULL;
    kept->create = create;
    memcpy(kept->shape, shape, bytes);
    if (!create(kept)) {
        destroy(kept);
        return NULL;
    }
    for (; slot < COUNT_OF(table); slot++) {
        struct kept *empty = NULL;
        kept->lasts = true;
        if (atomic_compare_exchange_strong(&table[slot], &empty, kept)) break;
        kept->lasts = false;
    }
    return kept;
}

void kept_release(struct kept *kept) {
    if (kept && !kept->lasts) destroy(kept);
}

/* How a scratch starts. */
struct worker {
    _Alignas(64) struct binding bindings[24];
    size_t next;
};

static struct worker *worker_at(const struct call *call, int number, int64_t at) {
    return (struct worker *)((float *)(call->scratch + number * call->worker_bytes) + at);
}

void onednn_open_scratch(const struct call *call, int64_t at) {
    for (int w = 0; w < call->workers; w++) memset(worker_at(call, w, at), 0, sizeof(struct worker));
}

void onednn_close_scratch(const struct call *call, int64_t at) {
    for (int w = 0; w < call->workers; w++) {
        struct worker *worker = worker_at(call, w, at);
        for (size_t i = 0; i < COUNT_OF(worker->bindings); i++) binding_release(&worker->bindings[i]);
    }
}

size_t scratchpad_bytes(void) {
    return ONEDNN_SCRATCH_FLOATS * sizeof(float) - sizeof(struct worker);
}

bool run_in_scratch(float *scratch, const_dnnl_primitive_t primitive, struct operands operands) {
    struct worker *worker = (struct worker *)scratch;
    size_t i = 0;
    while (i < COUNT_OF(worker->bindings) && worker->bindings[i].primitive != primitive) i++;
    if (i == COUNT_OF(worker->bindings)) i = worker->next++ % COUNT_OF(worker->bindings);
    operands.scratch = worker + 1;
    return binding_run(&worker->bindings[i], primitive, &operands);
}
