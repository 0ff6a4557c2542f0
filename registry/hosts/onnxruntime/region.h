/* A fused node: a region of the model that runs as one call of `graph`. */
#ifndef TENON_ONNXRUNTIME_REGION_H
#define TENON_ONNXRUNTIME_REGION_H

#include "registry/hosts/onnxruntime/program.h"
#include "registry/hosts/onnxruntime/session.h"

/* Takes over the program, copies its constant weights, and adds the region to the session's pending ones. */
OrtStatus *region_create(struct session *session, struct program *program);

/* Frees a list of regions. */
void regions_free(struct region *first);

/* An OrtEp's Compile and ReleaseNodeComputeInfos. */
OrtStatus *regions_compile(OrtEp *base, const OrtGraph **graphs, const OrtNode **fused_nodes, size_t count,
                           OrtNodeComputeInfo **compiled, OrtNode **context_nodes);
void regions_release(OrtEp *base, OrtNodeComputeInfo **compiled, size_t count);

#endif
