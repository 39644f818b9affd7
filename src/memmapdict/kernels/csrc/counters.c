/* Counters that processes share through a mapped file, fenced on both sides so that they can guard plain data.
 * Streaming stores and the workers' stores are covered too: a copy has fenced and joined those before it returns. */
#include "buffers.h"

#include <stdatomic.h>

typedef _Atomic uint64_t Counter;

static Counter *borrow_counter(PyObject *counters, Py_ssize_t slot, Py_buffer *view, bool writable) {
    if (borrow_bytes(counters, view, writable) < 0) return NULL;
    Py_ssize_t count = view->len / 8;
    if (view->len % 8 || (count && (uintptr_t)view->buf % 8))
        PyErr_SetString(PyExc_ValueError, "counters must be whole uint64s, aligned to 8 bytes");
    else if (slot < 0 || slot >= count)
        PyErr_Format(PyExc_IndexError, "slot %zd is out of range for %zd counters", slot, count);
    else
        return (Counter *)view->buf + slot;
    PyBuffer_Release(view);
    return NULL;
}

static PyObject *load(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *counters;
    Py_ssize_t slot;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "On:load", &counters, &slot)) return NULL;
    Counter *counter = borrow_counter(counters, slot, &view, false);
    if (!counter) return NULL;
    atomic_thread_fence(memory_order_seq_cst);
    uint64_t value = atomic_load_explicit(counter, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLongLong(value);
}

static PyObject *store(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *counters, *number;
    Py_ssize_t slot;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "OnO:store", &counters, &slot, &number)) return NULL;
    if (!(number = PyNumber_Index(number))) return NULL;
    uint64_t value = PyLong_AsUnsignedLongLong(number);
    Py_DECREF(number);
    if (value == UINT64_MAX && PyErr_Occurred()) return NULL;
    Counter *counter = borrow_counter(counters, slot, &view, true);
    if (!counter) return NULL;
    atomic_thread_fence(memory_order_seq_cst);
    atomic_store_explicit(counter, value, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"load", load, METH_VARARGS, "load(counters, slot, /)\n--\n\nRead one uint64 of a shared buffer, between fences."},
    {"store", store, METH_VARARGS,
     "store(counters, slot, value, /)\n--\n\nWrite one uint64 of a shared buffer, between fences."},
    {0},
};

int add_counters(PyObject *module) { return PyModule_AddFunctions(module, functions); }
