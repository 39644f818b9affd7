/* From a batch's row numbers to segments and rows within them. */
#include "table.h"

#include <stdlib.h>

/* The last segment that starts at or before the row, which is never an empty one. */
static inline size_t segment_of(const AddressTable *table, size_t row) {
    if (table->even_length) return row / table->even_length;
    size_t low = 0;
    for (size_t left = table->segment_count; left > 1; left -= left / 2)
        low += left / 2 & -(size_t)(table->starts[low + left / 2] <= row); /* no branch: it would be a coin toss */
    return low;
}

/* `one` is a constant where this is inlined: with one segment, the loop has nothing to look up. */
static inline __attribute__((always_inline)) Outcome look_up_in(Lookup *lookup, const AddressTable *table,
                                                                const Py_buffer *rows, bool one) {
    const Py_buffer slots = {.buf = rows->buf}; /* a copy, which the stores below cannot be taken to change */
    size_t count = integer_count(rows), total = table->starts[table->segment_count];
    Spot *spots = lookup->spots = count <= BLOCK_ROWS ? lookup->few : malloc(count * sizeof *spots);
    if (!spots) return NO_MEMORY;
    size_t first = 0, end = 0, followers = 0;
    const Segment *only = one && count ? atomic_load_explicit(&table->segments[0], memory_order_acquire) : NULL;
    bool ascending = true, read_only = only && only->read_only, attached = !one || only || !count;
    for (size_t i = 0; i < count; i++) {
        int64_t given = integer_at(&slots, i);
        size_t row = (size_t)given + (given < 0 ? total : 0);
        if (row >= total) {
            lookup->bad_row = given;
            return OUT_OF_RANGE;
        }
        if (!one && !i) first = row;
        followers += row == end;
        ascending &= row >= end;
        end = row + 1;
        if (one) {
            spots[i] = (Spot){only, row};
            continue;
        }
        size_t number = segment_of(table, row);
        const Segment *segment = atomic_load_explicit(&table->segments[number], memory_order_acquire);
        if (segment) read_only |= segment->read_only;
        else attached = false;
        spots[i] = (Spot){segment, row - table->starts[number]};
    }
    lookup->first = one && count ? spots[0].row : first;
    lookup->end = end;
    lookup->followers = followers - (count && !lookup->first); /* the first row follows none */
    lookup->ascending = ascending;
    lookup->read_only = read_only;
    return attached ? FOUND : NOT_ATTACHED;
}

Outcome look_up(Lookup *lookup, const AddressTable *table, const Py_buffer *rows) {
    return table->segment_count == 1 ? look_up_in(lookup, table, rows, true) : look_up_in(lookup, table, rows, false);
}

void end_lookup(Lookup *lookup) {
    if (lookup->spots != lookup->few) free(lookup->spots);
}

bool drop_repeats(Lookup *lookup, size_t count) {
    unsigned bits = 1;
    while (((size_t)1 << bits) < 2 * count) bits++;
    size_t mask = ((size_t)1 << bits) - 1;
    Spot **seen = calloc(mask + 1, sizeof *seen);
    if (!seen) return false;
    for (size_t i = count; i--;) {
        Spot *spot = &lookup->spots[i];
        uint64_t key = ((uint64_t)(uintptr_t)spot->segment << 20) + spot->row;
        size_t at = (size_t)(key * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits));
        while (seen[at] && (seen[at]->row != spot->row || seen[at]->segment != spot->segment)) at = (at + 1) & mask;
        if (seen[at]) spot->segment = NULL;
        else seen[at] = spot;
    }
    free(seen);
    return true;
}

PyObject *report(Outcome outcome, const Lookup *lookup, const AddressTable *table) {
    if (outcome == NO_MEMORY) return PyErr_NoMemory();
    if (outcome == OUT_OF_RANGE)
        return PyErr_Format(PyExc_IndexError, "index %lld is out of range for %zu rows", (long long)lookup->bad_row,
                            table->starts[table->segment_count]);
    return outcome == FOUND ? Py_NewRef(Py_None) : stop_for(known.needs_mapping);
}
