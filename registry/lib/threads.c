/* The default threads, for a host that has none. OpenMP's would hang after fork. */
#include "registry/lib/cgroup.h"
#include "registry/lib/internal.h"
#include "registry/lib/mailbox.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct mailbox mailboxes[MAX_THREADS - 1];

/* Each is 0 until it is set or first needed. */
static atomic_int chosen_count, default_count;

static void forget_threads(void) {
    memset(mailboxes, 0, sizeof mailboxes);
    default_count = 0;
}

__attribute__((constructor)) static void watch_fork(void) {
    pthread_atfork(NULL, NULL, forget_threads);
}

struct mask {
    cpu_set_t sets[8];
};

/* The main thread's, as `taskset -p` shows it: the caller may be a thread that its host has pinned. */
static bool read_process_mask(struct mask *mask) {
    return sched_getaffinity(getpid(), sizeof *mask, mask->sets) == 0;
}

static int count_default_threads(void) {
    struct mask mask;
    double count = read_process_mask(&mask) ? CPU_COUNT_S(sizeof mask, mask.sets) : 1;
    const char *openmp = getenv("OMP_NUM_THREADS"); /* A list's first number is for the outermost level. */
    const long asked = openmp ? strtol(openmp, NULL, 10) : 0;
    if (asked > 0) count = fmin(count, (double)asked);
    /* A quota is rounded down, since threads that spin use it up as fast as threads that work. */
    return (int)fmax(1, fmin(fmin(count, cgroup_cpus("")), MAX_THREADS));
}

int64_t tenon_get_num_threads(void) {
    int count = chosen_count;
    if (count == 0) count = default_count;
    if (count == 0) default_count = count = count_default_threads();
    return count;
}

void tenon_set_num_threads(int64_t count) {
    chosen_count = count < 0 ? 0 : count < MAX_THREADS ? (int)count : MAX_THREADS;
    default_count = 0;
}

static void *serve(void *box) {
    pthread_setname_np(pthread_self(), "tenon");
    struct mask mask;
    if (read_process_mask(&mask)) sched_setaffinity(0, sizeof mask, mask.sets);
    mailbox_serve(box);
    return NULL;
}

/* The host's signals must go to the host's threads. */
static bool start_worker(const struct staff *staff, struct mailbox *box) {
    (void)staff;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool started = pthread_create(&thread, NULL, serve, box) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_detach(thread);
    return started;
}

void tenon_parallel_for(void *pool, int64_t count, TenonTask task, void *closure) {
    const struct staff staff = {mailboxes, tenon_get_num_threads() - 1, start_worker};
    staff_for(&staff, pool ? *(const int64_t *)pool : MAX_THREADS, count, task, closure);
}
