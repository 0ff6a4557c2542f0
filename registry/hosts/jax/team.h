/* A blocking parallel-for on XLA's thread pool, which can only schedule a task and count its threads. */
#ifndef TENON_JAX_TEAM_H
#define TENON_JAX_TEAM_H

#include <stdbool.h>
#include <tenon/plugin.h>
#include <xla/ffi/api/c_api.h>

/* Sets the context's parallel_for, pool and concurrency for one call. Returns false if memory is short. */
bool team_begin(const XLA_FFI_CallFrame *frame, TenonContext *context);

void team_end(const TenonContext *context);

#endif
