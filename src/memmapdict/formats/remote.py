"""Files of other formats in a bucket or on a web server, as tables. The readers are those of local files."""

from __future__ import annotations

import posixpath
import warnings
from collections.abc import Sequence
from typing import Any

from memmapdict.disk import names
from memmapdict.disk.external_files import ExternalFiles
from memmapdict.engine.source import Source
from memmapdict.errors import FormatError
from memmapdict.formats import braces, lookalikes, places, raw, registry
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import Blob
from memmapdict.formats.entries import Contents
from memmapdict.formats.places import FetchedFile, Url
from memmapdict.formats.table import ForeignTable, open_foreign, read_only
from memmapdict.kernels.types import Array
from memmapdict.remote.access import Access
from memmapdict.remote.discovery import find_members
from memmapdict.remote.service import RemoteFile
from memmapdict.schema import Key, Schema, parse_schema
from memmapdict.schema.keys import show
from memmapdict.system.paths import is_url
from memmapdict.workers.prefetch import side_by_side


def is_file_name(name: str) -> bool:
    """Whether a URL or a key is named as a file of some format."""
    return registry.is_named(name.partition("?")[0] if name.lower().startswith(("http://", "https://")) else name)


def open_remote_file(url: str, access: Access, schema: Schema | None = None) -> Source:
    """What lies at a URL, if that is no store: a file, or a folder of them. `schema` describes raw bytes."""
    return open_found(find(_url(url, access)), schema)


def open_remote_files(files: Sequence[RemoteFile], access: Access) -> list[Source]:
    urls = [Url.of(access, file) for file in files]
    places.fetch_headers(urls)
    return [open_found(url) for url in urls]


def located(source: Any, access: Access) -> Any:
    """The source of a copy, with a `Url` in the place of each URL."""

    def one(item: Any) -> Any:
        return find(_url(item, access)) if is_url(item) and not isinstance(item, Url) else item

    if is_url(source) and not isinstance(source, Url):
        if len(listed := list(braces.spelt_out(source))) == 1:
            url = _url(source, access)
            try:
                url = find(url)
            except FileNotFoundError:
                if not url.service.can_list:
                    raise
            url.typed = source
            return url
        source = listed
    if isinstance(source, list | tuple) and any(map(is_url, source)):
        return side_by_side(one, source)
    return source


def members_of(url: Url) -> list[str]:
    """What a prefix, a folder or a glob stands for."""
    found = find_members(url.typed, url.access, is_file_name).values()
    return [Url(url.access, one.service, one.key, one if isinstance(one, RemoteFile) else None) for one in found]


def _url(url: str, access: Access) -> Url:
    service, key = access.locate(url)
    return Url(access, service, key.rstrip("/"))


def find(url: Url) -> Url:
    """The file that is there now. Failing that, the folder, which may well have nothing in it."""
    folder, is_named = Url(url.access, url.service, url.key), registry.is_named(url.key)
    if not url.key:
        return folder
    try:
        file, start = url.service.read(url.key, lookalikes.START_BYTES)
        lookalikes.refuse_stand_in(url, start)
    except FileNotFoundError:
        if is_named and not _holds_data(folder):
            raise
        return folder
    except (FormatError, OSError) as error:  # asked for a folder, a web server may refuse, or send a page that lists it
        if is_named or isinstance(error, ConnectionError) or not _holds_data(folder):
            raise
        return folder
    is_marker = not (file.size or is_named) and _holds_data(folder)  # as some programs put in a bucket for a folder
    return folder if is_marker else Url.of(url.access, file)


def _holds_data(folder: Url) -> bool:
    try:
        return bool(places.listing(folder)) or places.is_native(folder) or registry.is_foreign(folder)
    except (FormatError, OSError):
        return False


def open_found(url: Url, schema: Schema | None = None) -> Source:
    if url.file:
        if schema is None:
            return open_foreign(url, table=RemoteTable)
        schema = raw.in_one_file(url, [posixpath.basename(url.key)], schema)
        return raw.without_overlaps(url, RemoteRawFiles(places.parent(url), schema, [url]))
    described, state = places.inside(url, [names.SCHEMA, names.STATE])
    if schema is not None and places.is_file(state):
        raise ValueError(f"{url} is a store, with a schema of its own. Open it without one.")
    if schema is None and places.is_file(described):
        schema, identity = parse_schema(Blob.whole(places.version_of(described)).read(), described)
        if identity is not None:
            raise FormatError(f"{state} is missing. Is the store still being copied, or was the copy interrupted?")
    if schema is None:
        return open_foreign(url, table=RemoteTable)
    return RemoteRawFiles(url, schema, places.inside(url, RemoteRawFiles.names_in(schema)))


class RemoteTable(ForeignTable):
    """Its arrays lie in the cache. Its pickle names the versions that it has."""

    checksummed = False

    def __init__(self, contents: Contents, arranged: Arrangement, kind: registry.Format, writable: bool) -> None:
        super().__init__(contents, arranged, kind, writable)
        self._url: Url = contents.path  # type: ignore[assignment]
        self.path, self.cache = str(self._url), self._url.access.cache

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._url, self._versions())

    def inodes(self) -> list[int]:
        return []

    def refreshed(self) -> Source:
        fresh = _opened_again(find(self._url))
        return self if isinstance(fresh, RemoteTable) and fresh._versions() == self._versions() else fresh

    def _versions(self) -> list[tuple[str, str]]:
        return [file.id for file in self._files if isinstance(file, FetchedFile)]


class RemoteRawFiles(ExternalFiles):
    """`urls` are those of the files that the schema names."""

    def __init__(self, folder: Any, schema: Schema, urls: Sequence[str]) -> None:
        self._folder, self._urls = folder, dict(zip(self.names_in(schema), urls, strict=True))
        self.cache = folder.access.cache
        places.fetch_headers(urls)
        super().__init__(str(folder), False, schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteRawFiles, (self._folder, self.schema, list(self._urls.values()))

    @classmethod
    def names_in(cls, schema: Schema) -> list[str]:
        return list(dict.fromkeys(cls.name_of(key, field) for key, field in schema.fields.items()))

    def inodes(self) -> list[int]:
        return []

    def refreshed(self) -> Source:
        return RemoteRawFiles(self._folder, self.schema, places.inside(self._folder, list(self._urls)))

    def before_write(self) -> None:
        raise read_only(self.path, registry.NPY)

    def _open(self, key: Key, name: str) -> Any:
        if not places.is_file(url := self._urls[name]):
            raise FormatError(f"{url}: the file of leaf {show(key)} is missing. Name the right one with `file:`.")
        return places.version_of(url).open()

    def _size(self, name: str) -> int:
        return places.version_of(self._urls[name]).size

    def _memory(self, file: Any, size: int) -> Array:
        return file.map()[:size]


def _opened_again(url: Url) -> Source:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # they were given when it was first opened
        return open_found(url)


def _reopen(url: Url, versions: list[tuple[str, str]]) -> RemoteTable:
    if not isinstance(table := _opened_again(url), RemoteTable) or table._versions() != versions:
        raise FormatError(f"{url} was changed or replaced after it was opened. Open it again.")
    return table
