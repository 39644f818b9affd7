/* The parts of the module. To add one, declare its `add_` function here and list it in module.c. */
#ifndef MEMMAPDICT_MODULE_H
#define MEMMAPDICT_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Each puts its functions or types in the module, and returns 0, or -1 with an exception set. */
int add_bounds(PyObject *module);
int add_links(PyObject *module);
int add_counters(PyObject *module);
int add_plan(PyObject *module);
int add_shortcut(PyObject *module);
int add_steps(PyObject *module);
int add_sumtree(PyObject *module);
int add_tensors(PyObject *module);

int add_type(PyObject *module, const char *name, PyType_Spec *spec);

/* What `get_threads()` says, or -1 with an exception set. Needs the GIL. */
int allowed_threads(void);

#endif
