"""Child processes: giving one an open file, and saying how one ended."""

from __future__ import annotations

import os
import signal
import sys
from multiprocessing import context, reduction
from typing import Any


class InheritedFile:
    """A descriptor, for the `args` of a `multiprocessing.Process`. The child has it too, however it is started."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    if sys.platform == "win32":

        def __reduce__(self) -> tuple[Any, ...]:
            import msvcrt

            child: Any = context.get_spawning_popen()
            return self._from_handle, (child.duplicate_for_child(msvcrt.get_osfhandle(self.fd)),)

        @classmethod
        def _from_handle(cls, handle: int) -> InheritedFile:
            import msvcrt

            return cls(msvcrt.open_osfhandle(handle, os.O_NOINHERIT))

    else:

        def __reduce__(self) -> tuple[Any, ...]:
            return self._from_duplicate, (reduction.DupFd(self.fd),)

        @classmethod
        def _from_duplicate(cls, duplicate: Any) -> InheritedFile:
            os.set_inheritable(fd := duplicate.detach(), False)
            return cls(fd)


def how_it_ended(code: int | None) -> str:
    """The rest of a sentence about a process that had this `exitcode`."""
    if code is not None and code < 0:
        hint = " Did the machine run out of memory?" if sys.platform != "win32" and code == -signal.SIGKILL else ""
        return f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
    if code is not None and code >= 0xC0000000:
        return f"crashed with status 0x{code:X}."  # as Windows lists them
    return f"exited with code {code}."
