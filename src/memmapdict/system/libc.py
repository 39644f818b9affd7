"""The C library, for the calls that Python lacks, or during which it holds the GIL or a descriptor."""

from __future__ import annotations

import ctypes
import errno
import os
import sys

MACOS = sys.platform == "darwin"
#: What a system or a file system answers to a call that it does not have.
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = libc.msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
if not MACOS:
    libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def last_error(*path: str) -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), *path)
