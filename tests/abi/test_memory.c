/* Each allocation fails in turn, and memory stays flat. This program replaces malloc, for every library in it. */
#include "tests/abi/fixture.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <stdatomic.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name) */
void *__libc_memalign(size_t alignment, size_t bytes);
void *__libc_calloc(size_t count, size_t bytes);
void *__libc_realloc(void *block, size_t bytes);
void __libc_free(void *block);

static atomic_long live_blocks, live_bytes;
static atomic_long countdown;          /* the allocation that brings it to 0 fails */
static atomic_long ceiling = LONG_MAX; /* and so does any that takes live_bytes past this */

/* oneDNN cannot survive the failure of any one allocation, only a shortage, which the plugin sees first. */
static bool is_onednn(const void *caller) {
    Dl_info library;
    return dladdr(caller, &library) && (strstr(library.dli_fname, "dnnl") || strstr(library.dli_fname, "libstdc++"));
}

static bool fails(size_t bytes, const void *caller) {
    if ((long)bytes <= ceiling - live_bytes && (countdown <= 0 || is_onednn(caller) || --countdown > 0)) return false;
    errno = ENOMEM;
    return true;
}

#define UNLESS_IT_FAILS(bytes, allocation) (fails(bytes, __builtin_return_address(0)) ? NULL : count(allocation, 1))

static void *count(void *block, long sign) {
    live_blocks += block ? sign : 0;
    live_bytes += sign * (long)malloc_usable_size(block);
    return block;
}

#pragma GCC visibility push(default)
void *memalign(size_t alignment, size_t bytes) {
    return UNLESS_IT_FAILS(bytes, __libc_memalign(alignment, bytes));
}

void *aligned_alloc(size_t alignment, size_t bytes) {
    return UNLESS_IT_FAILS(bytes, __libc_memalign(alignment, bytes));
}

int posix_memalign(void **block, size_t alignment, size_t bytes) {
    return (*block = UNLESS_IT_FAILS(bytes, __libc_memalign(alignment, bytes))) ? 0 : ENOMEM;
}

void *malloc(size_t bytes) {
    return UNLESS_IT_FAILS(bytes, __libc_memalign(16, bytes));
}

void *calloc(size_t items, size_t bytes) {
    return UNLESS_IT_FAILS(items * bytes, __libc_calloc(items, bytes));
}

void *realloc(void *block, size_t bytes) {
    return UNLESS_IT_FAILS(bytes, __libc_realloc(count(block, -1), bytes));
}

void free(void *block) {
    __libc_free(count(block, -1));
}
#pragma GCC visibility pop
/* NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name) */

static TenonStatus run_as_layer(TenonRegistry *registry, struct problem *problem) {
    EACH_TENSOR (problem, i) {
        if (is_output_index(i)) problem_reset(problem, i, 0xFF);
    }
    TenonLayer *layer;
    TenonStatus status = tenon_layer_create(registry, problem->op->name, &problem->call, &problem->context, &layer);
    if (status == TENON_OK) status = tenon_layer_run(layer, &problem->call, &problem->context);
    tenon_layer_destroy(layer);
    return status;
}

/* Returns how many allocations the call has. */
static long fail_each_allocation(const TenonPlugin *plugin, const char *text, bool constant,
                                 TenonStatus (*run)(TenonRegistry *, struct problem *)) {
    struct problem *problem = problem_in(plugin, text, (struct problem_memory){0});
    struct problem *expected = problem_in(plugin, text, (struct problem_memory){0});
    struct problem *untouched = problem_in(plugin, text, (struct problem_memory){0});
    problem->context.concurrency = 1; /* a new thread's own state would pass for a leak */
    expected->context.concurrency = 1;
    if (constant) problem_mark_weights(problem), problem_mark_weights(expected);
    TenonRegistry *registry = registry_with(NULL);
    REQUIRE(run(registry, expected) == TENON_OK);
    tenon_registry_destroy(registry);
    long nth = 0;
    for (bool reached = true; reached;) {
        const long before = live_blocks;
        registry = registry_with(NULL);
        problem->message[0] = '\0';
        countdown = ++nth;
        const TenonStatus status = run(registry, problem);
        reached = atomic_exchange(&countdown, 0) <= 0;
        bool right = status == TENON_OK || (status == TENON_NO_MEMORY && reached && problem->message[0]);
        right = right && outputs_agree(problem, status == TENON_OK ? expected : untouched, true);
        right = right && run(registry, problem) == TENON_OK && outputs_agree(problem, expected, true);
        tenon_registry_destroy(registry);
        const long leaked = live_blocks - before;
        if (!right || leaked > 0)
            printf("\n    %s\n    allocation %ld: status %d, %ld leaked: %s\n", text, nth, status, leaked,
                   problem->message);
        CU_ASSERT(right && leaked <= 0);
    }
    problem_delete(problem);
    problem_delete(expected);
    problem_delete(untouched);
    return nth - 1;
}

static void a_failed_allocation_is_an_error_and_no_more(void) {
    TenonRegistry *registry = registry_with(NULL);
    const TenonPlugin *plugin = tenon_registry_plugin(registry, 0);
    const char *text;
    long failures = 0;
    EACH_SAMPLE (plugin, text) {
        failures += fail_each_allocation(plugin, text, false, problem_run);
        failures += fail_each_allocation(plugin, text, true, sample % 2 ? run_as_layer : problem_run);
    }
    printf("%ld failures ... ", failures);
    CU_ASSERT(failures > 100);
    tenon_registry_destroy(registry);
}

/* Room for nothing, and then for a little more each time. The second sweep finds oneDNN's primitives made. */
static void a_shortage_is_an_error_inside_onednn_too(void) {
    TenonRegistry *registry = registry_with(NULL);
    const char *text;
    EACH_SAMPLE (tenon_registry_plugin(registry, 0), text) {
        struct problem *problem = problem_new(registry, text, 0), *untouched = problem_new(registry, text, 0);
        for (int sweep = 0; sweep < 2; sweep++) {
            TenonStatus status = TENON_NO_MEMORY;
            for (long room = 0; status == TENON_NO_MEMORY; room += room / 8 + 256) {
                ceiling = live_bytes + room;
                status = problem_run(registry, problem);
                ceiling = LONG_MAX;
                CU_ASSERT(status == TENON_OK || (status == TENON_NO_MEMORY && outputs_agree(problem, untouched, true)));
            }
        }
        problem_delete(problem);
        problem_delete(untouched);
    }
    tenon_registry_destroy(registry);
}

static void opening_survives_a_failed_allocation(void) {
    tenon_registry_destroy(registry_with(NULL));
    for (long nth = 1, reached = true; reached; nth++) {
        countdown = nth;
        TenonRegistry *registry = tenon_registry_create();
        const bool opened = registry && tenon_registry_open(registry, NULL, NULL) == TENON_OK;
        reached = atomic_exchange(&countdown, 0) <= 0;
        CU_ASSERT(opened || reached);
        CU_ASSERT(!registry ||
                  (tenon_registry_open(registry, NULL, NULL) == TENON_OK && tenon_registry_plugin(registry, 0)));
        tenon_registry_destroy(registry);
    }
}

static long resident_bytes(void) {
    char text[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    REQUIRE(file && fgets(text, sizeof text, file));
    fclose(file);
    return strtol(text + strcspn(text, " "), NULL, 10) * sysconf(_SC_PAGESIZE);
}

static void run_random_shape(TenonRegistry *registry, int call) {
    const int a = (int)random_int(2, 24), b = (int)random_int(2, 12), c = (int)random_int(1, 20);
    char text[256];
    switch (call % 6) {
    case 0: sprintf(text, "conv_transpose x=1x16x%dx%d weight=16x16x4x4 stride=2 padding=%d", a / 2, b, c % 2); break;
    case 1: sprintf(text, "conv_transpose x=1x%dx%d:bf16 weight=%dx%dx4:bf16 stride=2", c, a * b, c, b); break;
    case 2: sprintf(text, "lstm x=%dx%dx%d weight_ih=64x%d weight_hh=64x8 weight_hr=8x16 y=:", b, a / 2, c, c); break;
    case 3: sprintf(text, "max_pool x=1x%dx%dx%d kernel=2 indices=:", c, a, b); break;
    case 4: sprintf(text, "max_unpool x=1x%dx%d indices=1x%dx%d:i64:0..3 kernel=2", c, a, c, a); break;
    default: sprintf(text, "convert x=1x%dx%dx%d y=:cl:f16", c, a, b);
    }
    struct problem *problem = problem_new(registry, text, call);
    const bool constant = call / 6 % 2;
    if (constant) problem_mark_weights(problem);
    REQUIRE(problem_run(registry, problem) == TENON_OK);
    if (constant && problem->tensors[problem->call.input_count - 1]->spec->flags & TENON_SPEC_WEIGHT)
        tenon_forget(registry, problem->tensors[problem->call.input_count - 1]->view.data);
    problem_delete(problem);
}

static void changing_shapes_and_weights_leave_memory_flat(void) {
    enum { CALLS = 100000, WARM = CALLS / 5 };
    TenonRegistry *registry = registry_with(NULL);
    tenon_set_cache_limit(registry, 4 << 20);
    for (int call = 0; call < WARM; call++) run_random_shape(registry, call);
    const long heap = live_bytes, resident = resident_bytes();
    for (int call = WARM; call < CALLS; call++) run_random_shape(registry, call);
    printf("heap %+ld KB, resident %+ld KB ... ", (live_bytes - heap) >> 10, (resident_bytes() - resident) >> 10);
    CU_ASSERT(live_bytes - heap < 4 << 20 && resident_bytes() - resident < 16 << 20);
    tenon_registry_destroy(registry);
}

/* Each call has an image size that no earlier one had, so whatever is kept for a size piles up. */
static void run_new_size(TenonRegistry *registry, int call, int calls) {
    enum { SHUFFLE = 1237 }; /* a prime, so that large and small sizes come mixed */
    const int number = call * SHUFFLE % calls;
    char size[32], text[512];
    if (call % 2) sprintf(size, "%dx%d", 2 + number % 60, 2 + number / 60);
    else sprintf(size, "%dx%dx%d", 2 + number % 14, 2 + number / 14 % 14, 2 + number / 196);
    const char *taps = call % 2 ? "3x3" : "3x3x3", *dtype = call / 2 % 2 ? "f32" : "bf16";
    switch (call / 4 % 5) {
    case 0: sprintf(text, "conv x=1x16x%s:%s:cl weight=16x16x%s:%s padding=1", size, dtype, taps, dtype); break;
    case 1: sprintf(text, "conv_transpose x=1x16x%s:%s:cl weight=16x8x%s:%s stride=2", size, dtype, taps, dtype); break;
    case 2:
        sprintf(text, "conv_backward dy=1x8x%s:%s x=1x8x%s:%s weight=8x8x%s padding=1 dx=: dweight=:", size, dtype,
                size, dtype, taps);
        break;
    case 3: sprintf(text, "convert x=1x32x%s:%s y=:cl:f16", size, dtype); break;
    default:
        sprintf(text,
                "graph input=1x16x%s:%s weight=16x16x%s output=: program=x=input(0);w=weight(0);v=weight_norm(w,2);"
                "c=conv(x,v,padding=1);n=instance_norm(c);y=relu(n);output(y)",
                size, dtype, taps);
    }
    struct problem *problem = problem_new(registry, text, 0);
    REQUIRE(problem_run(registry, problem) == TENON_OK);
    problem_delete(problem);
}

static void new_image_sizes_leave_memory_flat(void) {
    enum { CALLS = 3000, WARM = CALLS / 3 };
    TenonRegistry *registry = registry_with(NULL);
    for (int call = 0; call < WARM; call++) run_new_size(registry, call, CALLS);
    const long heap = live_bytes, resident = resident_bytes();
    for (int call = WARM; call < CALLS; call++) run_new_size(registry, call, CALLS);
    printf("heap %+ld KB, resident %+ld KB ... ", (live_bytes - heap) >> 10, (resident_bytes() - resident) >> 10);
    CU_ASSERT(live_bytes - heap < 4 << 20 && resident_bytes() - resident < 16 << 20);
    tenon_registry_destroy(registry);
}

TEST_MAIN(TEST(a_shortage_is_an_error_inside_onednn_too), TEST(a_failed_allocation_is_an_error_and_no_more),
          TEST(opening_survives_a_failed_allocation), TEST(changing_shapes_and_weights_leave_memory_flat),
          TEST(new_image_sizes_leave_memory_flat))
