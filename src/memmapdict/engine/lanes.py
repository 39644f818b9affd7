"""Leaves that one plan cannot serve: there are too many, or their rows have different places."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memmapdict.batch.ragged import Column
from memmapdict.engine.copier import MOST_ARRAYS, Copier
from memmapdict.engine.source import Source, Table
from memmapdict.kernels.types import Array
from memmapdict.schema.keys import Key


class Lanes:
    """Several copiers that act as one."""

    def __init__(self, source: Source, keys: Sequence[Key], width: int) -> None:
        parts = [slice(first, first + width) for first in range(0, len(keys), width)]
        self._lanes = [(part, Copier(source, keys[part])) for part in parts]

    def gather(self, numbers: Array, outs: Sequence[Array | None] | None = None) -> list[Column]:
        return [column for part, lane in self._lanes for column in lane.gather(numbers, outs and outs[part])]

    def prefetch(self, numbers: Array) -> None:
        for _, lane in self._lanes:
            lane.prefetch(numbers)

    def scatter(self, numbers: Array, values: Sequence[Column]) -> None:
        self.prepare(numbers, values)
        for part, lane in self._lanes:
            lane.scatter(numbers, values[part])

    def prepare(self, numbers: Array, values: Sequence[Column] = ()) -> list[Table]:
        return [table for part, lane in self._lanes for table in lane.prepare(numbers, values[part])]

    def extents(self, numbers: Array) -> Iterator[Array]:
        return (extent for _, lane in self._lanes for extent in lane.extents(numbers))

    def reserve(self, places: Array) -> None:
        for _, lane in self._lanes:
            lane.reserve(places)

    def scatter_places(self, places: Array, values: Sequence[Column]) -> None:
        for part, lane in self._lanes:
            lane.scatter_places(places, values[part])


def copier_for(source: Source, keys: Sequence[Key]) -> Copier | Lanes:
    width = MOST_ARRAYS // 2 if source.aligned else 1
    return Copier(source, keys) if len(keys) <= width else Lanes(source, keys, width)
