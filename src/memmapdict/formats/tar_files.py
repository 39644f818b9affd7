"""The files in tar archives, plain or compressed. Nothing is unpacked, and no link leads out of an archive."""

from __future__ import annotations

import contextlib
import lzma
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple, cast

from memmapdict.errors import FormatError
from memmapdict.formats.blobs import STEP, FileVersion, parsing

_MOST_LINKS = 40


class Place(NamedTuple):
    """Where the bytes of a file lie, in an archive as it is when decompressed. No file has the offset 0."""

    archive: int
    offset: int
    size: int


@contextlib.contextmanager
def _parsing(path: str) -> Iterator[None]:
    with parsing(path):
        try:
            yield
        except (tarfile.TarError, lzma.LZMAError) as error:
            raise EOFError(error) from None


class Archives:
    """Several archives, of which one is open at a time. A compressed one is best read from its start to its end."""

    def __init__(self, files: Sequence[FileVersion]) -> None:
        self.files = files
        self._opened: tuple[int, Any] | None = None

    def close(self) -> None:
        if self._opened:
            self._opened[1].close()
        self._opened = None

    def read(self, place: Place) -> bytes:
        stream = self._stream(place.archive)
        with _parsing(self.files[place.archive].path):
            stream.seek(place.offset)
            if len(data := stream.read(place.size)) < place.size:
                raise EOFError("a file in it ends early")
        return data

    def walk(self, number: int) -> Iterator[tuple[str, Place | None]]:
        """The name and place of each file. A link has its target's place, or None if that is no file in there."""
        path = self.files[number].path
        by_name: dict[str, tarfile.TarInfo] = {}
        with _parsing(path):
            for info in _headers(self._stream(number)):
                if info.isreg() or info.islnk() or info.issym():
                    if not (info.isreg() or by_name):  # few archives have links, and only they need all the names
                        with tarfile.open(path) as archive:
                            by_name = {posixpath.normpath(one.name): one for one in _headers(_rewound(archive))}
                    file = _followed(info, by_name)
                    if file and file.issparse():
                        raise ValueError(f"{info.name!r} is a sparse file. Make the archive without --sparse.")
                    yield info.name, Place(number, file.offset_data, file.size) if file else None

    def _stream(self, number: int) -> IO[bytes]:
        if self._opened is None or self._opened[0] != number:
            self.close()
            file = self.files[number]
            with file.open(), _parsing(file.path):  # which checks that it is still the same
                try:
                    self._opened = (number, tarfile.open(file.path))  # noqa: SIM115
                except tarfile.ReadError:
                    raise FormatError(f"{file.path} does not start as a tar archive does") from None
            _rewound(self._opened[1])
        return cast(IO[bytes], self._opened[1].fileobj)


def _rewound(archive: Any) -> IO[bytes]:
    stream: IO[bytes] = archive.fileobj
    stream.seek(0)
    return stream


def _headers(stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Those of archives that were joined with `cat` too. tarfile alone takes a cut or a damaged header for the end."""
    while True:
        archive: Any = tarfile.TarFile(fileobj=stream)
        while info := archive.next():
            archive.members.clear()
            yield info
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError(f"it has neither a header nor its end at byte {archive.offset:,}")
        while (data := stream.read(STEP)) and not (rest := data.lstrip(b"\0")):
            pass
        if not data:
            return
        stream.seek(start := (stream.tell() - len(rest)) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE)
        tarfile.TarInfo.frombuf(stream.read(tarfile.BLOCKSIZE), "utf-8", "replace")  # raises if it is no header
        stream.seek(start)


def _followed(info: tarfile.TarInfo | None, by_name: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo | None:
    for _ in range(_MOST_LINKS):
        if info is None or info.isreg():
            return info
        folder = posixpath.dirname(info.name) if info.issym() else ""
        info = by_name.get(posixpath.normpath(posixpath.join(folder, info.linkname))) if info.linkname else None
    return None
