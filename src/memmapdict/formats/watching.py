"""Plans that look at a file before they read it. `torch.save` and `np.save` write over the old file in place."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from memmapdict import kernels
from memmapdict.disk.pread import PreadPlan
from memmapdict.formats.blobs import FileVersion
from memmapdict.kernels.interface import Plan
from memmapdict.kernels.types import Array
from memmapdict.system.memory_map import MemoryMap

_watched: weakref.WeakKeyDictionary[MemoryMap, FileVersion] = weakref.WeakKeyDictionary()


def watch(memory: Array, file: FileVersion) -> None:
    """Have the plans check this file whenever they read from this mapping of it."""
    if file.modified is not None and (mapping := MemoryMap.of_array(memory)):
        _watched[mapping] = file


class WatchingPlan:
    """An `interface.Plan` that raises in place of reading a file that was changed. It costs a `stat` a file."""

    _inner: ClassVar[type[Plan]] = kernels.Plan

    def __init__(self, row_bytes: Sequence[int], lengths: Sequence[int], heaps: int) -> None:
        self._plan = self._inner(row_bytes, lengths, heaps)
        self._ends = np.cumsum(lengths)
        self._files: dict[int, set[FileVersion]] = {}

    def attach(self, segment: int, leaves: Sequence[Array], heaps: Sequence[Array]) -> None:
        mappings = filter(None, map(MemoryMap.of_array, (*leaves, *heaps)))
        self._files.setdefault(segment, {_watched[mapping] for mapping in mappings if mapping in _watched})
        self._plan.attach(segment, leaves, heaps)

    def gather(self, rows: Array, outs: Sequence[Array]) -> bool:
        touched = {0}
        if len(self._ends) > 1:
            touched = set(self._ends.searchsorted(rows % max(self._ends[-1], 1), side="right").tolist())
        for segment in touched:
            for file in self._files.get(segment, ()):
                file.check_in_place()
        return self._plan.gather(rows, outs)

    def scatter(self, rows: Array, values: Sequence[Array]) -> bool:
        return self._plan.scatter(rows, values)

    def gather_spans(self, heap: int, rows: Array, starts: Array, sizes: Array, out: Array, places: Array) -> bool:
        return self._plan.gather_spans(heap, rows, starts, sizes, out, places)

    def prefetch(self, rows: Array) -> bool:
        return self._plan.prefetch(rows)


class WatchingPreadPlan(WatchingPlan):
    _inner = PreadPlan
