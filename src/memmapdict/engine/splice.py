"""A join that has flattened compressed rows among its members. Each member gathers its own rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from memmapdict.engine.assembly import Assembled, Assembler
from memmapdict.engine.join import Joined, Member
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Segment, Source
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key


class Spliced(Assembled):
    """Members of any kind whose leaves are dense. `plain` is their join, which has all but a way to read them."""

    title = "joined, flattened rows"

    def __init__(self, members: list[Member], plain: Joined) -> None:
        super().__init__(Plan(plain, "numpy"), plain.schema, plain.rows.size)
        self._members, self.plain, self.rows = members, plain, plain.rows

    def assembler(self, fields: Mapping[Key, Field]) -> Assembler:
        return _SpliceAssembler(self._members, fields)

    def spliced(self, members: list[Member], dim: int | None) -> Source | None:
        return Spliced(members, Joined(members, dim))

    def segments(self, key: Key) -> Sequence[Segment]:
        return []

    def edges(self, flattened: bool) -> Array | None:
        return self.plain.edges(flattened)

    def write(self, rows: Selection, values: Mapping[Key, Any]) -> None:
        raise PermissionError(
            "a join of views that were flattened into compressed rows is read-only. Join first, and flatten the join."
        )


class _SpliceAssembler(Assembler):
    def __init__(self, members: list[Member], fields: Mapping[Key, Field]) -> None:
        super().__init__(fields)
        self._members, self._runs = members, Runs([member.rows.size for member in members])
        self._leaves: dict[int, list[LeafPlan]] = {}

    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        columns, arrays = self.empty_columns(numbers, outs)
        for leaves, which, own in self._split(numbers):
            for leaf, array in zip(leaves, arrays, strict=True):
                (array[which],) = leaf.gather(own)
        return columns

    def sources_of(self, numbers: Array) -> Iterator[tuple[Plan, Array]]:
        return ((leaf, own) for leaves, _, own in self._split(numbers) for leaf in leaves)

    def _split(self, numbers: Array) -> Iterator[tuple[list[LeafPlan], Array, Array]]:
        """For each member that is touched: its leaves, which of the rows lie in it, and its own numbers for those."""
        for at, which, positions in self._runs.split(numbers.ravel()):
            member = self._members[at]
            if at not in self._leaves:
                self._leaves[at] = [
                    LeafPlan(member.source, "numpy", member.key(key), key, member.schema.fields[key])
                    for key in self.keys
                ]
            yield self._leaves[at], which, member.rows.take(positions).copy()
