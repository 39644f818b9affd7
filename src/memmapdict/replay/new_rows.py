"""Checking the rows that are added to a buffer."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.batch.values import leaves_of, may_lie_in
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import Array, Shape
from memmapdict.replay.schemas import DISCOUNT, ROW_ID, WEIGHT
from memmapdict.schema import Schema
from memmapdict.schema.keys import show
from memmapdict.system.memory_map import address_of
from memmapdict.system.page_map import is_private

#: Up to here, copying a value is quicker than asking whose memory it is.
_COPIED_BYTES = 1 << 18


class NewRows(BatchType):
    """New rows overwrite old ones, which the values may be views of. So no column shares memory with the buffer."""

    def __init__(self, path: str, schema: Schema, backend: str) -> None:
        super().__init__(schema.fields, schema.groups, backend)
        self._path = path

    def check(self, batch: Any, shape: Shape, most_bytes: float = math.inf) -> tuple[list[Any], int]:
        try:
            return self.format.pack(batch, shape, True)
        except NeedsChecking:
            pass
        try:
            columns, count = super().check(batch, shape)
        except KeyError:
            given = leaves_of(batch)[0]
            if sampled := [key for key in (ROW_ID, WEIGHT, DISCOUNT) if key in given and key not in self.fields]:
                deleted = ", ".join(f"batch[{show(key)}]" for key in sampled)
                raise self.missing(sampled[0], f"Sampling adds it, so drop it first: del {deleted}") from None
            raise
        views = (isinstance(column, np.ndarray) and column.base is not None for column in columns)
        return [self._apart(column) if view else column for column, view in zip(columns, views, strict=True)], count

    def _apart(self, view: Array) -> Array:
        if type(view.base) is np.ndarray and view.base.flags.owndata:
            return view
        if view.nbytes > _COPIED_BYTES and is_private(address_of(view), view.nbytes):
            return view
        return view.copy() if view.nbytes <= BLOCK_BYTES or may_lie_in(view, [self._path]) else view
