"""Readers copy the rows that a sampler chose, and say which ids each copy depends on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.batch_type import BatchType
from memmapdict.disk.ring import Copied
from memmapdict.kernels.types import Array, Shape
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import ROW_ID, WEIGHT
from memmapdict.schema import Field, Key


class Reader:
    """Rows as they were added. `read` gives the columns of `batch_type`, up to and including the row ids."""

    #: The batch dims after the first.
    inner: Shape = ()
    #: What checking one id costs, in links followed; 0 if every live row can be drawn.
    links_needed = 0

    def __init__(
        self, ring: Ring, weighted: bool, backend: str, fields: Mapping[Key, Field], groups: Mapping[Key, str | None]
    ) -> None:
        self.ring = ring
        weight: dict[Key, Field] = {WEIGHT: Field("float32")} if weighted else {}
        self.batch_type = BatchType({**fields, ROW_ID: Field("int64"), **weight}, groups, backend)

    def read(self, ids: Array, first: int, stop: int, outs: Sequence[Any] | None, tensors: bool) -> Copied[list[Any]]:
        """`outs` and `tensors` are as for `Plan.gather_slots`."""
        plan, capacity = self.ring.plan, self.ring.capacity
        # Cheaper than a modulo: the ids of the lap before come out negative, and so count from the end.
        slots = ids - stop // capacity * capacity if stop > capacity else ids
        columns = plan.gather_slots(slots, outs and outs[: len(plan.fields)], tensors)
        columns.append(ids)
        return columns, first, ids

    def eligible(self, ids: Array, first: int, stop: int) -> Array:
        """Which of these live rows can be drawn."""
        return np.ones(len(ids), bool)

    def all_eligible(self, first: int, stop: int) -> Array:
        """The ids of all rows that can be drawn. Raises, saying what to do, if there are none."""
        return np.arange(first, stop)
