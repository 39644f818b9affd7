/* The parts of the module. To add one, declare its `add_` function here and list it in module.c. */
#ifndef MEMMAPDICT_MODULE_H
#define MEMMAPDICT_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

/* Each puts its functions or types in the module, and returns 0, or -1 with an exception set. */
int add_append(PyObject *module);
int add_coder(PyObject *module);
int add_format(PyObject *module);
int add_links(PyObject *module);
int add_counters(PyObject *module);
int add_steps(PyObject *module);
int add_table(PyObject *module);
int add_pick(PyObject *module);
int add_runs(PyObject *module);
int add_spans(PyObject *module);
int add_sumtree(PyObject *module);

int add_type(PyObject *module, const char *name, PyType_Spec *spec);

/* What the kernels use of NumPy and of the Python beside them. It is looked up once, at import. */
typedef struct {
    PyObject *array_type, *scalar_type, *int64, *uint8, *empty, *pooled_empty;
    PyObject *needs_checking, *needs_lock, *needs_mapping; /* see reasons.py */
    size_t pooled_bytes;
} Known;
extern Known known;

/* Raise one of the reasons, in place of any ordinary error, and return NULL. Ctrl-C and its like go through. */
PyObject *stop_for(PyObject *reason);

/* An attribute, by a name that is interned at its first use. */
#define ATTRIBUTE(object, name) __extension__({ PyObject *key_ = NAME(name); key_ ? PyObject_GetAttr(object, key_) : NULL; })
#define NAME(text) __extension__({ static PyObject *name_; name_ ? name_ : (name_ = PyUnicode_InternFromString(text)); })

/* A method that takes its arguments as an array. */
#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

/* False, with an exception set, unless there are from `least` to `most` arguments. */
bool has_arguments(const char *name, Py_ssize_t count, Py_ssize_t least, Py_ssize_t most);

/* What `get_threads()` says, or -1 with an exception set. Needs the GIL. */
int allowed_threads(void);

#endif
