"""Files as NumPy arrays. A mapping holds no descriptor, and lasts exactly as long as some array refers to it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from memmapdict import system
from memmapdict.errors import FormatError
from memmapdict.system.mount_errors import replaced

Array = NDArray[Any]


class _Addresses:
    """Unmaps them when it goes. Its owner cannot: a weak reference still finds an object while its `__del__` runs."""

    live: ClassVar[set[int]] = set()
    start = size = 0  # a Ctrl-C may land before they are set

    def __init__(self, start: int, size: int) -> None:
        self.size, self.start = size, start
        self.live.add(start)

    def __del__(self, unmap: Any = system.unmap) -> None:  # bound early: modules may be gone at exit
        if self.start:
            self.live.discard(self.start)
            unmap(self.start, self.size)


class MemoryMap:
    """Bytes `offset` to `offset + size` of a file. `np.asarray` of it keeps it alive."""

    #: Private mappings of the same bytes, which private_map.py uses again.
    spares: tuple[Array, ...] = ()
    #: And one that it gives to many views at once.
    common: Any = None

    def __init__(self, file: system.File, offset: int, size: int, writable: bool, private: bool = False) -> None:
        self.path, self.file_id = file.path, file.id
        self.offset, self.size = offset, size
        try:
            self.address = system.map_file(file.fd, offset, size, writable, private)
        except OSError as error:
            raise OSError(error.errno, f"cannot map {size:,} bytes: {error.strerror}", file.path) from None
        self._addresses = _Addresses(self.address, size)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (self.address, not writable),
        }

    def reopen(self) -> system.File:
        """The mapped file, if it is still at its path."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            file = system.File(self.path)
            if file.id == self.file_id:
                return file
            os.close(file.fd)
        raise replaced(self.path)

    def is_in_place(self) -> bool:
        with contextlib.suppress(FormatError), self.reopen():
            return True
        return False

    @classmethod
    def count(cls) -> int:
        """How many there are in this process."""
        return len(_Addresses.live)

    @classmethod
    def of_array(cls, array: Any) -> MemoryMap | None:
        """The mapping that an array is a view of."""
        while array is not None and not isinstance(array, MemoryMap):
            array = getattr(array, "base", None)
        return array


def map_bytes(file: system.File, size: int, writable: bool) -> Array:
    """The first `size` bytes of a file, which the caller has found to be there, shared with all who map it."""
    return np.asarray(MemoryMap(file, 0, size, writable)) if size else np.empty(0, np.uint8)


def map_changed(file: system.File, size: int, change: Callable[[Array], None]) -> Array:
    """The first `size` bytes of a file, read-only, as `change` leaves them. Only this process sees that.

    `MemoryMap.of_array` does not find the mapping, so nothing drops its pages or maps the file again in its place.
    """
    change(memory := np.asarray(MemoryMap(file, 0, size, writable=True, private=True)))
    return np.asarray(memory.data.toreadonly())


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0]


def crowded() -> bool:
    """Whether so many mappings are live that no more should be made for single tensors."""
    return MemoryMap.count() > system.most_mappings() * 13 // 16  # tables keep up to 3/4


def span_of(view: Array) -> int:
    """The bytes from the first element of a view to the end of its last."""
    if view.flags.c_contiguous:
        return view.nbytes
    return view.itemsize + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))


def drop_pages(array: Array) -> None:
    """Take the pages of the shared mapping behind an array out of this process."""
    if mapping := MemoryMap.of_array(array):
        mapping.spares = ()
        system.drop_pages(mapping.address, mapping.size)


def push_pages(*arrays: Array) -> None:
    """What must come before `system.sync` for it to cover what was written to the mappings behind these arrays."""
    for mapping in filter(None, map(MemoryMap.of_array, arrays)):
        system.push_pages(mapping.address, mapping.size)


def evict(view: Array) -> None:
    """Take the pages under a view out of this process and out of the page cache, with the 2 MiB before them.

    The cache holds pages in runs of up to that size, and drops only whole runs: the last view may have left one.
    """
    if (mapping := MemoryMap.of_array(view)) and view.size:
        first, mapping.spares = address_of(view) - mapping.address, ()
        stop = first + span_of(view)
        first -= first % (2 << 20)
        system.drop_pages(mapping.address + first, stop - first)
        with contextlib.suppress(FormatError), mapping.reopen() as file:
            system.uncache(file, mapping.offset + first, stop - first)
