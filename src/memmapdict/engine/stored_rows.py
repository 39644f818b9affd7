"""The rows of a leaf as they are stored: how large they are, and for images the files that they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Ragged
from memmapdict.compression.rows import BYTES
from memmapdict.engine.assembly import Assembled, Assembler
from memmapdict.engine.mixed_rows import MixedRowMap
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.selection import Selection
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key, Schema

_FILE = Field("bytes")


def stored_fields(leaf: LeafPlan) -> list[Field]:
    """The leaf's field; or if the members of a join store it in different ways, those that they have."""
    if leaf.key not in leaf.source.mixed:
        return [leaf.field]
    return [part.table.field(part.key(leaf.key)) or leaf.field for part in leaf.source.segments(leaf.key)]


def stored_sizes(leaf: LeafPlan, numbers: Array) -> Array:
    """The bytes that each of these flat rows takes, without its entry."""
    sizes = np.empty(len(numbers), INT64)
    for row_map, which, slots in _ways(leaf, numbers):
        field = row_map.fields[0]
        if field.codec:
            sizes[which] = row_map.gather(slots, decode=False)[0][:, BYTES]
        else:
            sizes[which] = (row_map.counts(slots) if field.varying_dims else field.fixed_items) * field._itemsize
    return sizes


def encoded_rows(leaf: LeafPlan, numbers: Array) -> Encoded:
    """`LeafPlan.encoded` of flat rows, also where some members are jpeg and others png."""
    if leaf.key not in leaf.source.mixed:
        return leaf.encoded(numbers)
    try:
        parts = [(which, row_map.encoded(slots)) for row_map, which, slots in _ways(leaf, numbers)]
    finally:
        leaf.row_map.slots_of(numbers)  # raises if a row was evicted meanwhile
    entries = np.empty((0, 3 + len(leaf.field.varying_dims)), INT64)
    entries = np.concatenate([entries, *(rows.entries for _, rows in parts)])
    data = np.concatenate([np.empty(0, np.uint8), *(rows.values for _, rows in parts)])
    order = np.concatenate([np.empty(0, INT64), *(which for which, _ in parts)]).argsort()
    return Encoded.of(leaf.field, data, entries).take(order)


class ImageFiles(Assembled):
    """A leaf of images as one of `bytes`, with the same row numbers."""

    title = "encoded images"

    def __init__(self, leaf: LeafPlan) -> None:
        super().__init__(Plan(leaf.source, "numpy"), Schema._of({leaf.key: _FILE}), leaf.source.rows.size)
        self._leaf = leaf

    def assembler(self, fields: Mapping[Key, Field]) -> Assembler:
        return _FileAssembler(self._leaf, fields)

    def write(self, rows: Selection, values: Mapping[Key, Any]) -> None:
        raise PermissionError(
            f"{self.title} are read-only. Assign the bytes to the leaf itself: store[key][row] = data."
        )


class _FileAssembler(Assembler):
    def __init__(self, leaf: LeafPlan, fields: Mapping[Key, Field]) -> None:
        super().__init__(fields)
        self._leaf = leaf

    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        rows = encoded_rows(self._leaf, numbers.ravel())
        return [Ragged(_FILE, rows.values, rows.counts()[:, None].copy())]

    def sources_of(self, numbers: Array) -> Iterator[tuple[Plan, Array]]:
        yield self._leaf, numbers

    def sizes(self, numbers: Array) -> Array:
        return self.counts(numbers)[:, None]

    def counts(self, numbers: Array) -> Array:
        return stored_sizes(self._leaf, numbers)


def _ways(leaf: LeafPlan, numbers: Array) -> Iterable[tuple[Any, Any, Array]]:
    """For each way in which some of these flat rows are stored: its row map, which rows those are, and their slots."""
    row_map: Any = leaf.row_map
    slots = row_map.slots_of(numbers)
    return row_map.split(slots) if isinstance(row_map, MixedRowMap) else [(row_map, slice(None), slots)]
