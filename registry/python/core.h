/* What the parts of tenon._core share. */
#ifndef TENON_PYTHON_CORE_H
#define TENON_PYTHON_CORE_H

#include <Python.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/registry.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* The process's one registry. It is never destroyed: hosts call into it until the process ends. */
extern TenonRegistry *registry;

/* ---- Running an operator into fresh outputs (invoke.c) ---- */

/* The dtypes by the names that NumPy, PyTorch and JAX agree on. */
struct named_dtype {
    const char *name;
    DLDataType type;
};
enum { DTYPE_COUNT = 20 };
extern const struct named_dtype dtypes[DTYPE_COUNT];

static inline bool same_dtype(DLDataType a, DLDataType b) {
    return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

/* A DLTensor with room for its own shape and strides. */
struct tensor {
    DLTensor dl;
    int64_t shape[TENON_MAX_RANK], strides[TENON_MAX_RANK];
};

/* Gives it a leading dimension of size 1, for which it must have room. */
void tensor_add_batch(struct tensor *tensor);

enum layout { LAYOUT_PREFERRED, LAYOUT_CONTIGUOUS, LAYOUT_CHANNELS_LAST };

/* An output to allocate. Its dtype, unless zero, and its layout are requests. */
struct fresh {
    bool wanted;
    bool unbatched; /* The array lacks the leading dimension of size 1 that the operator sees. */
    enum layout layout;
    struct tensor tensor;
    void *array; /* from the library; the caller owns it after a call that succeeded */
};

/* The array library of the caller. None of its functions needs the GIL. */
struct library {
    void *(*allocate)(DLTensor *tensor); /* Sets `data`. NULL: no memory. */
    void (*release)(void *array);
    void (*lend)(TenonContext *context, DLDevice device); /* Threads and stream. May be NULL. */
};

struct invocation {
    const char *name;
    const struct library *library;
    TenonCall call;      /* An output has a tensor only if the caller supplies its memory. */
    struct fresh *fresh; /* one for each output */
    uint32_t flags;      /* TENON_RUN_* */
    char message[512];
};

/* Infers the outputs, allocates those that are wanted and runs the operator. It does not need the GIL. */
TenonStatus invoke(struct invocation *invocation);

/* ---- Memory for libraries that can only adopt it (buffer.c) ---- */

extern const struct library buffer_library;
bool buffer_create_type(void);

/* Takes over an array of buffer_library, and returns an object that speaks DLPack and the buffer protocol. */
PyObject *buffer_to_python(void *array);

PyObject *buffer_vector(PyObject *module, PyObject *args);

/* ---- Python's buffer protocol (pep3118.c). Each returns false, with no exception, if the other side cannot say it.
 * ---- */

/* The view must have a format and strides. */
bool pep3118_describe(const Py_buffer *view, struct tensor *tensor);

/* Fills in all of a writable view but its owner. Its shape and strides lie in `sizes`. */
bool pep3118_export(const DLTensor *tensor, Py_ssize_t sizes[2 * TENON_MAX_RANK], Py_buffer *view);

/* ---- Calls from Python (attrs.c, infer.c, run.c) ---- */

enum { MAX_ATTRS = 16 };

struct attrs {
    size_t count;
    TenonAttr list[MAX_ATTRS];
    union numbers {
        int64_t ints[TENON_MAX_RANK];
        double floats[TENON_MAX_RANK];
    } numbers[MAX_ATTRS];
};

/* Whether the pending exception is of a kind by which an object refuses to be converted. Any other, such as that of a
 * signal handler, must reach the caller as it is. */
bool is_refusal(void);

/* Names and strings stay borrowed from the dict. */
bool attrs_read(struct attrs *attrs, const char *op, PyObject *dict);

bool dtype_from_name(const char *op, const char *name, DLDataType *dtype);

PyObject *run_from_python(PyObject *module, PyObject *args);
PyObject *infer_from_python(PyObject *module, PyObject *args);

#endif
