/* How many threads libtenon uses, and the limits that it reads from control groups. */
#include "registry/lib/cgroup.h"
#include "tests/abi/fixture.h"

#include <ftw.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <sys/stat.h>

static int64_t default_with(const char *openmp) {
    REQUIRE((openmp ? setenv("OMP_NUM_THREADS", openmp, 1) : unsetenv("OMP_NUM_THREADS")) == 0);
    tenon_set_num_threads(0);
    return tenon_get_num_threads();
}

static void pin_to_this_cpu(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    REQUIRE(sched_setaffinity(0, sizeof one, &one) == 0);
}

static void *count_while_pinned(void *count) {
    pin_to_this_cpu();
    *(int64_t *)count = default_with(NULL);
    return NULL;
}

static void the_default_obeys_openmp_and_the_process_mask(void) {
    const int64_t all = default_with(NULL);
    CU_ASSERT(default_with("1") == 1 && default_with(" 1,8") == 1);
    CU_ASSERT(default_with("100000") == all && default_with("") == all && default_with("many") == all);

    pthread_t thread;
    int64_t from_pinned_thread = 0;
    REQUIRE(pthread_create(&thread, NULL, count_while_pinned, &from_pinned_thread) == 0);
    pthread_join(thread, NULL);
    CU_ASSERT_EQUAL(from_pinned_thread, all);

    cpu_set_t before;
    REQUIRE(sched_getaffinity(0, sizeof before, &before) == 0);
    pin_to_this_cpu();
    CU_ASSERT_EQUAL(default_with(NULL), 1);
    REQUIRE(sched_setaffinity(0, sizeof before, &before) == 0);
}

static void a_chosen_count_serves_calls(void) {
    TenonRegistry *registry = registry_with(PROBE_PATH);
    struct problem *problem = problem_new(registry, "probe x=1 workspace=64", 0);
    problem->context.concurrency = 0;
    for (int64_t count = 1; count < 8; count += 3) {
        tenon_set_num_threads(count);
        CU_ASSERT(tenon_get_num_threads() == count && probe(registry, problem).workers == (double)count);
    }
    tenon_set_num_threads(INT64_MAX);
    CU_ASSERT_EQUAL(tenon_get_num_threads(), 256);
    tenon_set_num_threads(0);
    problem_delete(problem);
    tenon_registry_destroy(registry);
}

static void write_file(const char *root, const char *name, const char *text) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void the_tightest_group_sets_the_limits(void) {
    char root[] = "cgroup-XXXXXX";
    REQUIRE(mkdtemp(root));
    CU_ASSERT(isinf(cgroup_cpus(root)) && isinf(cgroup_memory_bytes(root)));

    write_file(root, "proc/self/cgroup", "0::/pod/app\n");
    write_file(root, "sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
    write_file(root, "sys/fs/cgroup/pod/app/memory.max", "max\n");
    CU_ASSERT(isinf(cgroup_cpus(root)) && isinf(cgroup_memory_bytes(root)));
    write_file(root, "sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
    write_file(root, "sys/fs/cgroup/pod/app/memory.max", "8589934592\n");
    write_file(root, "sys/fs/cgroup/pod/memory.max", "9000000000\n");
    CU_ASSERT(cgroup_cpus(root) == 2.5 && cgroup_memory_bytes(root) == 8589934592.0);

    /* Version 1, in a container that sees its own group at the top. */
    write_file(root, "proc/self/cgroup", "5:cpuset:/other\n4:cpuacct,cpu:/docker/1\n3:memory:/docker/1\n0::/\n");
    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    CU_ASSERT(isinf(cgroup_cpus(root)));
    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000\n");
    write_file(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "1000000\n");
    CU_ASSERT(cgroup_cpus(root) == 3 && cgroup_memory_bytes(root) == 1e6);
    REQUIRE(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

TEST_MAIN(TEST(the_default_obeys_openmp_and_the_process_mask), TEST(a_chosen_count_serves_calls),
          TEST(the_tightest_group_sets_the_limits))
