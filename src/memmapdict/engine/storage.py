"""How a leaf's rows are stored. That is apart from whether their shape varies, which is `Field.varying_dims`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from memmapdict import kernels
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Layout, Ragged, element_counts
from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES
from memmapdict.kernels import pool
from memmapdict.kernels.types import INT64, Array, RowType, Shape, row_type
from memmapdict.lazy import lazy
from memmapdict.schema import Field

#: Entries that ask for more bytes than this are checked against their values before the memory is allocated.
_SUSPICIOUS_BYTES = 1 << 28
#: In a ring, so many bytes at the start of a packed leaf's values are the writers' own: see disk/heap.py.
HEAP_START = 16
_BYTE = np.dtype(np.uint8)


class Fixed:
    """Each slot of one array is a row, as it is."""

    #: The arrays of a leaf, each of which is a file in a store.
    files: tuple[str, ...] = ("rows",)

    def __init__(self, field: Field) -> None:
        self.field = field

    @lazy
    def slot_shape(self) -> Shape:
        return tuple(size or 0 for size in self.field.shape)

    @lazy
    def slot_type(self) -> RowType:
        return row_type(self.field.numpy, self.slot_shape)


class Spans(Fixed):
    """Each slot is an entry, int64 `(start, *sizes)`, for a span of a second, flat array of values."""

    files = ("entries", "values")

    @lazy
    def slot_shape(self) -> Shape:
        return (1 + len(self.field.varying_dims),)

    @lazy
    def slot_type(self) -> RowType:
        return row_type(INT64, self.slot_shape)

    @property
    def values_dtype(self) -> str:
        return self.field.dtype

    def sizes(self, entries: Array) -> Array:
        """Those of the dims that vary."""
        return entries[:, 1:]

    def counts(self, entries: Array) -> Array:
        """How many values each entry points to."""
        return element_counts(self.field, entries[:, 1:])

    def write(self, rows: Ragged, count: int, write: Callable[[Ragged], Array]) -> Array:
        """The entries of `count` rows. `write` stores their values, and returns where each row starts."""
        if len(rows) != count:
            rows = rows.take(np.zeros(count, INT64))
        return np.column_stack([write(rows), rows.sizes])

    def read(self, entries: Array, copy: Callable[..., None], check: Callable[[], None]) -> Ragged:
        """The rows of these entries. `copy(starts, sizes, out, places)` counts bytes; `check` finds bad entries."""
        field, size = self.field, self.field.numpy.itemsize
        layout = _lay_out(entries, field.fixed_items, size, check)
        rows = Ragged(field, pool.empty((layout.nbytes // size,), field.numpy), entries[:, 1:].copy())
        rows.layout = layout
        copy(layout.starts, layout.counts, rows.values, layout.places)
        return rows

    def write_in_slots(self, values: Array, slots: Array, rows: Ragged) -> Array:
        """Put rows in the values that these slots of a ring own, and return where each starts."""
        starts = slots * values_per_slot(self.field)
        kernels.copy_spans(rows.values, rows.layout.places, rows.layout.counts, values, starts * values.itemsize)
        return starts


class Packed(Spans):
    """Spans of bytes, each a row as its codec left it. compression/rows.py describes the entries."""

    values_dtype = "uint8"

    @lazy
    def slot_shape(self) -> Shape:
        return (SIZES + len(self.field.varying_dims),)

    def sizes(self, entries: Array) -> Array:
        return entries[:, SIZES:]

    def counts(self, entries: Array) -> Array:
        return entries[:, BYTES]

    def read(self, entries: Array, copy: Callable[..., None], check: Callable[[], None]) -> Encoded:
        layout = _lay_out(entries[:, :CHECKSUM].copy(), 1, 1, check)
        rows = Encoded.of(self.field, pool.empty((layout.nbytes,), _BYTE), entries)
        copy(layout.starts, layout.counts, rows.values, layout.places)
        return rows


class Placed(NamedTuple):
    """A column of a packed leaf whose bytes are among its values already."""

    entries: Array


def _lay_out(entries: Array, items: int, item_bytes: int, check: Callable[[], None]) -> Layout:
    try:
        layout = Layout(*kernels.lay_out(entries, True, items, item_bytes))
    except OverflowError:
        check()
        raise
    if layout.nbytes > _SUSPICIOUS_BYTES:
        check()
    return layout


def values_per_slot(field: Field) -> int:
    """How many values each slot of a variable leaf with no codec owns in a ring."""
    return math.prod(field.max_shape or ())


def values_in_ring(field: Field, capacity: int) -> int:
    """How many values a leaf has in a new ring. A packed leaf gets more as it needs them."""
    return HEAP_START if field.codec else capacity * values_per_slot(field)


@functools.lru_cache(4096)
def storage_of(field: Field) -> Fixed:
    return Packed(field) if field.codec else Spans(field) if field.varying_dims else Fixed(field)


def spans_of(field: Field) -> Spans:
    """`storage_of` a field that is known to have values."""
    return storage_of(field)  # type: ignore[return-value]
