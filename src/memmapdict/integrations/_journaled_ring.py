"""A ring as TorchRL sees one: the slots below the length all hold whole rows, at every moment.

A plain ring that is full lets a killed write leave a gap, which TorchRL's samplers cannot step around. So rows that
will replace others go to a journal first, and whoever next takes the lock finishes a write that was cut short.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from memmapdict import kernels, system
from memmapdict.batch.aliasing import apart
from memmapdict.batch.ragged import Column
from memmapdict.disk import names
from memmapdict.disk.journal import Journal
from memmapdict.disk.ring import Copied, TooFewRows, read_live
from memmapdict.disk.state import CLAIMED, COMMITTED, OVERWRITTEN
from memmapdict.disk.store import Store
from memmapdict.engine.addresses import as_rows
from memmapdict.engine.plan import Plan
from memmapdict.engine.source import Segment, Source
from memmapdict.engine.storage import Placed, storage_of
from memmapdict.errors import FormatError
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy
from memmapdict.replay import snapshots
from memmapdict.replay.ring import Ring
from memmapdict.schema import Key
from memmapdict.system.memory_map import map_bytes

T = TypeVar("T")
#: The words of `torchrl-counters`. BASE is the id of the first row since the ring was emptied, a multiple of the
#: capacity. CARRIED counts the writes before it. The journal holds the ids from START to STOP, unless STOP is 0.
BASE, CARRIED, REVISION, START, STOP = range(5)
_COUNTER_BYTES = 64


class _Slots(Source):
    def __init__(self, store: Store) -> None:
        self.schema, self._store = store.schema, store

    def segments(self, key: Key) -> Sequence[Segment]:
        return self._store.segments(key)

    def tables(self) -> list[Store]:
        return [self._store]


class JournaledRing:
    """Each column of a write holds every row. Of a leaf that lies in a heap, the journal has just the entries.

    Their bytes are free until the entries are in the ring, but nobody who takes the lock goes on before they are.
    """

    def __init__(self, ring: Ring) -> None:
        self.ring, self.store, self.capacity = ring, ring.store, ring.capacity
        self.counters, self.words = ring.counters, ring.words
        self.fields = dict(ring.store.schema.fields)
        #: The leaves whose rows lie in heaps.
        self.coded = {key for key, field in self.fields.items() if field.codec}
        self._sizes = [storage_of(field).slot_type.nbytes for field in self.fields.values()]
        self._journal = Journal(ring.path, f"{names.REPLAY}/torchrl-journal")
        self._words = ring.store.locked(self._map_counters)
        #: The same words, for use under the lock, and for those that nothing depends on.
        self._counts = self._words.data
        self.under_lock(tuple)

    @property
    def written(self) -> int:
        """The rows added since the ring was emptied."""
        return max(self.ring.state.load(COMMITTED) - kernels.load(self._words, BASE), 0)

    @property
    def length(self) -> int:
        return min(self.written, self.capacity)

    @property
    def write_count(self) -> int:
        return self.written + self._counts[CARRIED]

    @write_count.setter
    def write_count(self, count: int) -> None:
        self.write(lambda: self._words.put(CARRIED, count - self.written))

    @property
    def revision(self) -> int:
        """Goes up by one with each change, in any process."""
        return kernels.load(self._words, REVISION)

    @lazy
    def by_slot(self) -> Plan:
        """A plan whose row numbers are the slots, as TorchRL's indices are."""
        return Plan(_Slots(self.store), "torch")

    def changed(self) -> None:
        """Only under the lock."""
        kernels.store(self._words, REVISION, self._counts[REVISION] + 1)

    def under_lock(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` while no other writer does, with every slot whole."""
        return self.ring.store.locked(self._mended, work, arguments)

    def write(self, work: Callable[..., T], *arguments: Any) -> T:
        """As `under_lock`, for work that changes the ring."""
        return self.ring.write(self._mended, work, arguments)

    def read(self, copy: Callable[..., T], *arguments: Any) -> T:
        """What `copy` gives while every slot is whole."""

        def attempt(first: int, stop: int, _: object) -> Copied[T]:
            if stop - first != self.length:
                raise TooFewRows(f"{self.ring.path}: rows are being replaced")
            return copy(*arguments), first, first if stop > first else ()

        return read_live(self, attempt, tries=1)

    def settle(self) -> None:
        """Wait for a write that is replacing rows, or finish it if its process died."""
        if kernels.load(self._words, STOP):
            self.under_lock(tuple)

    def next_slots(self, count: int) -> Array:
        """Only inside `write`: where so many new rows will go."""
        return self.ring.slots(self.ring.writable_ids()[1], count)

    def append(self, columns: Sequence[Any], count: int) -> None:
        """Only inside `write`."""
        start = self.ring.writable_ids()[1]
        if self.coded:
            pairs = zip(self.fields, self.store.encode(list(self.fields), columns, count), strict=True)
            kept = np.arange(count)[-self.capacity :]
            columns = [self.ring.place(key, column, kept) if key in self.coded else column for key, column in pairs]
        if start - self._counts[BASE] + count > self.capacity:
            inodes = self.ring.store.inodes  # the new rows may be views of those that they replace
            columns = [column if type(column) is bytes else as_rows(apart(column, inodes), 1)[0] for column in columns]
            self._journal.write(columns, count * sum(self._sizes))
            self._counts[START] = start
            kernels.store(self._words, STOP, start + count)
        self._finish(start, count, columns)

    def update(self, slots: Array, columns: Mapping[Key, Column]) -> None:
        """Only inside `under_lock`: overwrite these slots of some leaves, all or nothing."""
        first = self.ring.live()[0]
        self.ring.update(first + (slots - first) % self.capacity, columns)

    def empty(self) -> None:
        """Only inside `write`."""
        count = self.write_count
        kernels.store(self._words, BASE, -(-self.ring.writable_ids()[1] // self.capacity) * self.capacity)
        self._words[CARRIED] = count
        self._evict_below_base()
        self.changed()

    def snapshot(self, path: str) -> None:
        snapshots.snapshot(self.ring, path, True, self.under_lock)

    def flush(self) -> None:
        self.settle()
        self.ring.push(self._words)
        self.ring.store.flush()

    def _map_counters(self) -> Array:
        with system.File(self.ring.own_path("torchrl-counters"), os.O_RDWR | os.O_CREAT, follow_link=False) as file:
            if (size := file.stat.st_size) < _COUNTER_BYTES:
                system.write(file, bytes(_COUNTER_BYTES - size), size)
            return map_bytes(file, _COUNTER_BYTES, True).view(np.int64)

    def _finish(self, start: int, count: int, columns: Sequence[Any]) -> None:
        if self.coded:
            pairs = zip(self.fields, columns, strict=True)
            columns = [
                Placed(as_rows(column, count).view(INT64)) if key in self.coded else column for key, column in pairs
            ]
        self.store.appender().begin(start, count)
        self.ring.plan.scatter_slots(self.ring.slots(start, count), columns)
        self.ring.commit(start, count)
        self.changed()
        kernels.store(self._words, STOP, 0)

    def _evict_below_base(self) -> None:
        base = kernels.load(self._words, BASE)
        if base and self.ring.state.load(CLAIMED) < base + self.capacity:
            self.ring.store.mark(OVERWRITTEN)
            self.ring.state.store(CLAIMED, base + self.capacity)

    def _mended(self, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if stop := self._counts[STOP]:
            if self.ring.state.load(COMMITTED) < stop:
                self._redo(kernels.load(self._words, START), stop)
            else:
                self.changed()
                kernels.store(self._words, STOP, 0)
        first, stop = self.ring.live()
        if stop - first != self.length:
            self._evict_below_base()  # an `empty` was cut short
            first, stop = self.ring.live()
            if stop - first != self.length:
                raise FormatError(
                    f"{self.ring.path} has a gap among its rows, from a power loss or from a writer that is no "
                    "MemmapDictStorage. md.open still reads the rows."
                )
        return work(*arguments)

    def _redo(self, start: int, stop: int) -> None:
        sizes = [(stop - start) * size for size in self._sizes]
        columns = [*map(bytes, np.split(self._journal.read(sum(sizes)), np.cumsum(sizes)[:-1]))]
        self.ring.store.mark(OVERWRITTEN)
        self._finish(start, stop - start, columns)
