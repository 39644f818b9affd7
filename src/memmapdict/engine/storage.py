"""How a leaf's rows are stored. That is apart from whether their shape varies, which is `Field.varying_dims`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from memmapdict import kernels
from memmapdict.batch.ragged import Ragged, element_counts
from memmapdict.kernels import pool
from memmapdict.kernels.types import INT64, Array, RowType, Shape, row_type
from memmapdict.schema import Field

#: Entries that ask for more bytes than this are checked against their values before the memory is allocated.
_SUSPICIOUS_BYTES = 1 << 28


class Fixed:
    """Each slot of one array is a row, as it is. There is nothing to encode or decode."""

    #: The arrays of a leaf, each of which is a file in a store.
    files: tuple[str, ...] = ("rows",)

    def __init__(self, field: Field) -> None:
        self.field = field

    @property
    def slot_shape(self) -> Shape:
        return tuple(size or 0 for size in self.field.shape)

    @property
    def slot_type(self) -> RowType:
        return row_type(self.field.numpy, self.slot_shape)


class Spans(Fixed):
    """Each slot is an entry, int64 `(start, *sizes)`, for a span of a second, flat array of values."""

    files = ("entries", "values")

    @property
    def slot_shape(self) -> Shape:
        return (1 + len(self.field.varying_dims),)

    @property
    def slot_type(self) -> RowType:
        return row_type(INT64, self.slot_shape)

    def encode(self, rows: Ragged, count: int, write: Callable[[Ragged], Array]) -> Array:
        """The entries of `count` rows. `write` stores their values, and returns where each row starts."""
        if len(rows) != count:
            rows = rows.take(np.zeros(count, INT64))
        return np.column_stack([write(rows), rows.sizes])

    def decode(self, entries: Array, copy: Callable[..., None], check: Callable[[], None]) -> Ragged:
        """The rows of these entries. `copy(starts, sizes, out, places)` counts bytes; `check` finds bad entries."""
        field, size = self.field, self.field.numpy.itemsize
        sizes, largest = entries[:, 1:].copy(), int(entries.view(np.uint64).max(initial=0))
        counts = element_counts(field, sizes) * size
        ends = counts.cumsum()
        total = int(ends[-1]) if len(ends) else 0
        may_overflow = (largest ** sizes.shape[1] * max(field.fixed_items, 1) * size * len(sizes)) >> 63
        if may_overflow or total > _SUSPICIOUS_BYTES:
            check()
        values = pool.empty((total // size,), field.numpy)
        copy(entries[:, 0] * size, counts, values, ends - counts)
        return Ragged(field, values, sizes)

    def write_in_slots(self, values: Array, slots: Array, rows: Ragged) -> Array:
        """Put rows in the values that these slots of a ring own, and return where each starts."""
        starts, counts = slots * values_per_slot(self.field), rows.counts() * values.itemsize
        kernels.copy_spans(rows.values, counts.cumsum() - counts, counts, values, starts * values.itemsize)
        return starts


def values_per_slot(field: Field) -> int:
    """How many values each slot of a variable leaf owns in a ring."""
    return math.prod(field.max_shape or ())


def storage_of(field: Field) -> Fixed:
    return Spans(field) if field.varying_dims else Fixed(field)
