/* `StepLinker`: links new steps into their episodes. steps.py has the contract. */
#include "steps.h"

#include "mortal.h"

#include <stdatomic.h>

enum { PREVIOUS, NEXT, TAIL, EPISODE, ENV, LINK_WORDS };
enum { WRITER, LATEST, SETTLED, ENV_WORDS };
enum { STATUS, HEAD_ID, HEAD_EPISODE, HEAD_TAIL, HEAD_WORDS };
enum { NOT_OURS, TAKEN_OVER, ENDED, OPEN };
enum { SPARE_COUNT, CUTS, MOST_CUTS, TALLY_WORDS };
enum { LINKS, ENVS, HEADS, TALLY, SPARE, OWNERS, LAST_SEEN, TRUNCATED, ARRAYS };
/* The columns that are read: two flags, then each leaf's `obs` and `next_obs`. */
enum { FLAGS = 2, KEPT_STEPS = 1 << 14 };

typedef struct {
    size_t position, size;
    const char *true_bits; /* of a flag */
    Py_buffer tails;       /* of a `next_obs`, unless the caller writes those */
} Column;

typedef struct {
    int64_t env, previous, episode, tail, cut, freed;
    bool ends, continued, latest;
} Step;

struct StepLinker {
    PyObject_HEAD
    PyObject *arguments; /* keeps alive all that is borrowed from them */
    Py_buffer views[ARRAYS];
    int64_t *links, *envs, *heads, *tally, *spare, *owners;
    int64_t capacity, env_count, tail_count;
    const char *one;
    Column *columns;
    size_t column_count, obs_bytes;
    /* For each env, `planned` plus its last row in the plan. `planned` only rises, so nothing has to be cleared. */
    uint64_t *marks, planned;
    /* The plan. */
    Step *steps;
    size_t room, count, skipped, tails_needed;
    int64_t first, first_slot, start, spare_left, cuts;
    bool went_on;
};

static PyObject *linker_type;

static inline const char *row_of(const Rows *rows, size_t row) { return rows->data + row * rows->step; }

static inline bool ends_episode(const StepLinker *linker, const Rows *columns, size_t row) {
    char bits = 0;
    for (size_t at = 0; at < FLAGS; at++)
        for (size_t i = 0; i < linker->columns[at].size; i++)
            bits |= row_of(&columns[at], row)[i] & linker->columns[at].true_bits[i];
    return bits;
}

static inline char *last_seen(const StepLinker *linker, int64_t env) {
    return (char *)linker->views[LAST_SEEN].buf + (size_t)env * linker->obs_bytes;
}

/* Whether a row's `obs` is what its env saw last: the `next_obs` of the `earlier` row, unless `seen` is given. */
static inline bool same_obs(const StepLinker *linker, const Rows *columns, size_t row, size_t earlier, const char *seen) {
    for (size_t at = FLAGS, offset = 0; at < linker->column_count; offset += linker->columns[at].size, at += 2) {
        const char *last = seen ? seen + offset : row_of(&columns[at + 1], earlier);
        if (memcmp(row_of(&columns[at], row), last, linker->columns[at].size)) return false;
    }
    return true;
}

/* Of an id that is not below `first`. It is seldom two laps ahead, and a division costs as much as the rest of a step. */
static inline int64_t slot_of(const StepLinker *linker, int64_t id) {
    int64_t slot = id - linker->first + linker->first_slot;
    if (slot >= linker->capacity) slot -= linker->capacity;
    return slot < linker->capacity ? slot : slot % linker->capacity;
}

static inline int64_t *links_of(const StepLinker *linker, int64_t id) {
    return linker->links + slot_of(linker, id) * LINK_WORDS;
}

/* Another writer may have taken a tail since it was listed as spare. */
static inline bool is_free(const StepLinker *linker, int64_t tail) {
    if (tail < 1 || tail >= linker->tail_count) return false;
    int64_t owner = linker->owners[tail];
    if (owner < linker->first || owner >= linker->start) return true;
    const int64_t *links = links_of(linker, owner);
    int64_t after = links[NEXT];
    return links[TAIL] != tail || (after > owner && after < linker->start && links_of(linker, after)[PREVIOUS] == owner);
}

static bool choose_tails(StepLinker *linker, size_t count) {
    int64_t left = linker->tally[SPARE_COUNT];
    bool enough = left >= 0 && left <= linker->tail_count;
    linker->tails_needed = 0;
    for (Step *step = linker->steps + linker->skipped; step < linker->steps + count; step++) {
        if (step->continued) continue;
        linker->tails_needed++;
        while (enough && (enough = left > 0) && !is_free(linker, step->tail = linker->spare[--left])) {}
    }
    linker->spare_left = left;
    return enough;
}

static bool make_room(StepLinker *linker, size_t count) {
    if (count <= linker->room) return true;
    PyMem_Free(linker->steps);
    linker->steps = PyMem_New(Step, count);
    linker->room = linker->steps ? count : 0;
    return linker->steps;
}

int plan_steps(const Steps *steps, int64_t first, int64_t start) {
    StepLinker *linker = steps->linker;
    const Rows *columns = steps->columns;
    size_t count = steps->count;
    linker->count = linker->tails_needed = 0;
    if (first < 0 || start < first || start >> 62) return PyErr_SetString(PyExc_ValueError, "the ids are no ring's"), -1;
    if (linker->tally[CUTS] >= linker->tally[MOST_CUTS]) return STEPS_MANY_CUTS;
    if (!make_room(linker, count)) return PyErr_NoMemory(), -1;
    uint64_t base = linker->planned + 1;
    linker->planned += count;
    linker->first = first, linker->first_slot = first % linker->capacity, linker->start = start;
    linker->skipped = count > (size_t)linker->capacity ? count - (size_t)linker->capacity : 0;
    bool like_reset = false, went_on = false;
    int64_t cuts = 0;
    for (size_t row = 0; row < count; row++) {
        int64_t env = integer_at(&steps->envs, row), before, episode, tail = 0, id = start + (int64_t)row;
        if (env < 0 || env >= linker->env_count) return STEPS_NOT_TAKEN_OVER;
        bool open, same;
        if (linker->marks[env] >= base) {
            size_t earlier = (size_t)(linker->marks[env] - base);
            Step *step = &linker->steps[earlier];
            open = !step->ends, before = start + (int64_t)earlier, episode = step->episode;
            step->latest = false, step->continued = same = open && same_obs(linker, columns, row, earlier, NULL);
        } else {
            const int64_t *head = linker->heads + env * HEAD_WORDS;
            if (head[STATUS] == NOT_OURS) return STEPS_NOT_TAKEN_OVER;
            open = head[STATUS] == OPEN, before = head[HEAD_ID], episode = head[HEAD_EPISODE];
            same = (open || (steps->watch && head[STATUS] == ENDED)) &&
                   same_obs(linker, columns, row, 0, last_seen(linker, env));
            if (same && !open) like_reset = true, same = false;
            if (same && before >= first) tail = head[HEAD_TAIL]; /* an evicted step's may be listed already */
        }
        linker->marks[env] = base + row;
        went_on |= same, cuts += open && !same;
        linker->steps[row] = (Step){
            .env = env, .previous = same ? before : -1, .episode = same ? episode : id, .cut = open && !same ? before : -1,
            .freed = tail, .ends = ends_episode(linker, columns, row), .latest = true,
        };
    }
    if (like_reset) return STEPS_LIKE_RESET;
    if (!choose_tails(linker, count)) return STEPS_FEW_TAILS;
    linker->count = count, linker->went_on = went_on, linker->cuts = cuts;
    return STEPS_READY;
}

void write_steps(const Steps *given) {
    StepLinker *linker = given->linker;
    const Step *steps = linker->steps;
    size_t count = linker->count, flag_size = linker->columns[1].size;
    char *truncated = linker->views[TRUNCATED].buf;
    if (!count) return;
    int64_t start = linker->start, kept = start + (int64_t)count - linker->capacity;
    if (kept < linker->first) kept = linker->first;
    linker->tally[SPARE_COUNT] = linker->spare_left;
    for (size_t row = linker->skipped; row < count; row++) {
        const Step *step = &steps[row];
        int64_t id = start + (int64_t)row, *links = links_of(linker, id);
        before_store();
        links[PREVIOUS] = step->previous, links[NEXT] = 0, links[TAIL] = step->tail;
        links[EPISODE] = step->episode, links[ENV] = step->env;
        if (step->previous >= kept) before_store(), links_of(linker, step->previous)[NEXT] = id;
        if (step->cut >= kept)
            before_store(), memcpy(truncated + (size_t)slot_of(linker, step->cut) * flag_size, linker->one, flag_size);
        if (step->tail) before_store(), linker->owners[step->tail] = id;
    }
    atomic_thread_fence(memory_order_seq_cst); /* the owners tell readers that the tails have changed */
    for (size_t row = 0; row < count; row++) {
        const Step *step = &steps[row];
        if (step->continued) continue;
        char *seen = last_seen(linker, step->env);
        for (size_t at = FLAGS + 1; at < linker->column_count; at += 2) {
            const Column *next = &linker->columns[at];
            const char *value = row_of(&given->columns[at], row);
            if (step->latest) memcpy(seen, value, next->size);
            if (step->tail && next->tails.obj)
                before_store(), memmove((char *)next->tails.buf + (size_t)step->tail * next->size, value, next->size);
            seen += next->size;
        }
        if (step->latest) {
            linker->heads[step->env * HEAD_WORDS + STATUS] = NOT_OURS;
            before_store(), linker->envs[step->env * ENV_WORDS + LATEST] = start + (int64_t)row;
        }
    }
}

void settle_steps(StepLinker *linker) {
    if (!linker->count) return;
    int64_t spare = linker->spare_left;
    for (size_t row = 0; row < linker->count; row++) {
        const Step *step = &linker->steps[row];
        if (step->freed && spare < linker->tail_count) linker->spare[spare++] = step->freed;
        if (!step->latest) continue;
        int64_t *head = linker->heads + step->env * HEAD_WORDS;
        before_store(), linker->envs[step->env * ENV_WORDS + SETTLED] = head[HEAD_ID] = linker->start + (int64_t)row;
        head[STATUS] = step->ends ? ENDED : OPEN, head[HEAD_EPISODE] = step->episode, head[HEAD_TAIL] = step->tail;
    }
    linker->tally[SPARE_COUNT] = spare;
    linker->tally[CUTS] = linker->went_on ? 0 : linker->tally[CUTS] + linker->cuts;
    linker->count = 0;
    if (linker->room > KEPT_STEPS && linker->room > (size_t)linker->env_count)
        PyMem_Free(linker->steps), linker->steps = NULL, linker->room = 0;
}

static int refuse(void) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
    return -1;
}

static int borrow_rows(Steps *steps, PyObject *linker, PyObject *list, PyObject *envs) {
    steps->linker = (StepLinker *)linker;
    size_t needed = steps->linker->column_count;
    if (borrow_integers(envs, &steps->envs, "envs") < 0) return -1;
    steps->count = integer_count(&steps->envs);
    if (needed > FEW_LEAVES && !(steps->columns = PyMem_New(Rows, needed))) return PyErr_NoMemory(), -1;
    for (const Column *column = steps->linker->columns; steps->held < needed; column++) {
        PyObject *array = PyList_GetItem(list, (Py_ssize_t)column->position);
        Rows *rows = &steps->columns[steps->held];
        if (!array || borrow_bytes(array, &rows->view, false) < 0) return -1;
        steps->held++;
        rows->data = rows->view.buf, rows->step = (size_t)rows->view.len == column->size ? 0 : column->size;
        if (rows->step && (size_t)rows->view.len != product_or_most(steps->count, column->size)) return refuse();
    }
    return 0;
}

static void start_borrowing(Steps *steps) { steps->envs.obj = NULL, steps->held = 0, steps->columns = steps->few; }

int borrow_steps(Steps *steps, PyObject *tuple) {
    PyObject *linker, *list, *envs;
    start_borrowing(steps);
    if (!PyArg_Parse(tuple, "(O!OOp)", linker_type, &linker, &list, &envs, &steps->watch)) return -1;
    return borrow_rows(steps, linker, list, envs);
}

void release_steps(Steps *steps) {
    for (size_t at = 0; at < steps->held; at++) PyBuffer_Release(&steps->columns[at].view);
    if (steps->columns != steps->few) PyMem_Free(steps->columns);
    PyBuffer_Release(&steps->envs);
}

static PyObject *plan(PyObject *self, PyObject *args) {
    PyObject *list, *envs;
    long long first, start;
    Steps steps;
    start_borrowing(&steps);
    if (!PyArg_ParseTuple(args, "OOpLL:plan", &list, &envs, &steps.watch, &first, &start)) return NULL;
    int reason = borrow_rows(&steps, self, list, envs) < 0 ? -1 : plan_steps(&steps, first, start);
    release_steps(&steps);
    return reason < 0 ? NULL : Py_BuildValue("in", reason, (Py_ssize_t)steps.linker->tails_needed);
}

static PyObject *write_planned(PyObject *self, PyObject *args) {
    PyObject *list, *envs;
    Steps steps;
    start_borrowing(&steps);
    if (!PyArg_ParseTuple(args, "OO:write", &list, &envs)) return NULL;
    int status = borrow_rows(&steps, self, list, envs) < 0 || steps.count != steps.linker->count ? refuse() : 0;
    if (status == 0) write_steps(&steps);
    release_steps(&steps);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *settle(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    settle_steps((StepLinker *)self);
    Py_RETURN_NONE;
}

static bool has_rows(const Py_buffer *view, int64_t count, size_t size) {
    return (size_t)view->len == product_or_most((size_t)count, size);
}

static int set_columns(StepLinker *linker, PyObject *flags, PyObject *leaves) {
    size_t count = FLAGS + 2 * (size_t)PyTuple_Size(leaves);
    if (!(linker->columns = PyMem_Calloc(count, sizeof(Column)))) return PyErr_NoMemory(), -1;
    linker->column_count = count;
    Column *column = linker->columns;
    if (!PyArg_ParseTuple(flags, "(ny#)(ny#)", &column[0].position, &column[0].true_bits, &column[0].size,
                          &column[1].position, &column[1].true_bits, &column[1].size))
        return -1;
    column += FLAGS;
    for (Py_ssize_t i = 0; i < PyTuple_Size(leaves); i++, column += 2) {
        PyObject *tails;
        if (!PyArg_ParseTuple(PyTuple_GetItem(leaves, i), "nnnO", &column[0].position, &column[1].position, &column->size, &tails))
            return -1;
        if (tails != Py_None &&
            (borrow_bytes(tails, &column[1].tails, true) < 0 || !has_rows(&column[1].tails, linker->tail_count, column->size)))
            return refuse();
        if (__builtin_add_overflow(linker->obs_bytes, column[1].size = column->size, &linker->obs_bytes)) return refuse();
    }
    return 0;
}

static int set_up(StepLinker *linker, PyObject *args) {
    PyObject *arrays[ARRAYS], *flags, *leaves;
    Py_ssize_t one_size;
    if (!PyArg_ParseTuple(args, "OOOOOOOOy#O!O!:StepLinker", &arrays[LINKS], &arrays[ENVS], &arrays[HEADS], &arrays[TALLY],
                          &arrays[SPARE], &arrays[OWNERS], &arrays[LAST_SEEN], &arrays[TRUNCATED], &linker->one, &one_size,
                          &PyTuple_Type, &flags, &PyTuple_Type, &leaves))
        return -1;
    Py_buffer *views = linker->views;
    int64_t **words[] = {&linker->links, &linker->envs, &linker->heads, &linker->tally, &linker->spare, &linker->owners};
    for (size_t i = 0; i < ARRAYS; i++) {
        if (borrow_bytes(arrays[i], &views[i], true) < 0) return -1;
        if (i <= OWNERS && (uintptr_t)views[i].buf % sizeof(int64_t)) return refuse();
        if (i <= OWNERS) *words[i] = views[i].buf;
    }
    linker->capacity = (int64_t)(integer_count(&views[LINKS]) / LINK_WORDS);
    linker->env_count = (int64_t)(integer_count(&views[ENVS]) / ENV_WORDS);
    linker->tail_count = (int64_t)integer_count(&views[OWNERS]);
    if (set_columns(linker, flags, leaves) < 0) return -1;
    if (!linker->capacity || !linker->env_count || (size_t)one_size != linker->columns[1].size ||
        !has_rows(&views[HEADS], linker->env_count, HEAD_WORDS * sizeof(int64_t)) ||
        !has_rows(&views[TALLY], TALLY_WORDS, sizeof(int64_t)) || views[SPARE].len != views[OWNERS].len ||
        !has_rows(&views[LAST_SEEN], linker->env_count, linker->obs_bytes) ||
        !has_rows(&views[TRUNCATED], linker->capacity, (size_t)one_size))
        return refuse();
    return (linker->marks = PyMem_Calloc((size_t)linker->env_count, sizeof(uint64_t))) ? 0 : (PyErr_NoMemory(), -1);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    StepLinker *linker = (StepLinker *)PyType_GenericAlloc(type, 0);
    if (!linker) return NULL;
    linker->arguments = Py_NewRef(args);
    if (set_up(linker, args) < 0) Py_CLEAR(linker);
    return (PyObject *)linker;
}

static void destroy(PyObject *self) {
    StepLinker *linker = (StepLinker *)self;
    PyTypeObject *type = Py_TYPE(self);
    for (size_t i = 0; i < linker->column_count; i++) PyBuffer_Release(&linker->columns[i].tails);
    release_all(linker->views, ARRAYS);
    PyMem_Free(linker->columns);
    PyMem_Free(linker->marks);
    PyMem_Free(linker->steps);
    Py_XDECREF(linker->arguments);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"plan", plan, METH_VARARGS, NULL},
    {"write", write_planned, METH_VARARGS, NULL},
    {"settle", settle, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

static PyType_Spec spec = {"memmapdict.kernels._native.StepLinker", sizeof(StepLinker), 0, Py_TPFLAGS_DEFAULT, slots};

int add_steps(PyObject *module) {
    if (add_type(module, "StepLinker", &spec) < 0) return -1;
    return (linker_type = PyObject_GetAttrString(module, "StepLinker")) ? 0 : -1;
}
