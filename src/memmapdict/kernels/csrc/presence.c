/* Memory that is a cache: whether a job's pages are there, and whether they stayed. See `interface.Presence`. */
#include "table.h"

enum {
    MARKED_BITS = 12,
    PAGES_PER_ROW = 4, /* a scan of this many marks takes far less than the check of one row */
};

/* The bytes from the start of a leaf's first row to the end of its last. */
static size_t reach_of(const Py_buffer *leaf) {
    return (size_t)((leaf->shape[0] - 1) * leaf->strides[0] + leaf->shape[1]);
}

int borrow_presence(Segment *segment, size_t leaves, size_t count, PyObject *presence) {
    PyObject *pair = tuple_of(presence, 2, "parts of a presence");
    PyObject *marks = pair ? tuple_of(PyTuple_GetItem(pair, 1), count, "arrays of marks") : NULL;
    if (marks && !(segment->marks = PyMem_Calloc(count + 1, sizeof *segment->marks))) PyErr_NoMemory();
    Py_buffer *counter = segment->marks ? &segment->marks[count] : NULL;
    bool good = counter && borrow_bytes(PyTuple_GetItem(pair, 0), counter, false) == 0;
    if (good && (counter->len != 8 || (uintptr_t)counter->buf % 8)) {
        PyErr_SetString(PyExc_ValueError, "the count of evictions must be one aligned uint64");
        good = false;
    }
    for (size_t i = 0; good && i < count; i++) {
        PyObject *own = PyTuple_GetItem(marks, (Py_ssize_t)i);
        const Py_buffer *view = &segment->views[i];
        if (own == Py_None || !view->len) continue;
        if (!(good = borrow_bytes(own, &segment->marks[i], false) == 0)) break;
        bool forwards = i >= leaves || view->shape[0] == 1 || view->strides[0] >= 0;
        size_t reach = i < leaves ? reach_of(view) : (size_t)view->len;
        size_t last = ((uintptr_t)view->buf % (1 << MARKED_BITS) + reach - 1) >> MARKED_BITS;
        if (!(good = forwards && last < (size_t)segment->marks[i].len))
            PyErr_Format(PyExc_ValueError, "array %zu must run forwards, and have a mark for each page", i);
        else if (i < leaves)
            segment->pages += last + 1;
    }
    if (good) segment->evictions = counter->buf;
    Py_XDECREF(pair);
    Py_XDECREF(marks);
    return good ? 0 : -1;
}

uint64_t count_evictions(const AddressTable *table, const Lookup *lookup, size_t count) {
    uint64_t sum = 0;
    const _Atomic uint64_t *last = NULL;
    atomic_thread_fence(memory_order_acquire);
    for (size_t i = 0; i < count && (!i || table->segment_count > 1); i++) {
        const _Atomic uint64_t *counter = lookup->spots[i].segment->evictions;
        if (counter && counter != last) sum += atomic_load_explicit(last = counter, memory_order_acquire);
    }
    return sum;
}

static inline bool marked(const unsigned char *marks, uintptr_t origin, uintptr_t start, size_t size) {
    size_t first = (start - origin) >> MARKED_BITS, last = (start + size - 1 - origin) >> MARKED_BITS;
    return marks[first] & marks[last] && (last - first < 2 || !memchr(marks + first, 0, last - first));
}

static inline uintptr_t origin_of(const Segment *segment, size_t array) {
    return (uintptr_t)segment->views[array].buf >> MARKED_BITS << MARKED_BITS;
}

bool span_is_present(const Segment *segment, size_t array, uintptr_t start, size_t size) {
    return !size || !segment->marks || !segment->marks[array].buf ||
           marked(segment->marks[array].buf, origin_of(segment, array), start, size);
}

/* Whether no row of the segment needs a check. Checking `rows` more pays for looking, now and then. */
static bool is_whole(Segment *segment, size_t leaves, size_t rows) {
    uint64_t now = atomic_load_explicit(segment->evictions, memory_order_acquire) + 1;
    if (atomic_load_explicit(&segment->whole_at, memory_order_acquire) == now) return true;
    size_t checked = atomic_load_explicit(&segment->checked, memory_order_relaxed) + rows;
    bool due = checked >= segment->pages / PAGES_PER_ROW;
    atomic_store_explicit(&segment->checked, due ? 0 : checked, memory_order_relaxed);
    for (size_t leaf = 0; due && leaf < leaves; leaf++) {
        const Py_buffer *view = &segment->views[leaf];
        if (view->len && !span_is_present(segment, leaf, (uintptr_t)view->buf, reach_of(view))) return false;
    }
    if (due) atomic_store_explicit(&segment->whole_at, now, memory_order_release);
    return due;
}

bool rows_are_present(const AddressTable *table, const Lookup *lookup, size_t count) {
    for (size_t first = 0, end; first < count; first = end) {
        const Segment *segment = lookup->spots[first].segment;
        end = table->segment_count == 1 ? count : first + 1;
        if (!segment->marks || is_whole((Segment *)segment, table->leaf_count, end - first)) continue;
        for (size_t leaf = 0; leaf < table->leaf_count; leaf++) {
            const unsigned char *marks = segment->marks[leaf].buf;
            uintptr_t origin = origin_of(segment, leaf);
            size_t size = table->format->leaves[leaf].bytes;
            Strip strip = segment->strips[leaf];
            for (size_t i = first; marks && i < end; i++)
                if (!marked(marks, origin, strip.base + lookup->spots[i].row * strip.stride, size)) return false;
        }
    }
    atomic_thread_fence(memory_order_acquire);
    return true;
}
