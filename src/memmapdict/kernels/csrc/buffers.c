#include "buffers.h"

int borrow_bytes(PyObject *array, Py_buffer *view, bool writable) {
    /* NumPy cannot spell a format for bfloat16 and the float8s, so none is asked for. */
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES) < 0) return -1;
    const char *fault = !PyBuffer_IsContiguous(view, 'C') ? "the array is not C-contiguous"
                        : writable && view->readonly      ? "the array is read-only"
                                                          : NULL;
    if (!fault) return 0;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, fault);
    return -1;
}

static bool is_int64(const Py_buffer *view) {
    const char *format = view->format;
    if (view->itemsize != sizeof(int64_t) || !format) return false;
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) format++;
    return (format[0] == 'l' || format[0] == 'q') && !format[1];
}

int borrow_integers(PyObject *array, Py_buffer *view, const char *name) {
    if (PyObject_GetBuffer(array, view, PyBUF_RECORDS_RO) < 0) {
        if (PyErr_ExceptionMatches(PyExc_ValueError)) PyErr_Format(PyExc_TypeError, "%s must be int64", name);
        return -1;
    }
    bool typed = is_int64(view);
    if (typed && PyBuffer_IsContiguous(view, 'C')) return 0;
    PyBuffer_Release(view);
    if (typed) PyErr_Format(PyExc_ValueError, "%s must be C-contiguous", name);
    else PyErr_Format(PyExc_TypeError, "%s must be int64", name);
    return -1;
}

void release_all(Py_buffer *views, size_t count) {
    for (size_t i = 0; i < count; i++) PyBuffer_Release(&views[i]);
}

PyObject *tuple_of(PyObject *sequence, size_t count, const char *name) {
    PyObject *tuple = PySequence_Tuple(sequence);
    if (tuple && (size_t)PyTuple_Size(tuple) != count) {
        PyErr_Format(PyExc_ValueError, "expected %zu %s, got %zd", count, name, PyTuple_Size(tuple));
        Py_CLEAR(tuple);
    }
    return tuple;
}
