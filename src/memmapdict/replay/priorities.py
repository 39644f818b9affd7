"""The priority of each slot, in a tree that every process maps. Changing it needs the writers' lock."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict import kernels
from memmapdict.batch.casts import to_numpy
from memmapdict.kernels import sumtree
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.replay.files import BUSY, HIGHEST

#: No sum of values up to this can overflow.
_LARGEST = 1e280
_BLOCK = 1 << 18


class Priorities:
    """A slot's *value* is its priority to the power alpha, and zero if it holds no live row.

    BUSY is set for as long as that may not be so, or a node may not match its children. So whoever finds it set while
    holding the lock knows that a writer died, and calls `repair`.
    """

    def __init__(self, arrays: Mapping[str, Array], alpha: float, capacity: int) -> None:
        self.alpha, self.capacity = alpha, capacity
        self.leaves, self.nodes, self.counters = arrays["priorities"], arrays["tree"], arrays["counters"]
        self.words, self._floats = self.counters.data, self.counters.view(np.float64).data
        self._limit = _LARGEST ** (1 / max(alpha, 1))
        self._roots = self.nodes.reshape(2, -1)[:, -sumtree.FAN].data

    @property
    def least(self) -> float:
        """The least value that is above zero."""
        return self._roots[1]

    @property
    def highest(self) -> float:
        """The value that new rows get."""
        return max(self._floats[HIGHEST], 1.0)

    def values_of(self, priority: Any, shape: Shape) -> Array:
        """The flat values for what a user gave as the priorities of rows in this shape."""
        given = to_numpy(priority, ("priority",))
        if given.dtype.kind in "cOSUMm":
            raise TypeError(f"priorities are real numbers, not {given.dtype}")
        if given.shape != shape:
            if given.ndim and given.shape != (*shape, 1):
                hint = ". For one priority a window, give row_id[:, 0]." if given.shape == shape[:-1] else ""
                raise ValueError(f"priority has shape {list(given.shape)}, not {list(shape)} or a scalar{hint}")
            given = given if given.ndim else np.broadcast_to(given, shape)
        values = given.astype(np.float64, order="C").ravel()
        if (sound := kernels.tree_values(values, self.alpha, self._limit)) < len(values):
            raise ValueError(
                f"a priority must be from 0 to {self._limit:.0e}, and one is {values[sound]}. For a TD error, give its "
                "absolute value."
            )
        return values

    def begin(self) -> None:
        kernels.store(self.counters, BUSY, 1)

    def forget_highest(self) -> None:
        self._floats[HIGHEST] = 0

    def repair(self, first: int, stop: int) -> None:
        """Make the whole tree anew from the values of the live rows."""
        self.begin()
        if not 0 <= self._floats[HIGHEST] <= _LARGEST:
            self.forget_highest()
        for start in range(0, len(self.leaves), _BLOCK):
            slots = np.arange(start, min(start + _BLOCK, len(self.leaves)), dtype=INT64)
            values = self.leaves[slots]
            values[~((values >= 0) & (values <= _LARGEST))] = self.highest
            values[((slots - first) % self.capacity >= stop - first) | (slots >= self.capacity)] = 0
            kernels.tree_set(self.leaves, self.nodes, slots, values)
        kernels.store(self.counters, BUSY, 0)
