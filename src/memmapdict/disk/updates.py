"""An update: new bytes for some leaves of some rows of a ring, and its form in the journal. docs/format.md has that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from memmapdict import kernels
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.disk.journal import Journal
from memmapdict.engine.addresses import as_rows
from memmapdict.engine.storage import storage_of, values_per_slot
from memmapdict.errors import FormatError
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key

#: One of a leaf's arrays: its key, and whether it is the values of a variable leaf.
ArrayName = tuple[Key, bool]


class Patch(NamedTuple):
    """For each row, the start and the size of the span of `data` that goes to the start of its slot in one array."""

    starts: Array
    sizes: Array
    data: Array


class Update(NamedTuple):
    """The ids are live, and no two are the same."""

    ids: Array
    patches: dict[ArrayName, Patch]

    @classmethod
    def of(
        cls, fields: Mapping[Key, Field], capacity: int, ids: Array, columns: Mapping[Key, Column], rows: Array
    ) -> Update:
        """`rows` says which row of the columns each id gets. A column may also be one row, which they all get."""
        patches = {}
        for key, column in columns.items():
            if isinstance(column, Ragged):
                own = rows % len(column)
                layout, values = column.layout, as_rows(column.values, 1)[0]
                patches[key, True] = Patch(layout.places[own], layout.counts[own], values)
                entries = np.column_stack([ids % capacity * values_per_slot(fields[key]), column.sizes[own]])
                patches[key, False] = _dense(entries, np.arange(len(ids)), _slot_bytes(fields[key], False))
            else:
                patches[key, False] = _dense(column, rows, _slot_bytes(fields[key], False))
        return cls(ids, patches)

    @classmethod
    def read(cls, journal: Journal, fields: Mapping[Key, Field], number: int, live: range) -> Update:
        """What the journal has for the rows that are still live. Raises unless it is the update with this number."""
        keys, offset = list(fields), 0
        damaged = FormatError(f"{journal.path} is damaged")

        def take(size: int) -> Array:
            nonlocal offset
            offset += size
            return journal.read(size, offset - size)

        found, count, arrays = take(24).view(INT64).tolist()
        if found != number:
            raise damaged
        ids, patches = take(8 * count).view(INT64), {}
        kept = (ids >= live.start) & (ids < live.stop)  # a release that knows no updates may have added rows since
        for _ in range(arrays):
            leaf, values, size = take(24).view(INT64).tolist()
            starts, sizes = take(16 * count).view(INT64).reshape(2, count)
            if not 0 <= leaf < len(keys) or not 0 <= values < len(storage_of(fields[keys[leaf]]).files):
                raise damaged
            room = _slot_bytes(fields[keys[leaf]], bool(values))
            if ((sizes < 0) | (sizes > room) | (starts < 0) | (starts > size - sizes)).any():
                raise damaged
            patches[keys[leaf], bool(values)] = Patch(starts[kept], sizes[kept], take(size))
        return cls(ids[kept], patches)

    def write(self, journal: Journal, fields: Mapping[Key, Field], number: int) -> int:
        """Returns the size."""
        keys = list(fields)
        parts: list[Any] = [np.array([number, len(self.ids), len(self.patches)], INT64).tobytes(), self.ids.tobytes()]
        for (key, values), (starts, sizes, data) in self.patches.items():
            head = np.array([keys.index(key), values, len(data)], INT64)
            parts += [head.tobytes() + starts.tobytes() + sizes.tobytes(), data]
        journal.write(parts, size := sum(map(len, parts)))
        return size

    def apply(self, name: ArrayName, field: Field, capacity: int, array: Array) -> None:
        """Doing it again changes nothing."""
        starts, sizes, data = self.patches[name]
        kernels.copy_spans(data, starts, sizes, array, self.ids % capacity * _slot_bytes(field, name[1]))


def _dense(column: Array, rows: Array, size: int) -> Patch:
    data = as_rows(column, 1)[0]
    return Patch(rows * (0 if len(data) == size else size), np.full(len(rows), size, INT64), data)


def _slot_bytes(field: Field, values: bool) -> int:
    return values_per_slot(field) * field.numpy.itemsize if values else storage_of(field).slot_type.nbytes
