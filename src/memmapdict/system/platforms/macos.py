"""macOS. `linux.py` says what each function must do."""

from __future__ import annotations

import ctypes
import fcntl
import math
import os
import resource
import struct
import tempfile
from collections.abc import Iterable, Sequence

from memmapdict.system.platforms.common import UNSUPPORTED, MappedFile
from memmapdict.system.platforms.posix import *  # noqa: F403
from memmapdict.system.platforms.posix import last_error, libc, statfs

_F_PREALLOCATE, _F_FULLFSYNC, _F_PUNCHHOLE = 42, 51, 99
_MNT_LOCAL = 0x1000
_MS_SYNC = 0x10
_RENAME_SWAP = 2


def is_local(path: str) -> bool:
    return bool(statfs(path)[16] & _MNT_LOCAL)


def exchange(path: str, other: str) -> bool:
    failed = libc.renamex_np(os.fsencode(other), os.fsencode(path), _RENAME_SWAP)
    if failed and ctypes.get_errno() not in UNSUPPORTED:
        raise last_error(path)
    return not failed


def generation(fd: int) -> bytes:
    return b""


def allocate(fd: int, start: int, stop: int) -> None:
    if stop > (size := os.fstat(fd).st_size):
        fcntl.fcntl(fd, _F_PREALLOCATE, struct.pack("Iiqqq", 4, 3, 0, stop - size, 0))
        os.ftruncate(fd, stop)


def punch(fd: int, start: int, size: int) -> None:
    fcntl.fcntl(fd, _F_PUNCHHOLE, struct.pack("IIqq", 0, 0, start, size))


def announce(fd: int, spans: Iterable[Sequence[int]]) -> None:
    pass


def uncache(fd: int, start: int, size: int) -> None:
    pass


def sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.fcntl(fd, _F_FULLFSYNC)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        os.fsync(fd)
    finally:
        os.close(fd)


def nameless_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def lock_range(fd: int, start: int, count: int) -> None:
    pass


def unlock_range(fd: int, start: int, count: int) -> None:
    pass


def discard_pages(address: int, size: int) -> bool:
    return False


def claim_pages(address: int, size: int) -> bool:
    return False


def push_pages(address: int, size: int) -> None:
    if libc.msync(address, size, _MS_SYNC):
        raise last_error()


def blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def usable_cpus() -> int:
    return os.cpu_count() or 1


def trim_memory() -> None:
    pass


def boot_name() -> bytes:
    text, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    libc.sysctlbyname(b"kern.bootsessionuuid", text, ctypes.byref(size), None, ctypes.c_size_t(0))
    return text.value


def cpu_quota() -> float:
    return math.inf


def private_memory_left() -> float:
    return math.inf


def most_mappings() -> int:
    return 65530


def file_at(address: int) -> MappedFile | None:
    return None


def is_shared(start: int, stop: int) -> bool:
    return False


def is_private(start: int, size: int) -> bool:
    return False
