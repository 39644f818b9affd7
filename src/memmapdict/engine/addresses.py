"""The kernels' address table for some leaves, with the segments that it was made for."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict import kernels
from memmapdict.engine.cached import Cache, Wanted, rows_wanted
from memmapdict.engine.runs import Runs
from memmapdict.engine.source import LeafLocation, Segment, Table
from memmapdict.engine.storage import Spans
from memmapdict.kernels.interface import BatchFormat
from memmapdict.kernels.reasons import NeedsMapping
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy
from memmapdict.schema.keys import Key

#: Stands for all of some slots.
EVERY = slice(None)


class Addresses:
    """It is dropped whole and never changed back, so that a thread in mid-copy keeps its memory.

    Its slots are joined ones: they run through one segment after another.
    """

    def __init__(self, segments: Sequence[Segment], key: Key, format: BatchFormat, values: int) -> None:
        """`key` is that of any one of the leaves."""
        lengths = [segment.length for segment in segments]
        self.segments, self.runs, self._key = segments, Runs(lengths), key
        self.version = Table.version
        self.table = kernels.AddressTable(format, lengths, values)
        #: The table, in a list, if there is just one segment.
        self.lone_table = [segments[0].table] if len(segments) == 1 else []
        #: The leaves and the values of each segment that is attached.
        self.arrays: dict[int, tuple[list[Array], list[Array]]] = {}
        self._fetches = any(segment.table.fetch for segment in segments)
        #: Whether some rows lie in a cache. If the kernel finds one missing, all are copied by segment.
        self.cached = any(segment.table.cache for segment in segments)
        #: Whether some rows are copied by their table, or by NumPy: a transposed tensor's are not contiguous.
        self._by_segment = any(segment.table.copy_spans for segment in segments)
        #: Whether a gather is the kernel's and no more.
        self.plain = not (self._fetches or self._by_segment)
        #: The last answer of `RowMap.locate`, while it holds.
        self.located: LeafLocation | None = None

    def attach(self, number: int, leaves: list[Array], values: list[Array]) -> None:
        if all(leaf[:1].flags.c_contiguous for leaf in leaves):
            cache = self.segments[number].table.cache
            presence = cache.presence([*leaves, *values]) if cache else None
            self.table.attach(number, [as_rows(leaf, len(leaf)) for leaf in leaves], values, presence)
        else:
            self._by_segment, self.plain = True, False
        self.arrays[number] = leaves, values

    def split(self, slots: Array) -> Iterator[tuple[int, Any, Array]]:
        """For each segment that flat `slots` touch: its number, which of them lie in it, and their positions there."""
        return iter([(0, EVERY, slots)]) if len(self.segments) == 1 else self.runs.split(slots)

    def touched(self, slots: Array) -> list[int]:
        return [0] if len(self.segments) == 1 else np.unique(self.runs.find(slots)[0]).tolist()

    def fetch(self, slots: Array) -> None:
        for table, leaves, _, _, positions in self._parts(slots) if self._fetches else ():
            if table.fetch:
                table.fetch(leaves, positions, 1)

    def gather(self, slots: Array, outs: Sequence[Array]) -> None:
        """`AddressTable.gather` of flat slots, with the steps that some table asks for."""
        self.fetch(slots)
        if not self._by_segment:
            with contextlib.suppress(NeedsMapping):
                self.table.gather(slots, outs)
                return
        cached: list[tuple[Table, Wanted]] = []
        for table, leaves, _, which, positions in self._parts(slots):
            for leaf, out in zip(leaves, outs, strict=True):
                if table.cache and table.cache.holds(leaf):
                    cached.append((table, rows_wanted(leaf, positions, out, np.arange(len(slots))[which])))
                elif table.copy_spans and leaf[:1].flags.c_contiguous:
                    size, places = leaf[:1].nbytes, np.arange(len(slots))[which]
                    table.copy_spans(leaf, positions * leaf.strides[0], np.full_like(places, size), out, places * size)
                else:
                    out.reshape(len(slots), *leaf.shape[1:])[which] = leaf[positions]
        _copy_from_caches(cached)

    def gather_spans(self, at: int, slots: Array, starts: Array, sizes: Array, out: Array, places: Array) -> None:
        """`AddressTable.gather_spans`, likewise."""
        for table, _, values, which, _ in () if self.plain else self._parts(slots):
            if (starts[which] > len(values[at]) - sizes[which]).any():
                raise OverflowError("a span lies outside its values")
            if table.fetch:
                table.fetch(values[at : at + 1], starts[which], sizes[which])
        if not self._by_segment:
            with contextlib.suppress(NeedsMapping):
                return self.table.gather_spans(at, slots, starts, sizes, out, places)
        cached: list[tuple[Table, Wanted]] = []
        for table, _, values, which, _ in self._parts(slots):
            spans = values[at], starts[which], sizes[which], out, places[which]
            if table.cache and table.cache.holds(values[at]):
                cached.append((table, Wanted(*spans)))
            else:
                (table.copy_spans or kernels.copy_spans)(*spans)
        _copy_from_caches(cached)

    def wanted(self, slots: Array, storages: Mapping[int, Spans] | None) -> Iterator[tuple[Cache, Wanted]]:
        """The parts of caches that these slots lie in; given the leaves that have values, those that they point to.

        An entry may be missing, and read as zeros, so the latter is only a guess.
        """
        for table, leaves, values, _, positions in self._parts(slots):
            if table.cache and storages is None:
                yield from ((table.cache, rows_wanted(leaf, positions)) for leaf in leaves)
            elif table.cache and storages:
                for (leaf, storage), own in zip(storages.items(), values, strict=True):
                    entries, size = leaves[leaf][positions], 1 if storage.field.codec else storage.field.numpy.itemsize
                    starts = (entries[:, 0] * size).clip(0, len(own))
                    yield table.cache, Wanted(own, starts, (storage.counts(entries) * size).clip(0, len(own) - starts))

    def unaliased(self, slots: Array) -> Array:
        """The same rows, with one slot for each, so that the kernels see repeats in a store joined with itself."""
        if self._leaf_numbers is None:
            return slots
        owners, positions, _ = self.runs.find(slots)
        starts = np.array([segment.start for segment in self.segments], INT64)
        rows = (positions + starts[owners]) * len(self.segments) + self._leaf_numbers[owners]
        _, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
        return slots[firsts][inverse]

    @lazy
    def _leaf_numbers(self) -> Array | None:
        """For each segment, a number for the leaf that it lies in. None if no two share a leaf."""
        known: dict[object, int] = {}
        numbers = [known.setdefault((part.table.file_id, part.key(self._key)), len(known)) for part in self.segments]
        return None if len(known) == len(numbers) else np.array(numbers, INT64)

    def _parts(self, slots: Array) -> Iterator[tuple[Table, list[Array], list[Array], Any, Array]]:
        for number, which, positions in self.split(slots) if len(slots) else ():
            if number not in self.arrays:
                raise NeedsMapping
            yield self.segments[number].table, *self.arrays[number], which, positions


def _copy_from_caches(cached: list[tuple[Table, Wanted]]) -> None:
    """All that lies in one cache is fetched at once."""
    for cache in {table.cache for table, _ in cached if table.cache}:
        own = [(table, wanted) for table, wanted in cached if table.cache is cache]
        cache.copy([wanted for _, wanted in own])
        for table in {table for table, wanted in own if cache.is_outdated(wanted.array)}:
            table.unmap()


def as_rows(column: Array | bytes, count: int) -> Array:
    """The bytes of `count` rows, each of which is contiguous, as uint8 `[count, row bytes]`."""
    array = np.frombuffer(column, np.uint8) if isinstance(column, bytes) else column
    return array.reshape(count, array.size // count if count else math.prod(array.shape[1:])).view(np.uint8)
