/* ONNX Runtime does not tell the size of its pool, and the CPUs are no guide: a session may have 4 threads on 64 CPUs,
 * or be made on a thread that is pinned to one. So the threads are counted. Each waits in its first task of a loop
 * until no other has arrived for a while. That misses threads which are busy or late, so it is repeated, ever more
 * rarely. */
#include "registry/hosts/onnxruntime/pool.h"

#include <time.h>

enum { MAX_THREADS = 256 };
enum { POLL_NANOSECONDS = 50 * 1000, QUIET_NANOSECONDS = 1000 * 1000, FIRST_INTERVAL_NANOSECONDS = 200 * 1000 * 1000 };

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

struct census {
    _Atomic int64_t threads, last_arrival;
    atomic_bool closed;
};

static void attend(void *state, size_t index) {
    (void)index;
    struct census *census = state;
    if (census->closed) return;
    census->last_arrival = nanoseconds();
    census->threads++;
    while (!census->closed && nanoseconds() - census->last_arrival < QUIET_NANOSECONDS)
        nanosleep(&(struct timespec){.tv_nsec = POLL_NANOSECONDS}, NULL);
    census->closed = true;
}

static int64_t count_threads(struct pool *pool, OrtKernelContext *host) {
    const int64_t now = nanoseconds();
    int64_t due = pool->next_census;
    if (now < due) return pool->threads;
    const int64_t age = due ? now - pool->first_census : 0;
    if (!atomic_compare_exchange_strong(&pool->next_census, &due, now + FIRST_INTERVAL_NANOSECONDS + age))
        return pool->threads;
    if (!due) pool->first_census = now;
    struct census census = {0};
    succeeded(ort->KernelContext_ParallelFor(host, attend, MAX_THREADS, 0, &census));
    if (census.threads > pool->threads) pool->threads = census.threads;
    return pool->threads;
}

struct loop {
    TenonTask task;
    void *closure;
};

static void run_task(void *state, size_t index) {
    const struct loop *loop = state;
    loop->task(loop->closure, (int64_t)index);
}

/* It fails only in a build without this part of the API, and then has run nothing. */
static void parallel_for(void *host, int64_t count, TenonTask task, void *closure) {
    struct loop loop = {task, closure};
    if (succeeded(ort->KernelContext_ParallelFor(host, run_task, count, 0, &loop))) return;
    for (int64_t index = 0; index < count; index++) task(closure, index);
}

TenonContext pool_context(struct pool *pool, OrtKernelContext *host, char message[MESSAGE_BYTES]) {
    return (TenonContext){.size = TENON_CONTEXT_SIZE,
                          .message = message,
                          .message_bytes = MESSAGE_BYTES,
                          .parallel_for = parallel_for,
                          .pool = host,
                          .concurrency = count_threads(pool, host)};
}
