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

bool is_int64(const Py_buffer *view) {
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

int read_shape(PyObject *tuple, Shape *shape) {
    Py_ssize_t dims = PyTuple_Check(tuple) ? PyTuple_Size(tuple) : -1;
    if (dims < 0 || dims > MOST_DIMS) {
        PyErr_SetString(PyExc_ValueError, "a shape must be a tuple of up to 64 sizes");
        return -1;
    }
    shape->dims = (size_t)dims;
    for (Py_ssize_t dim = 0; dim < dims; dim++)
        if ((shape->sizes[dim] = PyLong_AsLongLong(PyTuple_GetItem(tuple, dim))) == -1 && PyErr_Occurred()) return -1;
    return 0;
}

PyObject *new_array(PyObject *dtype, const Shape *batch, const int64_t *row, size_t row_dims, size_t bytes,
                    Py_buffer *view) {
    PyObject *sizes = PyTuple_New((Py_ssize_t)(batch->dims + row_dims));
    for (size_t dim = 0; sizes && dim < batch->dims + row_dims; dim++) {
        PyObject *size = PyLong_FromLongLong(dim < batch->dims ? batch->sizes[dim] : row[dim - batch->dims]);
        if (!size || PyTuple_SetItem(sizes, (Py_ssize_t)dim, size) < 0) Py_CLEAR(sizes);
    }
    PyObject *empty = bytes < known.pooled_bytes ? known.empty : known.pooled_empty;
    PyObject *array = sizes ? PyObject_CallFunctionObjArgs(empty, sizes, dtype, NULL) : NULL;
    Py_XDECREF(sizes);
    if (array && PyObject_GetBuffer(array, view, PyBUF_WRITABLE) < 0) Py_CLEAR(array);
    return array;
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
