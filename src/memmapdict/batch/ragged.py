"""Rows of a variable-length leaf, in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from memmapdict import kernels
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show


def element_counts(field: Field, sizes: Array) -> Array:
    """The number of elements in each row, from the sizes of its varying dims. It may be a view of `sizes`."""
    counts = sizes[:, 0] if sizes.shape[1] == 1 else sizes.prod(axis=1)
    return counts if field.fixed_items == 1 else counts * field.fixed_items


def row_shape(field: Field, sizes: list[int]) -> tuple[int, ...]:
    """The shape of one row, from the sizes of its varying dims."""
    if field.varying_dims == (0,):
        return (*sizes, *field.stored_shape[1:])  # type: ignore[arg-type]
    varying = iter(sizes)
    return tuple(next(varying) if size is None else size for size in field.stored_shape)


class Layout(NamedTuple):
    """Rows end to end, as `kernels.lay_out` finds them."""

    #: In bytes: where each row comes from, its size, and where it goes.
    starts: Array
    counts: Array
    places: Array
    #: Along the first dim that varies: where each row starts, and then where the last one ends.
    offsets: Array
    nbytes: int
    #: The least and the greatest size of that dim.
    shortest: int
    longest: int


@dataclass
class Ragged:
    """The rows' elements end to end, and int64 `[rows, varying dims]` sizes."""

    field: Field
    values: Array
    sizes: Array
    #: For a `ListField`, these are its items: how many of them each row of the batch has, or that all have.
    lists: Array | int | None = None
    #: For JSON that was read from a table: names the row that has these bytes, should they prove to be damaged.
    origin: Callable[[bytes], str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "origin": None}

    def __len__(self) -> int:
        return len(self.sizes)

    @lazy
    def layout(self) -> Layout:
        sizes = np.ascontiguousarray(self.sizes, INT64)
        return Layout(*kernels.lay_out(sizes, False, self.field.fixed_items, self.values.itemsize))

    def counts(self) -> Array:
        return element_counts(self.field, self.sizes)

    def check_fits(self, field: Field, key: Key) -> None:
        """Raise if a row is larger than the field's `max_shape`."""
        if field.max_shape is not None:
            over = np.flatnonzero((self.sizes > [field.max_shape[dim] for dim in field.varying_dims]).any(axis=1))
            if over.size:
                shape = list(row_shape(field, self.sizes[over[0]].tolist()))
                raise SchemaError(f"{show(key)}: a row of shape {shape} is past its max_shape, {list(field.max_shape)}")

    def rows(self) -> list[Array]:
        """Each row, as a view of `values`."""
        rows, start = [], 0
        for stop, sizes in zip(self.counts().cumsum().tolist(), self.sizes.tolist(), strict=True):
            rows.append(self.values[start:stop].reshape(row_shape(self.field, sizes)))
            start = stop
        return rows

    @lazy
    def _bounds(self) -> Array:
        """Where each row starts in `values`, and where the last one ends."""
        return np.concatenate([[0], self.counts().cumsum()])

    def take(self, chosen: Array) -> Self:
        """A copy of the rows at these positions."""
        starts, size = self._bounds[chosen], self.values.itemsize
        counts = self._bounds[chosen + 1] - starts
        values = np.empty(int(counts.sum()), self.values.dtype)
        kernels.copy_spans(self.values, starts * size, counts * size, values, (counts.cumsum() - counts) * size)
        return type(self)(self.field, values, self.sizes[chosen], None, self.origin)

    def spread(self, present: Array) -> Ragged:
        """These rows where a flat mask is true, and empty ones elsewhere."""
        sizes = np.zeros((len(present), self.sizes.shape[1]), INT64)
        sizes[present] = self.sizes
        return Ragged(self.field, self.values, sizes, None, self.origin)

    def emptied(self, mask: Array) -> Ragged:
        """A copy in which the rows are empty where a mask is true."""
        kept = ~mask.ravel()
        return self.take(np.flatnonzero(kept)).spread(kept)

    def in_lists(self, lengths: Array | int | None) -> Ragged:
        return Ragged(self.field, self.values, self.sizes, lengths, self.origin)

    def listed(self, items: list[Any]) -> list[Any]:
        """From something for each of these rows, something for each row of the batch."""
        if self.lists is None:
            return items
        even = isinstance(self.lists, int)
        stops = range(self.lists, len(items) + 1, self.lists) if even else np.cumsum(self.lists).tolist()
        return [items[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]

    def blocks(self, count: int, most_rows: int, most_bytes: int) -> Iterator[tuple[slice, Ragged]]:
        """As the value of `count` rows, in parts of bounded size: which of those rows, and their value."""
        most, first = most_bytes // self.values.itemsize, 0
        while first < count:
            stop = min(first + most_rows, count)
            if len(self) == count:
                fitting = int(self._bounds.searchsorted(self._bounds[first] + most, side="right")) - 1
                stop = max(min(stop, fitting), first + 1)
                values = self.values[self._bounds[first] : self._bounds[stop]]
                part = type(self)(self.field, values, self.sizes[first:stop])
            else:
                stop, part = min(stop, first + max(most // max(len(self.values), 1), 1)), self
            yield slice(first, stop), part
            first = stop

    def padded_shape(self) -> tuple[int, ...]:
        """The smallest row shape that holds every row."""
        one = len(self.field.varying_dims) == 1
        return row_shape(self.field, [self.layout.longest] if one else self.sizes.max(axis=0, initial=0).tolist())


#: The rows of one leaf of a batch.
Column = Array | Ragged
