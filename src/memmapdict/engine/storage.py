"""How a leaf's rows are stored. That is apart from whether their shape varies, which is `Field.varying_dims`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from memmapdict import kernels
from memmapdict.batch.ragged import Layout, Ragged
from memmapdict.kernels import pool
from memmapdict.kernels.types import INT64, Array, RowType, Shape, row_type
from memmapdict.lazy import lazy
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

    @lazy
    def slot_type(self) -> RowType:
        return row_type(self.field.numpy, self.slot_shape)


class Spans(Fixed):
    """Each slot is an entry, int64 `(start, *sizes)`, for a span of a second, flat array of values."""

    files = ("entries", "values")

    @property
    def slot_shape(self) -> Shape:
        return (1 + len(self.field.varying_dims),)

    @lazy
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
        try:
            layout = Layout(*kernels.lay_out(entries, True, field.fixed_items, size))
        except OverflowError:
            check()
            raise
        if layout.nbytes > _SUSPICIOUS_BYTES:
            check()
        rows = Ragged(field, pool.empty((layout.nbytes // size,), field.numpy), entries[:, 1:].copy())
        rows.layout = layout
        copy(layout.starts, layout.counts, rows.values, layout.places)
        return rows

    def write_in_slots(self, values: Array, slots: Array, rows: Ragged) -> Array:
        """Put rows in the values that these slots of a ring own, and return where each starts."""
        starts = slots * values_per_slot(self.field)
        kernels.copy_spans(rows.values, rows.layout.places, rows.layout.counts, values, starts * values.itemsize)
        return starts


def values_per_slot(field: Field) -> int:
    """How many values each slot of a variable leaf owns in a ring."""
    return math.prod(field.max_shape or ())


@functools.lru_cache(4096)
def storage_of(field: Field) -> Fixed:
    return Spans(field) if field.varying_dims else Fixed(field)
