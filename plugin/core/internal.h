/* What the files of the core share with each other, and not with operators. */
#ifndef TENON_CORE_INTERNAL_H
#define TENON_CORE_INTERNAL_H

#include "plugin/core/op.h"

#include <stdatomic.h>

/* args.c */
int arg_slots(const TenonArgSpec *specs, size_t spec_count, size_t given);
bool read_args(struct call *call);
bool check_overlap(struct call *call);

/* attrs.c */
bool read_attrs(struct call *call);

/* records.c */
enum { KEPT_RECORDS = 4 };
struct shelf {
    _Atomic(struct record *) records[KEPT_RECORDS];
    _Atomic uint64_t keys[KEPT_RECORDS]; /* only hints: a record has its own */
    atomic_uint turn;
    atomic_size_t largest; /* the bytes of the largest record so far */
};
void release_memory(struct call *call);
void shelf_clear(struct shelf *shelf);

/* plan.c */
struct shelf *plan_shelf(TenonPlan *plan);
TenonPlan *plan_new(struct call *call);
void plan_free(TenonPlan *plan);
size_t plan_bytes(const TenonPlan *plan);
const struct view *plan_constant(const TenonPlan *plan, int input);

/* report.c */
void log_call(const struct call *call, double start);

#endif
