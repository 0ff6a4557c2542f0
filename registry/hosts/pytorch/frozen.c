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

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct entry *entries; /* sorted by `data` */
static _Atomic size_t entry_count;

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void give_lock(void) {
    pthread_mutex_unlock(&lock);
}

/* A forked child has none of the other threads, so none of them may hold the lock at that moment. */
__attribute__((constructor)) static void guard_forks(void) {
    pthread_atfork(take_lock, give_lock, give_lock);
}

/* Where the first entry at or past that address is. */
static size_t place_of(const void *data) {
    size_t low = 0;
    for (size_t high = entry_count; low < high;) {
        const size_t middle = (low + high) / 2;
        if ((uintptr_t)entries[middle].data < (uintptr_t)data) low = middle + 1;
        else high = middle;
    }
    return low;
}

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
    take_lock();
    const size_t at = place_of(tensor->data);
    const bool frozen = at < entry_count && is_entry(&entries[at], tensor);
    if (frozen) *found = entries[at];
    give_lock();
    return frozen;
}

bool frozen_has(const DLTensor *tensor) {
    return look_up(tensor, &(struct entry){0});
}

bool frozen_mark(TenonArg *inputs, size_t count) {
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        if (!frozen_has(inputs[i].tensor)) continue;
        inputs[i].flags |= TENON_ARG_CONSTANT;
        any = true;
    }
    return any;
}

/* Takes out an entry whose tensor lies at `data`, or lay there before its storage was moved. */
static bool take_out(const void *data, struct entry *entry) {
    if (entry_count == 0) return false;
    take_lock();
    size_t at = 0;
    for (const void *now = NULL; at < entry_count && entries[at].data != data; at++)
        if (!shim.get_const_data_ptr(entries[at].handle, &now) && now == data) break;
    const bool found = at < entry_count;
    if (found) {
        *entry = entries[at];
        memmove(entries + at, entries + at + 1, (--entry_count - at) * sizeof *entries);
    }
    give_lock();
    return found;
}

void frozen_drop(const void *data) {
    if (!data) return;
    for (struct entry entry; take_out(data, &entry);) {
        if (entry.data != data) tenon_forget(registry, entry.data);
        shim.delete_tensor_object(entry.handle); /* Outside the lock, as it may take the GIL. */
    }
    tenon_forget(registry, data);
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
    frozen_drop(entry.data); /* What lay here before may have left a plan. */
    take_lock();
    struct entry *grown = realloc(entries, (entry_count + 1) * sizeof entry);
    if (grown) {
        entries = grown;
        const size_t at = place_of(entry.data);
        memmove(entries + at + 1, entries + at, (entry_count++ - at) * sizeof entry);
        entries[at] = entry;
    }
    give_lock();
    if (grown) Py_RETURN_NONE;
    shim.delete_tensor_object(entry.handle);
    return PyErr_NoMemory();
}

static bool describe_object(PyObject *object, struct tensor *tensor) {
    AtenTensorHandle handle;
    if (!torch_is_tensor(object) || shim.tensor_from_pyobject(object, &handle)) return false;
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
    if (entry_count > 0 && describe_object(object, &tensor) && look_up(&tensor.dl, &entry))
        return PyUnicode_FromString(entry.storage);
    Py_RETURN_NONE;
}
