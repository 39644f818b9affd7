"""Leading row dims as batch dims: `[N]` rows of `[T, D]` as `[N * T]` rows of `[D]`, with nothing copied."""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from memmapdict import kernels
from memmapdict.engine.assembly import Assembled
from memmapdict.engine.edges import edges_within
from memmapdict.engine.flat_windows import FlatWindows
from memmapdict.engine.plan import LeafPlan
from memmapdict.engine.row_map import RowMap, check_entries
from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.engine.slices import Sliced, SlicedRagged
from memmapdict.engine.source import Borrower, Segment, Source, Table
from memmapdict.engine.windows import Windows
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.lazy import lazy
from memmapdict.schema import Schema
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show


def flatten(source: Source, fields: Mapping[Key, Field], rows: Selection, dims: int) -> tuple[Source, Selection]:
    """A source whose rows are the slices of these rows along their first `dims` dims, and those slices.

    The slices come in the shape `rows.shape + those dims`, or all in one dim if the first of them varies.
    """
    keys = list(fields)
    if isinstance(source, Assembled) and (steps := source.steps_of(keys, rows)):
        if dims > 1:
            steps, rows = flatten(steps, steps.schema.fields, steps.rows, dims - 1)
            return steps, rows.flatten(0, len(rows.shape))
        return steps, steps.rows
    if not fields:
        raise SchemaError("there are no leaves whose dims could be flattened")
    lead = fields[keys[0]].shape[:dims]
    for key, field in fields.items():
        if len(field.shape) < dims or field.shape[:dims] != lead:
            held = "has one value in each row" if not field.shape else f"has rows of {field}"
            other = "" if key == keys[0] else f", and {show(keys[0])} has rows of {fields[keys[0]]}"
            raise SchemaError(
                f"flattening needs {dims} leading row dim{'s' * (dims > 1)} that all leaves share, but {show(key)} "
                f"{held}{other}. Choose the leaves with select()."
            )
        if None in field.shape[1:]:
            raise SchemaError(f"{show(key)} is {field}: only a first dim that varies can be flattened")
    inner = {key: replace(_inner(field, dims), codec=None) for key, field in fields.items()}
    schema = Schema._of(inner, {}, None, source.schema.attrs)
    sizes = tuple(size or 0 for size in lead if size is not None)
    count, coded = math.prod(sizes), any(field.codec or key in source.mixed for key, field in fields.items())
    flat: Source
    if isinstance(source, Windows | FlatWindows):
        flat = FlatWindows(source, fields, schema, count)
    elif isinstance(source, Sliced):
        flat = source.further(schema, count)
    elif None not in lead:
        as_arrays = not (coded or source.assembled)
        flat = FlatDense(source, schema, dims, count) if as_arrays else Sliced(source, fields, schema, count)
    elif coded or source.evicts_rows:
        old_rows = rows.flatten(0, len(rows.shape))
        flat = SlicedRagged(source, fields, schema, old_rows, _lengths(source, fields, schema, old_rows))
    else:
        flat = FlatRagged(source, schema, rows, dims, count)
    return flat, flat.rows if None in lead else flatten_rows(rows, sizes)


def flatten_rows(rows: Selection, sizes: Shape) -> Selection:
    """What these rows become when leading row dims of these sizes become batch dims."""
    count = math.prod(sizes)
    if rows.base is not None:
        return Selection.run(rows.shape + sizes, 0, _Slices(rows, count))
    strides = tuple(stride * count for stride in rows.strides) + Selection.run(sizes).strides
    return Selection(rows.shape + sizes, strides, rows.offset * count, None)


def _inner(field: Field, dims: int) -> Field:
    return replace(field, shape=field.shape[dims:], max_shape=None, dims=field.dims and (field.dims[dims:] or None))


def _lengths(source: Source, fields: Mapping[Key, Field], schema: Schema, rows: Selection) -> Array:
    """How many slices each of these rows has, where `schema` has the fields of a slice."""
    numbers, lengths = rows.pick(), {}
    for key, field in fields.items():
        lengths[key] = LeafPlan(source, "numpy", key, key, field).counts(numbers) // _items(key, schema)
    return _shared(lengths)


def _shared(lengths: Mapping[Key, Array]) -> Array:
    (first_key, first), *others = lengths.items()
    for key, own in others:
        if not np.array_equal(own, first):
            raise SchemaError(
                f"flattening needs leaves of equal lengths, but {show(key)} and {show(first_key)} differ "
                f"in row {np.flatnonzero(own != first)[0]}. Choose the leaves with select()."
            )
    return first


def _items(key: Key, schema: Schema) -> int:
    """The elements in a slice of a variable leaf."""
    if not (items := schema.fields[key].fixed_items):
        raise SchemaError(f"{show(key)} has no elements to flatten")
    return items


class _Slices:
    """Each of some rows as `count` consecutive ones."""

    def __init__(self, rows: Selection, count: int) -> None:
        self._rows, self._count = rows, count

    def take(self, positions: Array, /) -> Array:
        outer, inner = np.divmod(positions, self._count)
        return self._rows.take(outer) * self._count + inner


class _Reshaped(Table):
    """Another table's memory, with `dims` fewer row dims. A variable leaf's values become a dense leaf."""

    def __init__(self, table: Table, dims: int, count: int) -> None:
        self._table, self._dims, self._count = table, dims, count
        self.path, self.sparse, self.fetch, self.copy_spans = table.path, table.sparse, table.fetch, table.copy_spans
        self.observations, self.cache = table.observations, table.cache

    @property
    def writable(self) -> bool:  # type: ignore[override]
        return self._table.writable

    def array(self, key: Key) -> Array:
        if self._varies(key):
            inner = tuple(size or 0 for size in self._table.schema.fields[key].shape[self._dims :])
            values, items = self._table.values(key), math.prod(inner)
            return values[: len(values) // items * items].reshape(len(values) // items, *inner)
        leaf = self._table.array(key)
        if not _mergeable(leaf, self._dims):
            raise SchemaError(f"{self.path}: the dims of {show(key)} are not in C order on disk. Copy it with md.save.")
        return leaf.reshape(len(leaf) * self._count, *leaf.shape[1 + self._dims :])

    def field(self, key: Key) -> Field | None:
        outer = self._table.field(key)
        return outer and _inner(outer, self._dims)

    @lazy
    def file_id(self) -> object:
        return self._table.file_id

    def tables(self) -> Iterable[Table]:
        return self._table.tables()

    def unmap(self) -> None:
        self._table.unmap()

    def add_plan(self, borrower: Borrower) -> None:
        self._table.add_plan(borrower)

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


class FlatDense(_Derived):
    """Dense leaves: row `r` becomes rows `r * count` and on."""

    rows_are_slots = lazy(lambda self: self._source.rows_are_slots)
    one_row_map = lazy(lambda self: self._source.one_row_map)
    evicts_rows = lazy(lambda self: self._source.evicts_rows)

    @property
    def rows(self) -> Selection:  # type: ignore[override]
        return flatten_rows(self._source.rows, (self.count,))

    def segments(self, key: Key) -> Sequence[Segment]:
        return [
            Segment(_Reshaped(table, self._dims, self.count), rename, start * self.count, length * self.count)
            for table, rename, start, length in self._source.segments(key)
        ]

    def row_map_of(self, key: Key) -> Hashable | None:
        return self._source.row_map_of(key)

    def slots_of(self, key: Key, numbers: Array) -> Array:
        outer, inner = np.divmod(numbers, self.count)
        return self._source.slots_of(key, outer) * self.count + inner

    def edges(self, flattened: bool) -> Array | None:
        if flattened:
            return np.arange(self.rows.offset, self.rows.offset + self.rows.size + 1, self.count or 1)
        return None if (members := self._source.edges(False)) is None else members * self.count


class FlatRagged(_Derived):
    """Leaves whose first dim varies: the rows are read straight from the values.

    Overwriting an old row moves its values past all those that there were, or leaves it with none. So its entry shows
    whether it is the one that was flattened, and each use checks the entries of the rows that it touches.
    """

    rows_are_slots = False

    def __init__(
        self, source: Source, schema: Schema, rows: Selection, dims: int, count: int, lengths_digest: int | None = None
    ) -> None:
        super().__init__(source, schema, dims, count)
        self._selection, self._old_rows = rows, rows.flatten(0, len(rows.shape))
        self._leaves: dict[Key, _Values] = {}
        firsts: list[Array] = []
        first_key, lengths = next(iter(schema.fields)), np.empty(0, INT64)
        for key in schema.fields:
            self._leaves[key], starts, own = self._survey(key)
            lengths = _shared({first_key: lengths, key: own})
            firsts.append(starts[own > 0])
        self._runs, self._first_key = Runs(lengths), first_key
        if lengths_digest not in (None, self._digest()):
            raise self._moved(first_key, "a row")
        self.rows = Selection.run((self._runs.total,))
        sizes = {tuple(leaf.bounds.tolist()) for leaf in self._leaves.values()}
        self.one_row_map = len(sizes) == 1 and all(np.array_equal(starts, firsts[0]) for starts in firsts)

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatRagged, (self._source, self.schema, self._selection, self._dims, self.count, self._digest())

    def segments(self, key: Key) -> Sequence[Segment]:
        return self._leaves[key or self._first_key].segments

    def slots_of(self, key: Key, numbers: Array) -> Array:
        found, slots = self._runs.find(numbers), np.empty_like(numbers)
        old_rows = self._old_rows.take(found[0])
        for checked in self._leaves if self.one_row_map else [key or self._first_key]:
            row_map, old, items, segments, bounds = self._leaves[checked]
            old_slots = row_map.slots_of(old_rows)
            (entries,) = row_map.gather(old_slots, decode=False)
            at = old.find(old_slots)[0] if len(segments) > 1 else old_slots[:0]
            if (moved := kernels.slots_in_runs(found, entries, items, self.count, at, bounds, slots)) >= 0:
                raise self._moved(checked, f"row {found[0, moved]}")
        return slots

    def edges(self, flattened: bool) -> Array | None:
        if flattened:
            return self._runs.starts
        members = self._source.edges(False)
        return None if members is None else self._runs.starts[edges_within(members, self._old_rows)]

    def _digest(self) -> int:
        return zlib.crc32(self._runs.starts[1:].data)

    def _moved(self, key: Key, row: str) -> SchemaError:
        return SchemaError(
            f"{row} of {show(key)} was overwritten after this view was flattened",
            place=self.path or "a join",
            advice="Call flatten again.",
        )

    def _survey(self, key: Key) -> tuple[_Values, Array, Array]:
        """Lay out the values of one leaf as segments. Also returns the first slot and the length of each old row."""
        items = _items(key, self.schema)
        row_map, old = RowMap(self._source, {key: self._source.schema.fields[key]}), self._source.segments(key)
        slots, runs = row_map.slots_of(self._old_rows.pick()), Runs([segment.length for segment in old])
        (entries,) = row_map.gather(slots, decode=False)
        firsts, lengths, used = entries[:, 0] // items, entries[:, 1] * self.count, [0] * len(old)
        for at, which, positions in runs.split(slots):
            check_entries(old[at].table, old[at].key(key), positions + old[at].start, entries[which])
            used[at] = int((firsts[which] + lengths[which]).max())
        segments = [
            Segment(_Reshaped(segment.table, self._dims, self.count), segment.rename, 0, length)
            for segment, length in zip(old, used, strict=True)
        ]
        bounds = Runs(used).starts
        return _Values(row_map, runs, items, segments, bounds), firsts + bounds[runs.find(slots)[0]], lengths


class _Values(NamedTuple):
    """The values of one variable leaf, as rows of `items` elements, in segments that start at `bounds`."""

    entries: RowMap
    old_segments: Runs
    items: int
    segments: list[Segment]
    bounds: Array
