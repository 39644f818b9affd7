/* The range check of an index array. NumPy takes 2 us to start a reduction, a tenth of a small gather. */
#include "buffers.h"

static PyObject *within(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *array;
    Py_ssize_t size;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "On:within", &array, &size)) return NULL;
    if (borrow_integers(array, &view, "positions") < 0) return NULL;
    uint64_t outside = 0; /* its top bit is set by a position that is negative, or that is not below `size` */
    for (size_t i = 0, count = integer_count(&view); i < count; i++) {
        uint64_t position = (uint64_t)integer_at(&view, i);
        outside |= position | ((uint64_t)size - 1 - position);
    }
    PyBuffer_Release(&view);
    return PyBool_FromLong(!(outside >> 63));
}

static PyMethodDef functions[] = {
    {"within", within, METH_VARARGS,
     "within(positions, size, /)\n--\n\nWhether all of a contiguous int64 array lies in [0, size)."},
    {0},
};

int add_bounds(PyObject *module) { return PyModule_AddFunctions(module, functions); }
