/* A blocking parallel-for on XLA's thread pool, which can only schedule a task and count its threads. */
#ifndef TENON_JAX_TEAM_H
#define TENON_JAX_TEAM_H

#include "registry/hosts/jax/xla_ffi.h"
#include "registry/lib/mailbox.h"

struct team {
    struct staff staff;
    const struct xla_frame *frame;
};

/* Sets the context's parallel_for, pool and concurrency for one call. */
void team_begin(struct team *team, const struct xla_frame *frame, TenonContext *context);

/* Gives XLA its threads back. */
void team_end(const struct team *team);

#endif
