/* `RowCoder.encode`. Each row is given room for the worst case, so that threads need not wait for one another, and
 * then the gaps are closed. */
#include "coder.h"

#include "xxh64.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { RESET_ALL = 3, LEVEL_PARAMETER = 100, END_BLOCK = 1, END_FRAME = 2 }; /* libzstd's numbers */
enum { BLOCK_HEADER_BYTES = 3, LEAST_BLOCK_BYTES = 128 };                    /* see zstd_frames.py */

/* Where a row begins, in the values and in the room. It ends where the next one begins. */
typedef struct {
    size_t from, to;
} Bounds;

typedef struct {
    RowWork work;
    const Zstd *zstd;
    const void *dictionary;
    int level;
    size_t unit, group, width;
    const char *values;
    char *room;
    int64_t *entries;
    Bounds *bounds;
    atomic_bool failed;
} Encoding;

/* The bytes in the frame. With enough room, 0 can only mean that memory ran out. */
static size_t write_frame(const Encoding *all, Tools *tools, ZstdOutput output, const char *row, size_t size) {
    const Zstd *zstd = all->zstd;
    void *context = compression_context(tools);
    char *shuffled = all->group > 1 ? scratch(tools, size) : NULL;
    if (!context || (all->group > 1 && !shuffled)) return 0;
    if (shuffled) shuffle(shuffled, row, size, all->group);
    zstd->CCtx_reset(context, RESET_ALL);
    zstd->CCtx_setParameter(context, LEVEL_PARAMETER, all->level);
    zstd->CCtx_refCDict(context, all->dictionary);
    zstd->CCtx_setPledgedSrcSize(context, size);
    size_t block = size / all->group < LEAST_BLOCK_BYTES ? size : size / all->group;
    for (ZstdInput input = {.bytes = shuffled ? shuffled : row}; input.size < size;) {
        input.size += block;
        if (zstd->compressStream2(context, &output, &input, input.size < size ? END_BLOCK : END_FRAME)) return 0;
    }
    return output.done;
}

static void encode_row(RowWork *work, Tools *tools, size_t row) {
    Encoding *all = (Encoding *)work;
    Bounds first = all->bounds[row], last = all->bounds[row + 1];
    size_t size = last.from - first.from, length = size;
    const char *from = all->values + first.from;
    char *to = all->room + first.to;
    if (size && all->zstd) length = write_frame(all, tools, (ZstdOutput){to, last.to - first.to, 0}, from, size);
    else if (size) memcpy(to, from, size);
    if (size && !length) all->failed = true;
    all->entries[row * all->width + ENTRY_BYTES] = (int64_t)length;
    all->entries[row * all->width + ENTRY_CHECKSUM] = row_checksum(to, length);
}

/* Fill in the bounds and the entries' sizes. False unless the rows have `total` bytes. */
static bool lay_out_rows(Encoding *all, const Py_buffer *sizes, size_t total) {
    Bounds at = all->bounds[0] = (Bounds){0};
    for (Py_ssize_t row = 0; row < sizes->shape[0]; row++) {
        size_t size = all->unit;
        int64_t *copy = all->entries + (size_t)row * all->width + ENTRY_SIZES;
        for (Py_ssize_t dim = 0; dim < sizes->shape[1]; dim++) {
            memcpy(&copy[dim], (char *)sizes->buf + row * sizes->strides[0] + dim * sizes->strides[1], sizeof *copy);
            if (copy[dim] < 0) return false;
            size = product_or_most(size, (size_t)copy[dim]);
        }
        if (size > total - at.from) return false;
        at.from += size;
        at.to += size && all->zstd ? all->zstd->compressBound(size) + all->group * BLOCK_HEADER_BYTES : size;
        all->bounds[row + 1] = at;
    }
    return at.from == total;
}

static PyObject *new_bytes(size_t size, Py_buffer *view) {
    Shape shape;
    shape.dims = 1, shape.sizes[0] = (int64_t)size;
    return new_array(known.uint8, &shape, NULL, 0, size, view);
}

/* The rows end to end. They stay in `room` if they fill most of it. */
static PyObject *close_gaps(const Encoding *all, PyObject *room) {
    size_t rows = all->work.rows, used = 0;
    for (int64_t *entry = all->entries; entry < all->entries + rows * all->width; entry += all->width)
        entry[ENTRY_START] = (int64_t)used, used += (size_t)entry[ENTRY_BYTES];
    if (used == all->bounds[rows].to) return Py_NewRef(room);
    Py_buffer view = {.buf = all->room};
    PyObject *data = used < all->bounds[rows].to / 2 ? new_bytes(used, &view) : PySequence_GetSlice(room, 0, (Py_ssize_t)used);
    if (!data) return NULL;
    PyThreadState *released = used < 1 << 20 ? NULL : PyEval_SaveThread();
    for (size_t row = 0; row < rows; row++) {
        const int64_t *entry = all->entries + row * all->width;
        memmove((char *)view.buf + entry[ENTRY_START], all->room + all->bounds[row].to, (size_t)entry[ENTRY_BYTES]);
    }
    if (released) PyEval_RestoreThread(released);
    PyBuffer_Release(&view);
    return data;
}

static PyObject *encode_rows(Encoding *all, const Py_buffer *values, const Py_buffer *sizes) {
    if (!lay_out_rows(all, sizes, (size_t)values->len))
        return PyErr_Format(PyExc_ValueError, "the sizes do not add up to the values");
    Py_buffer view;
    PyObject *room = new_bytes(all->bounds[all->work.rows].to, &view), *data = NULL;
    if (!room) return NULL;
    all->values = values->buf, all->room = view.buf;
    double rows = (double)all->work.rows, bytes = (double)values->len, effort = all->level > 3 ? all->level : 1;
    all->work.nanoseconds = all->zstd ? (600 * rows + 1.5 * bytes) * effort : 20 * rows + bytes / 6;
    if (run_rows(&all->work) == 0) data = all->failed ? PyErr_NoMemory() : close_gaps(all, room);
    PyBuffer_Release(&view);
    Py_DECREF(room);
    return data;
}

static PyObject *data_and_entries(Encoding *all, const Py_buffer *values, const Py_buffer *sizes) {
    if (sizes->ndim != 2 || !is_int64(sizes)) return PyErr_Format(PyExc_TypeError, "sizes must be int64, in two dims");
    size_t rows = all->work.rows = (size_t)sizes->shape[0];
    all->width = ENTRY_SIZES + (size_t)sizes->shape[1];
    Shape shape;
    shape.dims = 2, shape.sizes[0] = (int64_t)rows, shape.sizes[1] = (int64_t)all->width;
    Py_buffer view;
    PyObject *entries = new_array(known.int64, &shape, NULL, 0, product_or_most(size_of(&shape), sizeof(int64_t)), &view);
    if (!entries) return NULL;
    all->entries = view.buf, all->bounds = malloc((rows + 1) * sizeof(Bounds));
    PyObject *data = all->bounds ? encode_rows(all, values, sizes) : PyErr_NoMemory();
    PyObject *both = data ? PyTuple_Pack(2, data, entries) : NULL;
    free(all->bounds);
    PyBuffer_Release(&view);
    Py_XDECREF(data);
    Py_DECREF(entries);
    return both;
}

PyObject *coder_encode(PyObject *self, PyObject *args) {
    Encoding all = {.work.run = encode_row, .zstd = ((RowCoder *)self)->zstd};
    PyObject *given_values, *given_sizes, *dictionary, *digest = NULL, *owner, *result = NULL;
    Py_ssize_t unit, group;
    if (!PyArg_ParseTuple(args, "OOnniO:encode", &given_values, &given_sizes, &unit, &group, &all.level, &dictionary))
        return NULL;
    if (unit < 0 || group < 1 || unit % group) return PyErr_Format(PyExc_ValueError, "a row must be whole elements");
    all.unit = (size_t)unit, all.group = (size_t)group;
    if (all.zstd && dictionary != Py_None) {
        digest = PyObject_CallMethodObjArgs(dictionary, NAME("for_encoding"), PyTuple_GetItem(args, 4), NULL);
        if (digest && !PyArg_ParseTuple(digest, "O&O", to_address, &all.dictionary, &owner)) Py_CLEAR(digest);
        if (!digest) return NULL;
    }
    Py_buffer values = {0}, sizes = {0};
    if (borrow_bytes(given_values, &values, false) == 0 && PyObject_GetBuffer(given_sizes, &sizes, PyBUF_RECORDS_RO) == 0)
        result = data_and_entries(&all, &values, &sizes);
    PyBuffer_Release(&values);
    PyBuffer_Release(&sizes);
    Py_XDECREF(digest);
    return result;
}
