/* Helpers stay for all the loops of a call, since waking one of XLA's threads takes longer than a short loop. */
#include "registry/hosts/jax/team.h"

/* Static, as a helper may start after the call that asked for it has ended. */
static struct mailbox mailboxes[MAX_THREADS - 1];

static bool succeeded(const struct xla_api *api, struct xla_error *error) {
    if (error) api->destroy_error(XLA_ARGUMENTS(destroy_error, error));
    return !error;
}

static void help(void *box) {
    mailbox_serve(box);
}

static bool hire(const struct staff *staff, struct mailbox *box) {
    const struct xla_frame *frame = ((const struct team *)staff)->frame;
    return succeeded(frame->api, frame->api->schedule(XLA_ARGUMENTS(schedule, frame->context, help, box)));
}

static void parallel_for(void *team, int64_t count, TenonTask task, void *closure) {
    staff_for(team, MAX_THREADS, count, task, closure);
}

void team_begin(struct team *team, const struct xla_frame *frame, TenonContext *context) {
    int64_t threads;
    if (!succeeded(frame->api, frame->api->count_threads(XLA_ARGUMENTS(count_threads, frame->context, &threads))))
        threads = 1;
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    *team = (struct team){{mailboxes, threads - 1, hire}, frame};
    context->parallel_for = parallel_for;
    context->pool = team;
    context->concurrency = threads;
}

void team_end(const struct team *team) {
    staff_dismiss(&team->staff);
}
