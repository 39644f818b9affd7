"""An open store: the checks that come before any write, updates, flushing and closing."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import weakref
from collections import abc
from collections.abc import Callable
from typing import Any, TypeVar

from memmapdict import kernels
from memmapdict.batch.ragged import Ragged
from memmapdict.disk import exit_flush, flush, holes, hosts, links, names, state, unclean_shutdown
from memmapdict.disk.directory import read_directory, read_own_schema
from memmapdict.disk.exit_flush import Unflushed, unflushed
from memmapdict.disk.journal import Journal
from memmapdict.disk.shared_store import SharedStore
from memmapdict.disk.state import (
    APPENDED,
    COMMITTED,
    DIRTY,
    GENERATION,
    OVERWRITTEN,
    REPLACED,
    SEALED,
    SYNCING,
    UNDER_WAY,
    UPDATES,
    State,
)
from memmapdict.disk.updates import Gate, Update
from memmapdict.engine.plan import Plan
from memmapdict.engine.storage import Spans, values_per_slot
from memmapdict.errors import FormatError, SchemaError, warn
from memmapdict.kernels.appender import Appender
from memmapdict.kernels.reasons import NeedsLock
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.schema import Schema, StoreIdentity
from memmapdict.schema.keys import Key
from memmapdict.system import lock, mounts
from memmapdict.system.mount_errors import GONE, replaced

T = TypeVar("T")
#: A journal that has grown past this gives its disk space back.
_MOST_JOURNAL_BYTES = 1 << 26


class Store(SharedStore):
    """A directory in our own format."""

    #: The leaves, nodes and counters of the sum tree that new rows get a priority in, if there is one.
    priority_tree: tuple[Array, ...] = ()
    #: The value of UPDATES at which `catch_up` last made this handle's rows whole.
    updates_seen = 0

    def __init__(
        self, path: str, read_write: bool, known: tuple[Schema, StoreIdentity] | None = None, unfinished: bool = False
    ) -> None:
        """`path` is absolute. `known` is its schema, if that was just read. `unfinished` lets a half-built one open."""
        found = read_directory(path, known)
        super().__init__(path, read_write, found)
        self.lock_path = f"{path}/{names.LOCK}"
        #: Its name in `unflushed`. Another store may take its path.
        self._name = found.identity.id + path
        self._prepared = False
        if found.counters.unfinished and not unfinished:
            raise FormatError(f"{path} is not complete: md.build has not finished. Run it again to resume.")
        if read_write and links.is_cached(path):
            raise links.cached_error(path)
        if read_write and not os.access(f"{path}/{names.STATE}", os.W_OK):
            raise PermissionError(f'{path} cannot be written. Open it with mode="r".')
        self._take_in_doubts(found)
        if found.counters.updates >= UNDER_WAY:
            self._catch_up_unless_locked()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._state and self._state.words[GENERATION] != self.identity.generation and self._displaced():
            raise SchemaError(f"{self.path}: another writer changed the keys. Call refresh() before pickling.")
        return _reopen, (self.path, self.read_write, self.identity.id, self.first, self.stop)

    @property
    def writable(self) -> bool:  # type: ignore[override]
        return self.read_write and not self.identity.tied and not (self._state or self.state).words[SEALED]

    @lazy
    def gate(self) -> Gate:
        return Gate(self.path, self.read_write)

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
        if is_guest := self.shared and not self._has_turn():
            mounts.renew_names(self.path)
        self._refresh(anew=is_guest)
        if self.capacity:
            self._catch_up_unless_locked()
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
        try:
            if self.shared:
                return lock.run(self.lock_path, self._in_turn, counters, self._under_lock, (counters, work, arguments))
            return lock.run(self.lock_path, self._under_lock, counters, work, arguments)
        except OSError as error:
            if error.errno in GONE:
                self._check_same(counters)
            if error.errno == errno.ESTALE:
                raise replaced(self.path) from None
            raise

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

    def unmap(self) -> None:
        self._state = self._appender = None
        self.__dict__.pop("_journal", None)
        super().unmap()

    def _flush(self) -> None:
        if self.state.words[SEALED]:
            return
        self._check_turn()
        self.accept_unclean_shutdown()
        self.push_pages()
        flush.flush(self.path, self.state, self.files, self.capacity)
        unflushed.pop(self._name, None)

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
        self.accept_unclean_shutdown()
        if self._holes and not self.sparse and not self._prepared:  # as after `cp --sparse`
            for file in (file for leaf in self.files.values() for file in leaf):
                with file.open(self.path, os.O_RDWR) as opened:
                    holes.fill(opened)
        self._prepared = True

    def _tied(self) -> PermissionError:
        return PermissionError(
            f"{self.path} has tied leaves, so it is read-only. To write, copy it: md.save(new_path, store). "
            'To seal or unseal it, open it with mode="r+".'
        )


def _reopen(path: str, read_write: bool, store_id: str, first: int, stop: int) -> Store:
    store = Store(path, read_write)
    if store.identity.id == store_id and store.stop < stop and store.shared and (writer := hosts.look(path).writer):
        raise hosts.OtherHostError(f"{path} has rows that {writer} has not flushed. Call flush() before pickling.")
    if store.identity.id != store_id or store.stop < stop:
        raise replaced(store.path)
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
