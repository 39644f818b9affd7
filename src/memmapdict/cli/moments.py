"""The range, mean and spread of a leaf, in one pass and in bounded memory."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from memmapdict.batch.ragged import Ragged
from memmapdict.batch.values import value_for
from memmapdict.container.leaf import Leaf
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key

#: Elements at a time: as float64 they stay in the processor's cache.
_CHUNK = 1 << 16


class Moments:
    """Each chunk is summed about its own mean, and the chunks' sums are added as exact fractions.

    So a large offset costs no precision, and squares neither overflow nor vanish.
    """

    def __init__(self) -> None:
        self.count = self.nan = self.inf = 0
        self.low: Any = None
        self.high: Any = None
        self._sum = self._squares = Fraction(0)

    def add(self, values: Array) -> None:
        values = values.reshape(-1)
        with np.errstate(all="ignore"):
            for start in range(0, len(values), _CHUNK):
                chunk = values[start : start + _CHUNK]
                self.count += len(chunk)
                (self._add_integers if chunk.dtype.kind in "biu" else self._add_floats)(chunk)

    def result(self) -> dict[str, Any]:
        """All but the counts are of the finite values, and None if there is none."""
        mean = std = None
        if finite := self.count - self.nan - self.inf:
            mean = float(self._sum / finite)
            variance = max(self._squares / finite - (self._sum / finite) ** 2, Fraction(0))
            context = decimal.Context(prec=30)
            std = float(context.divide(variance.numerator, variance.denominator).sqrt(context))
        return dict(count=self.count, min=self.low, max=self.high, mean=mean, std=std, nan=self.nan, inf=self.inf)  # noqa: C408

    def _add_integers(self, chunk: Array) -> None:
        low, high = int(chunk.min()), int(chunk.max())
        self._widen(low, high)
        if max(-low, high) < 1 << 16:  # every sum is below 2**53, and so is exact
            exact = chunk.astype(np.float64)
            self._sum += int(exact.sum())
            self._squares += int(np.square(exact, out=exact).sum())
        else:  # the distance from the lowest is exact in uint64, which wraps
            self._add_shifted((chunk.astype(np.uint64) - np.uint64(low % (1 << 64))).astype(np.float64), low, 0)

    def _add_floats(self, chunk: Array) -> None:
        if chunk.dtype.kind == "c":
            values = np.where(np.isnan(chunk), np.nan, np.abs(chunk.astype(np.complex128)))
        else:
            values = chunk.astype(np.float64)
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nan += int(np.isnan(values).sum())
            self.inf += int(np.isinf(values).sum())
            values = values[np.isfinite(values)]
            if not len(values):
                return
            low, high = float(values.min()), float(values.max())
        self._widen(low, high)
        exponent = math.frexp(max(-low, high))[1]
        if abs(exponent) < 400:
            self._add_shifted(values, 0, 0)
        else:
            self._add_shifted(np.ldexp(values, -exponent), 0, exponent)

    def _add_shifted(self, values: Array, offset: int, exponent: int) -> None:
        """Add `offset + values * 2**exponent`. `values` is overwritten."""
        scale, middle = Fraction(2) ** exponent, float(values.mean())
        values -= middle
        centre, rest = offset + Fraction(middle) * scale, Fraction(float(values.sum())) * scale
        squares = Fraction(float(np.square(values, out=values).sum())) * scale**2
        self._sum += len(values) * centre + rest
        self._squares += squares + 2 * centre * rest + len(values) * centre**2

    def _widen(self, low: float, high: float) -> None:
        self.low = low if self.low is None else min(self.low, low)
        self.high = high if self.high is None else max(self.high, high)


def summarise(key: Key, field: Field, leaf: Leaf, batch: tuple[int, ...], advance: Callable[[int], object]) -> Any:
    """Of the elements; for complex ones, of their magnitudes; for text, of its lengths in bytes."""
    moments = Moments()
    for piece in value_for(key, field, leaf, batch).stream():
        values = piece.values if isinstance(piece, Ragged) else piece
        moments.add(piece.sizes if isinstance(piece, Ragged) and field.text else values)
        advance(values.nbytes)
    return {"of": "lengths" if field.text else "magnitudes" if field.numpy.kind == "c" else "values"} | moments.result()
