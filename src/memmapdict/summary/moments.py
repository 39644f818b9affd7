"""The range, mean and spread of some columns of numbers, a chunk at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from memmapdict.kernels.types import Array

#: Squares of numbers between 2 to the minus this and 2 to this neither overflow nor vanish.
_SAFE_EXPONENT = 400
#: A 64-bit integer that is a multiple of this is exact in float64.
_FLOAT_STEP = 1 << 11


class Moments:
    """Each chunk is summed about its own mean, and then merged with those before it.

    A mean is held as a centre and a rest, so a large offset costs no precision. A column of very large or very small
    numbers is held in units of a power of two.
    """

    def __init__(self, width: int, dtype: np.dtype[Any]) -> None:
        most, least = (np.inf, -np.inf) if dtype.kind == "f" else (np.iinfo(dtype).max, np.iinfo(dtype).min)
        self.low, self.high = np.full(width, most, dtype), np.full(width, least, dtype)
        self.finite, self.nan, self.inf = np.zeros((3, width), np.int64)
        self._centre, self._rest, self._squares = np.zeros((3, width))
        self._exponent = np.zeros(width, np.int32)

    def add(self, chunk: Array) -> None:
        """Take in `[width, n]` more values."""
        low, high = chunk.min(axis=1), chunk.max(axis=1)
        count, missing = np.full(len(chunk), chunk.shape[1]), None
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            missing, nan = ~np.isfinite(chunk), np.isnan(chunk).sum(axis=1)
            count -= missing.sum(axis=1)
            self.nan += nan
            self.inf += chunk.shape[1] - count - nan
            low, high = np.where(missing, np.inf, chunk).min(axis=1), np.where(missing, -np.inf, chunk).max(axis=1)
            chunk = np.where(missing, 0, chunk)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        centre, values = self._centred(chunk, low, np.maximum(count, 1))
        if missing is not None:
            values *= ~missing
        total = values.sum(axis=1)
        rest = total / np.maximum(count, 1)
        self._merge(count, centre[0], centre[1] + rest, np.square(values, out=values).sum(axis=1) - total * rest)

    def mean(self) -> Array:
        return np.ldexp(self._centre + self._rest, self._exponent).clip(self.low, self.high)

    def std(self) -> Array:
        variance = np.where(self.low < self.high, self._squares.clip(0), 0) / np.maximum(self.finite, 1)
        return np.ldexp(np.sqrt(variance), self._exponent)

    def _centred(self, chunk: Array, low: Array, count: Array) -> tuple[tuple[Array, Array], Array]:
        """Each column's rough mean, as two terms, and the values less that, in float64."""
        if chunk.dtype.kind != "f" and max(-int(low.min()), int(self.high.max())) > 1 << 53:
            base = low - low % _FLOAT_STEP  # the distance from it is exact in uint64, which wraps
            values = (chunk.view(np.uint64) - base.view(np.uint64)[:, None]).astype(np.float64)
        elif chunk.dtype == np.float64 and self._rescale():
            base, values = None, np.ldexp(chunk, -self._exponent[:, None])
        else:
            base, values = None, chunk.astype(np.float64)
        middle = values.sum(axis=1) / count
        values -= middle[:, None]
        return (middle, np.zeros_like(middle)) if base is None else (base.astype(np.float64), middle), values

    def _rescale(self) -> bool:
        """Choose each column's unit for its range so far. Returns whether any is not 1."""
        exponent = np.frexp(np.maximum(-self.low, self.high).clip(0))[1]
        exponent[abs(exponent) < _SAFE_EXPONENT] = 0
        change, self._exponent = self._exponent - exponent, exponent
        self._centre, self._rest = np.ldexp(self._centre, change), np.ldexp(self._rest, change)
        self._squares = np.ldexp(self._squares, 2 * change)
        return bool(exponent.any())

    def _merge(self, count: Array, centre: Array, rest: Array, squares: Array) -> None:
        first = self.finite == 0
        old_centre, old_rest = np.where(first, centre, self._centre), np.where(first, rest, self._rest)
        distance = (centre - old_centre) + (rest - old_rest)
        step = distance * (count / np.maximum(self.finite + count, 1))
        self._squares += squares + distance * step * self.finite
        self._centre = old_centre + (old_rest + step)
        self._rest = (old_centre - self._centre) + old_rest + step
        self.finite += count
