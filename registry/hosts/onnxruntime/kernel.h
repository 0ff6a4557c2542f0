/* The kernel that ONNX Runtime makes for each single node that the provider claimed. */
#ifndef TENON_ONNXRUNTIME_KERNEL_H
#define TENON_ONNXRUNTIME_KERNEL_H

#include "registry/hosts/onnxruntime/model.h"
#include "registry/hosts/onnxruntime/translate.h"

/* Adds a kernel for each operator that can run as a call of its own. */
OrtStatus *kernels_register(OrtKernelRegistry *kernels);

/* The one of that ONNX type, or NULL. */
const struct onnx_operator *kernel_operator(const char *type);

/* Why a node that could run as a kernel is better off elsewhere, or NULL. */
const char *kernel_refusal(const struct onnx_operator *op, const struct vertex *vertex);

#endif
