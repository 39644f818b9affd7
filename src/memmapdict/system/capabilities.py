"""What the file system at a path can do. Callers ask this, and never which system or file system it is."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from memmapdict.errors import NoSpaceError
from memmapdict.system.platforms import current
from memmapdict.system.platforms.common import UNSUPPORTED

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_LOCKS = (errno.ENOLCK, *UNSUPPORTED)


class FileSystem:
    """The file system that holds `path`, or would. Asking for one makes no system call."""

    def __init__(self, path: str) -> None:
        self.path = path

    def exchange(self, other: str) -> bool:
        """Swap the directory at the path with another in one step. False if it cannot, which only trying shows."""
        return current.exchange(self.path, other)

    def free_bytes(self, with_reserve: bool = True) -> int:
        """The reserve is what only root may use."""
        return current.free_bytes(self._nearest(), with_reserve)

    def is_local(self) -> bool:
        """False if it is of a kind that machines share."""
        return current.is_local(self._nearest())

    def is_writable(self) -> bool:
        return os.access(self._nearest(), os.W_OK | os.X_OK)

    def _nearest(self) -> str:
        path = os.path.abspath(self.path)
        while not os.path.exists(path) and path != os.path.dirname(path):
            path = os.path.dirname(path)
        return path


def filesystem(path: str) -> FileSystem:
    return FileSystem(path)


def with_sizes(error: OSError, path: str, needed: int) -> OSError:
    """The error of a write to `path`. If that did not fit, it says how much was needed."""
    return no_space(path, needed, error.errno) if error.errno in NO_SPACE else error


def no_space(path: str, needed: int, cause: int | None = errno.ENOSPC) -> NoSpaceError:
    """The error for a write to `path` that did not fit."""
    cause, free = cause or errno.ENOSPC, filesystem(path).free_bytes()
    return NoSpaceError(cause, f"{os.strerror(cause)}: {needed:,} bytes are needed and {free:,} are free", path)


@contextlib.contextmanager
def needing_space(path: str, needed: int) -> Iterator[None]:
    """Refuse at once what cannot fit, and say how much was needed if the disk fills anyway."""
    if needed > 1 << 20 and needed > filesystem(path).free_bytes():
        raise no_space(path, needed)
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SPACE or isinstance(error, NoSpaceError):
            raise
        raise no_space(path, needed, error.errno) from None
