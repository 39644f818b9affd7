"""The keys of several sources side by side, over the same rows: what `zip` makes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.engine.assembly import Assembled, Assembler
from memmapdict.engine.edges import edges_within
from memmapdict.engine.episodes import Episodes
from memmapdict.engine.join import Joined, Member, join, odd_attrs, unequal_sizes
from memmapdict.engine.plan import Plan
from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Segment, Source, Table
from memmapdict.engine.timeline import Timeline
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show


def zipped(members: list[Member]) -> Source:
    """Episodes of equal lengths are taken from their zipped steps, and so stay episodes."""
    if not any(member.source.assembled for member in members):
        return Zipped(members)
    source = ZippedRows(members)
    episodes = [(member, member.source) for member in members if isinstance(member.source, Episodes)]
    chosen = [(member, own.timeline.take(member.rows.pick())) for member, own in episodes]
    if len(chosen) < len(members) or any(not np.array_equal(own.lengths, chosen[0][1].lengths) for _, own in chosen):
        return source
    steps = zipped([own.as_member(member)._replace(rows=own.end_to_end()) for member, own in chosen])
    whole = Episodes(Timeline.between(Plan(steps, "numpy"), steps.rows, Runs(chosen[0][1].lengths).starts))
    whole.rows = source.rows
    return whole


class Zipped(Source):
    """Members that have slots. A row's number is its position, in C order, in each of them."""

    one_row_map = False

    def __init__(self, members: list[Member]) -> None:
        self._members, self._owners = members, _owners(members)
        self.schema, self.rows = _schema(members), Selection.run(members[0].rows.shape)
        #: A join of one member numbers its rows from 0, and gives its leaves their keys.
        self._parts = [Joined([member], 0) for member in members]
        self.rows_are_slots = all(part.rows_are_slots for part in self._parts)
        self.evicts_rows = any(part.evicts_rows for part in self._parts)
        self.mixed = {key for part in self._parts for key in part.mixed}
        #: The member whose episodes are those of the whole.
        self._leader = next((member for member in members if member.source.holds_episodes()), members[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Zipped, (self._members,)

    def segments(self, key: Key) -> Sequence[Segment]:
        return self._part(key).segments(key)

    def tables(self) -> Iterable[Table]:
        return (table for part in self._parts for table in part.tables())

    def row_map_of(self, key: Key) -> Hashable:
        return self._owners.get(key, 0), self._part(key).row_map_of(key)

    def slots_of(self, key: Key, numbers: Array) -> Array:
        return self._part(key).slots_of(key, numbers)

    def edges(self, flattened: bool) -> Array | None:
        own = self._leader.source.edges(flattened)
        return None if own is None else edges_within(own, self._leader.rows)

    def holds_episodes(self) -> bool:
        return self._leader.source.holds_episodes()

    def refreshed(self) -> Zipped:
        for member in self._members:
            if not member.whole:
                member.source.refresh_tables()
        return Zipped([member.refreshed() for member in self._members])

    def odd_attrs(self) -> list[str]:
        return odd_attrs(self.schema, self._members)

    def _part(self, key: Key) -> Joined:
        return self._parts[self._owners.get(key, 0)]


class ZippedRows(Assembled):
    """Members of which some have no slots, such as windows, or episodes beside a store with a row for each."""

    title = "zipped episodes, windows or slices"

    def __init__(self, members: list[Member]) -> None:
        self._members, self._owners = members, _owners(members)
        super().__init__(Plan(members[0].source, "numpy"), _schema(members), members[0].rows.size)
        self.path, self.rows = None, Selection.run(members[0].rows.shape)

    @classmethod
    def joined(cls, members: Sequence[Member]) -> ZippedRows:
        """The zip of the joins of their members."""
        sources: list[Any] = [member.source for member in members]
        together: dict[tuple[int, ...], list[Key]] = {}
        for key in members[0].schema.fields:
            found = (source._owners[member.key(key)] for member, source in zip(members, sources, strict=True))
            together.setdefault(tuple(found), []).append(key)
        parts = []
        for owners, keys in together.items():
            theirs = zip(members, sources, owners, strict=True)
            source = join([_part_of(member, own._members[at], keys) for member, own, at in theirs], None)
            parts.append(Member("a join", source, source.schema, None, source.rows, False))
        return cls(parts)

    @property
    def has_episodes(self) -> bool:
        sources = (member.source for member in self._members)
        return any(isinstance(source, Episodes) or getattr(source, "has_episodes", False) for source in sources)

    def assembler(self, fields: Mapping[Key, Field]) -> Assembler:
        return _MemberAssembler(self._owner(next(iter(fields), ())), fields)

    def row_map_of(self, key: Key) -> Hashable:
        return self._owners[key]

    def segments(self, key: Key) -> Sequence[Segment]:
        return []

    def tables(self) -> Iterable[Table]:
        return (table for member in self._members for table in member.source.tables())

    def odd_attrs(self) -> list[str]:
        return odd_attrs(self.schema, self._members)

    def steps_of(self, keys: Sequence[Key], rows: Selection) -> None:
        if any(self.schema.fields[key].varying_dims for key in keys):
            raise TypeError(f"{self.title} cannot be flattened into a dim that varies. Flatten first, and zip then.")

    def write(self, rows: Selection, values: Mapping[Key, Any]) -> None:
        raise PermissionError(f"{self.title} are read-only. Write to the stores or the views that were zipped.")

    def _owner(self, key: Key) -> Member:
        return self._members[self._owners.get(key, 0)]


class _MemberAssembler(Assembler):
    def __init__(self, member: Member, fields: Mapping[Key, Field]) -> None:
        super().__init__(fields)
        self._rows, keys = member.rows, [member.key(key) for key in fields]
        self._plan = Plan(member.source, "numpy", (), dict.fromkeys(keys))

    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        return self._plan.gather(self._own(numbers), outs, tensors)

    def sources_of(self, numbers: Array) -> Iterator[tuple[Plan, Array]]:
        yield self._plan, self._own(numbers)

    def counts(self, numbers: Array) -> Array:
        return self._plan.leaves[0].counts(self._own(numbers))

    def sizes(self, numbers: Array) -> Array:
        return self._plan.leaves[0].sizes(self._own(numbers))

    def _own(self, numbers: Array) -> Array:
        return self._rows.take(numbers.ravel()).reshape(numbers.shape)


def _owners(members: list[Member]) -> dict[Key, int]:
    """The position of the member that has each leaf. Raises unless they fit side by side."""
    owners: dict[Key, int] = {}
    groups: dict[Key, int] = {}
    for at, member in enumerate(members):
        if member.rows.shape != members[0].rows.shape:
            raise SchemaError(unequal_sizes(member, members[0]), advice="Zipping needs equal batch sizes.")
        own = member.schema
        for key in (*own.fields, *own.groups):
            if (other := owners.get(key, groups.get(key) if key in own.fields else None)) is not None:
                problem = f"{members[other].name} and {member.name} both have the key {show(key)}"
                raise SchemaError(problem, advice="Leave it out of one with exclude().")
        owners |= dict.fromkeys(own.fields, at)
        groups |= dict.fromkeys(own.groups, at)
    return owners


def _schema(members: list[Member]) -> Schema:
    """Of an attr that several have, the first member's value counts."""
    fields = {key: field for member in members for key, field in member.schema.fields.items()}
    groups = {key: doc for member in members for key, doc in member.schema.groups.items()}
    attrs: dict[str, Any] = {}
    for member in members:
        attrs |= {name: value for name, value in member.schema.attrs.items() if name not in attrs}
    return Schema._of(fields, groups, None, attrs)


def _part_of(whole: Member, owner: Member, keys: list[Key]) -> Member:
    """All the rows of some keys of a zip, in one dim, as a member of the source that has them."""
    schema = Schema._of({key: whole.schema.fields[key] for key in keys}, {}, None, whole.schema.attrs)
    rename = {key: owner.key(whole.key(key)) for key in keys}
    return Member(whole.name, owner.source, schema, rename, owner.rows.flatten(0, len(owner.rows.shape)), False)
