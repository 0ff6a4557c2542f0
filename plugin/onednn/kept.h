/* Primitives that last from call to call, and the bindings that a worker runs them through. */
#ifndef TENON_ONEDNN_KEPT_H
#define TENON_ONEDNN_KEPT_H

#include "plugin/onednn/engine.h"
#include "plugin/onednn/scratch.h"

/* The primitives of one shape. */
enum { KEPT_PRIMITIVES = 3, MAX_SHAPE_WORDS = 32 };
struct kept {
    bool (*create)(struct kept *kept);
    int64_t shape[MAX_SHAPE_WORDS];
    dnnl_primitive_t primitives[KEPT_PRIMITIVES];
    bool lasts;
};

/* NULL if `create` fails, or with errno ENOMEM if memory is short. The first shapes that a process uses last: even from
 * oneDNN's own cache, each primitive takes 20 microseconds to get. */
struct kept *kept_acquire(bool (*create)(struct kept *kept), const void *shape, size_t bytes);
void kept_release(struct kept *kept);

/* What a scratch leaves for a primitive's scratchpad. */
size_t scratchpad_bytes(void);

/* Runs a primitive with the scratchpad of an open scratch. Fails only when memory is short. */
bool run_in_scratch(float *scratch, const_dnnl_primitive_t primitive, struct operands operands);

#endif
