/* The plan cache: weights are never stale, packs are reused, and its size is bounded. */
#include "tests/abi/fixture.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static _Atomic time_t skipped_seconds; /* Idle workers read the clock too. */

/* Replaces the C library's, so that minutes can pass at once. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *now) {
    const int status = (int)syscall(SYS_clock_gettime, clock, now);
    now->tv_sec += skipped_seconds;
    return status;
}

static float *weight_at(const struct problem *problem, int input, int64_t position) {
    return (float *)element_at(&problem->tensors[input]->view, position);
}

static void give_values(struct problem *problem, uint64_t seed) {
    problem->memory.seed = seed;
    problem_reset(problem, 1, 0);
}

/* Changes one element at a time, and the next call must see it. */
static void notices_changes(TenonRegistry *registry, struct problem *problem, int changes) {
    for (int i = 0; i < changes; i++) {
        const double pack = probe(registry, problem).pack;
        problem->context.concurrency = random_int(1, 5);
        CU_ASSERT(pack > 0 && probe(registry, problem).pack == pack);
        const int input = (int)random_int(1, (int64_t)problem->call.input_count - 1);
        const int64_t count = view_elements(&problem->tensors[input]->view);
        *weight_at(problem, input, i < 2 ? i * (count - 1) : random_int(0, count - 1)) += 1;
        CU_ASSERT_EQUAL(probe(registry, problem).sum, probe_sum(problem));
    }
}

static void any_change_of_a_weight_shows(void) {
    static const char *const texts[] = {"probe x=1 weight=1", "probe x=1 weight=3x5x7:cl weight[1]=9 weight[2]=2x2",
                                        "probe x=1 weight=2x20x9:c16", "probe x=1 weight=31x1x67x9",
                                        "probe x=1 weight=150001"};
    TenonRegistry *registry = registry_with(PROBE_PATH);
    for (size_t i = 0; i < 2 * COUNT_OF(texts); i++) {
        struct problem *problem =
            problem_in(tenon_registry_plugin(registry, 0), texts[i / 2],
                       (struct problem_memory){.placement = i % 4 ? BEFORE_GUARD : AFTER_GUARD, .awkward = i % 2});
        notices_changes(registry, problem, i / 2 < 3 ? 40 : 5);
        problem_delete(problem);
    }
    tenon_registry_destroy(registry);
}

/* Slices of rows, whose runs are shorter and longer than a hashed piece and end anywhere in a chunk. */
static void a_slice_is_hashed_and_its_gaps_are_not(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    for (int64_t width = 3; width < 6000; width = width * 3 + 1) {
        char text[64];
        snprintf(text, sizeof text, "probe x=1 weight=3x%dx%d", (int)(9000 / width), (int)width + 2);
        struct problem *problem = problem_new(registry, text, 0);
        problem->tensors[1]->view.shape[2] = problem->tensors[1]->dl_shape[2] = width;
        notices_changes(registry, problem, 8);
        const double pack = probe(registry, problem).pack;
        weight_at(problem, 1, width - 1)[1] += 1;
        CU_ASSERT_EQUAL(probe(registry, problem).pack, pack);
        problem_delete(problem);
    }
    tenon_registry_destroy(registry);
}

static void the_same_bytes_in_another_order_are_other_weights(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 weight=4x4 weight[1]=4x4", 0);
    const double sum = probe(registry, problem).sum;
    struct problem_tensor *weight = problem->tensors[1];
    weight->view.stride[0] = weight->dl_strides[0] = 1;
    weight->view.stride[1] = weight->dl_strides[1] = 4;
    CU_ASSERT(probe(registry, problem).sum == probe_sum(problem) && probe_sum(problem) != sum);
    weight->view.stride[0] = weight->dl_strides[0] = 0;
    notices_changes(registry, problem, 8);
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void equal_contents_at_a_new_address_hit(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *a = problem_new(registry, "probe x=1 weight=8x8", 1),
                   *b = problem_new(registry, "probe x=5 weight=8x8", 1);
    CU_ASSERT_EQUAL(probe(registry, a).pack, probe(registry, b).pack);
    problem_delete(a);
    problem_delete(b);
    tenon_registry_destroy(registry);
}

static void weights_changed_in_place_keep_one_plan(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 weight=8x8", 0);
    probe(registry, problem);
    probe(registry, problem);
    const size_t one_plan = tenon_cache_bytes(registry);
    for (int step = 1; step < 50; step++) {
        give_values(problem, step);
        for (int i = 0; i <= step % 3; i++) probe(registry, problem);
        CU_ASSERT(tenon_cache_bytes(registry) <= one_plan);
    }
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void weights_made_afresh_do_not_pile_up(void) {
    enum { STEPS = 60 };
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problems[STEPS];
    size_t one_plan = 0;
    for (int step = 0; step < STEPS; step++) {
        problems[step] = problem_new(registry, "probe x=1 weight=8x8", step);
        for (int i = 0; i < (step < STEPS / 2 ? 2 : 1); i++) probe(registry, problems[step]);
        if (step == 0) one_plan = tenon_cache_bytes(registry);
        CU_ASSERT(tenon_cache_bytes(registry) <= 5 * one_plan);
    }
    for (int step = 0; step < STEPS; step++) problem_delete(problems[step]);
    tenon_registry_destroy(registry);
}

/* A model's layers of one shape, with their weights at one address (as weight_norm's may be) or each at its own. */
static void layers_of_one_shape_all_stay(void) {
    enum { LAYERS = 24 };
    for (int shared = 0; shared < 2; shared++) {
        TenonRegistry *registry = registry_with(PROBE_PATH);
        struct problem *problems[LAYERS];
        double packs[LAYERS] = {0};
        for (int i = 0; i < LAYERS; i++) problems[i] = problem_new(registry, "probe x=1 weight=8x8", i);
        for (int call = 0; call < 5 * LAYERS; call++) {
            struct problem *problem = problems[shared ? 0 : call % LAYERS];
            give_values(problem, call % LAYERS);
            const struct probed got = probe(registry, problem);
            CU_ASSERT(got.sum == probe_sum(problem) && (call < 2 * LAYERS || got.pack == packs[call % LAYERS]));
            packs[call % LAYERS] = got.pack;
        }
        for (int i = 0; i < LAYERS; i++) problem_delete(problems[i]);
        tenon_registry_destroy(registry);
    }
}

static void nothing_is_cached_unless_reuse_pays(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *brief = problem_new(registry, "probe x=1 weight=8x8 reuse=0", 0);
    struct problem *lengthy = problem_new(registry, "probe x=1 weight=8x8", 0);
    CU_ASSERT_EQUAL(probe(registry, brief).pack, 0);
    CU_ASSERT_EQUAL(tenon_run(registry, "probe", &lengthy->call, NULL, TENON_RUN_WEIGHTS_CHANGE), TENON_OK);
    CU_ASSERT_EQUAL(tenon_cache_bytes(registry), 0);
    /* The path does not depend on a plan that is there. */
    CU_ASSERT(probe(registry, lengthy).pack > 0 && probe(registry, brief).pack == 0);
    problem_delete(brief);
    problem_delete(lengthy);
    tenon_registry_destroy(registry);
}

static void constants_are_not_read_again_until_forgotten(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 weight=8x8:const weight[1]=3", 0);
    const double sum = probe(registry, problem).sum;
    *weight_at(problem, 1, 0) += 1;
    CU_ASSERT_EQUAL(probe(registry, problem).sum, sum);
    tenon_forget(registry, weight_at(problem, 1, 1));
    CU_ASSERT_EQUAL(probe(registry, problem).sum, sum);
    tenon_forget(registry, weight_at(problem, 1, 0));
    CU_ASSERT_EQUAL(probe(registry, problem).sum, probe_sum(problem));
    *weight_at(problem, 2, 0) += 1;
    CU_ASSERT_EQUAL(probe(registry, problem).sum, probe_sum(problem));
    problem->tensors[1]->view.shape[0] = problem->tensors[1]->dl_shape[0] = 4;
    CU_ASSERT_EQUAL(probe(registry, problem).sum, probe_sum(problem));
    tenon_forget(registry, NULL);
    CU_ASSERT_EQUAL(tenon_cache_bytes(registry), 0);
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

enum { MEGABYTE = 1000000 };
static const char *const megabyte_layers[] = {"probe x=1 weight=2 pack=1000000",
                                              "probe x=1 weight=2:const pack=1000000"};

static void a_lower_limit_drops_the_least_recently_used(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problems[3];
    for (int i = 0; i < 3; i++) probe(registry, problems[i] = problem_new(registry, megabyte_layers[1], i));
    const double pack = probe(registry, problems[1]).pack;
    tenon_set_cache_limit(registry, 3 * MEGABYTE / 2);
    CU_ASSERT(tenon_cache_bytes(registry) / MEGABYTE == 1 && probe(registry, problems[1]).pack == pack);
    for (int i = 0; i < 3; i++) problem_delete(problems[i]);
    tenon_registry_destroy(registry);
}

static bool reports_a_full_cache(TenonRegistry *registry) {
    TenonStat rows[2];
    return tenon_stats(registry, rows, 2) == 2 && strcmp(rows[1].name, "cache") == 0 && strstr(rows[1].reason, "limit");
}

/* A model of 14 layers, of which 6 fit. After two passes no call packs, and those 6 have their plans. */
static void a_full_cache_keeps_what_it_has(void) {
    enum { LAYERS = 14, FITTING = 6, PASSES = 30 };
    for (size_t kind = 0; kind < COUNT_OF(megabyte_layers); kind++) {
        TenonRegistry *registry = registry_with(PROBE_PATH);
        tenon_set_cache_limit(registry, FITTING * MEGABYTE + MEGABYTE / 2);
        struct problem *problems[LAYERS];
        for (int i = 0; i < LAYERS; i++) problems[i] = problem_new(registry, megabyte_layers[kind], i);
        double last_pack = 0;
        for (int pass = 0; pass < PASSES; pass++) {
            int planned = 0;
            for (int i = 0; i < LAYERS; i++) {
                const struct probed got = probe(registry, problems[i]);
                if (pass < 2 && got.pack > last_pack) last_pack = got.pack;
                CU_ASSERT(got.sum == probe_sum(problems[i]) && got.pack <= last_pack);
                CU_ASSERT(tenon_cache_bytes(registry) / MEGABYTE <= FITTING);
                planned += got.pack > 0;
            }
            CU_ASSERT(pass < 2 || planned == FITTING);
        }
        CU_ASSERT(reports_a_full_cache(registry));
        for (int i = 0; i < LAYERS; i++) problem_delete(problems[i]);
        tenon_registry_destroy(registry);
    }
}

static void a_plan_above_the_limit_is_made_once(void) {
    for (size_t kind = 0; kind < COUNT_OF(megabyte_layers); kind++) {
        TenonRegistry *registry = registry_with(PROBE_PATH);
        tenon_set_cache_limit(registry, MEGABYTE / 2);
        struct problem *large = problem_new(registry, megabyte_layers[kind], 0);
        struct problem *small = problem_new(registry, "probe x=1 weight=3", 0);
        const double pack = probe(registry, small).pack;
        int packs = 0;
        for (int call = 0; call < 40; call++) packs += probe(registry, large).pack > 0;
        CU_ASSERT(packs == 1 && probe(registry, small).pack == pack && reports_a_full_cache(registry));
        tenon_set_cache_limit(registry, 2 * MEGABYTE);
        CU_ASSERT(probe(registry, large).pack > 0);
        problem_delete(large);
        problem_delete(small);
        tenon_registry_destroy(registry);
    }
}

static void idle_plans_give_way_to_another_model(void) {
    enum { LAYERS = 3, PASSES = 12 };
    TenonRegistry *registry = registry_with(PROBE_PATH);
    tenon_set_cache_limit(registry, LAYERS * MEGABYTE + MEGABYTE / 2);
    struct problem *problems[2][LAYERS];
    for (int model = 0; model < 2; model++) {
        for (int i = 0; i < LAYERS; i++) problems[model][i] = problem_new(registry, megabyte_layers[0], 9 * model + i);
        for (int call = 0; call < PASSES * LAYERS; call++) probe(registry, problems[model][call % LAYERS]);
        for (int i = 0; i < LAYERS; i++) {
            const double pack = probe(registry, problems[model][i]).pack;
            CU_ASSERT(pack > 0 && probe(registry, problems[model][i]).pack == pack);
        }
    }
    for (int i = 0; i < 2 * LAYERS; i++) problem_delete(problems[i / LAYERS][i % LAYERS]);
    tenon_registry_destroy(registry);
}

static void hashed_plans_go_on_request_or_when_long_unused(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *hashed = problem_new(registry, megabyte_layers[0], 0);
    struct problem *constant = problem_new(registry, megabyte_layers[1], 1);
    probe(registry, hashed), probe(registry, constant);
    tenon_forget_hashed(registry);
    CU_ASSERT_EQUAL(tenon_cache_bytes(registry) / MEGABYTE, 1);
    const double pack = probe(registry, hashed).pack;
    for (int i = 0; i < 5; i++) {
        skipped_seconds += 200;
        CU_ASSERT_EQUAL(probe(registry, hashed).pack, pack);
    }
    skipped_seconds += 400;
    CU_ASSERT_EQUAL(tenon_cache_bytes(registry) / MEGABYTE, 1);
    problem_delete(hashed);
    problem_delete(constant);
    tenon_registry_destroy(registry);
}

static void layers_are_counted_and_share_equal_weights(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    tenon_set_cache_limit(registry, 0);
    TenonLayer *layers[4];
    const int seeds[] = {1, 1, 2, 1}, before[] = {1, 1, 2, 2}, after[] = {2, 2, 1, 0};
    for (int i = 0; i < 4; i++) {
        struct problem *problem = problem_new(registry, megabyte_layers[1], seeds[i]);
        REQUIRE(tenon_layer_create(registry, "probe", &problem->call, NULL, &layers[i]) == TENON_OK);
        tenon_forget(registry, NULL);
        CU_ASSERT_EQUAL(tenon_layer_run(layers[i], &problem->call, NULL), TENON_OK);
        CU_ASSERT_EQUAL(element_value(&problem->tensors[PROBLEM_MAX_ARGS]->view, 0), probe_sum(problem));
        CU_ASSERT_EQUAL(tenon_cache_bytes(registry) / MEGABYTE, before[i]);
        problem_delete(problem);
    }
    for (int i = 0; i < 4; i++) {
        tenon_layer_destroy(layers[i]);
        CU_ASSERT_EQUAL(tenon_cache_bytes(registry) / MEGABYTE, after[i]);
    }
    CU_ASSERT_EQUAL(tenon_cache_bytes(registry), 0);
    tenon_registry_destroy(registry);
}

static void the_default_limit_follows_the_memory(void) {
#ifndef TENON_SANITIZED /* A sanitizer maps terabytes. */
    struct rlimit before, capped;
    REQUIRE(getrlimit(RLIMIT_AS, &before) == 0);
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){400 * MEGABYTE, before.rlim_max}) == 0);
    REQUIRE(getrlimit(RLIMIT_AS, &capped) == 0);
    if (capped.rlim_cur != (rlim_t)400 * MEGABYTE) return; /* qemu-user ignores this limit. */
    TenonRegistry *registry = tenon_registry_create();
    REQUIRE(setrlimit(RLIMIT_AS, &before) == 0 && tenon_registry_open(registry, PROBE_PATH, NULL) == TENON_OK);
    struct problem *problems[3];
    for (int i = 0; i < 3; i++)
        probe(registry, problems[i] = problem_new(registry, "probe x=1 weight=2 pack=40000000", i));
    CU_ASSERT_EQUAL(tenon_cache_bytes(registry) / MEGABYTE, 80);
    for (int i = 0; i < 3; i++) problem_delete(problems[i]);
    tenon_registry_destroy(registry);
#endif
}

/* The second plan is new, though the answers to its calls are remembered. */
static void every_packed_form_is_counted(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 weight=2:const pack=1", 0);
    int64_t *pack = (int64_t *)problem->call.attrs[0].values;
    for (int plan = 0; plan < 2; plan++, tenon_forget(registry, NULL)) {
        const int64_t packs[] = {1, 1, 2, 1, 2}, totals[] = {1, 1, 3, 3, 3};
        for (int i = 0; i < 5; i++) {
            *pack = packs[i] * 100000;
            probe(registry, problem);
            CU_ASSERT_EQUAL(tenon_cache_bytes(registry) / 100000, totals[i]);
        }
    }
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

TEST_MAIN(TEST(any_change_of_a_weight_shows), TEST(a_slice_is_hashed_and_its_gaps_are_not),
          TEST(the_same_bytes_in_another_order_are_other_weights), TEST(equal_contents_at_a_new_address_hit),
          TEST(weights_changed_in_place_keep_one_plan), TEST(weights_made_afresh_do_not_pile_up),
          TEST(layers_of_one_shape_all_stay), TEST(nothing_is_cached_unless_reuse_pays),
          TEST(constants_are_not_read_again_until_forgotten), TEST(a_lower_limit_drops_the_least_recently_used),
          TEST(a_full_cache_keeps_what_it_has), TEST(a_plan_above_the_limit_is_made_once),
          TEST(idle_plans_give_way_to_another_model), TEST(hashed_plans_go_on_request_or_when_long_unused),
          TEST(layers_are_counted_and_share_equal_weights), TEST(the_default_limit_follows_the_memory),
          TEST(every_packed_form_is_counted))
