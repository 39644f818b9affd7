/* memmapdict.kernels._native: puts the parts together. */
#include "module.h"

static PyObject *get_threads;

/* The number of threads is policy, so it is decided in Python, once for us and the twin. */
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
    add_bounds,
    add_links,
    add_counters,
    add_plan,
    add_shortcut,
    add_steps,
    add_sumtree,
    add_tensors,
    add_threads,
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "memmapdict.kernels._native",
    .m_doc = "Moves bytes and counters. The contract is in interface.py, and twin.py does the same in NumPy.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++)
        if (parts[i](module) < 0) Py_CLEAR(module);
    return module;
}
