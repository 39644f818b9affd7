"""The values of a ring's leaf whose rows have no bound: finding room for new rows, where old ones were.

Whatever no entry points to is free, so there is no list of free space on disk for a kill to damage. A writer finds the
gaps by reading all the entries, which it need do only after a thirty-second of the file has been used.

Writers share just a cursor, the file's first two words: a lap and an offset. It only moves on, and every row is put at
it. So of the gaps that one writer has found, whatever the cursor has not passed is still free, whoever else has
written. Any value will do for it to start from.

The lock must be held from `place` until the entries are written.
"""

from __future__ import annotations

import os
from typing import cast

import numpy as np

from memmapdict import kernels, system
from memmapdict.batch.encoded import Encoded
from memmapdict.compression.rows import BYTES, START
from memmapdict.disk.leaves import LeafFile
from memmapdict.engine.source import Table
from memmapdict.engine.storage import HEAP_START
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Key

#: A *position* is an offset, plus this for each lap since the gaps were found.
_LAP = 1 << 56
_LAPS = 1 << 62
#: The entries are read this many at a time.
_ENTRIES = 1 << 16
_LEAST_SPARE = 1 << 14


class Heap:
    """One writer's knowledge of the free space in a values file."""

    def __init__(self, directory: str, file: LeafFile) -> None:
        self._directory, self._file = directory, file
        #: The lap in which the gaps were found, and the positions at which each starts and stops.
        self._gaps: tuple[int, Array, Array] = 0, np.empty(0, INT64), np.empty(0, INT64)
        #: The lap, start and stop of the gap that is being filled. `Appender.append` goes on with it.
        self.window = np.zeros(3, INT64)

    def place(self, table: Table, key: Key, rows: Encoded) -> Array:
        """Store the bytes of these rows among the values of this leaf, and return where each starts."""
        counts = rows.layout.counts
        values = table.values(key)
        starts = self._take(values, counts) if len(values) >= HEAP_START else None
        if starts is None:
            starts = self._make_room(table, key, counts)
        kernels.copy_spans(rows.values, rows.layout.places, counts, table.values(key), starts)
        return starts

    def _take(self, values: Array, counts: Array) -> Array | None:
        """Move the cursor past room for rows of these sizes, each in the next gap that holds it, if all fit."""
        cursor, (lap, starts, stops) = values[:HEAP_START].view(INT64), self._gaps
        laps, offset = cursor.tolist()
        if (laps := (laps - lap) % _LAPS) > 1 or not 0 <= offset < _LAP:
            return None
        position, ends = laps * _LAP + offset, counts.cumsum()
        found, done, taken = ends - counts, 0, 0
        for gap in range(stops.searchsorted(position), len(stops)):
            start, stop = max(int(starts[gap]), position), int(stops[gap])
            fitting = int(ends.searchsorted(taken + stop - start, "right"))
            if fitting > done:
                found[done:fitting] += start % _LAP - taken
                position, done, taken = start + int(ends[fitting - 1]) - taken, fitting, int(ends[fitting - 1])
            if done == len(counts):
                lap = (lap + start // _LAP) % _LAPS
                cursor[0] = lap  # first, so that a kill leaves the cursor too far on, and never behind
                cursor[1] = position % _LAP
                self.window[:] = lap, start % _LAP, stop % _LAP
                return found
        return None

    def _make_room(self, table: Table, key: Key, counts: Array) -> Array:
        needed, largest, entries = int(counts.sum()), int(counts.max(initial=1)), table.array(key)
        values = self._resize(table, key, 0)
        used = used_spans(entries, len(values))
        room = int((self._find_gaps(values, *used) // largest).sum()) * largest
        # With this much to spare, the time that it takes to find the gaps is spread over many rows.
        spare = max(int((used[1] - used[0]).sum()) // 32, 2 * len(entries), _LEAST_SPARE)
        if room < needed + spare:
            try:
                self._find_gaps(values := self._resize(table, key, needed + 2 * spare - room), *used)
            except OSError as error:
                if error.errno not in system.NO_SPACE:
                    raise
        if (starts := self._take(values, counts)) is None:  # what is added lies past the cursor, and holds them all
            self._find_gaps(values := self._resize(table, key, needed + 1), *used)
            starts = self._take(values, counts)
        return cast(Array, starts)

    def _find_gaps(self, values: Array, starts: Array, stops: Array) -> Array:
        """List all that lies outside these spans, in the order in which the cursor comes to it. Returns the sizes."""
        cursor = values[:HEAP_START].view(INT64)
        if not (0 <= cursor[0] < _LAPS and 0 <= cursor[1] <= len(values)):
            cursor[0] = (int(cursor[0]) + 1) % _LAPS
            cursor[1] = 0
        lap, offset = cursor.tolist()
        low, high = np.append(HEAP_START, np.maximum.accumulate(stops)), np.append(starts, len(values))
        low = np.concatenate([np.maximum(low, offset), low + _LAP])
        high = np.concatenate([high, np.minimum(high, offset) + _LAP])
        self._gaps = lap, low[low < high], high[low < high]
        return self._gaps[2] - self._gaps[1]

    def _resize(self, table: Table, key: Key, more: int) -> Array:
        """All the values, after the file has grown by so many. Its header then counts them."""
        with self._file.open(self._directory, os.O_RDWR) as file:
            stated, size = self._file.rows_in_header(file), file.stat.st_size
            count = max(self._file.whole_rows(size) + more, HEAP_START)
            if self._file.size(count) > size:
                with system.needing_space(self._directory, more):
                    try:
                        system.allocate(file, size, self._file.size(count))
                    except OSError:
                        file.trim(size)
                        raise
            if stated != count:
                system.write(file, self._file.header(count), 0)
        values = table.values(key)
        return values if len(values) == count else table.refresh_values(key)


def used_spans(entries: Array, size: int) -> tuple[Array, Array]:
    """The starts, in order, and the stops of the spans that entries point to. Those of neighbours that meet are one."""
    found = [np.empty((2, 0), INT64)]
    for first in range(0, len(entries), _ENTRIES):
        starts, counts = entries[first : first + _ENTRIES, START], entries[first : first + _ENTRIES, BYTES]
        sound = (counts > 0) & (starts >= HEAP_START) & (counts <= size - starts)
        starts, stops = starts[sound], (starts + counts)[sound]
        if len(starts):
            apart = starts[1:] != stops[:-1]
            found.append(np.stack([starts[np.append(True, apart)], stops[np.append(apart, True)]]))
    starts, stops = np.concatenate(found, axis=1)
    order = starts.argsort()
    return starts[order], stops[order]
