/* The weights that tenon.torch.freeze has promised constant. Each entry keeps its tensor alive, so no other
 * tensor can come to lie at its address. */
#include "registry/hosts/pytorch/shim.h"

#include <pthread.h>
#include <stdatomic.h>

struct entry {
    AtenTensorHandle handle;
    const void *data; /* where it lay when it was frozen */
    char storage[8];  /* how an LSTM is to store it */
};

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static struct entry *entries;
static _Atomic size_t entry_count;

/* The tensor is looked at afresh, since share_memory_ and the like move a storage under all who hold it. */
static bool is_entry(const struct entry *entry, const DLTensor *tensor) {
    struct tensor now;
    const size_t bytes = tensor->ndim * sizeof(int64_t);
    return entry->data == tensor->data && !tensor->byte_offset && tensor->strides &&
           !torch_describe(entry->handle, &now) && now.dl.data == tensor->data && now.dl.ndim == tensor->ndim &&
           same_dtype(now.dl.dtype, tensor->dtype) && memcmp(now.shape, tensor->shape, bytes) == 0 &&
           memcmp(now.strides, tensor->strides, bytes) == 0;
}

static bool look_up(const DLTensor *tensor, struct entry *found) {
    if (entry_count == 0 || !tensor) return false;
    pthread_rwlock_rdlock(&lock);
    size_t at = 0;
    const size_t count = entry_count;
    while (at < count && !is_entry(&entries[at], tensor)) at++;
    if (at < count) *found = entries[at];
    pthread_rwlock_unlock(&lock);
    return at < count;
}

bool frozen_mark(TenonArg *inputs, size_t count) {
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        struct entry entry;
        if (!look_up(inputs[i].tensor, &entry)) continue;
        inputs[i].flags |= TENON_ARG_CONSTANT;
        any = true;
    }
    return any;
}

void frozen_drop(const void *data) {
    if (entry_count == 0) return;
    struct entry dropped = {0};
    pthread_rwlock_wrlock(&lock);
    for (size_t at = 0; at < entry_count && !dropped.handle; at++) {
        const void *now = NULL;
        shim.get_const_data_ptr(entries[at].handle, &now);
        if (now != data) continue;
        dropped = entries[at];
        entries[at] = entries[--entry_count];
    }
    pthread_rwlock_unlock(&lock);
    if (!dropped.handle) return;
    tenon_forget(registry, dropped.data);
    shim.delete_tensor_object(dropped.handle); /* Outside the lock, as it may take the GIL. */
}

PyObject *frozen_add(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *object;
    const char *storage;
    struct tensor tensor;
    struct entry entry;
    if (!PyArg_ParseTuple(args, "Os", &object, &storage) || !(entry.handle = torch_borrow(object, &tensor, false)))
        return NULL;
    entry.data = tensor.dl.data;
    snprintf(entry.storage, sizeof entry.storage, "%s", storage);
    frozen_drop(entry.data);
    if (entry.data) tenon_forget(registry, entry.data); /* What lay here before may have left a plan. */
    pthread_rwlock_wrlock(&lock);
    struct entry *grown = realloc(entries, (entry_count + 1) * sizeof entry);
    if (grown) (entries = grown)[entry_count++] = entry;
    pthread_rwlock_unlock(&lock);
    if (grown) Py_RETURN_NONE;
    shim.delete_tensor_object(entry.handle);
    return PyErr_NoMemory();
}

static bool describe_object(PyObject *object, struct tensor *tensor) {
    AtenTensorHandle handle;
    if (entry_count == 0 || shim.tensor_from_pyobject(object, &handle)) return false;
    const bool described = !torch_describe(handle, tensor);
    shim.delete_tensor_object(handle);
    return described;
}

PyObject *frozen_remove(PyObject *module, PyObject *object) {
    (void)module;
    struct tensor tensor;
    if (describe_object(object, &tensor)) frozen_drop(tensor.dl.data);
    Py_RETURN_NONE;
}

PyObject *frozen_storage(PyObject *module, PyObject *object) {
    (void)module;
    struct tensor tensor;
    struct entry entry;
    if (describe_object(object, &tensor) && look_up(&tensor.dl, &entry)) return PyUnicode_FromString(entry.storage);
    Py_RETURN_NONE;
}
