/* XXH3 with 128 bits. digest.c is built for each instruction set, and all give the same value. */
#ifndef TENON_DIGEST_H
#define TENON_DIGEST_H

#include <stddef.h>
#include <stdint.h>

struct digest {
    uint64_t low, high;
};

struct digest digest_baseline(const void *data, size_t bytes);
struct digest digest_avx2(const void *data, size_t bytes);
struct digest digest_avx512(const void *data, size_t bytes);

static inline struct digest digest_of(const void *data, size_t bytes) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return digest_avx512(data, bytes);
    if (__builtin_cpu_supports("avx2")) return digest_avx2(data, bytes);
#endif
    return digest_baseline(data, bytes);
}

#endif
