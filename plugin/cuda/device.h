/* The work that the operators put on a stream. kernels.cu launches it; the tests also have a stand-in for the CPU. */
#ifndef TENON_CUDA_DEVICE_H
#define TENON_CUDA_DEVICE_H

#ifdef __cplusplus
extern "C" {
#endif

#include "plugin/tile/copy_plan.h"

enum { SQUARE = 32, SQUARE_THREADS_Y = 8 };

/* Words in the workspace, through which one kernel tells later ones whether they are needed. */
enum { FLAG_MISSED, FLAG_CONFLICT, FLAG_COUNT };

/* Views have 5 dimensions. */
struct unpool {
    struct view full, pooled, indices;
    bool channels_last;        /* the order in which threads take the pooled elements */
    int64_t limit, plane_step; /* of an index, and what each plane adds to one */
    int64_t kernel[3];
    int64_t *status, status_stride; /* may be NULL */
    uint32_t *flags, *claims;
    int64_t slots;
};

enum step { STEP_GATHER, STEP_SPREAD, STEP_SCATTER, STEP_VERIFY, STEP_CLEAR_CLAIMS, STEP_CLAIM, STEP_SETTLE };

struct launch {
    void *stream;
    int64_t count;        /* of elements, slots or squares */
    const uint32_t *gate; /* if not NULL, the kernel does nothing unless this word is set */
};

void launch_copy(struct launch launch, const struct copy *copy);
void launch_transpose(struct launch launch, const struct copy *copy);
void launch_unpool(struct launch launch, const struct unpool *unpool, enum step step);
void launch_zero(void *stream, void *to, size_t bytes);

/* Makes a device's primary context the calling thread's. Returns NULL, or why that failed. */
const char *device_enter(int device);

/* Gives the thread back the context that it had, if any. Returns NULL, or why something since device_enter failed. */
const char *device_leave(int device);

#ifdef __cplusplus
}
#endif
#endif
