"""Lock files: `run` a function under one, `hold` one for longer, or ask whether one `is_held`.

Each use opens the file anew. That makes `flock` exclude threads and forked children too, leaves no descriptor open
between uses, and lets the kernel free the lock of a process that is killed. A forked child keeps no lock.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from memmapdict import system
from memmapdict.system import removal
from memmapdict.system.mount_errors import GONE, no_locks
from memmapdict.system.platforms import current

T = TypeVar("T")


class FileLock(io.FileIO):
    """An open lock file."""

    #: Whether rows are being added under this lock. Only a signal handler can find it so.
    appending = False

    def is_at(self, path: str) -> bool:
        """Whether this is open, and still the file at `path`. Whoever held the lock before us may have removed it."""
        try:
            return not self.closed and os.path.samestat(os.fstat(self.fileno()), current.status(path))
        except OSError as error:
            if error.errno not in GONE:
                raise
            return False


class HeldLock(FileLock):
    """A lock that is held until `release`, the end of a `with` block, or the end of this object."""

    def __init__(self, path: str, create: bool) -> None:
        self._process = os.getpid()
        super().__init__(path, "r+", opener=_open_or_create if create else _open)
        _held.add(self)

    def release(self, getpid: Any = os.getpid, unlock: Any = current.unlock_file) -> None:
        """The arguments are bound early: modules may be gone at exit."""
        try:
            if not self.closed and self._process == getpid():  # a child's unlock would free its parent's lock
                unlock(self.fileno())  # a child forked just now may not have closed its copy yet
        finally:
            super().close()

    close = __del__ = release


class RangeLocks(HeldLock):
    """Locks on numbered places of one file, which keep out other threads too. Where there are none, all succeed."""

    def take(self, start: int, count: int) -> bool:
        """False if another holds some of them."""
        try:
            current.lock_range(self.fileno(), start, count)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def give(self, start: int, count: int) -> None:
        current.unlock_range(self.fileno(), start, count)


#: The locks of the calls of `run` that are under way, by path and thread.
_running: dict[tuple[str, int], FileLock] = {}
_held: weakref.WeakSet[HeldLock] = weakref.WeakSet()


def run(path: str, work: Callable[..., T], *arguments: Any, shared: bool = False) -> T:
    """Run `work` with the lock file at `path` held. A thread may take a lock that it holds.

    A `shared` lock keeps out only those that are not, and needs no right to write, but the file must be there.

    This is not a context manager, because a Ctrl-C can land on entry to an `__exit__` written in Python. That of a
    file is not, so the file is closed, and the lock freed, wherever the interrupt lands.
    """
    if _running and (outer := held_here(path)):
        current.lock_file(outer.fileno())  # a signal handler may have come in while this thread was still waiting
        return work(*arguments)
    key, is_taken = (path, threading.get_ident()), False
    with FileLock(path, "r" if shared else "r+", opener=_open if shared else _open_or_create) as file:
        try:
            _running[key] = file
            current.lock_file(file.fileno(), shared)
            is_taken = True
            return work(*arguments)
        except OSError as error:
            if is_taken:
                raise
            raise _refused(file, path, error) from None
        finally:
            if not file.closed:
                current.unlock_file(file.fileno())  # a child forked meanwhile may not have closed its copy yet
            _running.pop(key, None)


def held_here(path: str) -> FileLock | None:
    """The lock on this file that this thread is running under, by whichever path it was taken."""
    thread = threading.get_ident()
    found = _running.get((path, thread))
    if found and not found.closed:
        return found
    for (_, holder), file in _running.copy().items():
        with contextlib.suppress(OSError):
            if holder == thread and file.is_at(path):
                return file
    return None


def hold(path: str, *, wait: bool = True, create: bool = True, shared: bool = False) -> HeldLock:
    """Lock the file that is at `path` once the lock is free. Its holder may remove it, or replace it.

    Without `wait` this raises `BlockingIOError` if the lock is held, by this process too. Without `create` it raises
    `FileNotFoundError` if there is no such file. A `shared` lock keeps out only those that are not.
    """
    while True:
        with contextlib.ExitStack() as failure:
            is_new = create and not os.path.lexists(path)
            file = failure.enter_context(HeldLock(path, create))
            try:
                current.lock_file(file.fileno(), shared, wait)
            except OSError as error:
                refusal = _refused(file, path, error)
                if is_new and error.errno in system.NO_LOCKS:
                    removal.remove_file(path)
                if error.errno != errno.ESTALE:  # its holder, on another host, has removed it
                    raise refusal from None
            if file.is_at(path):
                failure.pop_all()
                return file


def is_held(path: str) -> bool:
    """Whether someone holds this lock file now. Asking needs no right to write."""
    try:
        with system.File(path, follow_link=False) as file:
            current.lock_file(file.fd, shared=True, wait=False)
            current.unlock_file(file.fd)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in (errno.ENOENT, *system.NO_LOCKS):
            raise
    return False


def _refused(file: FileLock, path: str, error: OSError) -> OSError:
    """Close a file that could not be locked, with no attempt to unlock it, and give the error that says why."""
    io.FileIO.close(file)
    if error.errno == errno.ESTALE:
        return FileNotFoundError(errno.ENOENT, "another host has removed it", path)
    return no_locks(path, error) if error.errno in system.NO_LOCKS else error


def _open(path: str, flags: int) -> int:
    return current.open_file(path, flags, follow_link=False)


def _open_or_create(path: str, flags: int) -> int:
    return current.open_file(path, flags | os.O_CREAT, follow_link=False)


def _close_in_child() -> None:
    """A child that kept its copy, such as a data loader's worker, would hold the lock if its parent were killed."""
    for file in [*_running.values(), *_held]:
        file.close()
    _running.clear()


system.after_fork(_close_in_child)
