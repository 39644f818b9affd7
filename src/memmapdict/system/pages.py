"""Mapped memory, by address: mapping it, and advice about its pages."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import resource

from memmapdict.system.libc import MACOS, last_error, libc

PAGE = mmap.PAGESIZE
ADVISED_BYTES = 1 << 17  # the kernel cuts one request down to the read-ahead size, which is seldom less
_MAP_NORESERVE = 0x40 if MACOS else 0x4000
_MS_SYNC = 0x10
_MADV_POPULATE_WRITE = 23

unmap = libc.munmap


def map_file(fd: int, offset: int, size: int, writable: bool, private: bool) -> int:
    """Map part of a file, keeping no descriptor. A private mapping is not counted against memory until written."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = libc.mmap(
        None, size, protection, mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED, fd, offset
    )
    if address == -1:
        raise last_error()
    return address


def drop_pages(address: int, size: int) -> None:
    """Take shared pages out of this process. The file, and what was written to it, stay."""
    libc.madvise(address, size, mmap.MADV_DONTNEED)


def discard_pages(address: int, size: int) -> bool:
    """Make a private mapping forget what was written to it, and show the file again. False if it cannot."""
    return not MACOS and not libc.madvise(address, size, mmap.MADV_DONTNEED)


def blocks_read() -> int:
    """A count that rises when this thread reads from a disk."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock


def want_pages(address: int, size: int) -> None:
    """Start reading mapped pages from disk."""
    for at in range(address, address + size, ADVISED_BYTES):
        libc.madvise(at, min(address + size - at, ADVISED_BYTES), mmap.MADV_WILLNEED)


def claim_pages(address: int, size: int) -> bool:
    """Give mapped pages their disk space now, with an error in place of SIGBUS. False if the kernel cannot."""
    if MACOS:
        return False
    if not libc.madvise(address, size, _MADV_POPULATE_WRITE):
        return True
    if ctypes.get_errno() == errno.EINVAL:
        return False
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if ctypes.get_errno() == errno.EFAULT else last_error()


def push_pages(address: int, size: int) -> None:
    """What must come before `sync` for it to cover writes through a mapping. On Linux, nothing."""
    if MACOS and libc.msync(address, size, _MS_SYNC):
        raise last_error()


def bytes_at(address: int, size: int) -> memoryview:
    """Memory that the caller keeps alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")
