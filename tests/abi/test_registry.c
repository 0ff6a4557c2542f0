/* libtenon: opening plugins, choosing among them, layers, what it lends, and its statistics. */
#include "tests/abi/fixture.h"

#include <sys/mman.h>

static bool open_fails(const char *path, TenonStatus status, const char *words) {
    char message[512] = "";
    const TenonContext context = {.size = TENON_CONTEXT_SIZE, .message = message, .message_bytes = sizeof message};
    TenonRegistry *registry = tenon_registry_create();
    const bool fails = tenon_registry_open(registry, path, &context) == status && strstr(message, words) &&
                       !tenon_registry_plugin(registry, 0);
    tenon_registry_destroy(registry);
    return fails;
}

static void a_file_that_is_no_plugin_is_named(void) {
    CU_ASSERT(open_fails("/no/such/%s%n.so", TENON_INVALID, "/no/such/%s%n.so: cannot open shared object file"));
    CU_ASSERT(open_fails(__FILE__, TENON_INVALID, "test_registry.c: invalid ELF header"));
    CU_ASSERT(open_fails("libm.so.6", TENON_INVALID, "libm.so.6 is no plugin: it does not export tenon_get_plugin"));
    CU_ASSERT(open_fails("", TENON_INVALID, "path is empty"));
}

static void operators_are_found_by_name_and_device(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    for (int i = 0; i < 2; i++) CU_ASSERT_EQUAL(tenon_registry_open(registry, NULL, NULL), TENON_OK);
    CU_ASSERT_STRING_EQUAL(tenon_registry_plugin(registry, 1)->name, "tenon_cpu");
    CU_ASSERT_PTR_NULL(tenon_registry_plugin(registry, 2));
    CU_ASSERT_STRING_EQUAL(tenon_registry_find(registry, "lstm", kDLCPU)->name, "lstm");
    CU_ASSERT(!tenon_registry_find(registry, "lstm", kDLCUDA) && !tenon_registry_find(registry, "gru", kDLCPU));

    struct problem *problem = problem_new(registry, "probe x=1", 0);
    problem->args[0].tensor->device.device_type = kDLCUDA;
    CU_ASSERT_EQUAL(problem_run(registry, problem), TENON_UNSUPPORTED);
    CU_ASSERT_STRING_EQUAL(problem->message, "probe: no plugin has this operator for device type 2");
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void the_next_plugin_gets_what_one_declines(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    CU_ASSERT_EQUAL(tenon_registry_open(registry, EAGER_PROBE_PATH, NULL), TENON_OK);
    struct problem *problem = problem_in(tenon_registry_plugin(registry, 1), "probe x=1 weight=5:const decline=1",
                                         (struct problem_memory){0});
    CU_ASSERT_EQUAL(probe(registry, problem).sum, probe_sum(problem));
    TenonLayer *layer;
    CU_ASSERT_EQUAL_FATAL(tenon_layer_create(registry, "probe", &problem->call, NULL, &layer), TENON_OK);
    CU_ASSERT_EQUAL(tenon_layer_run(layer, &problem->call, NULL), TENON_OK);
    tenon_layer_destroy(layer);
    problem->values[0].ints[0] = 0;
    probe(registry, problem);
    TenonStat rows[2];
    CU_ASSERT(tenon_stats(registry, rows, 2) == 1 && rows[0].calls == 3);
    CU_ASSERT_EQUAL(tenon_infer(registry, "probe", &problem->call, NULL), TENON_OK);
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void a_malformed_call_gets_a_message(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 weight=5", 0);
    const TenonContext *context = &problem->context;
    CU_ASSERT(tenon_run(registry, "probe", NULL, context, 0) == TENON_INVALID && strstr(problem->message, "is NULL"));
    CU_ASSERT(tenon_run(registry, NULL, &problem->call, context, 0) == TENON_INVALID);
    CU_ASSERT(tenon_run(registry, "probe", &problem->call, context, 2) == TENON_UNSUPPORTED);
    CU_ASSERT(tenon_run(registry, "probe", &(TenonCall){TENON_CALL_SIZE, .input_count = 1}, NULL, 0) == TENON_INVALID);
    for (uint32_t flags = 0; flags <= TENON_ARG_CONSTANT; flags++) {
        problem->args[1].flags = flags;
        problem->args[1].tensor->data = NULL;
        CU_ASSERT(problem_run(registry, problem) == TENON_INVALID &&
                  strstr(problem->message, "weight[0] has shape (5)"));
    }
    CU_ASSERT_EQUAL(tenon_cache_bytes(registry) + tenon_stats(registry, NULL, 0), 0);
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void a_context_may_have_any_size(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 weight=5 workspace=100", 0);
    for (size_t size = sizeof(size_t); size < TENON_CONTEXT_SIZE + 64; size += sizeof(size_t)) {
        struct buffer buffer;
        REQUIRE(buffer_allocate(&buffer, size, BEFORE_GUARD));
        const TenonContext *context = memcpy(buffer.data, &size, sizeof size);
        CU_ASSERT_EQUAL(tenon_run(registry, "probe", &problem->call, context, 0), TENON_OK);
        CU_ASSERT_EQUAL(tenon_run(registry, "other", &problem->call, context, 0), TENON_UNSUPPORTED);
        buffer_free(&buffer);
    }
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void a_layer_owns_its_constants(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_in(tenon_registry_plugin(registry, 0), "probe x=1 weight=9x9:const",
                                         (struct problem_memory){.placement = BEFORE_GUARD});
    const double sum = probe_sum(problem);
    TenonLayer *layer;
    CU_ASSERT_EQUAL_FATAL(tenon_layer_create(registry, "probe", &problem->call, NULL, &layer), TENON_OK);
    buffer_protect(&problem->tensors[1]->buffer, PROT_NONE);
    CU_ASSERT_EQUAL(tenon_layer_run(layer, &problem->call, NULL), TENON_OK);
    CU_ASSERT(element_value(&problem->tensors[PROBLEM_MAX_ARGS]->view, 0) == sum);
    tenon_layer_destroy(layer);
    CU_ASSERT(tenon_layer_create(registry, "gru", &problem->call, NULL, &layer) == TENON_UNSUPPORTED && !layer);
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void count_and_run(void *pool, int64_t count, TenonTask task, void *closure) {
    *(int64_t *)pool += count;
    while (count > 0) task(closure, --count);
}

static void threads_and_workspace_are_the_hosts_if_it_has_them(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 workspace=1024", 0);
    problem->context.concurrency = 5;
    CU_ASSERT_EQUAL(probe(registry, problem).workers, 5);
    int64_t tasks = 0;
    char workspace[3 * 1024 + 64];
    problem->context.parallel_for = count_and_run;
    problem->context.pool = &tasks;
    problem->context.workspace = workspace;
    problem->context.workspace_bytes = sizeof workspace;
    CU_ASSERT(probe(registry, problem).workers == 3 && tasks == 3);
    problem->context.concurrency = 0;
    CU_ASSERT_EQUAL(probe(registry, problem).workers, 1);
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

/* Too small a workspace would cost workers, and a wrong flag would show as a pack. */
static void each_call_gets_its_own_needs(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 weight=3 workspace=1 reuse=0", 0);
    for (int i = 0; i < 3000; i++) {
        problem->values[0].ints[0] = 64 << random_int(0, 12);
        problem->values[1].ints[0] = random_int(0, 1);
        problem->context.concurrency = random_int(1, 9);
        const struct probed got = probe(registry, problem);
        CU_ASSERT(got.workers == (double)problem->context.concurrency && (got.pack > 0) == problem->values[1].ints[0]);
    }
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void statistics_count_runs_and_bound_reasons(void) {
    enum { REASONS = 1000 };
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 decline=0", 0);
    for (int64_t i = 0; i < 2 * REASONS; i++) {
        problem->values[0].ints[0] = i / 2;
        problem_run(registry, problem);
    }
    char name[300];
    for (int i = 0; i < REASONS; i++) {
        snprintf(name, sizeof name, "%d%%s%250s", i, "");
        tenon_note_declined(registry, name, name);
    }
    static TenonStat rows[REASONS];
    const size_t count = tenon_stats(registry, rows, REASONS);
    CU_ASSERT(count < 200 && count == tenon_stats(registry, NULL, 0));
    CU_ASSERT(strcmp(rows[0].name, "probe") == 0 && !rows[0].reason[0] && rows[0].calls == 2 &&
              rows[0].nanoseconds > 0);
    CU_ASSERT(strcmp(rows[1].reason, "was told to decline with 1") == 0 && rows[1].calls == 2);
    uint64_t calls = 0;
    for (size_t i = 0; i < count; i++) calls += rows[i].calls;
    CU_ASSERT_EQUAL(calls, 3 * REASONS);
    tenon_reset_stats(registry);
    CU_ASSERT_EQUAL(tenon_stats(registry, rows, REASONS), 0);
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void first_calls_are_counted_apart(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *plain = problem_new(registry, "probe x=1", 0),
                   *packed = problem_new(registry, "probe x=1 weight=4", 0);
    TenonStat all, first;
    for (int i = 0; i < 5; i++) probe(registry, plain), probe(registry, packed);
    CU_ASSERT(tenon_stats(registry, &all, 1) == 1 && tenon_first_call_stats(registry, &first, 1) == 1);
    CU_ASSERT(all.calls == 10 && first.calls == 2 && first.nanoseconds > 0 && first.nanoseconds < all.nanoseconds);
    tenon_reset_stats(registry);
    probe(registry, packed);
    CU_ASSERT_EQUAL(tenon_first_call_stats(registry, NULL, 0), 0);
    problem_delete(plain);
    problem_delete(packed);
    tenon_registry_destroy(registry);
}

static void lasting_notes_outlast_a_reset_until_they_end(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    const char owners[2] = {0};
    TenonStat row;
    for (int i = 0; i < 3; i++) tenon_note_lasting(registry, &owners[i % 2], "node", "why");
    tenon_reset_stats(registry);
    tenon_end_notes(registry, &owners[0]);
    CU_ASSERT(tenon_stats(registry, &row, 1) == 1 && row.calls == 3 && strcmp(row.reason, "why") == 0);
    tenon_reset_stats(registry);
    CU_ASSERT(tenon_stats(registry, &row, 1) == 1 && row.calls == 1);
    tenon_registry_destroy(registry);
}

TEST_MAIN(TEST(first_calls_are_counted_apart), TEST(lasting_notes_outlast_a_reset_until_they_end),
          TEST(a_file_that_is_no_plugin_is_named), TEST(operators_are_found_by_name_and_device),
          TEST(the_next_plugin_gets_what_one_declines), TEST(a_malformed_call_gets_a_message),
          TEST(a_context_may_have_any_size), TEST(a_layer_owns_its_constants),
          TEST(threads_and_workspace_are_the_hosts_if_it_has_them), TEST(each_call_gets_its_own_needs),
          TEST(statistics_count_runs_and_bound_reasons))
