"""Where steps lie in time: which come before and after one, in its episode or in its env."""

from __future__ import annotations

import numpy as np

from memmapdict import kernels
from memmapdict.disk.ring import Copied, read_live
from memmapdict.errors import FormatError
from memmapdict.kernels.links import EPISODE, PREVIOUS
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy
from memmapdict.replay.arguments import live
from memmapdict.replay.ring import Ring


class StepLinks:
    """The links of a ring of steps, as one handle knows them. The live ids are `[first, stop)`."""

    def __init__(self, ring: Ring) -> None:
        self.ring, self.table = ring, ring.arrays["links"]

    def walk(self, ids: Array, wanted: Array, first: int, stop: int, across: bool = False) -> tuple[Array, Array]:
        """The ids at the `wanted` offsets or nearest to them, and their real offsets, as for `kernels.walk`."""
        shape = len(ids), wanted.shape[1]
        reached, offsets = np.empty(shape, INT64), np.empty(shape, INT64)
        kernels.walk(self.table, self._leaps, ids, first, stop, across, wanted, reached, offsets)
        return reached, offsets

    def shift(self, ids: Array, steps: Array) -> tuple[Array, Array]:
        """`walk` for a user's ids, in their shape, while writers go on. `steps` has that shape too, or one item."""
        flat, wanted = ids.ravel(), steps.ravel()[:, None]

        def walk(first: int, stop: int, _: object) -> Copied[tuple[Array, Array]]:
            reached, offsets = self.walk(live(self.ring.path, flat, first, stop), wanted, first, stop)
            return (reached.reshape(ids.shape), offsets.reshape(ids.shape)), first, np.minimum(flat, reached[:, 0])

        return read_live(self.ring, walk)

    def are_first(self, ids: Array) -> Array:
        """Which of these steps start their episode."""
        return self.table[ids % self.ring.capacity, PREVIOUS] < 0

    def lost_start(self, first: int, stop: int) -> Array:
        """For each live step, whether the start of its episode was evicted."""
        return self.table[np.arange(first, stop) % self.ring.capacity, EPISODE] < first

    def neighbours(self, first: int, stop: int, shared: int) -> tuple[Array, Array]:
        """For each live step, how many live ones before and after it have the same EPISODE, or the same ENV."""
        labels = self.table[np.arange(first, stop) % self.ring.capacity, shared]
        order = labels.argsort(kind="stable")
        _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
        before, after = np.empty_like(order), np.empty_like(order)
        before[order] = rank = np.arange(len(order)) - starts.repeat(sizes)
        after[order] = sizes.repeat(sizes) - 1 - rank
        return before, after

    def blame_writers(self, ids: Array, first: int, stop: int) -> None:
        """These steps are not linked as they were a moment ago. Raise unless a writer can have done that."""
        if self.ring.live() == (first, stop):
            raise FormatError(
                f"{self.ring.path}: the links of the step with id {ids[0]} are damaged. Did the machine lose "
                "power before a flush? Put back a snapshot if there is one. Otherwise md.open still reads the "
                "steps, and clear() drops them all and makes the buffer usable again."
            )

    @lazy
    def _leaps(self) -> Array:
        """Its pages take memory only once long walks have passed their slots."""
        return np.zeros((2, self.ring.capacity), INT64)
