/* The choice of nodes: regions for `graph`, and single nodes for kernels. */
#ifndef TENON_ONNXRUNTIME_CLAIM_H
#define TENON_ONNXRUNTIME_CLAIM_H

#include "registry/hosts/onnxruntime/session.h"

/* An OrtEp's GetCapability. ONNX Runtime calls it for each subgraph, and then for the model's own graph. */
OrtStatus *claim_nodes(OrtEp *base, const OrtGraph *graph, OrtEpGraphSupportInfo *support);

#endif
