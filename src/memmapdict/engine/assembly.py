"""Sources whose rows are put together from the rows of another plan, which does all the copying."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from memmapdict.batch.casts import to_numpy
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Segment, Source, Table
from memmapdict.kernels import pool
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema

if TYPE_CHECKING:
    from memmapdict.engine.join import Member
    from memmapdict.engine.plan import Plan
    from memmapdict.engine.row_map import RowMap


class Assembled(Source):
    """`count` rows, made of those of `inner`. Its keys are the names that `inner` has, and any that it computes."""

    assembled = True
    read_only = True
    #: What its rows are, for messages.
    title: str

    def __init__(self, inner: Plan, schema: Schema, count: int) -> None:
        self.inner, self.schema, self.count = inner, schema, count
        self.path, self.rows = inner.source.path, Selection.run((count,))

    @abstractmethod
    def assembler(self, fields: Mapping[Key, Field]) -> Assembler: ...

    def segments(self, key: Key) -> Sequence[Segment]:
        return self.inner.source.segments(self.inner.prefix + key) if key in self.inner.fields else []

    def tables(self) -> Iterable[Table]:
        return self.inner.source.tables()

    def odd_attrs(self) -> list[str]:
        return self.inner.source.odd_attrs()

    def write(self, rows: Selection, values: Mapping[Key, Any]) -> None:
        raise PermissionError(f"{self.title} are read-only, as they share their steps. Write to the steps themselves.")

    def steps_of(self, keys: Sequence[Key], rows: Selection) -> Source | None:
        """If its rows are episodes: a source of the steps of these rows, end to end."""
        return None

    def spliced(self, members: list[Member], dim: int | None) -> Source | None:
        """If it can be joined with sources of any kind: the join of these members, of which it is one."""
        return None

    @classmethod
    def joined(cls, members: Sequence[Member]) -> Assembled:
        """Unless it is `spliced`: the rows of each member's whole source, which is of this class, end to end."""
        raise TypeError(f"{cls.title} cannot be joined")


class Assembler(ABC):
    """Stands in for the `RowMap` of some leaves of an assembled source. Its slots are the row numbers.

    One that can have variable leaves also has `RowMap.sizes` and `RowMap.counts`.
    """

    def __init__(self, fields: Mapping[Key, Field]) -> None:
        self.keys, self.fields = list(fields), list(fields.values())

    @abstractmethod
    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]: ...

    @abstractmethod
    def sources_of(self, numbers: Array) -> Iterator[tuple[Plan, Array]]:
        """The inner plans that these rows are made from, each with some of its row numbers."""

    def slots_of(self, numbers: Array) -> Array:
        return numbers

    def locate(self, rows: Selection) -> None:
        return None

    def prefetch(self, numbers: Array) -> None:
        for plan, own in self.sources_of(numbers):
            plan.prefetch(own)

    def stored(self, numbers: Array) -> Iterator[tuple[RowMap, Array]]:
        for plan, own in self.sources_of(numbers):
            yield from plan.stored(own)

    def empty_columns(self, numbers: Array, outs: Sequence[Any] | None) -> tuple[list[Any], list[Array]]:
        """For dense leaves: the columns of these rows, and the same memory as arrays with one batch dim."""
        shapes = [tuple(size or 0 for size in field.shape) for field in self.fields]
        columns = [
            pool.empty(numbers.shape + shape, field.numpy) if out is None else out
            for field, shape, out in zip(self.fields, shapes, outs or [None] * len(shapes), strict=True)
        ]
        parts = zip(columns, self.keys, shapes, strict=True)
        return columns, [to_numpy(column, key).reshape(numbers.size, *shape) for column, key, shape in parts]
