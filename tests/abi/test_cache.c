/* The plan cache: weights are never stale, packs are reused, and its size is bounded. */
#include "tests/abi/fixture.h"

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
    /* The path does not depend on the cache: neither on a plan that is there, nor on room for one. */
    CU_ASSERT(probe(registry, lengthy).pack > 0 && probe(registry, brief).pack == 0);
    tenon_set_cache_limit(registry, 0);
    CU_ASSERT(probe(registry, lengthy).pack > 0 && tenon_cache_bytes(registry) == 0);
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

static void the_least_recently_used_go_first(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    tenon_set_cache_limit(registry, 3500000);
    struct problem *problems[4], *huge = problem_new(registry, "probe x=1 weight=2:const pack=4000000", 0);
    double packs[4];
    for (int i = 0; i < 4; i++) {
        problems[i] = problem_new(registry, "probe x=1 weight=2:const pack=1000000", i);
        packs[i] = probe(registry, problems[i]).pack;
        CU_ASSERT_EQUAL(probe(registry, problems[0]).pack, packs[0]);
        CU_ASSERT_EQUAL(tenon_cache_bytes(registry) / 1000000, i < 3 ? i + 1 : 3);
    }
    CU_ASSERT_EQUAL(probe(registry, huge).sum, probe_sum(huge));
    CU_ASSERT_EQUAL(probe(registry, problems[2]).pack, packs[2]);
    CU_ASSERT_NOT_EQUAL(probe(registry, problems[1]).pack, packs[1]);
    tenon_set_cache_limit(registry, 1500000);
    CU_ASSERT_EQUAL(tenon_cache_bytes(registry) / 1000000, 1);
    for (int i = 0; i < 4; i++) problem_delete(problems[i]);
    problem_delete(huge);
    tenon_registry_destroy(registry);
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
          TEST(constants_are_not_read_again_until_forgotten), TEST(the_least_recently_used_go_first),
          TEST(every_packed_form_is_counted))
