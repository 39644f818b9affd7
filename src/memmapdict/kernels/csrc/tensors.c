#include "tensors.h"

#include <stdlib.h>

enum { ALIGNMENT = 64 };

static PyObject *tensor_type, *tensordict_type;
static const Exchange *exchange;

/* A class of a module that the program has imported. The kernels import neither torch nor tensordict themselves. */
static PyObject *class_if_imported(const char *module_name, const char *name) {
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name);
    PyObject *found = module ? PyObject_GetAttrString(module, name) : NULL;
    PyErr_Clear();
    return found;
}

bool has_torch(void) {
    if (!tensor_type && (tensor_type = class_if_imported("torch", "Tensor"))) {
        PyObject *capsule = PyObject_GetAttrString(tensor_type, EXCHANGE_ATTRIBUTE);
        const Exchange *found = capsule ? PyCapsule_GetPointer(capsule, EXCHANGE_CAPSULE) : NULL;
        Py_XDECREF(capsule); /* the table lasts as long as the process */
        PyErr_Clear();
        if (found && found->major == DLPACK_MAJOR && found->describe) exchange = found;
    }
    return exchange;
}

bool is_tensor(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type != known.array_type && has_torch() && type == tensor_type;
}

static bool in_c_order(const Tensor *view) {
    uint64_t step = 1;
    for (int dim = view->dims; view->strides && dim--; step *= (uint64_t)view->shape[dim])
        if (view->shape[dim] != 1 && (uint64_t)view->strides[dim] != step) return false;
    return true;
}

char *tensor_memory(PyObject *tensor, Tensor *view) {
    if (exchange->describe(tensor, view) < 0) return PyErr_Clear(), NULL;
    bool plain = view->device_kind == DLPACK_CPU && view->data && view->element.lanes == 1 && in_c_order(view);
    return plain ? (char *)view->data + view->offset : NULL;
}

static bool denies(PyObject *tensor, PyObject *question) {
    PyObject *answer = question ? PyObject_CallMethodObjArgs(tensor, question, NULL) : NULL;
    Py_XDECREF(answer);
    return answer == Py_False;
}

/* What a method without arguments returns, or 0. */
static size_t number_from(PyObject *object, PyObject *method) {
    PyObject *answer = object && method ? PyObject_CallMethodObjArgs(object, method, NULL) : NULL;
    size_t number = answer ? PyLong_AsSize_t(answer) : 0;
    Py_XDECREF(answer);
    return number == SIZE_MAX ? 0 : number;
}

/* A storage may be freed or shrunk under its tensors, and some have no memory at all. DLPack does not tell. */
static char *memory_in_storage(PyObject *tensor, Tensor *view) {
    PyObject *method = NAME("untyped_storage");
    PyObject *storage = method ? PyObject_CallMethodObjArgs(tensor, method, NULL) : NULL;
    size_t start = number_from(storage, NAME("data_ptr")), size = start ? number_from(storage, NAME("nbytes")) : 0;
    Py_XDECREF(storage);
    char *memory = size ? tensor_memory(tensor, view) : NULL;
    size_t offset = (uintptr_t)memory - start;
    return memory && offset <= size && tensor_bytes(view) <= size - offset ? memory : NULL;
}

char *tensor_values(PyObject *tensor, Tensor *view) {
    char *memory = denies(tensor, NAME("is_neg")) ? memory_in_storage(tensor, view) : NULL;
    if (!memory || view->element.kind != DLPACK_COMPLEX) return memory;
    return denies(tensor, NAME("is_conj")) ? tensor_memory(tensor, view) : NULL;
}

size_t tensor_bytes(const Tensor *view) {
    size_t bytes = view->element.bits / 8;
    for (int dim = 0; dim < view->dims; dim++) bytes = product_or_most(bytes, (size_t)view->shape[dim]);
    return bytes;
}

static void release_block(OwnedTensor *block) { free(block); }

/* One block has the description, the shape, the strides and the data. */
PyObject *new_tensor(Element element, const Shape *batch, const int64_t *row, size_t row_dims, size_t bytes,
                     void **memory) {
    size_t dims = batch->dims + row_dims;
    OwnedTensor *block = malloc(sizeof *block + 2 * dims * sizeof(int64_t) + ALIGNMENT + bytes);
    if (!block) return PyErr_NoMemory();
    int64_t *shape = (int64_t *)(block + 1), *strides = shape + dims, step = 1;
    for (size_t dim = dims; dim--; step *= shape[dim]) {
        shape[dim] = dim < batch->dims ? batch->sizes[dim] : row[dim - batch->dims];
        strides[dim] = step;
    }
    char *data = (char *)(strides + dims);
    *memory = data + -(uintptr_t)data % ALIGNMENT;
    *block = (OwnedTensor){
        .major = DLPACK_MAJOR,
        .release = release_block,
        .tensor = {*memory, DLPACK_CPU, 0, (int32_t)dims, element, shape, strides, 0},
    };
    void *tensor;
    return exchange->adopt(block, &tensor) < 0 ? NULL : tensor;
}

PyObject *tensordict_entries(PyObject *object) {
    if (!tensordict_type) tensordict_type = class_if_imported("tensordict", "TensorDict");
    PyObject *entries = (PyObject *)Py_TYPE(object) == tensordict_type ? ATTRIBUTE(object, "_tensordict") : NULL;
    if (entries && !PyDict_Check(entries)) Py_CLEAR(entries);
    PyErr_Clear();
    return entries;
}
