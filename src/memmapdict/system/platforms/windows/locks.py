"""Locks on Windows. They keep others from reading what they cover, so they cover bytes far past the end of the file."""

from __future__ import annotations

import ctypes
import errno
import itertools
import msvcrt
import sys
import time

from memmapdict.system.platforms.windows import api
from memmapdict.system.platforms.windows.api import kernel32

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

#: The byte that stands for the whole file. `csrc/system_windows.c` locks the same one.
_WHOLE_FILE = api.at(1 << 62)
_AT_ONCE, _EXCLUSIVE = 1, 2
_LONGEST_PAUSE_SECONDS = 0.002
#: A handle would wait for its own lock. So for each descriptor: whether that is shared, and an item once it is taken.
_locks: dict[int, tuple[bool, list[int]]] = {}


def lock_file(fd: int, shared: bool = False, wait: bool = True) -> None:
    """It polls, because Ctrl-C cannot end a wait in `LockFileEx`."""
    if fd in _locks and _locks[fd][0] != shared:
        unlock_file(fd)
    taken, pause = _locks.setdefault(fd, (shared, []))[1], 0.0001
    call = (msvcrt.get_osfhandle(fd), _AT_ONCE | (0 if shared else _EXCLUSIVE), 0, 1, 0, _WHOLE_FILE)
    while not taken:
        taken.extend(filter(None, itertools.starmap(kernel32.LockFileEx, [call])))  # no signal handler comes between
        if taken:
            return
        if ctypes.get_last_error() != api.LOCK_VIOLATION:
            raise api.last_error()
        if not wait:
            raise BlockingIOError(errno.EAGAIN, "the lock is held")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def unlock_file(fd: int) -> None:
    """Closing the file does so too, but not at once. At exit, when this module may be gone, that must do."""
    if _locks and fd in _locks:
        del _locks[fd]
        kernel32.UnlockFileEx(msvcrt.get_osfhandle(fd), 0, 1, 0, _WHOLE_FILE)


def forget_lock(fd: int) -> None:
    """For a file that was just opened. The last one with this number may have been closed while it was locked."""
    _locks.pop(fd, None)


def lock_range(fd: int, start: int, count: int) -> None:
    pass


def unlock_range(fd: int, start: int, count: int) -> None:
    pass
