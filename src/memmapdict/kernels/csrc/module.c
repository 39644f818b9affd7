/* memmapdict.kernels._native: puts the parts together. */
#include "module.h"

Known known;
static PyObject *get_threads;

static PyObject *imported(const char *module_name, const char *name) {
    PyObject *module = PyErr_Occurred() ? NULL : PyImport_ImportModule(module_name);
    PyObject *found = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return found;
}

static int find_known(PyObject *Py_UNUSED(module)) {
    known.array_type = imported("numpy", "ndarray");
    known.scalar_type = imported("numpy", "generic");
    known.empty = imported("numpy", "empty");
    known.int64 = imported("memmapdict.kernels.types", "INT64");
    known.uint8 = imported("memmapdict.kernels.types", "UINT8");
    known.pooled_empty = imported("memmapdict.kernels.pool", "empty");
    known.needs_checking = imported("memmapdict.kernels.reasons", "NeedsChecking");
    known.needs_lock = imported("memmapdict.kernels.reasons", "NeedsLock");
    known.needs_mapping = imported("memmapdict.kernels.reasons", "NeedsMapping");
    PyObject *pooled_bytes = imported("memmapdict.kernels.pool", "POOLED_BYTES");
    if (pooled_bytes) known.pooled_bytes = PyLong_AsSize_t(pooled_bytes);
    Py_XDECREF(pooled_bytes);
    return PyErr_Occurred() ? -1 : 0;
}

PyObject *stop_for(PyObject *reason) {
    if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
        PyErr_SetNone(reason);
    }
    return NULL;
}

bool has_arguments(const char *name, Py_ssize_t count, Py_ssize_t least, Py_ssize_t most) {
    if (count < least || count > most) PyErr_Format(PyExc_TypeError, "%s cannot take %zd arguments", name, count);
    return count >= least && count <= most;
}

/* The number of threads is policy, so it is decided in Python, once for both kinds of kernels. */
static int add_threads(PyObject *module) {
    PyObject *policy = PyImport_ImportModule("memmapdict.kernels.threads");
    if (!policy) return -1;
    get_threads = PyObject_GetAttrString(policy, "get_threads");
    PyObject *set_threads = get_threads ? PyObject_GetAttrString(policy, "set_threads") : NULL;
    int failed = !set_threads || PyModule_AddObjectRef(module, "get_threads", get_threads) < 0 ||
                 PyModule_AddObjectRef(module, "set_threads", set_threads) < 0;
    Py_XDECREF(set_threads);
    Py_DECREF(policy);
    return failed ? -1 : 0;
}

int allowed_threads(void) {
    PyObject *answer = PyObject_CallNoArgs(get_threads);
    if (!answer) return -1;
    long threads = PyLong_AsLong(answer);
    Py_DECREF(answer);
    return (int)threads;
}

int add_type(PyObject *module, const char *name, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int status = type ? PyModule_AddObjectRef(module, name, type) : -1;
    Py_XDECREF(type);
    return status;
}

static int (*const parts[])(PyObject *) = {
    find_known,
    add_append,
    add_coder,
    add_format,
    add_links,
    add_counters,
    add_steps,
    add_table,
    add_pick,
    add_runs,
    add_spans,
    add_sumtree,
    add_threads,
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "memmapdict.kernels._native",
    .m_doc = "Moves bytes and counters. The contract is in interface.py, and numpy_kernels.py does the same in NumPy.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++)
        if (parts[i](module) < 0) Py_CLEAR(module);
    return module;
}
