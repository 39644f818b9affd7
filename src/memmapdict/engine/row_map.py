"""The leaves of a plan that share their slots, and the copying of their rows."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict import kernels
from memmapdict.batch.casts import to_numpy
from memmapdict.batch.ragged import Ragged, element_counts, row_shape
from memmapdict.engine.addresses import EVERY, Addresses, as_rows
from memmapdict.engine.cached import Cache, Wanted, fetch_rows
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import LeafLocation, Segment, Source, Table
from memmapdict.engine.storage import Spans, spans_of, storage_of
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels import pool
from memmapdict.kernels.reasons import NeedsMapping
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show

#: The most arrays that a call maps at one step. Each is a mapping, of which a process can have only so many, and those
#: that tables let go of may last until the end of the next step.
MOST_ARRAYS = 4096


class _Outdated(Exception):
    """The addresses in use are of an earlier `Table.version`."""


class RowMap:
    """Row numbers become slots by `slots_of`, and one call of a kernel copies those slots of all these leaves.

    Numbers and slots are C-contiguous int64 arrays of any shape, already checked. If another thread gives a key another
    file in the middle of a call, the call starts again, so that it never mixes the two.

    `Addresses` keep their mappings alive, so a call lets go of them before it goes on to map without bound.
    """

    #: Whether it has `copy`, which leaves rows to be decoded together with those of other row maps.
    coded = False

    def __init__(self, source: Source, fields: Mapping[Key, Field]) -> None:
        self.source, self.keys, self.fields = source, list(fields), list(fields.values())
        self._key: Key = self.keys[0] if fields else ()
        storages = list(map(storage_of, self.fields))
        self._slot_types = tuple(storage.slot_type for storage in storages)
        self._format = kernels.BatchFormat(self._slot_types, None)
        #: The leaves that have values beside their slots, by position.
        self._spans = {leaf: storage for leaf, storage in enumerate(storages) if isinstance(storage, Spans)}
        #: From its first use until a table takes its memory back.
        self.addresses: Addresses | None = None

    def invalidate(self) -> None:
        self.addresses = None

    def slots_of(self, numbers: Array) -> Array:
        if self.source.rows_are_slots:
            return numbers
        return self.source.slots_of(self._key, numbers.ravel()).reshape(numbers.shape)

    def gather(
        self, slots: Array, outs: Sequence[Any] | None = None, tensors: bool = False, decode: bool = True
    ) -> list[Any]:
        """A column for each leaf, as `AddressTable.gather` gives them. Without `decode`, entries stay entries."""
        addresses, columns = self.addresses or self._new_addresses(), None
        if addresses.plain:
            try:
                if not self._spans:
                    return addresses.table.gather(slots, outs, tensors)
                columns = addresses.table.gather(slots, outs, False)
            except (NeedsMapping, IndexError):  # the latter if another thread made the table grow
                pass
        version = addresses.version
        del addresses
        try:
            columns = columns or self._attach_and_gather(slots, outs)
            for at, (leaf, storage) in enumerate(self._spans.items() if decode else ()):
                flat, entries = slots.ravel(), columns[leaf].reshape(-1, *storage.slot_shape)
                check = functools.partial(self._check_entries, leaf, flat, entries)
                columns[leaf] = storage.read(entries, functools.partial(self._copy_values, at, flat, check), check)
                if storage.field.dtype == "json":
                    columns[leaf].origin = functools.partial(self._name_row, leaf, flat)
            if version == Table.version:
                return columns
        except (FormatError, KeyError, _Outdated):
            if version == Table.version:
                raise
        self.invalidate()
        return self._gather(slots, outs, tensors, decode)

    #: What a subclass that goes on from `gather` calls.
    _gather = gather

    def sizes(self, slots: Array) -> Array:
        """`[slots, dims that vary]`, for these flat slots of the first leaf, which is a variable one."""
        return self._spans[0].sizes(self.gather(slots, decode=False)[0])

    def counts(self, slots: Array) -> Array:
        """The elements in each of them."""
        return element_counts(self.fields[0], self.sizes(slots))

    def prefetch(self, slots: Array) -> None:
        """Start reading these rows from disk, if they seem to be there and not in memory."""
        if (addresses := self.addresses) and addresses.plain:
            with contextlib.suppress(NeedsMapping, IndexError):
                return addresses.table.prefetch(slots)
        with contextlib.suppress(_Outdated):
            for addresses, some, _ in self._attach(slots.ravel()):
                addresses.fetch(some)
                with contextlib.suppress(NeedsMapping):  # rows that are not contiguous, or not in their cache
                    addresses.table.prefetch(some)

    def stored(self, slots: Array) -> Iterator[tuple[RowMap, Array]]:
        """See `Plan.stored`."""
        yield self, slots

    def wanted(self, slots: Array, values: bool) -> Iterator[tuple[Cache, Wanted]]:
        """The parts of caches that these slots lie in, or the values that they point to."""
        with contextlib.suppress(_Outdated):
            for addresses, some, _ in self._attach(slots.ravel()) if self._spans or not values else ():
                yield from addresses.wanted(some, self._spans if values else None)

    def prepare(self, slots: Array, columns: Sequence[Any] = ()) -> list[Table]:
        """Raise unless these slots can be overwritten (with `columns`, if given), and return their tables."""
        addresses, sparse = self.addresses or self._new_addresses(), False
        tables = addresses.lone_table or [addresses.segments[at].table for at in addresses.touched(slots) or [0]]
        del addresses
        for table in tables:
            table.before_write()
            sparse |= table.sparse
            if table.observations:
                self._warn_of_next_obs(slots)
        for leaf in self._spans if columns else ():  # the members of a join each have their own `max_shape`
            for segment, which, _ in self._split(slots):
                rows, field = columns[leaf], self._current_field(segment, leaf)
                if field.max_shape is not None:
                    sizes = rows.sizes[which] if len(rows) == slots.size else rows.sizes
                    type(rows)(field, rows.values, sizes).check_fits(field, self.keys[leaf])
        if sparse:
            self.reserve(slots)
        return tables

    def reserve(self, slots: Array) -> None:
        """Make sure of disk space at these slots of sparse tables."""
        for segment, _, own in self._split(slots):
            for key in self.keys:
                segment.table.reserve(segment.key(key), own)

    def scatter(self, slots: Array, columns: Sequence[Any]) -> None:
        """Write with no questions asked. All that can fail for want of space comes first."""
        addresses = self.addresses
        if not addresses or addresses.version != Table.version:
            addresses = self._new_addresses()
        if not addresses.lone_table and self.keys:
            slots = addresses.unaliased(slots.ravel())
        encoded, version = columns, addresses.version
        try:
            if self._spans:
                del addresses
                encoded = list(columns)
                for leaf, storage in self._spans.items():
                    encoded[leaf] = self._entries(leaf, storage, slots, columns[leaf])
                addresses = self.addresses or self._new_addresses()
                if not version == addresses.version == Table.version:
                    raise _Outdated
            try:
                return addresses.table.scatter(slots, encoded)
            except (NeedsMapping, IndexError):  # the latter if a reader made the addresses while the table grew
                del addresses
            for attached, some, which in self._attach(slots.ravel()):
                if attached.version != version:
                    raise _Outdated
                parts = [
                    column
                    if which is EVERY or as_rows(column, 1).size == slot.nbytes
                    else as_rows(column, slots.size)[which]
                    for column, slot in zip(encoded, self._slot_types, strict=True)
                ]
                attached.table.scatter(some, parts)
        except (FormatError, _Outdated):
            if version == Table.version:
                raise
            self.invalidate()
            self.scatter(slots, columns)

    def locate(self, rows: Selection) -> LeafLocation | None:
        """These rows of the first leaf as one array, if they lie in one table at even, forward steps."""
        addresses = self.addresses or self._new_addresses()
        if (last := addresses.located) and last.rows is rows:
            return last
        even, slots = rows.base is None and self.source.rows_are_slots, rows
        if not rows.shape and not even:
            slots = Selection.run((), int(self.slots_of(rows.pick())))
        elif rows.shape and (not even or self._spans or min(rows.strides) < 0):
            return None
        number, first = 0, slots.offset
        if len(addresses.segments) > 1:
            if not slots.size:
                return None
            number, first, length = addresses.runs.find(np.array(first, INT64)).tolist()
            if first + sum((size - 1) * step for size, step in zip(slots.shape, slots.strides, strict=True)) >= length:
                return None
        segment = addresses.segments[number]
        table, key, first = segment.table, segment.key(self._key), first + segment.start
        if table.cache:  # a view of it could turn to zeros
            return None
        try:
            if number not in addresses.arrays:
                self._attach_segment(addresses, number)
            array = slots.window(table.array(key), first)
            if self._spans:
                found = LeafLocation(table, key, True, _row_of(table, key, first, array.tolist()))
            else:
                found = LeafLocation(table, key, False, array, rows)
                addresses.located = found if even and addresses.plain else None
            if addresses.version == Table.version:
                return found
        except (FormatError, _Outdated):
            if addresses.version == Table.version:
                raise
        self.invalidate()
        return self.locate(rows)

    def extents(self, slots: Array) -> Iterator[Array]:
        """For each leaf of each table that is touched, its memory from the first to the last of these slots."""
        for segment, _, own in self._split(slots) if slots.size else ():
            for leaf, key in enumerate(() if segment.table.cache else map(segment.key, self.keys)):
                rows = segment.table.array(key)[own.min() : own.max() + 1]
                if leaf in self._spans:
                    stop = (rows[:, 0] + self._spans[leaf].counts(rows)).max()
                    yield segment.table.values(key)[rows[:, 0].min() : stop]
                yield rows

    def _warn_of_next_obs(self, slots: Array) -> None:
        for segment, _, _ in self._split(slots):
            segment.table.warn_of_next_obs(map(segment.key, self.keys))

    def _new_addresses(self) -> Addresses:
        segments = self.source.segments(self._key)
        addresses = self.addresses = Addresses(segments, self._key, self._format, len(self._spans))
        if len(segments) == 1:
            segments[0].table.add_plan(self)
        return addresses

    def _split(self, slots: Array) -> Iterator[tuple[Segment, Any, Array]]:
        """For each segment that is touched: which of the flat slots lie in it, and those as slots of its table."""
        addresses = self.addresses or self._new_addresses()
        segments, parts = addresses.segments, addresses.split(slots.ravel())
        return ((segments[at], which, positions + segments[at].start) for at, which, positions in parts)

    def _attach(self, slots: Array) -> Iterator[tuple[Addresses, Array, Any]]:
        """Addresses that have the memory of some flat slots (all, if that can be), those slots, and which they are."""
        addresses = self.addresses or self._new_addresses()
        if slots.size and int(slots.view(np.uint64).max()) >= addresses.runs.total:
            if slots.max() >= addresses.runs.total:  # another thread made the table grow
                addresses = self._new_addresses()
            if slots.max() >= addresses.runs.total:
                raise IndexError(f"row {slots.max()} is out of range for {addresses.runs.total} rows")
            slots = slots % addresses.runs.total
        touched = addresses.touched(slots) if slots.size else []
        step = max(MOST_ARRAYS // max(len(self.keys) + len(self._spans), 1), 1)
        for first in range(0, len(touched), step):
            addresses, group = self.addresses or self._new_addresses() if first else addresses, touched[first:][:step]
            for number in group:
                if number not in addresses.arrays:
                    self._attach_segment(addresses, number)
            which: Any = (
                EVERY if len(touched) <= step else np.flatnonzero(np.isin(addresses.runs.find(slots)[0], group))
            )
            yield addresses, slots[which], which

    def _attach_segment(self, addresses: Addresses, number: int) -> None:
        segment = addresses.segments[number]
        table, stop, leaves = segment.table, segment.start + segment.length, []
        for leaf, key in enumerate(self.keys):
            self._current_field(segment, leaf)
            if len(array := table.array(segment.key(key))) < stop:  # another thread is making the table grow
                table.unmap()
                array = table.array(segment.key(key))
            leaves.append(array[segment.start : stop])
        values = [table.values(segment.key(self.keys[leaf])).view(np.uint8) for leaf in self._spans]
        table.add_plan(self)
        if addresses.version != Table.version:
            raise _Outdated
        addresses.attach(number, leaves, values)

    def _current_field(self, segment: Segment, leaf: int) -> Field:
        """The table's own field for a leaf. A join or a `Leaf` may have outlived the one that it was made for."""
        key, ours = segment.key(self.keys[leaf]), self.fields[leaf]
        theirs = segment.table.field(key)
        if theirs is None:
            raise KeyError(f"{segment.table.path}: {show(key)} was removed or renamed after this view was taken")
        if theirs is not ours and (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
            raise SchemaError(f"{segment.table.path}: {show(key)} was {ours} when this view was taken, and is {theirs}")
        if theirs is not ours and theirs._encoding != ours._encoding:
            raise SchemaError(f"{segment.table.path}: {show(key)} had another codec when this view was taken")
        return theirs

    def _attach_and_gather(self, slots: Array, outs: Sequence[Any] | None) -> list[Any]:
        columns = [
            pool.empty(slots.shape + slot.shape, slot.dtype) if out is None else out
            for out, slot in zip(outs or [None] * len(self.keys), self._slot_types, strict=True)
        ]
        arrays = list(map(to_numpy, columns, self.keys))
        for addresses, some, which in self._attach(slots.ravel()):
            if which is EVERY:
                addresses.gather(some, arrays)
                continue
            parts = [np.empty((len(some), *slot.shape), slot.dtype) for slot in self._slot_types]
            addresses.gather(some, parts)
            for array, part in zip(arrays, parts, strict=True):
                as_rows(array, slots.size)[which] = as_rows(part, len(some))
        return columns

    def _copy_values(
        self, at: int, slots: Array, check: Any, starts: Array, sizes: Array, out: Array, places: Array
    ) -> None:
        if (addresses := self.addresses) and addresses.plain:
            try:
                return addresses.table.gather_spans(at, slots, starts, sizes, out, places)
            except (NeedsMapping, IndexError, OverflowError):
                pass
        if addresses and addresses.cached and at + 1 < len(self._spans):  # one trip for the values of all the leaves
            fetch_rows(self.stored(slots))
        while True:
            with contextlib.suppress(OverflowError):
                for addresses, some, which in self._attach(slots):
                    addresses.gather_spans(at, some, starts[which], sizes[which], out, places[which])
                return
            check()  # either the values have grown since they were mapped, or this raises
            self.invalidate()

    def _check_entries(self, leaf: int, slots: Array, entries: Array) -> None:
        for segment, which, own in self._split(slots):
            check_entries(segment.table, segment.key(self.keys[leaf]), own, entries[which])

    def _name_row(self, leaf: int, slots: Array, data: bytes) -> str:
        """For a message: the first of these slots whose values are these bytes."""
        for at, row in enumerate(self.gather(slots)[leaf].rows()):
            if row.tobytes() == data:
                ((segment, _, own),) = self._split(slots[at : at + 1])
                table, key = segment.table, segment.key(self.keys[leaf])
                return f"{table.path}: {table.name_row(int(own[0]))} of {show(key)}"
        return show(self.keys[leaf])

    def _entries(self, leaf: int, storage: Spans, slots: Array, column: Any) -> Array:
        """Store the values of a column, and return the entries for these slots."""
        return storage.write(column, slots.size, functools.partial(self._write_values, leaf, slots))

    def _write_values(self, leaf: int, slots: Array, rows: Ragged) -> Array:
        starts = np.empty(slots.size, INT64)
        for segment, which, own in self._split(slots):
            part = rows if which is EVERY else rows.take(which)
            starts[which] = segment.table.write_values(segment.key(self.keys[leaf]), own, part)
        return starts


def check_entries(table: Table, key: Key, slots: Array, entries: Array) -> Array:
    """The values of a variable leaf, as they are now. Raises unless these entries lie within them."""
    storage = spans_of(table.schema.fields[key])
    ends = entries[:, 0] + storage.counts(entries.astype(float))
    values = table.values(key)
    if (ends > len(values)).any():
        values = table.refresh_values(key)
    wrong = np.flatnonzero((entries < 0).any(axis=1) | (ends > len(values)))
    if wrong.size:
        start, *sizes = entries[wrong[0]].tolist()
        claim = f"{sizes[0]:,} bytes" if storage.field.codec else f"sizes {sizes}"
        raise FormatError(
            f"{table.path}: {table.name_row(int(slots[wrong[0]]))} of {show(key)} is damaged: it claims {claim} "
            f"from value {start:,} on, and there are {len(values):,} values"
        )
    return values


def _row_of(table: Table, key: Key, slot: int, entry: list[int]) -> Array:
    """One row of a variable leaf, on its values."""
    shape, values = row_shape(table.schema.fields[key], entry[1:]), table.values(key)
    stop = entry[0] + math.prod(shape)
    if min(entry) < 0 or stop > len(values):
        values = check_entries(table, key, np.array([slot]), np.array([entry], INT64))
    return values[entry[0] : stop].reshape(shape)
