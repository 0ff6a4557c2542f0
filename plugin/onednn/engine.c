#include "plugin/onednn/engine.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static dnnl_engine_t engine;

/* Making a primitive locks oneDNN's cache. A child that was forked meanwhile would wait for that lock forever. */
static pthread_mutex_t creating = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) {
    pthread_mutex_lock(&creating);
}

static void unlock(void) {
    pthread_mutex_unlock(&creating);
}

__attribute__((constructor)) static void guard_fork(void) {
    pthread_atfork(lock, unlock, unlock);
}

bool heap_has_room(size_t bytes) {
    void *volatile block = malloc(bytes);
    const bool has_room = block != NULL;
    free(block);
    return has_room;
}

static bool is_usable(const_dnnl_primitive_desc_t desc, size_t scratch_bytes) {
    const char *name = "ref";
    dnnl_primitive_desc_query(desc, dnnl_query_impl_info_str, 0, &name);
    const_dnnl_memory_desc_t scratch = dnnl_primitive_desc_query_md(desc, dnnl_query_scratchpad_md, 0);
    /* A deconvolution is named for the convolution that it runs, after a prefix. */
    return (strstr(name, "jit") || strstr(name, "brg")) && !strstr(name, "gemm:") && !strstr(name, "ref") &&
           dnnl_memory_desc_get_size(scratch) <= scratch_bytes;
}

dnnl_primitive_t primitive_create(describe_fn describe, const void *problem, size_t scratch_bytes) {
    if (!heap_has_room(8 << 20)) return NULL;
    lock();
    if (!engine) dnnl_engine_create(&engine, dnnl_cpu, 0);
    dnnl_primitive_attr_t attr = NULL;
    dnnl_primitive_desc_t desc = NULL;
    dnnl_primitive_t primitive = NULL;
    /* The math mode is stated because ONEDNN_DEFAULT_FPMATH_MODE could otherwise lower the precision. */
    if (engine && dnnl_primitive_attr_create(&attr) == dnnl_success &&
        dnnl_primitive_attr_set_scratchpad_mode(attr, dnnl_scratchpad_mode_user) == dnnl_success &&
        dnnl_primitive_attr_set_fpmath_mode(attr, dnnl_fpmath_mode_strict) == dnnl_success &&
        describe(&desc, engine, attr, problem) == dnnl_success && is_usable(desc, scratch_bytes))
        dnnl_primitive_create(&primitive, desc);
    dnnl_primitive_desc_destroy(desc);
    dnnl_primitive_attr_destroy(attr);
    unlock();
    return primitive;
}

void binding_release(struct binding *binding) {
    for (int i = 0; i < BINDING_ROLES; i++) dnnl_memory_destroy(binding->args[i].memory);
    dnnl_stream_destroy(binding->stream);
    *binding = (struct binding){0};
}

bool binding_run(struct binding *binding, const_dnnl_primitive_t primitive, const struct operands *operands) {
    static const int roles[BINDING_ROLES] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST,
                                             DNNL_ARG_SCRATCHPAD};
    const void *const data[BINDING_ROLES] = {operands->source, operands->weights, operands->bias, operands->destination,
                                             operands->scratch};
    const bool fresh = binding->primitive != primitive;
    const_dnnl_primitive_desc_t desc = NULL;
    if (fresh) binding_release(binding);
    bool ok = !fresh || (dnnl_primitive_get_primitive_desc(primitive, &desc) == dnnl_success &&
                         dnnl_stream_create(&binding->stream, engine, dnnl_stream_default_flags) == dnnl_success);
    int count = 0;
    for (int i = 0; ok && i < BINDING_ROLES; i++) {
        if (!data[i]) continue;
        dnnl_exec_arg_t *arg = &binding->args[count++];
        arg->arg = roles[i];
        if (fresh)
            ok = dnnl_memory_create(&arg->memory, dnnl_primitive_desc_query_md(desc, dnnl_query_exec_arg_md, roles[i]),
                                    engine, (void *)data[i]) == dnnl_success;
        else ok = dnnl_memory_set_data_handle(arg->memory, (void *)data[i]) == dnnl_success;
    }
    ok = ok && dnnl_primitive_execute(primitive, binding->stream, count, binding->args) == dnnl_success;
    binding->primitive = ok ? primitive : NULL;
    return ok;
}

bool primitive_run(const_dnnl_primitive_t primitive, const struct operands *operands) {
    struct binding binding = {0};
    const bool ok = binding_run(&binding, primitive, operands);
    binding_release(&binding);
    return ok;
}

dnnl_data_type_t onednn_dtype(enum dtype dtype) {
    static const dnnl_data_type_t types[DTYPE_OTHER + 1] = {
        [DTYPE_F32] = dnnl_f32, [DTYPE_BF16] = dnnl_bf16, [DTYPE_F16] = dnnl_f16,
        [DTYPE_I8] = dnnl_s8,   [DTYPE_U8] = dnnl_u8,     [DTYPE_I32] = dnnl_s32};
    return types[dtype];
}
