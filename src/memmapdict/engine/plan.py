"""The one way to read rows and the one way to write them, under every view, leaf, buffer, loader and integration.

    read   row numbers -> slots -> fetch -> kernels.gather -> spans of values -> decode -> still live? -> build
    write  check all values -> row numbers -> slots -> mark dirty -> encode -> kernels.scatter -> mark dirty

A handle is a plan and a `Selection`, which turns an index into row numbers. New rows take the same `check` and
`scatter_slots`, between the `begin` and `commit` of an `Appender`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.buffers import Buffers
from memmapdict.batch.casts import to_numpy
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.values import encode, value_for
from memmapdict.engine.assembly import Assembled
from memmapdict.engine.coded_rows import CodedRowMap, Decodings, decoded
from memmapdict.engine.large_write import write_in_blocks
from memmapdict.engine.mixed_rows import MixedRowMap
from memmapdict.engine.row_map import MOST_ARRAYS, RowMap
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Source
from memmapdict.errors import FormatError
from memmapdict.kernels import pool
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import Array, Shape
from memmapdict.lazy import lazy
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show
from memmapdict.schema.meaning import meanings, with_meanings_moved

P = TypeVar("P", bound="Plan")
_MOST_CHILDREN = 1024


class Plan(BatchType):
    """What lies under `prefix` in a source; of that, only the `chosen` leaves and groups, if they are given.

    A *name* is a key as the plan's user sees it, and a *key* is the source's. A plan describes one version of the
    source's keys, `seen`: `current` gives the plan for the keys as they are now. What it works out, it keeps.
    """

    def __init__(self, source: Source, backend: str, prefix: Key = (), chosen: dict[Key, None] | None = None) -> None:
        self.source, self.backend_name, self.prefix, self.chosen = source, backend, prefix, chosen
        self.seen = source.schema
        #: Plans for parts of this one, by what they were asked for with. None of them refers to this one.
        self.children: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.source, self.backend_name, self.prefix, self.chosen)

    # Reading

    def read(self, rows: Selection | Array, out: Any = None, pad: Any = None) -> Any:
        """These rows as a new batch in their shape, or in `out`."""
        gather: Any = self.gather_all if type(rows) is Selection else self.gather
        if out is None:
            return self.build(gather(rows, None, self.backend.tensors), rows.shape, pad)
        buffers = Buffers(self, out, rows.shape, pad)
        return buffers.fill(gather(rows, buffers.direct))

    def gather_all(self, rows: Selection, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        """`gather`, a block at a time where the row numbers may be larger than the rows."""
        if rows.size <= BLOCK_ROWS or not self.dense:
            return self.gather(rows.pick(), outs, tensors)
        columns = [
            pool.empty(rows.shape + cast(Shape, field.shape), field.numpy) if out is None else to_numpy(out, name)
            for (name, field), out in zip(self.fields.items(), outs or [None] * len(self.fields), strict=True)
        ]
        for piece in pieces(rows.shape, BLOCK_ROWS):
            self.gather(rows.pick(piece), [column[piece] for column in columns])
        return columns

    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        """These rows as columns. `outs` and `tensors` are as for `AddressTable.gather`."""
        if self.source.rows_are_slots and (only := self.row_map):
            self.gather = only.gather  # type: ignore[assignment, method-assign]  # no steps, from now on
            return only.gather(numbers, outs, tensors)
        slots = {name: row_map.slots_of(numbers) for name, _, row_map in self.row_maps}
        try:
            columns = self.gather_slots(slots, outs, tensors)
        except FormatError:
            self._check_live(numbers)
            raise
        if self.source.evicts_rows:
            self._check_live(numbers)
        return columns

    def gather_slots(
        self, slots: Any, outs: Sequence[Any] | None = None, tensors: bool = False, later: Decodings | None = None
    ) -> list[Any]:
        """`slots` is one array, or a dict with one for each of the source's row maps. A computed leaf is left None."""
        if self.row_map and type(slots) is not dict:
            return self.row_map.gather(slots, outs, tensors)
        if self.coded and later is None:  # so that a row which several row maps share is decoded once
            return decoded(functools.partial(self.gather_slots, slots, outs, tensors))
        columns: list[Any] = [None] * len(self.fields)
        row_map: Any
        for name, leaves, row_map in self.row_maps:
            own, direct = slots[name] if type(slots) is dict else slots, outs and _at(outs, leaves)
            found = (
                row_map.copy(later, own, direct) if later and row_map.coded else row_map.gather(own, direct, tensors)
            )
            for at, leaf in enumerate(leaves):
                columns[leaf] = found[at]
        return columns

    def _check_live(self, numbers: Array) -> None:
        """Raise if a row was evicted while it was copied."""
        for _, _, row_map in self.row_maps:
            row_map.slots_of(numbers)

    def prefetch(self, numbers: Array) -> None:
        """Start reading these rows from disk, if they seem to be there and not in memory."""
        for _, _, row_map in self.row_maps:
            row_map.prefetch(row_map.slots_of(numbers))

    def stored(self, numbers: Array) -> Iterator[tuple[RowMap, Array]]:
        """Where these rows lie, under any views: the row maps that copy them, each with some of its slots."""
        for _, _, row_map in self.row_maps:
            yield from row_map.stored(row_map.slots_of(numbers))

    def extents(self, numbers: Array) -> Iterator[Array]:
        """For each leaf of each table that is touched, its memory from the first to the last of these rows."""
        for row_map, slots in self.stored(numbers):
            yield from row_map.extents(slots)

    # Writing

    def write(self, rows: Selection | Array, batch: Any) -> None:
        """Overwrite these rows of some leaves, or of all. Everything is checked before a byte moves."""
        if self.source.assembled:
            keys, source = dict(zip(self.fields, self.keys, strict=True)), cast(Assembled, self.source)
            by_key = {keys[name]: value for name, value in self.values_of(batch).items()}
            return source.write(rows if isinstance(rows, Selection) else Selection.of(rows), by_key)
        count = rows.size
        if count <= BLOCK_ROWS and count * self.row_bytes <= BLOCK_BYTES:
            try:
                columns = self.format.pack(batch, rows.shape, True)[0]
            except NeedsChecking:
                pass
            else:
                return self.scatter(rows.pick() if type(rows) is Selection else rows, columns)  # type: ignore[arg-type]
        given = self.values_of(batch)
        plan = self if given.keys() == self.fields.keys() else self.select(tuple(given))
        values = [(name, field, given[name], rows.shape) for name, field in plan.fields.items()]
        if plan.dense and count <= BLOCK_ROWS and max(count, 1) * plan.row_bytes <= BLOCK_BYTES:
            arrays: list[Any] = [encode(*value) for value in values]
            # Whatever does not own its memory may be a view of the destination, through any mapping of it.
            columns = [array if getattr(array, "base", None) is None else array.copy() for array in arrays]
            return plan.scatter(rows.pick() if isinstance(rows, Selection) else rows, columns)
        rows = rows if isinstance(rows, Selection) else Selection.of(rows)
        write_in_blocks(plan, rows, [value_for(*value) for value in values])

    def scatter(self, numbers: Array, columns: Sequence[Any]) -> None:
        """Overwrite these rows with checked columns."""
        if row_map := self.row_map:
            slots = numbers if self.source.rows_are_slots else row_map.slots_of(numbers)
            tables = row_map.prepare(slots, columns)
            row_map.scatter(slots, columns)
        else:
            parts = [(own, own.slots_of(numbers), _at(columns, leaves)) for _, leaves, own in self.row_maps]
            tables = [table for own, slots, part in parts for table in own.prepare(slots, part)]
            for own, slots, part in parts:
                own.scatter(slots, part)
        for table in tables:
            table.before_write()  # again, in case a flush ran meanwhile

    def scatter_slots(self, slots: Array, columns: Sequence[Any]) -> None:
        """Fill slots that the caller has claimed, under the lock, with checked columns."""
        for _, leaves, row_map in self.row_maps:
            row_map.scatter(slots, _at(columns, leaves))

    # What it works out once

    @lazy
    def fields(self) -> Mapping[Key, Field]:
        if self.prefix and self.prefix not in self.seen.groups:
            raise KeyError(f"the group {show(self.prefix)} was removed or renamed after this view was taken")
        if self.chosen is None:
            return self._under_prefix(self.seen.fields.items())
        for key in self.chosen:
            if key not in self.seen.fields and key not in self.seen.groups:
                raise KeyError(f"{show(key)} was removed or renamed after this view was taken")
        return self._under_prefix((key, self.seen.fields[key]) for key in self.chosen if key in self.seen.fields)

    @lazy
    def groups(self) -> Mapping[Key, str | None]:
        groups = self.seen.groups
        keys = groups if self.chosen is None else self.chosen
        return self._under_prefix((key, groups[key]) for key in keys if key in groups)

    @lazy
    def keys(self) -> list[Key]:
        return [self.prefix + name for name in self.fields]

    @lazy
    def schema(self) -> Schema:
        """Its batch size is not the handle's."""
        if self.whole:
            return self.seen
        return Schema._of(self.fields, self.groups, None, self.attrs)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Those that describe a leaf go by its name here, and are left out with it."""
        if self.whole or not meanings(self.seen._attrs):
            return self.seen.attrs
        names = {self.prefix + name: name for name in (*self.fields, *self.groups)}
        moves = {key: names.get(key) for key in (*self.seen.fields, *self.seen.groups)}
        return with_meanings_moved(self.seen.attrs, moves)

    @lazy
    def row_maps(self) -> list[tuple[Hashable, list[int], RowMap]]:
        """The leaves that share their slots: the source's name for their map, their positions, and the `RowMap`."""
        keys, fields, most = self.keys, list(self.fields.values()), MOST_ARRAYS // 2
        sharing: dict[tuple[Hashable, Key], list[int]] = {} if keys else {((), ()): []}
        for leaf, key in enumerate(keys):
            if (name := self.source.row_map_of(key)) is not None:
                sharing.setdefault((name, key if key in self.source.mixed else ()), []).append(leaf)
        return [
            (name, leaves, row_map_for(self.source, {keys[leaf]: fields[leaf] for leaf in leaves}))
            for (name, _), alike in sharing.items()
            for leaves in (alike[first : first + most] for first in range(0, len(alike) or 1, most))
        ]

    @lazy
    def row_map(self) -> RowMap | None:
        """The one that has every leaf, as a rule."""
        return self.row_maps[0][2] if len(self.row_maps[0][1]) == len(self.fields) else None

    @lazy
    def coded(self) -> bool:
        """Whether some rows that it copies have a codec."""
        return not self.source.assembled and any(row_map.coded for _, _, row_map in self.row_maps)

    # Other plans

    @lazy
    def leaves(self) -> list[LeafPlan]:
        return list(map(self.leaf, self.fields))

    @property
    def whole(self) -> bool:
        return not self.prefix and self.chosen is None

    def current(self) -> Plan:
        return self if self.seen is self.source.schema else self.on(self.source)

    def on(self, source: Source) -> Plan:
        return Plan(source, self.backend_name, self.prefix, self.chosen)

    def with_backend(self, backend: str) -> Plan:
        if backend == self.backend_name:
            return self
        return self.children.get((None, backend)) or self.keep(
            (None, backend), Plan(self.source, backend, self.prefix, self.chosen)
        )

    def is_leaf(self, name: Key) -> bool:
        return self.prefix + name in self.seen.fields and self._has(self.prefix + name)

    def is_group(self, name: Key) -> bool:
        return self.prefix + name in self.seen.groups and self._has(self.prefix + name)

    def leaf(self, name: Key) -> LeafPlan:
        key = self.prefix + name
        return self.children.get(name) or self.keep(
            name, LeafPlan(self.source, self.backend_name, key, name, self.seen.fields[key])
        )

    def child(self, name: Key) -> Plan:
        """The plan of a leaf or a group."""
        if self.is_leaf(name):
            return self.leaf(name)
        if not self.is_group(name):
            raise self.missing(name)
        if found := self.children.get(name):
            return found
        group = Plan(self.source, self.backend_name, self.prefix + name, self.chosen)
        group.__dict__.update(self._contents[name], seen=self.seen)
        return self.keep(name, group)

    def select(self, names: tuple[Key, ...], keep: bool = True) -> Plan:
        """Only these leaves and groups, or all but them."""
        if found := self.children.get((keep, names)):
            return found
        for name in names:
            if not self.is_leaf(name) and not self.is_group(name):
                raise self.missing(name)
        kept = list(names)
        if not keep or any(map(self.is_group, names)):
            given = {*names}
            for group in filter(self.is_group, names):
                given.update(group + name for inner in self._contents[group].values() for name in inner)
            kept = sorted(given if keep else self._positions.keys() - given, key=self._positions.__getitem__)
        chosen = dict.fromkeys(self.prefix + name[:depth] for name in kept for depth in range(1, len(name) + 1))
        return self.keep((keep, names), Plan(self.source, self.backend_name, self.prefix, chosen))

    def keep(self, asked: Hashable, child: P) -> P:
        if len(self.children) >= _MOST_CHILDREN:
            self.children.clear()
        self.children[asked] = child
        return child

    @lazy
    def _contents(self) -> dict[Key, dict[str, dict[Key, Any]]]:
        """The `fields` and `groups` of every group, from one pass over the keys."""
        found: dict[Key, dict[str, dict[Key, Any]]] = {group: {"fields": {}, "groups": {}} for group in self.groups}
        for kind, items in (("fields", self.fields), ("groups", self.groups)):
            for name, item in items.items():
                for depth in range(1, len(name)):
                    found[name[:depth]][kind][name[depth:]] = item
        return found

    @lazy
    def _positions(self) -> dict[Key, int]:
        return {name: at for at, name in enumerate((*self.fields, *self.groups))}

    def _has(self, key: Key) -> bool:
        return self.chosen is None or key in self.chosen

    def _under_prefix(self, items: Iterable[tuple[Key, Any]]) -> dict[Key, Any]:
        depth = len(self.prefix)
        return {key[depth:]: value for key, value in items if key[:depth] == self.prefix and len(key) > depth}


class LeafPlan(Plan):
    """The plan of one leaf, whose value for a write is the leaf's own and no dict."""

    row_map: RowMap
    _accepted = 0

    def __init__(self, source: Source, backend: str, key: Key, name: Key, field: Field) -> None:
        super().__init__(source, backend)
        self.key, self.name, self.field = key, name, field
        self.__dict__.update(fields={name: field}, groups={}, keys=[key])

    def __reduce__(self) -> tuple[Any, ...]:
        return LeafPlan, (self.source, self.backend_name, self.key, self.name, self.field)

    def values_of(self, batch: Any) -> dict[Key, Any]:
        return {self.name: batch}

    def leaf(self, name: Key) -> LeafPlan:
        return self

    def with_backend(self, backend: str) -> LeafPlan:
        return self if backend == self.backend_name else LeafPlan(self.source, backend, self.key, self.name, self.field)

    def sizes(self, numbers: Array) -> Array:
        """`[rows, dims that vary]`, for these flat rows of a variable leaf. A list has those of its largest items."""
        sizes = self.row_map.sizes(self.row_map.slots_of(numbers))
        if self.source.evicts_rows:
            self._check_live(numbers)
        return sizes

    def counts(self, numbers: Array) -> Array:
        """The elements in each of these flat rows of a variable leaf."""
        return self.row_map.counts(self.row_map.slots_of(numbers))

    def encoded(self, numbers: Array) -> Encoded:
        """These rows of a leaf whose field has a codec, as they are stored. Each matches its checksum."""
        try:
            return cast(CodedRowMap, self.row_map).encoded(self.row_map.slots_of(numbers))
        finally:
            if self.source.evicts_rows:
                self._check_live(numbers)


def row_map_for(source: Source, fields: Mapping[Key, Field]) -> Any:
    """The `RowMap` of leaves that share their slots, or what stands in for it. A mixed leaf comes alone."""
    if isinstance(source, Assembled):
        return source.assembler(fields)
    if source.mixed and any(key in source.mixed for key in fields):
        return MixedRowMap(source, fields)
    return (CodedRowMap if any(field.codec for field in fields.values()) else RowMap)(source, fields)


def _at(items: Sequence[Any], positions: list[int]) -> list[Any]:
    return [*map(items.__getitem__, positions)]
