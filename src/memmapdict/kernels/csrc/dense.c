/* `gather`, `scatter` and `prefetch`: jobs over the rows of all leaves. */
#include "table.h"

#include "copy.h"
#include "tensors.h"

/* Threads can share a scatter only once repeats are dropped, which takes as long as writing a row this size. */
enum { SHARED_SCATTER_ROW_BYTES = 512 };

typedef enum { GATHER, SCATTER, PREFETCH } Action;

typedef struct {
    Job job;
    const AddressTable *table;
    const Spot *spots;
    const Py_buffer *arrays; /* one a leaf */
    CopyStyle style;
} Dense;

static inline uintptr_t address(Spot spot, size_t leaf) {
    return spot.segment ? spot.segment->strips[leaf].base + spot.row * spot.segment->strips[leaf].stride : 0;
}

static Range row_range(const Job *job, size_t leaf, size_t row) {
    const Dense *dense = (const Dense *)job;
    uintptr_t start = address(dense->spots[row], leaf);
    return (Range){start, start ? start + dense->table->format->leaves[leaf].bytes : 0};
}

static void copy_block(const Job *job, size_t leaf, size_t first, size_t last) {
    const Dense *dense = (const Dense *)job;
    size_t size = dense->table->format->leaves[leaf].bytes, count = last - first;
    if (!size || !count) return;
    char *rows[BLOCK_ROWS];
    const Spot *spots = dense->spots + first;
    if (dense->table->segment_count == 1 && (!job->writes || job->threads == 1)) { /* no repeats were dropped */
        Strip strip = spots->segment->strips[leaf];
        for (size_t i = 0; i < count; i++) rows[i] = (char *)(strip.base + spots[i].row * strip.stride);
    } else {
        for (size_t i = 0; i < count; i++) rows[i] = (char *)address(spots[i], leaf);
    }
    const Py_buffer *array = &dense->arrays[leaf];
    size_t step = (size_t)array->len == size ? 0 : size;
    char *packed = (char *)array->buf + first * step;
    if (job->writes) scatter_rows(rows, packed, step, count, size, dense->style);
    else gather_rows(packed, rows, count, size, dense->style);
}

static void carry_out(Dense *dense, Lookup *lookup, Action action) {
    Job *job = &dense->job;
    dense->spots = lookup->spots;
    if (action == PREFETCH) {
        prefetch_job(job);
        return;
    }
    size_t runs = job->rows > lookup->followers ? job->rows - lookup->followers : 1;
    dense->style = (CopyStyle){.run_rows = job->rows / runs, .stream = job->bytes >= STREAMED_BYTES};
    if (job->writes && job->threads > 1 && !lookup->ascending &&
        (dense->table->format->row_bytes < SHARED_SCATTER_ROW_BYTES || !drop_repeats(lookup, job->rows)))
        job->threads = 1;
    follow_scan(job, lookup->first, lookup->end, lookup->followers + 1 == job->rows);
    run_job(job);
}

/* Of each array, only `buf` and `len` count. */
static PyObject *copy_dense(AddressTable *table, const Py_buffer *rows, const Py_buffer *arrays, Action action) {
    size_t count = integer_count(rows);
    Dense dense = {
        .job.rows = count,
        .job.columns = table->leaf_count,
        .job.bytes = product_or_most(count, table->format->row_bytes),
        .job.widest = table->format->widest,
        .job.widest_bytes = table->format->leaves[table->format->widest].bytes,
        .job.threads = 1,
        .job.writes = action == SCATTER,
        .job.heat = &table->heats[table->values_count],
        .job.copy = copy_block,
        .job.range = row_range,
        .table = table,
        .arrays = arrays,
    };
    if (action != PREFETCH && job_is_large(&dense.job) && (dense.job.threads = allowed_threads()) < 0) return NULL;

    Lookup lookup;
    PyThreadState *released = job_is_brief(&dense.job) ? NULL : PyEval_SaveThread();
    Outcome outcome = look_up(&lookup, table, rows);
    bool refused = outcome == FOUND && action == SCATTER && lookup.read_only;
    if (action == SCATTER && table->aliased) dense.job.threads = 1;
    bool cached = outcome == FOUND && action != SCATTER && table->cached;
    uint64_t evictions = cached ? count_evictions(table, &lookup, count) : 0;
    if (cached && !rows_are_present(table, &lookup, count)) outcome = NOT_ATTACHED;
    if (outcome == FOUND && !refused) carry_out(&dense, &lookup, action);
    if (cached && count_evictions(table, &lookup, count) != evictions) outcome = NOT_ATTACHED;
    end_lookup(&lookup);
    if (released) PyEval_RestoreThread(released);

    return refused ? PyErr_Format(PyExc_ValueError, "a leaf is read-only") : report(outcome, &lookup, table);
}

/* The array or tensor that a leaf's rows will go to, new unless `out` is one, with its memory in `view`. */
static PyObject *output_for(const RowType *leaf, PyObject *out, const Shape *batch, bool tensors, Py_buffer *view) {
    size_t bytes = product_or_most(size_of(batch), leaf->bytes);
    Tensor tensor;
    *view = (Py_buffer){.len = (Py_ssize_t)bytes};
    if (out == Py_None) {
        if (tensors && bytes && bytes < known.pooled_bytes && has_torch())
            return new_tensor(leaf->element, batch, leaf->sizes, leaf->dims, bytes, &view->buf);
        return new_array(leaf->dtype, batch, leaf->sizes, leaf->dims, bytes, view);
    }
    if (!is_tensor(out)) {
        if (borrow_bytes(out, view, true) < 0) return NULL;
    } else if ((view->buf = tensor_memory(out, &tensor))) {
        view->len = (Py_ssize_t)tensor_bytes(&tensor);
    } else {
        return PyErr_Format(PyExc_ValueError, "the tensor is not C-contiguous on the CPU");
    }
    if ((size_t)view->len == bytes) return Py_NewRef(out);
    PyErr_Format(PyExc_ValueError, "an array has %zd bytes, not %zu rows of %zu", view->len, size_of(batch), leaf->bytes);
    PyBuffer_Release(view);
    return NULL;
}

static PyObject *gather_into(AddressTable *table, const Py_buffer *slots, PyObject *outs, bool tensors,
                             Py_buffer *views) {
    Shape batch;
    batch.dims = (size_t)slots->ndim;
    for (size_t dim = 0; dim < batch.dims; dim++) batch.sizes[dim] = slots->shape[dim];
    PyObject *columns = PyList_New((Py_ssize_t)table->leaf_count);
    size_t held = 0;
    for (; columns && held < table->leaf_count; held++) {
        PyObject *out = outs ? PyTuple_GetItem(outs, (Py_ssize_t)held) : Py_None;
        PyObject *column = output_for(&table->format->leaves[held], out, &batch, tensors, &views[held]);
        if (!column) break;
        PyList_SetItem(columns, (Py_ssize_t)held, column);
    }
    PyObject *done = columns && held == table->leaf_count ? copy_dense(table, slots, views, GATHER) : NULL;
    release_all(views, held);
    if (!done) Py_CLEAR(columns);
    Py_XDECREF(done);
    return columns;
}

PyObject *table_gather(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    AddressTable *table = (AddressTable *)self;
    Py_buffer slots, few[FEW_LEAVES], *views = NULL;
    if (!has_arguments("gather", count, 1, 3) || borrow_integers(args[0], &slots, "slots") < 0) return NULL;
    bool given = count > 1 && args[1] != Py_None;
    PyObject *outs = given ? tuple_of(args[1], table->leaf_count, "arrays") : NULL, *result = NULL;
    if ((outs || !given) && (views = room_for_views(table->format, few)))
        result = gather_into(table, &slots, outs, count > 2 && args[2] == Py_True, views);
    if (views != few) PyMem_Free(views);
    Py_XDECREF(outs);
    PyBuffer_Release(&slots);
    return result;
}

PyObject *table_scatter(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    AddressTable *table = (AddressTable *)self;
    Py_buffer slots;
    Columns columns;
    if (!has_arguments("scatter", count, 2, 2) || borrow_integers(args[0], &slots, "slots") < 0) return NULL;
    PyObject *result = NULL;
    if (borrow_columns(&columns, table->format, args[1], integer_count(&slots)) == 0) {
        result = copy_dense(table, &slots, columns.views, SCATTER);
        release_columns(&columns);
    }
    PyBuffer_Release(&slots);
    return result;
}

PyObject *table_prefetch(PyObject *self, PyObject *array) {
    Py_buffer slots;
    if (borrow_integers(array, &slots, "slots") < 0) return NULL;
    PyObject *result = copy_dense((AddressTable *)self, &slots, NULL, PREFETCH);
    PyBuffer_Release(&slots);
    return result;
}
