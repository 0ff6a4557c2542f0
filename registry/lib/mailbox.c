#include "registry/lib/mailbox.h"

#include "registry/lib/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SPIN_NANOSECONDS = 300 * 1000 };

/* The caller that reserves a mailbox owns it until it sets FREE again. */
enum { VACANT, FREE, RESERVED, OFFERED, TAKEN, DONE, DISMISSED };

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* `wanted` has a bit for each state that ends the wait. */
static void await(struct mailbox *box, unsigned wanted) {
    uint64_t deadline = 0;
    for (unsigned spins = 1;; spins++) {
        const int seen = box->state;
        if (wanted >> seen & 1) return;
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

static void wake(struct mailbox *box) {
    if (box->sleepers > 0) syscall(SYS_futex, &box->state, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void post(struct mailbox *box, int state) {
    box->state = state;
    wake(box);
}

static bool change(struct mailbox *box, int from, int to) {
    return atomic_compare_exchange_strong(&box->state, &from, to);
}

static void run_from(const struct loop *loop, int64_t index) {
    for (; index < loop->count; index = loop->next ? (*loop->next)++ : loop->count) loop->task(loop->closure, index);
}

void mailbox_serve(struct mailbox *box) {
    for (;;) {
        await(box, 1U << OFFERED | 1U << DISMISSED);
        if (change(box, OFFERED, TAKEN)) {
            const struct loop loop = box->loop;
            run_from(&loop, box->first);
            post(box, DONE);
        } else if (change(box, DISMISSED, VACANT)) {
            return;
        }
    }
}

/* A helper that has not yet seen its dismissal stays. */
static bool reserve(const struct staff *staff, struct mailbox *box) {
    if (change(box, FREE, RESERVED) || change(box, DISMISSED, RESERVED)) return true;
    if (!change(box, VACANT, RESERVED)) return false;
    if (staff->hire(staff, box)) return true;
    box->state = VACANT;
    return false;
}

void staff_for(const struct staff *staff, int64_t most, int64_t count, TenonTask task, void *closure) {
    struct mailbox *helpers[MAX_THREADS - 1];
    int64_t hired = 0;
    for (int64_t i = 0; i < staff->count && hired + 1 < count && hired + 1 < most; i++)
        if (reserve(staff, &staff->boxes[i])) helpers[hired++] = &staff->boxes[i];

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
        else await(helpers[i], 1U << DONE);
        atomic_store_explicit(&helpers[i]->state, FREE, memory_order_release);
    }
}

void staff_dismiss(const struct staff *staff) {
    for (struct mailbox *box = staff->boxes; box < staff->boxes + staff->count; box++)
        if (box->state == FREE && change(box, FREE, DISMISSED)) wake(box);
}
