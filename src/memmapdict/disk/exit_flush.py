"""Flushing, when the process exits normally, the stores that it wrote to and left open."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable

from memmapdict import system
from memmapdict.errors import FormatError

#: By path, what flushes each store that this process has written to since it last flushed it. Holds no mappings.
unflushed: dict[str, Callable[[], None]] = {}
_finalized: set[int] = set()


def register(path: str, flush: Callable[[], None]) -> None:
    # A forked multiprocessing child runs these finalizers and skips atexit.
    if os.getpid() not in _finalized and (util := sys.modules.get("multiprocessing.util")):
        util.Finalize(None, _flush_all, exitpriority=0)
        _finalized.add(os.getpid())
    unflushed[path] = flush


def _flush_all() -> None:
    for path, flush in list(unflushed.items()):
        try:
            flush()
        except (FormatError, OSError) as error:
            if os.path.isdir(path) and isinstance(error, OSError):  # damage is reported by whoever opens it next
                print(f"memmapdict: could not flush {path!r} at exit: {error}", file=sys.stderr)
    unflushed.clear()


atexit.register(_flush_all)
system.after_fork(unflushed.clear)
