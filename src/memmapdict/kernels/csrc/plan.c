/* The `Plan` type: making one, giving it memory, and freeing it. */
#include "plan.h"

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

static void lengths_to_starts(Plan *plan) {
    size_t start = 0;
    plan->even_length = plan->starts[0];
    for (size_t i = 0; i < plan->segment_count; i++) {
        size_t length = plan->starts[i];
        if (i + 1 < plan->segment_count ? length != plan->even_length : length > plan->even_length)
            plan->even_length = 0;
        plan->starts[i] = start;
        start += length;
    }
    plan->starts[plan->segment_count] = start;
}

static int lay_out(Plan *plan, PyObject *row_bytes, PyObject *lengths, Py_ssize_t heaps) {
    size_t total;
    if (!(plan->row_bytes = read_counts(row_bytes, "a row size", &plan->leaf_count, &plan->whole_row_bytes))) return -1;
    if (!(plan->starts = read_counts(lengths, "a length", &plan->segment_count, &total))) return -1;
    if (heaps < 0) {
        PyErr_Format(PyExc_ValueError, "the number of heaps cannot be negative: %zd", heaps);
        return -1;
    }
    plan->heap_count = (size_t)heaps;
    lengths_to_starts(plan);
    for (size_t i = 0; i < plan->leaf_count; i++)
        if (plan->row_bytes[i] > plan->row_bytes[plan->widest]) plan->widest = i;
    plan->segments = PyMem_Calloc(plan->segment_count, sizeof *plan->segments);
    plan->heats = PyMem_Calloc(plan->heap_count + 1, sizeof *plan->heats);
    if (plan->segments && plan->heats) return 0;
    PyErr_NoMemory();
    return -1;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"row_bytes", "lengths", "heaps", NULL};
    PyObject *row_bytes, *lengths;
    Py_ssize_t heaps;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOn:Plan", names, &row_bytes, &lengths, &heaps)) return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && lay_out((Plan *)self, row_bytes, lengths, heaps) < 0) Py_CLEAR(self);
    return self;
}

static void free_segment(Segment *segment, size_t held) {
    if (!segment) return;
    release_all(segment->views, held);
    PyMem_Free(segment->views);
    PyMem_Free(segment);
}

static void plan_dealloc(PyObject *self) {
    Plan *plan = (Plan *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    for (size_t i = 0; plan->segments && i < plan->segment_count; i++)
        free_segment(plan->segments[i], plan->leaf_count + plan->heap_count);
    PyMem_Free((void *)plan->segments);
    PyMem_Free(plan->heats);
    PyMem_Free(plan->starts);
    PyMem_Free(plan->row_bytes);
    PyObject_Free(self);
    Py_DECREF(type);
}

static int borrow_leaf(Plan *plan, Segment *segment, size_t number, size_t length, PyObject *leaf) {
    Py_buffer *view = &segment->views[number];
    size_t size = plan->row_bytes[number];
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
    if (length > 1 && stride < (Py_ssize_t)size && stride > -(Py_ssize_t)size) plan->aliased = true;
    return 0;
}

static Segment *new_segment(Plan *plan, size_t length, PyObject *leaves, PyObject *heaps) {
    size_t count = plan->leaf_count + plan->heap_count, held = 0;
    Segment *segment = PyMem_Calloc(1, sizeof *segment + plan->leaf_count * sizeof *segment->strips);
    if (!segment || !(segment->views = PyMem_Calloc(count, sizeof *segment->views))) {
        PyMem_Free(segment);
        PyErr_NoMemory();
        return NULL;
    }
    for (; held < count; held++) {
        int status = held < plan->leaf_count
                         ? borrow_leaf(plan, segment, held, length, PyTuple_GetItem(leaves, (Py_ssize_t)held))
                         : borrow_bytes(PyTuple_GetItem(heaps, (Py_ssize_t)(held - plan->leaf_count)),
                                        &segment->views[held], false);
        if (status < 0) {
            free_segment(segment, held);
            return NULL;
        }
    }
    return segment;
}

static PyObject *plan_attach(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"segment", "leaves", "heaps", NULL};
    Plan *plan = (Plan *)self;
    PyObject *leaves, *heaps;
    Py_ssize_t number;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "nOO:attach", names, &number, &leaves, &heaps)) return NULL;
    if (number < 0 || (size_t)number >= plan->segment_count)
        return PyErr_Format(PyExc_IndexError, "segment %zd is out of range for %zu segments", number,
                            plan->segment_count);
    if (plan->segments[number]) Py_RETURN_NONE;
    if (!(leaves = tuple_of(leaves, plan->leaf_count, "leaves"))) return NULL;
    heaps = tuple_of(heaps, plan->heap_count, "heaps");
    Segment *segment = heaps ? new_segment(plan, plan->starts[number + 1] - plan->starts[number], leaves, heaps) : NULL;
    Py_DECREF(leaves);
    Py_XDECREF(heaps);
    if (!segment) return NULL;
    Segment *none = NULL; /* reading the sequences can run Python code, so another thread may have come first */
    if (!atomic_compare_exchange_strong(&plan->segments[number], &none, segment))
        free_segment(segment, plan->leaf_count + plan->heap_count);
    Py_RETURN_NONE;
}

#define METHOD(name, arguments, summary)                                                \
    {#name, (PyCFunction)(void (*)(void))plan_##name, METH_VARARGS | METH_KEYWORDS, \
     #name "($self, " arguments ")\n--\n\n" summary}

static PyMethodDef methods[] = {
    METHOD(attach, "segment, leaves, heaps", "Give a segment its memory."),
    METHOD(gather, "rows, outs", "Copy rows out of each leaf."),
    METHOD(scatter, "rows, values", "Copy rows into each leaf."),
    METHOD(gather_spans, "heap, rows, starts, sizes, out, places", "Copy spans out of a heap."),
    METHOD(prefetch, "rows", "Start reading rows from disk, if recent gathers had to wait for it."),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, plan_new},
    {Py_tp_dealloc, plan_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_doc, "Plan(row_bytes, lengths, heaps)\n--\n\nSee `interface.Plan`."},
    {0},
};

static PyType_Spec spec = {
    .name = "memmapdict.kernels._native.Plan",
    .basicsize = sizeof(Plan),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};

bool is_plan(PyObject *object) { return PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)plan_dealloc; }

int add_plan(PyObject *module) { return add_type(module, "Plan", &spec); }
