"""Flushing, when the process exits normally, the stores that it wrote to and left open, wherever they lie by then."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from memmapdict import system
from memmapdict.disk.hosts import Turn
from memmapdict.errors import FormatError


class Unflushed(NamedTuple):
    """It holds no mapping, which would keep a removed store's disk space."""

    path: str
    #: That of the directory.
    inode: int
    #: Where the store's handle finds it to be, if that is still alive.
    whereabouts: Callable[[], str | None]
    #: Flushes the store, if it is at the path that this is given.
    flush: Callable[[str], object]


#: Each store that this process has written to since it last flushed it.
unflushed: dict[str, Unflushed] = {}
_finalized: set[int] = set()


def register(name: str, store: Unflushed) -> None:
    arm()
    unflushed[name] = store


def arm() -> None:
    """A forked multiprocessing child runs these finalizers and skips atexit."""
    if os.getpid() not in _finalized and (util := sys.modules.get("multiprocessing.util")):
        util.Finalize(None, _flush_all, exitpriority=0)
        _finalized.add(os.getpid())


def _flush_all() -> None:
    entries_of = functools.cache(_entries)
    for store in list(unflushed.values()):
        path = store.whereabouts() or store.path
        if not _has_inode(path, store.inode):  # with no handle left, it can be followed only within its folder
            path = entries_of(os.path.dirname(path)).get(store.inode, path)
        try:
            store.flush(path)
        except (FormatError, OSError) as error:
            if os.path.isdir(path) and isinstance(error, OSError):  # damage is reported by whoever opens it next
                print(f"memmapdict: could not flush {path!r} at exit: {error}", file=sys.stderr)
    unflushed.clear()
    Turn.close_all()


def _has_inode(path: str, inode: int) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ino == inode
    return False


def _entries(folder: str) -> dict[int, str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return {entry.inode(): entry.path for entry in entries}
    return {}


atexit.register(_flush_all)
system.after_fork(unflushed.clear)
