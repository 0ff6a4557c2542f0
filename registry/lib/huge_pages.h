/* For the adapters whose host gives an operator freshly allocated outputs. */
#ifndef TENON_HUGE_PAGES_H
#define TENON_HUGE_PAGES_H

#include <dlpack/dlpack.h>
#include <sys/mman.h>
#include <unistd.h>

/* Twice a huge page, so that wherever an output lies it covers one. */
enum { LARGE_BYTES = 4 << 20 };

/* The first touch of a large output, 4 KB at a time, costs more than most operators do. */
static inline void ask_for_huge_pages(const DLTensor *tensor) {
    size_t bytes = tensor->dtype.bits / 8;
    for (int d = 0; d < tensor->ndim; d++) bytes *= (size_t)tensor->shape[d];
    if (bytes < LARGE_BYTES || tensor->device.device_type != kDLCPU) return;
    const size_t before = (uintptr_t)tensor->data % (size_t)getpagesize();
    (void)madvise((char *)tensor->data - before, before + bytes, MADV_HUGEPAGE);
}

#endif
