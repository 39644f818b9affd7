/* `Tensors`: batches straight between a plan and torch's tensors. tensors.py has the contract. */
#include "dlpack.h"
#include "plan.h"

#include <stdlib.h>

enum { ALIGNMENT = 64, MOST_DIMS = 16 };

typedef struct {
    size_t dims;
    int64_t sizes[MOST_DIMS];
} Shape;

typedef struct {
    Element element;
    Shape row;
    size_t row_bytes;
} Form;

typedef struct {
    PyObject_HEAD
    const Exchange *exchange; /* NULL if everything is to be declined */
    PyObject *tensor_type, *array_type, *allocate, *is_neg, *is_conj;
    size_t large_bytes, most_copied, count;
    Form *forms;
} Tensors;

/* A batch's rows, checked, in memory that nothing else can change. */
typedef struct {
    Shape shape;
    Py_buffer view;
    int64_t few[BLOCK_ROWS];
} Index;

/* None in place of a failure that the general way will report, or do without. Ctrl-C and its like go through. */
static PyObject *decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static bool denies(PyObject *tensor, PyObject *question) {
    PyObject *answer = PyObject_CallMethodObjArgs(tensor, question, NULL);
    Py_XDECREF(answer);
    return answer == Py_False;
}

static bool in_c_order(const Tensor *view) {
    int64_t step = 1;
    for (int dim = view->dims; view->strides && dim--; step *= view->shape[dim])
        if (view->shape[dim] != 1 && view->strides[dim] != step) return false;
    return true;
}

/* The memory of a plain CPU tensor that has elements, and holds them as they are and in C order. Else NULL. */
static const char *memory_of(const Tensors *self, PyObject *tensor, bool complex, Tensor *view) {
    if ((PyObject *)Py_TYPE(tensor) != self->tensor_type || !denies(tensor, self->is_neg) ||
        (complex && !denies(tensor, self->is_conj)) || self->exchange->describe(tensor, view) < 0)
        return NULL;
    bool plain = view->device_kind == DLPACK_CPU && view->data && view->dims <= 2 * MOST_DIMS && in_c_order(view);
    return plain ? (const char *)view->data + view->offset : NULL;
}

static bool copy_positions(Index *index, const Py_buffer *given, Py_ssize_t first, Py_ssize_t length) {
    size_t count = integer_count(given);
    int64_t *rows = index->view.buf = count <= BLOCK_ROWS ? index->few : malloc(count * sizeof *rows);
    index->view.len = given->len;
    bool inside = rows && count;
    for (size_t i = 0; rows && i < count; i++) {
        uint64_t position = (uint64_t)integer_at(given, i);
        inside &= position < (uint64_t)length;
        rows[i] = (int64_t)(position + (uint64_t)first);
    }
    return inside;
}

/* Whatever the answer, call `end_index` after it. */
static bool take_index(const Tensors *self, PyObject *object, Py_ssize_t first, Py_ssize_t length, Index *index) {
    Py_buffer given = {.len = sizeof(int64_t)};
    Tensor view;
    index->view.buf = NULL;
    if ((PyObject *)Py_TYPE(object) == self->array_type) {
        if (borrow_integers(object, &given, "rows") < 0) return false;
        index->shape.dims = (size_t)given.ndim;
        for (int dim = 0; dim < given.ndim && dim < MOST_DIMS; dim++) index->shape.sizes[dim] = given.shape[dim];
    } else {
        if (!(given.buf = (void *)memory_of(self, object, false, &view))) return false;
        if (view.element.kind || view.element.bits != 64 || view.element.lanes != 1) return false;
        index->shape.dims = (size_t)view.dims;
        for (int dim = 0; dim < view.dims && dim < MOST_DIMS; dim++)
            given.len *= index->shape.sizes[dim] = view.shape[dim];
    }
    bool taken = index->shape.dims && index->shape.dims <= MOST_DIMS && copy_positions(index, &given, first, length);
    PyBuffer_Release(&given);
    return taken;
}

static void end_index(Index *index) {
    if (index->view.buf != index->few) free(index->view.buf);
}

static PyObject *as_tuple(const Shape *shape) {
    PyObject *sizes = PyTuple_New((Py_ssize_t)shape->dims);
    for (size_t dim = 0; sizes && dim < shape->dims; dim++) {
        PyObject *size = PyLong_FromLongLong(shape->sizes[dim]);
        if (!size || PyTuple_SetItem(sizes, (Py_ssize_t)dim, size) < 0) Py_CLEAR(sizes);
    }
    return sizes;
}

static void release_block(OwnedTensor *block) { free(block); }

/* One block has the description, the shape, the strides and the data. */
static PyObject *small_tensor(const Tensors *self, const Form *form, const Shape *batch, Py_buffer *memory) {
    size_t dims = batch->dims + form->row.dims;
    OwnedTensor *block = malloc(sizeof *block + 2 * dims * sizeof(int64_t) + ALIGNMENT + (size_t)memory->len);
    if (!block) return PyErr_NoMemory();
    int64_t *shape = (int64_t *)(block + 1), *strides = shape + dims, step = 1;
    for (size_t dim = dims; dim--; step *= shape[dim]) {
        shape[dim] = dim < batch->dims ? batch->sizes[dim] : form->row.sizes[dim - batch->dims];
        strides[dim] = step;
    }
    char *data = (char *)(strides + dims);
    memory->buf = data + -(uintptr_t)data % ALIGNMENT;
    *block = (OwnedTensor){
        .major = DLPACK_MAJOR,
        .release = release_block,
        .tensor = {memory->buf, DLPACK_CPU, 0, (int32_t)dims, form->element, shape, strides, 0},
    };
    void *tensor;
    return self->exchange->adopt(block, &tensor) < 0 ? NULL : tensor;
}

/* The memory of a tensor that is exactly this many rows of this form. Else NULL. */
static const char *rows_in(const Tensors *self, PyObject *tensor, const Form *form, const Shape *batch) {
    Tensor view;
    const char *memory = memory_of(self, tensor, form->element.kind == DLPACK_COMPLEX, &view);
    bool exact = memory && (size_t)view.dims == batch->dims + form->row.dims &&
                 !memcmp(&view.element, &form->element, sizeof view.element) &&
                 !memcmp(view.shape, batch->sizes, batch->dims * sizeof(int64_t)) &&
                 !memcmp(view.shape + batch->dims, form->row.sizes, form->row.dims * sizeof(int64_t));
    return exact ? memory : NULL;
}

static PyObject *new_tensor(const Tensors *self, size_t leaf, const Index *index, PyObject *shape, Py_buffer *memory) {
    const Form *form = &self->forms[leaf];
    if (__builtin_mul_overflow(integer_count(&index->view), form->row_bytes, &memory->len)) return PyErr_NoMemory();
    if ((size_t)memory->len < self->large_bytes) return small_tensor(self, form, &index->shape, memory);
    PyObject *tensor = PyObject_CallFunction(self->allocate, "nO", (Py_ssize_t)leaf, shape);
    if (tensor && !(memory->buf = (void *)rows_in(self, tensor, form, &index->shape))) Py_CLEAR(tensor);
    return tensor;
}

static PyObject *gather_rows_of(const Tensors *self, Plan *plan, const Index *index, Py_buffer *memory) {
    PyObject *shape = as_tuple(&index->shape), *tensors = shape ? PyList_New(0) : NULL, *result = NULL;
    for (size_t leaf = 0; tensors && leaf < self->count; leaf++) {
        PyObject *tensor = new_tensor(self, leaf, index, shape, &memory[leaf]);
        if (!tensor || PyList_Append(tensors, tensor) < 0) Py_CLEAR(tensors);
        Py_XDECREF(tensor);
    }
    PyObject *done = tensors ? copy_dense(plan, &index->view, memory, GATHER) : NULL;
    if (done == Py_True) result = PyTuple_Pack(2, tensors, shape);
    Py_XDECREF(done);
    Py_XDECREF(tensors);
    Py_XDECREF(shape);
    return result;
}

/* All values are copied first: any of them may be the very rows that are written, through any mapping of them. */
static PyObject *scatter_rows_of(const Tensors *self, Plan *plan, const Index *index, PyObject *values,
                                 PyObject *before, Py_buffer *memory) {
    size_t rows = integer_count(&index->view), leaf = 0;
    char *copies = rows <= self->most_copied / plan->whole_row_bytes ? malloc(rows * plan->whole_row_bytes) : NULL;
    for (char *copy = copies; copies && leaf < self->count; copy += memory[leaf++].len) {
        const char *value = rows_in(self, PyTuple_GetItem(values, (Py_ssize_t)leaf), &self->forms[leaf], &index->shape);
        if (!value) break;
        memory[leaf].len = (Py_ssize_t)(rows * self->forms[leaf].row_bytes);
        memory[leaf].buf = memcpy(copy, value, (size_t)memory[leaf].len);
    }
    PyObject *result = leaf < self->count ? decline() : PyObject_CallNoArgs(before);
    if (result && leaf == self->count) {
        Py_DECREF(result);
        if (!(result = copy_dense(plan, &index->view, memory, SCATTER))) result = decline();
    }
    free(copies);
    return result;
}

static bool serves(const Tensors *self, PyObject *object) {
    const Plan *plan = (Plan *)object;
    if (!self->exchange || !is_plan(object) || plan->leaf_count != self->count) return false;
    for (size_t leaf = 0; leaf < self->count; leaf++)
        if (plan->row_bytes[leaf] != self->forms[leaf].row_bytes) return false;
    return true;
}

/* With `values`, a scatter. */
static PyObject *move(const Tensors *self, PyObject *plan, PyObject *positions, Py_ssize_t first, Py_ssize_t length,
                      PyObject *values, PyObject *before) {
    if (!serves(self, plan) || first < 0 || length < 0 || (values && (size_t)PyTuple_Size(values) != self->count))
        Py_RETURN_NONE;
    Index index;
    Py_buffer few[FEW_LEAVES], *memory = self->count <= FEW_LEAVES ? few : PyMem_Malloc(self->count * sizeof *memory);
    PyObject *result;
    if (!take_index(self, positions, first, length, &index) || !memory) result = decline();
    else if (values) result = scatter_rows_of(self, (Plan *)plan, &index, values, before, memory);
    else if (!(result = gather_rows_of(self, (Plan *)plan, &index, memory))) result = decline();
    end_index(&index);
    if (memory != few) PyMem_Free(memory);
    return result;
}

static PyObject *gather(PyObject *self, PyObject *args) {
    PyObject *plan, *positions;
    Py_ssize_t first, length;
    if (!PyArg_ParseTuple(args, "OOnn:gather", &plan, &positions, &first, &length)) return NULL;
    return move((Tensors *)self, plan, positions, first, length, NULL, NULL);
}

static PyObject *scatter(PyObject *self, PyObject *args) {
    PyObject *plan, *positions, *values, *before;
    Py_ssize_t first, length;
    if (!PyArg_ParseTuple(args, "OOnnO!O:scatter", &plan, &positions, &first, &length, &PyTuple_Type, &values, &before))
        return NULL;
    return move((Tensors *)self, plan, positions, first, length, values, before);
}

static bool read_form(const Exchange *exchange, PyObject *model, Form *form) {
    Tensor view;
    if (exchange->describe(model, &view) < 0 || view.dims < 1 || view.dims > MOST_DIMS) return false;
    *form = (Form){.element = view.element, .row.dims = (size_t)view.dims - 1, .row_bytes = view.element.bits / 8};
    for (size_t dim = 0; dim < form->row.dims; dim++)
        if (__builtin_mul_overflow(form->row_bytes, form->row.sizes[dim] = view.shape[dim + 1], &form->row_bytes))
            return false;
    return form->row_bytes && view.element.lanes == 1;
}

/* The table of the tensors' library, if it has one that we know, and that describes every model. */
static const Exchange *read_forms(Tensors *self, PyObject *models) {
    PyObject *capsule = PyObject_GetAttrString(self->tensor_type, EXCHANGE_ATTRIBUTE);
    const Exchange *exchange = capsule ? PyCapsule_GetPointer(capsule, EXCHANGE_CAPSULE) : NULL;
    Py_XDECREF(capsule); /* the table lasts as long as the process */
    if (!exchange || exchange->major != DLPACK_MAJOR || !exchange->describe || !self->count) return NULL;
    for (size_t leaf = 0; leaf < self->count; leaf++) {
        PyObject *model = PyTuple_GetItem(models, (Py_ssize_t)leaf);
        if ((PyObject *)Py_TYPE(model) != self->tensor_type || !read_form(exchange, model, &self->forms[leaf]))
            return NULL;
    }
    return exchange;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *models, *tensor_type, *array_type, *allocate;
    Py_ssize_t large_bytes, most_copied;
    if (!PyArg_ParseTuple(args, "O!O!O!Onn:Tensors", &PyTuple_Type, &models, &PyType_Type, &tensor_type, &PyType_Type,
                          &array_type, &allocate, &large_bytes, &most_copied))
        return NULL;
    Tensors *self = (Tensors *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->tensor_type = Py_NewRef(tensor_type), self->array_type = Py_NewRef(array_type);
    self->allocate = Py_NewRef(allocate);
    self->large_bytes = (size_t)large_bytes, self->most_copied = (size_t)most_copied;
    self->count = (size_t)PyTuple_Size(models);
    if ((self->is_neg = PyUnicode_InternFromString("is_neg")) &&
        (self->is_conj = PyUnicode_InternFromString("is_conj")) &&
        (self->forms = PyMem_Calloc(self->count, sizeof *self->forms)))
        self->exchange = read_forms(self, models);
    PyObject *survived = decline();
    if (!survived) Py_CLEAR(self);
    Py_XDECREF(survived);
    return (PyObject *)self;
}

static void destroy(PyObject *object) {
    Tensors *self = (Tensors *)object;
    PyTypeObject *type = Py_TYPE(object);
    Py_XDECREF(self->tensor_type);
    Py_XDECREF(self->array_type);
    Py_XDECREF(self->allocate);
    Py_XDECREF(self->is_neg);
    Py_XDECREF(self->is_conj);
    PyMem_Free(self->forms);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {{"gather", gather, METH_VARARGS, NULL}, {"scatter", scatter, METH_VARARGS, NULL}, {0}};

static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

static PyType_Spec spec = {"memmapdict.kernels._native.Tensors", sizeof(Tensors), 0, Py_TPFLAGS_DEFAULT, slots};

int add_tensors(PyObject *module) { return add_type(module, "Tensors", &spec); }
