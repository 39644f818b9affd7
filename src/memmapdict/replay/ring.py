"""A buffer's directory, open: the ring of rows, its priorities, and the lock that changes them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from memmapdict import kernels, system
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Column
from memmapdict.disk import links, names
from memmapdict.disk.folder import LocalFolder
from memmapdict.disk.ring import live_ids
from memmapdict.disk.state import CLAIMED, CLEAN, COMMITTED, DIRTY, GENERATION, OVERWRITTEN, REPLACED
from memmapdict.disk.store import Store
from memmapdict.disk.updates import Update
from memmapdict.engine.plan import Plan
from memmapdict.engine.storage import Placed
from memmapdict.kernels.reasons import NeedsLock
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay.arguments import never_had
from memmapdict.replay.files import BUSY, FOLDER, TAILS, Settings, map_arrays
from memmapdict.replay.final_observations import FinalObservations
from memmapdict.replay.priorities import Priorities
from memmapdict.schema import Key
from memmapdict.system import lock
from memmapdict.system.memory_map import MemoryMap

T = TypeVar("T")
_CHECK_SECONDS = 0.5


class Ring:
    """A writer claims ids, which evicts the rows in their slots, fills the slots, and commits the ids."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.store = store = Store(path, os.access(f"{path}/{names.STATE}", os.W_OK) and not links.is_cached(path))
        if store.capacity is None:
            raise FileExistsError(f"{path} is a store, not a buffer. Open it with md.open, or choose another path.")
        self.capacity: int = store.capacity
        self.settings = Settings.read(LocalFolder(path), self.capacity)
        self.arrays = map_arrays(path, self.settings, self.capacity, store.read_write)
        store.map_all()
        self.state = store.state
        self.counters, self.words = self.state.array, self.state.words
        alpha = self.settings.alpha
        self.priorities = None if alpha is None else Priorities(self.arrays, alpha, self.capacity)
        if tree := self.priorities:
            store.priority_tree = tree.leaves, tree.nodes, tree.counters
            store.distrust_tree = tree.begin  # after a power loss, any page of the tree may be an old one
            if store.read_write and store._unclean:
                if store.shared:
                    store.locked(lambda: None)  # taking the turn distrusts the tree, if it is still in doubt by then
                else:
                    tree.begin()
        self.plan = Plan(store, "numpy")
        self._finals: FinalObservations | None = None
        self._next_check = 0.0

    def look_for_fields(self) -> bool:
        """Whether the buffer has a schema, which another process may have given it since it was opened."""
        store = self.store
        if not store.schema.fields and self.state.load(GENERATION) != store.identity.generation:
            store.refreshed()
        if store.schema.fields and not self.plan.seen.fields:
            store.map_all()
            self.plan = self.plan.current()
        return bool(store.schema.fields)

    def final_observations(self) -> FinalObservations:
        """Those of a buffer of episodes, at whatever size they have now."""
        found = self._finals
        if found is None or found.words[TAILS] > found.slots:
            found = self._finals = FinalObservations(self.store, self.arrays["counters"])
            self.store.note_new_files()
        return found

    live = live_ids

    def check_not_replaced(self) -> None:
        """A learner must not go on drawing from a buffer that no actor can reach any more."""
        if self.words[REPLACED] or time.monotonic() > self._next_check:  # `rm -r` sets no word
            self.store.check_current()
            self._next_check = time.monotonic() + _CHECK_SECONDS

    def under_lock(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` while no writer does."""
        store = self.store
        if store.read_write:
            return store.locked(self._mended, work, arguments)
        if links.is_cached(self.path):  # nobody writes it
            return work(*arguments)
        if not os.path.lexists(store.lock_path):  # a copy may lack the empty file, which any writer makes
            result = work(*arguments)
            if not os.path.lexists(store.lock_path):
                return result
        return lock.run(store.lock_path, work, *arguments, shared=True)

    def mend_if_abandoned(self) -> None:
        """Repair the tree if a writer died while changing it. A live writer is not waited for."""
        if self.priorities and self.priorities.words[BUSY] and not lock.is_held(f"{self.path}/{names.LOCK}"):
            self.under_lock(tuple)

    def write(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work`, which changes the ring, under the lock."""
        return self.store.locked(self._write, work, arguments)

    def writable_ids(self) -> tuple[int, int]:
        """Under the lock: the oldest id that is not evicted, and the id of the next row."""
        first = max(self.words[CLAIMED] - self.capacity, 0)
        return first, max(self.words[COMMITTED], first)

    def append(self, columns: Sequence[Any], count: int, priorities: Array | None) -> int:
        """Add checked rows, and return the id of the first."""
        if self.plan.coded:
            columns = self.store.encode(self.plan.keys, columns, count)
        try:
            return self.store.append_at_once(self.plan, columns, count, priorities)
        except NeedsLock:
            pass
        return self.write(self._append, columns, count, priorities)

    def slots(self, start: int, count: int) -> Array:
        """Those of so many ids from `start` on. Of more than the capacity, the later ones repeat them."""
        slot = start % self.capacity
        slots = np.arange(slot, slot + count, dtype=INT64)
        return slots % self.capacity if slot + count > self.capacity else slots

    def fill(self, start: int, count: int, columns: Sequence[Any]) -> Array:
        """Inside `write`: claim ids and write their encoded rows, which `commit` then shows. Returns their slots."""
        slots = self.slots(start, count)
        if self.plan.coded:  # first, as it may fail for want of space
            kept = np.arange(max(count - self.capacity, 0), count)
            columns = [self._placed(key, column, kept) for key, column in zip(self.plan.keys, columns, strict=True)]
        self.store.appender().begin(start, count)
        self.plan.scatter_slots(slots, columns)
        return slots

    def place(self, key: Key, rows: Encoded, kept: Array) -> Array:
        """Under the lock: store the bytes of the `kept` rows, and return the entries of all."""
        if len(rows) in (1, len(kept)):
            return self.store.place(key, rows)
        entries = np.zeros_like(rows.entries)
        entries[kept] = self.store.place(key, rows.take(kept))
        return entries

    def commit(self, start: int, count: int, priorities: Array | None = None) -> None:
        self.store.appender().commit(start, count, priorities)

    def prioritize(self, ids: Array, values: Array) -> None:
        """Give new values in the tree to those of these rows that are still live."""
        try:
            unknown = self.store.ready_appender().prioritize(ids, values, False)
        except NeedsLock:
            self.look_for_fields()
            unknown = self.write(lambda: self.store.appender().prioritize(ids, values, True))
        if unknown is not None:
            raise never_had(self.path, unknown)

    def update(self, ids: Array, columns: Mapping[Key, Column]) -> None:
        """Give checked values of some keys to those of these rows that are still live. Of repeats, the last wins."""
        if self.plan.coded:
            columns = dict(
                zip(columns, self.store.encode(list(columns), list(columns.values()), len(ids)), strict=True)
            )
        self.store.gate.pass_through()
        self.write(self._update, ids, columns)

    def clear(self) -> None:
        """Under the lock, evict every row."""
        if self.priorities:
            self.priorities.begin()
        kernels.store(self.counters, CLAIMED, self.writable_ids()[1] + self.capacity)
        if self.priorities:
            self.priorities.forget_highest()
            self.priorities.repair(*self.live())

    def push(self, *others: Array) -> None:
        """What must come before the store's flush for it to cover our own arrays, and these."""
        for array in (*self.arrays.values(), *(self._finals.mapped() if self._finals else ()), *others):
            if self.store.read_write and (mapping := MemoryMap.of_array(array)):
                system.push_pages(mapping.address, mapping.size)

    def own_path(self, name: str) -> str:
        return f"{self.path}/{FOLDER}/{name}"

    def _append(self, columns: Sequence[Any], count: int, priorities: Array | None) -> int:
        start = self.writable_ids()[1]
        if count:
            self.fill(start, count, columns)
            self.commit(start, count, priorities)
        return start

    def _update(self, ids: Array, columns: Mapping[Key, Column]) -> None:
        first, stop = self.live()
        rows = ids.argsort()
        ids = ids[rows]
        if len(ids) and not 0 <= ids[0] <= ids[-1] < stop:
            raise never_had(self.path, ids[0] if ids[0] < 0 else ids[-1])
        evicted = ids.searchsorted(first)
        ids, rows = ids[evicted:], rows[evicted:]
        if len(ids) and columns:
            if (later := ids[1:] == ids[:-1]).any():
                starts = np.flatnonzero(np.append(True, ~later))
                ids, rows = ids[starts], np.maximum.reduceat(rows, starts)
            if self.plan.coded:
                columns = {key: self._placed(key, column, rows) for key, column in columns.items()}
            self.store.update(Update.of(self.plan.fields, self.capacity, ids, columns, rows))

    def _placed(self, key: Key, column: Any, kept: Array) -> Any:
        return Placed(self.place(key, column, kept)) if type(column) is Encoded else column

    def _write(self, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        held = lock.held_here(self.store.lock_path)
        if held is None or held.appending:
            raise RuntimeError(f"{self.path} cannot be changed in the middle of another change, as by a signal handler")
        try:
            held.appending = True
            self.store.mark(OVERWRITTEN)
            if self.priorities and self.priorities.words[BUSY]:
                self.priorities.repair(*self.live())
            result = work(*arguments)
            if self.words[DIRTY] == CLEAN:  # a signal handler has flushed
                self.store.mark(OVERWRITTEN)
        finally:
            held.appending = False
        if self.plan.seen is not self.store.schema and self.plan.seen.fields:  # the attrs have changed
            self.plan = self.plan.current()
        return result

    def _mended(self, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if self.priorities and self.priorities.words[BUSY] and self.store.writable:
            held = lock.held_here(self.store.lock_path)
            if held and not held.appending:
                self._write(tuple, ())
        return work(*arguments)
