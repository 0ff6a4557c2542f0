/* The plans of recent problems. Weighing the algorithms takes as long as a small layer does. */
#ifndef TENON_CONV_RECENT_H
#define TENON_CONV_RECENT_H

#include "plugin/ops/conv/problem.h"

enum { MAX_PLAN_BYTES = 3072 };

/* All that a plan depends on. */
struct plan_key {
    uint64_t hash;
    int64_t words[56];
};

void describe_problem(const struct problem *p, int64_t workers, struct plan_key *key);

/* Neither waits for another thread: the first then finds nothing, and the second does nothing. */
bool recall_plan(const struct plan_key *key, void *plan, size_t bytes);
void remember_plan(const struct plan_key *key, const void *plan, size_t bytes);

#endif
