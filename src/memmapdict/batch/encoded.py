"""Rows of a leaf with a codec, compressed, in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from memmapdict import kernels
from memmapdict.batch.ragged import Layout, Ragged
from memmapdict.compression.rows import BYTES, SIZES
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy
from memmapdict.schema import Field, Key


class Encoded(Ragged):
    """Its values are the rows' bytes, and its `sizes` are their entries without the starts."""

    @classmethod
    def of(cls, field: Field, data: Array, entries: Array) -> Encoded:
        rows = cls(field, data, entries[:, BYTES:])
        rows.entries = entries
        return rows

    @lazy
    def entries(self) -> Array:
        """As compression/rows.py describes them. The starts are of no account."""
        return np.column_stack([self.layout.places, self.sizes])

    @lazy
    def layout(self) -> Layout:
        return Layout(*kernels.lay_out(np.ascontiguousarray(self.sizes[:, :1], INT64), False, 1, 1))

    def counts(self) -> Array:
        return self.sizes[:, 0]

    def check_fits(self, field: Field, key: Key) -> None:
        Ragged(field, self.values, self.sizes[:, SIZES - BYTES :]).check_fits(field, key)

    def rows(self) -> list[Array]:
        return np.split(self.values, self.layout.places[1:]) if len(self) else []


def elements_of(field: Field, column: Any, count: int) -> tuple[Any, Array]:
    """What `Coder.encode` takes, from a column that has `count` rows, or the one that they all get."""
    if isinstance(column, Ragged):
        return column.values, column.sizes
    size = len(column) if type(column) is bytes else column.nbytes
    return column, np.empty((1 if size == field.fixed_items * field._itemsize else count, 0), INT64)
