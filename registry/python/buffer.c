/* Memory for an output, which the caller's library then adopts through DLPack. That is the one way to give
 * every library an array with any strides, those whose arrays are immutable included. */
#include "registry/python/core.h"

enum { ALIGNMENT = 64 }; /* XLA copies what is aligned to less. */

/* One allocation: the elements follow. It is exported once, in one of the two forms. */
struct buffer {
    _Alignas(ALIGNMENT) struct tensor tensor;
    DLManagedTensorVersioned versioned;
    DLManagedTensor unversioned;
};

static void *allocate(DLTensor *tensor) {
    size_t bytes = (size_t)tensor->dtype.bits / 8 * tensor->dtype.lanes;
    for (int d = 0; d < tensor->ndim; d++) bytes *= (size_t)tensor->shape[d];
    void *memory;
    if (tensor->device.device_type != kDLCPU || posix_memalign(&memory, ALIGNMENT, sizeof(struct buffer) + bytes))
        return NULL;
    struct buffer *buffer = memory;
    struct tensor *own = &buffer->tensor;
    tensor->data = buffer + 1;
    own->dl = *tensor;
    own->dl.shape = memcpy(own->shape, tensor->shape, tensor->ndim * sizeof(int64_t));
    own->dl.strides = memcpy(own->strides, tensor->strides, tensor->ndim * sizeof(int64_t));
    return buffer;
}

const struct library buffer_library = {allocate, free, NULL};

static void free_versioned(DLManagedTensorVersioned *managed) {
    free(managed->manager_ctx);
}

static void free_unversioned(DLManagedTensor *managed) {
    free(managed->manager_ctx);
}

/* A consumer takes ownership by renaming the capsule. */
static void free_unless_consumed(PyObject *capsule) {
    if (strncmp(PyCapsule_GetName(capsule), "used_", 5) != 0) free(PyCapsule_GetContext(capsule));
}

struct offer {
    PyObject base;
    struct buffer *buffer; /* NULL once exported through DLPack */
    bool viewed;           /* through the buffer protocol, whose views keep the offer alive */
    Py_ssize_t sizes[2 * TENON_MAX_RANK];
};

static PyObject *offer_dlpack(PyObject *self, PyObject *args, PyObject *keywords) {
    (void)args;
    struct offer *offer = (struct offer *)self;
    struct buffer *buffer = offer->buffer;
    if (!buffer || offer->viewed) return PyErr_Format(PyExc_BufferError, "this output has been handed over already");
    const DLTensor tensor = buffer->tensor.dl;
    buffer->versioned = (DLManagedTensorVersioned){{DLPACK_MAJOR_VERSION, 0}, buffer, free_versioned, 0, tensor};
    buffer->unversioned = (DLManagedTensor){tensor, buffer, free_unversioned};
    PyObject *version = keywords ? PyDict_GetItemString(keywords, "max_version") : NULL;
    PyObject *capsule = version && version != Py_None
                            ? PyCapsule_New(&buffer->versioned, "dltensor_versioned", free_unless_consumed)
                            : PyCapsule_New(&buffer->unversioned, "dltensor", free_unless_consumed);
    if (capsule && PyCapsule_SetContext(capsule, buffer) == 0) offer->buffer = NULL;
    return capsule;
}

static int offer_view(PyObject *self, Py_buffer *view, int flags) {
    struct offer *offer = (struct offer *)self;
    view->obj = NULL;
    if (!offer->buffer || (flags & PyBUF_RECORDS_RO) != PyBUF_RECORDS_RO) {
        PyErr_SetString(PyExc_BufferError, "this output is strided, and can be handed over only once");
        return -1;
    }
    if (!pep3118_export(&offer->buffer->tensor.dl, offer->sizes, view)) {
        PyErr_SetString(PyExc_ValueError, "NumPy lacks the result's dtype; pass an x of PyTorch or JAX, or an out");
        return -1;
    }
    offer->viewed = true;
    view->obj = Py_NewRef(self);
    return 0;
}

static PyObject *offer_device(PyObject *self, PyObject *unused) {
    (void)self, (void)unused;
    return Py_BuildValue("ii", kDLCPU, 0);
}

static void offer_destroy(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    free(((struct offer *)self)->buffer);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyTypeObject *offer_type;

bool buffer_create_type(void) {
    static PyMethodDef methods[] = {
        {"__dlpack__", (PyCFunction)(void (*)(void))offer_dlpack, METH_VARARGS | METH_KEYWORDS, NULL},
        {"__dlpack_device__", offer_device, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_methods, methods}, {Py_tp_dealloc, offer_destroy}, {Py_bf_getbuffer, offer_view}, {0}};
    static PyType_Spec spec = {"tenon._core.Offer", sizeof(struct offer), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    offer_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return offer_type;
}

PyObject *buffer_to_python(void *array) {
    struct offer *offer = PyObject_New(struct offer, offer_type);
    if (offer) *offer = (struct offer){.base = offer->base, .buffer = array};
    else free(array);
    return (PyObject *)offer;
}

PyObject *buffer_vector(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *values;
    const char *name;
    DLDataType dtype;
    if (!PyArg_ParseTuple(args, "Ss", &values, &name) || !dtype_from_name("vector", name, &dtype)) return NULL;
    int64_t count = PyBytes_Size(values) / (dtype.bits / 8), stride = 1;
    DLTensor tensor = {NULL, {kDLCPU, 0}, 1, dtype, &count, &stride, 0};
    void *array = allocate(&tensor);
    if (!array) return PyErr_NoMemory();
    memcpy(tensor.data, PyBytes_AsString(values), count * (dtype.bits / 8));
    return buffer_to_python(array);
}
