"""Runs of bytes in other people's files: plain, or compressed."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memmapdict import system
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array
from memmapdict.schema.keys import printable
from memmapdict.system.files import status
from memmapdict.system.memory_map import map_bytes

#: How much is inflated at a time.
STEP = 1 << 22
#: The most that is inflated into memory. More goes to a file that has no name.
_MOST_HELD = 1 << 25
_MOST_MAPPED = 256
#: What shows that a file is damaged.
_DAMAGE = (EOFError, json.JSONDecodeError, struct.error, zipfile.BadZipFile, zlib.error)
#: What else a parser raises, ours or a library's. The file may be sound, and only use what the parser does not know.
_FAILURES = (ArithmeticError, AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError)


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Turn what goes wrong while reading a file into a `FormatError`. Faults of the system pass through."""
    try:
        yield
    except (*_DAMAGE, *_FAILURES) as error:
        if isinstance(error, ConnectionError | PermissionError):
            raise
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENAMETOOLONG):
            raise
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
        verdict = "is damaged or cut off" if isinstance(error, _DAMAGE) else "cannot be read"
        raise FormatError(f"{path} {verdict}: {printable(cause[:300])}") from error


class FileVersion(NamedTuple):
    """A file as it was when it was first read. `modified` is None where writing in place is part of the format."""

    path: str
    inode: int
    size: int
    modified: int | None

    @classmethod
    def of(cls, path: str, live: bool = False) -> FileVersion:
        with system.File(path) as file:
            return cls(path, file.stat.st_ino, file.stat.st_size, None if live else file.stat.st_mtime_ns)

    @property
    def is_local(self) -> bool:
        """Whether what `map` gives can be read as it is."""
        return True

    def check(self, now: os.stat_result) -> None:
        if now.st_ino != self.inode:
            raise FormatError(f"{self.path} was replaced after it was opened. Open it again.")
        if now.st_size != self.size or self.modified not in (None, now.st_mtime_ns):
            raise FormatError(f"{self.path} was changed after it was opened. Open it again.")

    def check_in_place(self) -> None:
        """Raise if the file was written to. One that was replaced or removed leaves its mappings as they were."""
        try:
            now = status(self.path)
        except OSError:
            return
        if now.st_ino == self.inode:
            self.check(now)

    @contextlib.contextmanager
    def open(self, writable: bool = False) -> Iterator[system.File]:
        try:
            file = system.File(self.path, os.O_RDWR if writable else os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise FormatError(f"{self.path} was removed after it was opened") from None
        with file:
            self.check(file.stat)
            yield file

    def map(self, writable: bool = False) -> Array:
        with self.open(writable) as file:
            return map_bytes(file, self.size, writable)


@dataclass(frozen=True)
class Blob:
    """`size` bytes of a file from `offset` on; or, with `unpack`, the bytes that it yields."""

    file: FileVersion
    offset: int
    size: int
    unpack: Callable[[], Generator[bytes, None, None]] | None = None

    def __post_init__(self) -> None:
        if self.unpack is None and not 0 <= self.offset <= self.offset + self.size <= self.file.size:
            raise FormatError(
                f"{self.file.path} needs {self.offset + self.size:,} bytes and has {self.file.size:,}. "
                "Was the copy interrupted?"
            )

    @classmethod
    def whole(cls, file: FileVersion) -> Blob:
        return cls(file, 0, file.size)

    @property
    def streamed(self) -> bool:
        """Whether its bytes lie in no file of this machine, and so are best read once and in order."""
        return self.unpack is not None or not self.file.is_local

    def read(self, count: int | None = None, start: int = 0) -> bytes:
        """Up to `count` bytes from `start` on; by default, all."""
        count = max(min(self.size - start, self.size if count is None else count), 0)
        with contextlib.closing(Cursor(self)) as cursor:
            cursor.skip(min(start, self.size))
            data = cursor.read(count)
            if count == self.size:
                cursor.finish()
            return data


class Cursor:
    """Reads a blob from start to end."""

    def __init__(self, blob: Blob) -> None:
        self.blob, self.position = blob, 0
        self._parts = blob.unpack() if blob.unpack else None
        self._rest = memoryview(b"")
        self._closing = contextlib.ExitStack()
        self._opened = None if blob.unpack else self._closing.enter_context(blob.file.open())

    def read(self, count: int) -> bytes:
        return b"".join(self._take(count))

    def skip(self, count: int) -> None:
        if self._parts is None:
            self._check(count)
            self.position += count
        else:
            for _ in self._take(count):
                pass

    def finish(self) -> None:
        """Read compressed data to its end, where the checksum is."""
        with parsing(self.blob.file.path):
            for _ in self._parts or ():
                pass

    def close(self) -> None:
        self._closing.close()
        if self._parts is not None:
            self._parts.close()

    def _check(self, count: int) -> None:
        if not 0 <= count <= self.blob.size - self.position:
            raise FormatError(f"{self.blob.file.path} is damaged or cut off: a part of it runs past its end")

    def _take(self, count: int) -> Iterator[memoryview]:
        self._check(count)
        while count:
            if self._opened:
                self._rest = memoryview(self._opened.read(count, self.blob.offset + self.position))
            elif self._parts and not self._rest:
                with parsing(self.blob.file.path):
                    self._rest = memoryview(next(self._parts, b""))
            if not self._rest:
                raise FormatError(f"{self.blob.file.path} is damaged or cut off: its data ends early")
            part, self._rest = self._rest[:count], self._rest[count:]
            self.position, count = self.position + len(part), count - len(part)
            yield part


class Scratch:
    """Gives the bytes of blobs as arrays, for one pass over a source. Large streamed ones go to `directory`."""

    def __init__(self, directory: str | None = None) -> None:
        self.directory = directory
        self._mapped: dict[FileVersion, Array] = {}
        self._unpacked: tuple[Blob, Array] | None = None

    def bytes_of(self, blob: Blob) -> Array:
        if blob.streamed:
            if self._unpacked is None or self._unpacked[0] is not blob:
                self._unpacked = None  # give its space back first
                self._unpacked = (blob, self._unpack(blob))
            return self._unpacked[1]
        if blob.file in self._mapped:
            blob.file.check_in_place()
        else:
            if len(self._mapped) >= _MOST_MAPPED:
                self._mapped.clear()
            self._mapped[blob.file] = blob.file.map()
        return self._mapped[blob.file][blob.offset : blob.offset + blob.size]

    def _unpack(self, blob: Blob) -> Array:
        if blob.size <= _MOST_HELD:
            return np.frombuffer(blob.read(), np.uint8)
        with self.file(blob.size) as file, contextlib.closing(Cursor(blob)) as cursor:
            for start in range(0, blob.size, STEP):
                system.write(file, cursor.read(min(STEP, blob.size - start)), start)
            cursor.finish()
            return map_bytes(file, blob.size, writable=False)

    @contextlib.contextmanager
    def file(self, size: int) -> Iterator[system.File]:
        """An empty file with no name, which is to take `size` bytes."""
        with system.needing_space(self.directory or tempfile.gettempdir(), size):
            with tempfile.NamedTemporaryFile(dir=self.directory) as named:
                file = system.File(named.name, os.O_RDWR)
            with file:
                yield file


def open_zip(path: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise FormatError(
            f"{path} starts as a zip archive but does not end as one. Was the copy interrupted?"
        ) from None


class Archive:
    """The members of a zip file. With `checked`, even a stored one is read through its checksum."""

    def __init__(self, file: FileVersion, closing: contextlib.ExitStack, checked: bool = False) -> None:
        self.file, self._checked = file, checked
        self._opened = closing.enter_context(file.open())
        self.zip = closing.enter_context(open_zip(file.path))
        self.members = {info.filename: info for info in self.zip.infolist() if not info.filename.endswith("/")}
        self._blobs: dict[str, Blob] = {}

    def blob(self, name: str) -> Blob:
        if name not in self._blobs:
            self._blobs[name] = self._locate(name)
        return self._blobs[name]

    def read(self, name: str) -> bytes:
        """A whole member, checked against its checksum unless the writer left that out."""
        data = self.blob(name).read()
        if self.members[name].CRC not in (0, zlib.crc32(data)):
            raise FormatError(f"{self.file.path}: the member {name!r} is damaged: its checksum is wrong")
        return data

    def damaged(self) -> Iterator[str]:
        """The members that do not match their checksums. torch can be told to write zeros in place of those."""
        for name, info in self.members.items():
            blob, found = self.blob(name), 0
            with contextlib.closing(Cursor(blob)) as cursor:
                for start in range(0, blob.size if info.CRC else 0, STEP):
                    found = zlib.crc32(cursor.read(min(STEP, blob.size - start)), found)
            if found != info.CRC:
                yield name

    def _locate(self, name: str) -> Blob:
        if name not in self.members:
            raise FormatError(f"{self.file.path}: the member {name!r:.200} is missing")
        info = self.members[name]
        if info.flag_bits & 1:
            raise FormatError(f"{self.file.path} is encrypted")

        def unpack() -> Generator[bytes, None, None]:
            try:
                with self.zip.open(info) as member:
                    yield member.read(4096)  # often only a header is wanted
                    while data := member.read(STEP):
                        yield data
            except (OSError, NotImplementedError):
                raise
            except Exception as error:  # each method of compression has an error of its own
                raise zipfile.BadZipFile(f"{name!r}: {error}") from error

        if self._checked or info.compress_type != zipfile.ZIP_STORED:
            return Blob(self.file, 0, info.file_size, unpack)
        # The central directory's idea of the extra field may differ from that of the local header.
        magic, name_size, extra_size = struct.unpack("<4s22xHH", self._opened.read(30, info.header_offset))
        own = self._opened.read(name_size, info.header_offset + 30)
        if (
            magic != b"PK\x03\x04"
            or info.compress_size != info.file_size
            or own.decode("utf-8" if info.flag_bits & 0x800 else "cp437") != info.orig_filename
        ):
            raise FormatError(f"{self.file.path}: the header of the member {name!r:.200} is damaged")
        return Blob(self.file, info.header_offset + 30 + name_size + extra_size, info.file_size)
