"""Reading steps as transitions: next observations, stacked frames, n-step returns and windows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from memmapdict import kernels
from memmapdict.batch.casts import to_numpy
from memmapdict.disk.ring import Copied, TooFewRows
from memmapdict.engine.offsets import REPEAT, Offsets
from memmapdict.engine.plan import Plan
from memmapdict.engine.source import Segment, Source, Table
from memmapdict.errors import SchemaError
from memmapdict.kernels.links import EPISODE, LAST_TAIL, OLDEST, STEPS, TAIL_OWNER
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay.final_observations import FinalObservations
from memmapdict.replay.readers import Reader
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import (
    DISCOUNT,
    NEXT_OBS,
    OBS,
    REWARD,
    ROW_ID,
    TERMINATED,
    TRUNCATED,
    under,
    with_next_obs,
)
from memmapdict.replay.step_links import StepLinks
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show

#: Links are followed so many steps ahead, and further only while an episode goes on, whatever `n_step` is.
_FIRST_AHEAD = 16
#: Past that, and in looking for whole windows, about so many links are followed at a time.
_BLOCK_LINKS = 1 << 18


class Options(NamedTuple):
    """`length` is None for single steps. The last two are for the readers in window_readers.py."""

    length: int | None = None
    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1
    edge: Any = None
    across: bool = False
    offsets: Any = None


class _Trace(NamedTuple):
    """Where the parts of some transitions lie, and their returns. The first dim of each array is that of the ids."""

    #: The places of the observations, and the slots of the first and the last steps.
    obs: Array
    next_obs: Array
    first: Array
    last: Array
    row_ids: Array
    #: How many steps each spans.
    taken: Array
    #: What `follow` found for each id.
    found: Array
    returns: Array | None


class Parts(Source):
    """The leaves of a transition as they are stored. Slots past the ring's capacity are tails."""

    def __init__(self, ring: Ring, finals: FinalObservations, row_maps: dict[Key, str | None]) -> None:
        self.finals, self._row_maps = finals, row_maps
        stored = ring.store.schema.fields
        names = {key: (OBS, *key[1:]) if key[0] == NEXT_OBS else key for key in row_maps}
        fields = {key: stored.get(name, Field("int64")) for key, name in names.items()}
        self.mixed = {
            key for key, name in names.items() if row_maps[key] in (OBS, NEXT_OBS) and finals.field(name) != fields[key]
        }
        self.schema = Schema._of(fields | {key: replace(fields[key], codec=None) for key in self.mixed}, {})
        self._segments = [Segment(ring.store, names, 0, ring.capacity), Segment(finals, names, 0, finals.slots)]

    def row_map_of(self, key: Key) -> str | None:
        return self._row_maps[key]

    def segments(self, key: Key) -> Sequence[Segment]:
        return self._segments if self._row_maps[key] in (OBS, NEXT_OBS) else self._segments[:1]

    def tables(self) -> list[Table]:
        return [segment.table for segment in self._segments]


class Transitions(Reader):
    """The columns are the observations, the other fields, the reward, the flags, the next observations, and so on."""

    def __init__(
        self, links: StepLinks, weighted: bool, backend: str, options: Options, only: Collection[Key] | None = None
    ) -> None:
        """With `only`, the other keys may be left out."""
        self._links, ring = links, links.ring
        stored, frames = ring.store.schema.fields, options.frame_stack
        self._length, self._behind = options.length or 1, frames - 1
        self._ahead = min(options.n_step, ring.capacity)  # no episode has more live steps than that
        self._summed = options.n_step > 1
        self._stack = (frames,) if frames > 1 else ()
        self.inner = () if options.length is None else (options.length,)
        self.links_needed = self._behind + self._length if self._behind or self._length > 1 else 0

        obs = under(stored, OBS)
        if self._stack:
            for key, field in obs.items():
                if field.varying_dims:
                    raise SchemaError(f"{show(key)} varies in size, so its frames cannot be stacked")
            obs = {key: Field(field.dtype, (frames, *field.shape)) for key, field in obs.items()}
        flags = (TERMINATED, TRUNCATED)
        others = {key: field for key, field in stored.items() if key not in obs and key not in (REWARD, *flags)}
        following = {(NEXT_OBS, *key[1:]): field for key, field in obs.items()}
        if only is not None:
            obs, others, following = (
                {key: field for key, field in part.items() if key in only} for part in (obs, others, following)
            )
        reward = stored[REWARD]
        # With as many dims as the reward, so that `reward + discount * value` never pairs one step with another.
        discount = Field("float64" if reward.dtype == "float64" else "float32", (1,) * len(reward.shape))
        self._unit = (1,) * len(reward.shape)
        summed = Field(discount.dtype, reward.shape) if self._summed else reward
        #: The fields, in groups that share their slots. All that lies in the first step's own slot is copied at once.
        parts: list[tuple[str | None, dict[Key, Field]]] = [
            (OBS if self._stack else "first", obs),
            ("first", others),
            (None if self._summed else "first", {REWARD: summed}),
            ("last" if self._summed else "first", {key: stored[key] for key in flags}),
            (NEXT_OBS, following),
            (None, {DISCOUNT: discount}),
        ]
        fields = {key: field for _, part in parts for key, field in part.items()}
        super().__init__(ring, weighted, backend, fields, with_next_obs(ring.store.schema).groups)
        self._row_maps = {key: name for name, part in parts for key in part} | {ROW_ID: None}
        self._plan = Plan(Parts(ring, ring.final_observations(), self._row_maps), "numpy")
        self._reward_at, self._powers = len(obs) + len(others), options.gamma ** np.arange(self._ahead + 1)
        self._discounts = self._powers.astype(discount.numpy)
        self._rewards, self._terminated = ring.plan.leaf(REWARD), stored[TERMINATED]
        edge = Offsets(1, options.edge, obs | following if self._stack else {})
        self._repeats = bool(self._stack) and edge.edge == REPEAT
        #: The position, places and value of each leaf whose frames before an episode are not those of tail 0.
        self._fills = [
            (at, key[0], edge.fills[key]) for at, key in enumerate(fields) if key in edge.fills and edge.edge != 0
        ]

    def read(self, ids: Array, first: int, stop: int, outs: Sequence[Any] | None, tensors: bool) -> Copied[list[Any]]:
        ring, shape, ahead = self.ring, (len(ids), *self.inner), min(self._ahead, _FIRST_AHEAD)
        tails, plan = ring.final_observations(), self._plan
        if plan.source.finals is not tails:  # type: ignore[attr-defined]
            plan = self._plan = Plan(Parts(ring, tails, self._row_maps), "numpy")
        trace, doubtful, least = self._trace(ids, first, stop, ahead, tails.slots)
        found = trace.found.T
        while ahead < self._ahead and len(going_on := np.flatnonzero(found[STEPS] >= ahead)):
            ahead, doubtful = min(4 * ahead, self._ahead), True
            for block in _blocks(going_on, self._length * ahead):
                further, _, oldest = self._trace(ids[block], first, stop, ahead, tails.slots)
                least = min(least, oldest)
                for whole, part in zip(trace, further, strict=True):
                    whole[block] = part  # type: ignore[index]

        at = self._reward_at
        # What is computed from must come as arrays.
        outs = list(outs) if outs else [None] * len(self._row_maps)
        ended = outs[at + 1] = np.empty(shape + self._terminated.shape, self._terminated.numpy)  # type: ignore[type-var]
        by_map = {"first": trace.first, "last": trace.last, OBS: trace.obs, NEXT_OBS: trace.next_obs}
        columns = plan.gather_slots(by_map, outs, tensors)
        for leaf, name, fill in self._fills:
            places = by_map[name].ravel()
            to_numpy(columns[leaf], ()).reshape(len(places), -1)[places == ring.capacity] = fill
        if self._summed:
            columns[at] = trace.returns
        discount = self._discounts.take(trace.taken)
        discount[ended.reshape(shape).astype(bool, copy=False)] = 0
        columns[-2:] = discount.reshape(shape + self._unit) if self._unit else discount, trace.row_ids

        if doubtful:
            kernels.load(tails.owners, 0)  # the fence between the copies and the look at the tails' owners
            if (torn := tails.owners[found[LAST_TAIL]] != found[TAIL_OWNER]).any():
                self._links.blame_writers(ids[torn], first, stop)
                found[OLDEST, torn] = least = -1
        return columns, least, found[OLDEST]

    def eligible(self, ids: Array, first: int, stop: int) -> Array:
        if len(ids) > 1 and len(ids) * self.links_needed > _BLOCK_LINKS:
            return np.concatenate([self.eligible(block, first, stop) for block in _blocks(ids, self.links_needed)])
        return self._follow(ids, first, stop, 1)[1][STEPS] == self._length

    def all_eligible(self, first: int, stop: int) -> Array:
        ids = np.arange(first, stop)
        if not self.links_needed:
            return ids
        before, after = self._links.neighbours(first, stop, EPISODE)
        # Where an episode's start was evicted, its first live steps serve only as frames for the later ones.
        room = (after + 1) * ((before >= self._behind) | ~self._links.lost_start(first, stop))
        if (longest := int(room.max())) >= self._length:
            return ids[room >= self._length]
        if longest:
            raise TooFewRows(
                f"no episode has {self._length:,} steps to draw: the longest has {longest:,}. Ask for a shorter "
                "`length`, pass across=True, or add more steps first."
            )
        raise TooFewRows(
            f"no step still has the frames for frame_stack={self._behind + 1}. Add more steps, stack fewer frames, or "
            "use a larger capacity."
        )

    def _trace(self, ids: Array, first: int, stop: int, ahead: int, tails: int) -> tuple[_Trace, bool, int]:
        """Transitions of at most `ahead` steps, and what `arrange` returns."""
        shape, form = (len(ids), *self.inner), (self._length, ahead, self._behind + 1)
        places, found = self._follow(ids, first, stop, ahead)
        if self._repeats:
            earlier = places[:, : self._behind]
            missing = earlier == self.ring.capacity
            np.copyto(earlier, places[np.arange(len(ids)), missing.sum(axis=1), None], where=missing)
        frames, slots = np.empty((2, *shape, *self._stack), INT64), np.empty((ahead, *shape), INT64)
        row_ids, taken = np.empty(shape, INT64), np.empty(shape, INT64)
        doubtful, least = kernels.arrange(
            places, found, first, self.ring.capacity, tails, form, frames, slots, row_ids, taken
        )
        returns = self._returns(self._rewards.gather_slots(slots)[0], taken) if self._summed else None
        return _Trace(frames[0], frames[1], slots[0], slots[-1], row_ids, taken, found.T, returns), doubtful, least

    def _follow(self, ids: Array, first: int, stop: int, ahead: int) -> tuple[Array, Array]:
        width = self._behind + self._length + ahead
        places, found = np.empty((len(ids), width), INT64), np.empty((4, len(ids)), INT64)
        kernels.follow(self._links.table, ids, first, stop, self._behind, places, found)
        return places, found

    def _returns(self, rewards: Array, taken: Array) -> Array:
        """The discounted sum of each transition's rewards, which are along the first dim."""
        rewards = rewards.astype(np.float64).reshape(len(rewards), taken.size, -1)
        rewards[np.arange(len(rewards))[:, None] >= taken.ravel()] = 0  # not times zero, as one may be infinite
        with np.errstate(all="ignore"):
            rewards *= self._powers[: len(rewards), None, None]
            summed = rewards.sum(axis=0).astype(self._discounts.dtype)
        return summed.reshape(taken.shape + self.batch_type.fields[REWARD].shape)


def _blocks(ids: Array, links_each: int) -> list[Array]:
    size = max(_BLOCK_LINKS // links_each, 1)
    return [ids[start : start + size] for start in range(0, len(ids), size)]
