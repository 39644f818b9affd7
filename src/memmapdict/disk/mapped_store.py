"""The files of an open store: which rows and keys a handle shows, their mappings, and whether they are still there."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections import abc
from typing import Any

from memmapdict import system
from memmapdict.disk import hosts, names, npy, state, unclean_shutdown
from memmapdict.disk.buffer_arrays import episode_ids
from memmapdict.disk.coded_table import CodedTable
from memmapdict.disk.directory import Directory, read_directory, read_own_schema
from memmapdict.disk.leaves import LeafFile, LeafFiles, array_on
from memmapdict.disk.state import (
    APPENDED,
    COMMITTED,
    GENERATION,
    RESERVED,
    SEALED,
    State,
)
from memmapdict.disk.updates import Update
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Table
from memmapdict.errors import FormatError, warn
from memmapdict.kernels.appender import Appender
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.schema import Schema, StoreIdentity
from memmapdict.schema.keys import Key, show
from memmapdict.system.files import status
from memmapdict.system.memory_map import address_of, map_bytes, map_changed
from memmapdict.system.mount_errors import GONE, replaced

#: Held for the moment in which a handle's sizes or keys change, so that a thread that refreshes cannot set them back.
_resizing = threading.RLock()


def _unlock_in_child() -> None:
    global _resizing
    _resizing = threading.RLock()


system.after_fork(_unlock_in_child)


class MappedStore(CodedTable):
    """In a ring, a row's number is its id, and its slot is that modulo the capacity."""

    #: What adds rows. It holds the mappings, and goes when they do.
    _appender: Appender | None = None
    #: In a handle that cannot write: the update that a killed writer left unfinished. It is laid over the mappings.
    unfinished_update: Update | None = None

    def __init__(self, path: str, read_write: bool, found: Directory) -> None:
        super().__init__(path)
        self.read_write = read_write
        self._state: State | None = None
        #: The counters, if they are those of an unclean shutdown that no writer has accepted.
        self._unclean: state.Snapshot | None = None
        self.schema, self.identity, self.files, self._holes = found.schema, found.identity, found.files, found.holes
        self._stamps = found.stamps
        self.capacity, self.sparse = found.identity.capacity, found.identity.sparse
        self.rows_are_slots, self.evicts_rows = self.capacity is None, self.capacity is not None
        #: The batch dims after the first; None if there is not even a first.
        self.inner = found.schema.batch_size[1:] if found.schema.batch_size else None
        self._per_row = math.prod(self.inner or ())
        counters = found.counters
        #: Whether other hosts may have this directory too.
        self.shared = found.sight is not None
        self.reserved = counters.reserved
        self.set_rows(max(counters.claimed - self.capacity, 0) if self.capacity else 0, counters.committed)

    @property
    def slots(self) -> int:  # type: ignore[override]
        return self.reserved * self._per_row

    @property
    def checksummed(self) -> bool:  # type: ignore[override]
        return bool(self.state.words[SEALED])

    @property
    def state(self) -> State:
        found = self._state
        if found is None:
            self._count_mapping()
            found = self._state = self._map_state(self.read_write)
        return found

    @lazy
    def observations(self) -> abc.Collection[Key]:
        is_episodes = self.capacity is not None and os.path.isdir(f"{self.path}/{names.TAILS}")
        return {key for key in self.schema.fields if key[0] == "obs"} if is_episodes else ()

    def episode_ids(self, slots: Array) -> Array:
        return episode_ids(self.path, self.slots, slots)

    def inodes(self) -> list[int]:
        return [inode for inode, _ in self._stamps.values()]

    def set_rows(self, first: int, stop: int) -> None:
        """Show the rows with these ids."""
        first = min(first, stop)
        rows = Selection.run(() if self.inner is None else (stop - first, *self.inner), first)
        self.rows, self.first, self.stop = rows, first, stop  # one statement, which a Ctrl-C cannot split

    def advance(self, stop: int) -> None:
        """Show at least this many rows of a store that is no ring."""
        with _resizing:
            if stop > self.stop:
                self.set_rows(0, stop)

    def set_reserved(self, reserved: int) -> None:
        """Take in that the files have grown. Arrays that were handed out keep their mappings."""
        if reserved > self.reserved:
            with _resizing:
                self.reserved = max(reserved, self.reserved)
            self.remap()

    def set_keys(
        self,
        schema: Schema,
        identity: StoreIdentity,
        files: abc.Mapping[Key, LeafFiles],
        stamps: abc.Mapping[str, system.Stamp],
    ) -> None:
        """Take in a change of keys. `stamps` has those of the files that are new, at least."""
        self.invalidate_plans()
        with _resizing:
            old, arrays = self._stamps, self._arrays  # held, since unmapping them lets other threads in
            stamps = {file.name: stamps.get(file.name) or old[file.name] for leaf in files.values() for file in leaf}
            version = Table.version + (not old.items() <= stamps.items())
            news: Any = schema, identity, files, stamps, {}, None, version  # so that no thread gets in between
            self.schema, self.identity, self.files, self._stamps, self._arrays, self._appender, Table.version = news
            self._compressors = {}
        self.invalidate_plans()
        del arrays

    def set_attrs(self, schema: Schema) -> None:
        """Take in a schema that has the same keys."""
        with _resizing:
            self.schema = schema

    def array(self, key: Key) -> Array:
        array = self._mapped(key, False)
        if len(array) < self.reserved * self._per_row:  # `remap` is under way in another thread, or was interrupted
            array = self._mapped(key, False, anew=True)
        return array

    def remap(self) -> None:
        """Map anew what was mapped, after a change of size or keys."""
        mapped, self._arrays = list(self._arrays), {}
        self.invalidate_plans()
        for key, values in mapped:
            if key in self.files and (not values or self.files[key].values):
                self._mapped(key, values)

    def name_row(self, slot: int) -> str:
        if self.capacity is None:
            return f"row {slot // self._per_row}"
        newest = max(self.state.load(COMMITTED), self.capacity) - 1
        return f"row id {newest - (newest - slot) % self.capacity}"

    def whereabouts(self) -> str | None:
        """Where the directory is now, which its mapped state tells."""
        file = self._state and system.file_at(address_of(self._state.array))
        return os.path.dirname(file.path) if file else None

    def map_all(self) -> None:
        self.state  # noqa: B018  # mapped now, so that a replaced store can be told from this one
        super().map_all()

    def _refresh(self, anew: bool) -> None:
        """With `anew`, it does not trust the mapped counters."""
        counters, known = self.state, self.schema
        self._check_same(counters)
        schema, identity = read_own_schema(self.path)
        if identity.id != self.identity.id:
            raise replaced(self.path)
        if identity.generation != self.identity.generation or self._unclean or anew:
            found = read_directory(self.path, (schema, identity))
            stop, mapped = found.counters.committed, bool(self._arrays)
            with _resizing:
                if found.identity.id != self.identity.id or self.stop > counters.load(COMMITTED):
                    raise replaced(self.path)  # meanwhile; or by a repair, while this handle had no mappings
                if is_newest := self.schema is known:
                    as_found = found.counters.unclean_shutdown or (found.sight and found.sight.writer)
                    self.reserved = found.counters.reserved if as_found else counters.load(RESERVED)
                    self.set_keys(found.schema, found.identity, found.files, found.stamps)
            if is_newest:
                self._take_in_doubts(found)
            if mapped and is_newest:
                self.map_all()
        else:
            with _resizing:
                if (is_newest := self.schema is known) and schema.attrs != known.attrs:
                    self.schema = schema
            stop = counters.load(COMMITTED)
            self.set_reserved(counters.load(RESERVED))  # second: space is reserved before rows are committed
        if not is_newest:  # another thread has changed this handle meanwhile
            return self._refresh(anew)
        if self.capacity:
            self.set_rows(*counters.live(self.capacity))
        else:
            self.advance(stop)

    def _take_in_doubts(self, found: Directory) -> None:
        """Warn of rows that may be wrong."""
        was_known, counters, sight = self._unclean is not None, found.counters, found.sight
        self._unclean = counters if counters.unclean_shutdown else None
        if self._unclean and not was_known:
            warn(unclean_shutdown.message(self.path, counters, self.capacity is not None))
        if not (sight and sight.writer and sight.counters) or self.capacity is not None:
            return
        advice = sight.writer.advice_if_unsure(self.path)
        if sight.counters.dirty > APPENDED:
            warn(
                f"{self.path} has writes by {sight.writer} that are not flushed, so any row may be old, or part old "
                f"and part new. Call flush() there, and then refresh() here.{advice}"
            )
        elif advice and sight.counters.committed > counters.committed:  # no flush may ever come
            warn(f"{self.path} has rows by {sight.writer} that are not flushed, and they are left out.{advice}")

    def _check_same(self, counters: State) -> None:
        """The mapping pins the state file's inode, so no other file can have its number."""
        try:
            if status(counters.path).st_ino == counters.inode:
                return
        except OSError as error:
            if error.errno not in GONE:
                raise
        raise replaced(self.path)

    def _is_current(self) -> bool:
        try:
            self._check_same(self.state)
        except FormatError:
            return False
        return True

    def _leaf_gone(self, key: Key) -> FormatError:
        problem = f"leaf {show(key)} was removed, renamed or replaced after this handle was opened"
        return FormatError(problem, place=self.path, advice="Open it again.")

    def _has(self, file: LeafFile, stamp: system.Stamp) -> bool:
        with contextlib.suppress(FormatError), file.open(self.path) as opened:
            return opened.stamp() == stamp
        return False

    def _map_state(self, writable: bool) -> State:
        if not os.path.exists(f"{self.path}/{names.STATE}"):
            raise replaced(self.path)
        found = State(self.path, writable)
        if found.id.hex() != self.identity.id:
            raise replaced(self.path)
        return found

    def _map(self, key: Key, values: bool) -> Array:
        fields, files, stamps, generation = self.schema.fields, self.files, self._stamps, self.identity.generation
        if key not in files:
            raise KeyError(f"{self.path}: {show(key)} was removed or renamed after this view was taken")
        field, leaf = fields[key], files[key]
        file = leaf.values if values and leaf.values else leaf.rows
        rows = self.reserved  # before the file's size is taken: another thread may be making both grow
        try:
            with file.open(self.path, os.O_RDWR if self.read_write else os.O_RDONLY) as opened:
                # The file is open, so if the store at the path is still ours, the file is or was a leaf of it.
                counters = self.state
                self._check_same(counters)
                is_same = opened.stamp() == stamps[file.name]
                if self.shared and not is_same:
                    hosts.look(self.path)  # another host may have changed the keys
                keys_changed = counters.words[GENERATION] != generation
                if keys_changed and not is_same:
                    raise self._leaf_gone(key)
                if keys_changed or not is_same:  # some file systems number a file anew when they have forgotten it
                    file.rows_in_header(opened)
                rows = file.whole_rows(opened.stat.st_size) if values else rows
                file.check_size(opened, rows)
                if (update := self.unfinished_update) and (key, values) in update.patches:
                    apply = functools.partial(update.apply, (key, values), field, self.reserved)
                    memory = map_changed(opened, file.size(rows), lambda own: apply(own[npy.DATA_OFFSET :]))
                else:
                    memory = map_bytes(opened, file.size(rows), self.read_write)
        except FormatError:
            if self._map_state(False).words[GENERATION] != generation and not self._has(file, stamps[file.name]):
                raise self._leaf_gone(key) from None
            raise
        return array_on(memory, field, values, rows if values else rows * self._per_row)
