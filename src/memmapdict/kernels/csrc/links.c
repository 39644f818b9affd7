/* Following the links between the steps of episodes. links.py has the contract. */
#include "buffers.h"

#include "copy.h"

enum { PREVIOUS, NEXT, TAIL, EPISODE, ENV, LINK_WORDS };
enum { STEPS, OLDEST, LAST_TAIL, TAIL_OWNER, FOUND_ROWS };
enum { LINKS, IDS, PLACES, FOUND, ARRAYS };
enum { LOOK_AHEAD = 16, MOST_ASKED = 32, LINE_WORDS = 8 };

/* Writers may be changing the links, so whatever is read from them is brought into range before it is used.
 * A live id is within two laps of `lap`, a multiple of the capacity, and so needs no division. */
static inline int64_t slot_of(int64_t id, int64_t lap, int64_t capacity) {
    uint64_t past = (uint64_t)id - (uint64_t)lap;
    if (past < 2 * (uint64_t)capacity) return (int64_t)(past - (past < (uint64_t)capacity ? 0 : (uint64_t)capacity));
    int64_t slot = id % capacity;
    return slot < 0 ? slot + capacity : slot;
}

static inline int64_t link_at(const Py_buffer *links, int64_t slot, int word) {
    return integer_at(links, (size_t)slot * LINK_WORDS + (size_t)word);
}

static void follow_all(const Py_buffer *views, int64_t first, int64_t stop, size_t behind, size_t width) {
    const Py_buffer *links = &views[LINKS];
    size_t count = integer_count(&views[IDS]);
    int64_t capacity = (int64_t)(integer_count(links) / LINK_WORDS), *found = views[FOUND].buf;
    int64_t lap = first > 0 ? first - first % capacity : 0;
    for (size_t row = 0, asked = 0; row < count; row++) {
        for (; asked < count && asked <= row + LOOK_AHEAD; asked++) { /* one env's steps lie side by side */
            size_t soon = (size_t)slot_of(integer_at(&views[IDS], asked), lap, capacity) * LINK_WORDS;
            size_t end = soon + (width - behind < MOST_ASKED ? width - behind : MOST_ASKED) * LINK_WORDS;
            for (; soon < end && soon < integer_count(links); soon += LINE_WORDS)
                fetch_line((const int64_t *)links->buf + soon);
        }
        int64_t *places = (int64_t *)views[PLACES].buf + row * width, id = integer_at(&views[IDS], row);
        int64_t own = slot_of(id, lap, capacity), steps = 0, oldest = id, tail = 0, owner = 0, at = id, slot = own;
        for (size_t column = 0; column < width; column++) places[column] = capacity;
        places[behind] = own;
        for (size_t column = behind + 1; column < width; column++) {
            steps++;
            int64_t after = link_at(links, slot, NEXT), next_slot = slot + 1;
            if ((uint64_t)after - (uint64_t)at != 1 || after <= at || next_slot == capacity)
                next_slot = slot_of(after, lap, capacity);
            if (after <= at || after >= stop || link_at(links, next_slot, PREVIOUS) != at) {
                tail = link_at(links, slot, TAIL), owner = at;
                places[column] = (int64_t)((uint64_t)capacity + (uint64_t)tail);
                break;
            }
            at = after, places[column] = slot = next_slot;
        }
        slot = own;
        for (size_t column = behind; column-- > 0;) {
            int64_t before = link_at(links, slot, PREVIOUS);
            if (before < first) {
                if (before >= 0) steps = 0;
                break;
            }
            oldest = before < oldest ? before : oldest; /* if the step was overwritten, `before` is a later one */
            places[column] = slot = slot_of(before, lap, capacity);
        }
        found[STEPS * count + row] = steps;
        found[OLDEST * count + row] = oldest;
        found[LAST_TAIL * count + row] = tail;
        found[TAIL_OWNER * count + row] = owner;
    }
}

static bool can_hold_output(const Py_buffer *view) {
    return !view->readonly && view->ndim == 2 && (uintptr_t)view->buf % sizeof(int64_t) == 0;
}

static PyObject *follow(PyObject *Py_UNUSED(module), PyObject *args) {
    static const char *names[ARRAYS] = {"links", "ids", "places", "found"};
    PyObject *arrays[ARRAYS], *result = NULL;
    long long first, stop;
    Py_ssize_t behind;
    Py_buffer views[ARRAYS];
    if (!PyArg_ParseTuple(args, "OOLLnOO:follow", &arrays[LINKS], &arrays[IDS], &first, &stop, &behind,
                          &arrays[PLACES], &arrays[FOUND]))
        return NULL;
    size_t held = 0;
    while (held < ARRAYS && borrow_integers(arrays[held], &views[held], names[held]) == 0) held++;
    if (held == ARRAYS) {
        size_t count = integer_count(&views[IDS]);
        if (integer_count(&views[LINKS]) < LINK_WORDS || !can_hold_output(&views[PLACES]) ||
            !can_hold_output(&views[FOUND]) || (size_t)views[PLACES].shape[0] != count || behind < 0 ||
            behind >= views[PLACES].shape[1] - 1 || integer_count(&views[FOUND]) != FOUND_ROWS * count) {
            PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
        } else {
            follow_all(views, first, stop, (size_t)behind, (size_t)views[PLACES].shape[1]);
            result = Py_NewRef(Py_None);
        }
    }
    release_all(views, held);
    return result;
}

typedef struct {
    long long first, capacity, tails;
    Py_ssize_t length, n_step, frames;
} Form;

enum { GIVEN_PLACES, GIVEN_FOUND, FRAMES, SLOTS, ROW_IDS, TAKEN, PARTS };

static PyObject *arrange_all(const Py_buffer *views, Form form, size_t count, size_t width) {
    size_t length = (size_t)form.length, n_step = (size_t)form.n_step, frames = (size_t)form.frames;
    int64_t *found = views[GIVEN_FOUND].buf, *now = views[FRAMES].buf, *then = now + count * length * frames;
    int64_t *slots = views[SLOTS].buf, *ids = views[ROW_IDS].buf, *taken = views[TAKEN].buf;
    int64_t start = form.first % form.capacity, oldest = INT64_MAX;
    bool doubtful = false;
    for (size_t row = 0, at = 0; row < count; row++) {
        int64_t *places = (int64_t *)views[GIVEN_PLACES].buf + row * width;
        int64_t steps = found[STEPS * count + row], tail = found[LAST_TAIL * count + row];
        if (steps < form.length || tail < 0 || tail >= form.tails) {
            memset(places, 0, width * sizeof *places);
            steps = form.length, found[LAST_TAIL * count + row] = 0, found[TAIL_OWNER * count + row] = -1;
        }
        doubtful |= found[LAST_TAIL * count + row] || found[TAIL_OWNER * count + row];
        oldest = found[OLDEST * count + row] < oldest ? found[OLDEST * count + row] : oldest;
        for (size_t step = 0; step < length; step++, at++) {
            size_t span = (size_t)steps - step < n_step ? (size_t)steps - step : n_step;
            const int64_t *own = &places[step + frames - 1];
            for (size_t frame = 0; frame < frames; frame++)
                *now++ = places[step + frame], *then++ = places[step + span + frame];
            for (size_t ahead = 0; ahead < n_step; ahead++)
                slots[ahead * count * length + at] = own[ahead < span ? ahead : span - 1];
            ids[at] = (int64_t)((uint64_t)(form.first - start + (*own < start ? form.capacity : 0)) + (uint64_t)*own);
            taken[at] = (int64_t)span;
        }
    }
    return Py_BuildValue("(OL)", doubtful ? Py_True : Py_False, (long long)oldest);
}

static bool holds(const Py_buffer *view, size_t a, size_t b) {
    size_t product;
    return !__builtin_mul_overflow(a, b, &product) && integer_count(view) == product && !view->readonly &&
           (uintptr_t)view->buf % sizeof(int64_t) == 0;
}

static PyObject *arrange(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays[PARTS], *result = NULL;
    Form form;
    Py_buffer views[PARTS];
    if (!PyArg_ParseTuple(args, "OOLLL(nnn)OOOO:arrange", &arrays[GIVEN_PLACES], &arrays[GIVEN_FOUND], &form.first,
                          &form.capacity, &form.tails, &form.length, &form.n_step, &form.frames, &arrays[FRAMES],
                          &arrays[SLOTS], &arrays[ROW_IDS], &arrays[TAKEN]))
        return NULL;
    size_t held = 0;
    while (held < PARTS && borrow_integers(arrays[held], &views[held], "each array") == 0) held++;
    if (held == PARTS) {
        size_t count = integer_count(&views[GIVEN_FOUND]) / FOUND_ROWS, all = integer_count(&views[TAKEN]);
        size_t width = (size_t)form.frames - 1 + (size_t)form.length + (size_t)form.n_step;
        if (form.first < 0 || form.capacity < 1 || form.length < 1 || form.n_step < 1 || form.frames < 1 ||
            !holds(&views[GIVEN_FOUND], count, FOUND_ROWS) || !holds(&views[GIVEN_PLACES], count, width) ||
            !holds(&views[TAKEN], count, (size_t)form.length) || !holds(&views[ROW_IDS], all, 1) ||
            !holds(&views[SLOTS], all, (size_t)form.n_step) || !holds(&views[FRAMES], 2 * all, (size_t)form.frames))
            PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
        else
            result = arrange_all(views, form, count, width);
    }
    release_all(views, held);
    return result;
}

enum { WALK_LINKS, LEAPS, WALK_IDS, WANTED, REACHED, OFFSETS, WALK_ARRAYS };
enum { LEAP = 32, WALKERS = 16 };

typedef struct {
    const Py_buffer *links;
    int64_t *leaps, capacity, lap, first, stop;
    bool across;
} Ring;

/* `trail` has the slots of the latest of the `run` single steps that it has taken since it last looked for a leap. */
typedef struct {
    int64_t at, slot, offset, goal, trail[LEAP];
    size_t run;
} Walker;

static inline bool is_beyond(const Ring *ring, int way, int64_t id, int64_t at) {
    return way == NEXT ? id > at && id < ring->stop : id < at && id >= ring->first;
}

/* The nearest live step of the walker's env, or its own if there is none. */
static int64_t nearest_in_env(const Ring *ring, int way, const Walker *walker) {
    int64_t env = link_at(ring->links, walker->slot, ENV), sign = way == NEXT ? 1 : -1;
    for (int64_t id = walker->at + sign; is_beyond(ring, way, id, walker->at); id += sign)
        if (link_at(ring->links, slot_of(id, ring->lap, ring->capacity), ENV) == env) return id;
    return walker->at;
}

/* One leap or one step toward its goal. Returns whether there may be more. */
static inline bool advance(const Ring *ring, Walker *walker) {
    int64_t left = walker->goal - walker->offset, sign = left > 0 ? 1 : -1;
    int way = left > 0 ? NEXT : PREVIOUS;
    int64_t *leaps = ring->leaps + way * ring->capacity;
    if (!walker->run && sign * left >= LEAP) {
        int64_t far = (int64_t)((uint64_t)leaps[walker->slot] - 1);
        if (is_beyond(ring, way, far, walker->at)) {
            walker->at = far, walker->slot = slot_of(far, ring->lap, ring->capacity), walker->offset += sign * LEAP;
            fetch_line(leaps + walker->slot);
            return walker->offset != walker->goal;
        }
    }
    int64_t near = link_at(ring->links, walker->slot, way);
    if (!is_beyond(ring, way, near, walker->at) ||
        link_at(ring->links, slot_of(near, ring->lap, ring->capacity), NEXT - way) != walker->at) {
        if (!ring->across || (near = nearest_in_env(ring, way, walker)) == walker->at) return false;
    }
    walker->trail[walker->run++ % LEAP] = walker->slot;
    walker->at = near, walker->slot = slot_of(near, ring->lap, ring->capacity), walker->offset += sign;
    if (walker->run >= LEAP && !ring->across) {
        int64_t *leap = leaps + walker->trail[walker->run % LEAP];
        if (*leap == near + 1) walker->run = 0; /* others have been here */
        *leap = near + 1;
    }
    return walker->offset != walker->goal;
}

/* Walkers take turns, so that their waits for memory overlap. */
static void walk_some(const Ring *ring, const Py_buffer *views, size_t start, size_t count, size_t width) {
    Walker walkers[WALKERS], *going[WALKERS];
    size_t wanted_step = views[WANTED].shape[0] == 1 ? 0 : width;
    for (size_t i = 0; i < count; i++) {
        walkers[i].at = integer_at(&views[WALK_IDS], start + i), walkers[i].offset = 0;
        walkers[i].slot = slot_of(walkers[i].at, ring->lap, ring->capacity);
        fetch_line((const int64_t *)ring->links->buf + walkers[i].slot * LINK_WORDS);
    }
    for (size_t column = 0; column < width; column++) {
        size_t active = 0;
        for (Walker *walker = walkers; walker < walkers + count; walker++) {
            int64_t goal = integer_at(&views[WANTED], (start + (size_t)(walker - walkers)) * wanted_step + column);
            walker->goal = goal > ring->capacity ? ring->capacity : goal < -ring->capacity ? -ring->capacity : goal;
            walker->run = 0;
            if (walker->goal != walker->offset && walker->at >= ring->first && walker->at < ring->stop)
                going[active++] = walker;
        }
        while (active) {
            size_t kept = 0;
            for (size_t i = 0; i < active; i++)
                if (advance(ring, going[i])) going[kept++] = going[i];
            active = kept;
        }
        for (size_t i = 0; i < count; i++) {
            ((int64_t *)views[REACHED].buf)[(start + i) * width + column] = walkers[i].at;
            ((int64_t *)views[OFFSETS].buf)[(start + i) * width + column] = walkers[i].offset;
        }
    }
}

static PyObject *walk(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays[WALK_ARRAYS], *result = NULL;
    long long first, stop;
    int across;
    Py_buffer views[WALK_ARRAYS];
    if (!PyArg_ParseTuple(args, "OOOLLpOOO:walk", &arrays[WALK_LINKS], &arrays[LEAPS], &arrays[WALK_IDS], &first, &stop,
                          &across, &arrays[WANTED], &arrays[REACHED], &arrays[OFFSETS]))
        return NULL;
    size_t held = 0;
    while (held < WALK_ARRAYS && borrow_integers(arrays[held], &views[held], "each array") == 0) held++;
    if (held == WALK_ARRAYS) {
        const Py_buffer *wanted = &views[WANTED];
        size_t count = integer_count(&views[WALK_IDS]), width = wanted->ndim == 2 ? (size_t)wanted->shape[1] : 0;
        int64_t capacity = (int64_t)(integer_count(&views[WALK_LINKS]) / LINK_WORDS);
        if (!capacity || first < 0 || wanted->ndim != 2 || (wanted->shape[0] != 1 && (size_t)wanted->shape[0] != count) ||
            !holds(&views[LEAPS], 2, (size_t)capacity) || !holds(&views[REACHED], count, width) ||
            !holds(&views[OFFSETS], count, width)) {
            PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
        } else {
            Ring ring = {&views[WALK_LINKS], views[LEAPS].buf, capacity, first - first % capacity, first, stop, across};
            for (size_t start = 0; start < count; start += WALKERS)
                walk_some(&ring, views, start, count - start < WALKERS ? count - start : WALKERS, width);
            result = Py_NewRef(Py_None);
        }
    }
    release_all(views, held);
    return result;
}

static PyMethodDef functions[] = {
    {"follow", follow, METH_VARARGS, "follow(links, ids, first, stop, behind, places, found, /)\n--\n\nSee links.py."},
    {"arrange", arrange, METH_VARARGS, "See links.py."},
    {"walk", walk, METH_VARARGS, "See links.py."},
    {0},
};

int add_links(PyObject *module) { return PyModule_AddFunctions(module, functions); }
