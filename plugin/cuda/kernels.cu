/* The kernels, each a loop of the grid over its elements. A failed launch shows in device_leave. */
#include "plugin/cuda/threads.h"

#include <cuda.h>
#include <cuda_runtime.h>

enum { BLOCK_THREADS = SQUARE * SQUARE_THREADS_Y };

/* Enough to fill any GPU several times over, and few enough that a closed gate costs microseconds. */
static unsigned blocks_for(int64_t count, int per_block) {
    return (unsigned)clamp64(ceil_div(count, per_block), 1, 8192);
}

DEVICE int64_t first_element(struct launch launch) {
    return launch.gate && !*launch.gate ? launch.count : (int64_t)blockIdx.x * BLOCK_THREADS + threadIdx.x;
}

static __global__ void copy_kernel(struct launch launch, const __grid_constant__ struct copy copy) {
    for (int64_t i = first_element(launch); i < launch.count; i += (int64_t)gridDim.x * BLOCK_THREADS)
        copy_element(&copy, i);
}

static __global__ void transpose_kernel(struct launch launch, const __grid_constant__ struct copy copy) {
    __shared__ struct square square;
    for (int64_t i = blockIdx.x; i < launch.count; i += gridDim.x) {
        move_square(&copy, i, &square, threadIdx.x, threadIdx.y, false);
        __syncthreads();
        move_square(&copy, i, &square, threadIdx.x, threadIdx.y, true);
        __syncthreads();
    }
}

template <enum step step>
static __global__ void unpool_kernel(struct launch launch, const __grid_constant__ struct unpool unpool) {
    for (int64_t i = first_element(launch); i < launch.count; i += (int64_t)gridDim.x * BLOCK_THREADS)
        unpool_element(&unpool, step, i);
}

void launch_copy(struct launch launch, const struct copy *copy) {
    copy_kernel<<<blocks_for(launch.count, BLOCK_THREADS), BLOCK_THREADS, 0, (cudaStream_t)launch.stream>>>(launch,
                                                                                                            *copy);
}

void launch_transpose(struct launch launch, const struct copy *copy) {
    const dim3 threads(SQUARE, SQUARE_THREADS_Y);
    transpose_kernel<<<blocks_for(launch.count, 1), threads, 0, (cudaStream_t)launch.stream>>>(launch, *copy);
}

void launch_unpool(struct launch launch, const struct unpool *unpool, enum step step) {
    /* In the order of enum step. */
    static void (*const kernels[])(struct launch, struct unpool) = {
        unpool_kernel<STEP_GATHER>, unpool_kernel<STEP_SPREAD>,       unpool_kernel<STEP_SCATTER>,
        unpool_kernel<STEP_VERIFY>, unpool_kernel<STEP_CLEAR_CLAIMS>, unpool_kernel<STEP_CLAIM>,
        unpool_kernel<STEP_SETTLE>};
    kernels[step]<<<blocks_for(launch.count, BLOCK_THREADS), BLOCK_THREADS, 0, (cudaStream_t)launch.stream>>>(launch,
                                                                                                              *unpool);
}

void launch_zero(void *stream, void *to, size_t bytes) {
    cudaMemsetAsync(to, 0, bytes, (cudaStream_t)stream);
}

/* cudaSetDevice cannot undo itself: a thread that has no context seems to be on device 0, and going back there would
 * make a context on it. The driver's stack of contexts can. Its functions come through the runtime, so that the plugin
 * also loads where there is no driver. */
template <typename Function> static Function driver_function(const char *name) {
    void *function = NULL;
    cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
    return (Function)function;
}
#define DRIVER(name) static const auto name##_ = driver_function<decltype(&name)>(#name)

const char *device_enter(int device) {
    DRIVER(cuDevicePrimaryCtxRetain);
    DRIVER(cuCtxPushCurrent);
    CUcontext context;
    if (!cuDevicePrimaryCtxRetain_ || !cuCtxPushCurrent_) return "there is no driver";
    if (cuDevicePrimaryCtxRetain_(&context, device) != CUDA_SUCCESS || cuCtxPushCurrent_(context) != CUDA_SUCCESS)
        return "the device's context cannot be entered";
    return NULL;
}

const char *device_leave(int device) {
    DRIVER(cuCtxPopCurrent);
    DRIVER(cuDevicePrimaryCtxRelease);
    const cudaError_t error = cudaGetLastError();
    CUcontext context;
    cuCtxPopCurrent_(&context);
    cuDevicePrimaryCtxRelease_(device);
    return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}
