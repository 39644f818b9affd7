"""The steps of one `EpisodeBuffer`, on their way into another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from memmapdict.container.leaf import Leaf
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.errors import warn
from memmapdict.kernels.links import ENV, EPISODE, TAIL, successors
from memmapdict.kernels.types import Array
from memmapdict.replay.new_rows import NewRows
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import NEXT_OBS, with_next_obs
from memmapdict.replay.step_blocks import StepBlocks
from memmapdict.replay.step_links import StepLinks
from memmapdict.replay.transitions import Parts
from memmapdict.schema import Field, Key

T = TypeVar("T")


def under_both_locks(source: Ring, target: Ring, work: Callable[[], T]) -> T:
    """They are always taken in one order, so two processes may copy in opposite directions."""
    if source.store.file_id == target.store.file_id:
        return target.store.locked(work)
    if str(source.store.file_id) < str(target.store.file_id):
        return source.under_lock(target.store.locked, work)
    return target.store.locked(source.under_lock, work)


class BufferSteps(StepBlocks):
    """Only for use under both locks. The steps go to so many `envs`, and envs that share one take turns.

    In a copy, the oldest step of an episode that has lost its start would pass for its first.
    """

    def __init__(self, ring: Ring, target: Ring, envs: int) -> None:
        links, (first, stop), capacity = ring.arrays["links"], ring.live(), ring.capacity
        ids = np.arange(first, stop)
        ids = ids[links[ids % capacity, EPISODE] >= first]
        if first < stop and not len(ids):
            raise ValueError(f"{ring.path} has overwritten the start of every episode in it. Copy it with snapshot().")
        if left := stop - first - len(ids):
            warn(f"{ring.path}: {left:,} steps are left out, whose episode has lost its start. snapshot() keeps all.")
        ids = ids[(links[ids % capacity, ENV] // envs).argsort(kind="stable")]
        self._slots, finals = ids % capacity, ring.final_observations()
        #: The env that each step goes to.
        self.envs = links[self._slots, ENV] % envs
        (after, self._going_on), tails = successors(links, ids, stop), links[self._slots, TAIL]
        owned = (tails > 0) & (tails < finals.slots) & (finals.owners.take(tails, mode="clip") == ids)
        if not (sound := self._going_on | owned).all():
            StepLinks(ring).blame_writers(ids[~sound], first, stop)
        self._next_places = np.where(self._going_on, after % capacity, capacity + tails)
        names = {key: NEXT_OBS if key[0] == NEXT_OBS else "first" for key in with_next_obs(ring.store.schema).fields}
        self._plan = Plan(Parts(ring, finals, {**names}), "numpy")
        #: One block is all or nothing. But compressed steps may be many times the memory, once they are decoded.
        self._at_once = not ring.plan.coded or ring.store.file_id == target.store.file_id

    def __len__(self) -> int:
        return len(self._slots)

    def leaves(self, start: int, stop: int) -> dict[Key, Any]:
        own, following = (Selection.of(places[start:stop]) for places in (self._slots, self._next_places))
        return {key: Leaf(self._plan, key, following if key[0] == NEXT_OBS else own) for key in self._plan.fields}

    def check(self, row_type: NewRows) -> None:
        """Raise unless every value fits. The first block is checked before anything is written in any case."""
        for span in list(self._spans(row_type.fields))[1:]:
            self._columns(row_type, *span)

    def _is_last(self, start: int, stop: int) -> Array:
        return ~self._going_on[start:stop]

    def _spans(self, fields: Mapping[Key, Field]) -> Iterator[tuple[int, int]]:
        most = max(len(self), 1) if self._at_once else self._steps_in_a_block(fields)
        return ((start, min(start + most, len(self))) for start in range(0, len(self), most))
