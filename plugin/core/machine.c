#include "plugin/core/machine.h"

#include "plugin/kernels/isa.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#define COMMON_COSTS .fma = 0.5, .product = 120, .tile = 1500, .wake = 30e3, .hash_bytes = 8, .memory_bytes = 4
#define INTEL_CACHE .l3_bytes = 7, .spilled_bytes = 7, .follows_runs = true
#define AMD_CACHE .l3_bytes = 10, .spilled_bytes = 32, .near_l3 = true

#define ON_BASELINE "baseline", false, 4, COMMON_COSTS, .copy = 2, .transpose = 4
#define ON_AVX2 "avx2", true, 8, COMMON_COSTS, .copy = 3, .transpose = 5
#define ON_AVX512 "avx512", true, 16, COMMON_COSTS, .copy = 4, .transpose = 7

/* Fitted on Ice Lake. */
static const struct costs usual_costs[] = {
    [ISA_BASELINE] = {ON_BASELINE, INTEL_CACHE, .store = 1.5, .winograd = 2, .fft = 4},
    [ISA_AVX2] = {ON_AVX2, INTEL_CACHE, .store = 2, .winograd = 1.8, .fft = 3.5},
    [ISA_AVX512] = {ON_AVX512, INTEL_CACHE, .store = 3.5, .winograd = 2, .fft = 3},
};

/* Fitted on Zen 5. A nearer last cache, and adders beside the multipliers, both favour larger transforms. */
static const struct costs amd_costs[] = {
    [ISA_BASELINE] = {ON_BASELINE, AMD_CACHE, .store = 1.5, .winograd = 2, .fft = 4},
    [ISA_AVX2] = {ON_AVX2, AMD_CACHE, .store = 1.4, .winograd = 1.3, .fft = 2.5},
    [ISA_AVX512] = {ON_AVX512, AMD_CACHE, .store = 2.4, .winograd = 1.4, .fft = 2.2},
};

enum isa cpu_isa;
struct machine machine;

/* Each build of the kernels needs every feature that plugin/CMakeLists.txt lets the compiler use for it. */
static enum isa best_isa(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    unsigned eax, ebx, features, edx;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &features, &edx) && (features & bit_F16C);
    if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")))
        return ISA_BASELINE;
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? ISA_AVX512 : ISA_AVX2;
#else
    return ISA_BASELINE;
#endif
}

static bool is_amd(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* Arm's C library and some virtual machines report no sizes, or absurd ones. */
static double cache_bytes(int level, double least, double most) {
    return fmin(fmax((double)sysconf(level), least), most);
}

__attribute__((constructor)) static void read_machine(void) {
    cpu_isa = best_isa();
    const struct costs *rows = is_amd() ? amd_costs : usual_costs;
    const char *most = getenv("TENON_MAX_ISA");
    for (enum isa isa = ISA_BASELINE; most && isa < ISA_AVX512; isa++)
        if (isa < cpu_isa && strcasecmp(most, rows[isa].isa) == 0) cpu_isa = isa;
    machine = (struct machine){rows[cpu_isa], cache_bytes(_SC_LEVEL2_CACHE_SIZE, 512 << 10, 2 << 20),
                               cache_bytes(_SC_LEVEL3_CACHE_SIZE, 8 << 20, 40 << 20) / 2};
}
