/* Whether a region gains on the stock provider. */
#ifndef TENON_ONNXRUNTIME_WORTH_H
#define TENON_ONNXRUNTIME_WORTH_H

#include "registry/hosts/onnxruntime/model.h"

bool is_convolution(const struct vertex *vertex);

/* Why the stock provider is quicker at these nodes, or NULL. */
const char *why_stock_is_quicker(struct vertex *const *members, size_t count);

#endif
