/* `gather`, `scatter` and `prefetch`: jobs over the rows of all leaves. */
#include "plan.h"

#include "copy.h"

/* Threads can share a scatter only once repeats are dropped, which takes as long as writing a row this size. */
enum { SHARED_SCATTER_ROW_BYTES = 512 };

typedef struct {
    Job job;
    const Plan *plan;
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
    return (Range){start, start ? start + dense->plan->row_bytes[leaf] : 0};
}

static void copy_block(const Job *job, size_t leaf, size_t first, size_t last) {
    const Dense *dense = (const Dense *)job;
    size_t size = dense->plan->row_bytes[leaf], count = last - first;
    if (!size || !count) return;
    char *rows[BLOCK_ROWS];
    for (size_t i = 0; i < count; i++) rows[i] = (char *)address(dense->spots[first + i], leaf);
    const Py_buffer *array = &dense->arrays[leaf];
    size_t step = (size_t)array->len == size ? 0 : size;
    char *packed = (char *)array->buf + first * step;
    if (job->writes) scatter_rows(rows, packed, step, count, size, dense->style);
    else gather_rows(packed, rows, count, size, dense->style);
}

static size_t product_or_most(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static void carry_out(Dense *dense, Lookup *lookup, Action action) {
    Job *job = &dense->job;
    dense->spots = lookup->spots;
    if (action == PREFETCH) {
        prefetch_job(job);
        return;
    }
    dense->style = (CopyStyle){.runs = lookup->followers > job->rows / 4 * 3, .stream = job->bytes >= STREAMED_BYTES};
    if (job->writes && job->threads > 1 && !lookup->ascending &&
        (dense->plan->whole_row_bytes < SHARED_SCATTER_ROW_BYTES || !drop_repeats(lookup, job->rows)))
        job->threads = 1;
    follow_scan(job, lookup->first, lookup->end, lookup->followers + 1 == job->rows);
    run_job(job);
}

PyObject *copy_dense(Plan *plan, const Py_buffer *rows, const Py_buffer *arrays, Action action) {
    size_t count = integer_count(rows);
    Dense dense = {
        .job.rows = count,
        .job.columns = plan->leaf_count,
        .job.bytes = product_or_most(count, plan->whole_row_bytes),
        .job.widest = plan->widest,
        .job.widest_bytes = plan->row_bytes[plan->widest],
        .job.threads = 1,
        .job.writes = action == SCATTER,
        .job.heat = &plan->heats[plan->heap_count],
        .job.copy = copy_block,
        .job.range = row_range,
        .plan = plan,
        .arrays = arrays,
    };
    if (action != PREFETCH && job_is_large(&dense.job) && (dense.job.threads = allowed_threads()) < 0) return NULL;

    Lookup lookup;
    PyThreadState *released = job_is_brief(&dense.job) ? NULL : PyEval_SaveThread();
    Outcome outcome = look_up(&lookup, plan, rows);
    bool refused = outcome == FOUND && action == SCATTER && lookup.read_only;
    if (action == SCATTER && plan->aliased) dense.job.threads = 1;
    if (outcome == FOUND && !refused) carry_out(&dense, &lookup, action);
    end_lookup(&lookup);
    if (released) PyEval_RestoreThread(released);

    return refused ? PyErr_Format(PyExc_ValueError, "a leaf is read-only") : report(outcome, &lookup, plan);
}

/* Borrow one array a leaf, each of `count` rows or, to scatter, of one. */
static int borrow_arrays(const Plan *plan, PyObject *arrays, Py_buffer *views, size_t count, Action action) {
    for (size_t i = 0; i < plan->leaf_count; i++) {
        if (borrow_bytes(PyTuple_GetItem(arrays, (Py_ssize_t)i), &views[i], action == GATHER) < 0) {
            release_all(views, i);
            return -1;
        }
        size_t size = plan->row_bytes[i], given = (size_t)views[i].len;
        if (given != product_or_most(count, size) && !(action == SCATTER && given == size)) {
            release_all(views, i + 1);
            PyErr_Format(PyExc_ValueError, "array %zu has %zu bytes, not %zu rows of %zu", i, given, count, size);
            return -1;
        }
    }
    return 0;
}

static PyObject *copy_leaves(Plan *plan, PyObject *row_array, PyObject *sequence, Action action) {
    Py_buffer rows, few[FEW_LEAVES];
    if (borrow_integers(row_array, &rows, "rows") < 0) return NULL;
    PyObject *result = NULL, *arrays = tuple_of(sequence, plan->leaf_count, "arrays");
    Py_buffer *views = plan->leaf_count <= FEW_LEAVES ? few : PyMem_Malloc(plan->leaf_count * sizeof *views);
    if (!views) {
        PyErr_NoMemory();
    } else if (arrays && borrow_arrays(plan, arrays, views, integer_count(&rows), action) == 0) {
        result = copy_dense(plan, &rows, views, action);
        release_all(views, plan->leaf_count);
    }
    if (views != few) PyMem_Free(views);
    Py_XDECREF(arrays);
    PyBuffer_Release(&rows);
    return result;
}

PyObject *plan_gather(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"rows", "outs", NULL};
    PyObject *rows, *outs;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO:gather", names, &rows, &outs)) return NULL;
    return copy_leaves((Plan *)self, rows, outs, GATHER);
}

PyObject *plan_scatter(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"rows", "values", NULL};
    PyObject *rows, *values;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO:scatter", names, &rows, &values)) return NULL;
    return copy_leaves((Plan *)self, rows, values, SCATTER);
}

PyObject *plan_prefetch(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"rows", NULL};
    PyObject *row_array;
    Py_buffer rows;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O:prefetch", names, &row_array)) return NULL;
    if (borrow_integers(row_array, &rows, "rows") < 0) return NULL;
    PyObject *result = copy_dense((Plan *)self, &rows, NULL, PREFETCH);
    PyBuffer_Release(&rows);
    return result;
}
