/* The provider of one session. */
#ifndef TENON_ONNXRUNTIME_SESSION_H
#define TENON_ONNXRUNTIME_SESSION_H

#include "registry/hosts/onnxruntime/pool.h"

#define PROVIDER_NAME "TenonExecutionProvider"

struct session {
    OrtEp base;
    TenonRegistry *registry;
    const OrtKernelRegistry *kernels;
    struct pool pool;

    bool strict;            /* The stock provider may run nothing, so whatever Tenon can run is claimed. */
    bool fuse;              /* The attribute of `graph`. */
    const char *no_regions; /* Why this session can have none, or NULL. */
    bool nested_regions;    /* Whether they may lie inside an If or a Loop. */

    struct region *pending;           /* claimed in the latest graph, and not yet compiled */
    size_t node_count, claimed_count; /* in the graphs so far; the model's own comes last */
};

#endif
