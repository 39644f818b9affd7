"""Read-only memory for torch, which has no read-only tensors: a write to a read-only mapping would kill the process."""

from __future__ import annotations

import bisect
import contextlib
import os
import threading
import time
import weakref
from sys import getrefcount

import numpy as np

from memmapdict import system
from memmapdict.errors import FormatError
from memmapdict.system.files import status
from memmapdict.system.interpreter import has_gil
from memmapdict.system.memory_map import Array, MemoryMap, address_of, crowded, span_of

#: Windows replaces no file that is mapped, so there a copy that is to outlast its file is read.
_MAPPINGS_PIN_FILES = os.name == "nt"
#: The largest view that is served as a copy when its file is gone, or no mapping can be made.
_MOST_COPIED = 1 << 28
#: A loop still holds one view while it takes the next.
_MOST_SPARES = 2
#: Emptying a mapping walks its page tables, which stay. Once that takes longer than making a new one, it is dropped.
_MOST_EMPTYING_SECONDS = 100e-6
#: The views that a common mapping keeps track of before another takes its place.
_MOST_SHARERS = 1 << 15
#: Under a limit on memory, one private mapping may take this share of what is left.
_SHARE_OF_ROOM = 1 / 64


class PrivateViews:
    """Views like one on a shared mapping (with no negative strides), each on a private mapping of the same bytes.

    Such a view follows the file, and a stray write to it reaches neither the file nor any other view. So views share a
    mapping only if they share no byte, or if the process is running out of mappings. One that nothing refers to is
    used again, once it has lost what was written to it.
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
        if memory is not None and has_gil() and self._empty(shared, memory):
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
            memory = self._on_whole_file(shared, file)
            if memory is not None:
                return np.ndarray(view.shape, view.dtype, memory, self._first, view.strides)
            if crowded() and view.nbytes <= _MOST_COPIED:
                return view.copy()
            start = self._first - self._first % system.PAGE
            memory = _private(file, shared.offset + start, self._stop - start)
            if memory is None:
                memory = _unwritable(file, shared.offset + start, self._stop - start)
        return np.ndarray(view.shape, view.dtype, memory, self._first - start, view.strides)

    def _on_whole_file(self, shared: MemoryMap, file: system.File) -> Array | None:
        """A new spare, or else the common mapping, unless the view is to have one of its own."""
        if len(shared.spares) < _MOST_SPARES and MemoryMap.count() < system.most_mappings() // 4:
            if (memory := _private(file, shared.offset, shared.size)) is not None:
                shared.spares = (*shared.spares, memory)
            return memory
        common = shared.common
        memory = common and common.memory()
        if memory is None or len(common.bounds) > 2 * _MOST_SHARERS:
            if crowded() or (memory := _private(file, shared.offset, shared.size)) is None:
                return memory
            common = shared.common = _Common(memory)
        return memory if common.claim(self._first, self._stop) or crowded() else None

    def _empty(self, shared: MemoryMap, memory: Array) -> bool:
        """Discard the private pages under the view, if the file is still in its place and has them all."""
        try:
            found = status(shared.path)
        except OSError:
            return False
        if (found.st_dev, found.st_ino) != shared.file_id or found.st_size < shared.offset + self._stop:
            return False
        start, began = self._first - self._first % system.PAGE, time.perf_counter()
        emptied = system.discard_pages(memory.base.address + start, self._stop - start)  # type: ignore[union-attr]
        if time.perf_counter() - began > _MOST_EMPTYING_SECONDS:
            shared.spares = tuple(spare for spare in shared.spares if spare is not memory)
        return emptied


def own_copy(view: Array) -> Array:
    """What a copy would be, on a private mapping of its own if there can be one. It outlasts the file's name."""
    shared = MemoryMap.of_array(view)
    if shared is None or _MAPPINGS_PIN_FILES or crowded() or min(view.strides, default=0) < 0:
        return view.copy()
    first = shared.offset + address_of(view) - shared.address
    start = first - first % system.PAGE
    with shared.reopen() as file:
        try:
            memory = np.asarray(MemoryMap(file, start, first - start + span_of(view), writable=True, private=True))
        except OSError:  # it is charged in full where memory is not overcommitted, and a strided view spans more
            return view.copy()
    return np.ndarray(view.shape, view.dtype, memory, first - start, view.strides)


class _Common:
    """A private mapping that lasts as long as its views, and the bytes that they were given."""

    def __init__(self, memory: Array) -> None:
        self.memory, self._lock = weakref.ref(memory), threading.Lock()
        #: The start and the stop of each view, in order.
        self.bounds: list[int] = []

    def claim(self, start: int, stop: int) -> bool:
        """Whether no view has had these bytes. It never waits, so that neither a fork nor a signal can hang it."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            at = bisect.bisect_right(self.bounds, start)
            if is_free := at % 2 == 0 and (at == len(self.bounds) or stop <= self.bounds[at]):
                self.bounds[at:at] = start, stop
            return is_free
        finally:
            self._lock.release()


def _private(file: system.File, offset: int, size: int) -> Array | None:
    """None if a limit on memory leaves no room for it, or if it would not follow the file, as on macOS."""
    if size <= system.private_memory_left() * _SHARE_OF_ROOM:
        with contextlib.suppress(OSError):
            return np.asarray(MemoryMap(file, offset, size, writable=True, private=True))
    return None


def _unwritable(file: system.File, offset: int, size: int) -> Array:
    """It counts against no limit, and passes for writable, as torch wants. A stray write to it kills the process."""
    mapping = MemoryMap(file, offset, size, writable=False)
    mapping.__array_interface__["data"] = (mapping.address, False)
    return np.asarray(mapping)


def _idle_one(spares: tuple[Array, ...], references: int) -> Array | None:
    """It holds a reference before it counts them, so two threads can never both find one mapping idle."""
    for memory in spares:
        if getrefcount(memory) == references:
            return memory
    return None


#: What that counts for an array that only its tuple refers to depends on the interpreter.
_IDLE = next(count for count in range(8) if _idle_one((np.empty(0),), count) is not None)
