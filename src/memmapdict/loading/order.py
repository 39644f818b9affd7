"""Which rows make up each batch of an epoch. Nothing here touches data.

An epoch is one sequence of rows, the same on every rank, and each rank has a consecutive *share* of it. When the
number of ranks changes within an epoch, what is left of the shares is laid end to end, and is shared out in turn.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from memmapdict.batch.casts import to_numpy
from memmapdict.kernels.types import INT64, Array
from memmapdict.loading.shuffle import derive, permute, uniform

#: A block shuffle mixes the rows of this many blocks at a time.
MIXED_BLOCKS = 32
#: Rows are worked out this many at a time, which spreads the cost of NumPy's calls and still fits the cache.
_AT_ONCE = 16384
#: Gives the rows between two positions.
_Rows = Callable[[int, int], Array]


class Progress(NamedTuple):
    """How many batches of an epoch each of so many ranks had."""

    world_size: int
    batches: int


@dataclass(frozen=True)
class RankShare:
    """One rank's part of an epoch of `length` rows."""

    length: int
    batch_size: int
    drop_last: bool
    rank: int
    world_size: int

    @property
    def first(self) -> int:
        least, spare = divmod(self.length, self.world_size)
        return least * self.rank + min(self.rank, spare)

    @property
    def size(self) -> int:
        least, spare = divmod(self.length, self.world_size)
        return least + (self.rank < spare)

    @property
    def batches(self) -> int:
        """The same on every rank, and no batch is empty."""
        least, spare = divmod(self.length, self.world_size)
        if self.drop_last:
            return least // self.batch_size
        return min(-(-(least + bool(spare)) // self.batch_size), least)

    @property
    def left_out(self) -> int:
        """The rows, over all ranks, that equal numbers of batches leave no room for."""
        return max(self.length - self.batches * self.batch_size * self.world_size, 0)


class Order:
    """The batches of one epoch on one rank: its rows as they are `drawn`, and then `mixed` a `window` at a time."""

    def __init__(self, share: RankShare, drawn: _Rows, mixed: _Rows, window: int) -> None:
        self._drawn, self._mixed, self._window = drawn, mixed, window
        self._size, self._batch_size = share.size, share.batch_size
        self.batches, self.left_out = share.batches, share.left_out

    def rows(self, batch: int) -> Array:
        return self._mixed(self._start(batch), self._start(batch + 1))

    def wanted_soon(self, batch: int, ahead: int, fresh: bool) -> Array:
        """The rows to ask the disk for at this batch: those `ahead` batches on, and if `fresh` those between too.

        A block shuffle asks a whole window earlier, and in the blocks' own order.
        """
        lead = self._window + ahead * self._batch_size
        start = self._start(batch)
        stop = min(self._start(batch + 1) + lead, self._size)
        if fresh:
            return self._drawn(start - start % self._window if self._window else self._start(batch + 1), stop)
        return self._drawn(min(start + lead, stop), stop)

    def _start(self, batch: int) -> int:
        """A rank that has one row fewer than others keeps one back, if its last batch would be empty."""
        return min(batch * self._batch_size, self._size - (self.batches - batch))


class Shuffle(NamedTuple):
    """How an epoch's rows are drawn. `bounds` are cumulative weights."""

    key: int
    shuffle: bool
    block: int | None
    bounds: Array | None


def order_of(share: RankShare, how: Shuffle, earlier: Sequence[Progress] = ()) -> Order:
    """A rank's order, of the rows that are left after what other numbers of ranks had `earlier`."""
    rest: _Rest | None = None
    length = share.length
    for ranks, done in earlier:
        shares = [replace(share, length=length, rank=rank, world_size=ranks) for rank in range(ranks)]
        rest = _Rest([rest.order(own) if rest else _Draw(own, how).order() for own in shares], done)
        length = rest.length
    return rest.order(replace(share, length=length)) if rest else _Draw(share, how).order()


class _Rest:
    """What all ranks have left after `done` batches, end to end. Nothing, if that was their last batch."""

    def __init__(self, orders: list[Order], done: int) -> None:
        self._orders = orders
        self._ends = [
            *itertools.accumulate(own._size - own._start(done) if done < own.batches else 0 for own in orders)
        ]
        self.length = self._ends[-1]

    def order(self, share: RankShare) -> Order:
        drawn = functools.partial(self._take, [own._drawn for own in self._orders], share.first)
        mixed = functools.partial(self._take, [own._mixed for own in self._orders], share.first)
        return Order(share, drawn, mixed, self._orders[0]._window)

    def _take(self, sources: list[_Rows], first: int, start: int, stop: int) -> Array:
        start, stop, parts = first + start, first + stop, [np.empty(0, INT64)]
        while start < stop:
            rank = bisect.bisect(self._ends, start)
            end, shift = min(stop, self._ends[rank]), self._orders[rank]._size - self._ends[rank]
            parts.append(sources[rank](start + shift, end + shift))
            start = end
        return np.concatenate(parts)


class _Draw:
    """The rows at the positions of one rank's share of a whole epoch."""

    def __init__(self, share: RankShare, how: Shuffle) -> None:
        self._key, self._shuffle, self._block, self._bounds = how
        self._share, self._length, self._first, self._size = share, share.length, share.first, share.size
        self._window = how.block * MIXED_BLOCKS if how.block else 0

    def order(self) -> Order:
        drawn = Remembered(self._draw, self._size).take
        return Order(self._share, drawn, Remembered(self._mix, self._size).take if self._block else drawn, self._window)

    def _draw(self, positions: Array) -> Array:
        positions = positions + self._first
        if self._bounds is not None:
            return self._bounds.searchsorted(uniform(self._key, positions), side="right").astype(INT64, copy=False)
        if not self._shuffle:
            return positions
        if not self._block:
            return permute(self._key, self._length, positions)
        # The short block comes last. Turning the store by a random amount moves it, and every boundary, each epoch.
        blocks, offsets = np.divmod(positions, self._block)
        whole = blocks < self._length // self._block
        blocks[whole] = permute(self._key, self._length // self._block, blocks[whole])
        return (blocks * self._block + offsets + derive(self._key, "turn") % self._length) % self._length

    def _mix(self, positions: Array) -> Array:
        first, stop = int(positions[0]), int(positions[-1]) + 1
        for start in range(first - first % self._window, stop, self._window):
            part = positions[max(start - first, 0) : start + self._window - first]
            key = derive(self._key, "mix", self._first + start)
            part[:] = start + permute(key, min(self._window, self._size - start), part - start)
        return self._draw(positions)


class Remembered:
    """Remembers a function's values over the stretch of positions that is being asked for."""

    def __init__(self, function: Callable[[Array], Array], size: int) -> None:
        self._function, self._size = function, size
        self._start, self._values = 0, np.empty(0, INT64)

    def take(self, start: int, stop: int) -> Array:
        if start >= stop:
            return self._values[:0]
        if start < self._start or stop > self._start + len(self._values):
            behind = min(start, 4 * (stop - start))  # reading trails a few batches behind asking
            self._start = start - behind
            end = min(stop + max(_AT_ONCE, 4 * behind), self._size)
            self._values = self._function(np.arange(self._start, end, dtype=INT64))
        return self._values[start - self._start : stop - self._start]


def cumulative(weights: Any, length: int) -> Array:
    """Checked weights as their running sum, which ends at exactly 1."""
    given = to_numpy(weights, ("weights",))
    if given.shape != (length,) or given.dtype.kind in "cOSU":
        raise ValueError(f"weights must be {length:,} numbers, one for each row, not {given.dtype}{list(given.shape)}")
    bounds = given.astype(np.float64)
    wrong = np.flatnonzero(~(np.isfinite(bounds) & (bounds >= 0)))
    if wrong.size:
        raise ValueError(f"weights must be finite and not negative, and row {wrong[0]} has {bounds[wrong[0]]}")
    if not bounds.any():
        raise ValueError("every weight is zero, so there is no row to draw")
    bounds /= bounds.max()
    np.cumsum(bounds, out=bounds)
    bounds /= bounds[-1]
    return bounds
