"""Which run holds a number: the segment of a slot, the member of a join's row, or the row of a token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from memmapdict import kernels
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy


class Runs:
    """Runs of consecutive numbers from 0 on, of these lengths."""

    def __init__(self, lengths: Sequence[int] | Array) -> None:
        #: The first number of each run, and then the total.
        self.starts = np.zeros(len(lengths) + 1, INT64)
        np.cumsum(lengths, out=self.starts[1:])
        self.total = int(self.starts[-1])
        self._shift = (self.total // len(self.starts)).bit_length()

    @lazy
    def _guide(self) -> Array:
        """The run of a number every run or two apart. Without it, a million runs take ten times as long."""
        marks = np.arange((self.total >> self._shift) + 1, dtype=INT64) << self._shift
        return self.starts.searchsorted(np.minimum(marks, self.total - 1), side="right") - 1

    def find(self, numbers: Array) -> Array:
        """Three arrays in the shape of `numbers`: the run of each, its position in that, and that run's length."""
        found = np.empty((3, *numbers.shape), INT64)
        kernels.find_runs(self.starts, self._guide, self._shift, numbers, found)
        return found

    def split(self, numbers: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each run that flat `numbers` touch: the run, which of them lie in it, and their positions there."""
        owners, positions, _ = self.find(numbers)
        order = owners.argsort(kind="stable")
        owners, positions = owners[order], positions[order]
        stops = [*(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(order)] if len(order) else []
        for start, stop in zip([0, *stops], stops, strict=False):
            yield int(owners[start]), order[start:stop], positions[start:stop]
