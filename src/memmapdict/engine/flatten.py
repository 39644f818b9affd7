"""Leading row dims as batch dims: `[N]` rows of `[T, D]` as `[N * T]` rows of `[D]`, with nothing copied."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from memmapdict.engine.copier import Copier, check_entries
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Borrower, Segment, Source, Table
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Schema
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show


def unfold(source: Source, keys: Sequence[Key], rows: Selection, dims: int) -> tuple[Source, Selection]:
    """A source whose rows are the slices of these rows along their first `dims` dims, and those slices.

    The slices come in the shape `rows.shape + those dims`, or all in one dim if the first of them varies.
    """
    fields = {key: source.schema.fields[key] for key in keys}
    if not fields:
        raise SchemaError("there are no leaves whose dims could be flattened")
    lead = fields[keys[0]].shape[:dims]
    for key, field in fields.items():
        if len(field.shape) < dims or field.shape[:dims] != lead:
            other = "" if key == keys[0] else f" and {show(keys[0])} is {fields[keys[0]]}"
            raise SchemaError(
                f"flattening needs {dims} leading row dims that all leaves share, but {show(key)} is {field}{other}. "
                "Choose the leaves with select()."
            )
        if None in field.shape[1:]:
            raise SchemaError(f"{show(key)} is {field}: only a first dim that varies can be flattened")
    schema = Schema._of({key: _inner(field, dims) for key, field in fields.items()}, {}, None, source.schema.attrs)
    sizes = tuple(size or 0 for size in lead if size is not None)
    if None in lead:
        tokens = _Tokens(source, schema, rows, dims, math.prod(sizes))
        return tokens, tokens.rows
    return _Unfolded(source, schema, dims, math.prod(sizes)), unfold_rows(rows, sizes)


def unfold_rows(rows: Selection, sizes: Shape) -> Selection:
    """What these rows become when leading row dims of these sizes are unfolded."""
    count = math.prod(sizes)
    if rows.base is not None:
        return Selection.run(rows.shape + sizes, 0, _Slices(rows, count))
    strides = tuple(stride * count for stride in rows.strides) + Selection.run(sizes).strides
    return Selection(rows.shape + sizes, strides, rows.offset * count, None)


def _inner(field: Field, dims: int) -> Field:
    return replace(field, shape=field.shape[dims:], max_shape=None, dims=field.dims and (field.dims[dims:] or None))


class _Slices:
    """Each of some rows as `count` consecutive ones."""

    def __init__(self, rows: Selection, count: int) -> None:
        self._rows, self._count = rows, count

    def take(self, positions: Array, /) -> Array:
        outer, inner = np.divmod(positions, self._count)
        return self._rows.take(outer) * self._count + inner


class _Reshaped(Table):
    """Another table's memory, with `dims` fewer row dims. A variable leaf's heap becomes a dense leaf."""

    def __init__(self, table: Table, dims: int, count: int) -> None:
        self._table, self._dims, self._count = table, dims, count
        self.path, self.sparse, self.plan_type = table.path, table.sparse, table.plan_type

    @property
    def writable(self) -> bool:  # type: ignore[override]
        return self._table.writable

    def array(self, key: Key) -> Array:
        if self._varies(key):
            inner = tuple(size or 0 for size in self._table.schema.fields[key].shape[self._dims :])
            heap, items = self._table.heap(key), math.prod(inner)
            return heap[: len(heap) // items * items].reshape(len(heap) // items, *inner)
        leaf = self._table.array(key)
        if not _mergeable(leaf, self._dims):
            raise SchemaError(f"{self.path}: the dims of {show(key)} are not in C order on disk. Copy it with md.save.")
        return leaf.reshape(len(leaf) * self._count, *leaf.shape[1 + self._dims :])

    def field(self, key: Key) -> Field | None:
        outer = self._table.field(key)
        return outer and _inner(outer, self._dims)

    @cached_property
    def home(self) -> object:
        return self._table.home

    def tables(self) -> Iterable[Table]:
        return self._table.tables()

    def unmap(self) -> None:
        self._table.unmap()

    def lend_to(self, borrower: Borrower) -> None:
        self._table.lend_to(borrower)

    def before_write(self) -> None:
        self._table.before_write()

    def reserve(self, key: Key, slots: Array) -> None:
        if not self._varies(key):
            self._table.reserve(key, slots // self._count)

    def _varies(self, key: Key) -> bool:
        return not isinstance(self._table, _Reshaped) and bool(self._table.schema.fields[key].varying_dims)


def _mergeable(leaf: Array, dims: int) -> bool:
    lead = Selection(leaf.shape[: 1 + dims], leaf.strides[: 1 + dims], 0, None)
    return not leaf.size or lead.flatten(0, 1 + dims).base is None


class _Derived(Source):
    """A source that looks at the memory of another."""

    def __init__(self, source: Source, schema: Schema, dims: int, count: int) -> None:
        self._source, self._dims, self.count = source, dims, count
        self.schema, self.path = schema, source.path

    def tables(self) -> Iterable[Table]:
        return self._source.tables()


class _Unfolded(_Derived):
    """Dense leaves: row `r` becomes rows `r * count` and on."""

    def __init__(self, source: Source, schema: Schema, dims: int, count: int) -> None:
        super().__init__(source, schema, dims, count)
        self.direct, self.aligned, self.volatile = source.direct, source.aligned, source.volatile

    def segments(self, key: Key) -> Sequence[Segment]:
        return [
            Segment(_Reshaped(table, self._dims, self.count), rename, start * self.count, length * self.count)
            for table, rename, start, length in self._source.segments(key)
        ]

    def place(self, key: Key, numbers: Array) -> Array:
        outer, inner = np.divmod(numbers, self.count)
        return self._source.place(key, outer) * self.count + inner


class _Tokens(_Derived):
    """Leaves whose first dim varies: the rows are read straight from the heaps. Keeps a few numbers for each old row.

    Overwriting an old row moves its values, so each use checks that the rows that it touches are where they were.
    """

    direct = False

    def __init__(
        self, source: Source, schema: Schema, rows: Selection, dims: int, count: int, lengths_digest: int | None = None
    ) -> None:
        super().__init__(source, schema, dims, count)
        if source.volatile:
            raise SchemaError("the variable-length rows of a ring buffer cannot be flattened. Take a snapshot first.")
        self._selection = rows
        self._segments: dict[Key, list[Segment]] = {}
        #: For each leaf: what reads its entries, their places, and where each old row's values started.
        self._starts: dict[Key, tuple[Copier, Array, Array]] = {}
        firsts: dict[Key, Array] = {}
        lengths = None
        numbers = rows.row_numbers().ravel()
        for key in schema.fields:
            firsts[key], own = self._survey(key, numbers)
            if lengths is not None and not np.array_equal(own, lengths):
                raise SchemaError(
                    f"flattening needs leaves of equal lengths, but {show(key)} and {show(next(iter(firsts)))} differ "
                    f"in row {np.flatnonzero(own != lengths)[0]}. Choose the leaves with select()."
                )
            lengths = own
        self._ends = own.cumsum()
        if lengths_digest not in (None, zlib.crc32(self._ends.data)):
            raise self._moved(key, "a row")
        self.rows = Selection.run((int(own.sum()),))
        #: For each leaf and old row, what turns a row number into a place.
        self._shifts = {key: np.where(own > 0, first - (self._ends - own), 0) for key, first in firsts.items()}
        sizes = {tuple(segment.length for segment in segments) for segments in self._segments.values()}
        self.aligned = len(sizes) == 1 and all(np.array_equal(s, self._shifts[key]) for s in self._shifts.values())
        self._any_key = key

    def __reduce__(self) -> tuple[Any, ...]:
        digest = zlib.crc32(self._ends.data)
        return _Tokens, (self._source, self.schema, self._selection, self._dims, self.count, digest)

    def segments(self, key: Key) -> Sequence[Segment]:
        return self._segments[key or self._any_key]

    def place(self, key: Key, numbers: Array) -> Array:
        owners = self._ends.searchsorted(numbers, side="right")
        for checked in self._starts if self.aligned else [key or self._any_key]:
            copier, places, starts = self._starts[checked]
            moved = copier.gather_fixed(places[owners])[0][..., 0] != starts[owners]
            if moved.any():
                raise self._moved(checked, f"row {owners[moved][0]}")
        return numbers + self._shifts[key or self._any_key][owners]

    def _moved(self, key: Key, row: str) -> SchemaError:
        return SchemaError(
            f"{self.path or 'a join'}: {row} of {show(key)} was overwritten after this view was flattened. "
            "Call flatten again."
        )

    def _survey(self, key: Key, numbers: Array) -> tuple[Array, Array]:
        """Lay out the heaps of one leaf as segments. Returns the first place and the length of each old row."""
        places = self._source.place(key, numbers)
        copier = Copier(self._source, [key])
        (entries,) = copier.gather_fixed(places)
        self._starts[key] = copier, places, entries[:, 0].copy()
        items = math.prod(size or 0 for size in self.schema.fields[key].shape)
        if not items:
            raise SchemaError(f"{show(key)} has no elements to flatten")
        firsts, lengths = entries[:, 0] // items, entries[:, 1] * self.count
        old = self._source.segments(key)
        ends = np.cumsum([segment.length for segment in old], dtype=INT64)
        owners = ends.searchsorted(places, side="right")
        order = owners.argsort(kind="stable")
        segments, first = [], 0
        groups = np.split(order, owners[order].searchsorted(np.arange(1, len(old))))
        for segment, end, which in zip(old, ends, groups, strict=True):
            slots = places[which] - end + segment.length + segment.start
            check_entries(segment.table, segment.key(key), slots, entries[which])
            length = int((firsts[which] + lengths[which]).max(initial=0))
            segments.append(Segment(_Reshaped(segment.table, self._dims, self.count), segment.rename, 0, length))
            firsts[which] += first
            first += length
        self._segments[key] = segments
        return firsts, lengths
