"""Quantiles of some columns of numbers, from a sample that is thinned in order of value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from memmapdict.kernels.types import Array

#: One value of a level stands for this many of the level below.
_THINNING = 4


class Sketch:
    """A level holds up to `capacity` values of each column. When more come, it is sorted and every fourth moves up.

    That moves the rank of any number by at most 2 in `capacity` for each level, whatever the order of the values.
    Nothing is random. NaN marks a place with no value. A column with such gaps may be thinned when it is half full,
    which doubles the bound.
    """

    def __init__(self, width: int, dtype: np.dtype[Any], capacity: int) -> None:
        self._values = np.empty((width, 0), np.promote_types(dtype, np.float32))
        self._capacity, self._used, self._turn = capacity, 0, 0
        self._above: Sketch | None = None

    def add(self, chunk: Array) -> None:
        """Take in `[width, n]` more values, which are finite or NaN."""
        while chunk.shape[1]:
            if self._used == self._capacity:
                self._thin()
            stop = min(self._used + chunk.shape[1], self._capacity)
            if stop > self._values.shape[1]:
                held = self._values[:, : self._used]
                self._values = np.empty((len(chunk), min(2 * stop, self._capacity)), held.dtype)
                self._values[:, : self._used] = held
            self._values[:, self._used : stop], chunk = np.split(chunk, [stop - self._used], axis=1)
            self._used = stop

    def quantiles(self, shares: Sequence[float]) -> Array:
        """float64 `[len(shares), width]`. While nothing was thinned, it is what `np.quantile` gives."""
        found = np.full((len(self._values), len(shares)), np.nan)
        level: Sketch | None = self
        carried, weight = self._values[:, :0], 1
        while level and self._values.size:
            own = level._values[:, : level._used]
            merged = np.concatenate([carried, own], axis=1)
            merged.sort(axis=1)
            present = ~np.isnan(own).all(axis=1)  # a column's answer is that of the highest level that it reached
            found[present] = _interpolated(merged, np.array(shares), weight)[present]
            carried, weight, level = merged[:, level._offset() :: _THINNING], weight * _THINNING, level._above
        return found.T

    def _offset(self) -> int:
        """One of the two middle places, in an order with no period, so that errors cancel."""
        return _THINNING // 2 - self._turn.bit_count() % 2

    def _thin(self) -> None:
        """A column that is mostly NaN stays, so that its error goes by its own count."""
        values = self._values
        values.sort(axis=1)
        counts = _counts(values)
        moved = np.where(counts > self._capacity // 2, counts - counts % _THINNING, 0)
        places = np.arange(self._offset(), moved.max(), _THINNING)
        if len(places):
            self._above = self._above or Sketch(len(values), values.dtype, self._capacity)
            self._above.add(np.where(places < moved[:, None], values[:, places[0] : moved.max() : _THINNING], np.nan))
        self._used, self._turn = int((counts - moved).max()), self._turn + 1
        places = moved[:, None] + np.arange(self._used)
        left = np.take_along_axis(values, places.clip(max=self._capacity - 1), axis=1)
        values[:, : self._used] = np.where(places < counts[:, None], left, np.nan)


def _counts(ordered: Array) -> Array:
    """How many values each column has. Sorting put NaN last."""
    counts, gaps = np.full(len(ordered), ordered.shape[1]), np.isnan(ordered[:, -1])
    counts[gaps] -= np.isnan(ordered[gaps]).sum(axis=1)
    return counts


def _interpolated(ordered: Array, shares: Array, weight: int) -> Array:
    """`[width, len(shares)]`, where each value stands for `weight` values around it."""
    last = (_counts(ordered) - 1).clip(0)[:, None]
    places = (shares * last + (shares - 0.5) * (1 - 1 / weight)).clip(0, last)
    below, above = (
        np.take_along_axis(ordered, rounded(places).astype(np.int64), axis=1).astype(np.float64)
        for rounded in (np.floor, np.ceil)
    )
    part, half = places % 1, above / 2 - below / 2  # the whole distance may overflow
    return np.where(part < 0.5, below, above) + half * (2 * np.where(part < 0.5, part, part - 1))
