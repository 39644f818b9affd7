"""Selections of rows: an index is worked out once, for all leaves."""

from __future__ import annotations

import math
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from memmapdict import kernels
from memmapdict.engine.index import expand, is_basic, position
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import INT64, Array, Shape

_INTEGER, _NO_ARRAYS = np.integer, {int, slice, tuple, type(...)}


class Lookup(Protocol):
    """Turns positions into row numbers. An array of row numbers is one."""

    def take(self, positions: Array, /) -> Array: ...


class Selection:
    """A grid of row numbers, described as a strided array is, so that a view costs the same at any size.

    Where strides cannot say it (a subset, or a flattened slice), they address `base`, which has the row numbers.
    """

    __slots__ = ("base", "offset", "shape", "strides")

    def __init__(self, shape: Shape, strides: Shape, offset: int, base: Lookup | None) -> None:
        self.shape, self.strides, self.offset, self.base = shape, strides, offset, base

    @classmethod
    def run(cls, shape: Shape, offset: int = 0, base: Lookup | None = None) -> Selection:
        """Consecutive rows, in C order."""
        if len(shape) == 1:
            return cls(shape, (1,), offset, base)
        return cls(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), offset, base)

    @classmethod
    def of(cls, numbers: Array) -> Selection:
        """These very rows."""
        return cls.run(numbers.shape, 0, numbers.flatten())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def consecutive(self) -> bool:
        """Whether these are the rows from `offset` on, in order."""
        return self.base is None and self._merged_stride(0, len(self.shape)) == 1

    def pick(self, index: Any = ...) -> Array:
        """The row numbers at any index, in the shape of the result, as a new C-contiguous array."""
        try:
            return kernels.pick(self, index)
        except NeedsChecking:
            pass
        found = self._spell_out(index)
        if not isinstance(found, Selection):
            return found
        if isinstance(found.base, np.ndarray | None) and found.size:
            return kernels.pick(found, ...)
        return found._spread(np.zeros((), INT64), 0)

    def select(self, index: Any) -> Selection | Array:
        """A view for a basic index; for index arrays and masks, the row numbers in the shape of the result."""
        kind = type(index)
        if self.shape and (kind is int or issubclass(kind, _INTEGER)):
            offset = self.offset + position(int(index), self.shape[0]) * self.strides[0]
            return Selection(self.shape[1:], self.strides[1:], offset, self.base)
        if kind not in _NO_ARRAYS:
            try:
                return kernels.pick(self, index)
            except NeedsChecking:
                pass
        return self._spell_out(index)

    def _spell_out(self, index: object) -> Selection | Array:
        """`select`, by all of NumPy's rules."""
        if type(index) is tuple and len(index) == len(self.shape) > 1 and (found := self._pick_each(index)) is not None:
            return found
        entries = expand(index, self.shape)
        dims = zip(self.shape, self.strides, strict=True)
        shape: list[int] = []
        strides: list[int] = []
        offset = self.offset
        terms: list[Array] = []
        picks: list[tuple[int, int]] = []  # for each entry that is not a slice: its place in the index and the result
        for place, entry in enumerate(entries):
            if entry is None:
                shape.append(1)
                strides.append(0)
            elif isinstance(entry, slice):
                size, stride = next(dims)
                taken = range(*entry.indices(size))
                shape.append(len(taken))
                strides.append(stride * taken.step if len(taken) > 1 else 0)
                offset += stride * taken.start if taken else 0
            elif entry is not Ellipsis:
                picks.append((place, len(shape)))
                if isinstance(entry, bool):
                    terms.append(np.zeros(int(entry), INT64))
                elif isinstance(entry, int):
                    offset += entry * next(dims)[1]
                else:
                    terms.append(entry * next(dims)[1])
        view = Selection(tuple(shape), tuple(strides), offset, self.base)
        if is_basic(entries):
            return view
        # NumPy puts the arrays' dims where the arrays stood if they stood together, and first if not.
        together = picks[-1][0] - picks[0][0] == len(picks) - 1
        return view._spread(_broadcast_sum(terms), picks[0][1] if together else 0)

    def view(self, index: object) -> Selection:
        """The selection for any index, with nothing read."""
        selected = self.select(index)
        return selected if isinstance(selected, Selection) else Selection.of(selected)

    def take(self, positions: Array, /) -> Array:
        """The row numbers at these positions in C order. May be `positions` itself."""
        stride = self.strides[0] if len(self.shape) == 1 else self._merged_stride(0, len(self.shape))
        if stride is None:
            found = np.zeros_like(positions)
            for size, step in zip(self.shape[::-1], self.strides[::-1], strict=True):
                positions, coordinate = np.divmod(positions, size)
                found += coordinate * step
        else:
            found = positions if stride == 1 else positions * stride
        if self.offset:
            found = found + self.offset
        return found if self.base is None else self.base.take(found)

    def flatten(self, start: int, stop: int) -> Selection:
        """The same rows with dims `start` to `stop - 1` as one."""
        shape = (*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:])
        stride = self._merged_stride(start, stop)
        if stride is None:
            return Selection.run(shape, 0, self)
        return Selection(shape, (*self.strides[:start], stride, *self.strides[stop:]), self.offset, self.base)

    def window(self, leaf: Array, first: int) -> Array:
        """These rows of `leaf` from slot `first` on, sharing its memory. There is no `base`, and no negative stride."""
        if not self.shape:
            return leaf[first, ...]
        shape = self.shape + leaf.shape[1:]
        if self.consecutive:
            return leaf[first : first + self.size].reshape(shape)
        strides = tuple(stride * leaf.strides[0] for stride in self.strides) + leaf.strides[1:]
        # as_strided cannot describe the ml_dtypes types, so it is given plain bytes.
        return as_strided(leaf[first:].view(f"V{leaf.itemsize}"), shape, strides).view(leaf.dtype)

    def _pick_each(self, index: tuple[Any, ...]) -> Array | None:
        """For an array of positions on every dim, all of one shape. None for any other index."""
        if not all(getattr(item, "ndim", 0) for item in index):
            return None
        try:
            dims = (Selection((size,), (step,), 0, None) for size, step in zip(self.shape, self.strides, strict=True))
            first, *others = map(kernels.pick, dims, index)
        except NeedsChecking:
            return None
        if any(other.shape != first.shape for other in others):
            return None
        found = sum(others, first + self.offset if self.offset else first)
        return found if self.base is None else self.base.take(found.ravel()).reshape(found.shape)

    def _merged_stride(self, start: int, stop: int) -> int | None:
        """The stride that walks dims `start` to `stop - 1` as one, if there is one."""
        merged, span = None, 1
        for dim in range(stop - 1, start - 1, -1):
            if self.shape[dim] != 1:
                if merged is None:
                    merged = self.strides[dim]
                elif self.strides[dim] != merged * span:
                    return None if self.size else 1
                span *= self.shape[dim]
        return 1 if merged is None or not span else merged

    def _spread(self, picked: Array, place: int) -> Array:
        """The row numbers of this grid with the dims of the offsets `picked` put in at `place`."""
        found = picked + self.offset
        for dim in range(place - 1, -1, -1):
            found = np.add.outer(np.arange(self.shape[dim], dtype=INT64) * self.strides[dim], found)
        for dim in range(place, len(self.shape)):
            found = np.add.outer(found, np.arange(self.shape[dim], dtype=INT64) * self.strides[dim])
        found = np.asarray(found, order="C")
        return found if self.base is None or not found.size else self.base.take(found.ravel()).reshape(found.shape)


def _broadcast_sum(terms: list[Array]) -> Array:
    try:
        return sum(terms[1:], terms[0])
    except ValueError:
        shapes = ", ".join(str(list(term.shape)) for term in terms)
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None
