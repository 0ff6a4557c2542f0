#include "registry/hosts/pytorch/shim.h"

#include <dlfcn.h>

struct shim shim;
static void *libraries; /* torch._C and all that it links */
static int32_t dtype_codes[DTYPE_COUNT];
static int32_t (*current_cuda_stream)(int32_t device, void **stream); /* only in a build for CUDA */

/* ---- Loading ---- */

void *torch_symbol(const char *name) {
    void *address = dlsym(libraries, name);
    if (!address) PyErr_Format(PyExc_ImportError, "Tenon needs PyTorch 2.6 or later; this one lacks %s", name);
    return address;
}

static bool open_libraries(void) {
    PyObject *module = PyImport_ImportModule("torch._C");
    PyObject *name = module ? PyModule_GetFilenameObject(module) : NULL;
    PyObject *path = name ? PyUnicode_EncodeFSDefault(name) : NULL;
    if (path) libraries = dlopen(PyBytes_AsString(path), RTLD_LAZY | RTLD_NOLOAD);
    if (path && !libraries) PyErr_Format(PyExc_ImportError, "cannot find the loaded library %S", name);
    Py_XDECREF(path);
    Py_XDECREF(name);
    Py_XDECREF(module);
    return libraries;
}

bool torch_load(void) {
    static bool loaded;
    if (loaded) return true;
    if (!open_libraries()) return false;
#define SHIM_FIND(result, prefix, name, parameters) &&(shim.name = torch_symbol(#prefix #name))
    if (!(true SHIM_COMMON(SHIM_FIND))) return false;
    const bool newer = dlsym(libraries, "torch_tensor_from_pyobject"); /* the last of them to arrive */
    if (!(newer ? true SHIM_NEWER(SHIM_FIND) SHIM_DISPATCHER(SHIM_FIND) : torch_load_older())) return false;
    current_cuda_stream = dlsym(libraries, "aoti_torch_get_current_cuda_stream");
    for (size_t i = 0; i < DTYPE_COUNT; i++) {
        char name[64];
        snprintf(name, sizeof name, "aoti_torch_dtype_%s", dtypes[i].name);
        int32_t (*code)(void) = torch_symbol(name);
        if (!code) return false;
        dtype_codes[i] = code();
    }
    return loaded = true;
}

/* ---- Tensors ---- */

const char *torch_describe(AtenTensorHandle handle, struct tensor *tensor) {
    int64_t ndim, offset, *shape, *strides;
    int32_t dtype, device, device_index;
    const void *data;
    if (shim.get_dim(handle, &ndim) || shim.get_sizes(handle, &shape) || shim.get_strides(handle, &strides) ||
        shim.get_storage_offset(handle, &offset) || shim.get_dtype(handle, &dtype) ||
        shim.get_device_type(handle, &device) || shim.get_device_index(handle, &device_index) ||
        shim.get_const_data_ptr(handle, &data))
        return "a tensor has no strided memory";
    if (ndim > TENON_MAX_RANK) return "a tensor has more than 8 dimensions";
    size_t known = 0;
    while (known < DTYPE_COUNT && dtype_codes[known] != dtype) known++;
    if (known == DTYPE_COUNT) return "a tensor has a dtype that DLPack lacks";
    const bool on_cpu = device == shim.device_type_cpu();
    if (!on_cpu && device != shim.device_type_cuda()) return "a tensor is neither on the CPU nor on a CUDA device";
    /* Fake tensors, zero tensors and those whose storage was freed add their offset to a null pointer. */
    if ((uintptr_t)data == (uintptr_t)offset * (dtypes[known].type.bits / 8)) data = NULL;
    for (int d = 0; d < ndim; d++) {
        tensor->shape[d] = shape[d];
        tensor->strides[d] = strides[d];
    }
    tensor->dl = (DLTensor){.data = (void *)data,
                            .device = {on_cpu ? kDLCPU : kDLCUDA, on_cpu ? 0 : device_index},
                            .ndim = (int32_t)ndim,
                            .dtype = dtypes[known].type,
                            .shape = tensor->shape,
                            .strides = tensor->strides};
    return NULL;
}

static PyObject *tensor_type;

bool torch_is_tensor(PyObject *object) {
    if (!tensor_type) {
        PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C");
        tensor_type = module ? PyObject_GetAttrString(module, "TensorBase") : NULL;
        if (tensor_type && !torch_load()) tensor_type = Py_None; /* too old, for good */
        PyErr_Clear();
    }
    return tensor_type && PyType_Check(tensor_type) && PyObject_TypeCheck(object, (PyTypeObject *)tensor_type);
}

void *torch_failed(void) {
    if (PyErr_Occurred()) return NULL; /* from a stand-in that went through Python */
    return PyErr_Format(PyExc_RuntimeError, "%s", shim.exception_get_what_without_backtrace());
}

/* Whether the tensor's values differ from what its memory holds; -1 on failure. */
static int is_lazy(PyObject *object, const struct tensor *tensor) {
    static PyObject *is_neg;
    if (!is_neg && !(is_neg = PyUnicode_InternFromString("is_neg"))) return -1;
    PyObject *answer = PyObject_CallMethodObjArgs(object, is_neg, NULL);
    if (answer == Py_False && tensor->dl.dtype.code == kDLComplex) {
        Py_DECREF(answer);
        answer = PyObject_CallMethod(object, "is_conj", NULL);
    }
    const int lazy = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return lazy;
}

/* Lets a copy-on-write tensor make its copy, and autograd know that what it saved has changed. */
static bool prepare_writing(PyObject *object, AtenTensorHandle handle, struct tensor *tensor) {
    if (tensor->dl.data && shim.get_data_ptr(handle, &tensor->dl.data)) return torch_failed();
    PyObject *graph = PyImport_ImportModule("torch.autograd.graph");
    PyObject *done = graph ? PyObject_CallMethod(graph, "increment_version", "O", object) : NULL;
    Py_XDECREF(graph);
    Py_XDECREF(done);
    return done;
}

AtenTensorHandle torch_borrow(PyObject *object, struct tensor *tensor, bool for_writing) {
    AtenTensorHandle handle;
    if (!torch_load()) return NULL;
    if (shim.tensor_from_pyobject(object, &handle)) return torch_failed();
    const char *fault = torch_describe(handle, tensor);
    const int lazy = fault ? 0 : is_lazy(object, tensor);
    if (!fault && lazy == 0 && (!for_writing || prepare_writing(object, handle, tensor))) return handle;
    shim.delete_tensor_object(handle);
    if (lazy > 0 && for_writing) fault = "a negated or conjugated view cannot be written to";
    if (fault) PyErr_SetString(PyExc_BufferError, fault);
    if (PyErr_Occurred()) return NULL;
    PyObject *plain = PyObject_CallMethod(object, "clone", NULL);
    handle = plain ? torch_borrow(plain, tensor, false) : NULL;
    Py_XDECREF(plain);
    return handle;
}

PyObject *torch_give(AtenTensorHandle handle) {
    PyObject *object;
    if (shim.tensor_to_pyobject(handle, NULL, &object)) object = torch_failed();
    shim.delete_tensor_object(handle);
    return object;
}

/* ---- PyTorch's allocator, threads and streams ---- */

static void *allocate(DLTensor *tensor) {
    size_t known = 0;
    while (known < DTYPE_COUNT && !same_dtype(dtypes[known].type, tensor->dtype)) known++;
    const bool on_cpu = tensor->device.device_type == kDLCPU;
    AtenTensorHandle handle;
    if (known == DTYPE_COUNT || shim.empty_strided(tensor->ndim, tensor->shape, tensor->strides, dtype_codes[known],
                                                   on_cpu ? shim.device_type_cpu() : shim.device_type_cuda(),
                                                   on_cpu ? -1 : tensor->device.device_id, &handle))
        return NULL;
    shim.get_data_ptr(handle, &tensor->data);
    return handle;
}

static void release(void *handle) {
    shim.delete_tensor_object(handle);
}

struct tasks {
    TenonTask task;
    void *closure;
};

static void run_range(int64_t begin, int64_t end, void *context) {
    const struct tasks *tasks = context;
    for (int64_t i = begin; i < end; i++) tasks->task(tasks->closure, i);
}

static void parallel_for(void *pool, int64_t count, TenonTask task, void *closure) {
    (void)pool;
    struct tasks tasks = {task, closure};
    shim.parallel_for(0, count, 1, run_range, &tasks);
}

static void lend(TenonContext *context, DLDevice device) {
    uint32_t threads = 1;
    shim.get_num_threads(&threads);
    context->parallel_for = parallel_for;
    context->concurrency = threads;
    if (device.device_type != kDLCPU) current_cuda_stream(device.device_id, &context->stream);
}

const struct library torch_library = {allocate, release, lend};
