"""A buffer's directory, open: the ring of rows, and the order in which writers change it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from memmapdict import kernels, system
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.disk import names
from memmapdict.disk.exit_flush import unflushed
from memmapdict.disk.ring import live_ids
from memmapdict.disk.state import CLAIMED, CLEAN, COMMITTED, DIRTY, GENERATION, OVERWRITTEN, REPLACED, SEALED, SYNCING
from memmapdict.disk.store import Store
from memmapdict.engine.copier import Copier
from memmapdict.kernels.shortcut import Shortcut
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay.files import BUSY, FOLDER, TAILS, Settings, map_arrays
from memmapdict.replay.final_observations import FinalObservations
from memmapdict.replay.priorities import Priorities
from memmapdict.schema.dtypes import PLAIN
from memmapdict.schema.keys import nest
from memmapdict.system import lock
from memmapdict.system.memory_map import MemoryMap

T = TypeVar("T")
_CHECK_SECONDS = 0.5


class Ring:
    """A writer claims ids, which evicts the rows in their slots, fills the slots, and commits the ids."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.store = store = Store(path, os.access(f"{path}/{names.STATE}", os.W_OK))
        if store.capacity is None:
            raise FileExistsError(f"{path} is a store, not a buffer. Open it with md.open, or choose another path.")
        self.capacity: int = store.capacity
        self.settings = Settings.read(path)
        self.arrays = map_arrays(path, self.settings, self.capacity, store.read_write)
        store.map_all()
        self.state = store.state
        self.counters, self._words = self.state.array, self.state.words
        alpha = self.settings.alpha
        self.priorities = None if alpha is None else Priorities(self.arrays, alpha, self.capacity)
        if self.priorities and store.read_write and store._unclean:
            self.priorities.begin()  # after a power loss, any page of the tree may be an old one
        self.copier = Copier(store, tuple(store.schema.fields))
        self._shortcut: Shortcut | None = None
        self._finals: FinalObservations | None = None
        self._next_check = 0.0

    @property
    def shortcut(self) -> Shortcut | None:
        """There is one once a write has gone the general way since this process last flushed."""
        return self._shortcut if self.path in unflushed else None

    def look_for_fields(self) -> bool:
        """Whether the buffer has a schema, which another process may have given it since it was opened."""
        store = self.store
        if not store.schema.fields and self.state.load(GENERATION) != store.identity.generation:
            store.refreshed()
        if store.schema.fields and not self.copier.keys:
            store.map_all()
            self.copier = Copier(store, tuple(store.schema.fields))
        return bool(store.schema.fields)

    def final_observations(self) -> FinalObservations:
        """Those of a buffer of episodes, at whatever size they have now."""
        found = self._finals
        if found is None or found.words[TAILS] > found.slots:
            found = self._finals = FinalObservations(self.store, self.arrays["counters"])
        return found

    live = live_ids

    def check_not_replaced(self) -> None:
        """A learner must not go on drawing from a buffer that no actor can reach any more."""
        if self._words[REPLACED] or time.monotonic() > self._next_check:  # `rm -r` sets no word
            self.store.check_current()
            self._next_check = time.monotonic() + _CHECK_SECONDS

    def under_lock(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` while no writer does."""
        store = self.store
        if store.read_write:
            return store.locked(self._mended, work, arguments)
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
        first = max(self._words[CLAIMED] - self.capacity, 0)
        return first, max(self._words[COMMITTED], first)

    def next_id(self) -> int:
        return max(self._words[COMMITTED], self._words[CLAIMED] - self.capacity)

    def append(self, columns: Sequence[Column], count: int, values: Array | None) -> int:
        """Add rows, under the lock, and return the id of the first."""
        start = self.next_id()
        if count:
            self.fill(start, count, columns, values)
            self.commit(start + count)
        return start

    def fill(self, start: int, count: int, columns: Sequence[Column], values: Array | None) -> Array:
        """Claim ids and write their rows. Returns the slots, which of too many rows are those of the last ones."""
        capacity, stop = self.capacity, start + count
        if count > capacity:
            kept = np.arange(count - capacity, count)
            columns = [
                take(column, field.shape, count, kept)
                for column, field in zip(columns, self.copier.fields, strict=True)
            ]
            start, count, values = stop - capacity, capacity, None if values is None else values[kept]
        slot = start % capacity
        slots = np.arange(slot, slot + count, dtype=INT64)
        if slot + count > capacity:
            slots %= capacity
        if self.priorities:
            self.priorities.begin()
        if stop > self._words[CLAIMED]:
            kernels.store(self.counters, CLAIMED, stop)
        self.copier.scatter_places(slots, columns)
        if self.priorities:
            self.priorities.set(slots, values)
        return slots

    def commit(self, stop: int) -> None:
        kernels.store(self.counters, COMMITTED, stop)
        if self.priorities:
            self.priorities.end()

    def reprioritize(self, priorities: Priorities, ids: Array, values: Array) -> None:
        """Under the lock, give new values to those of these rows that are still live."""
        first, stop = self.live()
        low, high = ids.min(), ids.max()
        if low < 0 or high >= stop:
            raise IndexError(f"{self.path} has never had a row with the id {low if low < 0 else high}")
        if low < first:
            ids, values = ids[ids >= first], values[ids >= first]
        priorities.begin()
        priorities.set(ids % self.capacity, values)
        priorities.end()

    def clear(self) -> None:
        """Under the lock, evict every row."""
        if self.priorities:
            self.priorities.begin()
        kernels.store(self.counters, CLAIMED, self.next_id() + self.capacity)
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
            if self._words[DIRTY] == CLEAN:  # a signal handler has flushed
                self.store.mark(OVERWRITTEN)
        finally:
            held.appending = False
        if self._shortcut is None and self.copier.keys:
            self._shortcut = self._make_shortcut()
        return result

    def _mended(self, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if self.priorities and self.priorities.words[BUSY] and self.store.writable:
            held = lock.held_here(self.store.lock_path)
            if held and not held.appending:
                self._write(tuple, ())
        return work(*arguments)

    def _make_shortcut(self) -> Shortcut:
        store, tree = self.store, self.priorities
        fields = dict(zip(self.copier.keys, self.copier.fields, strict=True))
        if self.settings.envs is not None or any(field.varying_dims for field in fields.values()):
            fields = {}
        return kernels.Shortcut(
            os.fsencode(store.lock_path),
            os.fsencode(self.state.path),
            self.state.inode,
            self.counters,
            COMMITTED,
            CLAIMED,
            ((DIRTY, OVERWRITTEN), (SEALED, 0), (SYNCING, 0), (REPLACED, 0), (GENERATION, store.identity.generation)),
            self.capacity,
            tuple(
                (store.array(key), field.numpy, field.numpy.kind.encode() if field.dtype in PLAIN else b"V")
                for key, field in fields.items()
            ),
            nest(((key, at) for at, key in enumerate(fields)), store.schema.groups),
            (tree.leaves, tree.nodes, tree.counters) if tree else (),
            np.ndarray,
            np.generic,
        )


def take(column: Column, row_shape: tuple[Any, ...], count: int, chosen: Array) -> Column:
    """Some rows of an encoded column, which holds `count` rows or the one that they all get."""
    if isinstance(column, Ragged):
        return column.take(chosen if len(column) == count else np.zeros_like(chosen))
    return np.broadcast_to(column, (count, *row_shape))[chosen]
