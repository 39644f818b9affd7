"""Between processes: giving a child an open file, saying how it ended, and a pipe that has lost its reader."""

from __future__ import annotations

import signal
from typing import Any

from memmapdict.system.platforms import current

_KILL = 9
#: What a shell reports for a program that SIGPIPE has ended.
BROKEN_PIPE_STATUS = 128 + 13
is_broken_pipe = current.is_broken_pipe


class InheritedFile:
    """A descriptor, for the `args` of a `multiprocessing.Process`. The child has it too, however it is started."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (current.lend_file(self.fd),)


def _inherit(lent: Any) -> InheritedFile:
    return InheritedFile(current.borrow_file(lent))


def how_it_ended(code: int | None) -> str:
    """The rest of a sentence about a process that had this `exitcode`."""
    if code is not None and code < 0:
        hint = " Did the machine run out of memory?" if code == -_KILL else ""
        return f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
    if code is not None and code >= 0xC0000000:
        return f"crashed with status 0x{code:X}."  # as Windows lists them
    return f"exited with code {code}."
