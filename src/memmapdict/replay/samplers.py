"""Samplers choose the ids of rows. They never touch data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from memmapdict import kernels
from memmapdict.batch.casts import to_numpy
from memmapdict.kernels import sumtree
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay.files import BUSY
from memmapdict.replay.priorities import Priorities
from memmapdict.replay.ring import Ring

#: Ids, and their importance weights if there are such.
Drawn = tuple[Array, Array | None]


class Uniform:
    """Every live row is as likely as any other. The other samplers are variations of this one."""

    weighted = False
    #: Whether draws are independent of each other, so that spare ones may be thrown away.
    independent = True

    def draw(self, first: int, stop: int, count: int, rng: np.random.Generator, beta: float) -> Drawn:
        """Up to `count` ids from `[first, stop)`."""
        ids = np.empty(count, INT64)
        kernels.even_draw(first, stop, rng.random(count), ids)  # a third of the time of `integers`; even to 53 bits
        return ids, None

    def among(self, ids: Array, count: int, rng: np.random.Generator, beta: float) -> Drawn:
        """`count` of these ids, or none if none of them can be drawn."""
        return ids[rng.integers(0, len(ids), count)], None


class Prioritized(Uniform):
    """A weight is `(N * P(i)) ** -beta` over the largest such figure in the buffer."""

    weighted = True

    def __init__(self, ring: Ring, priorities: Priorities) -> None:
        self._ring, self._priorities = ring, priorities

    def draw(self, first: int, stop: int, count: int, rng: np.random.Generator, beta: float) -> Drawn:
        tree = self._priorities
        if tree.words[BUSY]:
            self._ring.mend_if_abandoned()
        points, ids, weights = rng.random(count), np.empty(count, INT64), np.empty(count, np.float32)
        kept = kernels.tree_draw(tree.leaves, tree.nodes, first, stop, tree.capacity, beta, points, ids, weights)
        return (ids, weights) if kept == count else (ids[:kept], weights[:kept])

    def among(self, ids: Array, count: int, rng: np.random.Generator, beta: float) -> Drawn:
        values = self._priorities.leaves[ids % self._ring.capacity]
        ids, values = ids[values > 0], values[values > 0]
        if not len(ids):
            return ids, None
        chosen = rng.choice(len(ids), count, p=values / values.sum())
        return ids[chosen], sumtree.weights_of(values[chosen], self._priorities.least, beta)


class Custom(Uniform):
    """The user's own: `choose(row_ids, count, rng)` gives `count` ids, or a tuple of those and their weights."""

    independent = False

    def __init__(self, choose: Callable[..., Any]) -> None:
        if not callable(choose):
            raise TypeError(f"a sampler is called as sampler(row_ids, count, rng), and {choose!r:.40} cannot be")
        self.choose, self.weighted = choose, bool(getattr(choose, "weighted", False))

    def draw(self, first: int, stop: int, count: int, rng: np.random.Generator, beta: float) -> Drawn:
        answer, weights = self.choose(range(first, stop), count, rng), None
        if self.weighted:
            if not isinstance(answer, tuple) or len(answer) != 2:
                raise TypeError("a sampler with `weighted` set must return a tuple of the ids and their weights")
            answer, weights = answer[0], to_numpy(answer[1], ("weights",)).astype(np.float32)
        ids = to_numpy(answer, ("row_id",))
        if ids.shape != (count,) or ids.dtype.kind not in "iu" or (weights is not None and weights.shape != (count,)):
            raise ValueError(
                f"the sampler was asked for {count:,} integer ids{' and as many weights' if self.weighted else ''}, "
                f"and its ids are {ids.dtype}{list(ids.shape)}. To return weights too, set its `weighted` to True."
            )
        low, high = int(ids.min()), int(ids.max())
        if low < first or high >= stop:
            raise IndexError(f"the sampler chose the id {low if low < first else high}, outside range({first}, {stop})")
        return ids.astype(INT64), weights
