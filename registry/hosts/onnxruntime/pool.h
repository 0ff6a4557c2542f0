/* A session's threads, lent to Tenon's calls. */
#ifndef TENON_ONNXRUNTIME_POOL_H
#define TENON_ONNXRUNTIME_POOL_H

#include "registry/hosts/onnxruntime/node.h"

#include <stdatomic.h>

/* All zero before the session's first run. */
struct pool {
    _Atomic int64_t threads;                   /* the most that a census has found, the caller included */
    _Atomic int64_t first_census, next_census; /* nanoseconds */
};

enum { MESSAGE_BYTES = 512 };

/* The context for calls within one node's run. */
TenonContext pool_context(struct pool *pool, OrtKernelContext *host, char message[MESSAGE_BYTES]);

#endif
