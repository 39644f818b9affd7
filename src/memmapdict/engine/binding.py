"""A plan for the kernels, with the segments that it was made for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from memmapdict import kernels
from memmapdict.engine.source import Segment
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema.keys import Key

#: Stands for all of some places.
EVERY = slice(None)


class Binding:
    """It is dropped whole and never changed back, so that a thread in mid-copy keeps its memory."""

    def __init__(self, segments: Sequence[Segment], lane: Key, row_bytes: list[int], heaps: int) -> None:
        lengths = [segment.length for segment in segments]
        self.segments, self._lane = segments, lane
        self.ends = np.cumsum(lengths, dtype=INT64)
        plan_type = next((segment.table.plan_type for segment in segments if segment.table.plan_type), kernels.Plan)
        self.plan = plan_type(row_bytes, lengths, heaps)
        self.attached = np.zeros(len(segments), bool)
        #: Leaves whose rows are not contiguous, such as a transposed tensor's, by segment and leaf.
        self.strided: dict[tuple[int, int], Array] = {}

    def owners(self, places: Array) -> Array:
        return self.ends.searchsorted(places, side="right")

    def split(self, places: Array) -> Iterator[tuple[int, Any, Array]]:
        """For each segment that is touched: its number, which of `places` lie in it, and their slots in its table."""
        if len(self.segments) == 1:
            yield 0, EVERY, places + self.segments[0].start
            return
        owners = self.owners(places)
        order = owners.argsort(kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        for number, which in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            yield number, which, places[which] + self.shift(number)

    def shift(self, number: int) -> int:
        """What turns a place in this segment into a slot of its table."""
        segment = self.segments[number]
        return segment.start + segment.length - int(self.ends[number])

    def unaliased(self, places: Array) -> Array:
        """The same rows, with one place for each, so that the kernels see repeats in a store joined with itself."""
        if self._homes is None:
            return places
        homes, shifts = self._homes
        owners = self.owners(places)
        rows = (places + shifts[owners]) * len(self.segments) + homes[owners]
        _, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
        return places[firsts][inverse]

    @cached_property
    def _homes(self) -> tuple[Array, Array] | None:
        """For each segment, a number for the leaf that it lies in, and its shift. None if no two share a leaf."""
        numbers: dict[object, int] = {}
        homes = [numbers.setdefault((part.table.home, part.key(self._lane)), len(numbers)) for part in self.segments]
        if len(numbers) == len(homes):
            return None
        return np.array(homes, INT64), np.array([self.shift(number) for number in range(len(homes))], INT64)
