"""Giving disk space to the holes in a file before it is written through a mapping, where a full disk is a SIGBUS."""

from __future__ import annotations

import os

import numpy as np

from memmapdict import system
from memmapdict.disk import npy
from memmapdict.kernels.types import Array
from memmapdict.system.memory_map import MemoryMap


def missing_bytes(file: system.File) -> int:
    return max(file.stat.st_size - file.used_bytes(), 0)


def fill(file: system.File) -> None:
    """Give the whole file its space."""
    if missing := missing_bytes(file):
        with system.needing_space(file.path, missing):
            system.allocate(file, 0, file.stat.st_size)


def claim(array: Array, starts: Array, stops: Array) -> None:
    """Give these byte ranges of a mapped leaf their space."""
    mapping = MemoryMap.of_array(array)
    if mapping is None or not array.size or not starts.size:
        return
    order = starts.argsort()
    starts = (starts[order] + npy.DATA_OFFSET) // system.PAGE * system.PAGE
    stops = np.maximum.accumulate(stops[order]) + npy.DATA_OFFSET
    apart = starts[1:] > stops[:-1]
    starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
    try:
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            if not system.claim_pages(mapping.address + start, stop - start):
                with system.File(mapping.path, os.O_RDWR) as file:
                    system.allocate(file, start, stop)
    except OSError as error:
        raise system.with_sizes(error, mapping.path, int((stops - starts).sum())) from None
