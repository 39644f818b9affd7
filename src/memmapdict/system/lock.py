"""The lock that writers take turns through.

Each turn opens the lock file anew. That makes `flock` exclude threads and forked children too, leaves no descriptor
open between turns, and lets the kernel free the lock of a process that is killed.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from memmapdict import system

T = TypeVar("T")


class Turn(io.FileIO):
    """The open lock file."""

    #: Whether rows are being added in this turn. Only a signal handler can find it so.
    appending = False


_held: dict[tuple[str, int], Turn] = {}


def locked(path: str, work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` with the lock file at `path` held. A thread may take a lock that it holds.

    This is not a context manager, because a Ctrl-C can land on entry to an `__exit__` written in Python. That of a
    file is not, so the file is closed, and the lock freed, wherever the interrupt lands.
    """
    if _held and (outer := turn_at(path)):
        system.lock_file(outer.fileno())  # a signal handler may have come in while this thread was still waiting
        return work(*arguments)
    turn = (path, threading.get_ident())
    with Turn(path, "r+", opener=opener) as file:
        try:
            _held[turn] = file
            system.lock_file(file.fileno())
            return work(*arguments)
        finally:
            if not file.closed:
                system.unlock_file(file.fileno())  # a child forked meanwhile may not have closed its copy yet
            _held.pop(turn, None)


def turn_at(path: str) -> Turn | None:
    """This thread's turn at a lock file, by whichever path it was taken."""
    thread = threading.get_ident()
    found = _held.get((path, thread))
    if found and not found.closed:
        return found
    for (_, holder), file in _held.copy().items():
        if holder == thread and not file.closed:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    return file
    return None


def opener(path: str, flags: int) -> int:
    """Opens a lock file, making it if need be, and never through a link."""
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def _close_in_child() -> None:
    """A child that kept its copy would hold the lock for ever if its parent were killed."""
    while _held:
        _held.popitem()[1].close()


os.register_at_fork(after_in_child=_close_in_child)
