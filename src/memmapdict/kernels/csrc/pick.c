/* `pick`: from an index to row numbers. */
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
    else if (given->width == 8 && given->step == 8) memcpy(out, given->data, count * 8);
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

static bool any_outside(const int64_t *positions, size_t count, uint64_t length) {
    uint64_t outside = 0; /* its top bit is set by a position that is negative, or that is not below `length` */
    for (size_t i = 0; i < count; i++) outside |= (uint64_t)positions[i] | (length - 1 - (uint64_t)positions[i]);
    return outside >> 63;
}

/* Turn the `count` positions at the start of `rows` into all their row numbers. False if one is out of range. */
static bool number_rows(const Grid *grid, size_t count, int64_t *rows) {
    uint64_t length = (uint64_t)grid->shape.sizes[0], stride = (uint64_t)grid->strides.sizes[0];
    if (any_outside(rows, count, length)) {
        for (size_t i = 0; i < count; i++) rows[i] = (int64_t)((uint64_t)rows[i] + (rows[i] < 0 ? length : 0));
        if (any_outside(rows, count, length)) return false;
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
    return true;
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
    return rows || (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_MemoryError)) ? rows : stop_for(known.needs_checking);
}

static PyMethodDef functions[] = {{"pick", FAST(pick), NULL}, {0}};

int add_pick(PyObject *module) { return PyModule_AddFunctions(module, functions); }
