"""Checks an index against a shape by NumPy's rules, and spells it out dim by dim."""

from __future__ import annotations

import operator
from types import EllipsisType
from typing import Any

import numpy as np

from memmapdict.batch.casts import is_tensor, tensor_to_numpy, to_numpy
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array, Shape

#: An int, a slice or an array stands for one dim. `None` and a bool add one. `...` stands for nothing, and is kept
#: because it still parts the arrays on either side of it.
Entry = int | slice | Array | EllipsisType | None
_KINDS = "an index is made of integers, slices, `...`, None and integer or bool arrays"


def expand(index: object, shape: Shape) -> list[Entry]:
    """One entry for every dim of `shape`, with masks turned into positions and every position in `[0, size)`."""
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    used = sum(map(_dims_taken, items))
    if used > len(shape):
        raise IndexError(f"too many indices: {used} for the {len(shape)} dims of {list(shape)}")
    rest: list[Entry] = [slice(None)] * (len(shape) - used)
    entries: list[Entry] = []
    dim = 0
    for item in items:
        if item is Ellipsis:
            entries += rest or [item]
            dim, rest = dim + len(rest), []
            continue
        if isinstance(item, np.ndarray):
            entries += _mask(item, shape, dim) if item.dtype == bool else [positions(item, shape[dim], dim)]
        elif type(item) is int:
            entries.append(position(item, shape[dim], dim))
        else:
            entries.append(item)
        dim += _dims_taken(item)
    return entries + list(rest)


def takes_dim(entry: Entry) -> bool:
    """Whether an expanded entry stands for a dim of the indexed shape."""
    return not (entry is None or entry is Ellipsis or isinstance(entry, bool))


def is_basic(entries: list[Entry]) -> bool:
    """Whether these entries give a view."""
    return not any(isinstance(entry, np.ndarray | bool) for entry in entries)


def position(item: int, size: int, dim: int = 0) -> int:
    """One checked position, counted from the start."""
    if not -size <= item < size:
        raise IndexError(f"index {item} is out of range for dim {dim} of size {size}")
    return item + size if item < 0 else item


def positions(array: Array, size: int, dim: int = 0) -> Array:
    """Checked int64 positions, counted from the start."""
    if not array.size:
        return array.astype(INT64)
    position(int(array.min()), size, dim)
    position(int(array.max()), size, dim)
    array = array.astype(INT64)
    array[array < 0] += size
    return array


def index_array(tensor: Any) -> Array:
    """The values of a tensor that is an index."""
    try:
        array = tensor_to_numpy(tensor)
    except (ValueError, TypeError, RuntimeError) as error:
        raise IndexError(f"this tensor cannot be an index: {error}") from None
    if array.dtype == np.uint8 and array.ndim:
        raise IndexError(
            "a uint8 tensor is a mask to torch, and positions to NumPy. Say which: index.bool() or index.long()."
        )
    return array


def _item(item: Any) -> Entry:
    if item is None or item is Ellipsis or type(item) in (int, slice, bool):
        return item
    if isinstance(item, np.generic):
        item = item.item() if item.dtype.kind in "biu" else item
        return item if isinstance(item, int) else _refuse(item)
    if is_tensor(item):
        if item.is_floating_point() or item.is_complex():
            _refuse(item)
        item = index_array(item)
        if not item.ndim:  # to torch this is an integer, and gives a view
            return item.item()
    elif not hasattr(item, "__len__"):
        return operator.index(item) if hasattr(item, "__index__") else _refuse(item)
    try:
        array = to_numpy(item, ())
    except SchemaError as error:
        raise IndexError(f"{_KINDS}: {error.problem}") from None
    if array.dtype.kind not in "biu":
        return array.astype(INT64) if not array.size and not isinstance(item, np.ndarray) else _refuse(item)
    return bool(array) if array.dtype == bool and not array.ndim else array


def _refuse(item: Any) -> Any:
    what = f"{type(item).__name__} of {item.dtype}" if hasattr(item, "dtype") else f"{item!r:.60}"
    raise IndexError(f"{_KINDS}, not {what}")


def _dims_taken(item: Entry) -> int:
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else int(takes_dim(item))


def _mask(mask: Array, shape: Shape, dim: int) -> list[Array]:
    if mask.shape != shape[dim : dim + mask.ndim]:
        raise IndexError(f"a mask of shape {list(mask.shape)} does not fit {list(shape)} at dim {dim}")
    return list(mask.nonzero())
