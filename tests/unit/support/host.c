#include "tests/unit/support/support.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

const TenonOperator *find_operator(const char *name) {
    static const TenonPlugin *plugin;
    if (!plugin) {
        void *library = dlopen(PLUGIN_PATH, RTLD_NOW | RTLD_LOCAL);
        if (!library) {
            fprintf(stderr, "%s\n", dlerror());
            abort();
        }
        plugin = ((TenonGetPlugin)dlsym(library, "tenon_get_plugin"))(TENON_ABI_MAJOR, TENON_ABI_MINOR);
    }
    for (size_t i = 0; i < plugin->operator_count; i++)
        if (strcmp(plugin->operators[i]->name, name) == 0) return plugin->operators[i];
    fprintf(stderr, "no operator %s\n", name);
    abort();
}

struct loop {
    _Atomic int64_t left;
    TenonTask task;
    void *closure;
};

static void *drain(void *argument) {
    struct loop *loop = argument;
    for (int64_t index; (index = --loop->left) >= 0;) loop->task(loop->closure, index);
    return NULL;
}

static void parallel_for(void *pool, int64_t count, TenonTask task, void *closure) {
    const struct test_call *call = pool;
    struct loop loop = {count, task, closure};
    const int helpers = call->order == ORDER_THREADS ? call->threads - 1 : 0;
    pthread_t threads[helpers + 1];
    for (int i = 0; i < helpers; i++)
        if (pthread_create(&threads[i], NULL, drain, &loop) != 0) abort();
    drain(&loop);
    for (int i = 0; i < helpers; i++) pthread_join(threads[i], NULL);
}

static void keep_line(void *user, const char *line) {
    struct test_call *call = user;
    snprintf(call->log, sizeof call->log, "%s", line);
    call->log_lines++;
}

static size_t to_args(struct tensor *const *tensors, TenonArg *args) {
    size_t count = 0;
    for (size_t i = 0; i < MAX_TEST_ARGS; i++) {
        args[i] = tensor_arg(tensors[i]);
        if (tensors[i]) count = i + 1;
    }
    return count;
}

/* Sets the protection of the inputs that have all of `flags`; outputs stay writable. */
static void protect(const struct test_call *call, uint32_t flags, int protection) {
    for (size_t i = 0; i < MAX_TEST_ARGS; i++) {
        const struct tensor *t = call->inputs[i];
        if (t && (t->flags & flags) == flags) mprotect(t->memory, t->memory_bytes, protection);
    }
    for (size_t i = 0; i < MAX_TEST_ARGS; i++) {
        const struct tensor *t = call->outputs[i];
        if (t) mprotect(t->memory, t->memory_bytes, PROT_READ | PROT_WRITE);
    }
}

static void check_infer(const TenonOperator *op, TenonCall call) {
    struct {
        DLTensor tensor;
        int64_t shape[TENON_MAX_RANK], strides[TENON_MAX_RANK];
    } room[MAX_TEST_ARGS] = {0};
    TenonArg asked[MAX_TEST_ARGS];
    const TenonArg *real = call.outputs;
    for (size_t i = 0; i < call.output_count; i++) {
        asked[i] = real[i];
        if (!real[i].tensor) continue;
        room[i].tensor = (DLTensor){.dtype = real[i].tensor->dtype, .shape = room[i].shape, .strides = room[i].strides};
        asked[i].tensor = &room[i].tensor;
    }
    call.outputs = asked;
    CU_ASSERT_EQUAL_FATAL(op->infer(op, &call, NULL), TENON_OK);
    for (size_t i = 0; i < call.output_count; i++) {
        if (!real[i].tensor) continue;
        CU_ASSERT_EQUAL_FATAL(room[i].tensor.ndim, real[i].tensor->ndim);
        CU_ASSERT(memcmp(room[i].shape, real[i].tensor->shape, room[i].tensor.ndim * sizeof(int64_t)) == 0);
    }
}

TenonStatus run_call(struct test_call *test) {
    const TenonOperator *op = find_operator(test->op);
    TenonArg inputs[MAX_TEST_ARGS], outputs[MAX_TEST_ARGS];
    TenonAttr attrs[COUNT_OF(test->attrs)];
    TenonCall call = {TENON_CALL_SIZE, inputs, to_args(test->inputs, inputs), outputs, to_args(test->outputs, outputs),
                      attrs,           0};
    for (size_t i = 0; i < COUNT_OF(attrs); i++)
        if (test->attrs[i].name) attrs[call.attr_count++] = test->attrs[i];
    TenonContext context = {.size = TENON_CONTEXT_SIZE,
                            .message = test->message,
                            .message_bytes = sizeof test->message,
                            .parallel_for = test->threads ? parallel_for : NULL,
                            .pool = test,
                            .concurrency = test->threads,
                            .log = keep_line,
                            .log_user = test};
    test->message[0] = '\0';

    protect(test, 0, PROT_READ);
    TenonPlan *plan = NULL;
    TenonNeeds needs = {.size = TENON_NEEDS_SIZE};
    TenonStatus status = op->create(op, &call, &context, &plan);
    protect(test, TENON_ARG_CONSTANT, PROT_NONE);
    if (status == TENON_OK) status = op->query(op, plan, &call, &context, &needs);
    if (status == TENON_OK) {
        const struct tensor *workspace = tensor_new(U8, SHAPE((int64_t)needs.workspace_bytes), ROW_MAJOR);
        context.workspace = workspace->memory + workspace->memory_bytes - needs.workspace_bytes;
        context.workspace_bytes = needs.workspace_bytes;
        status = op->run(op, plan, &call, &context);
    }
    op->destroy(op, plan);
    protect(test, 0, PROT_READ | PROT_WRITE);
    if (status == TENON_OK) check_infer(op, call);
    return status;
}

bool call_succeeds(struct test_call *call) {
    if (run_call(call) == TENON_OK) return true;
    printf("\n    %s\n", call->message);
    return false;
}

bool call_fails(struct test_call *call, TenonStatus status, const char *words) {
    void *before[MAX_TEST_ARGS] = {0};
    for (size_t i = 0; i < MAX_TEST_ARGS; i++) {
        const struct tensor *t = call->outputs[i];
        if (t) before[i] = memcpy(doubles_new((int64_t)(t->memory_bytes / sizeof(double))), t->memory, t->memory_bytes);
    }
    const TenonStatus got = run_call(call);
    bool untouched = true;
    for (size_t i = 0; i < MAX_TEST_ARGS && status != TENON_BAD_INDEX; i++)
        if (before[i] && memcmp(before[i], call->outputs[i]->memory, call->outputs[i]->memory_bytes) != 0)
            untouched = false;
    if (got == status && strstr(call->message, words) && untouched) return true;
    printf("\n    status %d, outputs %s: %s\n", got, untouched ? "untouched" : "changed", call->message);
    return false;
}
