"""From URLs, in whatever format, to tables. Those of a join are opened side by side."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from typing import Any

from memmapdict.container.members import whole_member
from memmapdict.engine.join import Member
from memmapdict.engine.source import Source
from memmapdict.errors import FormatError
from memmapdict.remote.access import Access
from memmapdict.remote.discovery import find_members
from memmapdict.remote.service import RemoteFile
from memmapdict.remote.store import RemoteStore
from memmapdict.remote.version import Version, read_version
from memmapdict.schema import Schema
from memmapdict.system.paths import read_only, without_secrets
from memmapdict.workers.prefetch import side_by_side


def open_url(url: str, write: bool, access: Access, schema: Schema | None = None) -> Source:
    """`schema` describes raw bytes."""
    _check_reads(url, write)
    if schema is not None:
        return _formats().open_remote_file(url, access, schema)
    service, key = access.locate(url)
    if not (is_file := _is_file_name(key)) and (version := read_version(service, key)):
        return open_version(version, access)
    try:
        return _formats().open_remote_file(url, access)
    except (FileNotFoundError, FormatError) as error:
        if is_file and (version := read_version(service, key)):  # a store that is named like a file
            return open_version(version, access)
        if isinstance(error, FormatError):
            raise
    hint = " (md.concat and md.stack take a prefix)" * (service.can_list and not is_file)
    raise FileNotFoundError(errno.ENOENT, f"no such store or file{hint}", service.url_of(key))


def open_urls(urls: list[str], write: bool, access: Access) -> dict[str, Source]:
    def look(url: str) -> Version | RemoteFile | None:
        service, key = access.locate(url)
        return service.find([key])[0] if _is_file_name(key) else read_version(service, key)

    for url in urls:
        _check_reads(url, write)
    urls = list(dict.fromkeys(urls))
    tables = _tables({url: found for url, found in zip(urls, side_by_side(look, urls), strict=True) if found}, access)
    return {url: tables.get(url) or open_url(url, write, access) for url in urls}


def members_at(pattern: str, write: bool, access: Access, known: Mapping[str, Member]) -> list[Member]:
    """What a prefix, a folder or a glob stands for now. `known` has the members so far, by name."""
    _check_reads(pattern, write)
    found = find_members(pattern, access, _is_file_name)
    tables = _tables({url: what for url, what in found.items() if url not in known}, access)
    for url in found.keys() & known.keys():
        table, version = known[url].source, found[url]
        moves = isinstance(table, RemoteStore) and isinstance(version, Version)
        tables[url] = table.moved_to(version) if moves else table.refreshed()  # type: ignore[attr-defined]
    return [whole_member(url, tables[url]) for url in found]


def refreshed(members: list[Member]) -> list[Member]:
    """Those that are stores at URLs are refreshed side by side."""
    remote = {at: member for at, member in enumerate(members) if isinstance(member.source, RemoteStore)}
    fresh = dict(zip(remote, side_by_side(Member.refreshed, list(remote.values())), strict=True))
    return [fresh.get(at) or member.refreshed() for at, member in enumerate(members)]


def _tables(found: Mapping[str, Version | RemoteFile], access: Access) -> dict[str, Source]:
    files = {url: file for url, file in found.items() if isinstance(file, RemoteFile)}
    tables = dict(zip(files, _formats().open_remote_files(list(files.values()), access) if files else (), strict=True))
    return tables | {
        url: open_version(version, access) for url, version in found.items() if isinstance(version, Version)
    }


def _formats() -> Any:
    """Stores open without them, and so sooner."""
    from memmapdict.formats import remote

    return remote


def _is_file_name(name: str) -> bool:
    return "." in name.rpartition("/")[2] and _formats().is_file_name(name)


def open_version(version: Version, access: Access) -> RemoteStore:
    store = RemoteStore(version, access.cache)
    store.warn_if_unflushed()
    return store


def _check_reads(url: str, write: bool) -> None:
    if write:
        place = without_secrets(url)
        raise read_only(place, not _is_file_name(place))
