/* The default threads, for a host that has none. OpenMP's would hang after fork.
 *
 * Each worker has a mailbox. A caller offers tasks 1, 2, ... to the workers that are free, runs task 0, and
 * takes back any offer that is still open. So task i tends to stay on one core, a sleeping worker delays
 * nobody, and concurrent or nested callers share the workers without a lock. */
#include "registry/lib/cgroup.h"
#include "registry/lib/internal.h"

#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MAX_THREADS = 256, SPIN_NANOSECONDS = 300 * 1000 };

/* The caller that reserves a mailbox owns it until it sets FREE again. */
enum { UNBORN, FREE, RESERVED, OFFERED, TAKEN, DONE };

struct loop {
    TenonTask task;
    void *closure;
    int64_t count;
    _Atomic int64_t *next; /* the first task that is nobody's; NULL if there is none */
};

static struct mailbox {
    _Alignas(128) atomic_int state;
    atomic_int sleepers;
    int64_t first;
    struct loop loop;
} mailboxes[MAX_THREADS - 1];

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

uint64_t clock_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static void await(struct mailbox *box, int wanted) {
    uint64_t deadline = 0;
    for (unsigned spins = 1;; spins++) {
        const int seen = box->state;
        if (seen == wanted) return;
        relax();
        if (spins % 512 != 0) continue;
        if (deadline == 0) deadline = clock_nanoseconds() + SPIN_NANOSECONDS;
        if (clock_nanoseconds() < deadline) {
            sched_yield(); /* the thread awaited may want this very core */
            continue;
        }
        box->sleepers++;
        syscall(SYS_futex, &box->state, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        box->sleepers--;
        deadline = 0;
    }
}

static void post(struct mailbox *box, int state) {
    box->state = state;
    if (box->sleepers > 0) syscall(SYS_futex, &box->state, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static bool change(struct mailbox *box, int from, int to) {
    return atomic_compare_exchange_strong(&box->state, &from, to);
}

static void run_from(const struct loop *loop, int64_t index) {
    for (; index < loop->count; index = loop->next ? (*loop->next)++ : loop->count) loop->task(loop->closure, index);
}

static void *serve(void *argument) {
    struct mailbox *box = argument;
    pthread_setname_np(pthread_self(), "tenon");
    struct mask mask;
    if (read_process_mask(&mask)) sched_setaffinity(0, sizeof mask, mask.sets);
    for (;;) {
        await(box, OFFERED);
        if (!change(box, OFFERED, TAKEN)) continue;
        const struct loop loop = box->loop;
        run_from(&loop, box->first);
        post(box, DONE);
    }
    return NULL;
}

/* The host's signals must go to the host's threads. */
static bool start_worker(struct mailbox *box) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool started = pthread_create(&thread, NULL, serve, box) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_detach(thread);
    else box->state = UNBORN;
    return started;
}

static bool reserve(struct mailbox *box) {
    return change(box, FREE, RESERVED) || (change(box, UNBORN, RESERVED) && start_worker(box));
}

void tenon_parallel_for(void *pool, int64_t count, TenonTask task, void *closure) {
    const int64_t most = pool ? *(const int64_t *)pool : MAX_THREADS;
    struct mailbox *helpers[MAX_THREADS - 1];
    int64_t hired = 0;
    for (int64_t i = 0, workers = tenon_get_num_threads() - 1; i < workers && hired + 1 < count && hired + 1 < most;
         i++)
        if (reserve(&mailboxes[i])) helpers[hired++] = &mailboxes[i];

    _Atomic int64_t next = hired + 1;
    const struct loop loop = {task, closure, count, count > hired + 1 ? &next : NULL};
    for (int64_t i = 0; i < hired; i++) {
        helpers[i]->loop = loop;
        helpers[i]->first = i + 1;
        post(helpers[i], OFFERED);
    }
    run_from(&loop, 0);
    for (int64_t i = 0; i < hired; i++) {
        if (helpers[i]->state == OFFERED && change(helpers[i], OFFERED, RESERVED)) run_from(&loop, i + 1);
        else await(helpers[i], DONE);
        atomic_store_explicit(&helpers[i]->state, FREE, memory_order_release);
    }
}
