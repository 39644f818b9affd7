"""A value may be a view of the very files that it is written to. Files are known by inode, since paths change."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.batch.casts import is_tensor
from memmapdict.kernels.types import Array
from memmapdict.system.memory_map import address_of

#: Up to here, copying a value is quicker than asking whose memory it is.
_CHEAP_TO_COPY = 1 << 18


def may_lie_in(data: Any, inodes: Callable[[], Collection[int]]) -> bool:
    """Whether the memory of an array or a tensor may be one of these files, through any mapping."""
    if not (isinstance(data, np.ndarray) or (is_tensor(data) and data.is_cpu)):
        return False
    if data.nbytes <= _CHEAP_TO_COPY:
        return True
    address = address_of(data) if isinstance(data, np.ndarray) else data.data_ptr()
    if data.nbytes <= BLOCK_BYTES and system.is_private(address, data.nbytes):
        return False
    found = system.file_at(address)
    return found is None or found.inode in inodes()


def apart(column: Any, inodes: Callable[[], Collection[int]]) -> Any:
    """A column of new rows, or a copy of it if it is an array that may lie in these files."""
    if not isinstance(column, np.ndarray) or column.base is None:
        return column
    owned = type(column.base) is np.ndarray and column.base.flags.owndata
    return column.copy() if not owned and may_lie_in(column, inodes) else column


def set_aside(parts: Iterator[Array], dtype: np.dtype[Any], beside: str | None) -> Array:
    """The elements of `parts` as one flat array: in memory, or if they are many in a file that has no name.

    That lies in the store `beside`, or failing that in the nearest folder above it.
    """
    held, size = [np.empty(0, dtype)], 0
    for part in parts:
        held.append(part.ravel())
        size += part.nbytes
        if size > BLOCK_BYTES and beside:
            while not os.path.isdir(beside):
                beside = os.path.dirname(beside)
            with system.needing_space(beside, size), tempfile.TemporaryFile(dir=beside) as file:
                for source in (held, parts):
                    for part in source:
                        file.write(part.reshape(-1).view(np.uint8).data)
                file.flush()
                return np.asarray(np.memmap(file, np.uint8, "r")).view(dtype)
    return np.concatenate(held)
