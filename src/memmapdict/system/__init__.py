"""Every call whose form or meaning depends on the platform, and every call that orders writes on disk.

Written for Linux and macOS. ctypes is used where Python lacks a call, or holds the GIL or a descriptor during it.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import hashlib
import mmap
import os
import stat
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from memmapdict.errors import FormatError, NoSpaceError

PAGE = mmap.PAGESIZE
_MACOS = sys.platform == "darwin"
_MAP_NORESERVE = 0x40 if _MACOS else 0x4000
_MS_SYNC = 0x10
_ANNOUNCED_BYTES = 1 << 17  # the kernel cuts one request down to the read-ahead size, which is seldom less
_MADV_POPULATE_WRITE = 23
_F_PREALLOCATE, _F_FULLFSYNC = 42, 51
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_LOCKS = (errno.ENOLCK, *_UNSUPPORTED)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = _libc.msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
if not _MACOS:
    _libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]

unmap = _libc.munmap


def _error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class File:
    """An open regular file, for a `with` block. A FIFO or a device in its place is refused without waiting."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
        self.stat = os.fstat(self.fd)
        if not stat.S_ISREG(self.stat.st_mode):
            os.close(self.fd)
            raise FormatError(f"{path} is not a regular file")

    def __enter__(self) -> File:
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self.fd)


def map_file(fd: int, offset: int, size: int, writable: bool, private: bool) -> int:
    """Map part of a file, keeping no descriptor. A private mapping is not counted against memory until written."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = _libc.mmap(
        None, size, protection, mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED, fd, offset
    )
    if address == -1:
        raise _error()
    return address


def drop_pages(address: int, size: int) -> None:
    """Take shared pages out of this process. The file, and what was written to it, stay."""
    _libc.madvise(address, size, mmap.MADV_DONTNEED)


def want_pages(address: int, size: int) -> None:
    """Start reading mapped pages from disk. In steps, because the kernel cuts a request to its readahead size."""
    for at in range(address, address + size, 1 << 17):
        _libc.madvise(at, min(address + size - at, 1 << 17), mmap.MADV_WILLNEED)


def claim_pages(address: int, size: int) -> bool:
    """Give mapped pages their disk space now, with an error in place of SIGBUS. False if the kernel cannot."""
    if _MACOS:
        return False
    if not _libc.madvise(address, size, _MADV_POPULATE_WRITE):
        return True
    if ctypes.get_errno() == errno.EINVAL:
        return False
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if ctypes.get_errno() == errno.EFAULT else _error()


def push_pages(address: int, size: int) -> None:
    """What must come before `sync` for it to cover writes through a mapping. On Linux, nothing."""
    if _MACOS and _libc.msync(address, size, _MS_SYNC):
        raise _error()


def allocate(file: File, start: int, stop: int) -> None:
    """Make the file at least `stop` bytes long, with disk space from `start` on. Existing bytes are kept."""
    size = os.fstat(file.fd).st_size
    if stop <= start:
        return
    try:
        if not _MACOS:
            while _libc.fallocate(file.fd, 0, start, stop - start):
                if ctypes.get_errno() != errno.EINTR:
                    raise _error()
        elif stop > size:
            fcntl.fcntl(file.fd, _F_PREALLOCATE, struct.pack("Iiqqq", 4, 3, 0, stop - size, 0))
            os.ftruncate(file.fd, stop)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        zeros = memoryview(bytes(1 << 20))
        for offset in range(size, stop, len(zeros)):
            write(file, zeros[: stop - offset], offset)


def write(file: File, data: Any, offset: int) -> None:
    """Write all of a flat buffer of bytes."""
    rest = memoryview(data)
    while rest:
        done = os.pwrite(file.fd, rest, offset)
        rest, offset = rest[done:], offset + done


def read_into(file: File, target: memoryview, offset: int) -> int:
    """Fill a buffer from a file, and return how much of it there were bytes for."""
    done = 0
    while done < len(target) and (count := os.preadv(file.fd, [target[done:]], offset + done)):
        done += count
    return done


def announce(file: File, spans: Iterable[Sequence[int]]) -> None:
    """Start reading these `(start, size)` spans, all at once, and nothing around them."""
    if not _MACOS:
        os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)
        for start, size in spans:
            for at in range(start, start + size, _ANNOUNCED_BYTES):
                os.posix_fadvise(file.fd, at, min(start + size - at, _ANNOUNCED_BYTES), os.POSIX_FADV_WILLNEED)


def uncache(file: File, start: int, size: int) -> None:
    """Let the page cache drop what nobody has mapped of a span. Unwritten pages are sent to the disk, not lost."""
    if not _MACOS:
        os.posix_fadvise(file.fd, start, size, os.POSIX_FADV_DONTNEED)


def sync(path: str) -> None:
    """Wait until a file, or the names in a directory, are on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        if _MACOS:
            fcntl.fcntl(fd, _F_FULLFSYNC)
        else:
            os.fsync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if _MACOS:
            os.fsync(fd)
    finally:
        os.close(fd)


def rename(source: str, target: str) -> None:
    os.replace(source, target)


def exchange(first: str, second: str) -> bool:
    """Swap two directories in one step. False where the system or the file system cannot."""
    one, other = os.fsencode(first), os.fsencode(second)
    if _MACOS:
        failed = _libc.renamex_np(one, other, 2)  # RENAME_SWAP
    elif hasattr(_libc, "renameat2"):
        failed = _libc.renameat2(-100, one, -100, other, 2)  # AT_FDCWD, RENAME_EXCHANGE
    else:
        return False
    if failed and ctypes.get_errno() not in _UNSUPPORTED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), second)
    return not failed


def after_fork(work: Callable[[], object]) -> None:
    """Have every forked child run `work` first. Those that were registered earlier run earlier."""
    os.register_at_fork(after_in_child=work)


def free_bytes(path: str) -> int:
    found = os.statvfs(path)
    return (found.f_bfree if os.geteuid() == 0 else found.f_bavail) * found.f_frsize


def no_space(path: str, needed: int, cause: int | None = errno.ENOSPC) -> OSError:
    """The error for a write to `path` that did not fit."""
    cause = cause or errno.ENOSPC
    free = free_bytes(path if os.path.exists(path) else os.path.dirname(path))
    return NoSpaceError(cause, f"{os.strerror(cause)}: {needed:,} bytes are needed and {free:,} are free", path)


@functools.cache
def boot_id() -> bytes:
    """16 bytes that change when the machine restarts."""
    if _MACOS:
        text, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
        _libc.sysctlbyname(b"kern.bootsessionuuid", text, ctypes.byref(size), None, ctypes.c_size_t(0))
        name = text.value
    else:
        name = _proc("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(name).digest()[:16]


@functools.cache
def most_mappings() -> int:
    """How many mappings this process may have."""
    return int(_proc("/proc/sys/vm/max_map_count") or 65530)


def file_at(address: int) -> str | None:
    """The real path of the file that is mapped at an address: "" for plain memory, None if it cannot be told."""
    for line in _proc("/proc/self/maps").splitlines():
        span, _, _, _, inode, *name = line.split(None, 5)
        start, stop = span.split(b"-")
        if int(start, 16) <= address < int(stop, 16):
            return os.fsdecode(name[0].replace(b"\\012", b"\n")) if int(inode) and name else ""
    return None


def _proc(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read().strip()
    except OSError:
        return b""
