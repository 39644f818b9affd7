"""Linux's calls for files and pages. With those of `posix.py` and `procfs.py`, they are what a platform provides."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import resource
import struct
import sys
import tempfile
from collections.abc import Iterable, Sequence

from memmapdict.system.platforms.common import UNSUPPORTED
from memmapdict.system.platforms.posix import *  # noqa: F403
from memmapdict.system.platforms.posix import ADVISED_BYTES, last_error, libc, statfs
from memmapdict.system.platforms.procfs import *  # noqa: F403

if sys.platform == "win32":
    raise ImportError("this module is not for Windows")

#: The numbers of NFS, SMB (three), AFS, Ceph, Lustre, GPFS, BeeGFS and Weka.
_SHARED = {0x6969, 0x517B, 0xFF534D42, 0xFE534D42, 0x5346414F, 0xC36400, 0xBD00BD0, 0x47504653, 0x19830326, 0x18031977}
#: Those of FUSE and 9P. Only what serves such a mount knows who else has it.
_SERVED = {0x65735546, 0x01021997}
_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_AT_FDCWD, _AT_HANDLE_FID, _AT_EMPTY_PATH = -100, 0x200, 0x1000
_RENAME_EXCHANGE = 2
_MADV_POPULATE_WRITE = 23
#: `struct file_handle`: its room in bytes, its type, and that room.
_FileHandle = ctypes.c_uint * (2 + 128 // 4)

libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def is_local(path: str) -> bool:
    """False if the file system is of a kind that machines share."""
    return statfs(path)[0] not in _SHARED


def may_be_shared(path: str) -> bool:
    """False only if no other host can have the file system too."""
    return (kind := statfs(path)[0]) in _SHARED or kind in _SERVED


def exchange(path: str, other: str) -> bool:
    """Swap two directories in one step. False if the file system cannot."""
    if not hasattr(libc, "renameat2"):
        return False
    failed = libc.renameat2(_AT_FDCWD, os.fsencode(other), _AT_FDCWD, os.fsencode(path), _RENAME_EXCHANGE)
    if failed and ctypes.get_errno() not in UNSUPPORTED:
        raise last_error(path)
    return not failed


def generation(fd: int) -> bytes:
    """What tells a file from a later one with its inode number: the handle that NFS would know it by.

    It is empty where there is none, as on overlayfs before Linux 6.7.
    """
    handle, mount = _FileHandle(128), ctypes.c_int()
    for flags in (_AT_EMPTY_PATH | _AT_HANDLE_FID, _AT_EMPTY_PATH):
        if not libc.name_to_handle_at(fd, b"", handle, ctypes.byref(mount), flags):
            return bytes(handle).rstrip(b"\0")
    return b""


def allocate(fd: int, start: int, stop: int) -> None:
    """Give a span disk space, and lengthen the file to hold it. It may raise one of `UNSUPPORTED`."""
    _fallocate(fd, 0, start, stop - start)


def punch(fd: int, start: int, size: int) -> None:
    """Give back the disk space of whole blocks. It may raise one of `UNSUPPORTED`."""
    _fallocate(fd, _KEEP_SIZE | _PUNCH_HOLE, start, size)


def _fallocate(fd: int, mode: int, start: int, size: int) -> None:
    while libc.fallocate(fd, mode, start, size):
        if ctypes.get_errno() != errno.EINTR:
            raise last_error()


def announce(fd: int, spans: Iterable[Sequence[int]]) -> None:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    for start, size in spans:
        for at in range(start, start + size, ADVISED_BYTES):
            os.posix_fadvise(fd, at, min(start + size - at, ADVISED_BYTES), os.POSIX_FADV_WILLNEED)


def uncache(fd: int, start: int, size: int) -> None:
    os.posix_fadvise(fd, start, size, os.POSIX_FADV_DONTNEED)


def sync(path: str) -> None:
    """Wait until a file, or the names in a directory, are on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(fd)


#: A block whose syncs need be done only when it ends, in any order. That saves time on macOS.
syncs_as_one = contextlib.nullcontext


def nameless_file() -> int:
    """The descriptor of an empty file that has no name, in memory where the system allows."""
    if hasattr(os, "memfd_create"):  # conda's Python is built for a C library that lacks it
        return os.memfd_create("memmapdict")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def lock_range(fd: int, start: int, count: int) -> None:
    """The lock belongs to the open file. If another holds part of it: `BlockingIOError` or `PermissionError`."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, start, count, 0))


def unlock_range(fd: int, start: int, count: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_UNLCK, os.SEEK_SET, start, count, 0))


def discard_pages(address: int, size: int) -> bool:
    """Make a private mapping forget what was written to it, and show the file again. False if it cannot."""
    return not libc.madvise(address, size, mmap.MADV_DONTNEED)


def claim_pages(address: int, size: int) -> bool:
    """Give mapped pages their disk space now, with an error in place of SIGBUS. False if the kernel cannot."""
    if not libc.madvise(address, size, _MADV_POPULATE_WRITE):
        return True
    if ctypes.get_errno() == errno.EINVAL:
        return False
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if ctypes.get_errno() == errno.EFAULT else last_error()


def push_pages(address: int, size: int) -> None:
    """What must come before `sync` for it to cover writes through a mapping. Here, nothing."""


def blocks_read() -> int:
    """A count that rises when this thread reads from a disk."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def usable_cpus() -> int:
    """The CPUs that this process may run on."""
    return len(os.sched_getaffinity(0))


def trim_memory() -> None:
    """Have glibc give the system back what has been freed. Other allocators need no telling."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))
