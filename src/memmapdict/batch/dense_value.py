"""A value on its way into a dense leaf."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from memmapdict.batch.aliasing import may_lie_in, set_aside
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.casts import cast, check_storage, is_tensor, to_numpy
from memmapdict.batch.stored import Stored
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show
from memmapdict.schema.tree import is_non_tensor
from memmapdict.system.memory_map import address_of


class DenseValue:
    """A value for some rows of a dense leaf: of the exact shape, one row, or a scalar."""

    def __init__(self, key: Key, field: Field, value: Any, batch: Shape) -> None:
        self.key, self.dtype = key, field.numpy
        self.row: Shape = field.shape  # type: ignore[assignment]
        self.shape = batch + self.row
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        data = _indexable(value, key)
        given = tuple(data.shape)
        self._repeated = given != self.shape
        if self._repeated:
            if given == (0,) and not self.nbytes:
                data = np.zeros((), self.dtype)
            elif given not in (self.row, ()):
                others = f", one row ({list(self.row)})" if batch and self.row else ""
                raise SchemaError(
                    f"{show(key)}: the value has shape {list(given)}, not {list(self.shape)}{others} or a scalar"
                )
            data = cast(_part(data, (), key), self.dtype, key).copy()
        self._data = data

    def whole(self) -> Array:
        """Every row, or else the one row that they all get. Nothing that is written later changes it."""
        if self._repeated:
            return np.asarray(np.broadcast_to(self._data, self.row), order="C")
        array = self.take(())
        return array if array.base is None else array.copy()

    def take(self, piece: tuple[Any, ...]) -> Array:
        data = np.broadcast_to(self._data, self.shape) if self._repeated else self._data
        return cast(_part(data, piece, self.key), self.dtype, self.key)

    def pieces(self) -> Iterator[tuple[Any, ...]]:
        most = min(BLOCK_BYTES // self.dtype.itemsize, BLOCK_ROWS * max(math.prod(self.row), 1))
        return pieces(self.shape, most)

    def stream(self) -> Iterator[Array]:
        """The elements in C order."""
        return map(self.take, self.pieces())

    def check(self) -> None:
        """Raise if any element does not fit."""
        if not self._repeated and not (isinstance(self._data, np.ndarray) and self._data.dtype == self.dtype):
            for _ in self.stream():
                pass

    def copy_if_aliased(self, inodes: set[int], beside: str) -> None:
        """Check every element, and move the value aside if writing to these files could change it."""
        data = self._data
        if (self.nbytes and not self._repeated) and (
            not inodes.isdisjoint(data._inodes()) if isinstance(data, Stored) else may_lie_in(data, lambda: inodes)
        ):
            self._data = set_aside(self.stream(), self.dtype, beside).reshape(self.shape)
        else:
            self.check()

    def is_at(self, plan: Any, rows: Any, window: Array | None) -> bool:
        """Whether the value is its own destination, as at the end of `store[key] += 1`."""
        data = self._data
        if isinstance(data, Stored):
            return data._is_at(plan, rows)
        if window is None or not isinstance(data, np.ndarray) or address_of(data) != address_of(window):
            return False
        return (data.dtype, data.shape, data.strides) == (window.dtype, window.shape, window.strides)


def _indexable(value: Any, key: Key) -> Any:
    """An array, or something with a shape that is worth reading only a piece at a time."""
    if isinstance(value, Stored):
        if value._field.varying_dims:
            return to_numpy(value.tolist(), key)
        window = value._window()
        return value if window is None else window
    if is_tensor(value):
        if value.is_nested:
            return to_numpy(value.unbind(), key)
        return value if not value.is_cpu and check_storage(value, key) else to_numpy(value, key)
    if is_non_tensor(value):
        return to_numpy(value.tolist(), key)
    if not isinstance(value, np.ndarray | np.generic) and all(
        hasattr(value, name) for name in ("shape", "dtype", "chunks")
    ):
        return value  # an HDF5 or Zarr array, or the like
    return to_numpy(value, key)


def _part(data: Any, piece: tuple[Any, ...], key: Key) -> Array:
    if isinstance(data, Stored):
        return data._read(piece)
    return data[*piece, ...] if isinstance(data, np.ndarray) else to_numpy(data[piece], key)
