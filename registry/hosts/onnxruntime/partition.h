/* Which nodes form regions.
 *
 * A run is thought of as stages 0, 1, 2...: in each the host runs some nodes, and then Tenon runs one region. Every
 * edge follows that order, so no path leaves a region and comes back, which would make ONNX Runtime drop all claims. */
#ifndef TENON_ONNXRUNTIME_PARTITION_H
#define TENON_ONNXRUNTIME_PARTITION_H

#include "registry/hosts/onnxruntime/model.h"

/* From `statement` and `is_heavy`, sets `inside` and `stage`. Returns the number of stages. */
int partition(struct model *model);

/* Sets `adds_rounding`. The stock provider runs f16 nodes in f32 and keeps f32 between them, but has to round what
 * it hands to Tenon, and Tenon what it hands back. */
void find_roundings(struct model *model);

#endif
