"""This process and its machine, on Windows."""

from __future__ import annotations

import ctypes
import errno
import math
import msvcrt
import os
import stat
import sys
from collections.abc import Callable
from multiprocessing import context
from typing import Any

from memmapdict.system.platforms.common import Ability
from memmapdict.system.platforms.windows import api

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

LACKS: dict[Ability, str] = {"free mapped pages": "Windows cannot free part of a file that is mapped"}
_TIME_OF_DAY = 3


def boot_name() -> bytes:
    """When the system started. Setting the clock moves that time, and its bias by as much."""
    times = (ctypes.c_int64 * 6)()
    if status := api.ntdll.NtQuerySystemInformation(_TIME_OF_DAY, times, ctypes.sizeof(times), None):
        raise OSError(f"Windows does not say when it started: status 0x{status & 0xFFFFFFFF:X}")
    started, _, _, _, bias, _ = times
    return str(started - bias).encode()


def after_fork(work: Callable[[], object]) -> None:
    pass


def lend_file(fd: int) -> int:
    child: Any = context.get_spawning_popen()
    return child.duplicate_for_child(msvcrt.get_osfhandle(fd))


def borrow_file(lent: int) -> int:
    return msvcrt.open_osfhandle(lent, os.O_NOINHERIT)


def is_broken_pipe(error: OSError) -> bool:
    """The C runtime gives EINVAL for it."""
    may_be = error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (may_be and stat.S_ISFIFO(os.fstat(1).st_mode))


def usable_cpus() -> int:
    return os.cpu_count() or 1


def cpu_quota() -> float:
    return math.inf


def memory_bytes() -> int:
    return _memory_status()[1]


def private_memory_left() -> float:
    """What the commit limit still allows."""
    return _memory_status()[4]


def _memory_status() -> ctypes.Array[ctypes.c_uint64]:
    """`MEMORYSTATUSEX`, which starts with its own size."""
    status = (ctypes.c_uint64 * 8)(64)
    if not api.kernel32.GlobalMemoryStatusEx(status):
        raise api.last_error()
    return status


def trim_memory() -> None:
    pass


def most_mappings() -> int:
    """There is no limit but addresses. This is Linux's."""
    return 65530


def most_open_files() -> int:
    """The C runtime's limit on descriptors."""
    return 8192
