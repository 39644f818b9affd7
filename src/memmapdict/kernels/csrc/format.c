/* `BatchFormat`: finds the leaves of what a user passes, and checks that their bytes can be used as they are.
 * `nest`: the reverse, from leaves to what a user gets. */
#include "format.h"

#include "tensors.h"

#include <float.h>
#include <math.h>

enum { COPIED_BYTES = 512 }; /* copying so few takes less time than borrowing an array a second time does */

/* Put the leaves of a nested dict or TensorDict in `found`, if it has exactly the keys of the tree. */
static bool find_leaves(PyObject *tree, PyObject *node, PyObject *found) {
    if (PyLong_CheckExact(tree)) return PyList_SetItem(found, PyLong_AsSsize_t(tree), Py_NewRef(node)) == 0;
    if (!PyDict_CheckExact(tree)) return false;
    PyObject *entries = PyDict_CheckExact(node) ? Py_NewRef(node) : tensordict_entries(node), *name, *branch;
    bool same = entries && PyDict_Size(entries) == PyDict_Size(tree);
    for (Py_ssize_t position = 0; same && PyDict_Next(tree, &position, &name, &branch);) {
        PyObject *value = Py_XNewRef(PyDict_GetItemWithError(entries, name));
        same = value && find_leaves(branch, value, found);
        Py_XDECREF(value);
    }
    Py_XDECREF(entries);
    return same;
}

static PyObject *leaves_of(const Format *format, PyObject *batch) {
    PyObject *found = PyList_New((Py_ssize_t)format->count);
    bool whole = found && find_leaves(format->tree, batch, found);
    for (size_t at = 0; whole && at < format->count; at++) whole = PyList_GetItem(found, (Py_ssize_t)at);
    if (!whole) Py_CLEAR(found);
    return found;
}

/* An array, a NumPy scalar or a tensor, of a leaf's dtype and in C order. Release `view` after it. */
typedef struct {
    Py_buffer view;
    char *data;
    size_t dims;
    const int64_t *sizes;
} Memory;

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "the sizes of arrays and of tensors are read alike");

static bool find_memory(const RowType *leaf, PyObject *value, bool writable, Memory *memory) {
    memory->view.obj = NULL;
    if (is_tensor(value)) {
        Tensor tensor;
        if (!(memory->data = tensor_values(value, &tensor))) return false;
        memory->dims = (size_t)tensor.dims, memory->sizes = tensor.shape;
        return !memcmp(&tensor.element, &leaf->element, sizeof tensor.element);
    }
    PyTypeObject *type = Py_TYPE(value);
    if ((PyObject *)type != known.array_type && !PyType_IsSubtype(type, (PyTypeObject *)known.scalar_type)) return false;
    PyObject *dtype = ATTRIBUTE(value, "dtype");
    bool same = dtype && PyObject_RichCompareBool(dtype, leaf->dtype, Py_EQ) == 1;
    Py_XDECREF(dtype);
    if (!same || borrow_bytes(value, &memory->view, writable) < 0) return false;
    memory->data = memory->view.buf, memory->dims = (size_t)memory->view.ndim;
    memory->sizes = (const int64_t *)memory->view.shape;
    return memory->view.itemsize == leaf->element.bits / 8; /* some scalars show themselves as bytes */
}

static bool has_shape(const Memory *memory, const Shape *batch, size_t batch_dims, const RowType *leaf) {
    if (memory->dims != batch_dims + leaf->dims) return false;
    for (size_t dim = 0; dim < memory->dims; dim++)
        if (memory->sizes[dim] != (dim < batch_dims ? batch->sizes[dim] : leaf->sizes[dim - batch_dims])) return false;
    return true;
}

/* A Python number as a row, if the leaf surely holds it. An int is taken from its low bytes. */
static PyObject *pack_number(const RowType *leaf, PyObject *value) {
    union { double f8; float f4; int64_t i8; } number;
    bool real = PyFloat_Check(value);
    size_t size = leaf->element.bits / 8, kind = leaf->element.kind;
    int overflow = 0;
    long long whole = real ? 0 : PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow || leaf->bytes != size || !PY_LITTLE_ENDIAN) return NULL;
    if (kind == DLPACK_FLOAT) {
        double given = real ? PyFloat_AsDouble(value) : (double)whole;
        if (size == sizeof(double)) number.f8 = given;
        else if (size == sizeof(float) && fabs(given) <= FLT_MAX) number.f4 = (float)given;
        else return NULL;
    } else {
        if (real || (kind != DLPACK_BOOL && kind != DLPACK_INT && kind != DLPACK_UINT)) return NULL;
        size_t bits = kind == DLPACK_BOOL ? 1 : 8 * size - (kind == DLPACK_INT);
        if (whole < 0 ? kind != DLPACK_INT || ~whole >> bits : bits < 64 && whole >> bits) return NULL;
        number.i8 = whole;
    }
    return PyBytes_FromStringAndSize((const char *)&number, (Py_ssize_t)size);
}

/* A bool array may hold any byte for true, as Pillow's do. A leaf holds only 0 and 1. */
static bool only_bits(const char *data, size_t size) {
    unsigned char seen = 0;
    for (size_t i = 0; i < size; i++) seen |= (unsigned char)data[i];
    return seen <= 1;
}

/* The column for one value, or NULL. Sets a first size of -1 in `batch`, and takes the value's bytes from `room`. */
static PyObject *pack_value(const RowType *leaf, PyObject *value, Shape *batch, bool copy, size_t *room) {
    if (PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value)) return pack_number(leaf, value);
    if ((PyObject *)Py_TYPE(value) != known.array_type && PyFloat_Check(value)) return pack_number(leaf, value);
    Memory memory;
    PyObject *column = NULL;
    if (find_memory(leaf, value, false, &memory)) {
        if (batch->dims && batch->sizes[0] < 0 && memory.dims == batch->dims + leaf->dims)
            batch->sizes[0] = memory.sizes[0];
        size_t bytes = has_shape(&memory, batch, batch->dims, leaf) ? product_or_most(size_of(batch), leaf->bytes)
                       : has_shape(&memory, batch, 0, leaf)         ? leaf->bytes
                                                                    : SIZE_MAX;
        if (bytes <= *room && (leaf->element.kind != DLPACK_BOOL || only_bits(memory.data, bytes))) {
            *room -= bytes;
            bool kept = !copy && memory.view.obj && bytes > COPIED_BYTES;
            column = kept ? Py_NewRef(value) : PyBytes_FromStringAndSize(memory.data, (Py_ssize_t)bytes);
        }
    }
    PyBuffer_Release(&memory.view);
    return column;
}

static PyObject *pack(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    const Format *format = (Format *)self;
    Shape batch;
    if (!has_arguments("pack", count, 3, 3) || read_shape(args[1], &batch) < 0) return NULL;
    PyObject *columns = leaves_of(format, args[0]);
    size_t room = SMALL_BYTES;
    for (Py_ssize_t at = 0; columns && (size_t)at < format->count; at++) {
        PyObject *column = pack_value(&format->leaves[at], PyList_GetItem(columns, at), &batch, args[2] == Py_True, &room);
        if (!column || PyList_SetItem(columns, at, column) < 0) Py_CLEAR(columns);
    }
    if (batch.dims && batch.sizes[0] < 0) Py_CLEAR(columns);
    if (!columns) return stop_for(known.needs_checking);
    PyObject *rows = PyLong_FromLongLong(batch.dims ? batch.sizes[0] : 1);
    PyObject *result = rows ? PyTuple_Pack(2, columns, rows) : NULL;
    Py_XDECREF(rows);
    Py_DECREF(columns);
    return result;
}

/* Whether an array's memory is NumPy's own. Any other may be a mapping of the very rows that are read. */
static bool is_private(PyObject *array) {
    PyObject *owner = Py_NewRef(array);
    while (owner && (PyObject *)Py_TYPE(owner) == known.array_type) {
        PyObject *base = ATTRIBUTE(owner, "base");
        Py_DECREF(owner);
        owner = base;
    }
    bool private = owner == Py_None;
    Py_XDECREF(owner);
    return private;
}

static PyObject *buffers(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    const Format *format = (Format *)self;
    Shape batch;
    if (!has_arguments("buffers", count, 2, 2) || read_shape(args[1], &batch) < 0) return NULL;
    PyObject *found = leaves_of(format, args[0]);
    for (size_t at = 0; found && at < format->count; at++) {
        PyObject *out = PyList_GetItem(found, (Py_ssize_t)at);
        Memory memory;
        bool fits = find_memory(&format->leaves[at], out, true, &memory) &&
                    has_shape(&memory, &batch, batch.dims, &format->leaves[at]) && (!memory.view.obj || is_private(out));
        PyBuffer_Release(&memory.view);
        if (!fits) Py_CLEAR(found);
    }
    return found ? found : stop_for(known.needs_checking);
}

Py_buffer *room_for_views(const Format *format, Py_buffer *few) {
    Py_buffer *views = format->count <= FEW_LEAVES ? few : PyMem_Malloc(format->count * sizeof *views);
    if (!views) PyErr_NoMemory();
    return views;
}

int borrow_columns(Columns *columns, const Format *format, PyObject *sequence, size_t rows) {
    PyObject *items = tuple_of(sequence, format->count, "arrays");
    columns->count = 0;
    columns->views = items ? room_for_views(format, columns->few) : NULL;
    bool fit = columns->views;
    for (size_t at = 0; fit && at < format->count; at++) {
        if (!(fit = borrow_bytes(PyTuple_GetItem(items, (Py_ssize_t)at), &columns->views[at], false) == 0)) break;
        columns->count++;
        size_t size = format->leaves[at].bytes, given = (size_t)columns->views[at].len;
        if (!(fit = given == size || given == product_or_most(rows, size)))
            PyErr_Format(PyExc_ValueError, "an array has %zu bytes, not %zu rows of %zu", given, rows, size);
    }
    Py_XDECREF(items);
    if (!fit) release_columns(columns);
    return fit ? 0 : -1;
}

void release_columns(Columns *columns) {
    release_all(columns->views, columns->count);
    if (columns->views != columns->few) PyMem_Free(columns->views);
}

static int read_row_type(PyObject *item, RowType *leaf) {
    PyObject *dtype, *sizes;
    unsigned char kind, item_bytes;
    Shape row;
    if (!PyArg_Parse(item, "(OObb)", &dtype, &sizes, &kind, &item_bytes) || read_shape(sizes, &row) < 0) return -1;
    *leaf = (RowType){Py_NewRef(dtype), {kind, (uint8_t)(item_bytes * 8), 1}, row.dims,
                      product_or_most(size_of(&row), item_bytes), PyMem_Malloc(row.dims * sizeof *row.sizes)};
    if (!leaf->sizes) return PyErr_NoMemory(), -1;
    memcpy(leaf->sizes, row.sizes, row.dims * sizeof *row.sizes);
    return 0;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *leaves, *tree;
    if (!PyArg_ParseTuple(args, "O!O:BatchFormat", &PyTuple_Type, &leaves, &tree)) return NULL;
    Format *format = (Format *)PyType_GenericAlloc(type, 0);
    if (!format) return NULL;
    size_t count = (size_t)PyTuple_Size(leaves);
    format->tree = Py_NewRef(tree);
    if (!(format->leaves = PyMem_Calloc(count + 1, sizeof *format->leaves))) PyErr_NoMemory();
    for (size_t at = 0; at < count && !PyErr_Occurred(); at++) {
        RowType *leaf = &format->leaves[format->count++];
        if (read_row_type(PyTuple_GetItem(leaves, (Py_ssize_t)at), leaf) < 0) break;
        if (leaf->bytes > format->leaves[format->widest].bytes) format->widest = at;
        if (leaf->bytes > PY_SSIZE_T_MAX || (format->row_bytes += leaf->bytes) > PY_SSIZE_T_MAX)
            PyErr_SetString(PyExc_OverflowError, "a row's size is negative or too large");
    }
    if (PyErr_Occurred()) Py_CLEAR(format);
    return (PyObject *)format;
}

static void destroy(PyObject *self) {
    Format *format = (Format *)self;
    PyTypeObject *type = Py_TYPE(self);
    for (size_t at = 0; at < format->count; at++) {
        Py_XDECREF(format->leaves[at].dtype);
        PyMem_Free(format->leaves[at].sizes);
    }
    PyMem_Free(format->leaves);
    Py_XDECREF(format->tree);
    PyObject_Free(self);
    Py_DECREF(type);
}

Format *as_format(PyObject *object) {
    if (PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)destroy) return (Format *)object;
    PyErr_SetString(PyExc_TypeError, "expected a BatchFormat");
    return NULL;
}

static PyMethodDef methods[] = {{"pack", FAST(pack), NULL}, {"buffers", FAST(buffers), NULL}, {0}};

static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

static PyType_Spec spec = {"memmapdict.kernels._native.BatchFormat", sizeof(Format), 0, Py_TPFLAGS_DEFAULT, slots};

enum { TREE, LEAVES, LEAF_TYPE, MAKE_LEAF, MAKE_GROUP, BATCH_SIZE, NEST_ARGUMENTS };

static PyObject *nest_under(PyObject *tree, PyObject *const *args) {
    if (PyLong_CheckExact(tree)) {
        PyObject *leaf = PySequence_GetItem(args[LEAVES], PyLong_AsSsize_t(tree));
        if (!leaf || args[LEAF_TYPE] == Py_None || (PyObject *)Py_TYPE(leaf) == args[LEAF_TYPE]) return leaf;
        PyObject *made = PyObject_CallFunctionObjArgs(args[MAKE_LEAF], leaf, args[BATCH_SIZE], NULL);
        Py_DECREF(leaf);
        return made;
    }
    if (!PyDict_CheckExact(tree)) return PyErr_Format(PyExc_TypeError, "a tree is made of dicts and ints");
    if (Py_EnterRecursiveCall(" in a tree of keys")) return NULL;
    PyObject *nodes = PyDict_Copy(tree), *name, *branch;
    for (Py_ssize_t position = 0; nodes && PyDict_Next(nodes, &position, &name, &branch);) {
        PyObject *node = nest_under(branch, args);
        if (!node || PyDict_SetItem(nodes, name, node) < 0) Py_CLEAR(nodes);
        Py_XDECREF(node);
    }
    Py_LeaveRecursiveCall();
    if (!nodes || args[MAKE_GROUP] == Py_None) return nodes;
    PyObject *group = PyObject_CallFunctionObjArgs(args[MAKE_GROUP], nodes, args[BATCH_SIZE], NULL);
    Py_DECREF(nodes);
    return group;
}

static PyObject *nest(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    return has_arguments("nest", count, NEST_ARGUMENTS, NEST_ARGUMENTS) ? nest_under(args[TREE], args) : NULL;
}

static PyMethodDef functions[] = {{"nest", FAST(nest), NULL}, {0}};

int add_format(PyObject *module) {
    return PyModule_AddFunctions(module, functions) < 0 ? -1 : add_type(module, "BatchFormat", &spec);
}
