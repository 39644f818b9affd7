"""The calls that Linux and macOS have in common.

The C library serves for those that Python lacks, or during which it holds the GIL or a descriptor.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import resource
import select
import sys
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from memmapdict.system.platforms.common import Ability

if sys.platform == "win32":
    raise ImportError("this module is not for Windows")

#: Each with the reason, for an error.
LACKS: dict[Ability, str] = {}
READABLE, WRITABLE = select.POLLIN, select.POLLOUT
ADVISED_BYTES = 1 << 17  # the kernel cuts one request down to the read-ahead size, which is seldom less
_MAP_NORESERVE = 0x40 if sys.platform == "darwin" else 0x4000

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = libc.msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def last_error(*path: str) -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), *path)


def open_file(path: str, flags: int, follow_link: bool) -> int:
    """It does not wait for the other end of a FIFO."""
    return os.open(path, flags | os.O_NONBLOCK | (0 if follow_link else os.O_NOFOLLOW), 0o666)


def read_some(fd: int, target: memoryview, offset: int) -> int:
    return os.preadv(fd, [target], offset)


read = os.pread
write_some = os.pwrite
#: `os.stat`, with the same numbers for a file as `os.fstat` gives.
status = os.stat
touch = os.utime
user_id = os.geteuid
new_poll = select.poll


def lengthen(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


trim = lengthen


def used_bytes(fd: int, found: os.stat_result) -> int:
    return found.st_blocks * 512


def rename(source: str, target: str) -> None:
    """It takes the place of a file, or of an empty folder."""
    os.replace(source, target)


def remove_when_closed(path: str) -> None:
    """For a file that `os.unlink` refuses because it is mapped, which it never does here."""


def set_owner(path: str, user: int, group: int) -> None:
    """Root alone may give a file away, so for others only the group changes."""
    os.chown(path, user if os.geteuid() == 0 else -1, group)


def plain_path(path: str) -> str:
    """A spelling of an absolute path to which names can be added with a slash."""
    return path


def lend_file(fd: int) -> Any:
    """While a process is being started: what `borrow_file` turns into a descriptor there."""
    return reduction.DupFd(fd)


def borrow_file(lent: Any) -> int:
    os.set_inheritable(fd := lent.detach(), False)
    return fd


def is_broken_pipe(error: OSError) -> bool:
    """Whether it says that nobody reads the standard output any more."""
    return isinstance(error, BrokenPipeError)


def keep_socket(socket: int) -> int:
    """Keep a socket from the programs that we start. The result is its inode, by which a forked child knows it."""
    os.set_inheritable(socket, False)
    return os.fstat(socket).st_ino


def lock_file(fd: int, shared: bool = False, wait: bool = True) -> None:
    """The lock belongs to the open file, and may be taken again. Without `wait` it may raise `BlockingIOError`."""
    fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))


def unlock_file(fd: int, flock: Callable[[int, int], None] = fcntl.flock, unlock: int = fcntl.LOCK_UN) -> None:
    """The arguments are bound early: modules may be gone at exit."""
    flock(fd, unlock)


def free_bytes(path: str, with_reserve: bool) -> int:
    found = os.statvfs(path)
    return (found.f_bfree if with_reserve and os.geteuid() == 0 else found.f_bavail) * found.f_frsize


def statfs(path: str) -> ctypes.Array[ctypes.c_uint32]:
    """The words of a `struct statfs`."""
    found = (ctypes.c_uint32 * 1024)()
    if libc.statfs(os.fsencode(path), found):
        raise last_error(path)
    return found


def map_file(fd: int, offset: int, size: int, writable: bool, private: bool) -> int:
    """Map part of a file, keeping no descriptor. A private mapping is not counted against memory until written."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = libc.mmap(
        None, size, protection, mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED, fd, offset
    )
    if address == -1:
        raise last_error()
    return address


unmap = libc.munmap


def drop_pages(address: int, size: int) -> None:
    """Take shared pages out of this process. The file, and what was written to it, stay."""
    libc.madvise(address, size, mmap.MADV_DONTNEED)


def want_pages(address: int, size: int) -> None:
    """Start reading mapped pages from disk."""
    for at in range(address, address + size, ADVISED_BYTES):
        libc.madvise(at, min(address + size - at, ADVISED_BYTES), mmap.MADV_WILLNEED)


def after_fork(work: Callable[[], object]) -> None:
    """Have every forked child run `work` first. Those that were registered earlier run earlier."""
    os.register_at_fork(after_in_child=work)


def memory_bytes() -> int:
    """The size of the machine's memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def most_open_files() -> int:
    """How many files and sockets this process may have open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit
