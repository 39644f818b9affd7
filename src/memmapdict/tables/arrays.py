"""Arrow's arrays of numbers, text and lists, as NumPy's. Nothing here loops over rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from memmapdict.batch.ragged import Ragged
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field
from memmapdict.tables.arrow_types import bare, is_list, time_ints
from memmapdict.tables.library import pa, pc

#: The size of a dim that a row says nothing of: the row is null, or an outer dim is empty.
UNKNOWN = -1


class Unnested(NamedTuple):
    """Rows that are arrays."""

    #: The elements of the rows that are not null, end to end, as an array of Arrow's.
    values: Any
    #: int64 `[rows, dims]`.
    shapes: Array
    #: Which rows are null, if any is.
    nulls: Array | None


class NoArray(ValueError):
    """A row has nulls inside it, or lists that differ in length."""


def nulls_of(array: Any) -> Array:
    return np.asarray(array.is_null().to_numpy(zero_copy_only=False))


def lengths_of(lists: Any) -> Array:
    """0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy(), INT64)


def unnested(array: Any, kind: Any) -> Unnested:
    """Values of the plain type `kind`, or lists of them at any depth. Raises `NoArray`."""
    array = bare(array, kind)
    nulls = nulls_of(array) if array.null_count else None
    #: How many lists of the depth at hand each row has.
    counts = np.ones(len(array), INT64)
    dims: list[Array] = []
    while is_list(kind):
        lengths = lengths_of(array)
        if dims:
            sizes, has = np.full(len(counts), UNKNOWN, INT64), counts > 0
            sizes[has] = lengths[(counts.cumsum() - counts)[has]]
            if not np.array_equal(np.repeat(sizes, counts), lengths):
                raise NoArray("has a row of lists that differ in length")
        else:
            sizes = lengths if nulls is None else np.where(nulls, UNKNOWN, lengths)
        dims.append(sizes)
        counts, kind = counts * sizes.clip(0), kind.value_type
        if (array := bare(array.flatten(), kind)).null_count:
            raise NoArray("has a null inside a list")
    shapes = np.column_stack(dims) if dims else np.empty((len(array), 0), INT64)
    return Unnested(array.drop_null() if array.null_count else array, shapes, nulls)


def numbers_of(values: Any) -> Array:
    """Of numbers, bools or times that have no nulls. It may be read-only."""
    if pa.types.is_temporal(values.type):
        values = values.view(time_ints(values.type))
    return np.asarray(values.to_numpy(zero_copy_only=False))


def rows_of(field: Field, values: Array, shapes: Array, nulls: Array | None, fill: float = 0) -> Ragged:
    """`values` are those of the rows that are not null. A null row is `fill`, or empty if the shape varies."""
    if nulls is not None and not field.varying_dims:
        filled = np.full((len(nulls), field.fixed_items), np.nan if values.dtype.kind == "f" else fill, values.dtype)
        filled[~nulls] = values.reshape(len(nulls) - np.count_nonzero(nulls), field.fixed_items)
        values = filled.reshape(-1)
    return Ragged(field, values, shapes[:, field.varying_dims].clip(0))


def text_rows(field: Field, array: Any) -> Ragged:
    """Of strings or bytes. A null is an empty row."""
    array = array.cast(pa.large_binary())
    array = array.fill_null(b"") if array.null_count else array
    if not len(array):
        return Ragged(field, np.empty(0, np.uint8), np.empty((0, 1), INT64))
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, INT64, len(array) + 1, array.offset * 8)
    return Ragged(field, np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], np.diff(bounds)[:, None])
