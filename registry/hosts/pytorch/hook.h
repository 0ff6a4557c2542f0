/* Hooks stand in for PyTorch's own kernels, below autograd. Each holds the rules for which calls Tenon takes. From
 * PyTorch 2.14 on they are reached from kernels in C (dispatch.c), and before that from Python (functions.c). */
#ifndef TENON_TORCH_HOOK_H
#define TENON_TORCH_HOOK_H

#include "registry/hosts/pytorch/shim.h"

enum { MAX_ARGUMENTS = 13, MAX_TENSORS = 3, MAX_VALUES = 5 };

/* One argument of an ATen operator. An integer or a switch is a list of one; a None has neither tensor nor values. */
struct argument {
    AtenTensorHandle tensor;
    StableListHandle list; /* the dispatcher's own, which may be longer than `values` */
    bool is_list;
    int64_t count;
    int64_t values[MAX_VALUES];
};

struct hook_call;

struct hook {
    const char *name; /* in ATen, with its namespace */
    const char *op;   /* in the plugins */
    /* T: tensor, L: list of integers or switches, i: one of those; t, l: optional; k: an i that changes no result. */
    const char *signature;
    int results;
    int rank; /* its spatial axes, if they are fixed */
    BoxedKernel kernel;

    /* Sets the results, or returns false. */
    bool (*take)(struct hook_call *call);

    /* Runs the stock kernel without a detour through Python, and returns false if that fails. May be NULL. */
    bool (*pass)(struct hook_call *call);

    PyObject *stock; /* the kernels that it stands in for: a Python function for the CPU, and one for CUDA */
};

struct hook_call {
    const struct hook *hook;
    struct argument args[MAX_ARGUMENTS];
    int arg_count;
    AtenTensorHandle results[MAX_TENSORS];

    /* The call to the plugin, as far as the hook has put it together. */
    const char *op;
    struct tensor inputs[MAX_TENSORS];
    size_t input_count;
    bool unbatched;
    struct fresh outputs[MAX_TENSORS];
    size_t output_count;
    TenonAttr attrs[5];
    size_t attr_count;
};

/* ---- Where the hooks take calls ---- */

/* After enable(), everywhere. Otherwise only in a scope, which a thread enters with a function that torch.compile has
 * given to Tenon's backend. */
enum scope { SCOPE_NONE, SCOPE_COMPILED, SCOPE_TRAINING /* a compiled training step, which autograd does not see */ };
extern _Atomic bool hooks_everywhere;
extern _Thread_local enum scope hook_scope;

static inline bool hooks_are_active(void) {
    return hooks_everywhere || hook_scope != SCOPE_NONE;
}

/* ---- For the two ways of reaching a hook ---- */

extern struct hook *const hooks[]; /* ends with NULL */

/* Starts a call without arguments. hook_end releases those that it has by then. */
void hook_begin(struct hook_call *call, const struct hook *hook);
void hook_end(struct hook_call *call);

/* Whether the arguments are fit for `take` and `pass`: no tensor is missing, and no list is too long. */
bool hook_is_complete(const struct hook_call *call);

/* With the GIL: `count` arguments from `first`, as a tuple. */
PyObject *hook_arguments(const struct hook_call *call, int first, int count);

/* ---- Kernels in C (dispatch.c) ---- */

void hook_handle(const struct hook *hook, StableIValue *stack);

/* The dispatcher passes a kernel no state, so each hook needs a function of its own. */
#define DEFINE_NAMED_HOOK(id, aten_name, ...)                                            \
    static void id##_kernel(StableIValue *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments, (void)results;                                                  \
        hook_handle(&id##_hook, stack);                                                  \
    }                                                                                    \
    struct hook id##_hook = {.name = "aten::" aten_name, .kernel = id##_kernel, __VA_ARGS__}
#define DEFINE_HOOK(id, ...) DEFINE_NAMED_HOOK(id, #id, __VA_ARGS__)

extern struct hook convolution_hook, convolution_backward_hook, max_pool2d_with_indices_hook,
    max_pool3d_with_indices_hook, max_pool2d_with_indices_backward_hook, max_pool3d_with_indices_backward_hook,
    max_unpool2d_hook, max_unpool3d_hook, gather_hook;

/* A `pass` through the operator's form with output arguments, which is an operator of its own and so not hooked. The
 * first result has the dtype of the first argument, and a second one holds indices. */
bool hook_pass_to_out_form(struct hook_call *call);

PyObject *hooks_install(PyObject *module, PyObject *stock_kernels);
PyObject *hooks_remove(PyObject *module, PyObject *unused);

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

/* One value stands for all axes. */
static inline int64_t axis_value(const struct argument *arg, int axis) {
    return arg->values[axis < arg->count ? axis : 0];
}

/* Whether PyTorch takes a 4D or 5D tensor for channels-last, and so gives results that layout. */
bool looks_channels_last(const DLTensor *tensor);

bool is_contiguous(const DLTensor *tensor);

/* ---- Where stock is faster (slower.c). These return the reason, or NULL. ---- */

struct convolution {
    const DLTensor *x, *weight;
    const struct argument *stride, *padding, *dilation; /* checked to be in range */
    int64_t groups;
};

const char *why_forward_is_slower(const struct convolution *convolution);
const char *why_backward_is_slower(const struct convolution *convolution);

/* ---- What only Python knows (ask.c). These take the GIL. ---- */

/* Whether the innermost caller outside PyTorch's and Tenon's own plumbing is a module in eval mode. */
bool caller_is_in_eval_mode(void);

/* Whether an optimizer may be about to change this argument: it requires a gradient, and its module is in training. */
bool is_being_trained(const struct hook_call *call, int arg);

/* Whether stock would give a channels-last result to the 3D convolution whose arguments start with x at `x_arg`. */
bool stock_keeps_channels_last_3d(const struct hook_call *call, int x_arg);

bool in_unpool_backward(void);

/* Queues a device-side assertion that the status of a GPU's operator reports no bad index. */
bool assert_no_bad_index(AtenTensorHandle status);
PyObject *assert_status(PyObject *module, PyObject *status); /* the same, from Python */

#endif
