/* `gather_spans`: a job over pieces of a variable leaf's values, each with its own size.
 * `copy_spans`: the same within memory. `lay_out`: the spans of some rows, from their sizes. */
#include "table.h"

#include "copy.h"

#include <stdlib.h>

enum { ROWS, STARTS, SIZES, PLACES, OUT, ARRAYS }; /* the arguments, in the order in which they are borrowed */
enum { AHEAD = 8, FETCHED_BYTES = 1024 };

typedef struct {
    const char *from;
    char *to;
    size_t size;
} Span;

typedef struct {
    Job job;
    Span *spans;
    bool stream;
} Spans;

typedef enum { FITS, OUTSIDE_VALUES, OUTSIDE_OUTPUT } Fit;

static Range span_range(const Job *job, size_t Py_UNUSED(column), size_t row) {
    Span span = ((const Spans *)job)->spans[row];
    return (Range){(uintptr_t)span.from, (uintptr_t)span.from + span.size};
}

static void copy_some(const Job *job, size_t Py_UNUSED(column), size_t first, size_t last) {
    const Spans *all = (const Spans *)job;
    for (size_t i = first; i < last; i++) {
        const Span *later = i + AHEAD < job->rows ? &all->spans[i + AHEAD] : &(Span){0};
        uintptr_t end = (uintptr_t)later->from + (later->size < FETCHED_BYTES ? later->size : FETCHED_BYTES);
        for (uintptr_t line = (uintptr_t)later->from / 64 * 64; line < end; line += 64) fetch_line((const void *)line);
        if (all->spans[i].size) copy_bytes(all->spans[i].to, all->spans[i].from, all->spans[i].size, all->stream);
    }
    if (all->stream) finish_streaming();
}

static bool inside(int64_t start, int64_t size, const Py_buffer *view) {
    return start >= 0 && size >= 0 && start <= (int64_t)view->len - size;
}

/* Check the spans and make a private copy of them, since other threads may change the caller's arrays. */
static Fit list_spans(Spans *all, const Lookup *lookup, size_t view, const Py_buffer *arrays) {
    Job *job = &all->job;
    Fit fit = FITS;
    int64_t filled = 0;
    uintptr_t first = 0, end = 0;
    bool unbroken = true;
    job->bytes = 0;
    for (size_t i = 0; i < job->rows; i++) {
        const Py_buffer *values = &lookup->spots[i].segment->views[view];
        int64_t start = integer_at(&arrays[STARTS], i), size = integer_at(&arrays[SIZES], i);
        int64_t place = integer_at(&arrays[PLACES], i);
        if (!inside(start, size, values)) return OUTSIDE_VALUES;
        if (!inside(place, size, &arrays[OUT])) fit = OUTSIDE_OUTPUT;
        all->spans[i] = (Span){0};
        if (!size || fit != FITS) continue;
        all->spans[i] = (Span){(const char *)values->buf + start, (char *)arrays[OUT].buf + place, (size_t)size};
        if (place < filled) job->threads = 1; /* places may overlap, and then the last must win */
        filled = place + size;
        uintptr_t from = (uintptr_t)all->spans[i].from;
        if (!job->bytes) first = from;
        else unbroken &= from == end;
        end = from + (size_t)size;
        job->bytes += (size_t)size;
    }
    job->widest_bytes = job->rows ? job->bytes / job->rows : 0;
    all->stream = job->bytes >= STREAMED_BYTES;
    if (fit == FITS) follow_scan(job, first, end, unbroken);
    return fit;
}

static bool spans_are_present(const Spans *all, const Lookup *lookup, size_t view) {
    for (size_t i = 0; i < all->job.rows; i++)
        if (!span_is_present(lookup->spots[i].segment, view, (uintptr_t)all->spans[i].from, all->spans[i].size))
            return false;
    atomic_thread_fence(memory_order_acquire);
    return true;
}

static PyObject *perform(AddressTable *table, size_t values, const Py_buffer *arrays) {
    Spans all = {
        .job.rows = integer_count(&arrays[ROWS]),
        .job.columns = 1,
        .job.bytes = (size_t)arrays[OUT].len, /* an estimate, until the spans are listed */
        .job.threads = 1,
        .job.heat = &table->heats[values],
        .job.copy = copy_some,
        .job.range = span_range,
    };
    for (int i = STARTS; i <= PLACES; i++)
        if (arrays[i].len != arrays[ROWS].len)
            return PyErr_Format(PyExc_ValueError, "rows, starts, sizes and places must be equally long");
    if (job_is_large(&all.job) && (all.job.threads = allowed_threads()) < 0) return NULL;
    if (!(all.spans = malloc((all.job.rows + 1) * sizeof *all.spans))) return PyErr_NoMemory();

    Lookup lookup;
    PyThreadState *released = job_is_brief(&all.job) ? NULL : PyEval_SaveThread();
    Outcome outcome = look_up(&lookup, table, &arrays[ROWS]);
    Fit fit = outcome == FOUND ? list_spans(&all, &lookup, table->leaf_count + values, arrays) : FITS;
    bool cached = outcome == FOUND && fit == FITS && table->cached;
    uint64_t evictions = cached ? count_evictions(table, &lookup, all.job.rows) : 0;
    if (cached && !spans_are_present(&all, &lookup, table->leaf_count + values)) outcome = NOT_ATTACHED;
    if (outcome == FOUND && fit == FITS) run_job(&all.job);
    if (cached && count_evictions(table, &lookup, all.job.rows) != evictions) outcome = NOT_ATTACHED;
    end_lookup(&lookup);
    free(all.spans);
    if (released) PyEval_RestoreThread(released);

    if (fit == OUTSIDE_VALUES) return PyErr_Format(PyExc_OverflowError, "a span lies outside its values");
    if (fit == OUTSIDE_OUTPUT) return PyErr_Format(PyExc_ValueError, "a span lies outside the output");
    return report(outcome, &lookup, table);
}

PyObject *table_gather_spans(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"values", "rows", "starts", "sizes", "out", "places", NULL};
    static const char *const labels[] = {"rows", "starts", "sizes", "places"};
    AddressTable *table = (AddressTable *)self;
    PyObject *given[ARRAYS];
    Py_buffer arrays[ARRAYS];
    Py_ssize_t values;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "nOOOOO:gather_spans", names, &values, &given[ROWS], &given[STARTS],
                                     &given[SIZES], &given[OUT], &given[PLACES]))
        return NULL;
    if (values < 0 || (size_t)values >= table->values_count)
        return PyErr_Format(PyExc_IndexError, "array %zd is out of range for %zu arrays of values",
                            values, table->values_count);
    size_t held = 0;
    while (held < OUT && borrow_integers(given[held], &arrays[held], labels[held]) == 0) held++;
    if (held == OUT && borrow_bytes(given[OUT], &arrays[OUT], true) == 0) held++;
    PyObject *result = held == ARRAYS ? perform(table, (size_t)values, arrays) : NULL;
    release_all(arrays, held);
    return result;
}

static PyObject *copy_between(const Py_buffer *source, const Py_buffer *arrays) {
    size_t count = integer_count(&arrays[STARTS]), i = 0;
    if (arrays[SIZES].len != arrays[STARTS].len || arrays[PLACES].len != arrays[STARTS].len)
        return PyErr_Format(PyExc_ValueError, "starts, sizes and places must be equally long");
    PyThreadState *released = arrays[OUT].len < 1 << 20 ? NULL : PyEval_SaveThread();
    for (; i < count; i++) {
        int64_t start = integer_at(&arrays[STARTS], i), size = integer_at(&arrays[SIZES], i);
        int64_t place = integer_at(&arrays[PLACES], i);
        if (!inside(start, size, source) || !inside(place, size, &arrays[OUT])) break;
        if (size) memmove((char *)arrays[OUT].buf + place, (const char *)source->buf + start, (size_t)size);
    }
    if (released) PyEval_RestoreThread(released);
    return i < count ? PyErr_Format(PyExc_ValueError, "a span lies outside its array") : Py_NewRef(Py_None);
}

static PyObject *copy_spans(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments("copy_spans", count, ARRAYS, ARRAYS)) return NULL;
    PyObject *given[ARRAYS] = {args[0], args[1], args[2], args[4], args[3]};
    Py_buffer arrays[ARRAYS]; /* the source stands where the rows do */
    size_t held = 0;
    for (; held < ARRAYS; held++) {
        bool data = held == ROWS || held == OUT;
        if ((data ? borrow_bytes(given[held], &arrays[held], held == OUT)
                  : borrow_integers(given[held], &arrays[held], "starts, sizes and places")) < 0)
            break;
    }
    PyObject *result = held == ARRAYS ? copy_between(&arrays[ROWS], arrays) : NULL;
    release_all(arrays, held);
    return result;
}

enum { FROM, BYTES, TO, OFFSETS, LAID_OUT };

/* Fill the arrays of a `Layout`, and `figures` with its three numbers. False if something is negative or too large. */
static bool lay_rows(const Py_buffer *rows, size_t skip, size_t items, size_t item_bytes, const Py_buffer *views,
                     size_t *figures) {
    size_t count = (size_t)rows->shape[0], width = (size_t)rows->shape[1], total = 0, shortest = SIZE_MAX, longest = 0;
    uint64_t *from = views[FROM].buf, *bytes = views[BYTES].buf, *to = views[TO].buf, *offsets = views[OFFSETS].buf;
    uint64_t seen = offsets[0] = 0; /* its top bit is set by any number that an int64 does not hold */
    for (size_t i = 0; i < count; i++) {
        size_t length = (size_t)integer_at(rows, i * width + skip), size = product_or_most(items, item_bytes);
        for (size_t at = skip; at < width; at++) {
            size_t factor = (size_t)integer_at(rows, i * width + at);
            seen |= factor, size = product_or_most(size, factor);
        }
        from[i] = skip ? product_or_most((size_t)integer_at(rows, i * width), item_bytes) : total;
        bytes[i] = size, to[i] = total, offsets[i + 1] = offsets[i] + length;
        seen |= from[i] | size | (total += size);
        shortest = length < shortest ? length : shortest, longest = length > longest ? length : longest;
    }
    figures[0] = total, figures[1] = count ? shortest : 0, figures[2] = longest;
    return !(seen >> 63);
}

static PyObject *lay_out(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given, *arrays[LAID_OUT], *result = NULL;
    Py_buffer rows, views[LAID_OUT];
    unsigned long long items, item_bytes;
    int skip;
    if (!PyArg_ParseTuple(args, "OpKK:lay_out", &given, &skip, &items, &item_bytes) ||
        borrow_integers(given, &rows, "rows") < 0)
        return NULL;
    size_t held = 0, figures[3];
    if (rows.ndim != 2 || rows.shape[1] <= skip) PyErr_SetString(PyExc_ValueError, "each row needs a size");
    for (Shape shape; !PyErr_Occurred() && held < LAID_OUT; held++) {
        shape.dims = 1, shape.sizes[0] = rows.shape[0] + (held == OFFSETS);
        if (!(arrays[held] = new_array(known.int64, &shape, NULL, 0, (size_t)shape.sizes[0] * 8, &views[held]))) break;
    }
    if (held == LAID_OUT && lay_rows(&rows, (size_t)skip, items, item_bytes, views, figures))
        result = Py_BuildValue("OOOOnnn", arrays[FROM], arrays[BYTES], arrays[TO], arrays[OFFSETS], (Py_ssize_t)figures[0],
                               (Py_ssize_t)figures[1], (Py_ssize_t)figures[2]);
    else if (held == LAID_OUT)
        PyErr_SetString(PyExc_OverflowError, "a start or a size is negative or too large");
    release_all(views, held);
    while (held--) Py_DECREF(arrays[held]);
    PyBuffer_Release(&rows);
    return result;
}

static PyMethodDef functions[] = {{"copy_spans", FAST(copy_spans), NULL}, {"lay_out", lay_out, METH_VARARGS, NULL}, {0}};

int add_spans(PyObject *module) { return PyModule_AddFunctions(module, functions); }
