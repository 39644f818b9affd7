"""The row map of a leaf that is stored in different ways, as in a join of a compressed store and one that is not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.casts import to_numpy
from memmapdict.batch.ragged import Ragged, element_counts
from memmapdict.engine.coded_rows import CodedRowMap, Decodings, decoded, some_rows
from memmapdict.engine.row_map import RowMap
from memmapdict.engine.runs import Runs
from memmapdict.engine.source import Segment, Source, Table
from memmapdict.kernels import pool
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key


class _Alike(Source):
    """Those segments of a source that store a leaf in one way."""

    def __init__(self, segments: list[Segment]) -> None:
        self._segments = segments
        self.evicts_rows = any(segment.table.evicts_rows for segment in segments)

    def segments(self, key: Key) -> Sequence[Segment]:
        return self._segments

    def tables(self) -> Iterable[Table]:
        return (segment.table for segment in self._segments)


class MixedRowMap:
    """Stands in for the `RowMap` of one leaf. It has one for each way, and gives each its share of the slots."""

    coded = True

    def __init__(self, source: Source, fields: Mapping[Key, Field]) -> None:
        ((key, field),) = fields.items()
        self.source, self.keys, self.fields = source, [key], [field]
        segments = source.segments(key)
        self._runs, self._ways = Runs([segment.length for segment in segments]), np.empty(len(segments), INT64)
        #: For each segment, its first slot in the row map of its way.
        self._firsts = np.empty(len(segments), INT64)
        stored = [segment.table.field(segment.key(key)) or field for segment in segments]
        self._row_maps: list[RowMap] = []
        for way, encoding in enumerate(dict.fromkeys(own._encoding for own in stored)):
            alike = [at for at, own in enumerate(stored) if own._encoding == encoding]
            self._ways[alike], self._firsts[alike] = way, Runs([segments[at].length for at in alike]).starts[:-1]
            part = _Alike([segments[at] for at in alike]), {key: replace(field, codec=stored[alike[0]].codec)}
            self._row_maps.append(CodedRowMap(*part) if encoding else RowMap(*part))

    def slots_of(self, numbers: Array) -> Array:
        return self.source.slots_of(self.keys[0], numbers.ravel()).reshape(numbers.shape)

    def gather(self, slots: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        return decoded(self.copy, slots, outs)

    def copy(self, later: Decodings, slots: Array, outs: Sequence[Any] | None) -> list[Any]:
        """As `CodedRowMap.copy`."""
        field = self.fields[0]
        if field.varying_dims:
            return [self._variable_rows(slots)]
        shape: Any = field.shape
        column = pool.empty(slots.shape + shape, field.numpy) if not outs or outs[0] is None else outs[0]
        rows = (column if type(column) is np.ndarray else to_numpy(column, self.keys[0])).reshape(slots.size, *shape)
        for row_map, which, own in self.split(slots):
            if isinstance(row_map, CodedRowMap):
                row_map.copy(later, own, [rows], which * (field.fixed_items * field._itemsize))
            else:
                rows[which] = row_map.gather(own)[0]
        return [column]

    def sizes(self, slots: Array) -> Array:
        sizes = np.empty((slots.size, len(self.fields[0].varying_dims)), INT64)
        for row_map, which, own in self.split(slots):
            sizes[which] = row_map.sizes(own)
        return sizes

    def counts(self, slots: Array) -> Array:
        return element_counts(self.fields[0], self.sizes(slots))

    def prefetch(self, slots: Array) -> None:
        for row_map, _, own in self.split(slots):
            row_map.prefetch(own)

    def prepare(self, slots: Array, columns: Sequence[Any] = ()) -> list[Table]:
        parts = list(self._columns(slots, columns)) or [(self._row_maps[0], slots, [])]
        return [table for row_map, own, part in parts for table in row_map.prepare(own, part)]

    def scatter(self, slots: Array, columns: Sequence[Any]) -> None:
        for row_map, own, part in self._columns(slots, columns):
            row_map.scatter(own, part)

    def locate(self, rows: Any) -> None:
        return None

    def stored(self, slots: Array) -> Iterator[tuple[RowMap, Array]]:
        return ((row_map, own) for row_map, _, own in self.split(slots))

    def split(self, slots: Array) -> Iterator[tuple[RowMap, Array, Array]]:
        """For each way that is touched: its row map, which of the flat slots are its, and its own slots for those."""
        found = self._runs.find(slots.ravel())
        ways, own = self._ways.take(found[0]), found[1] + self._firsts.take(found[0])
        for way, row_map in enumerate(self._row_maps):
            if len(which := (ways == way).nonzero()[0]):
                yield row_map, which, own.take(which)

    def _columns(self, slots: Array, columns: Sequence[Any]) -> Iterator[tuple[RowMap, Array, list[Any]]]:
        for row_map, which, own in self.split(slots):
            yield row_map, own, [some_rows(self.fields[0], column, slots.size, which) for column in columns]

    def _variable_rows(self, slots: Array) -> Ragged:
        field, parts = self.fields[0], list(self.split(slots))
        found = [row_map.gather(own)[0] for row_map, _, own in parts]
        values = np.concatenate([np.empty(0, field.numpy), *(rows.values for rows in found)])
        sizes = np.concatenate([np.empty((0, len(field.varying_dims)), INT64), *(rows.sizes for rows in found)])
        order = np.concatenate([np.empty(0, INT64), *(which for _, which, _ in parts)]).argsort()
        origin = next((rows.origin for rows in found if rows.origin), None)
        return Ragged(field, values, sizes, None, origin).take(order)
