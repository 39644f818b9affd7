/* `Shortcut`: the common small writes to a ring, each as one call. shortcut.py has the contract.
 *
 * The GIL is held from taking the lock to freeing it, so no signal handler, fork or other thread comes between. */
#include "sumtree.h"

#include <fcntl.h>
#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_LEAVES = 64, MOST_GUARDS = 8, MOST_BYTES = 1 << 18, MOST_UPDATES = 1 << 14 };
enum { BUSY, HIGHEST };

typedef _Atomic uint64_t Word;

typedef struct {
    Py_buffer memory; /* [capacity, *shape] */
    PyObject *dtype;
    char kind; /* NumPy's */
    size_t row_bytes;
} Leaf;

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* keeps alive all that is borrowed from them */
    PyObject *layout, *array_type, *scalar_type, *dtype_name;
    const char *lock_path, *state_path;
    unsigned long long inode;
    Py_buffer state, counters;
    Word *committed, *claimed, *guards[MOST_GUARDS];
    uint64_t expected[MOST_GUARDS], capacity;
    size_t guard_count, leaf_count, row_bytes;
    Tree tree; /* of no levels in a uniform ring */
    Leaf leaves[MOST_LEAVES];
} Shortcut;

/* A leaf's new rows: an array's memory, or a number. */
typedef struct {
    Py_buffer view;
    const char *data;
    size_t step;
    union { double f8; float f4; int64_t i8; } number;
} Given;

static void publish(Word *word, uint64_t value) {
    atomic_thread_fence(memory_order_seq_cst);
    atomic_store_explicit(word, value, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static void end_turn(int fd) {
    flock(fd, LOCK_UN);
    close(fd);
}

/* The lock file, locked; or -1 if it is taken, or anything else is out of the ordinary. */
static int take_turn(const Shortcut *ring) {
    int fd = open(ring->lock_path, O_RDWR | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return -1;
    if (flock(fd, LOCK_EX | LOCK_NB) < 0) return close(fd), -1;
    struct stat found;
    bool ordinary = !stat(ring->state_path, &found) && found.st_ino == ring->inode;
    for (size_t i = 0; i < ring->guard_count; i++) ordinary &= atomic_load(ring->guards[i]) == ring->expected[i];
    if (ring->tree.levels) ordinary &= !atomic_load((Word *)ring->counters.buf + BUSY);
    return ordinary ? fd : (end_turn(fd), -1);
}

static void prioritize_new(const Shortcut *ring, uint64_t start, size_t count) {
    size_t slots[TREE_BLOCK];
    double values[TREE_BLOCK], highest = ((double *)ring->counters.buf)[HIGHEST];
    for (size_t first = 0; first < count; first += TREE_BLOCK) {
        size_t size = count - first < TREE_BLOCK ? count - first : TREE_BLOCK;
        for (size_t i = 0; i < size; i++) slots[i] = (start + first + i) % ring->capacity, values[i] = fmax(highest, 1);
        set_block(&ring->tree, slots, values, size);
    }
}

static PyObject *append(const Shortcut *ring, const Given *given, size_t count) {
    int fd = take_turn(ring);
    if (fd < 0) Py_RETURN_NONE;
    uint64_t claimed = atomic_load(ring->claimed), start = atomic_load(ring->committed);
    if (claimed > start + ring->capacity) start = claimed - ring->capacity;
    if (ring->tree.levels) publish((Word *)ring->counters.buf + BUSY, 1);
    if (start + count > claimed) publish(ring->claimed, start + count);
    for (size_t at = 0; at < ring->leaf_count; at++) {
        const Leaf *leaf = &ring->leaves[at];
        size_t slot = start % ring->capacity;
        for (size_t row = 0; row < count && leaf->row_bytes; row++, slot = slot + 1 < ring->capacity ? slot + 1 : 0)
            memmove((char *)leaf->memory.buf + slot * leaf->row_bytes, given[at].data + row * given[at].step,
                    leaf->row_bytes);
    }
    if (ring->tree.levels) prioritize_new(ring, start, count);
    publish(ring->committed, start + count);
    if (ring->tree.levels) publish((Word *)ring->counters.buf + BUSY, 0);
    end_turn(fd);
    return PyLong_FromUnsignedLongLong(start);
}

/* A Python number, if the leaf surely holds it. An int is stored from its low bytes, so this is little-endian. */
static bool take_number(const Leaf *leaf, PyObject *value, bool real, Given *given) {
    size_t size = (size_t)leaf->memory.itemsize;
    int overflow = 0;
    long long whole = real ? 0 : PyLong_AsLongLongAndOverflow(value, &overflow);
    given->data = (const char *)&given->number;
    if (overflow || leaf->row_bytes != size || !PY_LITTLE_ENDIAN) return false;
    if (leaf->kind == 'f') {
        double number = real ? PyFloat_AsDouble(value) : (double)whole;
        if (size == sizeof(double)) return given->number.f8 = number, true;
        if (size != sizeof(float) || !(fabs(number) <= FLT_MAX)) return false;
        return given->number.f4 = (float)number, true;
    }
    if (real || (leaf->kind != 'b' && leaf->kind != 'i' && leaf->kind != 'u')) return false;
    size_t bits = leaf->kind == 'b' ? 1 : 8 * size - (leaf->kind == 'i');
    given->number.i8 = whole;
    if (whole < 0) return leaf->kind == 'i' && !(~whole >> bits);
    return bits == 64 || !(whole >> bits);
}

static bool take_value(const Shortcut *ring, const Leaf *leaf, PyObject *value, Given *given) {
    if (PyFloat_CheckExact(value)) return take_number(leaf, value, true, given);
    if (PyLong_CheckExact(value) || PyBool_Check(value)) return take_number(leaf, value, false, given);
    if ((PyObject *)Py_TYPE(value) != ring->array_type) {
        if (!PyType_IsSubtype(Py_TYPE(value), (PyTypeObject *)ring->scalar_type)) return false;
        if (PyFloat_Check(value)) return take_number(leaf, value, true, given);
    }
    PyObject *dtype = PyObject_GetAttr(value, ring->dtype_name);
    bool same = dtype == leaf->dtype;
    Py_XDECREF(dtype);
    if (!same || borrow_bytes(value, &given->view, false) < 0) return false;
    given->data = given->view.buf;
    if (given->view.ndim != leaf->memory.ndim - 1 || (size_t)given->view.len != leaf->row_bytes) return false;
    for (int dim = 0; dim < given->view.ndim; dim++)
        if (given->view.shape[dim] != leaf->memory.shape[dim + 1]) return false;
    return true;
}

static bool take_group(const Shortcut *ring, PyObject *layout, PyObject *group, Given *given) {
    if (!PyDict_CheckExact(group) || PyDict_Size(group) != PyDict_Size(layout)) return false;
    PyObject *name, *place;
    for (Py_ssize_t position = 0; PyDict_Next(layout, &position, &name, &place);) {
        PyObject *value = Py_XNewRef(PyDict_GetItemWithError(group, name));
        if (!value) return false;
        size_t at = PyDict_CheckExact(place) ? SIZE_MAX : PyLong_AsSize_t(place);
        bool taken = PyDict_CheckExact(place)
                         ? take_group(ring, place, value, given)
                         : at < ring->leaf_count && !given[at].data && take_value(ring, &ring->leaves[at], value, &given[at]);
        Py_DECREF(value);
        if (!taken) return false;
    }
    return true;
}

/* Write what was taken, if that is everything, and give it back. */
static PyObject *finish(const Shortcut *ring, Given *given, size_t count, bool taken) {
    for (size_t at = 0; at < ring->leaf_count; at++) taken &= given[at].data != NULL;
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    PyObject *result = PyErr_Occurred() ? NULL : taken ? append(ring, given, count) : Py_NewRef(Py_None);
    for (size_t at = 0; at < ring->leaf_count; at++) PyBuffer_Release(&given[at].view);
    return result;
}

static PyObject *add(PyObject *self, PyObject *row) {
    const Shortcut *ring = (Shortcut *)self;
    if (!ring->leaf_count || ring->row_bytes > MOST_BYTES) Py_RETURN_NONE;
    Given given[MOST_LEAVES];
    memset(given, 0, ring->leaf_count * sizeof *given);
    return finish(ring, given, 1, take_group(ring, ring->layout, row, given));
}

static PyObject *put(PyObject *self, PyObject *args) {
    const Shortcut *ring = (Shortcut *)self;
    PyObject *columns;
    Py_ssize_t rows;
    if (!PyArg_ParseTuple(args, "O!n:put", &PyList_Type, &columns, &rows)) return NULL;
    size_t count = (size_t)rows;
    if (!ring->leaf_count || (size_t)PyList_Size(columns) != ring->leaf_count || rows < 1 || count > ring->capacity ||
        count > MOST_BYTES / (ring->row_bytes + 1))
        Py_RETURN_NONE;
    Given given[MOST_LEAVES];
    memset(given, 0, ring->leaf_count * sizeof *given);
    bool taken = true;
    for (size_t at = 0; taken && at < ring->leaf_count; at++) {
        PyObject *column = PyList_GetItem(columns, (Py_ssize_t)at);
        taken = column && borrow_bytes(column, &given[at].view, false) == 0;
        size_t size = ring->leaves[at].row_bytes, length = (size_t)given[at].view.len;
        given[at].data = given[at].view.buf, given[at].step = length == size ? 0 : size;
        taken &= length == size || length == count * size;
    }
    return finish(ring, given, count, taken);
}

static bool reprioritize(const Shortcut *ring, const Py_buffer *ids, const double *given) {
    int fd = take_turn(ring);
    if (fd < 0) return false;
    size_t count = integer_count(ids), kept = 0, slots[TREE_BLOCK];
    uint64_t stop = atomic_load(ring->committed), claimed = atomic_load(ring->claimed);
    for (size_t i = 0; i < count; i++)
        if ((uint64_t)integer_at(ids, i) >= stop) return end_turn(fd), false;
    double values[TREE_BLOCK], *highest = (double *)ring->counters.buf + HIGHEST;
    publish((Word *)ring->counters.buf + BUSY, 1);
    for (size_t i = 0; i < count; i++) {
        uint64_t id = (uint64_t)integer_at(ids, i);
        if (id < stop && id + ring->capacity >= claimed) {
            if (given[i] > *highest) *highest = given[i];
            slots[kept] = id % ring->capacity, values[kept++] = given[i];
        }
        if (kept == TREE_BLOCK || i + 1 == count) set_block(&ring->tree, slots, values, kept), kept = 0;
    }
    publish((Word *)ring->counters.buf + BUSY, 0);
    end_turn(fd);
    return true;
}

static PyObject *update(PyObject *self, PyObject *args) {
    const Shortcut *ring = (Shortcut *)self;
    PyObject *id_array, *value_array, *result = NULL;
    Py_buffer ids, values;
    if (!PyArg_ParseTuple(args, "OO:update", &id_array, &value_array)) return NULL;
    if (borrow_integers(id_array, &ids, "ids") < 0) return NULL;
    if (borrow_doubles(value_array, &values, false) == 0) {
        bool fits = ring->tree.levels && ids.len == values.len && integer_count(&ids) <= MOST_UPDATES;
        result = PyBool_FromLong(fits && reprioritize(ring, &ids, values.buf));
        PyBuffer_Release(&values);
    }
    PyBuffer_Release(&ids);
    return result;
}

static int refuse(const char *cause) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, cause);
    return -1;
}

static Word *word_at(const Py_buffer *view, Py_ssize_t at) {
    return (size_t)at < integer_count(view) && (uintptr_t)view->buf % sizeof(Word) == 0 ? (Word *)view->buf + at : NULL;
}

static int set_up(Shortcut *ring, PyObject *args) {
    PyObject *state, *guards, *leaves, *tree;
    Py_ssize_t committed, claimed, capacity;
    if (!PyArg_ParseTuple(args, "yyKOnnO!nO!O!O!O!O!:Shortcut", &ring->lock_path, &ring->state_path, &ring->inode, &state,
                          &committed, &claimed, &PyTuple_Type, &guards, &capacity, &PyTuple_Type, &leaves, &PyDict_Type,
                          &ring->layout, &PyTuple_Type, &tree, &PyType_Type, &ring->array_type, &PyType_Type,
                          &ring->scalar_type) ||
        borrow_bytes(state, &ring->state, true) < 0 || !(ring->dtype_name = PyUnicode_InternFromString("dtype")))
        return -1;
    ring->committed = word_at(&ring->state, committed), ring->claimed = word_at(&ring->state, claimed);
    ring->capacity = (uint64_t)capacity;
    if (!ring->committed || !ring->claimed || capacity < 1 || PyTuple_Size(guards) > MOST_GUARDS)
        return refuse("the counters do not fit the state");
    for (Py_ssize_t i = 0, at; i < PyTuple_Size(guards); i++, ring->guard_count++) {
        unsigned long long value;
        if (!PyArg_ParseTuple(PyTuple_GetItem(guards, i), "nK", &at, &value) || !(ring->guards[i] = word_at(&ring->state, at)))
            return refuse("a guard is outside the state");
        ring->expected[i] = value;
    }
    for (Py_ssize_t i = 0; PyTuple_Size(leaves) <= MOST_LEAVES && i < PyTuple_Size(leaves); i++) {
        Leaf *leaf = &ring->leaves[i];
        PyObject *memory;
        if (!PyArg_ParseTuple(PyTuple_GetItem(leaves, i), "OOc", &memory, &leaf->dtype, &leaf->kind) ||
            borrow_bytes(memory, &leaf->memory, true) < 0)
            return -1;
        ring->leaf_count++;
        if (leaf->memory.ndim < 1 || leaf->memory.shape[0] != capacity) return refuse("a leaf is not of the capacity");
        ring->row_bytes += leaf->row_bytes = (size_t)(leaf->memory.len / capacity);
    }
    if (!PyTuple_Size(tree)) return 0;
    PyObject *values, *nodes, *counters;
    if (!PyArg_ParseTuple(tree, "OOO", &values, &nodes, &counters) || borrow_bytes(counters, &ring->counters, true) < 0 ||
        borrow_tree(&ring->tree, values, nodes, true) < 0)
        return -1;
    return word_at(&ring->counters, HIGHEST) && ring->tree.leaves >= ring->capacity ? 0 : refuse("the tree is too small");
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Shortcut *ring = (Shortcut *)PyType_GenericAlloc(type, 0);
    if (!ring) return NULL;
    ring->arguments = Py_NewRef(args);
    if (set_up(ring, args) < 0) Py_CLEAR(ring);
    return (PyObject *)ring;
}

static void destroy(PyObject *self) {
    Shortcut *ring = (Shortcut *)self;
    PyTypeObject *type = Py_TYPE(self);
    for (size_t at = 0; at < ring->leaf_count; at++) PyBuffer_Release(&ring->leaves[at].memory);
    release_all(ring->tree.views, 2);
    PyBuffer_Release(&ring->counters);
    PyBuffer_Release(&ring->state);
    Py_XDECREF(ring->dtype_name);
    Py_XDECREF(ring->arguments);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"add", add, METH_O, NULL},
    {"put", put, METH_VARARGS, NULL},
    {"update", update, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

static PyType_Spec spec = {"memmapdict.kernels._native.Shortcut", sizeof(Shortcut), 0, Py_TPFLAGS_DEFAULT, slots};

int add_shortcut(PyObject *module) { return add_type(module, "Shortcut", &spec); }
