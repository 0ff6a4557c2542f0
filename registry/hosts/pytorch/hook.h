/* Kernels that stand in for PyTorch's own in its dispatcher, below autograd, and pass on what Tenon declines. */
#ifndef TENON_TORCH_HOOK_H
#define TENON_TORCH_HOOK_H

#include "registry/hosts/pytorch/shim.h"

enum { MAX_TENSORS = 3, MAX_VALUES = 5 };

/* One argument of an ATen operator. An integer or a switch is a list of one; a None has neither tensor nor values. */
struct argument {
    AtenTensorHandle tensor;
    StableListHandle list;
    int64_t count;
    int64_t values[MAX_VALUES];
};

struct hook_call;

struct hook {
    const char *name;      /* in ATen */
    const char *op;        /* in the plugins */
    const char *signature; /* T: tensor, L: list of integers or switches, i: one of those; t, l: optional. */
    int rank;              /* its spatial axes, if they are fixed */
    BoxedKernel kernel;

    /* Sets the results, or returns false. */
    bool (*take)(struct hook_call *call);

    /* Runs the stock kernel without a detour through Python, and returns false if that fails. May be NULL. */
    bool (*pass)(struct hook_call *call);

    PyObject *stock; /* the kernels that it stands in for, as a Python function */
};

struct hook_call {
    const struct hook *hook;
    struct argument args[11];
    int arg_count;
    AtenTensorHandle results[MAX_TENSORS];

    /* The call to the plugin, as far as the hook has put it together. */
    struct tensor inputs[MAX_TENSORS];
    size_t input_count;
    bool unbatched;
    struct fresh outputs[MAX_TENSORS];
    size_t output_count;
    TenonAttr attrs[5];
    size_t attr_count;
};

void hook_handle(const struct hook *hook, StableIValue *stack, uint64_t result_count);

/* The dispatcher passes a kernel no state, so each hook needs a function of its own. */
#define DEFINE_HOOK(aten_name, ...)                                                             \
    static void aten_name##_kernel(StableIValue *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments;                                                                        \
        hook_handle(&aten_name##_hook, stack, results);                                         \
    }                                                                                           \
    struct hook aten_name##_hook = {.name = #aten_name, .kernel = aten_name##_kernel, __VA_ARGS__}

extern struct hook convolution_hook, convolution_backward_hook, max_pool2d_with_indices_hook,
    max_pool3d_with_indices_hook, max_pool2d_with_indices_backward_hook, max_pool3d_with_indices_backward_hook,
    max_unpool2d_hook, max_unpool3d_hook, gather_hook;

/* ---- For `take`. All that return false have counted the call as declined. ---- */

bool hook_decline(const struct hook_call *call, const char *reason);

/* Appends an argument to the inputs, with a batch dimension if the hook has a rank and the tensor lacks one. */
bool hook_input(struct hook_call *call, int arg);

/* Appends an output, which becomes the result of the same number. */
void hook_output(struct hook_call *call, bool wanted, bool channels_last);

/* Appends an attribute from an argument whose values are all at least `least`, and fit 32 bits as stock needs. */
bool hook_attr(struct hook_call *call, const char *name, int arg, int64_t least);

/* Runs the plugin. With TENON_RUN_WEIGHTS_CHANGE in `flags`, frozen weights still count as constant. */
bool hook_run(struct hook_call *call, uint32_t flags);

/* Calls a function of tenon.torch._hooks on `count` arguments from `first`, and tells if it answered True. */
bool hook_ask(const struct hook_call *call, const char *question, int first, int count);

/* One value stands for all axes. */
static inline int64_t axis_value(const struct argument *arg, int axis) {
    return arg->values[axis < arg->count ? axis : 0];
}

/* Whether PyTorch takes a 4D or 5D tensor for channels-last, and so gives results that layout. */
bool looks_channels_last(const DLTensor *tensor);

/* ---- For Python ---- */

PyObject *hooks_install(PyObject *module, PyObject *helper_module);
PyObject *hooks_remove(PyObject *module, PyObject *unused);

#endif
