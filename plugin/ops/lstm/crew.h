/* Many short parallel loops inside one of the host's. A step of an LSTM can take a microsecond, which is less than
 * some hosts need to wake their pool, so workers stay and each follows the same script of loops. One only ever waits
 * for workers that have started, so the host may start them late or one after the other. */
#ifndef TENON_LSTM_CREW_H
#define TENON_LSTM_CREW_H

#include "plugin/core/op.h"
#include "plugin/kernels/lstm_gates.h"

/* One that has only its `scratch` set works alone. */
struct worker {
    void *scratch;
    struct crew *crew;
    int index;
    int64_t tiles; /* in all of its loops so far */
};

/* Runs `script` on each worker. Outside its loops it must write nothing shared, and read nothing that they write. */
void crew_run(const struct call *call, void (*script)(struct worker *worker, void *job), void *job);

/* Rows by columns, cut into patches of at most `height` by `width`. */
struct grid {
    int64_t rows, columns, height, width;
    bool backwards; /* Sweep each worker's range from its end. Alternating starts on what is still in the cache. */
};

static inline struct grid grid_of_columns(int64_t columns, int64_t width) {
    return (struct grid){.rows = 1, .columns = columns, .height = 1, .width = width};
}

/* How many workers share its loops. */
int crew_size(const struct worker *worker);

typedef void (*patch_fn)(const void *loop, const struct patch *patch, void *scratch);

/* Calls fn on every patch, and returns when all are finished. Each worker starts on its own range of columns, the
 * same for every grid like this one, so that it finds its weights in its own cache. */
void crew_for(struct worker *worker, struct grid grid, patch_fn fn, const void *loop);

#endif
