/* A parallel-for that shows how a call would spread over more cores than the machine has. Its tasks are threads that
 * take turns, a short slice each, so all advance at one pace as they would on cores of their own. The loop would then
 * take as long as its busiest task. Shared caches and memory bandwidth are not modelled. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { SLICE_NS = 30000 };

struct worker {
    pthread_t thread;
    sem_t turn;
    timer_t timer;
    struct worker *next;
    void (*task)(void *closure, int64_t index);
    void *closure;
    int64_t index;
    double busy;
    bool done;
};

static _Thread_local struct worker *self;
static double serial_start, work, span;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void take_turn(void) {
    while (sem_wait(&self->turn)) {
    }
    timer_settime(self->timer, 0, &(struct itimerspec){.it_value.tv_nsec = SLICE_NS}, NULL);
    self->busy -= now();
}

static void pass_turn(void) {
    self->busy += now();
    struct worker *next = self->next;
    while (next->done && next != self) next = next->next;
    sem_post(&next->turn);
}

static void end_slice(int signal_number) {
    (void)signal_number;
    if (self->done) return;
    pass_turn();
    take_turn();
}

static void *run_worker(void *worker) {
    self = worker;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMIN, ._sigev_un._tid = gettid()};
    if (timer_create(CLOCK_MONOTONIC, &event, &self->timer)) abort();
    take_turn();
    self->task(self->closure, self->index);
    self->done = true;
    timer_delete(self->timer);
    pass_turn();
    return NULL;
}

static void end_serial_part(void) {
    const double seconds = now() - serial_start;
    work += seconds;
    span += seconds;
}

#pragma GCC visibility push(default)

/* Keeps the calling thread, and so the workers, on one CPU from now on. */
void simulation_begin(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = end_slice, .sa_flags = SA_RESTART}, NULL);
    work = span = 0;
    serial_start = now();
}

void simulation_parallel_for(void *pool, int64_t count, void (*task)(void *, int64_t), void *closure) {
    (void)pool;
    end_serial_part();
    struct worker workers[count];
    for (int64_t i = 0; i < count; i++) {
        workers[i] = (struct worker){.next = &workers[(i + 1) % count], .task = task, .closure = closure, .index = i};
        sem_init(&workers[i].turn, 0, 0);
        if (pthread_create(&workers[i].thread, NULL, run_worker, &workers[i])) abort();
    }
    sem_post(&workers[0].turn);
    double longest = 0;
    for (int64_t i = 0; i < count; i++) {
        pthread_join(workers[i].thread, NULL);
        work += workers[i].busy;
        longest = workers[i].busy > longest ? workers[i].busy : longest;
    }
    span += longest;
    serial_start = now();
}

/* In seconds since simulation_begin: the time of all threads together, and of the calls had each thread had a core. */
void simulation_end(double *all_threads, double *calls) {
    end_serial_part();
    *all_threads = work;
    *calls = span;
}

#pragma GCC visibility pop
