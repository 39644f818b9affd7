"""Steps as a row for each episode, with a first dim that varies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_ROWS, pieces
from memmapdict.batch.ragged import Ragged
from memmapdict.batch.ragged_value import RaggedValue, steps_in_lists
from memmapdict.batch.values import is_scalar
from memmapdict.engine.assembly import Assembled, Assembler
from memmapdict.engine.join import Joined, Member, join
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Source
from memmapdict.engine.splice import Spliced
from memmapdict.engine.timeline import Timeline
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.field import ListField, over_time
from memmapdict.schema.keys import show


class Episodes(Assembled):
    title = "episodes"

    def __init__(self, timeline: Timeline) -> None:
        plan = timeline.plan
        fields = {key: over_time(field, None, key) for key, field in plan.fields.items()}
        super().__init__(plan, Schema._of(fields, plan.groups, None, plan.attrs), len(timeline.starts))
        self.timeline, self.read_only = timeline, plan.source.read_only

    @classmethod
    def joined(cls, members: Sequence[Member]) -> Episodes:
        sources: list[Any] = [member.source for member in members]
        return cls(Timeline.joined(members, [source.timeline for source in sources]))

    def assembler(self, fields: Mapping[Key, Field]) -> Assembler:
        return _EpisodeAssembler(self.timeline, fields)

    def steps_of(self, keys: Sequence[Key], rows: Selection) -> Source:
        chosen, plan = self.timeline.take(rows.pick()), self.inner
        schema = Schema._of({key: plan.fields[key] for key in keys}, {}, None, self.schema.attrs)
        rename = {key: plan.prefix + key for key in keys}
        steps = Member(self.path or "a join", plan.source, schema, rename, chosen.end_to_end(), False)
        if isinstance(plan.source, Assembled) and not plan.source.spliced([steps], None):
            return join([steps], None)
        flat = FlatEpisodes(steps, Runs(chosen.lengths).starts)
        return Spliced([steps], flat) if plan.source.assembled else flat

    def write(self, rows: Selection, values: Mapping[Key, Any]) -> None:
        chosen = self.timeline.take(rows.pick())
        if rows.shape:
            values = {key: self._as_steps(key, value, rows, chosen.lengths) for key, value in values.items()}
        self.inner.write(chosen.end_to_end(), values)

    def _as_steps(self, key: Key, value: Any, rows: Selection, lengths: Array) -> Any:
        """A value with an item for each episode, or one for them all, as one with a row for each step."""
        if is_scalar(value):
            return value
        field = self.schema.fields[key]
        if isinstance(field, ListField):
            steps, given = steps_in_lists(key, value, rows.shape)
        else:
            whole = RaggedValue(key, field, value, rows.shape).whole(next(iter(self.tables())).path)
            whole = whole if len(whole) == rows.size else whole.take(np.zeros(rows.size, INT64))
            given = whole.sizes[:, 0]
            steps = whole.values.reshape(given.sum(), *field.shape[1:])  # type: ignore[assignment]
        for at in np.flatnonzero(given != lengths)[:1]:
            raise SchemaError(
                f"{show(key)}: item {at} has {given[at]:,} steps, and its episode has {lengths[at]:,}",
                advice="An episode keeps its length.",
            )
        return steps


class FlatEpisodes(Joined):
    """The steps of some episodes, which start at `starts`."""

    def __init__(self, steps: Member, starts: Array) -> None:
        super().__init__([steps], None)
        self._starts, self.path = starts, steps.source.path

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatEpisodes, (self._members[0], self._starts)

    def edges(self, flattened: bool) -> Array | None:
        return self._starts if flattened else super().edges(flattened)

    def holds_episodes(self) -> bool:
        return False

    def refreshed(self) -> FlatEpisodes:
        self.refresh_tables()
        return self


class _EpisodeAssembler(Assembler):
    def __init__(self, timeline: Timeline, fields: Mapping[Key, Field]) -> None:
        super().__init__(fields)
        self._timeline, self._plan = timeline, timeline.plan.select(tuple(fields))

    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        chosen = self._timeline.take(numbers)
        return [
            column.in_lists(chosen.lengths)
            if type(column) is Ragged
            else Ragged(field, column.reshape(-1), chosen.lengths[:, None].copy())
            for field, column in zip(self.fields, self._plan.gather_all(chosen.end_to_end()), strict=True)
        ]

    def sources_of(self, numbers: Array) -> Iterator[tuple[Plan, Array]]:
        steps = self._timeline.take(numbers).end_to_end()
        return ((self._plan, steps.pick(piece)) for piece in pieces(steps.shape, BLOCK_ROWS))

    def sizes(self, numbers: Array) -> Array:
        lengths = self._timeline.lengths[numbers]
        if not isinstance(field := self.fields[0], ListField):
            return lengths[:, None]
        largest = np.zeros((len(numbers), len(field.item.varying_dims)), INT64)
        for owners, leaf, steps in self._steps(numbers):
            np.maximum.at(largest, owners, leaf.sizes(steps))
        return np.column_stack([lengths, largest])

    def counts(self, numbers: Array) -> Array:
        if not isinstance(self.fields[0], ListField):
            return self._timeline.lengths[numbers] * self.fields[0].fixed_items
        counts = np.zeros(len(numbers), INT64)
        for owners, leaf, steps in self._steps(numbers):
            np.add.at(counts, owners, leaf.counts(steps))
        return counts

    def _steps(self, numbers: Array) -> Iterator[tuple[Array, LeafPlan, Array]]:
        """Blocks of these episodes' steps: which of the episodes each is in, the first leaf, and its row numbers."""
        runs, done = Runs(self._timeline.lengths[numbers]), 0
        for plan, steps in self.sources_of(numbers):
            yield runs.find(np.arange(done, done := done + len(steps)))[0], plan.leaves[0], steps
