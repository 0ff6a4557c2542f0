/* The kernel that ONNX Runtime makes for each node that the provider claimed. */
#ifndef TENON_ONNXRUNTIME_KERNEL_H
#define TENON_ONNXRUNTIME_KERNEL_H

#include "registry/hosts/onnxruntime/translate.h"

struct kernel_type {
    TenonRegistry *registry;
    const struct onnx_operator *op;
};

/* An OrtKernelCreateFunc, whose state is a struct kernel_type. */
OrtStatus *kernel_create(void *type, const OrtKernelInfo *info, OrtKernelImpl **created);

#endif
