/* The CUDA plugin's launches as loops on the CPU, and the little of the runtime that the relay needs. Threads run last
 * to first, so that a result which leans on their order comes out wrong. */
#include "plugin/cuda/threads.h"
#include "plugin/kernels/vec_dtype.h"

#include <stdlib.h>

float half_to_float(enum dtype dtype, uint16_t bits) {
    return vec_from_bits(dtype, (uvec){bits})[0];
}

uint16_t float_to_half(enum dtype dtype, float value) {
    return (uint16_t)vec_to_bits(dtype, vec_splat(value))[0];
}

uint32_t atomicCAS(uint32_t *word, uint32_t expected, uint32_t value) {
    const uint32_t old = *word;
    if (old == expected) *word = value;
    return old;
}

uint32_t atomicMax(uint32_t *word, uint32_t value) {
    return atomicCAS(word, *word, value > *word ? value : *word);
}

static int64_t last_thread(struct launch launch) {
    return launch.gate && !*launch.gate ? -1 : launch.count - 1;
}

void launch_copy(struct launch launch, const struct copy *copy) {
    for (int64_t i = last_thread(launch); i >= 0; i--) copy_element(copy, i);
}

void launch_transpose(struct launch launch, const struct copy *copy) {
    struct square square;
    for (int64_t i = last_thread(launch); i >= 0; i--)
        for (int writes = 0; writes < 2; writes++)
            for (int thread = 0; thread < SQUARE * SQUARE_THREADS_Y; thread++)
                move_square(copy, i, &square, thread % SQUARE, thread / SQUARE, writes);
}

/* Claims go both ways in turn, since the largest must win whether it comes first or last. */
void launch_unpool(struct launch launch, const struct unpool *unpool, enum step step) {
    static bool forwards;
    forwards ^= step == STEP_CLAIM;
    for (int64_t i = last_thread(launch); i >= 0; i--)
        unpool_element(unpool, step, step == STEP_CLAIM && forwards ? launch.count - 1 - i : i);
}

void launch_zero(void *stream, void *to, size_t bytes) {
    (void)stream;
    memset(to, 0, bytes);
}

const char *device_enter(int device) {
    (void)device;
    return NULL;
}

const char *device_leave(int device) {
    (void)device;
    return NULL;
}

#pragma GCC visibility push(default)

int cudaMalloc(void **pointer, size_t bytes) {
    return (*pointer = malloc(bytes)) == NULL;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
    (void)kind;
    memcpy(to, from, bytes);
    return 0;
}

int cudaFree(void *pointer) {
    free(pointer);
    return 0;
}

#pragma GCC visibility pop
