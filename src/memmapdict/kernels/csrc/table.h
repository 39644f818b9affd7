/* The `AddressTable` of interface.py. */
#ifndef MEMMAPDICT_TABLE_H
#define MEMMAPDICT_TABLE_H

#include "format.h"
#include "job.h"

/* A leaf of one segment. Addresses are integers, since a stride may be negative. */
typedef struct {
    uintptr_t base, stride;
} Strip;

/* Allocated when it is attached, and unchanged until the table goes, so it may be read without the GIL. The two
 * atomics are hints, on which threads race freely. */
typedef struct {
    Py_buffer *views; /* the leaves, then the values */
    Py_buffer *marks; /* if it is a cache: those of each view, or zeros; and then the count of evictions */
    const _Atomic uint64_t *evictions;
    _Atomic uint64_t whole_at; /* one more than the count at which all the leaves' pages were last found present */
    atomic_size_t checked;     /* rows, since they were last looked for */
    size_t pages;              /* of all the leaves */
    bool read_only; /* some leaf is */
    Strip strips[];
} Segment;

typedef struct {
    PyObject_HEAD
    Format *format;
    size_t leaf_count, values_count, segment_count;
    size_t *starts;     /* each segment's first row, and then the total */
    size_t even_length; /* the length of all segments, if the last alone may be shorter; otherwise 0 */
    _Atomic(Segment *) *segments;
    Heat *heats;         /* one for each array of values, and then the leaves' */
    atomic_bool aliased; /* the rows of some leaf overlap, so only one thread may write */
    atomic_bool cached;  /* some segment has marks */
} AddressTable;

/* A row of a batch, found. */
typedef struct {
    const Segment *segment;
    size_t row; /* within the segment */
} Spot;

typedef enum { FOUND, OUT_OF_RANGE, NOT_ATTACHED, NO_MEMORY } Outcome;

/* A private, checked copy of a batch's rows: whatever other threads do to the caller's array, this stays in range. */
typedef struct {
    Spot *spots;
    size_t first, end; /* the first row, and one past the last, in the table's numbering */
    size_t followers;  /* rows that come straight after the one before them */
    bool ascending;    /* strictly, so no row is repeated */
    bool read_only;
    int64_t bad_row;
    Spot few[BLOCK_ROWS];
} Lookup;

/* Needs no GIL. Whatever the outcome, call `end_lookup` after it. */
Outcome look_up(Lookup *lookup, const AddressTable *table, const Py_buffer *rows);
void end_lookup(Lookup *lookup);

/* Of each repeated row, leave a segment to the last spot alone. False if memory ran out. Needs no GIL. */
bool drop_repeats(Lookup *lookup, size_t count);

/* Give a segment of `count` views its marks. On failure, those that were borrowed are still to be released. */
int borrow_presence(Segment *segment, size_t leaves, size_t count, PyObject *presence);

/* A copy from a cache is good if its pages are present, and this is the same before that check and after the copy. */
uint64_t count_evictions(const AddressTable *table, const Lookup *lookup, size_t count);
bool rows_are_present(const AddressTable *table, const Lookup *lookup, size_t count);
bool span_is_present(const Segment *segment, size_t array, uintptr_t start, size_t size);

/* What a copying method returns for an outcome: None, or NULL with an exception set. */
PyObject *report(Outcome outcome, const Lookup *lookup, const AddressTable *table);

bool is_table(PyObject *object);

PyObject *table_gather(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *table_scatter(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *table_prefetch(PyObject *self, PyObject *slots);
PyObject *table_gather_spans(PyObject *self, PyObject *args, PyObject *keywords);

#endif
