"""Checking the rows that are added to a buffer, and the values that rows are updated with."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memmapdict.batch.aliasing import apart
from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.leaves import leaves_of
from memmapdict.batch.ragged import Column
from memmapdict.batch.values import encode
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import Shape
from memmapdict.replay.schemas import DISCOUNT, ROW_ID, WEIGHT
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import show
from memmapdict.system.files import status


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
        columns, count = super().check(batch, shape)
        return [apart(column, self._inodes) for column in columns], count

    def check_some(self, given: Mapping[Key, Any], shape: Shape) -> dict[Key, Column]:
        """The columns for what `leaves_of` gave."""
        return {key: apart(encode(key, self.fields[key], value, shape), self._inodes) for key, value in given.items()}

    def leaves_of(self, batch: Any, every: bool) -> dict[Key, Any]:
        try:
            return super().leaves_of(batch, every)
        except KeyError as error:
            given = leaves_of(batch, self.json_keys)[0]
            if sampled := [key for key in (ROW_ID, WEIGHT, DISCOUNT) if key in given and key not in self.fields]:
                deleted = ", ".join(f"batch[{show(key)}]" for key in sampled)
                raise self.missing(sampled[0], f"Sampling adds it, so drop it first: del {deleted}") from None
            error.add_note("A buffer keeps the keys that it was made with. For more, make one whose schema has them.")
            raise

    def _inodes(self) -> list[int]:
        return [status(str(file)).st_ino for file in Path(self._path).rglob("*.npy")]
