/* The caller takes tasks too, so a busy pool delays nobody. A helper lingers for the call's next loop: an LSTM has
 * one or two a step, and waking a thread takes longer than they do. */
#include "registry/hosts/jax/team.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

enum { SPINS_PER_YIELD = 256, LINGER_SPINS = 64 * SPINS_PER_YIELD };

struct team {
    _Atomic int64_t untaken, unfinished; /* tasks of the current loop */
    TenonTask task;
    void *closure;
    int64_t count;
    atomic_bool ended;
    _Atomic int64_t members; /* The caller and the scheduled helpers, which may outlive it. The last frees the team. */
    int64_t most_members;
    const struct xla_frame *frame;
};

static void spin(int64_t turn) {
    if (turn % SPINS_PER_YIELD == 0) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* A loop cannot end before a task that was taken has, so its fields are read only after taking one. */
static bool run_one(struct team *team) {
    for (int64_t untaken = team->untaken; untaken > 0;) {
        if (!atomic_compare_exchange_weak(&team->untaken, &untaken, untaken - 1)) continue;
        team->task(team->closure, team->count - untaken);
        team->unfinished--;
        return true;
    }
    return false;
}

static void leave(struct team *team) {
    if (--team->members == 0) free(team);
}

static void help(void *argument) {
    struct team *team = argument;
    for (int64_t idle = 1; idle < LINGER_SPINS && !team->ended; idle++) {
        if (run_one(team)) idle = 0;
        else spin(idle);
    }
    leave(team);
}

static bool succeeded(const struct xla_api *api, struct xla_error *error) {
    if (error) api->destroy_error(XLA_ARGUMENTS(destroy_error, error));
    return !error;
}

static bool hire(struct team *team) {
    const struct xla_api *api = team->frame->api;
    team->members++;
    if (succeeded(api, api->schedule(XLA_ARGUMENTS(schedule, team->frame->context, help, team)))) return true;
    team->members--;
    return false;
}

static void parallel_for(void *pool, int64_t count, TenonTask task, void *closure) {
    struct team *team = pool;
    if (count <= 0) return;
    team->task = task;
    team->closure = closure;
    team->count = count;
    team->unfinished = count - 1;
    team->untaken = count - 1;
    int64_t wanted = (count < team->most_members ? count : team->most_members) - team->members;
    while (wanted > 0 && hire(team)) wanted--;
    task(closure, 0);
    for (int64_t turn = 1; team->unfinished > 0; turn++)
        if (!run_one(team)) spin(turn);
}

bool team_begin(const struct xla_frame *frame, TenonContext *context) {
    int64_t threads;
    if (!succeeded(frame->api, frame->api->count_threads(XLA_ARGUMENTS(count_threads, frame->context, &threads))))
        threads = 1;
    struct team *team = malloc(sizeof *team);
    if (!team) return false;
    *team = (struct team){.members = 1, .most_members = threads, .frame = frame};
    context->parallel_for = parallel_for;
    context->pool = team;
    context->concurrency = threads;
    return true;
}

void team_end(const TenonContext *context) {
    struct team *team = context->pool;
    team->ended = true;
    leave(team);
}
