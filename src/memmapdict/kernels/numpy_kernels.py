"""The C extension again, in NumPy: the same results and errors, on one thread, where there is no compiler."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict import system
from memmapdict.kernels import pool
from memmapdict.kernels.interface import MARKED_BYTES, Presence
from memmapdict.kernels.numpy_inputs import BatchFormat, find_runs, nest, pick, slots_in_runs, steps_around  # noqa: F401
from memmapdict.kernels.reasons import NeedsMapping
from memmapdict.kernels.threads import get_threads, set_threads  # noqa: F401
from memmapdict.kernels.types import Array

_COLD_BATCHES = 4  # batches in a row that read nothing from disk before the data counts as warm again
_WATCHED_ROWS = 8  # smaller batches are not worth watching
_MOST_ADVISED = 256 << 20  # asking for more at once could evict the first pages before they are copied

_Part = tuple[int, Any, Array]  # a segment, where its rows stand in the batch, and their numbers within it
_Ranges = Iterator[tuple[Array, Any]]  # addresses, and their sizes


class _Segment(NamedTuple):
    leaves: tuple[Array, ...]
    values: tuple[Array, ...]
    presence: Presence | None

    def check_present(self, number: int, starts: Array, sizes: Any) -> None:
        """Raise unless these spans of a leaf, or of the values that follow the leaves, are there."""
        array = (*self.leaves, *self.values)[number]
        if self.presence and array.size and (marks := self.presence.marks[number]) is not None:
            starts = starts + array.ctypes.data % MARKED_BYTES
            firsts = starts // MARKED_BYTES
            counts = np.where(sizes, (starts + sizes - 1) // MARKED_BYTES + 1 - firsts, 0)
            if not marks[np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(counts.sum())].all():
                raise NeedsMapping
            _fence()


class _Heat:
    """Whether recent batches waited for the disk, and so whether the next should announce its ranges first."""

    def __init__(self) -> None:
        self.cold = 1  # nothing is known yet, so the first batch assumes the worst

    @contextlib.contextmanager
    def watch(self, ranges: Callable[[], _Ranges]) -> Iterator[None]:
        before = system.blocks_read()
        if self.cold:
            _advise(ranges())
        yield
        waited = system.blocks_read() != before
        self.cold = _COLD_BATCHES if waited else max(self.cold - 1, 0)


def _advise(ranges: _Ranges) -> None:
    budget = _MOST_ADVISED
    for addresses, sizes in ranges:
        order = np.argsort(addresses)
        starts = addresses[order] & -system.PAGE
        ends = np.maximum.accumulate((addresses + sizes)[order])
        breaks = np.flatnonzero(starts[1:] > ends[:-1])
        firsts, lasts = [*starts[:1].tolist(), *starts[breaks + 1].tolist()], [*ends[breaks].tolist(), *ends[-1:]]
        for start, end in zip(firsts, map(int, lasts), strict=True):
            system.want_pages(start, min(end - start, budget))
            budget -= max(end - start, system.PAGE)
            if budget <= 0:
                return


def _count(value: int, name: str) -> int:
    value = operator.index(value)
    if abs(value) > sys.maxsize:
        raise OverflowError(f"{name} is too large: {value}")
    if value < 0:
        raise ValueError(f"{name} cannot be negative: {value}")
    return value


def _array(value: Array) -> Array:
    return np.asarray(value if isinstance(value, np.ndarray | np.generic) else memoryview(value))


def _integers(value: Array, name: str) -> Array:
    array = _array(value)
    if array.dtype != np.int64:
        raise TypeError(f"{name} must be int64")
    if not array.flags.c_contiguous:
        raise ValueError(f"{name} must be C-contiguous")
    return array.reshape(-1)


def _bytes(value: Array, *, writable: bool = False) -> Array:
    array = _array(value)
    if not array.flags.c_contiguous:
        raise ValueError("the array is not C-contiguous")
    if writable and not array.flags.writeable:
        raise ValueError("the array is read-only")
    return array.reshape(-1).view(np.uint8)


def _expect(items: Sequence[Any], count: int, name: str) -> None:
    if len(items) != count:
        raise ValueError(f"expected {count} {name}, got {len(items)}")


class AddressTable:
    """See `interface.AddressTable`."""

    def __init__(self, format: BatchFormat, lengths: Sequence[int], values: int) -> None:
        self._leaves, self._row_bytes = format.leaves, [leaf.nbytes for leaf in format.leaves]
        self._lengths = [_count(length, "a length") for length in lengths]
        self._values = _count(values, "the number of arrays of values")
        self._total = _count(sum(self._lengths), "the total length")
        self._starts = np.cumsum([0, *self._lengths], dtype=np.int64)
        self._segments: dict[int, _Segment] = {}
        self._heat = [_Heat() for _ in range(self._values + 1)]  # the last is the leaves'

    def attach(
        self, segment: int, leaves: Sequence[Array], values: Sequence[Array], presence: Presence | None = None
    ) -> None:
        segment = operator.index(segment)
        if not 0 <= segment < len(self._lengths):
            raise IndexError(f"segment {segment} is out of range for {len(self._lengths)} segments")
        if segment in self._segments:
            return
        _expect(leaves, len(self._row_bytes), "leaves")
        _expect(values, self._values, "arrays of values")
        length = self._lengths[segment]
        arrays = tuple(_array(leaf).view() for leaf in leaves)
        for number, (leaf, size) in enumerate(zip(arrays, self._row_bytes, strict=True)):
            if leaf.itemsize != 1 or leaf.shape != (length, size) or (length and size > 1 and leaf.strides[1] != 1):
                raise ValueError(f"leaf {number} must be uint8 [{length}, {size}] with contiguous rows")
        attached = _Segment(tuple(leaf.view(np.uint8) for leaf in arrays), tuple(map(_bytes, values)), presence)
        self._segments.setdefault(segment, attached)

    def gather(self, slots: Array, outs: Sequence[Any] | None = None, tensors: bool = False, /) -> list[Any]:
        rows = _integers(slots, "slots")
        _expect(outs := [None] * len(self._leaves) if outs is None else outs, len(self._leaves), "arrays")
        outs = [
            pool.empty(slots.shape + leaf.shape, leaf.dtype) if out is None else out
            for out, leaf in zip(outs, self._leaves, strict=True)
        ]
        tables = self._tables(len(rows), outs, gathering=True)
        parts = self._split(rows)
        evictions = self._evictions(parts)
        self._check_rows(parts)
        with self._watch(rows, parts):
            for segment, where, local in parts:
                for leaf, table in zip(self._segments[segment].leaves, tables, strict=True):
                    if len(parts) == 1 and leaf.flags.c_contiguous:  # `take` would copy all of any other leaf first
                        leaf.take(local, axis=0, out=table, mode="clip")
                    else:
                        table[where] = leaf[local]
        if self._evictions(parts) != evictions:
            raise NeedsMapping
        return outs

    def scatter(self, slots: Array, values: Sequence[Any], /) -> None:
        rows = _integers(slots, "slots")
        tables = self._tables(len(rows), values, gathering=False)
        parts = self._split(rows)
        if not all(leaf.flags.writeable for segment, _, _ in parts for leaf in self._segments[segment].leaves):
            raise ValueError("a leaf is read-only")
        with self._watch(rows, parts):
            for segment, where, local in parts:
                for leaf, table in zip(self._segments[segment].leaves, tables, strict=True):
                    leaf[local] = table if len(table) == 1 else table[where]

    def gather_spans(self, values: int, slots: Array, starts: Array, sizes: Array, out: Array, places: Array) -> None:
        values = operator.index(values)
        if not 0 <= values < self._values:
            raise IndexError(f"array {values} is out of range for {self._values} arrays of values")
        rows = _integers(slots, "slots")
        starts, sizes = _integers(starts, "starts").copy(), _integers(sizes, "sizes").copy()
        places = _integers(places, "places").copy()
        target = _bytes(out, writable=True)
        if not len(rows) == len(starts) == len(sizes) == len(places):
            raise ValueError("slots, starts, sizes and places must be equally long")
        parts = self._split(rows)
        sources = [(self._segments[segment].values[values], where) for segment, where, _ in parts]
        for source, where in sources:
            if _outside(starts[where], sizes[where], len(source)):
                raise OverflowError("a span lies outside its values")
        if _outside(places, sizes, len(target)):
            raise ValueError("a span lies outside the output")
        evictions = self._evictions(parts)
        for segment, where, _ in parts if evictions else ():
            self._segments[segment].check_present(len(self._leaves) + values, starts[where], sizes[where])
        owners = np.empty(len(rows), np.intp)
        for number, (_, where) in enumerate(sources):
            owners[where] = number
        with self._heat[values].watch(lambda: ((s.ctypes.data + starts[w], sizes[w]) for s, w in sources)):
            for owner, start, size, place in np.stack([owners, starts, sizes, places], axis=1).tolist():
                target[place : place + size] = sources[owner][0][start : start + size]
        if self._evictions(parts) != evictions:
            raise NeedsMapping

    def prefetch(self, slots: Array, /) -> None:
        rows = _integers(slots, "slots")
        parts = self._split(rows)
        self._check_rows(parts)
        if self._heat[-1].cold:
            with self._watch(rows, parts):
                pass

    def _evictions(self, parts: list[_Part]) -> list[int]:
        return [load(own.evictions, 0) for segment, _, _ in parts if (own := self._segments[segment].presence)]

    def _check_rows(self, parts: list[_Part]) -> None:
        for number, _, local in parts:
            segment = self._segments[number]
            for at, leaf in enumerate(segment.leaves if segment.presence else ()):
                segment.check_present(at, local * leaf.strides[0], leaf.shape[1])

    def _tables(self, count: int, arrays: Sequence[Array], *, gathering: bool) -> list[Array]:
        _expect(arrays, len(self._row_bytes), "arrays")
        tables = []
        for array, size in zip(arrays, self._row_bytes, strict=True):
            flat = _bytes(array, writable=gathering)
            if len(flat) == count * size:
                tables.append(flat.reshape(count, size))
            elif len(flat) == size and not gathering:
                tables.append(flat.reshape(1, size))
            else:
                raise ValueError(f"an array has {len(flat)} bytes, not {count} rows of {size}")
        return tables

    def _split(self, rows: Array) -> list[_Part]:
        """The rows by segment, each segment's in their given order."""
        if not len(rows):
            return []
        rows = rows.copy()  # what was checked is what is used, whatever other threads do to the caller's array
        lowest = rows.min()
        if lowest < -self._total or rows.max() >= self._total:
            bad = rows[(rows < -self._total) | (rows >= self._total)][0]
            raise IndexError(f"index {bad} is out of range for {self._total} rows")
        if lowest < 0:
            rows[rows < 0] += self._total
        parts: list[_Part] = [(0, slice(None), rows)]
        if len(self._lengths) > 1:
            owners = np.searchsorted(self._starts, rows, side="right") - 1
            rows -= self._starts[owners]
            order = np.argsort(owners, kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
            parts = [(int(owners[where[0]]), where, rows[where]) for where in groups]
        if not all(segment in self._segments for segment, _, _ in parts):
            raise NeedsMapping
        return parts

    def _watch(self, rows: Array, parts: list[_Part]) -> contextlib.AbstractContextManager[None]:
        def ranges() -> _Ranges:
            for segment, _, local in parts:
                for leaf in self._segments[segment].leaves:
                    if leaf.size:
                        yield leaf.ctypes.data + local * leaf.strides[0], leaf.shape[1]

        if len(rows) < _WATCHED_ROWS or (int(rows[-1]) - int(rows[0]) == len(rows) - 1 and (np.diff(rows) == 1).all()):
            return contextlib.nullcontext()  # a sequential batch is left to the kernel's read-ahead
        return self._heat[-1].watch(ranges)


def _outside(starts: Array, sizes: Array, limit: int) -> bool:
    return bool(((starts < 0) | (sizes < 0) | (starts > limit - sizes)).any())


def lay_out(rows: Array, with_starts: bool, items: int, item_bytes: int, /) -> tuple[Any, ...]:
    """The parts of a `batch.ragged.Layout`, from each row's sizes, which may follow its start.

    A row has `items` elements for each of the product of its sizes. What an int64 cannot hold is an `OverflowError`.
    """
    sizes = rows[:, int(with_starts) :]
    starts = rows[:, 0] if with_starts else sizes[:0, 0]
    total = sizes.prod(axis=1, dtype=float).sum() * items
    if rows.min(initial=0) < 0 or max(total, int(starts.max(initial=0))) * item_bytes >= 2**63:
        raise OverflowError("a start or a size is negative or too large")
    counts, lengths = sizes.prod(axis=1) * (items * item_bytes), sizes[:, 0]
    places, offsets = counts.cumsum() - counts, np.concatenate([[0], lengths.cumsum()])
    shortest, longest = (int(lengths.min()), int(lengths.max())) if len(rows) else (0, 0)
    return starts * item_bytes if with_starts else places, counts, places, offsets, int(counts.sum()), shortest, longest


def copy_spans(source: Array, starts: Array, sizes: Array, out: Array, places: Array, /) -> None:
    """For each i in order, copy `sizes[i]` bytes from `starts[i]` in `source` to `places[i]` in `out`."""
    source, out = _bytes(source), _bytes(out, writable=True)
    if _outside(starts, sizes, len(source)) or _outside(places, sizes, len(out)):
        raise ValueError("a span lies outside its array")
    for start, size, place in zip(starts.tolist(), sizes.tolist(), places.tolist(), strict=True):
        out[place : place + size] = source[start : start + size]


def _fence() -> None:
    """Python has no fence, but neither loads nor stores pass a release that is followed by an acquire."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def _counter(counters: Any, slot: int, *, writable: bool) -> Array:
    slot = operator.index(slot)
    flat = _bytes(counters, writable=writable)
    if len(flat) % 8 or not flat.view(np.uint64).flags.aligned:
        raise ValueError("counters must be whole uint64s, aligned to 8 bytes")
    if not 0 <= slot < len(flat) // 8:
        raise IndexError(f"slot {slot} is out of range for {len(flat) // 8} counters")
    return flat.view(np.uint64)[slot : slot + 1]


def load(counters: Any, slot: int) -> int:
    """Read one uint64 of a shared buffer, after all earlier reads and before all later ones."""
    counter = _counter(counters, slot, writable=False)
    _fence()
    value = counter.item()
    _fence()
    return value


def store(counters: Any, slot: int, value: int) -> None:
    """Write one uint64 of a shared buffer, after all earlier writes and before all later ones."""
    value = operator.index(value)
    if not 0 <= value < 1 << 64:
        raise OverflowError(f"{value} does not fit in a uint64")
    counter = _counter(counters, slot, writable=True)
    _fence()
    counter[0] = value
    _fence()
