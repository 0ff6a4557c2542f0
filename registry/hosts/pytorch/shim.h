/* PyTorch through its stable C functions, which are looked up in the running process: nothing links libtorch. */
#ifndef TENON_TORCH_SHIM_H
#define TENON_TORCH_SHIM_H

#include "registry/python/core.h"

typedef struct AtenTensor *AtenTensorHandle;
typedef struct StableList *StableListHandle;
typedef uint64_t StableIValue;
typedef void (*BoxedKernel)(StableIValue *stack, uint64_t arguments, uint64_t results);
typedef void (*RangeFunction)(int64_t begin, int64_t end, void *context);

static inline void *as_pointer(StableIValue value) {
    return (void *)(uintptr_t)value; /* NOLINT(performance-no-int-to-ptr) */
}

/* The release whose conventions the kernels in C follow, and the first in which they can be registered. */
#define TORCH_VERSION ((2ULL << 56) | (14ULL << 48))

/* The lists are of X(result, symbol's prefix, name, parameters). A result of int32_t is zero for success. */

/* What PyTorch 2.6 and all later releases have. */
#define SHIM_COMMON(X)                                                                            \
    X(int32_t, aoti_torch_, get_dim, (AtenTensorHandle, int64_t *))                               \
    X(int32_t, aoti_torch_, get_sizes, (AtenTensorHandle, int64_t **))                            \
    X(int32_t, aoti_torch_, get_strides, (AtenTensorHandle, int64_t **))                          \
    X(int32_t, aoti_torch_, get_storage_offset, (AtenTensorHandle, int64_t *))                    \
    X(int32_t, aoti_torch_, get_dtype, (AtenTensorHandle, int32_t *))                             \
    X(int32_t, aoti_torch_, get_device_type, (AtenTensorHandle, int32_t *))                       \
    X(int32_t, aoti_torch_, get_device_index, (AtenTensorHandle, int32_t *))                      \
    X(int32_t, aoti_torch_, get_data_ptr, (AtenTensorHandle, void **))                            \
    X(int32_t, aoti_torch_, empty_strided,                                                        \
      (int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, AtenTensorHandle *)) \
    X(int32_t, aoti_torch_, assign_tensors_out, (AtenTensorHandle, AtenTensorHandle *))           \
    X(int32_t, aoti_torch_, delete_tensor_object, (AtenTensorHandle))                             \
    X(int, aoti_torch_, device_type_cpu, (void))                                                  \
    X(int, aoti_torch_, device_type_cuda, (void))                                                 \
    X(bool, aoti_torch_, grad_mode_is_enabled, (void))

/* What older.c stands in for before 2.14. */
#define SHIM_NEWER(X)                                                                    \
    X(int32_t, torch_, get_const_data_ptr, (AtenTensorHandle, const void **))            \
    X(int32_t, torch_, tensor_from_pyobject, (PyObject *, AtenTensorHandle *))           \
    X(int32_t, torch_, tensor_to_pyobject, (AtenTensorHandle, PyObject *, PyObject **))  \
    X(int32_t, torch_, parallel_for, (int64_t, int64_t, int64_t, RangeFunction, void *)) \
    X(int32_t, torch_, get_num_threads, (uint32_t *))                                    \
    X(const char *, torch_, exception_get_what_without_backtrace, (void))

/* What only the kernels in C need (dispatch.c). NULL before 2.14. */
#define INTS const int64_t *, int64_t
#define SHIM_DISPATCHER(X)                                                                                         \
    X(int32_t, aoti_torch_, is_defined, (AtenTensorHandle, bool *))                                                \
    X(int32_t, aoti_torch_, new_uninitialized_tensor, (AtenTensorHandle *))                                        \
    X(int32_t, torch_, new_list_reserve_size, (size_t, StableListHandle *))                                        \
    X(int32_t, torch_, list_push_back, (StableListHandle, StableIValue))                                           \
    X(int32_t, torch_, list_size, (StableListHandle, size_t *))                                                    \
    X(int32_t, torch_, list_get_item, (StableListHandle, size_t, StableIValue *))                                  \
    X(int32_t, torch_, delete_list, (StableListHandle))                                                            \
    X(int32_t, torch_, delete_stable_ivalue, (StableIValue *))                                                     \
    X(int32_t, aoti_torch_, library_init_impl, (const char *, const char *, const char *, uint32_t, void **))      \
    X(int32_t, torch_, library_impl, (void *, const char *, BoxedKernel, uint64_t))                                \
    X(int32_t, aoti_torch_, delete_library_object, (void *))                                                       \
    X(int32_t, torch_, call_dispatcher, (const char *, const char *, StableIValue *, uint64_t))                    \
    X(int32_t, aoti_torch_, cpu_convolution_backward,                                                              \
      (AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, const int64_t **, int64_t, INTS, INTS, INTS, int32_t, \
       INTS, int64_t, const int32_t *, int64_t, AtenTensorHandle *, AtenTensorHandle *, AtenTensorHandle *))

#define SHIM_FIELD(result, prefix, name, parameters)                \
    result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) \
                               */
extern struct shim { SHIM_COMMON(SHIM_FIELD) SHIM_NEWER(SHIM_FIELD) SHIM_DISPATCHER(SHIM_FIELD) } shim;

/* ---- With the GIL. A failure sets a Python exception. ---- */

/* Fills in `shim`, once. */
bool torch_load(void);

/* Finds a symbol in PyTorch or in a library that it links. */
void *torch_symbol(const char *name);

/* Fills in SHIM_NEWER for a release before 2.14 (older.c). */
bool torch_load_older(void);

/* False, and no error, for any other object, while PyTorch is not imported, and for a release before 2.6. */
bool torch_is_tensor(PyObject *object);

/* Returns a new handle, which keeps the described memory alive. */
AtenTensorHandle torch_borrow(PyObject *object, struct tensor *tensor, bool for_writing);

/* Takes over the handle. */
PyObject *torch_give(AtenTensorHandle handle);

/* Sets the exception that says why the last function of `shim` failed. */
void *torch_failed(void);

/* Carries the pending Python exception to PyTorch's caller as a C++ exception, and gives up the GIL on the way. */
_Noreturn void torch_throw(PyGILState_STATE gil);

/* The functions of tenon._core that serve tenon.torch (functions.c). */
extern PyMethodDef torch_functions[];

/* ---- Without it ---- */

extern const struct library torch_library;

/* Returns NULL, or why the tensor cannot be lent. The memory of a negated or conjugated view is described as it is. */
const char *torch_describe(AtenTensorHandle handle, struct tensor *tensor);

/* ---- Weights that the user has promised not to change (frozen.c) ---- */

bool frozen_has(const DLTensor *tensor);

/* Gives those among the inputs the flag TENON_ARG_CONSTANT, and tells if there were any. */
bool frozen_mark(TenonArg *inputs, size_t count);

/* For a weight that is about to change: ends the promise, if there is one, and drops its packed forms. */
void frozen_drop(const void *data);

PyObject *frozen_add(PyObject *module, PyObject *args);
PyObject *frozen_remove(PyObject *module, PyObject *object);
PyObject *frozen_storage(PyObject *module, PyObject *object);

#endif
