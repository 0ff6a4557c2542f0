#include "plugin/ops/conv/engine.h"

#include "plugin/ops/conv/designed.h"
#include "plugin/ops/conv/finite.h"
#include "plugin/ops/conv/recent.h"
#include "plugin/ops/conv/simplify.h"
#include "plugin/tile/copy.h"

#include <string.h>

/* Fixed tiles are cut for this many workers. */
enum { NOMINAL_WORKERS = 8 };

_Static_assert(sizeof(struct conv_plan) <= MAX_PLAN_BYTES, "a plan must fit among the recent ones");

/* The shared workspace starts with the bias. */
static size_t bias_bytes(const struct problem *p) {
    return round_up(p->y.shape[DIM_C], 16) * sizeof(float);
}

static void add_choice(const struct problem *p, int64_t workers, struct choice *choice, struct conv_plan *plan) {
    choice->algorithm->divide(p, p->fixed_tiles ? NOMINAL_WORKERS : workers, &choice->plan);
    const struct outline *outline = &choice->plan.outline;
    plan->tiles = max64(plan->tiles, outline->tiles);
    plan->shared_bytes = max64((int64_t)plan->shared_bytes, (int64_t)(bias_bytes(p) + outline->shared_bytes));
    plan->worker_bytes = max64((int64_t)plan->worker_bytes, (int64_t)outline->worker_bytes);
}

static bool needs_finite_weights(const struct problem *p, const struct outline *outline) {
    return outline->multiplies_padding && reads_zero_padding(&p->g);
}

static void make_plan(const struct problem *given, int64_t workers, struct conv_plan *plan) {
    const struct problem p = simplified(given);
    const struct outline *outline = &plan->usual.plan.outline;
    plan->tiles = 0, plan->shared_bytes = plan->worker_bytes = 0;
    choose_algorithm(&p, &plan->usual);
    add_choice(&p, workers, &plan->usual, plan);
    plan->name = outline->name, plan->cycles = outline->cycles;
    plan->workers = workers_for_cycles(plan->tiles, plan->cycles);
    if (needs_finite_weights(&p, outline) || (outline->ignores_zero_points && p.integers.has_weight_zero_points)) {
        choose_exact_algorithm(&p, &plan->reserve);
        add_choice(&p, is_integer(&p) ? workers : 1, &plan->reserve, plan);
    } else if (choose_for_designed(&p, &plan->usual, &plan->reserve)) {
        add_choice(&p, workers, &plan->reserve, plan);
    } else {
        plan->reserve.algorithm = NULL;
    }
}

void conv_schedule(const struct problem *p, int64_t workers, struct conv_plan *plan) {
    struct plan_key key;
    describe_problem(p, workers, &key);
    if (recall_plan(&key, plan, sizeof *plan)) return;
    make_plan(p, workers, plan);
    remember_plan(&key, plan, sizeof *plan);
}

bool conv_repays_hash(const struct problem *given, const struct conv_plan *plan) {
    /* Finding a plan takes about as long as waking a thread. */
    if (given->constant || plan->cycles < 2 * machine.costs.wake) return false;
    struct problem p = *given;
    p.constant = true;
    p = simplified(&p);
    struct choice kept;
    choose_algorithm(&p, &kept);
    const double hash = (double)view_elements(&p.weight) * p.weight.item / machine.costs.hash_bytes;
    return kept.plan.outline.cycles + hash < 0.985 * plan->cycles;
}

/* `shared` starts with the bias. */
static bool run_choice(struct call *call, const struct problem *p, const struct choice *choice, char *shared) {
    return call->status == TENON_OK && choice->algorithm->run(call, p, &choice->plan, shared + bias_bytes(p));
}

bool conv_run(struct call *call, const struct problem *given, const struct conv_plan *plan, char *shared) {
    struct problem p = simplified(given);
    const struct view biases = view_dense(shared, DTYPE_F32, 1, &p.y.shape[DIM_C]);
    if (p.bias.present) copy_view(&biases, &p.bias);
    else memset(shared, 0, bias_bytes(&p));
    p.biases = (const float *)shared;
    if (!plan->reserve.algorithm) return run_choice(call, &p, &plan->usual, shared);
    if (plan->reserve.algorithm == &direct_algorithm) {
        if (!looks_designed(&p.weight)) return run_choice(call, &p, &plan->usual, shared);
    } else {
        const bool checks_after = !is_integer(&p) && shows_in_corners(&p) && !plan->usual.plan.outline.skips_padding;
        if (is_integer(&p) ? !p.integers.has_weight_zero_points : checks_after || has_finite_weights(call, &p)) {
            if (!run_choice(call, &p, &plan->usual, shared)) return false;
            if (!checks_after || has_finite_corners(&p) || has_finite_weights(call, &p)) return true;
        }
    }
    call->algorithm = plan->reserve.plan.outline.name;
    return run_choice(call, &p, &plan->reserve, shared);
}
