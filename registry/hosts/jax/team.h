/* A blocking parallel-for on XLA's thread pool, which can only schedule a task and count its threads. */
#ifndef TENON_JAX_TEAM_H
#define TENON_JAX_TEAM_H

#include "registry/hosts/jax/xla_ffi.h"

#include <stdbool.h>
#include <tenon/plugin.h>

/* Sets the context's parallel_for, pool and concurrency for one call. Returns false if memory is short. */
bool team_begin(const struct xla_frame *frame, TenonContext *context);

void team_end(const TenonContext *context);

#endif
