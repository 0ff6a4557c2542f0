#include "plugin/ops/conv/choose.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Those that are quick to rule out, or to beat, come last. */
static const struct algorithm *const algorithms[] = {&transform_algorithm, &depthwise_algorithm, &doubling_algorithm,
                                                     &direct_algorithm,    &matmul_algorithm,    &planar_algorithm,
                                                     &col2im_algorithm,    &onednn_algorithm};

static const struct algorithm *forced;

__attribute__((constructor)) static void read_environment(void) {
    const char *name = getenv("TENON_ALGORITHM");
    for (size_t i = 0; name && i < COUNT_OF(algorithms); i++)
        if (strcasecmp(name, algorithms[i]->name) == 0) forced = algorithms[i];
}

static bool estimate(const struct problem *p, const struct algorithm *algorithm, double rival, struct choice *choice) {
    memset(choice, 0, sizeof *choice);
    choice->algorithm = algorithm;
    algorithm->estimate(p, rival, &choice->plan);
    return choice->plan.outline.cycles < IMPOSSIBLE;
}

/* Weighing the algorithms would take longer than any of them. */
static bool is_tiny(const struct problem *p) {
    return view_elements(&p->y) <= 512 && p->g.groups <= 4 && plain_products(&p->g) <= 8192;
}

void choose_algorithm(const struct problem *p, struct choice *choice) {
    if (forced && estimate(p, forced, IMPOSSIBLE, choice)) return;
    if (is_tiny(p) && estimate(p, p->g.transposed ? &col2im_algorithm : &planar_algorithm, 0, choice)) return;
    choice->plan.outline.cycles = IMPOSSIBLE;
    for (size_t i = 0; i < COUNT_OF(algorithms); i++) {
        struct choice trial;
        const double least = choice->plan.outline.cycles;
        if (estimate(p, algorithms[i], least, &trial) && trial.plan.outline.cycles < least) *choice = trial;
    }
}

void choose_exact_algorithm(const struct problem *p, struct choice *choice) {
    estimate(p, p->g.transposed ? &col2im_algorithm : &exact_planar_algorithm, is_integer(p) ? IMPOSSIBLE : 0, choice);
}

bool choose_for_designed(const struct problem *p, const struct choice *usual, struct choice *choice) {
    return usual->algorithm == &transform_algorithm && forced != &transform_algorithm &&
           estimate(p, &direct_algorithm, IMPOSSIBLE, choice);
}
