"""Where obstore runs: here, or in a new interpreter if this process is a fork of one that had it.

obstore's threads do not survive a fork and cannot be started again. A request in the child hangs, and can hang the
parent's next one too.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib.util
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from typing import IO, Any, cast

from memmapdict import system
from memmapdict.remote import obstore_calls

_is_inherited = False
_helpers: list[_Helper] = []
_idle: list[_Helper] = []


def call(*arguments: Any) -> tuple[str, Any]:
    """`obstore_calls.call`, wherever that is safe. The last argument may be an iterator of bytes."""
    if "obstore" not in sys.modules and not importlib.util.find_spec("obstore"):
        raise ImportError("buckets need obstore: pip install 'memmapdict[remote]'")
    if not _is_inherited:
        return obstore_calls.call(*arguments)
    pieces = arguments[-1] if isinstance(arguments[-1], Iterator) else None
    try:
        message = pickle.dumps((dict(os.environ), arguments[:-1] if pieces else arguments, bool(pieces)))
    except Exception:
        return "PicklingError", ""
    try:
        helper = _idle.pop()
    except IndexError:
        helper = _Helper()
    try:
        reply = helper.ask(message)
        while pieces and reply == obstore_calls.MORE:
            piece: bytes | bool = False
            with contextlib.suppress(Exception):
                piece = next(pieces, True)
            reply = helper.ask(piece)
    except BaseException as error:
        helper.end()
        if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
            return "HelperError", ""
        raise
    _idle.append(helper)
    return reply


class _Helper:
    """Makes one call at a time. It ends when its input does, and so with this process."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", obstore_calls.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self._orders, self._replies = cast(IO[bytes], self._process.stdin), cast(io.FileIO, self._process.stdout)
        self._reader = io.BufferedReader(self._replies)
        _helpers.append(self)

    def ask(self, message: bytes | bool) -> Any:
        left = memoryview(pickle.dumps(message))
        while left:
            left = left[self._orders.write(left) :]
        return pickle.load(self._reader)

    def close_pipes(self) -> None:
        """They have no buffer that would be written twice, and no lock that a thread may have held at a fork."""
        self._orders.close()
        self._replies.close()

    def end(self) -> None:
        with contextlib.suppress(ValueError):
            _helpers.remove(self)
        self._process.kill()
        self._process.wait()
        self.close_pipes()


def _after_fork() -> None:
    global _is_inherited
    # A thread that was about to import it has left its lock held.
    _is_inherited = "obstore" in sys.modules or obstore_calls.making_store.locked()
    for helper in _helpers:
        helper.close_pipes()
    # Freeing a store would touch the parent's connections.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*obstore_calls.stores.values(), *_helpers]))
    _helpers.clear()
    _idle.clear()


@atexit.register
def _end_helpers() -> None:
    _idle.clear()
    for helper in list(_helpers):
        helper.end()


system.after_fork(_after_fork)
