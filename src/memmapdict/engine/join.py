"""Selections of several sources as one source: what `stack`, `concat` and `stack_keys` make."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from memmapdict.engine.assembly import Assembled
from memmapdict.engine.edges import edges_within
from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Segment, Source, Table
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy
from memmapdict.schema import Schema
from memmapdict.schema.keys import Key, show


class Member(NamedTuple):
    """Some rows of some leaves of a source. `rename` gives the source's key for each key of `schema`."""

    name: str
    source: Source
    schema: Schema
    rename: Mapping[Key, Key] | None
    rows: Selection
    #: Whether it stands for all of its source's rows, and so grows on a refresh.
    whole: bool

    def key(self, key: Key) -> Key:
        return key if self.rename is None else self.rename.get(key, key)

    @property
    def whole_source(self) -> Hashable:
        """Equal for members that have the same leaves of one source, under the same keys."""
        return self.source, self.rename and tuple(self.rename.items())

    def refreshed(self) -> Member:
        source = self.source.refreshed() if self.whole else self.source
        schema = source.schema if self.rename is None else self.schema
        return self._replace(source=source, schema=schema, rows=source.rows if self.whole else self.rows)


def join(members: list[Member], dim: int | None, find: Callable[[list[Member]], list[Member]] | None = None) -> Source:
    """Members end to end (`dim` is None) or along a new dim. Episodes and windows are taken from their joined steps."""
    if not any(member.source.assembled for member in members):
        return Joined(members, dim, find)
    for member in members:
        if isinstance(member.source, Assembled) and (spliced := member.source.spliced(members, dim)):
            return spliced
    check_alike(members)
    kind: Any = type(members[0].source)
    parts: dict[object, Member] = {}
    for member in members:
        parts.setdefault(member.whole_source, member)
    grid = _end_to_end(members) if dim is None else _side_by_side(members, dim)
    source: Assembled = kind.joined(list(parts.values()))
    counts = [getattr(member.source, "count", 0) for member in parts.values()]
    firsts = dict(zip(parts, Runs(counts).starts.tolist(), strict=False))
    chain = _Chain([member.rows for member in members], [firsts[member.whole_source] for member in members])
    source.rows = Selection(grid.shape, grid.strides, 0, None if chain.in_order else chain)
    return source


def check_alike(members: Sequence[Member]) -> None:
    """Raise unless members, of which one or more are assembled, are all of one kind and have the same fields."""
    first = next(member for member in members if member.source.assembled)
    for member in members:
        if type(member.source) is not type(first.source):
            title = getattr(first.source, "title", "")
            problem = f"the rows of {first.name} are {title}, and those of {member.name} are not"
            raise SchemaError(problem, advice="Join the steps, or copy the view with md.save.")
        _check_fields(members[0], member)


class _Chain:
    """The rows of one selection after another, each with a number added to its own."""

    def __init__(self, selections: list[Selection], firsts: list[int]) -> None:
        self._selections, self._runs = selections, Runs([rows.size for rows in selections])
        self._plain = np.array([rows.consecutive for rows in selections])
        self._firsts = np.array(firsts, INT64) + self._plain * [rows.offset for rows in selections]
        self.in_order = bool(self._plain.all() and (self._firsts == self._runs.starts[:-1]).all())

    def take(self, positions: Array, /) -> Array:
        owners, numbers, _ = self._runs.find(flat := positions.ravel())
        for number, which, own in () if self._plain.all() else self._runs.split(flat):
            numbers[which] = own if self._plain[number] else self._selections[number].take(own)
        return (numbers + self._firsts[owners]).reshape(positions.shape)


class Joined(Source):
    """Members end to end (`dim` is None) or along a new dim. Row numbers run through one member after another.

    `find` gives the members there are now, refreshed, from those known so far.
    """

    def __init__(
        self, members: list[Member], dim: int | None, find: Callable[[list[Member]], list[Member]] | None = None
    ) -> None:
        for member in members[1:]:
            _check_fields(members[0], member)
        self._members, self._dim, self._find = members, dim, find
        #: Each once: the members may be many views of one large join.
        self._sources = dict.fromkeys(member.source for member in members)
        self.mixed = _mixed(members)
        self.schema = _widest(members, self.mixed)
        self.rows = _end_to_end(members) if dim is None else _side_by_side(members, dim)
        self._runs = Runs([member.rows.size for member in members])
        self._plain = np.array([member.source.rows_are_slots and member.rows.consecutive for member in members])
        self.one_row_map = all(member.source.one_row_map for member in members)
        self.rows_are_slots = bool(self._plain.all())
        self.evicts_rows = any(member.source.evicts_rows for member in members)
        self._layouts: dict[object, tuple[list[Segment], Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self._members, self._dim)

    def segments(self, key: Key) -> Sequence[Segment]:
        return self._layout(key)[0]

    def tables(self) -> Iterable[Table]:
        return (table for source in self._sources for table in source.tables())

    def row_map_of(self, key: Key) -> Hashable:
        if self.one_row_map:
            return ()
        return tuple(member.source.row_map_of(member.key(key)) for member in self._distinct)

    @lazy
    def _distinct(self) -> list[Member]:
        return list({member.whole_source: member for member in self._members}.values())

    def slots_of(self, key: Key, numbers: Array) -> Array:
        if self.rows_are_slots:
            return numbers
        owners, slots, _ = self._runs.find(numbers)
        for number, which, positions in self._runs.split(numbers):
            if not self._plain[number]:
                member = self._members[number]
                slots[which] = member.source.slots_of(member.key(key), member.rows.take(positions))
        return slots + self._layout(key)[1][owners]

    def edges(self, flattened: bool) -> Array | None:
        if self._dim in (-1, len(self.rows.shape) - 1):  # then a step has the next member's beside it
            return None
        theirs = {source: source.edges(flattened) for source in self._sources}
        starts = self._runs.starts
        found = [
            starts[at : at + 1]
            if (own := theirs[member.source]) is None
            else edges_within(own, member.rows)[:-1] + starts[at]
            for at, member in enumerate(self._members)
        ]
        return np.concatenate([*found, starts[-1:]])

    def holds_episodes(self) -> bool:
        return any(source.holds_episodes() for source in self._sources)

    def refreshed(self) -> Joined:
        for source in dict.fromkeys(member.source for member in self._members if not member.whole):
            source.refresh_tables()
        members = self._find(self._members) if self._find else [member.refreshed() for member in self._members]
        return Joined(members, self._dim, self._find)

    def odd_attrs(self) -> list[str]:
        return odd_attrs(self.schema, self._members)

    def _layout(self, key: Key) -> tuple[list[Segment], Array]:
        """The segments, and the first slot of each member. Worked out once, since tables may grow."""
        row_map = self.row_map_of(key)
        if row_map not in self._layouts:
            self._layouts.setdefault(row_map, self._lay_out(key))
        return self._layouts[row_map]

    def _lay_out(self, key: Key) -> tuple[list[Segment], Array]:
        """A plain member has just the slots of its rows. The others have all of their source's, which they share."""
        segments: list[Segment] = []
        theirs: dict[object, tuple[Sequence[Segment], list[int]]] = {}
        shared: dict[object, int] = {}
        firsts, total = [], 0
        for member, plain in zip(self._members, self._plain.tolist(), strict=True):
            name = member.whole_source
            firsts.append(total if plain else shared.get(name, total))
            if not plain and name in shared:
                continue
            if name not in theirs:
                own = member.source.segments(member.key(key))
                theirs[name] = own, [0, *itertools.accumulate(segment.length for segment in own)]
            if not plain:
                shared[name] = total
            for segment in _cut(*theirs[name], member.rows.offset, member.rows.size) if plain else theirs[name][0]:
                if member.rename is not None:
                    segment = segment._replace(rename={new: segment.key(old) for new, old in member.rename.items()})
                segments.append(segment)
                total += segment.length
        return segments, np.array(firsts, INT64)


def odd_attrs(schema: Schema, members: Sequence[Member]) -> list[str]:
    """The names of the attrs in which some member differs from `schema`, which is that of the whole."""
    kept, odd = schema.attrs, dict[str, None]()
    for member in members:
        own = member.schema.attrs
        odd |= {name: None for name in own if ascii(own[name]) != ascii(kept.get(name, ...))}
    for source in dict.fromkeys(member.source for member in members):
        odd |= dict.fromkeys(source.odd_attrs())
    return list(odd)


def _cut(segments: Sequence[Segment], bounds: list[int], start: int, count: int) -> list[Segment]:
    """The parts of `segments` that hold `count` slots from `start` on. Never none, so that a table can be asked."""
    parts = []
    for at in range(
        bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, start + count, hi=len(segments))
    ):
        low, high = max(start, bounds[at]), min(start + count, bounds[at + 1])
        if high > low:
            parts.append(segments[at]._replace(start=segments[at].start + low - bounds[at], length=high - low))
    return parts or [segments[0]._replace(length=0)]


def _check_fields(first: Member, other: Member) -> None:
    ours, theirs = first.schema.fields, other.schema.fields
    if ours is theirs:
        return
    for key in {**ours, **theirs}:
        if key not in ours or key not in theirs:
            has, lacks = (first, other) if key in ours else (other, first)
            problem = f"{lacks.name} has no leaf {show(key)}, and {has.name} has"
            raise SchemaError(problem, advice="Members need the same keys.")
        if (ours[key].dtype, ours[key].shape) != (theirs[key].dtype, theirs[key].shape):
            raise SchemaError(f"{other.name}: {show(key)} is {theirs[key]}, but in {first.name} it is {ours[key]}")


def _mixed(members: list[Member]) -> set[Key]:
    """The keys that the members, or theirs, store in different ways."""
    first = members[0].schema.fields
    others = {id(member.schema.fields): member.schema.fields for member in members if member.schema.fields is not first}
    found = {key for own in others.values() for key, field in own.items() if field._encoding != first[key]._encoding}
    joins = [member for member in members if member.source.mixed]
    return found | {key for member in joins for key in first if member.key(key) in member.source.mixed}


def _widest(members: list[Member], mixed: set[Key]) -> Schema:
    """The first member's schema, with each `max_shape` large enough for the rows of all, and no codec but theirs."""
    schema = members[0].schema
    widened = {key: replace(schema.fields[key], codec=None) for key in mixed}
    for key, field in {**schema.fields, **widened}.items():
        if field.max_shape is not None:
            limits = [member.schema.fields[key].max_shape for member in members]
            known = [limit for limit in limits if limit is not None]
            widest = tuple(map(max, zip(*known, strict=True))) if len(known) == len(limits) else None
            if widest != field.max_shape:
                widened[key] = replace(field, max_shape=widest)
    return Schema._of({**schema.fields, **widened}, schema.groups, None, schema.attrs) if widened else schema


def _end_to_end(members: list[Member]) -> Selection:
    first = members[0]
    for member in members:
        if not member.rows.shape:
            raise SchemaError(f"{member.name} has no batch dim to join along. Use md.stack.")
        if member.rows.shape[1:] != first.rows.shape[1:]:
            raise SchemaError(f"{unequal_sizes(member, first)}. Only the first batch dim may differ.")
    return Selection.run((sum(member.rows.shape[0] for member in members), *first.rows.shape[1:]))


def _side_by_side(members: list[Member], dim: int) -> Selection:
    first = members[0]
    for member in members:
        if member.rows.shape != first.rows.shape:
            advice = "Stacking needs equal batch sizes; md.concat takes any lengths."
            raise SchemaError(unequal_sizes(member, first), advice=advice)
    inner = Selection.run(first.rows.shape)
    dims = len(inner.shape) + 1
    if not hasattr(dim, "__index__"):
        raise TypeError(f'dim must be an integer, not {dim!r}. The mode comes after it: mode="r+".')
    if not -dims <= dim < dims:
        raise IndexError(f"dim {dim} is out of range for a stack with {dims} batch dims")
    dim %= dims
    shape = (*inner.shape[:dim], len(members), *inner.shape[dim:])
    return Selection(shape, (*inner.strides[:dim], inner.size, *inner.strides[dim:]), 0, None)


def unequal_sizes(member: Member, first: Member) -> str:
    return f"{member.name} has batch size {list(member.rows.shape)}, but {first.name} has {list(first.rows.shape)}"
