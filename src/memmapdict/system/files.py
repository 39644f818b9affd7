"""Files: opening, reading, writing, and every call that orders writes on disk."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
import struct
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from memmapdict.errors import FormatError
from memmapdict.system.capabilities import filesystem
from memmapdict.system.libc import MACOS, UNSUPPORTED, last_error, libc
from memmapdict.system.pages import ADVISED_BYTES

_F_PREALLOCATE, _F_FULLFSYNC, _F_PUNCHHOLE = 42, 51, 99
_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_AT_HANDLE_FID, _AT_EMPTY_PATH = 0x200, 0x1000
#: `struct file_handle`: its room in bytes, its type, and that room.
_FileHandle = ctypes.c_uint * (2 + 128 // 4)
Stamp = tuple[int, bytes]


class File:
    """An open regular file, for a `with` block. A FIFO or a device in its place is refused without waiting."""

    def __init__(self, path: str, flags: int = os.O_RDONLY, *, follow_link: bool = True) -> None:
        self.path = path
        self.fd = os.open(path, flags | os.O_NONBLOCK | (0 if follow_link else os.O_NOFOLLOW), 0o666)
        self.stat = os.fstat(self.fd)
        #: What tells it from every other file that exists now.
        self.id = self.stat.st_dev, self.stat.st_ino
        if not stat.S_ISREG(self.stat.st_mode):
            os.close(self.fd)
            raise FormatError(f"{path} is not a regular file")

    def __enter__(self) -> File:
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self.fd)

    def read(self, size: int, offset: int = 0) -> bytes:
        """Up to `size` bytes."""
        return os.pread(self.fd, size, offset)

    def stamp(self) -> Stamp:
        """What tells it from a later file too, which may get its inode number: the handle that NFS would know it by.

        Where the system has none, as overlayfs before Linux 6.7, the number must do.
        """
        handle, mount = _FileHandle(128), ctypes.c_int()
        for flags in () if MACOS else (_AT_EMPTY_PATH | _AT_HANDLE_FID, _AT_EMPTY_PATH):
            if not libc.name_to_handle_at(self.fd, b"", handle, ctypes.byref(mount), flags):
                return self.stat.st_ino, bytes(handle).rstrip(b"\0")
        return self.stat.st_ino, b""


def allocate(file: File, start: int, stop: int) -> None:
    """Make the file at least `stop` bytes long, with disk space from `start` on. Existing bytes are kept."""
    size = os.fstat(file.fd).st_size
    if stop <= start:
        return
    try:
        if not MACOS:
            while libc.fallocate(file.fd, 0, start, stop - start):
                if ctypes.get_errno() != errno.EINTR:
                    raise last_error()
        elif stop > size:
            fcntl.fcntl(file.fd, _F_PREALLOCATE, struct.pack("Iiqqq", 4, 3, 0, stop - size, 0))
            os.ftruncate(file.fd, stop)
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
        done = os.pwrite(file.fd, rest, offset)
        rest, offset = rest[done:], offset + done


def punch(file: File, start: int, size: int) -> bool:
    """Give back the disk space of whole blocks, which then read as zeros. False if the file system cannot."""
    try:
        if size and MACOS:
            fcntl.fcntl(file.fd, _F_PUNCHHOLE, struct.pack("IIqq", 0, 0, start, size))
        while size and not MACOS and libc.fallocate(file.fd, _KEEP_SIZE | _PUNCH_HOLE, start, size):
            if ctypes.get_errno() != errno.EINTR:
                raise last_error(file.path)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def read_into(file: File | int, target: memoryview, offset: int) -> int:
    """Fill a buffer from a file or a descriptor, and return how much of it there were bytes for."""
    fd, done = file if isinstance(file, int) else file.fd, 0
    while done < len(target) and (count := os.preadv(fd, [target[done:]], offset + done)):
        done += count
    return done


def announce(file: File, spans: Iterable[Sequence[int]]) -> None:
    """Start reading these `(start, size)` spans, all at once, and nothing around them."""
    if filesystem(file.path).takes_advice:
        os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)
        for start, size in spans:
            for at in range(start, start + size, ADVISED_BYTES):
                os.posix_fadvise(file.fd, at, min(start + size - at, ADVISED_BYTES), os.POSIX_FADV_WILLNEED)


def uncache(file: File, start: int, size: int) -> None:
    """Let the page cache drop what nobody has mapped of a span. Unwritten pages are sent to the disk, not lost."""
    if filesystem(file.path).takes_advice:
        os.posix_fadvise(file.fd, start, size, os.POSIX_FADV_DONTNEED)


def sync(path: str) -> None:
    """Wait until a file, or the names in a directory, are on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        if MACOS:
            fcntl.fcntl(fd, _F_FULLFSYNC)
        else:
            os.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        if MACOS:
            os.fsync(fd)
    finally:
        os.close(fd)


def rename(source: str, target: str) -> None:
    os.replace(source, target)


def private_folder(stem: str) -> str:
    """A folder for this user alone, in a place where others can make folders too."""
    path = f"{stem}-{os.geteuid()}"
    os.makedirs(path, 0o700, exist_ok=True)
    found = os.lstat(path)
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(errno.EACCES, "it is not a folder of this user's", path)
    return path


def nameless_file() -> int:
    """The descriptor of an empty file that has no name, in memory where the system allows."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("memmapdict")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
