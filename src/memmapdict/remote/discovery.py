"""Which stores or files in a bucket a prefix, a folder or a glob stands for. The rules are those of paths."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections.abc import Callable
from typing import Any

from memmapdict.disk import names
from memmapdict.disk.discovery import choose_members
from memmapdict.remote.access import Access
from memmapdict.remote.service import RemoteFile, Service
from memmapdict.remote.version import Version, read_version
from memmapdict.workers.prefetch import side_by_side

_SPECIAL = re.compile(r"[*?[]")
#: By key: a file, or None for a folder.
_Entries = dict[str, RemoteFile | None]


def find_members(url: str, access: Access, is_foreign: Callable[[str], bool]) -> dict[str, Version | RemoteFile]:
    """By URL, in natural order: the stores that match, as they are now; failing any, the files of other formats."""
    found = _members(url, access, is_foreign, read_version)
    for place, member in found.items():
        if member is None:
            raise FileNotFoundError(
                f"{place} is named like the stores beside it, but has no {names.SCHEMA} and no {names.STATE}. Is a "
                "copy to it under way, or was one interrupted?"
            )
    return found


def member_urls(url: str, access: Access, is_foreign: Callable[[str], bool]) -> list[str]:
    """The same choice, with no store opened, so that one which is damaged or unfinished is a member and no error."""
    return list(_members(url, access, is_foreign, is_native))


def is_native(service: Service, key: str) -> bool:
    """Whether a store is there, or what is left of one."""
    return any(service.find([posixpath.join(key, name) for name in (names.SCHEMA, names.STATE)]))


def _members(
    url: str, access: Access, is_foreign: Callable[[str], bool], look: Callable[[Service, str], Any]
) -> dict[str, Any]:
    """For a store, what `look` gives, which is true; for a file, its version; for any other member, None."""
    service, key = access.locate(url)
    shown = service.url_of(key)
    if not service.can_list:
        raise ValueError(f"{shown}: a web server cannot be asked what matches a prefix. Give a list of URLs.")
    whole, key = url.endswith("/") or not key, key.rstrip("/")
    entries = _matches(service, key, whole)
    folders = [key for key, file in entries.items() if file is None]
    looks = zip(folders, side_by_side(lambda folder: look(service, folder), folders), strict=True)
    stores = {service.url_of(folder): seen for folder, seen in looks if seen}
    files = {file.url: file for file in entries.values() if file}
    found = [service.url_of(key) for key in entries]
    chosen = choose_members(
        shown,
        found,
        is_store=stores.__contains__,
        is_foreign=lambda url: url in files and is_foreign(url),
        is_file=files.__contains__,
        whole=whole,
        glob=bool(_SPECIAL.search(key)),
    )
    return {url: stores.get(url) or files.get(url) for url in chosen}


def _matches(service: Service, key: str, whole: bool) -> _Entries:
    parent, _, start = key.rpartition("/")
    inside, *beside = side_by_side(lambda folder: _entries(service, folder), [key] if whole else [key, parent])
    if inside and not any(file and _name(file.key) in (names.SCHEMA, names.STATE) for file in inside.values()):
        return _named(inside, "*")
    if whole:
        found: _Entries = {key: None} if inside else {}
    else:
        found = {key: file for key, file in beside[0].items() if _name(key).startswith(start)}
    return found if found or not _SPECIAL.search(key) else _glob(service, key)


def _glob(service: Service, pattern: str) -> _Entries:
    """One listing for each folder that the pattern passes through, from its first special name on."""
    parts = pattern.split("/")
    first = next(at for at, part in enumerate(parts) if _SPECIAL.search(part))
    found: _Entries = {"/".join(parts[:first]): None}
    for part in parts[first:]:
        folders = [key for key, file in found.items() if file is None]
        listings = side_by_side(lambda folder: _entries(service, folder), folders)
        found = {key: file for listing in listings for key, file in _named(listing, part).items()}
    return found


def _entries(service: Service, folder: str) -> _Entries:
    folders, files = service.children(folder)
    return {**{file.key: file for file in files}, **dict.fromkeys(key.rstrip("/") for key in folders)}


def _named(entries: _Entries, pattern: str) -> _Entries:
    """As in a shell, a name that starts with a dot must be asked for by one."""
    return {
        key: file
        for key, file in entries.items()
        if fnmatch.fnmatchcase(_name(key), pattern) and (pattern.startswith(".") or not _name(key).startswith("."))
    }


def _name(key: str) -> str:
    return key.rpartition("/")[2]
