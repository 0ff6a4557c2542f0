/* oneDNN called directly. A chain is a list of primitives, built and with weights packed beforehand, that takes and
 * returns the caller's layout. It lives as long as its process, which serves one case. */
#include <dlpack/dlpack.h>
#include <oneapi/dnnl/dnnl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ARGS = 10 };

struct step {
    dnnl_primitive_t primitive;
    dnnl_exec_arg_t args[MAX_ARGS];
    int arg_count;
    struct step *next;
};

struct chain {
    struct step *first;
};

/* A tensor of the caller's, and when it is brought into the primitive's own layout. */
struct operand {
    int arg;
    enum { INPUT, WEIGHT, OUTPUT } role;
    const DLTensor *tensor;
};

static dnnl_engine_t engine;
static dnnl_stream_t stream;

#define MUST(call) must(call, #call)
static void must(dnnl_status_t status, const char *call) {
    if (status == dnnl_success) return;
    (void)fprintf(stderr, "%s failed with status %d\n", call, status);
    exit(EXIT_FAILURE);
}

/* With dnnl_format_tag_undef, the tensor's own strides. */
static dnnl_memory_desc_t describe(const DLTensor *tensor, dnnl_format_tag_t tag) {
    if (!tensor) return NULL;
    const dnnl_data_type_t type = tensor->dtype.code == kDLBfloat ? dnnl_bf16
                                  : tensor->dtype.bits == 16      ? dnnl_f16
                                                                  : dnnl_f32;
    dnnl_memory_desc_t desc;
    if (tag) MUST(dnnl_memory_desc_create_with_tag(&desc, tensor->ndim, tensor->shape, type, tag));
    else MUST(dnnl_memory_desc_create_with_strides(&desc, tensor->ndim, tensor->shape, type, tensor->strides));
    return desc;
}

static dnnl_memory_desc_t as_given(const DLTensor *tensor) {
    return describe(tensor, dnnl_format_tag_undef);
}

static dnnl_memory_t memory(const_dnnl_memory_desc_t desc, void *data) {
    dnnl_memory_t result;
    MUST(dnnl_memory_create(&result, desc, engine, data));
    return result;
}

static struct step *new_step(dnnl_primitive_desc_t desc) {
    struct step *step = calloc(1, sizeof *step);
    if (!step) abort();
    MUST(dnnl_primitive_create(&step->primitive, desc));
    return step;
}

static struct step *new_reorder(dnnl_memory_t from, dnnl_memory_t to) {
    const_dnnl_memory_desc_t from_desc, to_desc;
    MUST(dnnl_memory_get_memory_desc(from, &from_desc));
    MUST(dnnl_memory_get_memory_desc(to, &to_desc));
    dnnl_primitive_desc_t desc;
    MUST(dnnl_reorder_primitive_desc_create(&desc, from_desc, engine, to_desc, engine, NULL));
    struct step *step = new_step(desc);
    step->args[step->arg_count++] = (dnnl_exec_arg_t){DNNL_ARG_FROM, from};
    step->args[step->arg_count++] = (dnnl_exec_arg_t){DNNL_ARG_TO, to};
    return step;
}

static void run_steps(const struct step *step) {
    for (; step; step = step->next) MUST(dnnl_primitive_execute(step->primitive, stream, step->arg_count, step->args));
    MUST(dnnl_stream_wait(stream));
}

static void append(struct step **list, struct step *step) {
    while (*list) list = &(*list)->next;
    *list = step;
}

/* Adds a primitive, between the reorders that its operands need. */
static void add(struct chain *chain, dnnl_primitive_desc_t desc, const struct operand *operands, int count) {
    struct step *step = new_step(desc), *packing = NULL;
    struct step **const lists[] = {[INPUT] = &chain->first, [WEIGHT] = &packing, [OUTPUT] = &step};
    for (const struct operand *o = operands; o < operands + count; o++) {
        if (!o->tensor) continue;
        const const_dnnl_memory_desc_t wanted = dnnl_primitive_desc_query_md(desc, dnnl_query_exec_arg_md, o->arg);
        dnnl_memory_t given = memory(as_given(o->tensor), o->tensor->data), own = given;
        if (!dnnl_memory_desc_equal(wanted, as_given(o->tensor))) {
            own = memory(wanted, DNNL_MEMORY_ALLOCATE); // NOLINT(performance-no-int-to-ptr)
            append(lists[o->role], o->role == OUTPUT ? new_reorder(own, given) : new_reorder(given, own));
        }
        step->args[step->arg_count++] = (dnnl_exec_arg_t){o->arg, own};
    }
    run_steps(packing);
    append(&chain->first, step);
}

#pragma GCC visibility push(default)

struct chain *chain_create(void) {
    if (!engine) {
        MUST(dnnl_engine_create(&engine, dnnl_cpu, 0));
        MUST(dnnl_stream_create(&stream, engine, dnnl_stream_default_flags));
    }
    return calloc(1, sizeof(struct chain));
}

void chain_run(const struct chain *chain) {
    run_steps(chain->first);
}

void chain_add_reorder(struct chain *chain, const DLTensor *x, const DLTensor *y) {
    append(&chain->first, new_reorder(memory(as_given(x), x->data), memory(as_given(y), y->data)));
}

/* The data layouts that a convolution may work in, by rank. */
static const dnnl_format_tag_t layouts[][3] = {
    {dnnl_nwc, dnnl_nhwc, dnnl_ndhwc},
    {dnnl_ncw, dnnl_nchw, dnnl_ncdhw},
    {dnnl_nCw16c, dnnl_nChw16c, dnnl_nCdhw16c},
    {dnnl_nCw8c, dnnl_nChw8c, dnnl_nCdhw8c},
};

/* `geometry` holds the strides, zero-based dilations, left and right paddings. Returns false if oneDNN has only its
 * scalar reference code for that row of `layouts`. */
bool chain_add_conv(struct chain *chain, const DLTensor *x, const DLTensor *weight, const DLTensor *bias,
                    const DLTensor *y, const dnnl_dims_t geometry[4], int layout, bool transposed) {
    const dnnl_format_tag_t tag = layouts[layout][x->ndim - 3];
    dnnl_primitive_desc_t desc;
    if ((transposed ? dnnl_deconvolution_forward_primitive_desc_create
                    : dnnl_convolution_forward_primitive_desc_create)(
            &desc, engine, dnnl_forward_inference, transposed ? dnnl_deconvolution_direct : dnnl_convolution_direct,
            describe(x, tag), describe(weight, dnnl_format_tag_any), as_given(bias), describe(y, tag), geometry[0],
            geometry[1], geometry[2], geometry[3], NULL) != dnnl_success)
        return false;
    const char *name;
    MUST(dnnl_primitive_desc_query(desc, dnnl_query_impl_info_str, 0, (void *)&name));
    if (strstr(name, "ref")) return false;
    const struct operand operands[] = {
        {DNNL_ARG_SRC, INPUT, x},
        {DNNL_ARG_WEIGHTS, WEIGHT, weight},
        {DNNL_ARG_BIAS, WEIGHT, bias},
        {DNNL_ARG_DST, OUTPUT, y},
    };
    add(chain, desc, operands, sizeof operands / sizeof *operands);
    return true;
}

/* One layer, since oneDNN's stacks do not mix directions. `weight_hr` may be NULL. */
void chain_add_lstm(struct chain *chain, const DLTensor *x, const DLTensor *h0, const DLTensor *c0,
                    const DLTensor *weight_ih, const DLTensor *weight_hh, const DLTensor *weight_hr,
                    const DLTensor *bias, const DLTensor *y, const DLTensor *h_n, const DLTensor *c_n) {
    const dnnl_format_tag_t any = dnnl_format_tag_any;
    dnnl_primitive_desc_t desc;
    MUST(dnnl_lstm_forward_primitive_desc_create(
        &desc, engine, dnnl_forward_inference,
        h0->shape[1] == 2 ? dnnl_bidirectional_concat : dnnl_unidirectional_left2right, as_given(x), as_given(h0),
        as_given(c0), describe(weight_ih, any), describe(weight_hh, any), NULL, describe(weight_hr, any),
        as_given(bias), as_given(y), as_given(h_n), as_given(c_n), 0, NULL));
    const struct operand operands[MAX_ARGS] = {
        {DNNL_ARG_SRC_LAYER, INPUT, x},
        {DNNL_ARG_SRC_ITER, INPUT, h0},
        {DNNL_ARG_SRC_ITER_C, INPUT, c0},
        {DNNL_ARG_WEIGHTS_LAYER, WEIGHT, weight_ih},
        {DNNL_ARG_WEIGHTS_ITER, WEIGHT, weight_hh},
        {DNNL_ARG_WEIGHTS_PROJECTION, WEIGHT, weight_hr},
        {DNNL_ARG_BIAS, WEIGHT, bias},
        {DNNL_ARG_DST_LAYER, OUTPUT, y},
        {DNNL_ARG_DST_ITER, OUTPUT, h_n},
        {DNNL_ARG_DST_ITER_C, OUTPUT, c_n},
    };
    add(chain, desc, operands, MAX_ARGS);
}

#pragma GCC visibility pop
