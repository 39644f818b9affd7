/* `RowCoder.decode` and `check`. The rows of all parts go on one list, which is private, and checked as it is made. A
 * row that comes again is chained to its first, and whoever decodes that copies it while it is in the cache. */
#include "coder.h"

#include "xxh64.h"

#include <stdatomic.h>
#include <stdlib.h>

/* Those of `Problem` in row_by_row.py, and one more. */
typedef enum { SOUND, IMPOSSIBLE, WRONG_CHECKSUM, WRONG_SIZE, NO_FRAME, NO_DICTIONARY, NO_MEMORY, PROBLEMS } Problem;

enum { MOST_EXPANSION = 32768 }; /* a block of 4 bytes can stand for 128 KiB */
enum { DATA, ENTRIES, OUT, PLACES, ARRAYS };

typedef struct {
    Py_buffer arrays[ARRAYS];
    PyObject *dictionaries; /* a tuple of one for each row, or of one for all */
    size_t rows, width, unit, group;
} Part;

typedef struct {
    const void *address;
    unsigned number;
} Digest;

typedef struct Row Row;
struct Row {
    const char *from;
    char *to;
    size_t length, size; /* encoded and decoded */
    int64_t checksum;
    Digest dictionary;
    Row *again;
    unsigned group;
    bool is_repeat, varies;
};

typedef struct {
    RowWork work;
    const Zstd *zstd;
    bool only_checks;
    Row *rows;
    atomic_size_t failure; /* the least `row * PROBLEMS + problem` */
} Decoding;

static void note(Decoding *all, size_t row, Problem problem) {
    if (problem == SOUND) return;
    size_t ours = row * PROBLEMS + problem, least = all->failure;
    while (ours < least && !atomic_compare_exchange_weak(&all->failure, &least, ours)) continue;
}

static Problem check_row(const Zstd *zstd, const Row *row) {
    if (row_checksum(row->from, row->length) != row->checksum) return WRONG_CHECKSUM;
    if (!row->length) return row->varies && row->size ? WRONG_SIZE : SOUND;
    if (!zstd) return row->length == row->size ? SOUND : WRONG_SIZE;
    if (row->length < 4 || memcmp(row->from, "\x28\xB5\x2F\xFD", 4)) return NO_FRAME;
    unsigned long long stated = zstd->getFrameContentSize(row->from, row->length);
    if (!stated || stated / MOST_EXPANSION > row->length) return NO_FRAME; /* which libzstd's codes for failure are */
    return stated == row->size ? SOUND : WRONG_SIZE;
}

static Problem expand_frame(const Zstd *zstd, Tools *tools, const Row *row) {
    unsigned wanted = zstd->getDictID_fromFrame(row->from, row->length);
    if (wanted && wanted != row->dictionary.number) return NO_DICTIONARY;
    if (zstd->findFrameCompressedSize(row->from, row->length) != row->length) return NO_FRAME;
    void *context = decompression_context(tools);
    char *to = row->group > 1 ? scratch(tools, row->size) : row->to;
    if (!context || !to) return NO_MEMORY;
    const void *dictionary = wanted ? row->dictionary.address : NULL;
    if (zstd->decompress_usingDDict(context, to, row->size, row->from, row->length, dictionary) != row->size) return NO_FRAME;
    if (row->group > 1) unshuffle(row->to, to, row->size, row->group);
    return SOUND;
}

static Problem read_row(const Decoding *all, Tools *tools, const Row *row) {
    Problem problem = check_row(all->zstd, row);
    if (problem || all->only_checks || !row->size) return problem;
    if (!row->length) memset(row->to, 0, row->size);
    else if (!all->zstd) memmove(row->to, row->from, row->size);
    else return expand_frame(all->zstd, tools, row);
    return SOUND;
}

static void decode_row(RowWork *work, Tools *tools, size_t number) {
    Decoding *all = (Decoding *)work;
    const Row *first = &all->rows[number];
    if (first->is_repeat) return;
    Problem problem = read_row(all, tools, first);
    note(all, number, problem);
    for (const Row *row = first->again; row && !problem; row = row->again)
        if (!memcmp(row->from, first->from, row->length)) memmove(row->to, first->to, row->size);
        else note(all, (size_t)(row - all->rows), read_row(all, tools, row));
}

static bool alike(const Row *a, const Row *b) {
    return a->checksum == b->checksum && a->length == b->length && a->size == b->size && a->group == b->group &&
           a->dictionary.address == b->dictionary.address;
}

/* This only saves time, so it gives up without memory, and on a row whose checksum crowds with others. */
static void chain_repeats(Row *rows, size_t count) {
    enum { MOST_TRIES = 16 };
    size_t slots = 4;
    while (slots < 2 * count) slots *= 2;
    Row **firsts = calloc(slots, sizeof *firsts);
    for (Row *row = rows; firsts && row < rows + count; row++)
        for (size_t tried = 0; row->length && tried < MOST_TRIES; tried++) {
            Row **slot = &firsts[((size_t)row->checksum + tried) & (slots - 1)];
            if (*slot && !alike(*slot, row)) continue;
            if (*slot) row->is_repeat = true, row->again = (*slot)->again, (*slot)->again = row;
            else *slot = row;
            break;
        }
    free(firsts);
}

static double nanoseconds_for(const Decoding *all, const Row *row) {
    double length = (double)row->length, size = (double)row->size;
    if (all->only_checks) return 20 + length / 10;
    if (!all->zstd || row->is_repeat || !row->length) return 20 + size / 8;
    return 150 + size / 8 + (5 * length < size ? 5 * length : size);
}

static int find_digest(PyObject *dictionary, Digest *digest) {
    *digest = (Digest){0};
    if (dictionary == Py_None) return 0;
    PyObject *found = ATTRIBUTE(dictionary, "for_decoding"), *owner; /* the dictionary keeps it */
    bool parsed = found && PyArg_ParseTuple(found, "O&IO", to_address, &digest->address, &digest->number, &owner);
    Py_XDECREF(found);
    return parsed ? 0 : -1;
}

/* SIZE_MAX if a size is negative, or they are too large. */
static size_t decoded_size(const Part *part, size_t row) {
    size_t size = part->unit;
    for (size_t at = ENTRY_SIZES; at < part->width; at++) {
        int64_t factor = integer_at(&part->arrays[ENTRIES], row * part->width + at);
        if (factor < 0) return SIZE_MAX;
        size = product_or_most(size, (size_t)factor);
    }
    return size;
}

/* Add a part's rows to the list, as far as the first impossible one. */
static int list_rows(Decoding *all, const Part *part) {
    const Py_buffer *arrays = part->arrays;
    size_t read = 0, end = 0, room = (size_t)arrays[OUT].len, dictionaries = (size_t)PyTuple_Size(part->dictionaries);
    PyObject *dictionary = Py_None;
    Row row = {.group = (unsigned)part->group, .varies = part->width > ENTRY_SIZES};
    for (size_t i = 0; i < part->rows; i++) {
        row.length = (size_t)integer_at(&arrays[ENTRIES], i * part->width + ENTRY_BYTES);
        row.checksum = integer_at(&arrays[ENTRIES], i * part->width + ENTRY_CHECKSUM);
        row.size = decoded_size(part, i);
        size_t place = arrays[PLACES].obj ? (size_t)integer_at(&arrays[PLACES], i) : end;
        bool fits = all->only_checks ? row.size <= INT64_MAX : place <= room && row.size <= room - place;
        if (!fits || row.length > (size_t)arrays[DATA].len - read) {
            note(all, all->work.rows, IMPOSSIBLE);
            return 0;
        }
        row.from = (const char *)arrays[DATA].buf + read, read += row.length;
        if (!all->only_checks) row.to = (char *)arrays[OUT].buf + place, end = place + row.size;
        PyObject *its_own = i < dictionaries ? PyTuple_GetItem(part->dictionaries, (Py_ssize_t)i) : dictionary;
        if (its_own != dictionary && find_digest(dictionary = its_own, &row.dictionary) < 0) return -1;
        all->rows[all->work.rows++] = row;
    }
    return 0;
}

/* What has been borrowed stays in `part`, even on failure. */
static int borrow_part(const Decoding *all, PyObject *tuple, Part *part) {
    PyObject *data, *entries, *out, *places, *dictionary;
    Py_ssize_t unit, group;
    Py_buffer *arrays = part->arrays;
    if (!PyArg_ParseTuple(tuple, "OOOOOnn", &data, &entries, &out, &places, &dictionary, &unit, &group) ||
        borrow_bytes(data, &arrays[DATA], false) < 0 || borrow_integers(entries, &arrays[ENTRIES], "entries") < 0 ||
        (!all->only_checks && borrow_bytes(out, &arrays[OUT], true) < 0) ||
        (places != Py_None && borrow_integers(places, &arrays[PLACES], "places") < 0))
        return -1;
    if (all->only_checks || !all->zstd) dictionary = Py_None;
    bool listed = PyList_Check(dictionary) || PyTuple_Check(dictionary);
    if (arrays[ENTRIES].ndim == 2)
        part->rows = (size_t)arrays[ENTRIES].shape[0], part->width = (size_t)arrays[ENTRIES].shape[1];
    part->unit = (size_t)unit, part->group = (size_t)group;
    if (part->width < ENTRY_SIZES || unit < 0 || group < 1 || group > UINT8_MAX || unit % group ||
        (arrays[PLACES].obj && integer_count(&arrays[PLACES]) != part->rows)) {
        PyErr_SetString(PyExc_ValueError, "each row needs a whole entry, a place and whole elements");
        return -1;
    }
    part->dictionaries = listed ? tuple_of(dictionary, part->rows, "dictionaries") : PyTuple_Pack(1, dictionary);
    return part->dictionaries ? 0 : -1;
}

static PyObject *report_failure(size_t failure, const Part *parts) {
    if (failure == SIZE_MAX) Py_RETURN_NONE;
    if (failure % PROBLEMS == NO_MEMORY) return PyErr_NoMemory();
    size_t row = failure / PROBLEMS, part = 0;
    while (row >= parts[part].rows) row -= parts[part++].rows;
    return Py_BuildValue("nni", (Py_ssize_t)part, (Py_ssize_t)row, (int)(failure % PROBLEMS));
}

static PyObject *read_parts(Decoding *all, PyObject *tuples, Part *parts, size_t count) {
    size_t rows = 0;
    for (size_t i = 0; i < count; rows += parts[i++].rows)
        if (borrow_part(all, PyTuple_GetItem(tuples, (Py_ssize_t)i), &parts[i]) < 0) return NULL;
    if (!(all->rows = malloc(product_or_most(rows + 1, sizeof(Row))))) return PyErr_NoMemory();
    for (size_t i = 0; i < count && all->failure == SIZE_MAX; i++)
        if (list_rows(all, &parts[i]) < 0) return NULL;
    if (all->zstd && !all->only_checks) chain_repeats(all->rows, all->work.rows);
    for (size_t row = 0; row < all->work.rows; row++) all->work.nanoseconds += nanoseconds_for(all, &all->rows[row]);
    return run_rows(&all->work) < 0 ? NULL : report_failure(all->failure, parts);
}

static PyObject *read_all(PyObject *self, PyObject *sequence, bool only_checks) {
    Decoding all = {.work.run = decode_row, .zstd = ((RowCoder *)self)->zstd, .only_checks = only_checks, .failure = SIZE_MAX};
    PyObject *tuples = PySequence_Tuple(sequence);
    if (!tuples) return NULL;
    size_t count = (size_t)PyTuple_Size(tuples);
    Part *parts = calloc(count + 1, sizeof *parts);
    PyObject *result = parts ? read_parts(&all, tuples, parts, count) : PyErr_NoMemory();
    for (size_t i = 0; parts && i < count; i++) {
        release_all(parts[i].arrays, ARRAYS);
        Py_XDECREF(parts[i].dictionaries);
    }
    free(all.rows);
    free(parts);
    Py_DECREF(tuples);
    return result;
}

PyObject *coder_decode(PyObject *self, PyObject *parts) { return read_all(self, parts, false); }
PyObject *coder_check(PyObject *self, PyObject *parts) { return read_all(self, parts, true); }
