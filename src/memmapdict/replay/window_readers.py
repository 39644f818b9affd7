"""Readers that walk from each drawn step to others, and read those as transitions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict.batch.casts import to_numpy
from memmapdict.batch.ragged import Ragged
from memmapdict.disk.ring import Copied, TooFewRows
from memmapdict.engine.offsets import Offsets
from memmapdict.errors import SchemaError
from memmapdict.kernels.links import ENV, EPISODE, LEAP
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay.readers import Reader
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import DISCOUNT, NEXT_OBS, OBS, REWARD, ROW_ID, TERMINATED, TRUNCATED
from memmapdict.replay.step_links import StepLinks
from memmapdict.replay.transitions import Options, Transitions
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show

IS_FIRST = ("is_first",)
#: What depends on `n_step`.
_OF_SPANS = {NEXT_OBS, *REWARD, *TERMINATED, *TRUNCATED, *DISCOUNT}


class _Part(NamedTuple):
    """The leaves that share their offsets."""

    reader: Reader
    #: Which of the steps that are visited it reads: an array, or the anchor's position.
    steps: Any
    #: For each of the reader's columns, its position in the batch, or None if it is not wanted.
    positions: list[int | None]


class _AsStored(Reader):
    """Some leaves of the ring."""

    def __init__(self, ring: Ring, backend: str, keys: list[Key]) -> None:
        self._plan = ring.plan.select(tuple(keys))
        super().__init__(ring, False, backend, self._plan.fields, {})

    def read(self, ids: Array, first: int, stop: int, outs: Sequence[Any] | None, tensors: bool) -> Copied[list[Any]]:
        return [*self._plan.gather_slots(ids % self.ring.capacity, outs and outs[:-1], tensors), ids], first, ids


class AtOffsets(Reader):
    """Each key of a transition at its own offsets from the drawn step, the anchor. Then come the masks."""

    def __init__(self, links: StepLinks, weighted: bool, backend: str, options: Options) -> None:
        whole = Transitions(links, False, backend, options).batch_type
        fields = {key: field for key, field in whole.fields.items() if key != ROW_ID}
        self._offsets = offsets = Offsets(options.offsets, options.edge, fields, whole.groups)
        super().__init__(links.ring, weighted, backend, offsets.fields, whole.groups)
        self._links, position = links, {key: at for at, key in enumerate(offsets.fields)}

        seen = [int(own.min()) for key, own in offsets.steps.items() if key[0] in (OBS, NEXT_OBS)]
        #: How far back the offsets and the stacked frames reach. None of those steps may have been evicted.
        self._back = max(offsets.before, options.frame_stack - 1 - min([0, *seen]))
        named = [*offsets.steps.values(), *offsets.masks.values()]
        visited = np.unique(np.concatenate([[-self._back, 0, offsets.after], *named]))
        self._visited = visited[None]
        self._ends = np.array([[-self._back, offsets.after if offsets.edge is None else 0]], INT64)
        span = min(int(np.ptp(self._ends)), self.ring.capacity)
        self.links_needed = min(span, span // LEAP + LEAP)

        alike: dict[bytes | None, list[Key]] = {}
        for key in fields:
            alike.setdefault(offsets.steps[key].tobytes() if key in offsets.steps else None, []).append(key)
        self._parts = []
        for keys in alike.values():
            reader = _reader_of(keys, links, backend, options)
            positions = [position[key] if key in keys else None for key in reader.batch_type.fields]
            self._parts.append(_Part(reader, visited.searchsorted(offsets.steps.get(keys[0], 0)), positions))
        self._masks = [(position[key], visited.searchsorted(own)) for key, own in offsets.masks.items()]
        #: The leaves that are filled beyond an edge, or are lists.
        self._finished = [
            (position[key], visited.searchsorted(own), offsets.fills.get(key))
            for key, own in offsets.steps.items()
            if offsets.filled or fields[key].varying_dims
        ]

    def read(self, ids: Array, first: int, stop: int, outs: Sequence[Any] | None, tensors: bool) -> Copied[list[Any]]:
        reached, offsets = self._links.walk(ids, self._visited, first, stop)
        columns: list[Any] = [*[None] * len(self._offsets.fields), ids]
        oldest, least = reached[:, 0], first
        if self.links_needed and not (fit := self._fit(reached, offsets)).all():
            self._links.blame_writers(ids[~fit], first, stop)
            oldest, least = np.where(fit, oldest, -1), -1
        for reader, steps, positions in self._parts:
            own = reached.take(steps, axis=1)
            given = outs and [None if at is None else outs[at] for at in positions]
            found, part_least, part_oldest = _read_shaped(reader, own, first, stop, given, tensors)
            if part_least < first:
                oldest, least = np.minimum(oldest, part_oldest.reshape(len(ids), -1).min(axis=1)), -1
            for at, column in zip(positions, found, strict=True):
                if at is not None:
                    columns[at] = column
        beyond = offsets != self._visited
        for at, steps in self._masks:
            columns[at] = beyond.take(steps, axis=1)
        for at, steps, fill in self._finished:
            if fill is not None:
                to_numpy(columns[at], ())[beyond.take(steps, axis=1)] = fill
                continue
            if self._offsets.filled:
                columns[at] = columns[at].emptied(beyond.take(steps, axis=1))
            columns[at] = columns[at].in_lists(len(steps))
        return columns, least, oldest

    def eligible(self, ids: Array, first: int, stop: int) -> Array:
        return self._fit(*self._links.walk(ids, self._ends, first, stop))

    def all_eligible(self, first: int, stop: int) -> Array:
        before, after = self._links.neighbours(first, stop, EPISODE)
        offsets, fit = self._offsets, (before >= self._back) | ~self._links.lost_start(first, stop)
        if offsets.edge is None:
            span, longest = offsets.before + 1 + offsets.after, int(after.max()) + 1
            if span > longest:
                raise TooFewRows(
                    f"no episode has the {span:,} steps that `offsets` span: the longest has {longest:,}. Give "
                    'edge="repeat" or nearer offsets, or add more steps first.'
                )
            fit &= (before >= offsets.before) & (after >= offsets.after)
        if not fit.any():
            raise TooFewRows(
                f"no step that could be drawn still has the {self._back:,} before it. Add more steps, look less far "
                "back, or use a larger capacity."
            )
        return first + np.flatnonzero(fit)

    def _fit(self, reached: Array, offsets: Array) -> Array:
        """Which walks show that their anchor can be drawn. Their first and last columns are the farthest."""
        fit = (offsets[:, 0] == -self._back) | self._links.are_first(reached[:, 0])
        if self._offsets.edge is None:
            fit &= (offsets[:, 0] <= -self._offsets.before) & (offsets[:, -1] == self._offsets.after)
        return fit


class AcrossEpisodes(Reader):
    """Consecutive transitions of one env, whichever episodes they are in, and then `is_first`."""

    def __init__(self, links: StepLinks, weighted: bool, backend: str, options: Options) -> None:
        self._steps = Transitions(links, False, backend, options._replace(length=None))
        whole = self._steps.batch_type
        if IS_FIRST in whole.fields or IS_FIRST in whole.groups:
            raise SchemaError(
                f"windows across episodes have an {show(IS_FIRST)} of their own, so a field cannot be called that. "
                "Rename the field, or leave it out of the steps that you add."
            )
        fields = {key: field for key, field in whole.fields.items() if key != ROW_ID}
        super().__init__(links.ring, weighted, backend, {**fields, IS_FIRST: Field("bool")}, whole.groups)
        self._links, self._length = links, options.length or 1
        self._visited = np.arange(self._length, dtype=INT64)[None]
        self.inner, self.links_needed = (self._length,), self._length + self._steps.links_needed

    def read(self, ids: Array, first: int, stop: int, outs: Sequence[Any] | None, tensors: bool) -> Copied[list[Any]]:
        reached, offsets = self._links.walk(ids, self._visited, first, stop, True)
        given = outs and [*outs[: len(self._steps.batch_type.fields) - 1], None]
        columns, least, oldest = _read_shaped(self._steps, reached, first, stop, given, tensors)
        columns.insert(-1, self._links.are_first(reached))
        oldest = oldest.reshape(reached.shape).min(axis=1)
        if (short := offsets[:, -1] < self._length - 1).any():
            self._links.blame_writers(ids[short], first, stop)
            oldest[short] = least = -1
        return columns, least, oldest

    def eligible(self, ids: Array, first: int, stop: int) -> Array:
        fit = self._links.walk(ids, self._visited[:, -1:], first, stop, True)[1][:, 0] == self._length - 1
        return fit & self._steps.eligible(ids, first, stop) if self._steps.links_needed else fit

    def all_eligible(self, first: int, stop: int) -> Array:
        ids = self._steps.all_eligible(first, stop)
        room = self._links.neighbours(first, stop, ENV)[1][ids - first] + 1
        if room.max() < self._length:
            raise TooFewRows(
                f"no env has {self._length:,} steps to draw: the most that one has is {room.max():,}. Ask for a "
                "shorter `length`, or add more steps first."
            )
        return ids[room >= self._length]


def _reader_of(keys: list[Key], links: StepLinks, backend: str, options: Options) -> Reader:
    """One that follows no more links than these keys of a transition depend on."""
    names = {key[0] for key in keys}
    frames = options.frame_stack if names & {OBS, NEXT_OBS} else 1
    n_step = options.n_step if names & _OF_SPANS else 1
    if frames == n_step == 1 and links.ring.plan.fields.keys() >= {*keys}:
        return _AsStored(links.ring, backend, keys)
    return Transitions(links, False, backend, options._replace(frame_stack=frames, n_step=n_step), keys)


def _read_shaped(
    reader: Reader, ids: Array, first: int, stop: int, outs: Sequence[Any] | None, tensors: bool
) -> Copied[list[Any]]:
    """`reader.read`, with dense columns in the shape of the ids."""
    if ids.ndim == 1:
        return reader.read(ids, first, stop, outs, tensors)
    columns, least, oldest = reader.read(ids.ravel(), first, stop, outs, False)
    for at, column in enumerate(columns):
        if not isinstance(column, Ragged) and not (outs and column is outs[at]):
            columns[at] = column.reshape(ids.shape + column.shape[1:])
    return columns, least, oldest
