#include "plugin/ops/lstm/crew.h"

#include <sched.h>
#include <stdatomic.h>

/* Tiles are numbered on through all the loops of a script, so that counters only rise and are never reset. */
struct counter {
    _Alignas(128) _Atomic int64_t value;
};

struct crew {
    struct counter done;
    struct counter *claimed; /* for each worker's range: the first tile that is not */
    int workers;
    void (*script)(struct worker *worker, void *job);
    void *job;
};

struct sweep {
    struct grid grid;
    int64_t start, count, row_tiles;
    patch_fn fn;
    const void *loop;
};

static void follow_script(void *closure, int64_t index, void *scratch) {
    struct crew *crew = closure;
    struct worker worker = {.scratch = scratch, .crew = crew->workers > 1 ? crew : NULL, .index = (int)index};
    crew->script(&worker, crew->job);
}

void crew_run(const struct call *call, void (*script)(struct worker *worker, void *job), void *job) {
    struct counter claimed[call->workers];
    for (int w = 0; w < call->workers; w++) atomic_init(&claimed[w].value, 0);
    struct crew crew = {.claimed = claimed, .workers = call->workers, .script = script, .job = job};
    call_parallel(call, call->workers, follow_script, &crew);
}

int crew_size(const struct worker *worker) {
    return worker->crew ? worker->crew->workers : 1;
}

static void run_tile(const struct sweep *s, int64_t tile, void *scratch) {
    struct patch patch = {.rows = s->grid.rows, .first = tile * s->grid.width};
    if (s->row_tiles > 1) {
        const int64_t place = tile % s->row_tiles;
        patch.row = s->grid.rows * place / s->row_tiles;
        patch.rows = s->grid.rows * (place + 1) / s->row_tiles - patch.row;
        patch.first = tile / s->row_tiles * s->grid.width;
    }
    patch.end = min64(patch.first + s->grid.width, s->grid.columns);
    s->fn(s->loop, &patch, scratch);
}

/* Claims half of what is left of one worker's range until nothing is, and counts what it ran as done. Returns whether
 * others had claimed all of its tiles. */
static bool drain(const struct worker *worker, const struct sweep *s, int owner) {
    struct crew *crew = worker->crew;
    const int64_t first = ceil_div(s->count * owner, crew->workers);
    const int64_t end = ceil_div(s->count * (owner + 1), crew->workers);
    if (first == end) return false;
    _Atomic int64_t *claimed = &crew->claimed[owner].value;
    int64_t ran = 0;
    for (;;) {
        int64_t seen = atomic_load_explicit(claimed, memory_order_relaxed);
        const int64_t from = max64(seen - s->start, first), to = from + (end - from + 1) / 2;
        if (from >= end) break;
        if (!atomic_compare_exchange_weak_explicit(claimed, &seen, s->start + to, memory_order_relaxed,
                                                   memory_order_relaxed))
            continue;
        for (int64_t tile = from; tile < to; tile++)
            run_tile(s, s->grid.backwards ? first + end - 1 - tile : tile, worker->scratch);
        ran += to - from;
    }
    if (ran) atomic_fetch_add_explicit(&crew->done.value, ran, memory_order_release);
    return ran == 0;
}

static bool is_done(const struct worker *worker) {
    return atomic_load_explicit(&worker->crew->done.value, memory_order_acquire) >= worker->tiles;
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

void crew_for(struct worker *worker, struct grid grid, patch_fn fn, const void *loop) {
    /* A wait of microseconds suggests that somebody has too much to do, and a longer one more threads than cores. */
    enum { SPINS_BEFORE_HELPING = 128, SPINS_BEFORE_YIELDING = 2048 };
    const int64_t row_tiles = ceil_div(grid.rows, grid.height), count = row_tiles * ceil_div(grid.columns, grid.width);
    const struct sweep sweep = {grid, worker->tiles, count, row_tiles, fn, loop};
    if (!worker->crew) {
        for (int64_t tile = 0; tile < count; tile++)
            run_tile(&sweep, grid.backwards ? count - 1 - tile : tile, worker->scratch);
        return;
    }
    const int workers = worker->crew->workers;
    worker->tiles += count;
    /* Whoever runs tiles of one range goes on to the next, so every range is reached even if its owner never starts.
     * With all at work, each reads two counters. Reading everybody's would cost more than a short step. */
    int turn = 0;
    while (turn < workers && !is_done(worker))
        if (drain(worker, &sweep, (worker->index + turn++) % workers)) break;
    for (int64_t spins = 0; !is_done(worker); spins++) {
        if (spins >= SPINS_BEFORE_HELPING && turn < workers) drain(worker, &sweep, (worker->index + turn++) % workers);
        else if (spins < SPINS_BEFORE_YIELDING) relax();
        else sched_yield();
    }
}
