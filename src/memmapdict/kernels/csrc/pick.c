/* From an index to row numbers (`pick`), and from row numbers to the runs that hold them (`find_runs`). */
#include "copy.h"
#include "tensors.h"

/* A `Selection`: the row at some positions is `offset` plus each times its stride, looked up in `base` if it has one. */
typedef struct {
    Shape shape, strides;
    int64_t offset;
    Py_buffer base;
} Grid;

static bool read_grid(PyObject *selection, Grid *grid) {
    PyObject *shape = ATTRIBUTE(selection, "shape"), *strides = shape ? ATTRIBUTE(selection, "strides") : NULL;
    PyObject *offset = strides ? ATTRIBUTE(selection, "offset") : NULL;
    PyObject *base = offset ? ATTRIBUTE(selection, "base") : NULL;
    grid->base.obj = NULL;
    bool read = base && read_shape(shape, &grid->shape) == 0 && read_shape(strides, &grid->strides) == 0 &&
                grid->shape.dims == grid->strides.dims &&
                ((grid->offset = PyLong_AsLongLong(offset)) != -1 || !PyErr_Occurred()) &&
                (base == Py_None || borrow_integers(base, &grid->base, "base") == 0);
    Py_XDECREF(shape), Py_XDECREF(strides), Py_XDECREF(offset), Py_XDECREF(base);
    return read;
}

/* The positions that an index takes along the first dim: a list's items, integers in memory, or even steps. */
typedef struct {
    Shape shape;
    PyObject *list;
    Py_buffer view;
    const char *data;
    Py_ssize_t start, step; /* in memory, `step` counts bytes */
    size_t width;
    bool is_signed;
} Positions;

static bool read_array(PyObject *array, Positions *found) {
    Py_buffer *view = &found->view;
    if (PyObject_GetBuffer(array, view, PyBUF_RECORDS_RO) < 0) return false;
    const char *format = view->format + (*view->format == '@' || *view->format == '=');
    if (!*format || format[1] || !strchr("bhilqBHILQ", *format) || !view->ndim) return false;
    found->shape.dims = (size_t)view->ndim;
    for (int dim = 0; dim < view->ndim; dim++) found->shape.sizes[dim] = view->shape[dim];
    found->data = view->buf, found->width = (size_t)view->itemsize, found->is_signed = *format >= 'a';
    found->step = view->ndim == 1 ? view->strides[0] : view->itemsize;
    return view->ndim == 1 || PyBuffer_IsContiguous(view, 'C');
}

static bool read_tensor(PyObject *tensor, Positions *found) {
    Tensor view;
    if (!(found->data = tensor_values(tensor, &view)) || view.element.kind != DLPACK_INT || view.dims > MOST_DIMS)
        return false;
    found->shape.dims = (size_t)view.dims;
    for (int dim = 0; dim < view.dims; dim++) found->shape.sizes[dim] = view.shape[dim];
    found->step = (Py_ssize_t)(found->width = view.element.bits / 8), found->is_signed = true;
    return view.dims && found->width;
}

static bool read_positions(PyObject *index, int64_t length, Positions *found) {
    Py_ssize_t stop;
    found->shape.dims = 1, found->start = 0, found->step = 1;
    if ((PyObject *)Py_TYPE(index) == known.array_type) return read_array(index, found);
    if (PyLong_CheckExact(index))
        return found->shape.dims = 0, (found->start = PyLong_AsSsize_t(index)) != -1 || !PyErr_Occurred();
    if (PyList_CheckExact(index)) return found->shape.sizes[0] = PyList_Size(found->list = index), true;
    if (index == Py_Ellipsis) return found->shape.sizes[0] = length, true;
    if (!PySlice_Check(index)) return is_tensor(index) && read_tensor(index, found);
    if (PySlice_Unpack(index, &found->start, &stop, &found->step) < 0) return false;
    found->shape.sizes[0] = PySlice_AdjustIndices(length, &found->start, &stop, found->step);
    return true;
}

#define COPY_AS(type)                                                          \
    for (size_t i = 0; i < count; i++) {                                       \
        type item;                                                             \
        memcpy(&item, given->data + (Py_ssize_t)i * given->step, sizeof item); \
        out[i] = item;                                                         \
    }

static bool copy_positions(const Positions *given, size_t count, int64_t *out) {
    for (size_t i = 0; given->list && i < count; i++) {
        PyObject *item = PyList_GetItem(given->list, (Py_ssize_t)i);
        if (!item || !PyLong_CheckExact(item) || ((out[i] = PyLong_AsSsize_t(item)) == -1 && PyErr_Occurred()))
            return false;
    }
    if (given->list) return true;
    if (!given->data)
        for (size_t i = 0; i < count; i++) out[i] = given->start + (int64_t)i * given->step;
    else if (given->width == 8) COPY_AS(int64_t)
    else if (given->width == 4 && given->is_signed) COPY_AS(int32_t)
    else if (given->width == 4) COPY_AS(uint32_t)
    else if (given->width == 2 && given->is_signed) COPY_AS(int16_t)
    else if (given->width == 2) COPY_AS(uint16_t)
    else if (given->is_signed) COPY_AS(int8_t)
    else COPY_AS(uint8_t)
    for (size_t i = 0; given->data && !given->is_signed && i < count; i++)
        if (out[i] < 0) return false; /* too large, and not one that counts from the end */
    return true;
}

/* Turn the `count` positions at the start of `rows` into all their row numbers. False if one is out of range. */
static bool number_rows(const Grid *grid, size_t count, int64_t *rows) {
    uint64_t length = (uint64_t)grid->shape.sizes[0], stride = (uint64_t)grid->strides.sizes[0], outside = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t position = (uint64_t)rows[i] + (length & -((uint64_t)rows[i] >> 63));
        outside |= position | (length - 1 - position); /* its top bit is set by a position that is out of range */
        rows[i] = (int64_t)position;
    }
    if (stride != 1 || grid->offset)
        for (size_t i = 0; i < count; i++) rows[i] = (int64_t)((uint64_t)rows[i] * stride + (uint64_t)grid->offset);
    for (size_t dim = 1; dim < grid->shape.dims; count *= (size_t)grid->shape.sizes[dim++]) {
        size_t size = (size_t)grid->shape.sizes[dim];
        for (size_t i = count; i--;) /* backwards, since it spreads in place */
            for (size_t inner = size; inner--;)
                rows[i * size + inner] = (int64_t)((uint64_t)rows[i] + inner * (uint64_t)grid->strides.sizes[dim]);
    }
    for (size_t i = 0; grid->base.obj && i < count; i++) {
        if ((uint64_t)rows[i] >= integer_count(&grid->base)) return false;
        rows[i] = integer_at(&grid->base, (size_t)rows[i]);
    }
    return !(outside >> 63);
}

static PyObject *pick_rows(Grid *grid, PyObject *index, Positions *positions) {
    if (!grid->shape.dims) { /* one row, which is the only position of a dim that is not there */
        if (index != Py_Ellipsis) return NULL;
        grid->shape.dims = 1, grid->shape.sizes[0] = 1, grid->strides.sizes[0] = 0;
        positions->shape.dims = 0, positions->start = positions->step = 0;
    } else if (!read_positions(index, grid->shape.sizes[0], positions)) {
        return NULL;
    }
    size_t count = size_of(&positions->shape), bytes = product_or_most(count, sizeof(int64_t));
    for (size_t dim = 1; dim < grid->shape.dims; dim++) bytes = product_or_most(bytes, (size_t)grid->shape.sizes[dim]);
    if (count && !bytes) return NULL; /* there is no room to check the positions in */
    Py_buffer view;
    PyObject *rows = new_array(known.int64, &positions->shape, grid->shape.sizes + 1, grid->shape.dims - 1, 0, &view);
    if (!rows) return NULL;
    bool picked = copy_positions(positions, count, view.buf) && number_rows(grid, count, view.buf);
    PyBuffer_Release(&view);
    if (!picked) Py_CLEAR(rows);
    return rows;
}

static PyObject *pick(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments("pick", count, 2, 2)) return NULL;
    Grid grid;
    Positions positions;
    positions.list = positions.view.obj = NULL, positions.data = NULL;
    PyObject *rows = read_grid(args[0], &grid) ? pick_rows(&grid, args[1], &positions) : NULL;
    PyBuffer_Release(&positions.view);
    PyBuffer_Release(&grid.base);
    return rows ? rows : stop_for(known.needs_checking);
}

enum { STARTS, GUIDE, NUMBERS, FOUND, ARRAYS };
enum { AHEAD = 32 };

/* In two passes, each of which asks for its memory ahead: the numbers are random, and the tables are large. */
static bool search_runs(const Py_buffer *views, unsigned shift) {
    const Py_buffer *starts = &views[STARTS], *guide = &views[GUIDE], *numbers = &views[NUMBERS];
    size_t count = integer_count(numbers), runs = integer_count(starts) - 1;
    int64_t *owners = views[FOUND].buf, *within = owners + count, *lengths = within + count;
    for (size_t i = 0; i < count; i++) {
        size_t mark = (uint64_t)integer_at(numbers, i) >> shift;
        if (mark + 1 >= integer_count(guide) || mark + 1 == 0) return false;
        if (i + AHEAD < count)
            fetch_line((const void *)((uintptr_t)guide->buf + ((uint64_t)integer_at(numbers, i + AHEAD) >> shift) * 8));
        owners[i] = integer_at(guide, mark), within[i] = integer_at(guide, mark + 1);
    }
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) fetch_line((const void *)((uintptr_t)starts->buf + (uint64_t)owners[i + AHEAD] * 8 + 8));
        int64_t number = integer_at(numbers, i);
        size_t low = (size_t)owners[i], last = (size_t)within[i];
        if (low > last || last >= runs) return false;
        for (size_t left = last - low + 1; left > 1; left -= left / 2)
            low += left / 2 & -(size_t)(integer_at(starts, low + left / 2) <= number); /* no branch: a coin toss */
        uint64_t start = (uint64_t)integer_at(starts, low);
        owners[i] = (int64_t)low, within[i] = (int64_t)((uint64_t)number - start);
        lengths[i] = (int64_t)((uint64_t)integer_at(starts, low + 1) - start);
        if ((uint64_t)within[i] >= (uint64_t)lengths[i]) return false;
    }
    return true;
}

static PyObject *find_runs(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays[ARRAYS], *result = NULL;
    unsigned char shift;
    Py_buffer views[ARRAYS];
    if (!PyArg_ParseTuple(args, "OObOO:find_runs", &arrays[STARTS], &arrays[GUIDE], &shift, &arrays[NUMBERS],
                          &arrays[FOUND]))
        return NULL;
    size_t held = 0;
    while (held < ARRAYS && borrow_integers(arrays[held], &views[held], "each array") == 0) held++;
    if (held == ARRAYS) {
        if (!views[STARTS].len || shift > 62 || views[FOUND].len != 3 * views[NUMBERS].len || views[FOUND].readonly ||
            (views[FOUND].len && (uintptr_t)views[FOUND].buf % sizeof(int64_t)))
            PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
        else if (search_runs(views, shift)) result = Py_NewRef(Py_None);
        else PyErr_SetString(PyExc_IndexError, "a number is in no run");
    }
    release_all(views, held);
    return result;
}

static PyMethodDef functions[] = {{"pick", FAST(pick), NULL}, {"find_runs", find_runs, METH_VARARGS, NULL}, {0}};

int add_pick(PyObject *module) { return PyModule_AddFunctions(module, functions); }
