/* The `AddressTable` type: making one, giving it memory, and freeing it. */
#include "table.h"

/* A sequence of counts whose sum fits too, in new memory with one place to spare. */
static size_t *read_counts(PyObject *sequence, const char *name, size_t *count, size_t *sum) {
    PyObject *items = PySequence_Tuple(sequence);
    if (!items) return NULL;
    *count = (size_t)PyTuple_Size(items);
    *sum = 0;
    size_t *counts = PyMem_Calloc(*count + 1, sizeof *counts), i = 0;
    if (!counts) PyErr_NoMemory();
    for (; counts && i < *count; i++) {
        Py_ssize_t value = PyNumber_AsSsize_t(PyTuple_GetItem(items, (Py_ssize_t)i), PyExc_OverflowError);
        if (value < 0) {
            if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%s cannot be negative: %zd", name, value);
            break;
        }
        counts[i] = (size_t)value;
        if ((*sum += counts[i]) > PY_SSIZE_T_MAX) {
            PyErr_Format(PyExc_OverflowError, "%s makes the total too large: %zd", name, value);
            break;
        }
    }
    Py_DECREF(items);
    if (i == *count) return counts;
    PyMem_Free(counts);
    return NULL;
}

static void lengths_to_starts(AddressTable *table) {
    size_t start = 0;
    table->even_length = table->starts[0];
    for (size_t i = 0; i < table->segment_count; i++) {
        size_t length = table->starts[i];
        if (i + 1 < table->segment_count ? length != table->even_length : length > table->even_length)
            table->even_length = 0;
        table->starts[i] = start;
        start += length;
    }
    table->starts[table->segment_count] = start;
}

static int lay_out(AddressTable *table, PyObject *format, PyObject *lengths, Py_ssize_t values) {
    size_t total;
    if (!(table->format = as_format(format))) return -1;
    Py_INCREF(format);
    table->leaf_count = table->format->count;
    if (!(table->starts = read_counts(lengths, "a length", &table->segment_count, &total))) return -1;
    if (values < 0) {
        PyErr_Format(PyExc_ValueError, "the number of arrays of values cannot be negative: %zd", values);
        return -1;
    }
    table->values_count = (size_t)values;
    lengths_to_starts(table);
    table->segments = PyMem_Calloc(table->segment_count, sizeof *table->segments);
    table->heats = PyMem_Calloc(table->values_count + 1, sizeof *table->heats);
    if (table->segments && table->heats) return 0;
    PyErr_NoMemory();
    return -1;
}

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"format", "lengths", "values", NULL};
    PyObject *format, *lengths;
    Py_ssize_t values;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOn:AddressTable", names, &format, &lengths, &values)) return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && lay_out((AddressTable *)self, format, lengths, values) < 0) Py_CLEAR(self);
    return self;
}

static void free_segment(Segment *segment, size_t held) {
    if (!segment) return;
    release_all(segment->views, held);
    if (segment->marks) release_all(segment->marks, held + 1);
    PyMem_Free(segment->marks);
    PyMem_Free(segment->views);
    PyMem_Free(segment);
}

static void table_dealloc(PyObject *self) {
    AddressTable *table = (AddressTable *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    for (size_t i = 0; table->segments && i < table->segment_count; i++)
        free_segment(table->segments[i], table->leaf_count + table->values_count);
    PyMem_Free((void *)table->segments);
    PyMem_Free(table->heats);
    PyMem_Free(table->starts);
    Py_XDECREF((PyObject *)table->format);
    PyObject_Free(self);
    Py_DECREF(type);
}

static int borrow_leaf(AddressTable *table, Segment *segment, size_t number, size_t length, PyObject *leaf) {
    Py_buffer *view = &segment->views[number];
    size_t size = table->format->leaves[number].bytes;
    if (PyObject_GetBuffer(leaf, view, PyBUF_STRIDES) < 0) return -1;
    if (view->itemsize != 1 || view->ndim != 2 || !view->strides || (size_t)view->shape[0] != length ||
        (size_t)view->shape[1] != size || (length && size > 1 && view->strides[1] != 1)) {
        PyBuffer_Release(view);
        PyErr_Format(PyExc_ValueError, "leaf %zu must be uint8 [%zu, %zu] with contiguous rows", number, length, size);
        return -1;
    }
    Py_ssize_t stride = view->strides[0];
    segment->strips[number] = (Strip){(uintptr_t)view->buf, (uintptr_t)stride};
    segment->read_only |= view->readonly != 0;
    if (length > 1 && stride < (Py_ssize_t)size && stride > -(Py_ssize_t)size) table->aliased = true;
    return 0;
}

static Segment *new_segment(AddressTable *table, size_t length, PyObject *leaves, PyObject *values) {
    size_t count = table->leaf_count + table->values_count, held = 0;
    Segment *segment = PyMem_Calloc(1, sizeof *segment + table->leaf_count * sizeof *segment->strips);
    if (!segment || !(segment->views = PyMem_Calloc(count, sizeof *segment->views))) {
        PyMem_Free(segment);
        PyErr_NoMemory();
        return NULL;
    }
    for (; held < count; held++) {
        int status = held < table->leaf_count
                         ? borrow_leaf(table, segment, held, length, PyTuple_GetItem(leaves, (Py_ssize_t)held))
                         : borrow_bytes(PyTuple_GetItem(values, (Py_ssize_t)(held - table->leaf_count)),
                                        &segment->views[held], false);
        if (status < 0) {
            free_segment(segment, held);
            return NULL;
        }
    }
    return segment;
}

static PyObject *table_attach(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"segment", "leaves", "values", "presence", NULL};
    AddressTable *table = (AddressTable *)self;
    PyObject *leaves, *values, *presence = Py_None;
    Py_ssize_t number;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "nOO|O:attach", names, &number, &leaves, &values, &presence))
        return NULL;
    if (number < 0 || (size_t)number >= table->segment_count)
        return PyErr_Format(PyExc_IndexError, "segment %zd is out of range for %zu segments", number,
                            table->segment_count);
    if (table->segments[number]) Py_RETURN_NONE;
    if (!(leaves = tuple_of(leaves, table->leaf_count, "leaves"))) return NULL;
    values = tuple_of(values, table->values_count, "values");
    size_t length = table->starts[number + 1] - table->starts[number];
    Segment *segment = values ? new_segment(table, length, leaves, values) : NULL;
    Py_DECREF(leaves);
    Py_XDECREF(values);
    if (!segment) return NULL;
    size_t count = table->leaf_count + table->values_count;
    if (presence != Py_None && borrow_presence(segment, table->leaf_count, count, presence) < 0) {
        free_segment(segment, count);
        return NULL;
    }
    if (segment->marks) table->cached = true;
    Segment *none = NULL; /* reading the sequences can run Python code, so another thread may have come first */
    if (!atomic_compare_exchange_strong(&table->segments[number], &none, segment)) free_segment(segment, count);
    Py_RETURN_NONE;
}

#define METHOD(name, arguments, summary)                                                \
    {#name, (PyCFunction)(void (*)(void))table_##name, METH_VARARGS | METH_KEYWORDS, \
     #name "($self, " arguments ")\n--\n\n" summary}

static PyMethodDef methods[] = {
    METHOD(attach, "segment, leaves, values, presence=None", "Give a segment its memory."),
    {"gather", FAST(table_gather), NULL},
    {"scatter", FAST(table_scatter), NULL},
    METHOD(gather_spans, "values, rows, starts, sizes, out, places", "Copy spans out of some values."),
    {"prefetch", table_prefetch, METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, table_new},
    {Py_tp_dealloc, table_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_doc, "AddressTable(format, lengths, values)\n--\n\nSee `interface.AddressTable`."},
    {0},
};

static PyType_Spec spec = {
    .name = "memmapdict.kernels._native.AddressTable",
    .basicsize = sizeof(AddressTable),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};

bool is_table(PyObject *object) { return PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)table_dealloc; }

int add_table(PyObject *module) { return add_type(module, "AddressTable", &spec); }
