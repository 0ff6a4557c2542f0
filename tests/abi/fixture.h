/* What the tests of libtenon share. */
#ifndef TENON_TEST_FIXTURE_H
#define TENON_TEST_FIXTURE_H

#include "registry/cli/host.h"
#include "tests/unit/support/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <tenon/registry.h>

/* For what a test needs rather than what it tests, and for threads, which CUnit does not serve. */
#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), abort()))

/* A registry with one plugin; NULL is libtenon_cpu.so. */
static inline TenonRegistry *registry_with(const char *path) {
    TenonRegistry *registry = tenon_registry_create();
    REQUIRE(registry && tenon_registry_open(registry, path, NULL) == TENON_OK);
    return registry;
}

static inline struct problem *problem_in(const TenonPlugin *plugin, const char *text, struct problem_memory memory) {
    struct problem *problem = malloc(sizeof *problem);
    REQUIRE(problem);
    if (problem_build(problem, plugin, text, memory) == TENON_OK) return problem;
    fprintf(stderr, "%s: %s\n", text, problem->message);
    abort();
}

static inline struct problem *problem_new(TenonRegistry *registry, const char *text, uint64_t seed) {
    return problem_in(tenon_registry_plugin(registry, 0), text, (struct problem_memory){.seed = seed});
}

static inline void problem_delete(struct problem *problem) {
    problem_free(problem);
    free(problem);
}

/* Runs it from the outputs' first contents, so that an add-to output gets the same result every time. */
static inline TenonStatus problem_run(TenonRegistry *registry, struct problem *problem) {
    EACH_TENSOR (problem, i) {
        if (is_output_index(i)) problem_reset(problem, i, 0xFF);
    }
    return tenon_run(registry, problem->op->name, &problem->call, &problem->context, 0);
}

/* Large enough for several workers, which few of these operators' own samples are. */
static const char *const shared_problems[] = {
    "lstm x=6x9x40 weight_ih=1024x40 weight_hh=1024x128 bias_ih=1024 weight_hr=128x256 y=: h_n=: c_n=:",
    "lstm x=12x1x64 weight_ih=1024x64 weight_hh=1024x256 weight_ih[1]=1024x256 weight_hh[1]=1024x256 y=:",
    "conv x=1x32x48x48 weight=32x32x3x3 padding=1",
    "conv_backward dy=1x24x2000 x=1x24x2000 weight=24x24x5 padding=2 padding_mode=circular dx=: dweight=: dbias=:",
    ("graph input=1x24x48x48 weight=24x24x3x3 output=: program=x=input(0);w=weight(0);c=conv(x,w,padding=1);"
     "n=instance_norm(c);a=silu(n);d=conv(a,w,padding=1);y=resize(d,scales=[2,2],mode=linear);output(y)"),
    "max_pool x=1x24x80x80 kernel=3 stride=2 indices=:",
    "max_unpool x=2x32x24x24:cl indices=2x32x24x24:cl:i64:0..2303 kernel=2",
    "avg_unpool x=1x24x40x40 kernel=2",
    "convert x=2x40x48x48 y=:cl:bf16",
};

/* The samples of libtenon_cpu.so and then the problems above, in one list; NULL past the last. */
static inline const char *sample_at(const TenonPlugin *plugin, size_t index) {
    for (size_t i = 0; i < plugin->operator_count; index -= plugin->operators[i++]->sample_count)
        if (index < plugin->operators[i]->sample_count) return plugin->operators[i]->samples[index];
    return index < COUNT_OF(shared_problems) ? shared_problems[index] : NULL;
}

#define EACH_SAMPLE(plugin, text) for (size_t sample = 0; ((text) = sample_at(plugin, sample)); sample++)

/* Puts `number` in place of the which-th number of a problem, and with `all` of every size or value that equals it.
 * Returns false if there are too few. */
static inline bool renumber(const char *problem, size_t which, const char *number, bool all, char *text, size_t bytes) {
    const char *digits = "0123456789", *chosen = problem + strcspn(problem, digits);
    for (; which > 0 && *chosen; which--) {
        chosen += strspn(chosen, digits);
        chosen += strcspn(chosen, digits);
    }
    const size_t length = strspn(chosen, digits);
    FILE *stream = fmemopen(text, bytes, "w");
    REQUIRE(stream);
    for (const char *at = problem; *at;) {
        const size_t run = strspn(at, digits);
        const bool is_size = run > 0 && at > problem && strchr("=x,", at[-1]);
        if (is_size && (at == chosen || (all && run == length && memcmp(at, chosen, run) == 0))) fputs(number, stream);
        else fwrite(at, 1, run ? run : 1, stream);
        at += run ? run : 1;
    }
    fclose(stream);
    return length > 0;
}

/* The output of probe_plugin.c's operator. */
struct probed {
    double sum, pack, workers;
};

static inline struct probed probe(TenonRegistry *registry, struct problem *problem) {
    REQUIRE(problem_run(registry, problem) == TENON_OK);
    const struct view *y = &problem->tensors[PROBLEM_MAX_ARGS]->view;
    return (struct probed){element_value(y, 0), element_value(y, 1), element_value(y, 2)};
}

/* The sum that it must give. */
static inline double probe_sum(const struct problem *problem) {
    double sum = 0;
    for (size_t t = 1; t < problem->call.input_count; t++)
        for (int64_t i = 0; problem->tensors[t] && i < view_elements(&problem->tensors[t]->view); i++)
            sum += (double)(i + 1) * element_value(&problem->tensors[t]->view, i);
    return sum;
}

#endif
