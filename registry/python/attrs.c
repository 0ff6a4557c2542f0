/* Attributes from Python: a string, a number or a sequence of numbers, from any library. */
#include "registry/python/core.h"

bool is_refusal(void) {
    /* Not their subclasses, which programs define for their own ends. */
    const PyObject *type = PyErr_Occurred();
    return type == PyExc_TypeError || type == PyExc_ValueError || type == PyExc_OverflowError ||
           type == PyExc_AttributeError || type == PyExc_BufferError || type == PyExc_RuntimeError;
}

/* Reads all the numbers as integers if they all are, and as floats otherwise. */
static bool read_numbers(TenonAttr *attr, union numbers *numbers, PyObject *const *items) {
    attr->values = numbers;
    attr->type = TENON_ATTR_INTS;
    for (uint32_t i = 0; i < attr->count; i++) {
        numbers->ints[i] = PyLong_AsLongLong(items[i]);
        if (numbers->ints[i] != -1 || !PyErr_Occurred()) continue;
        if (!PyErr_ExceptionMatches(PyExc_TypeError)) return false;
        PyErr_Clear();
        attr->type = TENON_ATTR_FLOATS;
        break;
    }
    for (uint32_t i = 0; attr->type == TENON_ATTR_FLOATS && i < attr->count; i++) {
        numbers->floats[i] = PyFloat_AsDouble(items[i]);
        if (PyErr_Occurred()) return false;
    }
    return true;
}

static bool read_value(TenonAttr *attr, union numbers *numbers, PyObject *value) {
    if (PyUnicode_Check(value)) {
        Py_ssize_t length = 0;
        attr->type = TENON_ATTR_STRING;
        attr->values = PyUnicode_AsUTF8AndSize(value, &length);
        attr->count = (uint32_t)length;
        return attr->values && length <= UINT32_MAX;
    }
    /* Any number of integers, as they lie in memory. */
    if (PyBytes_CheckExact(value) && PyBytes_Size(value) % sizeof(int64_t) == 0) {
        attr->type = TENON_ATTR_INTS;
        attr->values = PyBytes_AsString(value);
        attr->count = (uint32_t)(PyBytes_Size(value) / sizeof(int64_t));
        return true;
    }
    PyObject *tuple = PyLong_Check(value) || PyFloat_Check(value) ? NULL : PySequence_Tuple(value);
    if (!tuple) { /* A scalar, which may be an array of no dimensions. */
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError)) return false;
        PyErr_Clear();
        attr->count = 1;
        return read_numbers(attr, numbers, &value);
    }
    PyObject *items[TENON_MAX_RANK];
    const bool fits = PyTuple_Size(tuple) <= TENON_MAX_RANK;
    attr->count = fits ? (uint32_t)PyTuple_Size(tuple) : 0;
    for (uint32_t i = 0; i < attr->count; i++) items[i] = PyTuple_GetItem(tuple, i);
    const bool read = fits && read_numbers(attr, numbers, items);
    Py_DECREF(tuple);
    return read;
}

bool attrs_read(struct attrs *attrs, const char *op, PyObject *dict) {
    attrs->count = 0;
    if (PyDict_Size(dict) > MAX_ATTRS) return PyErr_Format(PyExc_ValueError, "%s: too many attributes", op);
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &value) && attrs->count < MAX_ATTRS;) {
        if (value == Py_None) continue;
        TenonAttr *attr = &attrs->list[attrs->count];
        attr->name = PyUnicode_AsUTF8AndSize(name, NULL);
        if (!attr->name) return false;
        if (read_value(attr, &attrs->numbers[attrs->count++], value)) continue;
        if (PyErr_Occurred() && !is_refusal()) return false;
        PyErr_Clear();
        PyErr_Format(PyExc_ValueError, "%s: %s is %.80R; it must be a string, or up to %d numbers that fit 64 bits", op,
                     attr->name, value, TENON_MAX_RANK);
        return false;
    }
    return true;
}
