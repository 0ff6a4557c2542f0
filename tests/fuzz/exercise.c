#include "tests/fuzz/exercise.h"

TenonRegistry *registry;
const TenonPlugin *plugin;
size_t sample_count;

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    registry = registry_with(NULL);
    plugin = tenon_registry_plugin(registry, 0);
    while (sample_at(plugin, sample_count)) sample_count++;
    return 0;
}

bool succeeded(const struct problem *problem, TenonStatus status) {
    REQUIRE(status >= TENON_OK && status <= TENON_BAD_INDEX);
    REQUIRE(status == TENON_OK || problem->message[0]);
    return status == TENON_OK;
}

bool is_small(struct problem *problem) {
    const TenonContext context = {.size = TENON_CONTEXT_SIZE, .concurrency = 8};
    TenonNeeds needs = {.size = TENON_NEEDS_SIZE};
    problem->op->query(problem->op, NULL, &problem->call, &context, &needs);
    EACH_TENSOR (problem, i) {
        const struct view view = view_physical(&problem->tensors[i]->view);
        int64_t lowest = 0, highest = 0;
        if (view_elements(&view) > 0) view_extent(&view, &lowest, &highest);
        if (view_elements(&view) > 1 << 16 || view.item > 64 || highest - lowest > 1 << 22) return false;
    }
    /* Tensors this small justify no more than this, but for a graph's own values. No larger one is ever allocated. */
    REQUIRE(needs.min_workspace_bytes < (size_t)1 << 30 || strcmp(problem->op->name, "graph") == 0);
    return needs.workspace_bytes < 64 << 20;
}

void exercise(struct problem *problem, struct host host) {
    succeeded(problem, host_call(problem, host));
    problem->context.concurrency = 1;
    succeeded(problem, problem_run(registry, problem));
    tenon_forget(registry, NULL);
}
