"""Paths and URLs, for the readers that take both. A URL is a `Url`, and any other str is a path."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from memmapdict.disk import discovery, npy
from memmapdict.formats.blobs import FileVersion
from memmapdict.kernels.types import Array
from memmapdict.remote import discovery as remote_discovery
from memmapdict.remote.access import Access
from memmapdict.remote.service import Range, RemoteFile, Service
from memmapdict.remote.transfers import read_ranges
from memmapdict.system.paths import PathLike, absolute
from memmapdict.workers.prefetch import side_by_side

DOWNLOAD = (
    "Only stores, .npy files and safetensors files are read at a URL. Download any other format, and give its path. "
    "md.convert then makes a store of it, and md.copy puts that in a bucket."
)
#: Reads of up to this size go through the cache.
_SMALL_BYTES = npy.MOST_HEADER_BYTES
#: Larger ones are asked for in parts of this size, side by side.
_PART_BYTES = 1 << 20


class Url(str):
    """A folder on a service, or one version of a file. Its text has no secret, so it can stand in any message."""

    access: Access
    service: Service
    key: str
    #: None for a folder, and for what is not there.
    file: RemoteFile | None
    #: As a user gave it, secrets and all, if it may yet turn out to be a prefix or a glob.
    typed = ""

    def __new__(cls, access: Access, service: Service, key: str, file: RemoteFile | None = None) -> Self:
        self = super().__new__(cls, service.url_of(key))
        self.access, self.service, self.key, self.file = access, service, key, file
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.access, self.service, self.key, self.file)

    @classmethod
    def of(cls, access: Access, file: RemoteFile) -> Self:
        return cls(access, file.service, file.key, file)


class FetchedFile(FileVersion):
    """A file at a `Url`. Each request names its version, so nothing else needs checking."""

    path: Url
    is_local = False

    @property
    def remote(self) -> RemoteFile:
        return self.path.file  # type: ignore[return-value]

    @property
    def id(self) -> tuple[str, str]:
        return self.remote.key, self.remote.version

    def check_in_place(self) -> None:
        pass

    @contextlib.contextmanager
    def open(self, writable: bool = False) -> Iterator[Any]:
        yield self

    def map(self, writable: bool = False) -> Array:
        """It has holes, so only the engine may read it."""
        return self.path.access.cache.map(self.remote)

    def read(self, size: int, offset: int = 0) -> bytes:
        """Headers and small arrays share requests in the cache. A large one is read once, and would only crowd that."""
        stop = min(offset + size, self.size)
        if stop <= offset:
            return b""
        if stop - offset <= _SMALL_BYTES:
            return self.path.access.cache.read(self.remote, offset, stop - offset)
        ranges = [Range(self.remote, at, min(at + _PART_BYTES, stop)) for at in range(offset, stop, _PART_BYTES)]
        return b"".join(read_ranges(ranges))


class Item(NamedTuple):
    """What a folder lists."""

    name: str
    path: str
    is_folder: bool


def whole_path(path: PathLike) -> str:
    return path if isinstance(path, Url) else absolute(path)


def version_of(path: str) -> FileVersion:
    if not isinstance(path, Url):
        return FileVersion.of(path)
    if path.file is None:
        raise FileNotFoundError(f"no such file: {path}")
    return FetchedFile(path, 0, path.file.size, None)


def fetch_headers(paths: Iterable[str]) -> None:
    """Ask for all at once what would be asked for one by one."""
    files = [version_of(path) for path in paths if isinstance(path, Url) and path.file]
    side_by_side(lambda file: len(file.read(_SMALL_BYTES)), files)  # type: ignore[attr-defined]


def is_folder(path: str) -> bool:
    return path.file is None if isinstance(path, Url) else os.path.isdir(path)


def is_file(path: str) -> bool:
    return path.file is not None if isinstance(path, Url) else os.path.isfile(path)


def is_native(path: str) -> bool:
    if not isinstance(path, Url):
        return discovery.is_native(path)
    return is_folder(path) and remote_discovery.is_native(path.service, path.key)


def inside(folder: str, wanted: Sequence[str]) -> Sequence[str]:
    """The paths that these names have in a folder, whether there are such files or not."""
    if not isinstance(folder, Url):
        return [os.path.join(folder, name) for name in wanted]
    keys = [posixpath.join(folder.key, posixpath.normpath(name)) for name in wanted]
    found = zip(keys, folder.service.find(keys), strict=True)
    return [Url(folder.access, folder.service, key, file) for key, file in found]


def parent(path: str) -> str:
    """The top is its own."""
    if isinstance(path, Url):
        return Url(path.access, path.service, posixpath.dirname(path.key))
    return os.path.dirname(path)


def real(path: str) -> str:
    return path if isinstance(path, Url) else os.path.realpath(path)


def can_list(folder: str) -> bool:
    return not isinstance(folder, Url) or folder.service.can_list


def listing(folder: str) -> list[Item]:
    """Without what is hidden. Empty on a web server."""
    if not isinstance(folder, Url):
        with os.scandir(folder) as entries:
            return [Item(entry.name, entry.path, entry.is_dir()) for entry in entries if entry.name[0] != "."]
    folders, files = folder.service.children(folder.key) if can_list(folder) else ([], [])
    urls = [Url(folder.access, folder.service, key.rstrip("/")) for key in folders]
    urls += [Url.of(folder.access, file) for file in files if file.key.rstrip("/") != folder.key]
    items = (Item(posixpath.basename(url.key), url, url.file is None) for url in urls)
    return [item for item in items if item.name and item.name[0] != "."]
