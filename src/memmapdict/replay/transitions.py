"""Reading steps as transitions: next observations, stacked frames, n-step returns and windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict import kernels
from memmapdict.batch.ragged import Column
from memmapdict.disk.ring import Copied, TooFewRows
from memmapdict.engine.copier import Copier
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels.links import EPISODE, LAST_TAIL, OLDEST, PREVIOUS, STEPS, TAIL_OWNER
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay.readers import Reader
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import DISCOUNT, NEXT_OBS, OBS, REWARD, TERMINATED, TRUNCATED, under, with_next_obs
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show


class Options(NamedTuple):
    """`length` is None for single steps."""

    length: int | None = None
    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1


class Transitions(Reader):
    """The columns are the observations, the other fields, the reward, the flags, the next observations, and so on."""

    def __init__(self, ring: Ring, weighted: bool, options: Options) -> None:
        stored, frames = ring.store.schema.fields, options.frame_stack
        self._links = ring.arrays["links"]
        self._length, self._behind = options.length or 1, frames - 1
        self._ahead = min(options.n_step, ring.capacity)  # no episode has more live steps than that
        self._summed = options.n_step > 1
        self._form, self._stack = (self._length, self._ahead, frames), (frames,) if frames > 1 else ()
        self.inner = () if options.length is None else (options.length,)
        self.links_needed = self._behind + self._length if self._behind or self._length > 1 else 0

        obs = under(stored, OBS)
        if self._stack:
            for key, field in obs.items():
                if field.varying_dims:
                    raise SchemaError(f"{show(key)} varies in size, so its frames cannot be stacked")
            obs = {key: Field(field.dtype, (frames, *field.shape)) for key, field in obs.items()}
        flags = (TERMINATED, TRUNCATED)
        others = [key for key in stored if key not in obs and key not in (REWARD, *flags)]
        own = (*(() if self._stack else obs), *others, *(() if self._summed else (REWARD, *flags)))
        #: All that lies in the first step's own slot; and for a sum of steps, what does not.
        self._own = Copier(ring.store, own) if own else None
        self._rewards, self._flags = Copier(ring.store, (REWARD,)), Copier(ring.store, flags)
        reward = stored[REWARD]
        # With as many dims as the reward, so that `reward + discount * value` never pairs one step with another.
        discount = Field("float64" if reward.dtype == "float64" else "float32", (1,) * len(reward.shape))
        self._unit = discount.shape
        fields: dict[Key, Field] = {
            **obs,
            **{key: stored[key] for key in others},
            REWARD: Field(discount.dtype, reward.shape) if self._summed else reward,
            **{key: stored[key] for key in flags},
            **{(NEXT_OBS, *key[1:]): field for key, field in obs.items()},
            DISCOUNT: discount,
        }
        super().__init__(ring, weighted, fields, with_next_obs(ring.store.schema).groups)
        self._obs_count, self._powers = len(obs), options.gamma ** np.arange(self._ahead + 1)
        self._discounts = self._powers.astype(discount.numpy)
        self._zero, self._gamma = np.zeros((), discount.numpy), np.array(self._discounts[1])

    def read(self, ids: Array, first: int, stop: int, outs: Sequence[Array | None] | None) -> Copied[list[Column]]:
        ring, shape, leaves = self.ring, (len(ids), *self.inner), self._obs_count
        places, found = self._follow(ids, first, stop, self._behind + self._length + self._ahead)
        tails = ring.final_observations()
        frames, slots = np.empty((2, *shape, *self._stack), INT64), np.empty((self._ahead, *shape), INT64)
        row_ids, taken = np.empty(shape, INT64), np.empty(shape, INT64)
        doubtful, least = kernels.arrange(
            places, found, first, ring.capacity, tails.slots, self._form, frames, slots, row_ids, taken
        )

        columns: list[Any] = tails.frames.gather_places(frames[0], outs and outs[:leaves]) if self._stack else []
        if self._own:
            columns += self._own.gather_places(slots[0], outs and outs[len(columns) :][: len(self._own.keys)])
        if self._summed:
            columns += [self._returns(slots, taken), *self._flags.gather_places(slots[-1])]
        ended = columns[-2].reshape(shape)
        discount = np.where(ended, self._zero, self._discounts[taken] if self._summed else self._gamma)
        columns += tails.frames.gather_places(frames[1], outs and outs[len(columns) :][:leaves])
        columns += (discount.reshape(shape + self._unit) if self._unit else discount, row_ids)

        if doubtful:
            kernels.load(tails.owners, 0)  # the fence between the copies and the look at the tails' owners
            if (torn := tails.owners[found[LAST_TAIL]] != found[TAIL_OWNER]).any():
                if ring.live() == (first, stop):
                    raise FormatError(
                        f"{ring.path}: the links of the step with id {ids[torn][0]} are damaged. Did the machine lose "
                        "power before a flush? clear() makes the buffer usable again."
                    )
                found[OLDEST, torn] = least = -1
        return columns, least, found[OLDEST]

    def eligible(self, ids: Array, first: int, stop: int) -> Array:
        return self._follow(ids, first, stop, self._behind + self._length + 1)[1][STEPS] == self._length

    def all_eligible(self, first: int, stop: int) -> Array:
        ids = np.arange(first, stop)
        if not self.links_needed:
            return ids
        episodes = self._links[ids % self.ring.capacity, EPISODE]
        order = episodes.argsort(kind="stable")
        ids = ids[order]
        _, starts, sizes = np.unique(episodes[order], return_index=True, return_counts=True)
        # Where an episode's start was evicted, its first live steps serve only as frames for the later ones.
        lost = np.where(self._links[ids[starts] % self.ring.capacity, PREVIOUS] >= 0, self._behind, 0)
        rank = np.arange(len(ids)) - starts.repeat(sizes)
        ids = ids[(rank >= lost.repeat(sizes)) & (rank + self._length <= sizes.repeat(sizes))]
        if len(ids):
            return ids
        if (longest := int((sizes - lost).max())) > 0:
            raise TooFewRows(
                f"no episode has {self._length:,} steps to draw: the longest has {longest:,}. Ask for a shorter "
                "`length`, or add more steps first."
            )
        raise TooFewRows(
            f"no step still has the frames for frame_stack={self._behind + 1}. Add more steps, stack fewer frames, or "
            "use a larger capacity."
        )

    def _follow(self, ids: Array, first: int, stop: int, width: int) -> tuple[Array, Array]:
        places, found = np.empty((len(ids), width), INT64), np.empty((4, len(ids)), INT64)
        kernels.follow(self._links, ids, first, stop, self._behind, places, found)
        return places, found

    def _returns(self, slots: Array, taken: Array) -> Array:
        """The discounted sum of each transition's rewards."""
        rewards: Any = self._rewards.gather_places(slots)[0]
        rewards = rewards.astype(np.float64).reshape(len(slots), taken.size, -1)
        rewards[np.arange(len(slots))[:, None] >= taken.ravel()] = 0  # not times zero, as one may be infinite
        with np.errstate(all="ignore"):
            rewards *= self._powers[:-1, None, None]
            summed = rewards.sum(axis=0).astype(self._zero.dtype)
        return summed.reshape(taken.shape + self.form.fields[REWARD].shape)
