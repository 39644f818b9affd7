"""Checks of the indices that users pass to a buffer."""

from __future__ import annotations

from typing import Any

import numpy as np

from memmapdict.batch.casts import is_tensor, to_numpy
from memmapdict.engine.index import index_array
from memmapdict.kernels.types import INT64, Array


def integers(name: str, value: Any) -> Array:
    if type(value) is range:
        return np.arange(value.start, value.stop, value.step, dtype=INT64)
    array = to_numpy(value, (name,))
    if array.dtype == INT64:
        return array
    if array.size and (array.dtype.kind not in "iu" or int(array.max()) >> 63 > 0):
        raise TypeError(f"{name} must be integers that fit int64, not {array.dtype}")
    return array.astype(INT64)


def live(path: str, ids: Array, first: int, stop: int) -> Array:
    """These ids, if all of them are in `[first, stop)`."""
    if ids.size:
        least, most = ids.item(ids.argmin()), ids.item(ids.argmax())  # a fifth of the time of `min` and `max`
        if least < 0 or most >= stop:
            raise never_had(path, least if least < 0 else most)
        if least < first:
            raise IndexError(f"{path}: the row with the id {least} was evicted. The live ids are {range(first, stop)}.")
    return ids


def never_had(path: str, row_id: int) -> IndexError:
    return IndexError(f"{path} has never had a row with the id {row_id}")


def positions(index: Any, length: int) -> Array:
    """The positions, none negative, that an index of one dim stands for."""
    if isinstance(index, slice) or index is Ellipsis:
        return np.arange(*(slice(None) if index is Ellipsis else index).indices(length), dtype=INT64)
    if isinstance(index, str | tuple | bool) or index is None:
        raise TypeError(
            f"a buffer is indexed by positions, not by {index!r:.40}. For keys and views, open it with md.open."
        )
    array = index_array(index) if is_tensor(index) else to_numpy(index, ("index",))
    if array.dtype == bool:
        if array.shape != (length,):
            raise IndexError(f"the mask has shape {list(array.shape)}, and the buffer has {length:,} rows")
        return np.flatnonzero(array)
    if array.size and array.dtype.kind not in "iu" and not isinstance(index, int):
        raise IndexError(f"positions are integers, not {array.dtype}")
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not -length <= extreme < length:
            raise IndexError(f"position {extreme:,} is out of range for a buffer of {length:,} rows")
    array = array.astype(INT64)
    return np.where(array < 0, array + length, array)
