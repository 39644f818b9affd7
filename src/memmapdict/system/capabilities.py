"""What the file system at a path can do. Callers ask this, and never which system or file system it is."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator

from memmapdict.errors import NoSpaceError
from memmapdict.system.libc import MACOS, UNSUPPORTED, last_error, libc

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_LOCKS = (errno.ENOLCK, *UNSUPPORTED)
#: Linux's numbers for NFS, SMB (three), AFS, Ceph, Lustre, GPFS, BeeGFS and Weka.
_SHARED = {0x6969, 0x517B, 0xFF534D42, 0xFE534D42, 0x5346414F, 0xC36400, 0xBD00BD0, 0x47504653, 0x19830326, 0x18031977}
_MNT_LOCAL = 0x1000


class FileSystem:
    """The file system that holds `path`, or would. Asking for one makes no system call."""

    #: Whether it can be told which parts of a file will be read, as the `pread` mode does, or are done with.
    takes_advice = not MACOS

    def __init__(self, path: str) -> None:
        self.path = path

    def exchange(self, other: str) -> bool:
        """Swap the directory at the path with another in one step. False if it cannot, which only trying shows."""
        ours, theirs = os.fsencode(self.path), os.fsencode(other)
        if MACOS:
            failed = libc.renamex_np(theirs, ours, 2)  # RENAME_SWAP
        elif hasattr(libc, "renameat2"):
            failed = libc.renameat2(-100, theirs, -100, ours, 2)  # AT_FDCWD, RENAME_EXCHANGE
        else:
            return False
        if failed and ctypes.get_errno() not in UNSUPPORTED:
            raise last_error(self.path)
        return not failed

    def free_bytes(self, with_reserve: bool = True) -> int:
        """The reserve is what only root may use."""
        found = os.statvfs(self._nearest())
        return (found.f_bfree if with_reserve and os.geteuid() == 0 else found.f_bavail) * found.f_frsize

    def is_local(self) -> bool:
        """False if it is of a kind that machines share."""
        found = (ctypes.c_uint32 * 1024)()  # a `struct statfs`
        if libc.statfs(os.fsencode(self._nearest()), found):
            raise last_error(self.path)
        return bool(found[16] & _MNT_LOCAL) if MACOS else found[0] not in _SHARED

    def is_writable(self) -> bool:
        return os.access(self._nearest(), os.W_OK | os.X_OK)

    def _nearest(self) -> str:
        path = os.path.abspath(self.path)
        while not os.path.exists(path):
            path = os.path.dirname(path)
        return path


def filesystem(path: str) -> FileSystem:
    return FileSystem(path)


def with_sizes(error: OSError, path: str, needed: int) -> OSError:
    """The error of a write to `path`. If that did not fit, it says how much was needed."""
    return no_space(path, needed, error.errno) if error.errno in NO_SPACE else error


def no_space(path: str, needed: int, cause: int | None = errno.ENOSPC) -> NoSpaceError:
    """The error for a write to `path` that did not fit."""
    cause, free = cause or errno.ENOSPC, filesystem(path).free_bytes()
    return NoSpaceError(cause, f"{os.strerror(cause)}: {needed:,} bytes are needed and {free:,} are free", path)


@contextlib.contextmanager
def needing_space(path: str, needed: int) -> Iterator[None]:
    """Refuse at once what cannot fit, and say how much was needed if the disk fills anyway."""
    if needed > 1 << 20 and needed > filesystem(path).free_bytes():
        raise no_space(path, needed)
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SPACE or isinstance(error, NoSpaceError):
            raise
        raise no_space(path, needed, error.errno) from None
