/* _core.run: any operator, on arrays borrowed from any DLPack library. */
#include "registry/hosts/pytorch/shim.h"

/* So that an argument's few bytes on the stack stay few: an LSTM of 680 cells. */
enum { MAX_ARGS = 4096 };

/* What keeps a borrowed array's memory and metadata alive. */
struct loan {
    PyObject *capsule;
    Py_buffer view;
    AtenTensorHandle handle;
    struct tensor tensor;
};

struct job {
    struct invocation invocation;
    struct attrs attrs;
    TenonArg *args;     /* inputs, then outputs */
    struct loan *loans; /* likewise */
    int add_to;
    Py_ssize_t unbatched; /* So many PyTorch tensors at the start, and all fresh outputs, lack their first dimension. */
};

/* ---- Borrowing ---- */

/* Returns false with no exception if the array has no buffer that DLPack can describe. */
static bool borrow_buffer(struct loan *loan, TenonArg *arg, PyObject *array) {
    if (PyObject_GetBuffer(array, &loan->view, PyBUF_RECORDS_RO) < 0) {
        if (is_refusal()) PyErr_Clear();
        return false;
    }
    if (!pep3118_describe(&loan->view, &loan->tensor)) return false;
    arg->tensor = &loan->tensor.dl;
    if (loan->view.readonly) arg->flags |= TENON_ARG_READ_ONLY;
    return true;
}

static PyObject *export_versioned(PyObject *array) {
    static PyObject *name, *no_args, *keywords;
    if (!name) name = PyUnicode_InternFromString("__dlpack__");
    if (!no_args) no_args = PyTuple_New(0);
    if (!keywords) keywords = Py_BuildValue("{s(ii)}", "max_version", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
    PyObject *method = name && no_args && keywords ? PyObject_GetAttr(array, name) : NULL;
    PyObject *capsule = method ? PyObject_Call(method, no_args, keywords) : NULL;
    Py_XDECREF(method);
    return capsule;
}

static bool borrow_capsule(struct loan *loan, TenonArg *arg, PyObject *array) {
    loan->capsule = export_versioned(array);
    if (!loan->capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* The protocol's way to say "no versions". */
        PyErr_Clear();
        if (borrow_buffer(loan, arg, array)) return true;
        if (!PyErr_Occurred()) loan->capsule = PyObject_CallMethod(array, "__dlpack__", NULL);
    }
    if (!loan->capsule) return false;
    if (PyCapsule_IsValid(loan->capsule, "dltensor")) {
        arg->tensor = PyCapsule_GetPointer(loan->capsule, "dltensor");
        arg->flags |= TENON_ARG_READ_ONLY; /* This form cannot say that writing is allowed. */
        return true;
    }
    DLManagedTensorVersioned *managed = PyCapsule_GetPointer(loan->capsule, "dltensor_versioned");
    if (!managed) return false;
    if (managed->version.major != DLPACK_MAJOR_VERSION)
        return PyErr_Format(PyExc_BufferError, "it speaks DLPack %u", managed->version.major);
    arg->tensor = &managed->dl_tensor;
    if (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED))
        arg->flags |= TENON_ARG_READ_ONLY;
    return true;
}

static bool borrow_array(struct loan *loan, TenonArg *arg, PyObject *array, bool output) {
    if (!torch_is_tensor(array)) return borrow_capsule(loan, arg, array);
    arg->tensor = &loan->tensor.dl;
    loan->handle = torch_borrow(array, &loan->tensor, output);
    return loan->handle;
}

/* A blocked array comes as the pair (array, channels). */
static bool borrow(struct loan *loan, TenonArg *arg, PyObject *object, bool output) {
    if (object == Py_None) return true;
    if (!PyTuple_Check(object) || PyTuple_CheckExact(object)) return borrow_array(loan, arg, object, output);
    PyObject *array;
    long long channels;
    if (!PyArg_ParseTuple(object, "OL", &array, &channels) || !borrow_array(loan, arg, array, output)) return false;
    const int64_t lanes = arg->tensor->ndim > 0 ? arg->tensor->shape[arg->tensor->ndim - 1] : 0;
    if (lanes != TENON_FORMAT_BLOCKED_8 && lanes != TENON_FORMAT_BLOCKED_16)
        return PyErr_Format(PyExc_BufferError, "its blocks hold %lld channels, not 8 or 16", (long long)lanes);
    arg->format = (uint32_t)lanes;
    arg->channels = channels;
    return true;
}

static const char *arg_name(const TenonArgSpec *specs, size_t count, size_t index) {
    size_t fixed = count;
    while (fixed > 0 && (specs[fixed - 1].flags & TENON_SPEC_REPEATED)) fixed--;
    if (index < count) return specs[index].name;
    return fixed < count ? specs[fixed + (index - fixed) % (count - fixed)].name : "an argument";
}

/* Turns the reason why an array could not be borrowed into a ValueError that names the argument. */
static bool refuse(const char *name, bool output, size_t index) {
    const TenonOperator *op = tenon_registry_find(registry, name, kDLCPU);
    if (!op || !is_refusal()) return false;
    PyObject *type, *reason, *traceback;
    PyErr_Fetch(&type, &reason, &traceback);
    PyErr_NormalizeException(&type, &reason, &traceback);
    PyErr_Format(PyExc_ValueError, "%s: %s must be an array that DLPack can lend: %S", name,
                 output ? arg_name(op->outputs, op->output_count, index) : arg_name(op->inputs, op->input_count, index),
                 reason);
    Py_XDECREF(type);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    return false;
}

/* ---- Requests for outputs ---- */

bool dtype_from_name(const char *op, const char *name, DLDataType *dtype) {
    for (size_t i = 0; i < DTYPE_COUNT; i++) {
        if (strcmp(name, dtypes[i].name) != 0) continue;
        *dtype = dtypes[i].type;
        return true;
    }
    return PyErr_Format(PyExc_ValueError, "%s: dtype is %s; it must be one like float32, bfloat16 or int8", op, name);
}

static bool request_layout(const char *op, const char *name, struct fresh *fresh, TenonArg *arg) {
    if (strcmp(name, "channels_first") == 0) fresh->layout = LAYOUT_CONTIGUOUS;
    else if (strcmp(name, "channels_last") == 0) fresh->layout = LAYOUT_CHANNELS_LAST;
    else if (strcmp(name, "blocked8") == 0) arg->format = TENON_FORMAT_BLOCKED_8;
    else if (strcmp(name, "blocked16") == 0) arg->format = TENON_FORMAT_BLOCKED_16;
    else
        return PyErr_Format(PyExc_ValueError,
                            "%s: layout is %s; it must be channels_first, channels_last, blocked8 or blocked16", op,
                            name);
    return true;
}

/* An output is None, an array to write to, or the request (dtype, layout) for a fresh one. */
static bool read_output(struct job *job, size_t index, PyObject *object) {
    const char *op = job->invocation.name, *dtype, *layout;
    const size_t at = job->invocation.call.input_count + index;
    if (!PyTuple_CheckExact(object)) {
        if (job->add_to && object != Py_None) job->args[at].flags = TENON_ARG_ADD_TO;
        return borrow(&job->loans[at], &job->args[at], object, true) || refuse(op, true, index);
    }
    struct fresh *fresh = &job->invocation.fresh[index];
    fresh->wanted = true;
    fresh->unbatched = job->unbatched > 0;
    return PyArg_ParseTuple(object, "zz", &dtype, &layout) &&
           (!dtype || dtype_from_name(op, dtype, &fresh->tensor.dl.dtype)) &&
           (!layout || request_layout(op, layout, fresh, &job->args[at]));
}

/* ---- The call ---- */

static bool read_arguments(struct job *job, PyObject *inputs, PyObject *outputs) {
    struct invocation *invocation = &job->invocation;
    for (size_t i = 0; i < invocation->call.input_count; i++) {
        struct loan *loan = &job->loans[i];
        if (!borrow(loan, &job->args[i], PyTuple_GetItem(inputs, i), false)) return refuse(invocation->name, false, i);
        if ((Py_ssize_t)i < job->unbatched && loan->handle && loan->tensor.dl.ndim < TENON_MAX_RANK)
            tensor_add_batch(&loan->tensor);
    }
    for (size_t i = 0; i < invocation->call.output_count; i++)
        if (!read_output(job, i, PyTuple_GetItem(outputs, i))) return false;
    invocation->library = job->loans[0].handle ? &torch_library : &buffer_library;
    frozen_mark(job->args, invocation->call.input_count);
    return true;
}

static PyObject *take_result(struct invocation *invocation, size_t index) {
    void *array = invocation->fresh[index].array;
    invocation->fresh[index].array = NULL;
    PyObject *result = invocation->library == &torch_library ? torch_give(array) : buffer_to_python(array);
    const TenonArg *arg = &invocation->call.outputs[index];
    return arg->format == TENON_FORMAT_STRIDED ? result : Py_BuildValue("NL", result, (long long)arg->channels);
}

static PyObject *run_job(struct invocation *invocation, PyObject *outputs) {
    PyThreadState *thread = PyEval_SaveThread();
    const TenonStatus status = invoke(invocation);
    PyEval_RestoreThread(thread);
    if (status != TENON_OK) {
        PyObject *type = status == TENON_BAD_INDEX   ? PyExc_IndexError
                         : status == TENON_NO_MEMORY ? PyExc_MemoryError
                         : status == TENON_INTERNAL  ? PyExc_RuntimeError
                                                     : PyExc_ValueError;
        return PyErr_Format(type, "%s", invocation->message);
    }
    PyObject *results = PyTuple_New(invocation->call.output_count);
    for (size_t i = 0; results && i < invocation->call.output_count; i++) {
        PyObject *result =
            invocation->fresh[i].wanted ? take_result(invocation, i) : Py_NewRef(PyTuple_GetItem(outputs, i));
        if (!result || PyTuple_SetItem(results, i, result) < 0) Py_CLEAR(results);
    }
    return results;
}

static void finish(struct job *job) {
    const struct invocation *invocation = &job->invocation;
    for (size_t i = 0; i < invocation->call.input_count + invocation->call.output_count; i++) {
        Py_XDECREF(job->loans[i].capsule);
        if (job->loans[i].view.obj) PyBuffer_Release(&job->loans[i].view);
        if (job->loans[i].handle) torch_library.release(job->loans[i].handle);
    }
    for (size_t i = 0; i < invocation->call.output_count; i++)
        if (invocation->fresh[i].array) invocation->library->release(invocation->fresh[i].array);
    PyMem_Free(job->args);
}

PyObject *run_from_python(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    PyObject *inputs, *outputs, *attrs;
    struct job job;
    int weights_change = job.add_to = job.unbatched = 0;
    if (!PyArg_ParseTuple(args, "sO!O!O!|ppn", &name, &PyTuple_Type, &inputs, &PyTuple_Type, &outputs, &PyDict_Type,
                          &attrs, &weights_change, &job.add_to, &job.unbatched))
        return NULL;
    const size_t in = PyTuple_Size(inputs), out = PyTuple_Size(outputs);
    if (in == 0 || in > MAX_ARGS || out > MAX_ARGS)
        return PyErr_Format(PyExc_ValueError, "%s: it got %zu inputs; there must be 1 to %d", name, in, MAX_ARGS);
    if (!attrs_read(&job.attrs, name, attrs)) return NULL;
    job.args = PyMem_Calloc(1, (in + out) * (sizeof(TenonArg) + sizeof(struct loan)) + out * sizeof(struct fresh));
    if (!job.args) return PyErr_NoMemory();
    job.loans = (struct loan *)(job.args + in + out);
    job.invocation = (struct invocation){
        .name = name,
        .call = {0, job.args, in, job.args + in, out, job.attrs.list, job.attrs.count},
        .fresh = (struct fresh *)(job.loans + in + out),
        .flags = weights_change ? TENON_RUN_WEIGHTS_CHANGE : 0,
    };
    PyObject *results = read_arguments(&job, inputs, outputs) ? run_job(&job.invocation, outputs) : NULL;
    finish(&job);
    return results;
}
