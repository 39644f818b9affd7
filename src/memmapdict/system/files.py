"""Files: opening, reading, writing, and every call that orders writes on disk."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Sequence
from typing import Any

from memmapdict.errors import FormatError
from memmapdict.system.mount_errors import replaced
from memmapdict.system.platforms import current
from memmapdict.system.platforms.common import UNSUPPORTED

Stamp = tuple[int, bytes]

open_file = current.open_file
rename = current.rename
remove_when_closed = current.remove_when_closed
set_owner = current.set_owner
status = current.status
touch = current.touch
sync = current.sync
syncs_as_one = current.syncs_as_one
nameless_file = current.nameless_file


class File:
    """An open regular file, for a `with` block. A FIFO or a device in its place is refused without waiting.

    If another host removes it meanwhile, the block ends with the `FormatError` that says so.
    """

    def __init__(self, path: str, flags: int = os.O_RDONLY, *, follow_link: bool = True) -> None:
        self.path = path
        self.fd = -1
        try:
            self.fd = current.open_file(path, flags, follow_link)
            self.stat = os.fstat(self.fd)
        except OSError as error:
            if self.fd >= 0:
                os.close(self.fd)
            raise replaced(path) if error.errno == errno.ESTALE else error from None
        #: What tells it from every other file that exists now.
        self.id = self.stat.st_dev, self.stat.st_ino
        if not stat.S_ISREG(self.stat.st_mode):
            os.close(self.fd)
            raise FormatError(f"{path} is not a regular file")

    def __enter__(self) -> File:
        return self

    def __exit__(self, kind: object = None, error: Any = None, traceback: object = None) -> None:
        try:
            os.close(self.fd)
        except OSError as late:  # NFS reports here what went wrong with a write
            if late.errno != errno.ESTALE:
                raise
            kind, error = OSError, late
        if kind is OSError and error.errno == errno.ESTALE:
            raise replaced(error.filename or self.path) from None

    def read(self, size: int, offset: int = 0) -> bytes:
        """Up to `size` bytes."""
        return current.read(self.fd, size, offset)

    def used_bytes(self) -> int:
        """The disk space that it takes, which is less than its size if it has holes."""
        return current.used_bytes(self.fd, self.stat)

    def lengthen(self, size: int) -> None:
        """Add zeros that take no disk space."""
        current.lengthen(self.fd, size)

    def trim(self, size: int) -> None:
        """Give back the space beyond `size`, which nothing refers to. It stays on Windows while the file is mapped."""
        current.trim(self.fd, size)

    def stamp(self) -> Stamp:
        """What tells it from a later file too, which may get its inode number, where the system has that."""
        return self.stat.st_ino, current.generation(self.fd)


def allocate(file: File, start: int, stop: int) -> None:
    """Make the file at least `stop` bytes long, with disk space from `start` on. Existing bytes are kept."""
    size = os.fstat(file.fd).st_size
    if stop <= start:
        return
    try:
        current.allocate(file.fd, start, stop)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        zeros = memoryview(bytes(1 << 20))
        for offset in range(size, stop, len(zeros)):
            write(file, zeros[: stop - offset], offset)


def write(file: File, data: Any, offset: int) -> None:
    """Write all of a flat buffer of bytes."""
    rest = memoryview(data)
    while rest:
        done = current.write_some(file.fd, rest, offset)
        rest, offset = rest[done:], offset + done


def punch(file: File, start: int, size: int) -> bool:
    """Give back the disk space of whole blocks, which then read as zeros. False if the file system cannot."""
    try:
        if size:
            current.punch(file.fd, start, size)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def read_into(file: File | int, target: memoryview, offset: int) -> int:
    """Fill a buffer from a file or a descriptor, and return how much of it there were bytes for."""
    fd, done = file if isinstance(file, int) else file.fd, 0
    while done < len(target) and (count := current.read_some(fd, target[done:], offset + done)):
        done += count
    return done


def announce(file: File, spans: Iterable[Sequence[int]]) -> None:
    """Start reading these `(start, size)` spans, all at once, and nothing around them."""
    current.announce(file.fd, spans)


def uncache(file: File, start: int, size: int) -> None:
    """Let the page cache drop what nobody has mapped of a span. Unwritten pages are sent to the disk, not lost."""
    current.uncache(file.fd, start, size)


def private_folder(stem: str) -> str:
    """A folder for this user alone, in a place where others can make folders too."""
    path = f"{stem}-{current.user_id()}"
    os.makedirs(path, 0o700, exist_ok=True)
    found = os.lstat(path)
    if found.st_uid != current.user_id() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(errno.EACCES, "it is not a folder of this user's", path)
    return path
