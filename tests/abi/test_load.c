/* Sharing a process: many threads, nested calls, fork, dlclose, and the host's own settings. */
#include "registry/cli/rules.h"
#include "tests/abi/fixture.h"

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 8 };

static TenonRegistry *registry;
static atomic_int faults;

static void on_threads(void *(*body)(void *), void (*meanwhile)(void)) {
    static int numbers[THREADS];
    pthread_t threads[THREADS];
    faults = 0;
    for (int i = 0; i < THREADS; i++) {
        numbers[i] = i;
        REQUIRE(pthread_create(&threads[i], NULL, body, &numbers[i]) == 0);
    }
    if (meanwhile) meanwhile();
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    CU_ASSERT_EQUAL(faults, 0);
}

/* Twelve weights that the threads share by contents, in a cache with room for three. */
static void *churn(void *number) {
    struct problem *problem = problem_new(registry, "probe x=1 weight=40 pack=100000 workspace=5000", 0);
    for (int i = 0; i < 1500; i++) {
        problem->memory.seed = (i / 3 + *(int *)number) % 12;
        problem_reset(problem, 1, 0);
        faults += probe(registry, problem).sum != probe_sum(problem) || tenon_cache_bytes(registry) > 350000;
        if (i % 97 == 0) tenon_forget(registry, i % 2 ? problem->tensors[1]->view.data : NULL);
        if (i % 89 == 0) tenon_note_declined(registry, "probe", "for the test");
        if (i % 83 == 0) faults += tenon_stats(registry, NULL, 0) == 0;
        if (i % 499 == 0) faults += tenon_registry_open(registry, EAGER_PROBE_PATH, NULL) != TENON_OK;
    }
    problem_delete(problem);
    return NULL;
}

static void threads_share_a_cache_while_it_evicts(void) {
    registry = registry_with(PROBE_PATH);
    tenon_set_cache_limit(registry, 350000);
    on_threads(churn, NULL);
    TenonStat row;
    CU_ASSERT(tenon_stats(registry, &row, 1) >= 2 && row.calls == THREADS * 1500);
    tenon_registry_destroy(registry);
}

static const struct problem *expected;
static const char *current;

static void *repeat_sample(void *number) {
    struct problem *problem = problem_new(registry, current, 0);
    if (*(int *)number == 0) tenon_forget(registry, NULL);
    faults += problem_run(registry, problem) != TENON_OK || !outputs_agree(problem, expected, true);
    problem_delete(problem);
    return NULL;
}

static void every_operator_gives_the_same_bits_under_load(void) {
    registry = registry_with(NULL);
    EACH_SAMPLE (tenon_registry_plugin(registry, 0), current) {
        struct problem *serial = problem_new(registry, current, 0);
        serial->context.concurrency = 1;
        CU_ASSERT_EQUAL(problem_run(registry, serial), TENON_OK);
        expected = serial;
        on_threads(repeat_sample, NULL);
        problem_delete(serial);
    }
    tenon_registry_destroy(registry);
}

/* `tenon check` applies these rules to the samples. */
static void shared_problems_take_any_host(void) {
    static struct trial trial;
    registry = registry_with(NULL);
    trial.plugin = tenon_registry_plugin(registry, 0);
    for (size_t i = 0; i < COUNT_OF(shared_problems); i++) {
        trial.text = shared_problems[i];
        const struct rule *rule = result_rules;
        while (rule->text && rule->holds(&trial)) rule++;
        if (rule->text) printf("\n    %s\n    %s: %s\n", trial.text, rule->text, trial.problem.message);
        CU_ASSERT_PTR_NULL(rule->text);
        trial_free(&trial);
    }
    tenon_registry_destroy(registry);
}

struct nest {
    int depth;
    int visits[7];
};

static void visit(void *closure, int64_t index) {
    struct nest *outer = closure, inner = {outer->depth - 1, {0}};
    outer->visits[index]++;
    if (inner.depth < 0) return;
    tenon_parallel_for(NULL, index, visit, &inner);
    for (int i = 0; i < 7; i++) faults += inner.visits[i] != (i < index);
}

static void *nest_loops(void *number) {
    for (int i = 0; i < 300; i++) {
        visit(&(struct nest){3, {0}}, (i + *(int *)number) % 7);
        if (i % 100 == 0) usleep(2000); /* lets the workers fall asleep */
    }
    return NULL;
}

static void default_threads_run_each_task_once_when_nested(void) {
    on_threads(nest_loops, NULL);
}

static void fork_repeatedly(void) {
    struct problem *problem = problem_new(registry, "probe x=1 weight=40 workspace=5000", 0);
    for (int i = 0; i < 20; i++) {
        probe(registry, problem);
        const pid_t child = fork();
        if (child == 0) _exit(probe(registry, problem).sum != probe_sum(problem));
        int status = -1;
        CU_ASSERT(waitpid(child, &status, 0) == child && status == 0);
    }
    problem_delete(problem);
}

static void fork_is_safe_while_other_threads_call(void) {
    registry = registry_with(PROBE_PATH);
    tenon_set_cache_limit(registry, 350000);
    on_threads(churn, fork_repeatedly);
    tenon_registry_destroy(registry);
}

/* Whether each sample gives the same bits on the default threads as on one. */
static bool samples_agree(void) {
    bool agree = true;
    const char *text;
    EACH_SAMPLE (tenon_registry_plugin(registry, 0), text) {
        struct problem *serial = problem_new(registry, text, 0), *parallel = problem_new(registry, text, 0);
        serial->context.concurrency = 1;
        parallel->context.concurrency = 4;
        agree &= problem_run(registry, serial) == TENON_OK && problem_run(registry, parallel) == TENON_OK &&
                 outputs_agree(parallel, serial, true);
        problem_delete(serial);
        problem_delete(parallel);
    }
    return agree;
}

static void every_operator_runs_in_a_forked_child(void) {
    registry = registry_with(NULL);
    CU_ASSERT(samples_agree());
    const pid_t child = fork();
    if (child == 0) _exit(!samples_agree());
    int status = -1;
    CU_ASSERT(waitpid(child, &status, 0) == child && status == 0);
    tenon_registry_destroy(registry);
}

static void check_rounding(void *closure, int64_t index) {
    (void)closure, (void)index;
    volatile float one = 1;
    faults += one + 0x1p-30F != 1;
    usleep(1000); /* so that other threads get tasks */
}

static void the_hosts_settings_are_kept(void) {
    registry = registry_with(NULL);
    void *openmp = dlopen("libgomp.so.1", RTLD_NOW);
    REQUIRE(openmp);
    ((void (*)(int))dlsym(openmp, "omp_set_num_threads"))(5);
    faults = 0;
    tenon_parallel_for(NULL, 8, check_rounding, NULL);
    /* Workers must round as the caller does while they work for it, and only then. */
    fesetround(FE_UPWARD);
    CU_ASSERT(samples_agree());
    CU_ASSERT_EQUAL(fegetround(), FE_UPWARD);
    fesetround(FE_TONEAREST);
    tenon_parallel_for(NULL, 8, check_rounding, NULL);
    CU_ASSERT_EQUAL(faults, 0);
    CU_ASSERT_EQUAL(((int (*)(void))dlsym(openmp, "omp_get_max_threads"))(), 5);
    tenon_registry_destroy(registry);
}

int main(int argc, char **argv) {
    const CU_TestInfo tests[] = {TEST(threads_share_a_cache_while_it_evicts),
                                 TEST(every_operator_gives_the_same_bits_under_load),
                                 TEST(default_threads_run_each_task_once_when_nested),
                                 TEST(shared_problems_take_any_host),
                                 TEST(the_hosts_settings_are_kept),
                                 TEST(fork_is_safe_while_other_threads_call),
                                 TEST(every_operator_runs_in_a_forked_child)};
#ifdef TENON_SANITIZED /* The sanitizers' own allocators do not survive a fork beside other threads. */
    return run_tests(argc, argv, tests, COUNT_OF(tests) - 2);
#else
    return run_tests(argc, argv, tests, COUNT_OF(tests));
#endif
}
