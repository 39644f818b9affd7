"""Updates: new bytes for some leaves of some rows of a ring. docs/format.md has their form in the journal."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from memmapdict import kernels
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.disk import names
from memmapdict.disk.journal import Journal
from memmapdict.engine.addresses import as_rows
from memmapdict.engine.storage import Placed, storage_of, values_per_slot
from memmapdict.errors import FormatError
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key
from memmapdict.system import lock

T = TypeVar("T")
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
        cls, fields: Mapping[Key, Field], capacity: int, ids: Array, columns: Mapping[Key, Column | Placed], rows: Array
    ) -> Update:
        """`rows` says which row of the columns each id gets. A column may also be one row, which they all get."""
        patches = {}
        for key, column in columns.items():
            column = column.entries if isinstance(column, Placed) else column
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
            if not 0 <= leaf < len(keys) or not 0 <= values <= (fields[keys[leaf]].max_shape is not None):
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


class Gate:
    """Keeps updates from starting, for a reader that they would overtake. Rows are still added meanwhile.

    It is a lock on the buffer's settings, which a reader that cannot make a file can take too. No updater holds it for
    more than a moment, so a reader gets it at once; the writers' lock goes to whoever is quickest.
    """

    def __init__(self, directory: str, writable: bool) -> None:
        self._path, self._writable = os.path.realpath(f"{directory}/{names.SETTINGS}"), writable
        self._writers_lock = f"{directory}/{names.LOCK}"

    def shut(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` while no update starts. One that has passed already still goes on."""
        if not os.path.exists(self._path):  # `work` says what has become of the buffer
            return work(*arguments)
        return lock.run(self._path, work, *arguments, shared=True)

    def pass_through(self) -> None:
        """Wait until it is open; but not under the writers' lock, which whoever has shut it may be waiting for."""
        if self._writable and os.path.exists(self._path) and not lock.held_here(self._writers_lock):
            lock.run(self._path, tuple)


def _dense(column: Array, rows: Array, size: int) -> Patch:
    data = as_rows(column, 1)[0]
    return Patch(rows * (0 if len(data) == size else size), np.full(len(rows), size, INT64), data)


def _slot_bytes(field: Field, values: bool) -> int:
    return values_per_slot(field) * field.numpy.itemsize if values else storage_of(field).slot_type.nbytes
