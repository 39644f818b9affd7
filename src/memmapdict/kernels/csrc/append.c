/* `Appender`: the order in which rows join a store or a ring. appender.py has the contract.
 *
 * Where it takes the lock itself, it holds the GIL until it has freed it, so no signal handler, fork or other thread
 * comes between. */
#include "steps.h"
#include "sumtree.h"
#include "system.h"
#include "table.h"

#include "mortal.h"

#include <math.h>

enum { MOST_GUARDS = 8, MOST_HEAPS = 16, MOST_UNLOCKED_UPDATES = 1 << 14 };
enum { BUSY, HIGHEST };

typedef _Atomic uint64_t Word;

typedef struct {
    const Word *word;
    uint64_t least, most;
} Guard;

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* keeps alive all that is borrowed from them */
    const char *lock_path, *state_path;
    Inode inode;
    Py_buffer state, counters;
    Word *committed, *claimed;
    Guard guards[MOST_GUARDS];
    size_t guard_count;
    uint64_t capacity, per_row; /* a store that grows has no capacity */
    Tree tree;                  /* of no levels unless rows have priorities */
} Appender;

static void publish(Word *word, uint64_t value) {
    before_store();
    atomic_thread_fence(memory_order_seq_cst);
    atomic_store_explicit(word, value, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

/* The lock file, locked; or NO_LOCK if it is taken, or Python has something to do first. */
static FileLock lock_at_once(const Appender *self) {
    FileLock lock = try_file_lock(self->lock_path);
    if (lock == NO_LOCK) return NO_LOCK;
    bool ready = has_inode(self->state_path, self->inode);
    for (const Guard *guard = self->guards; guard < self->guards + self->guard_count; guard++)
        ready &= atomic_load(guard->word) - guard->least <= guard->most - guard->least;
    if (self->tree.levels) ready &= !atomic_load((Word *)self->counters.buf + BUSY);
    return ready ? lock : (release_file_lock(lock), NO_LOCK);
}

static void set_busy(const Appender *self, bool busy) {
    if (self->tree.levels) publish((Word *)self->counters.buf + BUSY, busy);
}

static uint64_t first_live_id(const Appender *self) {
    uint64_t claimed = self->capacity ? atomic_load(self->claimed) : 0;
    return claimed > self->capacity ? claimed - self->capacity : 0;
}

static uint64_t first_free_id(const Appender *self) {
    uint64_t committed = atomic_load(self->committed), first = first_live_id(self);
    return first > committed ? first : committed;
}

/* Give values in the tree to those of `count` rows whose ids are from `first` on. `ids` is NULL for the ids from
 * `start` on, and `values` for the highest value so far. */
static void set_priorities(const Appender *self, const Py_buffer *ids, uint64_t start, size_t count, uint64_t first,
                           const double *values) {
    size_t slots[TREE_BLOCK], kept = 0;
    double block[TREE_BLOCK], *highest = (double *)self->counters.buf + HIGHEST;
    for (size_t i = 0; i < count; i++) {
        uint64_t id = ids ? (uint64_t)integer_at(ids, i) : start + i;
        if (id >= first) {
            if (values && values[i] > *highest) *highest = values[i];
            slots[kept] = id % self->capacity, block[kept++] = values ? values[i] : fmax(*highest, 1);
        }
        if (kept == TREE_BLOCK || i + 1 == count) before_store(), set_block(&self->tree, slots, block, kept), kept = 0;
    }
}

static void begin(const Appender *self, uint64_t start, size_t count) {
    set_busy(self, true);
    if (self->capacity && start + count > atomic_load(self->claimed)) publish(self->claimed, start + count);
}

static void commit(const Appender *self, uint64_t start, size_t count, const double *priorities) {
    uint64_t first = count > self->capacity ? start + count - self->capacity : start;
    if (self->tree.levels) set_priorities(self, NULL, start, count, first, priorities);
    publish(self->committed, start + count);
    set_busy(self, false);
}

/* Consecutive slots, which in a ring may wrap. A value may be the very slot that it replaces. */
static void fill_slots(const AddressTable *table, const Columns *columns, size_t first, size_t count) {
    const Segment *segment = table->segments[0];
    for (size_t at = 0; at < table->leaf_count; at++) {
        size_t size = table->format->leaves[at].bytes, slots = table->starts[1];
        size_t step = (size_t)columns->views[at].len == size ? 0 : size;
        Strip strip = segment->strips[at];
        before_store();
        for (size_t done = 0, run; size && done < count; done += run) {
            size_t slot = (first + done) % slots;
            run = !step || strip.stride != size ? 1 : count - done < slots - slot ? count - done : slots - slot;
            memmove((char *)(strip.base + slot * strip.stride), (char *)columns->views[at].buf + done * step, run * size);
        }
    }
}

/* The compressed rows of some leaves, on their way into the heaps of disk/heap.py. */
enum { ENTRIES, DATA, WINDOW, PACKED_ARRAYS };
enum { LAP, OFFSET, CURSOR_WORDS };

typedef struct {
    const Py_buffer *heaps;
    size_t held;
    Py_buffer views[MOST_HEAPS * PACKED_ARRAYS];
} Packed;

/* One item of `given` for each of the table's arrays of values. */
static int borrow_packed(Packed *packed, const AddressTable *table, PyObject *given) {
    packed->heaps = &table->segments[0]->views[table->leaf_count];
    for (size_t at = 0; at < table->values_count; at++) {
        PyObject *item = PySequence_GetItem(given, (Py_ssize_t)at), *arrays[PACKED_ARRAYS];
        bool parsed = item && PyArg_Parse(item, "(OOO)", &arrays[ENTRIES], &arrays[DATA], &arrays[WINDOW]);
        Py_buffer *views = &packed->views[packed->held];
        for (int i = 0; parsed && i < PACKED_ARRAYS; i++)
            packed->held += parsed = (i == DATA ? borrow_bytes(arrays[i], &views[i], false)
                                                : borrow_integers(arrays[i], &views[i], "entries and windows")) == 0;
        Py_XDECREF(item);
        if (!parsed) return -1;
        if (views[ENTRIES].readonly || views[ENTRIES].ndim != 2 || views[ENTRIES].shape[1] < 2 ||
            integer_count(&views[WINDOW]) != 3 || views[DATA].len > SMALL_BYTES || packed->heaps[at].readonly ||
            (size_t)packed->heaps[at].len < CURSOR_WORDS * sizeof(Word) || (uintptr_t)packed->heaps[at].buf % sizeof(Word))
            return stop_for(known.needs_lock), -1;
    }
    return 0;
}

/* Copy each leaf's bytes to its cursor, if its window has room there. Until an entry points to them, they are free. */
static bool place_packed(const Packed *packed) {
    for (size_t at = 0; at < packed->held / PACKED_ARRAYS; at++) {
        const Py_buffer *views = &packed->views[at * PACKED_ARRAYS], *heap = &packed->heaps[at];
        Word *cursor = heap->buf;
        int64_t start = (int64_t)atomic_load(&cursor[OFFSET]), size = views[DATA].len;
        int64_t least = integer_at(&views[WINDOW], 1), stop = integer_at(&views[WINDOW], 2);
        if (start < least) start = least;
        if ((int64_t)atomic_load(&cursor[LAP]) != integer_at(&views[WINDOW], 0) || least <= 0 || stop < least ||
            stop > heap->len || start > stop - size)
            return false;
        publish(&cursor[OFFSET], (uint64_t)(start + size));
        before_store();
        if (size) memcpy((char *)heap->buf + start, views[DATA].buf, (size_t)size);
        for (size_t i = 0; i < integer_count(&views[ENTRIES]); i += (size_t)views[ENTRIES].shape[1]) {
            memcpy((char *)views[ENTRIES].buf + i * sizeof start, &start, sizeof start);
            start = (int64_t)((uint64_t)start + (uint64_t)integer_at(&views[ENTRIES], i + 1));
        }
    }
    return true;
}

static PyObject *append_columns(const Appender *self, const AddressTable *table, const Columns *columns, size_t count,
                                const double *priorities, const Steps *steps, const Packed *packed) {
    FileLock lock = lock_at_once(self);
    if (lock == NO_LOCK) return stop_for(known.needs_lock);
    uint64_t start = first_free_id(self), first = self->capacity ? start % self->capacity : start;
    bool room = self->capacity ? count <= self->capacity && table->starts[1] == self->capacity * self->per_row
                               : product_or_most(start + count, self->per_row) <= table->starts[1];
    bool ready = room && (!steps || plan_steps(steps, (int64_t)first_live_id(self), (int64_t)start) == STEPS_READY) &&
                 place_packed(packed);
    if (ready) {
        begin(self, start, count);
        fill_slots(table, columns, first * self->per_row, count * self->per_row);
        if (steps) write_steps(steps);
        commit(self, start, count, priorities);
        if (steps) settle_steps(steps->linker);
    }
    release_file_lock(lock);
    return ready ? PyLong_FromUnsignedLongLong(start) : stop_for(known.needs_lock);
}

/* None, or a value for each of `count` rows. `view->buf` is NULL for None. */
static int borrow_priorities(PyObject *given, size_t count, Py_buffer *view) {
    view->obj = view->buf = NULL;
    if (given == Py_None) return 0;
    if (borrow_doubles(given, view, false) < 0) return -1;
    if (integer_count(view) == count) return 0;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "each row needs one priority");
    return -1;
}

static PyObject *appender_append(PyObject *object, PyObject *const *args, Py_ssize_t given) {
    const Appender *self = (Appender *)object;
    if (!has_arguments("append", given, 5, 6)) return NULL;
    if (!is_table(args[0])) return PyErr_Format(PyExc_TypeError, "expected an AddressTable");
    const AddressTable *table = (AddressTable *)args[0];
    size_t count = PyLong_AsSize_t(args[2]), rows = product_or_most(count, self->per_row);
    if (count == SIZE_MAX && PyErr_Occurred()) return NULL;
    Py_ssize_t heaps = given > 5 ? PySequence_Size(args[5]) : 0;
    if (heaps < 0) return NULL;
    if (table->segment_count != 1 || !table->segments[0] || table->segments[0]->read_only ||
        table->values_count != (size_t)heaps || heaps > MOST_HEAPS || !rows ||
        product_or_most(rows, table->format->row_bytes + 1) > SMALL_BYTES)
        return stop_for(known.needs_lock);
    Columns columns;
    Packed packed;
    packed.held = 0;
    Py_buffer priorities;
    PyObject *result = NULL;
    if (borrow_priorities(args[3], count, &priorities) < 0) return NULL;
    Steps steps, *linked = args[4] == Py_None ? NULL : &steps;
    if (linked && (borrow_steps(linked, args[4]) < 0 || steps.count != count)) {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "each step needs one env");
    } else if (borrow_packed(&packed, table, heaps ? args[5] : NULL) == 0 &&
               borrow_columns(&columns, table->format, args[1], rows) == 0) {
        result = append_columns(self, table, &columns, count, priorities.buf, linked, &packed);
        release_columns(&columns);
    }
    release_all(packed.views, packed.held);
    if (linked) release_steps(linked);
    PyBuffer_Release(&priorities);
    return result;
}

static PyObject *appender_next_id(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLongLong(first_free_id((Appender *)self));
}

static PyObject *appender_begin(PyObject *self, PyObject *args) {
    unsigned long long start, count;
    if (!PyArg_ParseTuple(args, "KK:begin", &start, &count)) return NULL;
    begin((Appender *)self, start, count);
    Py_RETURN_NONE;
}

static PyObject *appender_commit(PyObject *self, PyObject *args) {
    unsigned long long start, count;
    PyObject *given;
    Py_buffer priorities;
    if (!PyArg_ParseTuple(args, "KKO:commit", &start, &count, &given) || borrow_priorities(given, count, &priorities) < 0)
        return NULL;
    commit((Appender *)self, start, count, priorities.buf);
    PyBuffer_Release(&priorities);
    Py_RETURN_NONE;
}

static PyObject *prioritize_rows(const Appender *self, const Py_buffer *ids, const double *values) {
    uint64_t stop = atomic_load(self->committed);
    size_t count = integer_count(ids);
    for (size_t i = 0; i < count; i++)
        if ((uint64_t)integer_at(ids, i) >= stop) return PyLong_FromLongLong(integer_at(ids, i));
    set_busy(self, true);
    set_priorities(self, ids, 0, count, first_live_id(self), values);
    set_busy(self, false);
    Py_RETURN_NONE;
}

static PyObject *appender_prioritize(PyObject *object, PyObject *args) {
    const Appender *self = (Appender *)object;
    PyObject *id_array, *value_array, *result = NULL;
    Py_buffer ids, values;
    int locked;
    FileLock lock;
    if (!PyArg_ParseTuple(args, "OOp:prioritize", &id_array, &value_array, &locked)) return NULL;
    if (!self->tree.levels) return PyErr_Format(PyExc_ValueError, "these rows have no priorities");
    if (borrow_integers(id_array, &ids, "ids") < 0) return NULL;
    if (borrow_priorities(value_array, integer_count(&ids), &values) == 0) {
        if (locked) {
            result = prioritize_rows(self, &ids, values.buf);
        } else if (integer_count(&ids) > MOST_UNLOCKED_UPDATES || (lock = lock_at_once(self)) == NO_LOCK) {
            stop_for(known.needs_lock);
        } else {
            result = prioritize_rows(self, &ids, values.buf);
            release_file_lock(lock);
        }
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

static int to_inode(PyObject *number, void *address) {
    PyObject *bits = PyLong_FromLong(64), *high = bits ? PyNumber_Rshift(number, bits) : NULL;
    if (high) *(Inode *)address = (Inode){PyLong_AsUnsignedLongLongMask(number), PyLong_AsUnsignedLongLongMask(high)};
    Py_XDECREF(bits);
    Py_XDECREF(high);
    return !PyErr_Occurred();
}

static int set_up(Appender *self, PyObject *args) {
    PyObject *state, *guards, *tree, *values, *nodes, *counters;
    Py_ssize_t committed, claimed, capacity, per_row;
    if (!PyArg_ParseTuple(args, "yyO&OnnO!nnO!:Appender", &self->lock_path, &self->state_path, to_inode, &self->inode,
                          &state, &committed, &claimed, &PyTuple_Type, &guards, &capacity, &per_row, &PyTuple_Type,
                          &tree) ||
        borrow_bytes(state, &self->state, true) < 0)
        return -1;
    self->committed = word_at(&self->state, committed), self->claimed = word_at(&self->state, claimed);
    self->capacity = (uint64_t)capacity, self->per_row = (uint64_t)per_row;
    if (!self->committed || !self->claimed || capacity < 0 || per_row < 0 || PyTuple_Size(guards) > MOST_GUARDS)
        return refuse("the counters do not fit the state");
    for (Py_ssize_t i = 0, at; i < PyTuple_Size(guards); i++, self->guard_count++) {
        unsigned long long least, most;
        if (!PyArg_Parse(PyTuple_GetItem(guards, i), "(nKK)", &at, &least, &most) || !word_at(&self->state, at))
            return refuse("a guard is outside the state");
        self->guards[i] = (Guard){word_at(&self->state, at), least, most};
    }
    if (!PyTuple_Size(tree)) return 0;
    if (!PyArg_ParseTuple(tree, "OOO", &values, &nodes, &counters) || borrow_bytes(counters, &self->counters, true) < 0 ||
        borrow_tree(&self->tree, values, nodes, true) < 0)
        return -1;
    bool fits = word_at(&self->counters, HIGHEST) && self->capacity && self->tree.leaves >= self->capacity;
    return fits ? 0 : refuse("the tree does not fit the ring");
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Appender *self = (Appender *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    if (set_up(self, args) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(PyObject *object) {
    Appender *self = (Appender *)object;
    PyTypeObject *type = Py_TYPE(object);
    release_all(self->tree.views, 2);
    PyBuffer_Release(&self->counters);
    PyBuffer_Release(&self->state);
    Py_XDECREF(self->arguments);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"append", FAST(appender_append), NULL},
    {"next_id", appender_next_id, METH_NOARGS, NULL},
    {"begin", appender_begin, METH_VARARGS, NULL},
    {"commit", appender_commit, METH_VARARGS, NULL},
    {"prioritize", appender_prioritize, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

static PyType_Spec spec = {"memmapdict.kernels._native.Appender", sizeof(Appender), 0, Py_TPFLAGS_DEFAULT, slots};

int add_append(PyObject *module) { return add_type(module, "Appender", &spec); }
