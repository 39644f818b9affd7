"""Mapped memory on Windows."""

from __future__ import annotations

import ctypes
import mmap
import msvcrt
import sys
from collections.abc import Callable

from memmapdict.system.platforms.common import MappedFile
from memmapdict.system.platforms.windows import api, files
from memmapdict.system.platforms.windows.api import kernel32

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

#: A view starts at a multiple of this, in the file and in memory.
_STEP = mmap.ALLOCATIONGRANULARITY
#: The protection of a section, and the access of its view.
_READ_ONLY, _WRITABLE, _COPY_ON_WRITE = (2, 4), (4, 2), (8, 1)
_PRIVATE = 0x20000


def map_file(fd: int, offset: int, size: int, writable: bool, private: bool) -> int:
    """A private mapping counts against the commit limit in full, written to or not."""
    protection, access = _READ_ONLY if not writable else _COPY_ON_WRITE if private else _WRITABLE
    section = kernel32.CreateFileMappingW(msvcrt.get_osfhandle(fd), None, protection, 0, 0, None)
    if not section:
        raise api.last_error()
    try:
        before = offset % _STEP
        address = kernel32.MapViewOfFile(section, access, *divmod(offset - before, 1 << 32), before + size)
        if not address:
            raise api.last_error()
        return address + before
    finally:
        kernel32.CloseHandle(section)


def unmap(address: int, size: int, call: Callable[[int], int] = kernel32.UnmapViewOfFile, step: int = _STEP) -> None:
    """The arguments are bound early: modules may be gone at exit."""
    call(address - address % step)


def drop_pages(address: int, size: int) -> None:
    """Unlocking pages that are not locked takes them out of the working set."""
    kernel32.VirtualUnlock(address, size)


def want_pages(address: int, size: int) -> None:
    kernel32.PrefetchVirtualMemory(api.THIS_PROCESS, 1, (ctypes.c_size_t * 2)(address, size), 0)


def discard_pages(address: int, size: int) -> bool:
    return False


def claim_pages(address: int, size: int) -> bool:
    return False


def push_pages(address: int, size: int) -> None:
    """It fails for no fault while the system itself is writing those pages, and is then tried again."""
    while not kernel32.FlushViewOfFile(address, size):
        if ctypes.get_last_error() != api.LOCK_VIOLATION:
            raise api.last_error()


def blocks_read() -> int:
    """The page faults of the whole process, which is the nearest that Windows counts."""
    counters = (ctypes.c_uint32 * 18)()
    kernel32.K32GetProcessMemoryInfo(api.THIS_PROCESS, counters, ctypes.sizeof(counters))
    return counters[1]


def file_at(address: int) -> MappedFile | None:
    if _region(address).kind == _PRIVATE:
        return MappedFile("", 0)
    name = ctypes.create_unicode_buffer(api.LONGEST_PATH)
    if not kernel32.K32GetMappedFileNameW(api.THIS_PROCESS, address, name, len(name)):
        return MappedFile("", 0) if ctypes.get_last_error() == api.FILE_INVALID else None
    try:
        path = files.real_path(name.value if name.value.startswith("\\??\\") else rf"\\?\GLOBALROOT{name.value}")
        return MappedFile(path, files.status(path).st_ino)
    except OSError:
        return None


def is_shared_memory(start: int, stop: int) -> bool:
    """There are no forked children."""
    return False


def is_private(start: int, size: int) -> bool:
    first, last = _region(start), _region(start + max(size, 1) - 1)
    return first.kind == _PRIVATE and first.allocation == last.allocation


def _region(address: int) -> api.Region:
    kernel32.VirtualQuery(address, ctypes.byref(found := api.Region()), ctypes.sizeof(found))
    return found
