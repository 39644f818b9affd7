"""Read-only memory for torch, which has no read-only tensors: a write to a read-only mapping would kill the process."""

from __future__ import annotations

import contextlib
import os
import time
from sys import getrefcount

import numpy as np

from memmapdict import system
from memmapdict.errors import FormatError
from memmapdict.system.memory_map import Array, MemoryMap, address_of, crowded, span_of

#: The largest view that is served as a copy when it cannot have a mapping of its own.
_MOST_COPIED = 1 << 28
#: A loop still holds one view while it takes the next.
_MOST_SPARES = 2
#: Emptying a mapping walks its page tables, which stay. Once that takes longer than making a new one, it is dropped.
_MOST_EMPTYING_SECONDS = 100e-6


class PrivateViews:
    """Views like one on a shared mapping (with no negative strides), each on a private mapping of the same bytes.

    Such a view follows the file, and a stray write to it reaches neither the file nor any other view. So no two views
    share a mapping, but one that nothing refers to is used again, once it has lost what was written to it.
    """

    __slots__ = ("_first", "_shared", "_stop", "_view")

    def __init__(self, view: Array) -> None:
        self._view = view
        self._shared = shared = MemoryMap.of_array(view) if view.size else None
        self._first = address_of(view) - shared.address if shared else 0
        self._stop = self._first + span_of(view)

    def take(self) -> Array:
        view, shared = self._view, self._shared
        if shared is None:
            return view.copy()
        memory = _idle_one(shared.spares, _IDLE)
        if memory is not None and self._empty(shared, memory):
            return np.ndarray(view.shape, view.dtype, memory, self._first, view.strides)
        try:
            file = shared.reopen()
        except FormatError:
            if view.nbytes > _MOST_COPIED:
                raise
            return view.copy()
        with file:
            if file.stat.st_size < shared.offset + self._stop:
                raise FormatError(f"{shared.path} was cut to {file.stat.st_size:,} bytes after it was opened")
            if crowded() and view.nbytes <= _MOST_COPIED:
                return view.copy()
            if len(shared.spares) < _MOST_SPARES and MemoryMap.count() < system.most_mappings() // 4:
                with contextlib.suppress(OSError):  # a limit on memory may leave room for just the view
                    memory = np.asarray(MemoryMap(file, shared.offset, shared.size, writable=True, private=True))
                    shared.spares = (*shared.spares, memory)
                    return np.ndarray(view.shape, view.dtype, memory, self._first, view.strides)
            start = self._first - self._first % system.PAGE
            memory = np.asarray(MemoryMap(file, shared.offset + start, self._stop - start, writable=True, private=True))
        return np.ndarray(view.shape, view.dtype, memory, self._first - start, view.strides)

    def _empty(self, shared: MemoryMap, memory: Array) -> bool:
        """Discard the private pages under the view, if the file is still in its place and has them all."""
        try:
            found = os.stat(shared.path)
        except OSError:
            return False
        if (found.st_dev, found.st_ino) != shared.file_id or found.st_size < shared.offset + self._stop:
            return False
        start, began = self._first - self._first % system.PAGE, time.perf_counter()
        emptied = system.discard_pages(memory.base.address + start, self._stop - start)  # type: ignore[union-attr]
        if time.perf_counter() - began > _MOST_EMPTYING_SECONDS:
            shared.spares = tuple(spare for spare in shared.spares if spare is not memory)
        return emptied


def _idle_one(spares: tuple[Array, ...], references: int) -> Array | None:
    """It holds a reference before it counts them, so two threads can never both find one mapping idle."""
    for memory in spares:
        if getrefcount(memory) == references:
            return memory
    return None


#: What that counts for an array that only its tuple refers to depends on the interpreter.
_IDLE = next(count for count in range(8) if _idle_one((np.empty(0),), count) is not None)
