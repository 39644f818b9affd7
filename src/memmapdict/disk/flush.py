"""Making a store durable, and bringing the copies of its length up to date. The lock must be held throughout."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from memmapdict import system
from memmapdict.disk import names
from memmapdict.disk.directory import read_own_schema
from memmapdict.disk.folder import LocalFolder
from memmapdict.disk.leaves import LeafFiles, folders_of
from memmapdict.disk.state import (
    CLEAN,
    COMMITTED,
    DIRTY,
    DURABLE,
    FLUSHING,
    OVERWRITTEN,
    PUBLISHED,
    SYNCING,
    TOKEN,
    UNSYNCED,
    State,
    new_token,
)
from memmapdict.schema import Schema, StoreIdentity, dump_schema
from memmapdict.schema.keys import Key
from memmapdict.system import publish
from memmapdict.system.files import touch


def flush(directory: str, counters: State, files: Mapping[Key, LeafFiles], capacity: int | None) -> None:
    """Data first, then the counters that vouch for it, then the headers and the schema, which may never run ahead.

    The files are synced even if the store is marked clean: nothing sees a write to an array that was handed out.
    """
    leaf_files = [file for leaf in files.values() for file in leaf]
    committed = counters.words[COMMITTED]
    written = counters.words[DIRTY] != CLEAN
    if counters.words[DIRTY] == OVERWRITTEN:
        counters.store(DIRTY, FLUSHING)  # in-place writers take no lock: this makes them mark the store again
    if counters.words[DIRTY] == FLUSHING:
        _touch(directory, [names.STATE, *(file.name for file in leaf_files), *LocalFolder(directory).companions()])
    with system.syncs_as_one():
        for file in leaf_files:
            file.sync(directory)
        sync_own_folders(directory)
    if counters.words[UNSYNCED]:
        with system.syncs_as_one():
            system.sync(f"{directory}/{names.SCHEMA}")
            sync_folders(directory, files)
            _sync_parents(os.path.realpath(directory))
        counters.store(UNSYNCED, 0)
    if counters.words[TOKEN]:
        counters.store(TOKEN, new_token())
    counters.store(SYNCING, 1)
    counters.store(DURABLE, committed)
    counters.store(DIRTY, CLEAN)
    counters.sync()
    if counters.words[PUBLISHED] != committed or (capacity and written):
        first = counters.live(capacity)[0] if capacity else 0
        if publish_length(directory, files, min(committed, capacity or committed), committed - first):
            counters.store(PUBLISHED, committed)


def _touch(directory: str, files: list[str]) -> None:
    """Writing to a mapped page that is dirty already leaves the file's time alone, and `rsync` goes by that."""
    for name in files:
        with contextlib.suppress(FileNotFoundError):  # syncing it says so better
            touch(f"{directory}/{name}")


def is_flushed(counters: State) -> bool:
    """Whether the last flush ran to its end, and no write was seen since."""
    words = counters.words
    return words[DIRTY] == CLEAN and not words[SYNCING] and words[PUBLISHED] == words[COMMITTED]


def publish_length(directory: str, files: Mapping[Key, LeafFiles], slots: int, length: int) -> bool:
    """Put `slots` in the headers and `length` in the schema. False if the disk is too full for a new schema."""
    for leaf in files.values():
        with leaf.rows.open(directory, os.O_RDWR) as file:
            if leaf.rows.rows_in_header(file) != slots:
                system.write(file, leaf.rows.header(slots), 0)
    with system.syncs_as_one():
        for leaf in files.values():
            leaf.rows.sync(directory)
    schema, identity = read_own_schema(directory)
    if schema.batch_size and schema.batch_size[0] != length:
        batch_size = (length, *schema.batch_size[1:])
        try:
            replace_schema(directory, schema._with(batch_size, schema.attrs), identity)
        except OSError as error:
            if error.errno not in system.NO_SPACE:
                raise
            return False  # the rows are safe, and the schema's length is only a copy
    return True


def sync_own_folders(directory: str) -> None:
    _sync_extras(directory, [entry for entry in os.scandir(directory) if entry.name.startswith(names.OWN)])


def _sync_extras(folder: str, entries: list[os.DirEntry[str]]) -> None:
    """Sync files that are no leaf's, such as a buffer's priorities, and the names in their folder."""
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            if entry.is_dir(follow_symlinks=False):
                _sync_extras(entry.path, list(os.scandir(entry.path)))
            elif entry.is_file(follow_symlinks=False):
                system.sync(entry.path)
    system.sync(folder)


def _sync_parents(path: str) -> None:
    """Any of the folders above a store may have been made for it."""
    while not os.path.ismount(path):
        path = os.path.dirname(path)
        with contextlib.suppress(PermissionError):
            system.sync(path)


def replace_schema(directory: str, schema: Schema, identity: StoreIdentity) -> None:
    replace_file(directory, names.SCHEMA, dump_schema(schema, identity).encode())


def replace_file(directory: str, name: str, data: bytes) -> None:
    """Give a small file of a store new contents, all or nothing, and durably."""
    publish.replace_file(f"{directory}/{name}", data, f"{directory}/{names.OWN}draft", f"{directory}/{names.STATE}")


def sync_folders(directory: str, files: Mapping[Key, LeafFiles]) -> None:
    for folder in folders_of(files.values()):
        system.sync(f"{directory}/{folder}")
    system.sync(directory)
