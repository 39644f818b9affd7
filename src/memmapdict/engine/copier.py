"""Copies rows of many leaves, out of and into many segments, with one call to the kernels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.ragged import Column, Ragged, element_counts
from memmapdict.engine.binding import EVERY, Binding
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Segment, Source, Table
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels import pool
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show

#: The most arrays that one call may need at once. Each is a mapping, of which a process can have only so many.
MOST_ARRAYS = 8192
#: Entries that ask for more bytes than this are checked against their heaps before the memory is allocated.
_SUSPICIOUS_BYTES = 1 << 28


class Copier:
    """Some leaves of a source that share their places. Row numbers are int64 arrays, already checked."""

    def __init__(self, source: Source, keys: Sequence[Key]) -> None:
        self.source = source
        self.keys = keys
        self.fields = [source.schema.fields[key] for key in keys]
        self._lane: Key = keys[0] if keys else ()
        self._variable = [leaf for leaf, field in enumerate(self.fields) if field.varying_dims]
        self._forms = [_form(field) for field in self.fields]
        self._row_bytes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._forms]
        #: The plan, from its first use until a table takes its memory back.
        self.binding: Binding | None = None
        #: The last batch shape, and how to allocate each leaf for it.
        self._outputs: tuple[tuple[int, ...] | None, list[tuple[Any, tuple[int, ...], Any]]] = (None, [])

    def reset(self) -> None:
        self.binding = None

    def gather(self, numbers: Array, outs: Sequence[Array | None] | None = None) -> list[Column]:
        """A copy of these rows of each leaf, in the shape of `numbers`. `outs` may give dense leaves their memory."""
        if self.source.direct:
            return self.gather_places(numbers, outs) if self._variable else self.gather_fixed(numbers, outs)  # type: ignore[return-value]
        columns = self.gather_places(self._place(numbers), outs)
        if self.source.volatile:
            self._place(numbers)
        return columns

    def gather_places(self, places: Array, outs: Sequence[Array | None] | None = None) -> list[Column]:
        columns: list[Any] = self.gather_fixed(places, outs)
        for heap, leaf in enumerate(self._variable):
            entries = columns[leaf]
            columns[leaf] = self._gather_values(heap, leaf, places.ravel(), entries.reshape(-1, entries.shape[-1]))
        return columns

    def gather_fixed(self, places: Array, outs: Sequence[Array | None] | None = None) -> list[Array]:
        """The rows of the dense leaves, and the entries of the variable ones."""
        shape, outputs = self._outputs
        if shape != places.shape:
            outputs = [
                (pool.empty if places.size * size >= pool.POOLED_BYTES else np.empty, places.shape + row, dtype)
                for (row, dtype), size in zip(self._forms, self._row_bytes, strict=True)
            ]
            self._outputs = (places.shape, outputs)
        if outs is None:
            arrays = [empty(shape, dtype) for empty, shape, dtype in outputs]
        else:
            arrays = [how[0](*how[1:]) if out is None else out for out, how in zip(outs, outputs, strict=True)]
        places = places.ravel()
        binding = self.binding
        try:  # `strided` is looked at again, since another thread may have attached such a leaf meanwhile
            if binding and not binding.strided and binding.plan.gather(places, arrays) and not binding.strided:
                return arrays
        except IndexError:  # another thread made the table grow
            pass
        self._attach_and_gather(places, arrays)
        return arrays

    def prefetch(self, numbers: Array) -> None:
        """Start reading these rows from disk, if they seem to be there and not in memory."""
        places = self._place(numbers).ravel()
        with contextlib.suppress(IndexError):
            if (bound := self.binding) is not None and bound.plan.prefetch(places):
                return
        for binding, which in self._attach(places):
            binding.plan.prefetch(places[which])

    def scatter(self, numbers: Array, values: Sequence[Column]) -> None:
        """Overwrite these rows. A value is contiguous, of the leaf's dtype, and holds every row or just one."""
        places, binding = self._place(numbers).ravel(), self._bind()
        tables = self._prepare(binding, places, values)
        if len(binding.segments) > 1 and self.keys:
            places = binding.unaliased(places)
        self.scatter_places(places, values)
        for table in tables:
            table.before_write()

    def prepare(self, numbers: Array, values: Sequence[Column] = ()) -> list[Table]:
        """Raise unless these rows can be overwritten (with `values`, if given), and return their tables."""
        return self._prepare(self._bind(), self._place(numbers).ravel(), values)

    def reserve(self, places: Array) -> None:
        """Make sure of disk space at these flat places of sparse tables."""
        binding = self._bind()
        for number, _, slots in binding.split(places):
            for key in self.keys:
                binding.segments[number].table.reserve(binding.segments[number].key(key), slots)

    def scatter_places(self, places: Array, values: Sequence[Column]) -> None:
        """Write at these flat places with no questions asked. All that can fail for want of space comes first."""
        arrays: Any = values
        if self._variable:
            arrays = list(values)
            for leaf in self._variable:
                arrays[leaf] = self._write_values(self.keys[leaf], places, arrays[leaf])
        try:
            if (bound := self.binding) is not None and bound.plan.scatter(places, arrays):
                return
        except IndexError:  # a reader in another thread made the plan while the table grew
            pass
        for binding, which in self._attach(places):
            parts = [
                array if which is EVERY or array.nbytes == size else _as_rows(array, len(places))[which]
                for array, size in zip(arrays, self._row_bytes, strict=True)
            ]
            binding.plan.scatter(places[which], parts)

    def locate(self, rows: Selection) -> tuple[Table, Key, Selection] | None:
        """Where these rows of the first leaf lie, if they lie in one table at even, forward steps."""
        if not rows.shape and (rows.base is not None or not self.source.direct):
            rows = Selection.run((), int(self._place(rows.row_numbers())))
        elif rows.base is not None or not self.source.direct or min(rows.strides, default=0) < 0:
            return None
        binding = self._bind()
        number = 0
        if len(binding.segments) > 1:
            last = rows.offset + sum((size - 1) * step for size, step in zip(rows.shape, rows.strides, strict=True))
            number = int(binding.ends.searchsorted(rows.offset, side="right"))
            if not rows.size or last >= binding.ends[number]:
                return None
        segment = binding.segments[number]
        self._current_field(segment, 0)
        shifted = Selection(rows.shape, rows.strides, rows.offset + binding.shift(number), None)
        return segment.table, segment.key(self._lane), shifted

    def extents(self, numbers: Array) -> Iterator[Array]:
        """For each leaf of each table that is touched, its memory from the first to the last of these rows."""
        binding = self._bind()
        for number, _, slots in binding.split(self._place(numbers).ravel()) if numbers.size else ():
            segment = binding.segments[number]
            for key, field in zip(map(segment.key, self.keys), self.fields, strict=True):
                rows = segment.table.array(key)[slots.min() : slots.max() + 1]
                if field.varying_dims:
                    stop = (rows[:, 0] + element_counts(field, rows[:, 1:])).max()
                    yield segment.table.heap(key)[rows[:, 0].min() : stop]
                yield rows

    def _place(self, numbers: Array) -> Array:
        return numbers if self.source.direct else self.source.place(self._lane, numbers.ravel()).reshape(numbers.shape)

    def _bind(self) -> Binding:
        binding = self.binding
        if binding is None:
            segments = self.source.segments(self._lane)
            binding = self.binding = Binding(segments, self._lane, self._row_bytes, len(self._variable))
            if len(segments) == 1:
                segments[0].table.lend_to(self)
        return binding

    def _attach(self, places: Array) -> Iterator[tuple[Binding, Any]]:
        """Bindings that have the memory for `places`, each with which of them it serves: all, if that can be."""
        binding = self._bind()
        if places.size and places.max() >= binding.ends[-1]:  # another thread made the table grow
            self.reset()
            binding = self._bind()
            if places.max() >= binding.ends[-1]:
                raise IndexError(f"row {places.max()} is out of range for {binding.ends[-1]} rows")
        owners = binding.owners(places)
        touched = np.unique(owners)
        step = max(MOST_ARRAYS // max(len(self.keys) + len(self._variable), 1), 1)
        for first in range(0, len(touched), step):
            group = touched[first : first + step]
            binding = self._bind() if first else binding
            for number in group[~binding.attached[group]].tolist():
                self._attach_segment(binding, number)
            yield binding, EVERY if len(touched) <= step else np.flatnonzero(np.isin(owners, group))

    def _attach_segment(self, binding: Binding, number: int) -> None:
        segment = binding.segments[number]
        leaves = []
        for leaf, (key, size) in enumerate(zip(self.keys, self._row_bytes, strict=True)):
            self._current_field(segment, leaf)
            stop = segment.start + segment.length
            if len(array := segment.table.array(segment.key(key))) < stop:  # another thread is making the table grow
                segment.table.unmap()
                array = segment.table.array(segment.key(key))
            array = array[segment.start : stop]
            if array[:1].flags.c_contiguous:
                leaves.append(array.reshape(len(array), size // array.itemsize).view(np.uint8))
            else:
                binding.strided[number, leaf] = array
                leaves.append(np.broadcast_to(np.zeros(size, np.uint8), (len(array), size)))
        heaps = [segment.table.heap(segment.key(self.keys[leaf])).view(np.uint8) for leaf in self._variable]
        segment.table.lend_to(self)
        binding.plan.attach(number, leaves, heaps)
        binding.attached[number] = True

    def _prepare(self, binding: Binding, places: Array, values: Sequence[Column]) -> list[Table]:
        if len(binding.segments) == 1:
            tables = [binding.segments[0].table]
        else:
            tables = [binding.segments[number].table for number in np.unique(binding.owners(places)).tolist()]
        sparse = False
        for table in tables:
            table.before_write()
            sparse |= table.sparse
        for leaf in self._variable if values else ():
            self._check_fits(leaf, places, values[leaf])
        if sparse:
            self.reserve(places)
        return tables

    def _current_field(self, segment: Segment, leaf: int) -> Field:
        """The table's own field for a leaf. A join or a `Leaf` may have outlived the one that it was made for."""
        key, ours = segment.key(self.keys[leaf]), self.fields[leaf]
        theirs = segment.table.field(key)
        if theirs is None:
            raise KeyError(f"{segment.table.path}: {show(key)} was removed or renamed after this view was taken")
        if theirs is not ours and (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
            raise SchemaError(f"{segment.table.path}: {show(key)} was {ours} when this view was taken, and is {theirs}")
        return theirs

    def _check_fits(self, leaf: int, places: Array, rows: Any) -> None:
        """The members of a join each have their own `max_shape`."""
        binding = self._bind()
        for number, which, _ in binding.split(places):
            field = self._current_field(binding.segments[number], leaf)
            sizes = rows.sizes[which] if len(rows) == len(places) else rows.sizes
            Ragged(field, rows.values, sizes).check_fits(field, self.keys[leaf])

    def _attach_and_gather(self, places: Array, arrays: list[Array]) -> None:
        for binding, which in self._attach(places):
            some = places[which]
            parts = arrays if which is EVERY else [np.empty((len(some), *row), dtype) for row, dtype in self._forms]
            binding.plan.gather(some, parts)
            for number, within, slots in binding.split(some) if binding.strided else ():
                for leaf, part in enumerate(parts):
                    if (strided := binding.strided.get((number, leaf))) is not None:
                        rows = strided[slots - binding.segments[number].start]
                        part.reshape(len(some), *rows.shape[1:])[within] = rows
            if which is not EVERY:
                for array, part in zip(arrays, parts, strict=True):
                    _as_rows(array, len(places))[which] = _as_rows(part, len(some))

    def _gather_values(self, heap: int, leaf: int, places: Array, entries: Array) -> Ragged:
        field = self.fields[leaf]
        sizes = np.ascontiguousarray(entries[:, 1:])
        size = field.numpy.itemsize
        asked = sizes.prod(axis=1, dtype=float).sum() * field.fixed_items * size
        if asked > _SUSPICIOUS_BYTES or int(entries.view(np.uint64).max(initial=0)) >> 56:
            self._check_entries(leaf, places, entries)
        counts = element_counts(field, sizes) * size
        starts, ends = entries[:, 0] * size, counts.cumsum()
        values = pool.empty((int(ends[-1]) // size if len(ends) else 0,), field.numpy)
        spans = (places, starts, counts, ends - counts)
        while True:
            try:
                bound = self.binding
                if bound is None or not bound.plan.gather_spans(heap, *spans[:3], values, spans[3]):
                    self._gather_spans(heap, spans, values)
                return Ragged(field, values, sizes)
            except OverflowError:  # either the heap has grown since it was mapped, or this raises
                self._check_entries(leaf, places, entries)
            except IndexError:  # the entries were read, so it is the plan that is out of date
                pass
            self.reset()

    def _gather_spans(self, heap: int, spans: tuple[Array, ...], values: Array) -> None:
        for binding, which in self._attach(spans[0]):
            places, starts, counts, targets = (part[which] for part in spans)
            binding.plan.gather_spans(heap, places, starts, counts, values, targets)

    def _check_entries(self, leaf: int, places: Array, entries: Array) -> None:
        binding = self._bind()
        for number, which, slots in binding.split(places):
            segment = binding.segments[number]
            check_entries(segment.table, segment.key(self.keys[leaf]), slots, entries[which])

    def _write_values(self, key: Key, places: Array, rows: Ragged) -> Array:
        """Store the values, and return the entries that point at them."""
        entries = np.empty((len(places), 1 + rows.sizes.shape[1]), INT64)
        entries[:, 1:] = rows.sizes
        if len(rows) != len(places):
            rows = rows.take(np.zeros(len(places), INT64))
        binding = self._bind()
        for number, which, slots in binding.split(places):
            segment = binding.segments[number]
            part = rows if which is EVERY else rows.take(which)
            entries[which, 0] = segment.table.write_values(segment.key(key), slots, part)
        return entries


def check_entries(table: Table, key: Key, slots: Array, entries: Array) -> Array:
    """The heap of a variable leaf, as it is now. Raises unless these entries lie within it."""
    ends = entries[:, 0] + element_counts(table.schema.fields[key], entries[:, 1:].astype(float))
    heap = table.heap(key)
    if (ends > len(heap)).any():
        heap = table.refresh_heap(key)
    wrong = np.flatnonzero((entries < 0).any(axis=1) | (ends > len(heap)))
    if wrong.size:
        start, *sizes = entries[wrong[0]].tolist()
        raise FormatError(
            f"{table.path}: row {slots[wrong[0]]} of {show(key)} is damaged: it claims sizes {sizes} from value "
            f"{start:,} on, and there are {len(heap):,} values"
        )
    return heap


def _form(field: Field) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of a row of `Table.array`."""
    if field.varying_dims:
        return (1 + len(field.varying_dims),), INT64
    return tuple(size or 0 for size in field.shape), field.numpy


def _as_rows(array: Array, count: int) -> Array:
    return array.reshape(-1).view(np.uint8).reshape(count, array.nbytes // count)
