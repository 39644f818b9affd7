"""`copy`: a store's own files, between directories and buckets."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any, NoReturn

from memmapdict.disk import names, store_stage
from memmapdict.disk.discovery import Pattern, is_native
from memmapdict.formats import braces
from memmapdict.formats.registry import members_of
from memmapdict.remote.access import Access
from memmapdict.remote.bucket import Bucket
from memmapdict.remote.copying.crew import Crew
from memmapdict.remote.copying.destination import Destination
from memmapdict.remote.copying.original import LocalOriginal, RemoteOriginal
from memmapdict.remote.copying.to_bucket import ToBucket
from memmapdict.remote.copying.to_directory import ToDirectory
from memmapdict.remote.discovery import find_members
from memmapdict.remote.service import Service
from memmapdict.remote.version import Version, read_version
from memmapdict.schema.keys import printable
from memmapdict.system.paths import PathLike, absolute, is_url, with_slashes
from memmapdict.workers.prefetch import side_by_side

#: A service and a key; or None, and an absolute path.
_Place = tuple[Service | None, str]


def copy(
    source: PathLike,
    destination: PathLike,
    storage_options: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> int:
    """Copy a store between directories and buckets, or from a web server. Only the files that differ are sent.

    Readers of the destination get the old store or the new one, never a mix. A bucket that is getting anything but new
    rows cannot be opened until the copy ends. A copy that was interrupted goes on when it is run again.

    Args:
        source: The path or URL of a store that is flushed. Or a prefix, a folder or a glob of stores, as `md.concat`
            takes it: each then goes under its own name into the folder `destination`.
        destination: A path, or the URL of a place in a bucket. It is free, or has an earlier version of the store.
        storage_options: For the URLs, as in `md.open`.
        overwrite: Replace another store, or a version with rows or changes that the source lacks. What is no store is
            never replaced, and nor is a sealed directory.

    Returns:
        The size in bytes of the files that differed.

    Raises:
        FileExistsError: The destination holds something that would be lost. Nothing is changed.
        FormatError: The source is damaged or not flushed, or it or the destination changed during the copy.
        ConnectionError: The service kept failing.

    Example:
        >>> md.save("digits", {"label": [7, 0, 4]}).close()
        >>> md.copy("digits", "backup") > 0, md.copy("digits", "backup")
        (True, 0)
        >>> md.open("backup")["label"].tolist()
        [7, 0, 4]
    """
    copies = copy_stores(source, destination, Access(storage_options), overwrite)
    return sum(item.size for each in copies for item in each.changed)


def copy_stores(source: PathLike, destination: PathLike, access: Access, overwrite: bool) -> list[Destination]:
    """Every store and every destination is looked at before the first is written."""
    crew = Crew()
    service, folder = target = _place(destination, access)
    if service and not isinstance(service, Bucket):
        raise ValueError(
            f"{_shown(target)} is on a web server, which can only be read. Give a path, or a bucket's URL."
        )
    sources = _sources(source, access)
    if "" not in sources and _is_store(target):
        raise FileExistsError(f"{_shown(target)} is a store, and several need a folder. Choose another path.")

    def prepare(name: str) -> Destination:
        origin, key = sources[name], posixpath.join(folder, name) if name else folder
        _check_apart((None, origin) if isinstance(origin, str) else (origin.service, origin.key), (service, key))
        original = LocalOriginal(origin) if isinstance(origin, str) else RemoteOriginal(origin)
        if isinstance(service, Bucket):
            return ToBucket(service, key, original, overwrite)
        return ToDirectory(key, original, overwrite)

    copies = crew.map(prepare, sources)
    with crew.progress("comparing", sum(each.bytes_to_digest for each in copies)):
        crew.map(lambda each: each.compare(crew), copies)
    total = sum(item.size for each in copies for item in each.changed)
    with crew.progress(printable(posixpath.basename(folder)) or "copying", total, always=True):
        crew.map(lambda each: each.write(crew), copies)
    return copies


def _place(path: PathLike, access: Access) -> _Place:
    if not is_url(path):
        return None, absolute(path)
    service, key = access.locate(path)
    return service, key.rstrip("/")


def _shown(place: _Place) -> str:
    return place[0].url_of(place[1]) if place[0] else place[1]


def _is_store(place: _Place) -> bool:
    service, key = place
    return bool(service.find([posixpath.join(key, names.STATE)])[0]) if service else store_stage.is_store(key)


def _sources(source: PathLike, access: Access) -> dict[str, Version | str]:
    """By their paths from the folder that has them all. A store that was named alone has the empty one."""
    service, key = place = _place(source, access)
    found: dict[str, Version | str]
    if service and (version := read_version(service, key)):
        return {"": version}
    if service and len(keys := list(braces.spelt_out(key))) > 1:
        versions = side_by_side(lambda each: read_version(service, each), keys)
        found = {each: version or _no_store((service, each)) for each, version in zip(keys, versions, strict=True)}
    elif service:
        if service.find([key])[0]:
            raise _not_ours(place)
        if not service.can_list:
            _no_store(place)
        members = find_members(os.fspath(source), access, lambda url: False).values()
        found = {member.key: member for member in members if isinstance(member, Version)}
    else:
        store_stage.restore(key)
        if store_stage.is_store(key):
            return {"": key}
        is_one = is_native(key) or os.path.isfile(key)
        paths = [key] if is_one else braces.expanded(source) or members_of(Pattern.of(source))
        found = {with_slashes(path): path for path in paths}
        for path in paths:
            if not store_stage.is_store(path):
                raise _not_ours((None, path))
    parent = posixpath.commonpath([posixpath.dirname(each) for each in found])
    return {each.removeprefix(parent).lstrip("/"): member for each, member in found.items()}


def _no_store(place: _Place) -> NoReturn:
    raise FileNotFoundError(f"{_shown(place)} is not a store: there is no {names.STATE} under it")


def _not_ours(place: _Place) -> ValueError:
    return ValueError(f"{_shown(place)} is not a store that this library wrote. Make one of it with md.convert first.")


def _check_apart(source: _Place, destination: _Place) -> None:
    ends = [
        f"{service.origin}/{key}".rstrip("/") + "/" if service else f"{with_slashes(os.path.realpath(key))}/"
        for service, key in (source, destination)
    ]
    if ends[0].startswith(ends[1]) or ends[1].startswith(ends[0]):
        raise ValueError(f"{_shown(source)} cannot be copied to {_shown(destination)}: one is, or lies in, the other")
