"""A row for each anchor step, with the steps at some offsets from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict import kernels
from memmapdict.batch.blocks import BLOCK_ROWS
from memmapdict.batch.casts import to_numpy
from memmapdict.batch.ragged import Ragged
from memmapdict.engine.assembly import Assembled, Assembler
from memmapdict.engine.join import Member
from memmapdict.engine.offsets import Offsets
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.runs import Runs
from memmapdict.engine.timeline import Timeline
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key, Schema

_ANCHOR = np.zeros((), INT64)


class Windows(Assembled):
    """The anchors of an episode are every `stride` steps from step `first` on. `anchors` has a run for each episode."""

    title = "windows"

    def __init__(self, timeline: Timeline, offsets: Offsets, stride: int) -> None:
        self.timeline, self.offsets, self.stride = timeline, offsets, stride
        self.first, unused = (offsets.before, offsets.before + offsets.after) if offsets.edge is None else (0, 0)
        self.anchors = Runs(-(np.minimum(unused - timeline.lengths, 0) // stride))
        plan = timeline.plan
        super().__init__(plan, Schema._of(offsets.fields, plan.groups, None, plan.attrs), self.anchors.total)

    @classmethod
    def joined(cls, members: Sequence[Member]) -> Windows:
        sources: list[Any] = [member.source for member in members]
        renamed = [
            source.offsets.renamed({key: member.key(key) for key in member.schema.fields})
            for member, source in zip(members, sources, strict=True)
        ]
        for member, source, offsets in zip(members, sources, renamed, strict=True):
            if source.stride != sources[0].stride or not offsets.same_as(renamed[0]):
                raise SchemaError(
                    f"{member.name} and {members[0].name} are windows that differ in offsets, stride or edge",
                    advice="Make them alike, or copy each with md.save.",
                )
        return cls(Timeline.joined(members, [source.timeline for source in sources]), renamed[0], sources[0].stride)

    def assembler(self, fields: Mapping[Key, Field]) -> Assembler:
        return _WindowAssembler(self, fields)


class _Part(NamedTuple):
    """The leaves and the masks that share their offsets, by position. Anchors have offsets with no dim."""

    #: From the start of an episode, for its first anchor.
    offsets: Array
    plan: Plan
    leaves: list[int]
    masks: list[int]


class _WindowAssembler(Assembler):
    def __init__(self, windows: Windows, fields: Mapping[Key, Field]) -> None:
        super().__init__(fields)
        self._windows, asked = windows, windows.offsets
        sharing: dict[bytes, tuple[Array, list[int], list[int]]] = {}
        for at, key in enumerate(fields):
            own = asked.masks.get(key, asked.steps.get(key, _ANCHOR))
            _, leaves, masks = sharing.setdefault(own.tobytes() * own.ndim, (own, [], []))
            (masks if key in asked.masks else leaves).append(at)
        self._parts = [
            _Part(
                np.asarray(own + windows.first),
                windows.inner.select(tuple(self.keys[at] for at in leaves)),
                leaves,
                masks,
            )
            for own, leaves, masks in sharing.values()
        ]
        self._dense = not any(field.varying_dims for field in self.fields)
        #: How many windows are worked out at a time.
        self._block = max(BLOCK_ROWS // max((part.offsets.size for part in self._parts), default=1), 1)

    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        if numbers.size > self._block and self._dense:
            columns, arrays = self.empty_columns(numbers, outs)
            for first in range(0, numbers.size, self._block):
                block = slice(first, first + self._block)
                self.gather(numbers.ravel()[block], [array[block] for array in arrays])
            return columns
        found, filled = self._windows.anchors.find(numbers), self._windows.offsets.filled
        columns = [None] * len(self.keys)
        for offsets, plan, leaves, masks in self._parts:
            steps, beyond = self._around(found, offsets)
            if leaves:
                own = plan.gather(steps, outs and [outs[at] for at in leaves], tensors and not filled)
                for at, column in zip(leaves, own, strict=True):
                    if filled and offsets.ndim:
                        column = self._filled(at, column, beyond)
                    columns[at] = column.in_lists(len(offsets)) if type(column) is Ragged and offsets.ndim else column
            for at in masks:
                if outs and outs[at] is not None:
                    columns[at], to_numpy(outs[at], self.keys[at])[...] = outs[at], beyond
                else:
                    columns[at] = beyond if at == masks[0] else beyond.copy()
        return columns

    def sources_of(self, numbers: Array) -> Iterator[tuple[Plan, Array]]:
        for first in range(0, numbers.size, self._block):
            found = self._windows.anchors.find(numbers.ravel()[first : first + self._block])
            yield from ((part.plan, self._around(found, part.offsets)[0]) for part in self._parts if part.leaves)

    def sizes(self, numbers: Array) -> Array:
        return self._over_steps(numbers, LeafPlan.sizes, np.maximum)

    def counts(self, numbers: Array) -> Array:
        return self._over_steps(numbers, LeafPlan.counts, np.add)

    def _over_steps(self, numbers: Array, measure: Callable[[LeafPlan, Array], Array], combine: np.ufunc) -> Array:
        """A measure of the steps of each window, combined. A step that is filled in is empty."""
        found, (part,) = [], self._parts
        for first in range(0, len(numbers) or 1, self._block):
            steps, beyond = self._around(self._windows.anchors.find(numbers[first : first + self._block]), part.offsets)
            own = measure(part.plan.leaves[0], steps.ravel())
            own[beyond.ravel() & self._windows.offsets.filled] = 0
            found.append(combine.reduce(own.reshape(len(steps), part.offsets.size, *own.shape[1:]), axis=1))
        return np.concatenate(found)

    def _around(self, found: Array, offsets: Array) -> tuple[Array, Array]:
        """The row numbers of the steps of some windows, and which of those stand in for a step beyond an edge."""
        _, steps, starts, lengths = self._windows.timeline
        positions = np.empty(shape := found.shape[1:] + offsets.shape, INT64)
        beyond = np.empty(shape, bool)
        kernels.steps_around(found, starts, lengths, self._windows.stride, offsets, positions, beyond)
        return np.asarray(steps.take(positions)), beyond

    def _filled(self, at: int, column: Any, beyond: Array) -> Any:
        if type(column) is Ragged:
            return column.emptied(beyond)
        to_numpy(column, self.keys[at])[beyond] = self._windows.offsets.fills[self.keys[at]]
        return column
