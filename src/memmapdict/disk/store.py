"""An open store: its mappings and counters, and the checks that come before any write."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
import threading
import weakref
from collections import abc
from collections.abc import Callable
from typing import Any, TypeVar

from memmapdict import kernels, system
from memmapdict.batch.ragged import Ragged
from memmapdict.disk import exit_flush, flush, holes, hosts, links, names, npy, state, unclean_shutdown
from memmapdict.disk.buffer_arrays import episode_ids
from memmapdict.disk.coded_table import CodedTable
from memmapdict.disk.directory import Directory, read_directory, read_own_schema
from memmapdict.disk.exit_flush import Unflushed, unflushed
from memmapdict.disk.journal import Journal
from memmapdict.disk.leaves import LeafFile, LeafFiles, array_on
from memmapdict.disk.state import (
    APPENDED,
    COMMITTED,
    DIRTY,
    GENERATION,
    OVERWRITTEN,
    REPLACED,
    RESERVED,
    SEALED,
    SYNCING,
    UNDER_WAY,
    UPDATES,
    State,
)
from memmapdict.disk.updates import Gate, Update
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Table
from memmapdict.engine.storage import Spans, values_per_slot
from memmapdict.errors import FormatError, SchemaError, warn
from memmapdict.kernels.appender import Appender
from memmapdict.kernels.reasons import NeedsLock
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.schema import Schema, StoreIdentity
from memmapdict.schema.keys import Key, show
from memmapdict.system import lock, mounts
from memmapdict.system.files import status
from memmapdict.system.memory_map import address_of, map_bytes, map_changed
from memmapdict.system.mount_errors import GONE

T = TypeVar("T")
#: A journal that has grown past this gives its disk space back.
_MOST_JOURNAL_BYTES = 1 << 26
#: Held for the moment in which a handle's sizes or keys change, so that a thread that refreshes cannot set them back.
_resizing = threading.RLock()


def _unlock_in_child() -> None:
    global _resizing
    _resizing = threading.RLock()


system.after_fork(_unlock_in_child)


class Store(CodedTable):
    """A directory in our own format. In a ring, a row's number is its id, and its slot is that modulo the capacity."""

    #: The leaves, nodes and counters of the sum tree that new rows get a priority in, if there is one.
    priority_tree: tuple[Array, ...] = ()
    #: Has that tree rebuilt before it is used again.
    distrust_tree: Callable[[], None] | None = None
    _appender: Appender | None = None
    #: Where hosts share the store: this handle's share in its host's turn, and whether that outlasts the lock.
    _turn: hosts.Turn | None = None
    _keeps_turn = False
    #: The value of UPDATES at which `catch_up` last made this handle's rows whole.
    updates_seen = 0
    #: In a handle that cannot write: the update that a killed writer left unfinished. It is laid over the mappings.
    unfinished_update: Update | None = None

    def __init__(
        self, path: str, read_write: bool, known: tuple[Schema, StoreIdentity] | None = None, unfinished: bool = False
    ) -> None:
        """`path` is absolute. `known` is its schema, if that was just read. `unfinished` lets a half-built one open."""
        super().__init__(path)
        self.read_write = read_write
        self.lock_path = f"{path}/{names.LOCK}"
        self._state: State | None = None
        self._prepared = False
        found = read_directory(path, known)
        self.schema, self.identity, self.files, self._holes = found.schema, found.identity, found.files, found.holes
        self._stamps = found.stamps
        #: Its name in `unflushed`. Another store may take its path.
        self._name = found.identity.id + path
        self.capacity, self.sparse = found.identity.capacity, found.identity.sparse
        self.rows_are_slots, self.evicts_rows = self.capacity is None, self.capacity is not None
        #: The batch dims after the first; None if there is not even a first.
        self.inner = found.schema.batch_size[1:] if found.schema.batch_size else None
        self._per_row = math.prod(self.inner or ())
        counters = found.counters
        #: Whether other hosts may have this directory too.
        self.shared = found.sight is not None
        self._unclean: state.Snapshot | None = None
        self.reserved = counters.reserved
        self.set_rows(max(counters.claimed - self.capacity, 0) if self.capacity else 0, counters.committed)
        if counters.unfinished and not unfinished:
            raise FormatError(f"{path} is not complete: md.build has not finished. Run it again to resume.")
        if read_write and links.is_cached(path):
            raise links.cached_error(path)
        if read_write and not os.access(f"{path}/{names.STATE}", os.W_OK):
            raise PermissionError(f'{path} cannot be written. Open it with mode="r".')
        self._take_in_doubts(found)
        if counters.updates >= UNDER_WAY:
            self._catch_up_unless_locked()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._state and self._state.words[GENERATION] != self.identity.generation and self._displaced():
            raise SchemaError(f"{self.path}: another writer changed the keys. Call refresh() before pickling.")
        return _reopen, (self.path, self.read_write, self.identity.id, self.first, self.stop)

    @property
    def slots(self) -> int:  # type: ignore[override]
        return self.reserved * self._per_row

    @property
    def writable(self) -> bool:  # type: ignore[override]
        return self.read_write and not self.identity.tied and not (self._state or self.state).words[SEALED]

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

    @lazy
    def gate(self) -> Gate:
        return Gate(self.path, self.read_write)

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
        self.note_new_files()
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

    def refresh_values(self, key: Key) -> Array:
        if self.shared and not self._has_turn() and (values := self.files[key].values):
            with contextlib.suppress(FileNotFoundError):  # mapping it says why
                mounts.renew(f"{self.path}/{values.name}")
        return super().refresh_values(key)

    def remap(self) -> None:
        """Map anew what was mapped, after a change of size or keys."""
        mapped, self._arrays = list(self._arrays), {}
        self.invalidate_plans()
        for key, values in mapped:
            if key in self.files and (not values or self.files[key].values):
                self._mapped(key, values)

    def slots_of(self, key: Key, numbers: Array) -> Array:
        if self.capacity is None:
            return numbers
        if self.shared:
            self.version_elsewhere()
        if numbers.size and numbers.min() < self.state.load(state.CLAIMED) - self.capacity:
            raise IndexError(
                f"{self.path}: these rows of the ring were overwritten after it was opened. "
                "Call refresh(), or read a snapshot while writers go on."
            )
        return numbers % self.capacity

    def refreshed(self) -> Store:
        counters, known, is_guest = self.state, self.schema, self.shared and not self._has_turn()
        if is_guest:
            mounts.renew_names(self.path)
        self._check_same(counters)
        schema, identity = read_own_schema(self.path)
        if identity.id != self.identity.id:
            raise self._replaced()
        if identity.generation != self.identity.generation or self._unclean or is_guest:
            found = read_directory(self.path, (schema, identity))
            stop, mapped = found.counters.committed, bool(self._arrays)
            with _resizing:
                if found.identity.id != self.identity.id or self.stop > counters.load(COMMITTED):
                    raise self._replaced()  # meanwhile; or by a repair, while this handle had no mappings
                if is_newest := self.schema is known:
                    if found.counters.unclean_shutdown:
                        self.reserved = found.counters.reserved
                    else:
                        self.reserved = counters.load(RESERVED)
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
            return self.refreshed()
        if self.capacity:
            self.set_rows(*counters.live(self.capacity))
            self._catch_up_unless_locked()
        else:
            self.advance(stop)
        return self

    def locked(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` under the writers' lock, unless the store was replaced or its keys have changed."""
        if not self.read_write:
            if self.capacity and (links.is_cached(self.path) or not os.access(f"{self.path}/{names.STATE}", os.W_OK)):
                raise PermissionError(f"{self.path} cannot be written. Write to a copy, from the buffer's snapshot().")
            if self.identity.tied:
                raise self._tied()
            raise PermissionError(f'{self.path} is open read-only. Open it with mode="r+" to write.')
        counters = self._state or self.state
        under_lock = self._in_turn if self.shared else self._under_lock
        try:
            return lock.run(self.lock_path, under_lock, counters, work, arguments)
        except OSError as error:
            if error.errno in GONE:
                self._check_same(counters)
            if error.errno == errno.ESTALE:
                raise self._replaced() from None
            raise

    def keep_turn(self) -> None:
        """Under the lock: keep other hosts from writing until this handle is closed, and not only for now."""
        if self._turn and not self._keeps_turn:
            self._turn.outlast(*self._arrays.copy().values())
            self._keeps_turn = True
            exit_flush.arm()

    def note_new_files(self) -> None:
        if self._turn and self._turn.lasts:
            self._turn.open_files()

    def version_elsewhere(self) -> bytes:
        """Of a ring that hosts share: catch up, and return what changes when another host writes. Raises if one is."""
        if self._has_turn():
            return b""
        sight = hosts.look(self.path)
        if not self._is_current():  # nobody can write to it any more
            return b""
        if sight.writer:
            raise hosts.OtherHostError(
                f"{self.path} is being written by {sight.writer}, so its rows cannot be read here. Close the buffer "
                "there first, or read a snapshot() of it."
            )
        if sight.counters is None and self.read_write and self.state.words[DIRTY]:
            with contextlib.suppress(SchemaError, hosts.OtherHostError):
                self.locked(self.keep_turn)  # a learner beside its actors, who then need not ask the server
        elif sight.counters and sight.counters.unclean_shutdown and not self._unclean:
            self._take_in_doubts(read_directory(self.path))
        return sight.version

    def mark(self, level: int) -> None:
        """Refuse a write to a sealed store, and mark any other dirty. The lock must be held."""
        counters = self._state or self.state
        words = counters.words
        is_ready = self._prepared and self._name in unflushed and (self._keeps_turn or not self.shared)
        if words[DIRTY] < level or words[SEALED] or words[SYNCING] or not is_ready:
            self.check_unsealed()
            self.keep_turn()
            self._prepare()
            counters.mark(level)
            flush_at_exit(self)

    def accept_unclean_shutdown(self) -> None:
        """Keep the rows that were found after a power loss, unless another writer has. The lock must be held."""
        if self._unclean and state.read(self.path).unclean_shutdown:
            unclean_shutdown.accept(self.path, self.state, self.files, self._unclean)
            self.state.mark(self._unclean.dirty)
        self._unclean = None

    def check_unsealed(self) -> None:
        if self.identity.tied:
            raise self._tied()
        if self.state.words[SEALED]:
            raise PermissionError(f"{self.path} is sealed. Call unseal() to write to it.")

    def check_current(self) -> None:
        """Raise if the path no longer leads to the store that was opened."""
        if self.shared and self.capacity and not self._has_turn():
            hosts.look(self.path)  # whoever asks is about to read the counters
        self._check_same(self.state)

    def before_write(self) -> None:
        words = (self._state or self.state).words
        if (
            words[DIRTY] != OVERWRITTEN
            or words[SEALED]
            or words[SYNCING]
            or words[REPLACED]
            or words[GENERATION] != self.identity.generation
            or not self._prepared
            or self._name not in unflushed
            or (self.shared and not self._has_turn())
        ):
            self.locked(self.mark, OVERWRITTEN)

    def reserve(self, key: Key, slots: Array) -> None:
        if self.sparse and len(slots):
            leaf = self.array(key)
            holes.claim(leaf, slots * leaf.strides[0], (slots + 1) * leaf.strides[0])

    def write_values(self, key: Key, slots: Array, rows: Ragged) -> Array:
        if self.capacity is None:
            return self.locked(self.files[key].append_values, self.path, rows)
        storage, values = Spans(self.schema.fields[key]), self.values(key)
        rows.check_fits(storage.field, key)
        if self.sparse:
            starts = slots * values_per_slot(storage.field)
            holes.claim(values, starts * values.itemsize, (starts + rows.counts()) * values.itemsize)
        return storage.write_in_slots(values, slots, rows)

    def name_row(self, slot: int) -> str:
        if self.capacity is None:
            return f"row {slot // self._per_row}"
        newest = max(self.state.load(COMMITTED), self.capacity) - 1
        return f"row id {newest - (newest - slot) % self.capacity}"

    def update(self, update: Update) -> None:
        """Change rows of a ring, all or nothing. The lock must be held, and the store marked."""
        counters = self.state
        number = (counters.words[UPDATES] + 1) % UNDER_WAY
        size = update.write(self._journal, self.schema.fields, number)
        counters.store(UPDATES, number + UNDER_WAY)
        self._finish(update, number)
        if size > _MOST_JOURNAL_BYTES:
            self._journal.empty()

    def catch_up(self) -> None:
        """Make the rows whole, if an update was cut short. One that is still under way is to be waited for first."""
        word = self.state.load(UPDATES)
        if word >= UNDER_WAY and self.read_write:
            return self.locked(self.catch_up)
        if word != self.updates_seen:
            update = self._journaled(word) if word >= UNDER_WAY else None
            if update or self.unfinished_update:
                self.unfinished_update = update
                self.remap()
            self.updates_seen = word

    def appender(self) -> Appender:
        """What begins and commits new rows. The lock must be held, and the store marked."""
        if self._appender is None:
            counters, generation = self.state, self.identity.generation
            dirty = (DIRTY, OVERWRITTEN if self.capacity else APPENDED, OVERWRITTEN)
            unset = [(word, 0, 0) for word in (SEALED, SYNCING, REPLACED)]
            self._appender = kernels.Appender(
                os.fsencode(self.lock_path),
                os.fsencode(counters.path),
                counters.inode,
                counters.array,
                COMMITTED,
                state.CLAIMED,
                (dirty, *unset, (GENERATION, generation, generation), (UPDATES, 0, UNDER_WAY - 1)),
                self.capacity or 0,
                self._per_row,
                self.priority_tree,
            )
        return self._appender

    def ready_appender(self) -> Appender:
        """The appender, for calls that take the lock themselves. After a flush, a write must be `locked` first."""
        if self._appender is None or self.sparse or self._name not in unflushed:
            raise NeedsLock
        if self.shared and not self._has_turn():
            raise NeedsLock
        return self._appender

    def append_at_once(
        self, plan: Plan, columns: abc.Sequence[Any], count: int, priorities: Array | None = None, steps: Any = None
    ) -> int:
        """Add checked rows in one native call, and return the first id. Raises `NeedsLock` having done nothing."""
        appender = self.ready_appender()  # first: it refuses if the keys change from here on
        addresses = (row_map := plan.row_map) and row_map.addresses
        if not addresses or plan.seen is not self.schema:
            raise NeedsLock
        packed: Any = ()
        if self._heaps:
            columns, packed = self._for_appender(plan.keys, columns)
        return appender.append(addresses.table, columns, count, priorities, steps, packed)

    def flush(self) -> None:
        if self.read_write:
            self.locked(self._flush)

    def close(self) -> None:
        """A handle that has missed a change of keys still flushes, and so does one whose directory was renamed."""
        if self.read_write and self._is_current():
            had_turn = self._has_turn()
            while self._prepared or not flush.is_flushed(self.state):
                try:
                    self.flush()
                    break
                except SchemaError:
                    self.refreshed()
                except hosts.OtherHostError:
                    if had_turn:
                        raise
                    break  # what is not flushed is that host's
        elif self._prepared and not (self._state and self._state.words[REPLACED]):  # that has refused all writes
            self._end_turn()
            unflushed.pop(self._name, None)
            if not ((path := self.whereabouts()) and _flush_by_path(self.identity.id, path)):
                warn(f"{self.path} was removed while it was open for writing, and what was written went with it")
            self._prepared = False
        self._end_turn()
        self.unmap()

    def whereabouts(self) -> str | None:
        """Where the directory is now, which its mapped state tells."""
        file = self._state and system.file_at(address_of(self._state.array))
        return os.path.dirname(file.path) if file else None

    def unmap(self) -> None:
        self._state = self._appender = None
        self.__dict__.pop("_journal", None)
        super().unmap()

    def map_all(self) -> None:
        self.state  # noqa: B018  # mapped now, so that a replaced store can be told from this one
        super().map_all()

    def _flush(self) -> None:
        if self.state.words[SEALED]:
            return
        if self._turn and not self._turn.is_in_place():
            self._end_turn()
            raise hosts.OtherHostError(
                f"{self.path}/{names.WRITER} was removed while this host was writing, so another may have written "
                "too, and the rows of either may be lost. Check the store, and open it again."
            )
        self.accept_unclean_shutdown()
        self.push_pages()
        flush.flush(self.path, self.state, self.files, self.capacity)
        unflushed.pop(self._name, None)

    def _has_turn(self) -> bool:
        return self._turn is not None and self._turn.lasts

    def _in_turn(self, counters: State, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        """Once the turn is this host's, what the last one wrote is as if another process here had."""
        if self._has_turn():
            return self._under_lock(counters, work, arguments)
        for folder in (os.path.dirname(self.path), self.path):
            mounts.renew_names(folder)
        self._check_same(counters)
        try:
            self._keeps_turn, self._turn = False, hosts.Turn(self.path)
            if self._unclean or state.read(self.path).unclean_shutdown:
                found = read_directory(self.path)
                if self.stop > found.counters.committed:
                    raise self._replaced()
                self.reserved = min(self.reserved, found.counters.reserved)
                self._take_in_doubts(found)
                if self._unclean and self.distrust_tree:
                    self.distrust_tree()
            return self._under_lock(counters, work, arguments)
        finally:
            if not self._keeps_turn:
                self._end_turn()

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn:
            turn.close()

    def _take_in_doubts(self, found: Directory) -> None:
        """Warn of rows that may be wrong."""
        was_known, counters, sight = self._unclean is not None, found.counters, found.sight
        self._unclean = counters if counters.unclean_shutdown else None
        if self._unclean and not was_known:
            warn(unclean_shutdown.message(self.path, counters, self.capacity is not None))
        if sight and sight.writer and sight.counters and sight.counters.dirty > APPENDED and self.capacity is None:
            warn(
                f"{self.path} has writes by {sight.writer} that are not flushed, so any row may be old, or part old "
                "and part new. Call flush() there, and then refresh() here."
            )

    def _under_lock(self, counters: State, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._check_same(counters)
        if counters.words[GENERATION] != self.identity.generation:
            if read_own_schema(self.path)[1].generation != self.identity.generation:
                raise SchemaError(f"{self.path}: another writer changed the keys. Call refresh(), then write again.")
            counters.store(GENERATION, self.identity.generation)  # that writer died before it published its change
        if counters.words[REPLACED]:
            counters.store(REPLACED, 0)  # by a writer that died before it replaced the store
        if (word := counters.words[UPDATES]) >= UNDER_WAY:  # its writer died, or was interrupted
            self._finish(self._journaled(word), word % UNDER_WAY)
        return work(*arguments)

    @lazy
    def _journal(self) -> Journal:
        return Journal(self.path, names.JOURNAL)

    def _journaled(self, word: int) -> Update | None:
        """The update that is under way by this value of UPDATES, unless it is lost."""
        if self.capacity is None:  # the word means nothing here
            return None
        live = range(*self.state.live(self.capacity))
        try:
            update = Update.read(self._journal, self.schema.fields, word - UNDER_WAY, live)
        except FormatError as error:
            if self.state.load(UPDATES) == word:
                warn(f"{error.problem}, so an update that was cut short may have left rows part old and part new")
            return None
        return update if self.state.load(UPDATES) == word else None  # with no lock, the next may have been begun

    def _finish(self, update: Update | None, number: int) -> None:
        if update:
            for name in update.patches:
                update.apply(name, self.schema.fields[name[0]], self.reserved, self._mapped(*name))
        self.state.store(UPDATES, number)

    def _catch_up_unless_locked(self) -> None:
        """Whoever has the lock finishes the update, so opening waits for nobody."""
        if self.state.load(UPDATES) < UNDER_WAY or not lock.is_held(self.lock_path):
            with contextlib.suppress(hosts.OtherHostError):
                self.catch_up()

    def _prepare(self) -> None:
        """Before this handle's first write: make the files safe to write through a mapping."""
        if self._prepared:
            return
        self.accept_unclean_shutdown()
        if self._holes and not self.sparse:  # as after `cp --sparse`
            for file in (file for leaf in self.files.values() for file in leaf):
                with file.open(self.path, os.O_RDWR) as opened:
                    holes.fill(opened)
        self._prepared = True

    def _check_same(self, counters: State) -> None:
        """The mapping pins the state file's inode, so no other file can have its number."""
        try:
            if status(counters.path).st_ino == counters.inode:
                return
        except OSError as error:
            if error.errno not in GONE:
                raise
        raise self._replaced()

    def _is_current(self) -> bool:
        try:
            self._check_same(self.state)
        except FormatError:
            return False
        return True

    def _replaced(self) -> FormatError:
        return FormatError(f"{self.path} was replaced, moved or removed after it was opened. Open it again.")

    def _tied(self) -> PermissionError:
        return PermissionError(
            f"{self.path} has tied leaves, so it is read-only. To write, copy it: md.save(new_path, store). "
            'To seal or unseal it, open it with mode="r+".'
        )

    def _leaf_gone(self, key: Key) -> FormatError:
        problem = f"leaf {show(key)} was removed, renamed or replaced after this handle was opened"
        return FormatError(problem, place=self.path, advice="Open it again.")

    def _has(self, file: LeafFile, stamp: system.Stamp) -> bool:
        with contextlib.suppress(FormatError), file.open(self.path) as opened:
            return opened.stamp() == stamp
        return False

    def _map_state(self, writable: bool) -> State:
        if not os.path.exists(f"{self.path}/{names.STATE}"):
            raise self._replaced()
        found = State(self.path, writable)
        if found.id.hex() != self.identity.id:
            raise self._replaced()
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
                    hosts.look(self.path)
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
        if self._turn:
            self._turn.outlast(memory)
        return array_on(memory, field, values, rows if values else rows * self._per_row)


def _reopen(path: str, read_write: bool, store_id: str, first: int, stop: int) -> Store:
    store = Store(path, read_write)
    if store.identity.id == store_id and store.stop < stop and store.shared and (writer := hosts.look(path).writer):
        raise hosts.OtherHostError(f"{path} has rows that {writer} has not flushed. Call flush() before pickling.")
    if store.identity.id != store_id or store.stop < stop:
        raise store._replaced()
    store.set_rows(first, stop)
    return store


def flush_at_exit(store: Store) -> None:
    reference = weakref.ref(store)

    def whereabouts() -> str | None:
        alive = reference()
        return alive.whereabouts() if alive and not alive._is_current() else None

    flush_there = functools.partial(_flush_by_path, store.identity.id)
    inode = os.stat(store.path).st_ino
    exit_flush.register(store._name, Unflushed(store.path, inode, whereabouts, flush_there))


def _flush_by_path(store_id: str, path: str) -> bool:
    """False if that store is not there."""
    if not os.path.exists(f"{path}/{names.STATE}") or (counters := state.read(path)).id.hex() != store_id:
        return False
    if not counters.unclean_shutdown:
        store = Store(path, True, unfinished=True)
        store._prepared = True  # so that closing flushes
        store.close()
    return True
