/* tenon._core: owns the process's one registry. tenon/_core.pyi documents its functions. */
#include "registry/hosts/pytorch/shim.h"

#include <dlfcn.h>

TenonRegistry *registry;

static PyObject *list_rows(size_t (*read)(TenonRegistry *, TenonStat *, size_t)) {
    const size_t capacity = read(registry, NULL, 0);
    TenonStat *rows = PyMem_Calloc(capacity, sizeof *rows);
    if (!rows) return PyErr_NoMemory();
    const size_t count = read(registry, rows, capacity);
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count && i < capacity; i++) {
        PyObject *row = Py_BuildValue("ssKK", rows[i].name, rows[i].reason, (unsigned long long)rows[i].calls,
                                      (unsigned long long)rows[i].nanoseconds);
        if (!row || PyList_Append(list, row) < 0) Py_CLEAR(list);
        Py_XDECREF(row);
    }
    PyMem_Free(rows);
    return list;
}

static PyObject *stat_rows(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return list_rows(tenon_stats);
}

static PyObject *first_call_rows(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return list_rows(tenon_first_call_stats);
}

static PyObject *forget_hashed(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    tenon_forget_hashed(registry);
    Py_RETURN_NONE;
}

static PyObject *reset_stats(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    tenon_reset_stats(registry);
    Py_RETURN_NONE;
}

static PyObject *set_cache_limit(PyObject *module, PyObject *limit) {
    (void)module;
    const size_t bytes = PyLong_AsSize_t(limit);
    if (PyErr_Occurred()) return NULL;
    tenon_set_cache_limit(registry, bytes);
    Py_RETURN_NONE;
}

static PyObject *cache_bytes(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromSize_t(tenon_cache_bytes(registry));
}

static PyObject *set_num_threads(PyObject *module, PyObject *count) {
    (void)module;
    const long long threads = PyLong_AsLongLong(count);
    if (PyErr_Occurred()) return NULL;
    if (threads < 0)
        return PyErr_Format(PyExc_ValueError, "count is %lld; it must be positive, or 0 for the default", threads);
    tenon_set_num_threads(threads);
    Py_RETURN_NONE;
}

static PyObject *get_num_threads(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromLongLong(tenon_get_num_threads());
}

static PyObject *note_declined(PyObject *module, PyObject *args) {
    (void)module;
    const char *name, *reason;
    if (!PyArg_ParseTuple(args, "ss", &name, &reason)) return NULL;
    tenon_note_declined(registry, name, reason);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"first_call_rows", first_call_rows, METH_NOARGS, NULL},
    {"forget_hashed", forget_hashed, METH_NOARGS, NULL},
    {"set_num_threads", set_num_threads, METH_O, NULL},
    {"get_num_threads", get_num_threads, METH_NOARGS, NULL},
    {"run", run_from_python, METH_VARARGS, NULL},
    {"infer", infer_from_python, METH_VARARGS, NULL},
    {"vector", buffer_vector, METH_VARARGS, NULL},
    {"stat_rows", stat_rows, METH_NOARGS, NULL},
    {"reset_stats", reset_stats, METH_NOARGS, NULL},
    {"note_declined", note_declined, METH_VARARGS, NULL},
    {"set_cache_limit", set_cache_limit, METH_O, NULL},
    {"cache_bytes", cache_bytes, METH_NOARGS, NULL},
    {0},
};

/* A build with the CUDA plugin puts it beside libtenon. */
static TenonStatus open_plugins(const TenonContext *context) {
    const TenonStatus status = tenon_registry_open(registry, NULL, context);
    Dl_info library;
    if (status != TENON_OK || !TENON_WITH_CUDA || !dladdr((void *)tenon_run, &library)) return status;
    char path[PATH_MAX];
    const int folder = (int)(strrchr(library.dli_fname, '/') - library.dli_fname);
    snprintf(path, sizeof path, "%.*s/libtenon_cuda.so", folder, library.dli_fname);
    return tenon_registry_open(registry, path, context);
}

PyMODINIT_FUNC PyInit__core(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tenon._core", .m_size = -1,
                                     .m_methods = methods};
    char message[512] = "out of memory";
    const TenonContext context = {.size = TENON_CONTEXT_SIZE, .message = message, .message_bytes = sizeof message};
    registry = tenon_registry_create();
    if (!registry || open_plugins(&context) != TENON_OK) return PyErr_Format(PyExc_ImportError, "%s", message);
    PyObject *module = buffer_create_type() ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddFunctions(module, torch_functions) < 0) Py_CLEAR(module);
    if (module && PyModule_AddIntConstant(module, "registry", (long)(intptr_t)registry) < 0) Py_CLEAR(module);
    if (module && PyModule_AddStringConstant(module, "__version__", TENON_VERSION) < 0) Py_CLEAR(module);
    return module;
}
