"""A value may be a view of the very files that it is written to. Files are known by inode, since paths change."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.batch.casts import is_tensor
from memmapdict.kernels.types import Array
from memmapdict.system.memory_map import address_of


def may_lie_in(data: Any, inodes: Collection[int]) -> bool:
    """Whether the memory of an array or a tensor may be one of these files, through any mapping."""
    if not (isinstance(data, np.ndarray) or (is_tensor(data) and data.is_cpu)):
        return False
    found = system.file_at(address_of(data) if isinstance(data, np.ndarray) else data.data_ptr())
    return found is None or found.inode in inodes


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
