/* A blocking parallel-for over helpers that wait at mailboxes, whoever's threads they are.
 *
 * A caller offers tasks 1, 2, ... to the helpers that are free, runs task 0, and takes back any offer that is still
 * open. So task i tends to stay on one core, a helper that sleeps or has not started delays nobody, and concurrent or
 * nested callers share the helpers without a lock. */
#ifndef TENON_MAILBOX_H
#define TENON_MAILBOX_H

#include <stdatomic.h>
#include <stdbool.h>
#include <tenon/plugin.h>

enum { MAX_THREADS = 256 };

struct loop {
    TenonTask task;
    void *closure;
    int64_t count;
    _Atomic int64_t *next; /* the first task that is nobody's; NULL if there is none */
};

/* All zeros, it has no helper yet. */
struct mailbox {
    _Alignas(128) atomic_int state;
    atomic_int sleepers;
    int64_t first;
    struct loop loop;
};

struct staff {
    struct mailbox *boxes;
    int64_t count; /* of those to look at, below MAX_THREADS */
    /* Has some thread call mailbox_serve, now or later. Returns false if it cannot. */
    bool (*hire)(const struct staff *staff, struct mailbox *box);
};

/* Runs task(closure, i) for each i < count, on at most `most` threads with the caller's. */
void staff_for(const struct staff *staff, int64_t most, int64_t count, TenonTask task, void *closure);

/* Lets the helpers go that no caller holds. A later loop hires anew. */
void staff_dismiss(const struct staff *staff);

/* Runs what is offered, until it is dismissed. */
void mailbox_serve(struct mailbox *box);

#endif
