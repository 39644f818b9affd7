"""Reads and checks a store at a URL as it is at one moment, though `md.copy` may be at work on it.

No service reads several files at once, so it takes two looks. The first finds the version of each file. The second
reads `state` and the headers, each on condition that it still has that version. If all do, they had them together.
"""

from __future__ import annotations

import contextlib
import posixpath
import random
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from memmapdict.disk import names, npy, state
from memmapdict.disk.buffer_arrays import LINKS
from memmapdict.disk.compressor import MOST_DICTIONARY_BYTES
from memmapdict.disk.directory import as_own, behind_error, check_agreement, check_names
from memmapdict.disk.leaves import LeafFile, LeafFiles, files_of, with_ties
from memmapdict.engine.storage import values_in_ring
from memmapdict.errors import FormatError, SchemaError, reworded
from memmapdict.remote.errors import ChangedError, is_missing_file
from memmapdict.remote.service import Range, RemoteFile, Service
from memmapdict.remote.transfers import read_ranges
from memmapdict.schema import Key, Schema, StoreIdentity, parse_schema
from memmapdict.schema.keys import show
from memmapdict.schema.limits import MAX_FILE_BYTES
from memmapdict.schema.reader import has_end

#: How often to look at a store that keeps changing, and the longest pause between two looks.
_TRIES, _PAUSE_SECONDS = 8, 0.2
_COPY_AGAIN = "Copy the store there again, with md.copy."
_Listing = Future[list[RemoteFile] | None]


@dataclass
class Start:
    """The first bytes of a file, which pass for the open file."""

    path: str
    size: int
    data: bytes

    def read(self, size: int, offset: int = 0) -> bytes:
        return self.data[offset : offset + size]

    def expect(self, starts: object, stops: object) -> None:
        """All that it has is in memory."""


class Version(NamedTuple):
    """A whole store. The schema is kept as text, so that shards which are pickled still share their fields."""

    service: Service
    key: str
    text: bytes
    counters: state.Snapshot
    #: `state`, the schema, the files of the leaves and the links of an `EpisodeBuffer`, by their names in the store.
    files: Mapping[str, RemoteFile]
    #: All of each file that holds a dictionary. A first batch would otherwise ask for one after another.
    dictionaries: Mapping[str, Start]

    @property
    def url(self) -> str:
        return self.service.url_of(self.key)


def read_version(service: Service, key: str) -> Version | None:
    """None if there is no store, nor a part of one. Only a fault that is seen twice running counts."""
    key, seen = key.rstrip("/"), None
    for attempt in range(_TRIES):
        try:
            return _read_once(service, key)
        except ChangedError:
            time.sleep(random.SystemRandom().uniform(0, _PAUSE_SECONDS * attempt / _TRIES))
        except FormatError as error:
            if str(error) == seen:
                raise (reworded(error, advice=_COPY_AGAIN) if "md.repair" in error.advice else error) from None
            seen = str(error)
    raise ChangedError(f"{service.url_of(key)} kept changing while it was being opened. Wait for the copy to end.")


def parsed(text: bytes, url: str) -> tuple[Schema, StoreIdentity, Mapping[Key, LeafFiles]]:
    """What the schema of the store at `url` says."""
    try:
        schema, identity = as_own(url, *parse_schema(text, f"{url}/{names.SCHEMA}"))
    except SchemaError as error:
        raise FormatError(error.problem, place=error.place, advice=error.advice) from None
    return schema, identity, with_ties(files_of(schema), identity.tied) if identity.tied else files_of(schema)


def rows_in(counters: state.Snapshot, capacity: int | None) -> tuple[int, int]:
    """The first id, and the one after the last. Rows that were appended and not flushed may not have been copied."""
    if capacity is None:
        return 0, counters.durable if counters.dirty == state.APPENDED else counters.committed
    return min(max(counters.claimed - capacity, 0), counters.committed), counters.committed


def _read_once(service: Service, key: str) -> Version | None:
    """Until the folder is known to be a store, it is listed for one request: another may have millions of files."""
    listing = _in_background(service.few_files, key) if service.can_list else None
    version = _read_with(service, key, listing)
    if listing:
        listing.exception()  # waits, so that no thread is left
    return version


def _read_with(service: Service, key: str, listing: _Listing | None) -> Version | None:
    url, prefix = service.url_of(key).rstrip("/"), posixpath.join(key, "")
    try:
        schema_file, text = service.read(prefix + names.SCHEMA, MAX_FILE_BYTES + 1)
    except FileNotFoundError as error:
        if not is_missing_file(error):
            raise
        if _counters(service, prefix, url) is None:
            return None
        raise FormatError(f"{url}/{names.SCHEMA} is missing. Was the copy interrupted?") from None
    try:
        schema, identity, leaves = parsed(text, url)
    except FormatError:
        if _counters(service, prefix, url) is None:  # a hand-written schema, or a page that the server has for any URL
            return None
        raise
    own = {file.name: file for leaf in leaves.values() for file in leaf}
    own |= {LINKS.name: LINKS} if identity.capacity else {}
    found, listed = _versions(service, prefix, [names.STATE, *own], listing)
    if names.STATE not in found:
        raise FormatError(
            f"{url}/{names.STATE} is missing, and it holds the store's length. Is the copy under way, or was it "
            "interrupted?"
        )
    files = {names.STATE: found[names.STATE], names.SCHEMA: schema_file}
    for name in filter(found.__contains__, own):
        files[name] = found[name]._replace(about=f"leaf {show(own[name].key)}", store=url)
    dictionaries = [leaf.dictionary.name for leaf in leaves.values() if leaf.dictionary]
    starts = _starts(files, dict.fromkeys(dictionaries, npy.DATA_OFFSET + MOST_DICTIONARY_BYTES) | {names.SCHEMA: 1})
    counters = _finished(starts[names.STATE].data, url)
    check_agreement(url, schema, identity, counters)
    if not has_end(text):
        _check_whole(url, schema, list(found) if listed else None)
    _check_files(url, schema, identity, leaves, counters, starts)
    kept = {name: starts[name] for name in dictionaries}
    return Version(service, key, text, counters, files, kept)


def _in_background(work: Callable[[str], list[RemoteFile] | None], folder: str) -> _Listing:
    """An error or a Ctrl-C does not wait for it."""
    future: _Listing = Future()

    def run() -> None:
        try:
            future.set_result(work(folder))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="memmapdict", daemon=True).start()
    return future


def _versions(
    service: Service, prefix: str, wanted: list[str], listing: _Listing | None
) -> tuple[dict[str, RemoteFile], bool]:
    """The files by name, and whether they are all that the folder has."""
    if listing:
        with contextlib.suppress(PermissionError):  # one may have leave to read, and none to list
            if (files := listing.result()) is None:
                files = service.files(prefix.removesuffix("/"))
            return {file.key.removeprefix(prefix): file for file in files}, True
    try:
        found = service.find([prefix + name for name in wanted])
    except PermissionError:  # without leave to list, that is how S3 says that a ring has no links
        if LINKS.name not in wanted:
            raise
        return _versions(service, prefix, [name for name in wanted if name != LINKS.name], None)
    return {name: file for name, file in zip(wanted, found, strict=True) if file}, False


def _starts(files: Mapping[str, RemoteFile], sizes: Mapping[str, int]) -> dict[str, Start]:
    """A header's worth of each file, but for those that `sizes` names. This second look bypasses the cache."""
    ranges = [Range(file, 0, min(sizes.get(name, npy.DATA_OFFSET), file.size)) for name, file in files.items()]
    found = zip(files.items(), read_ranges(ranges), strict=True)
    return {name: Start(file.url, file.size, data) for (name, file), data in found}


def _counters(service: Service, prefix: str, url: str) -> state.Snapshot | None:
    """None if there is no state file."""
    try:
        data = service.read(prefix + names.STATE, state.SIZE + 1)[1]
    except FileNotFoundError:
        return None
    return _finished(data, url) if data.startswith(state.MAGIC) else None


def _finished(data: bytes, url: str) -> state.Snapshot:
    counters = state.parse(data, f"{url}/{names.STATE}")
    if counters.unfinished:
        raise FormatError(
            f"{url} is not complete: md.copy is writing it or was interrupted, or md.build had not finished",
            advice="Wait, or run the copy again.",
        )
    if counters.updates >= state.UNDER_WAY:
        raise FormatError(
            f"{url} was copied in the middle of an update of its rows", advice="Copy the buffer's snapshot() there."
        )
    return counters


def _check_whole(url: str, schema: Schema, listed: list[str] | None) -> None:
    """A schema without its last line was edited or cut short. Only a listing tells which."""
    if listed is None:
        raise FormatError(
            f"{url}/{names.SCHEMA} has no last line of `...`, so it may be cut short. Copy the file again, or type its "
            "end back in."
        )
    others = tuple(name.removesuffix(names.SCHEMA) for name in listed if name.endswith(f"/{names.SCHEMA}"))
    ours = (name for name in listed if not name.startswith(others))
    check_names(url, schema, (name for name in ours if all(map(names.may_hold_leaves, name.split("/")[:-1]))))


def _check_files(
    url: str,
    schema: Schema,
    identity: StoreIdentity,
    leaves: Mapping[Key, LeafFiles],
    counters: state.Snapshot,
    starts: Mapping[str, Start],
) -> None:
    """A header may be ahead of `state`, which a copy sends last. One that is behind it is of an older version."""

    def start_of(file: LeafFile) -> Start:
        if file.name not in starts:
            raise file.missing(url)
        return starts[file.name]

    for key, leaf in leaves.items():
        start = start_of(leaf.rows)
        leaf.rows.check_size(start, identity.capacity or rows_in(counters, None)[1])
        if (rows := leaf.rows.rows_in_header(start)) < counters.published and identity.capacity is None:
            raise behind_error(start.path, key, rows, counters)
        if leaf.values:
            count = leaf.values.rows_in_header(start := start_of(leaf.values))
            if identity.capacity is not None and not leaf.coded:
                count = values_in_ring(schema.fields[key], identity.capacity)
            leaf.values.check_size(start, count)
        if leaf.dictionary:
            start_of(leaf.dictionary)
