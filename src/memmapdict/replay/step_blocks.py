"""Steps that are copied from files into an `EpisodeBuffer`, a bounded block at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.batch.ragged import Column
from memmapdict.container.leaf import Leaf
from memmapdict.kernels.types import Array
from memmapdict.replay.new_rows import NewRows
from memmapdict.replay.schemas import TERMINATED, TRUNCATED
from memmapdict.schema import Field, Key

_BLOCK_BYTES, _BLOCK_STEPS = BLOCK_BYTES // 4, 1 << 16
FLAGS: tuple[Key, ...] = (TERMINATED, TRUNCATED)


class StepBlocks(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def leaves(self, start: int, stop: int) -> dict[Key, Any]:
        """Those of some steps, not read yet."""

    @abstractmethod
    def _is_last(self, start: int, stop: int) -> Array:
        """Which of those steps end their episode."""

    @abstractmethod
    def _spans(self, fields: Mapping[Key, Field]) -> Iterator[tuple[int, int]]:
        """The start and the stop of each block."""

    def blocks(self, row_type: NewRows) -> Iterator[tuple[list[Column], slice]]:
        """Columns, in which every episode's last step has a flag, and which of the steps they hold."""
        for start, stop in self._spans(row_type.fields):
            columns = self._columns(row_type, start, stop)
            columns[TRUNCATED][self._is_last(start, stop) & (columns[TERMINATED] == 0)] = 1
            yield [columns[key] for key in row_type.fields], slice(start, stop)

    def _values(self, start: int, stop: int) -> dict[Key, Any]:
        return self.leaves(start, stop)

    def _columns(self, row_type: NewRows, start: int, stop: int) -> dict[Key, Any]:
        columns: dict[Key, Any] = row_type.check_some(
            row_type.leaves_of(self._values(start, stop), every=True), (stop - start,)
        )
        return columns | {key: np.broadcast_to(columns[key].ravel(), stop - start).copy() for key in FLAGS}

    def _steps_in_a_block(self, fields: Mapping[Key, Field]) -> int:
        leaves = self.leaves(0, len(self))
        size = sum(field.numpy.itemsize * _most_items(field, leaves.get(key)) for key, field in fields.items())
        return min(max(_BLOCK_BYTES // size, 1), _BLOCK_STEPS)


def _most_items(field: Field, leaf: Any) -> int:
    """In any row that this leaf gives that field."""
    if not field.varying_dims:
        return field.fixed_items
    if isinstance(leaf, Leaf) and leaf._field.varying_dims:
        return max((int(counts.max(initial=0)) for _, counts in leaf._counts()), default=0)
    return math.prod(np.shape(leaf)[1:])
