/* Copying with a change of layout and dtype: the body of the convert operator, and the edge of other
 * operators' tiles. */
#ifndef TENON_TILE_COPY_H
#define TENON_TILE_COPY_H

#include "plugin/tile/copy_plan.h"

/* Copies between two strided views of one shape, on the calling thread. Their dtypes are equal, or each is
 * one of f64, f32, bf16 and f16; or `from` is i8 or u8 and `to` is one of those. */
void copy_view(const struct view *to, const struct view *from);

/* As copy_run, on the calling thread. */
void copy_here(struct copy *copy);

/* How many workers gain from sharing a job that is bound by moving this many bytes. */
static inline int64_t workers_for_bytes(int64_t bytes) {
    return max64(bytes >> 17, 1);
}

#endif
