/* From row numbers to the runs that hold them, and from those to slots or to the steps of windows. */
#include "buffers.h"

#include "copy.h"

#include <string.h>

enum { AHEAD = 32, NEAR = 3 };

/* Borrow arrays of aligned int64, of which the last is written to. */
static int borrow_all(PyObject *const *arrays, Py_buffer *views, size_t count) {
    for (size_t held = 0; held < count; held++) {
        if (borrow_integers(arrays[held], &views[held], "each array") < 0) return release_all(views, held), -1;
        if ((views[held].len && (uintptr_t)views[held].buf % 8) || (held + 1 == count && views[held].readonly)) {
            PyErr_SetString(PyExc_ValueError, "an array is not aligned, or is read-only");
            return release_all(views, held + 1), -1;
        }
    }
    return 0;
}

/* The last run from `low` on that starts at or before a number. As a rule it is near, and then no branch is taken.
 * If not, the search widens by doubling, as each step of one over all the runs would miss the cache. */
static inline size_t run_of(const int64_t *starts, size_t runs, size_t low, int64_t number) {
    if (low + NEAR < runs && starts[low + NEAR + 1] > number)
        return low + (starts[low + 1] <= number) + (starts[low + 2] <= number) + (starts[low + 3] <= number);
    size_t left = 2 * NEAR + 2;
    while (low + left < runs && starts[low + left] <= number) low += left, left *= 2;
    for (left = left < runs - low ? left : runs - low; left > 1; left -= left / 2)
        low += left / 2 & -(size_t)(starts[low + left / 2] <= number);
    return low;
}

enum { STARTS, GUIDE, NUMBERS, FOUND, ARRAYS };

static bool search_runs(const Py_buffer *views, unsigned shift) {
    const int64_t *starts = views[STARTS].buf, *guide = views[GUIDE].buf;
    size_t count = integer_count(&views[NUMBERS]), runs = integer_count(&views[STARTS]) - 1;
    size_t marks = integer_count(&views[GUIDE]);
    int64_t *owners = views[FOUND].buf, *within = owners + count, *lengths = within + count;
    for (size_t i = 0; i < count; i++) {
        size_t later = i + AHEAD < count ? (uint64_t)integer_at(&views[NUMBERS], i + AHEAD) >> shift : marks;
        if (later < marks) fetch_line(&guide[later]);
        size_t mark = (uint64_t)(within[i] = integer_at(&views[NUMBERS], i)) >> shift;
        if (mark >= marks || (size_t)(owners[i] = guide[mark]) >= runs) return false;
    }
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) fetch_line(&starts[owners[i + AHEAD]]), fetch_line(&starts[owners[i + AHEAD] + NEAR + 1]);
        size_t run = run_of(starts, runs, (size_t)owners[i], within[i]);
        uint64_t position = (uint64_t)within[i] - (uint64_t)starts[run];
        uint64_t length = (uint64_t)starts[run + 1] - (uint64_t)starts[run];
        if (position >= length) return false;
        owners[i] = (int64_t)run, within[i] = (int64_t)position, lengths[i] = (int64_t)length;
    }
    return true;
}

static PyObject *find_runs(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays[ARRAYS];
    unsigned char shift;
    Py_buffer views[ARRAYS];
    if (!PyArg_ParseTuple(args, "OObOO:find_runs", &arrays[STARTS], &arrays[GUIDE], &shift, &arrays[NUMBERS],
                          &arrays[FOUND]) ||
        borrow_all(arrays, views, ARRAYS) < 0)
        return NULL;
    if (!views[STARTS].len || shift > 62 || views[FOUND].len != 3 * views[NUMBERS].len)
        PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
    else if (!search_runs(views, shift))
        PyErr_SetString(PyExc_IndexError, "a number is in no run");
    release_all(views, ARRAYS);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

enum { RUNS, ENTRIES, SEGMENTS, BOUNDS, SLOTS, PARTS };

static Py_ssize_t place_all(const Py_buffer *views, uint64_t items, uint64_t scale) {
    size_t count = integer_count(&views[SLOTS]), segment_count = integer_count(&views[BOUNDS]) - 1;
    const uint64_t *within = (const uint64_t *)views[RUNS].buf + count, *lengths = within + count;
    const uint64_t *entries = views[ENTRIES].buf, *bounds = views[BOUNDS].buf;
    const uint64_t *segments = views[SEGMENTS].len ? views[SEGMENTS].buf : NULL;
    uint64_t *slots = views[SLOTS].buf;
    for (size_t i = 0; i < count; i++) {
        uint64_t segment = segments ? segments[i] : 0, first = items > 1 ? entries[2 * i] / items : entries[2 * i];
        if (segment >= segment_count || entries[2 * i + 1] * scale != lengths[i]) return (Py_ssize_t)i;
        uint64_t room = bounds[segment + 1] - bounds[segment];
        if (first >= room || within[i] >= room - first) return (Py_ssize_t)i;
        slots[i] = bounds[segment] + first + within[i];
    }
    return -1;
}

static PyObject *slots_in_runs(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays[PARTS], *result = NULL;
    unsigned long long items, scale;
    Py_buffer views[PARTS];
    if (!PyArg_ParseTuple(args, "OOKKOOO:slots_in_runs", &arrays[RUNS], &arrays[ENTRIES], &items, &scale,
                          &arrays[SEGMENTS], &arrays[BOUNDS], &arrays[SLOTS]) ||
        borrow_all(arrays, views, PARTS) < 0)
        return NULL;
    Py_ssize_t size = views[SLOTS].len;
    if (views[RUNS].len != 3 * size || views[ENTRIES].len != 2 * size || !views[BOUNDS].len ||
        (views[SEGMENTS].len && views[SEGMENTS].len != size))
        PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
    else
        result = PyLong_FromSsize_t(place_all(views, items, scale));
    release_all(views, PARTS);
    return result;
}

enum { WINDOWS, FIRSTS, LENGTHS, OFFSETS, POSITIONS, INTEGERS };

/* Sums are unsigned, so that any input wraps and none is undefined. */
static bool spread_windows(const Py_buffer *views, uint64_t stride, char *restrict beyond) {
    size_t count = integer_count(&views[WINDOWS]) / 3, width = integer_count(&views[OFFSETS]);
    const uint64_t *episodes = views[WINDOWS].buf, *firsts = views[FIRSTS].buf, *lengths = views[LENGTHS].buf;
    const uint64_t *restrict offsets = views[OFFSETS].buf;
    uint64_t *restrict positions = views[POSITIONS].buf;
    int64_t least = INT64_MAX, most = INT64_MIN;
    for (size_t k = 0; k < width; k++) {
        least = (int64_t)offsets[k] < least ? (int64_t)offsets[k] : least;
        most = (int64_t)offsets[k] > most ? (int64_t)offsets[k] : most;
    }
    if (count && width) memset(beyond, 0, count * width);
    for (size_t i = 0; i < count; i++, positions += width, beyond += width) {
        if (episodes[i] >= integer_count(&views[FIRSTS])) return false;
        uint64_t first = firsts[episodes[i]], length = lengths[episodes[i]], anchor = episodes[count + i] * stride;
        for (size_t k = 0; k < width; k++) positions[k] = first + anchor + offsets[k];
        if (anchor + (uint64_t)least < length && anchor + (uint64_t)most < length) continue;
        for (size_t k = 0; k < width; k++) {
            uint64_t step = anchor + offsets[k];
            beyond[k] = step >= length;
            positions[k] = first + (step < length ? step : (int64_t)step < 0 ? 0 : length - 1);
        }
    }
    return true;
}

static PyObject *steps_around(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays[INTEGERS], *mask;
    unsigned long long stride;
    Py_buffer views[INTEGERS], beyond;
    if (!PyArg_ParseTuple(args, "OOOKOOO:steps_around", &arrays[WINDOWS], &arrays[FIRSTS], &arrays[LENGTHS], &stride,
                          &arrays[OFFSETS], &arrays[POSITIONS], &mask) ||
        borrow_all(arrays, views, INTEGERS) < 0)
        return NULL;
    if (borrow_bytes(mask, &beyond, true) == 0) {
        size_t size = product_or_most(integer_count(&views[WINDOWS]) / 3, integer_count(&views[OFFSETS]));
        if (integer_count(&views[POSITIONS]) != size || (size_t)beyond.len != size ||
            views[FIRSTS].len != views[LENGTHS].len)
            PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
        else if (!spread_windows(views, stride, beyond.buf))
            PyErr_SetString(PyExc_IndexError, "a window is in no episode");
        PyBuffer_Release(&beyond);
    }
    release_all(views, INTEGERS);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"find_runs", find_runs, METH_VARARGS, NULL},
    {"slots_in_runs", slots_in_runs, METH_VARARGS, NULL},
    {"steps_around", steps_around, METH_VARARGS, NULL},
    {0},
};

int add_runs(PyObject *module) { return PyModule_AddFunctions(module, functions); }
