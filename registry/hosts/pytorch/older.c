/* Stand-ins for the stable functions that PyTorch 2.6 to 2.13 lack. They use parts of PyTorch that are not stable,
 * which is safe because those releases can no longer change. */
#include "registry/hosts/pytorch/shim.h"

#include <stdatomic.h>

/* ---- Tensors. torch._C._aoti passes a handle in a capsule that does not own it. ---- */

static PyObject *to_capsule, *from_capsule;

static int32_t get_const_data_ptr(AtenTensorHandle handle, const void **data) {
    return shim.get_data_ptr(handle, (void **)data);
}

static int32_t tensor_from_pyobject(PyObject *object, AtenTensorHandle *handle) {
    PyObject *capsule = PyObject_CallFunctionObjArgs(to_capsule, object, NULL);
    if (!capsule) return 1;
    *handle = PyCapsule_GetPointer(capsule, NULL);
    Py_DECREF(capsule);
    return !*handle;
}

static int32_t tensor_to_pyobject(AtenTensorHandle handle, PyObject *type, PyObject **object) {
    (void)type;
    AtenTensorHandle stolen;
    if (shim.assign_tensors_out(handle, &stolen)) return 1;
    PyObject *list = PyObject_CallFunction(from_capsule, "([N])", PyCapsule_New(stolen, NULL, NULL));
    *object = list ? PySequence_GetItem(list, 0) : NULL;
    Py_XDECREF(list);
    return !*object;
}

static const char *last_error(void) {
    return "PyTorch failed, and has logged why";
}

/* ---- Threads. at::parallel_for is inline, so this opens the same OpenMP team by the runtime's own entry. ---- */

static int (*aten_thread_count)(void);
static void (*omp_parallel)(void (*function)(void *), void *data, unsigned threads, unsigned flags);

struct loop {
    _Atomic int64_t next;
    int64_t end;
    RangeFunction function;
    void *context;
};

static void run_share(void *data) {
    struct loop *loop = data;
    for (int64_t i; (i = loop->next++) < loop->end;) loop->function(i, i + 1, loop->context);
}

static int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, RangeFunction function, void *context) {
    struct loop loop = {begin, end, function, context};
    if (end - begin > grain) omp_parallel(run_share, &loop, aten_thread_count(), 0);
    else run_share(&loop);
    return 0;
}

static int32_t get_num_threads(uint32_t *count) {
    *count = aten_thread_count();
    return 0;
}

bool torch_load_older(void) {
    if (!(shim.get_const_data_ptr = torch_symbol("torch_get_const_data_ptr"))) { /* before 2.10 */
        PyErr_Clear();
        shim.get_const_data_ptr = get_const_data_ptr;
    }
    shim.tensor_from_pyobject = tensor_from_pyobject;
    shim.tensor_to_pyobject = tensor_to_pyobject;
    shim.exception_get_what_without_backtrace = last_error;
    shim.parallel_for = parallel_for;
    shim.get_num_threads = get_num_threads;
    PyObject *aoti = PyImport_ImportModule("torch._C._aoti");
    const bool found = aoti && (to_capsule = PyObject_GetAttrString(aoti, "unsafe_alloc_void_ptr_from_tensor")) &&
                       (from_capsule = PyObject_GetAttrString(aoti, "alloc_tensors_by_stealing_from_void_ptrs"));
    Py_XDECREF(aoti);
    return found && (aten_thread_count = torch_symbol("_ZN2at15get_num_threadsEv")) &&
           (omp_parallel = torch_symbol("GOMP_parallel"));
}
