"""Copying a buffer while writers go on.

Rows are copied with no lock, and then those that were added meanwhile, which covers every slot that was reused.
Only the last few rows, the buffer's own files and the flags of episodes are copied under the lock.

An update may be of any row, so updates wait at the `Gate`. For one that had just passed, the copy starts again.

The bytes of rows that lie in a heap are laid end to end in the copy, so it has none of the heap's free space.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np

from memmapdict import kernels, system
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS
from memmapdict.compression.rows import BYTES, START
from memmapdict.disk import names, npy, state
from memmapdict.disk.creation import create_store
from memmapdict.disk.flush import publish_length, sync_own_folders
from memmapdict.engine.row_map import check_entries
from memmapdict.engine.storage import HEAP_START
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels.types import Array
from memmapdict.replay.files import FOLDER
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import TRUNCATED
from memmapdict.schema import Key
from memmapdict.system.paths import is_within

_MOST_PASSES = 6
_FEW_BYTES = 1 << 22


def snapshot(ring: Ring, target: str, overwrite: bool, under_lock: Callable[..., Any] | None = None) -> None:
    """`under_lock` takes the place of the ring's own."""
    if is_within(os.path.realpath(target), os.path.realpath(ring.path)):
        raise ValueError(f"a snapshot of {ring.path} cannot lie at or in that path")
    arguments = ring, target, overwrite, under_lock or ring.under_lock
    try:
        ring.store.gate.shut(_copy, *arguments)
    except SchemaError:  # the buffer's first write came meanwhile
        ring.store.gate.shut(_copy, *arguments)


class _HeapCopy:
    """One leaf whose values are a heap."""

    def __init__(self, ring: Ring, key: Key, directory: str) -> None:
        self._ring, self._key, self._directory, self._files = ring, key, directory, ring.store.files[key]
        self._values = self._files.values or self._files.rows
        self._size, self._rows = HEAP_START, 0

    @property
    def row_bytes(self) -> int:
        """The mean size of the rows so far."""
        return self._size // max(self._rows, 1)

    def copy(self, start: int, stop: int) -> None:
        """The rows of these ids, whose slots are one run. Any that is evicted meanwhile may come out as anything."""
        ring, key = self._ring, self._key
        for first in range(start, stop, BLOCK_ROWS):
            slots = ring.slots(first, min(BLOCK_ROWS, stop - first))
            entries = ring.store.array(key)[slots]
            entries[: max(ring.state.load(state.CLAIMED) - ring.capacity - first, 0)] = 0  # they may be torn
            values = check_entries(ring.store, key, slots, entries)
            blocks = entries[:, BYTES].cumsum() // BLOCK_BYTES
            for part in np.split(entries, np.flatnonzero(np.diff(blocks)) + 1):
                part[:, START] = self._append(values, part[:, START].copy(), part[:, BYTES].copy())
            self._write_entries(int(slots[0]), entries)

    def finish(self, evicted: list[range]) -> None:
        """Under the lock. The slots of these runs of ids are left empty."""
        store, width = self._ring.store, self._files.rows.shape
        for ids in evicted:
            for first in range(ids.start, ids.stop, BLOCK_ROWS):
                zeros = np.zeros((min(BLOCK_ROWS, ids.stop - first), *width), np.int64)
                self._write_entries(first % self._ring.capacity, zeros)
        with self._values.open(self._directory, os.O_RDWR) as file:
            file.trim(self._values.size(self._size))
            system.write(file, self._values.header(self._size), 0)
        if dictionary := self._files.dictionary:
            shutil.copyfile(f"{store.path}/{dictionary.name}", f"{self._directory}/{dictionary.name}")

    def _append(self, values: Array, starts: Array, counts: Array) -> Array:
        data, places = np.empty(counts.sum(), np.uint8), counts.cumsum() - counts
        kernels.copy_spans(values, starts, counts, data, places)
        with self._values.open(self._directory, os.O_WRONLY) as file:
            system.write(file, data, npy.DATA_OFFSET + self._size)
        places += self._size
        self._size, self._rows = self._size + len(data), self._rows + len(counts)
        return places

    def _write_entries(self, slot: int, entries: Array) -> None:
        with self._files.rows.open(self._directory, os.O_WRONLY) as file:
            system.write(file, entries.reshape(-1).view(np.uint8), npy.DATA_OFFSET + slot * self._files.rows.row_bytes)


def _runs(start: int, stop: int, capacity: int) -> list[range]:
    """At most `capacity` ids, cut where their slots wrap."""
    wrap = min((start // capacity + 1) * capacity, stop)
    return [range(start, wrap), range(wrap, stop)]


def _copy(ring: Ring, target: str, overwrite: bool, under_lock: Callable[..., Any]) -> None:
    store = ring.store.refreshed()
    ring.look_for_fields()
    schema, files = store.schema, store.files
    plain = {key: leaf for key, leaf in files.items() if not leaf.coded}
    heaps: list[_HeapCopy] = []

    def arrays() -> dict[str, Array]:
        rows = {leaf.rows.name: store.array(key) for key, leaf in plain.items()}
        return rows | {leaf.values.name: store.values(key) for key, leaf in plain.items() if leaf.values}

    row_bytes = {name: array.nbytes // ring.capacity for name, array in arrays().items()}

    def copy_rows(directory: str, done: int) -> tuple[int, int]:
        first, stop = ring.live()
        for ids in _runs(max(first, done), stop, ring.capacity):
            slot = ids.start % ring.capacity
            for name, array in arrays().items():
                data, size = array.reshape(-1).view("u1"), row_bytes[name]
                with system.File(f"{directory}/{name}", os.O_WRONLY) as file:
                    system.write(file, data[slot * size :][: len(ids) * size], npy.DATA_OFFSET + slot * size)
            for heap in heaps:
                heap.copy(ids.start, ids.stop)
        return first, stop

    def copy_rest(directory: str, done: int, updates: int) -> tuple[int, int] | None:
        if ring.state.load(state.UPDATES) != updates:
            return None
        # Not `copytree`, whose copy of a read-only folder is read-only.
        for folder, _, found in os.walk(f"{ring.path}/{FOLDER}", onerror=_fail, followlinks=True):
            os.makedirs(copy := directory + folder.removeprefix(ring.path), exist_ok=True)
            for name in found:
                if not f"{folder}/{name}".startswith((ring.own_path("writer-"), f"{ring.path}/{names.JOURNAL}")):
                    shutil.copyfile(f"{folder}/{name}", f"{copy}/{name}")
        if ring.settings.envs is not None and files:  # an episode may have been cut short at a step that was copied
            with system.File(f"{directory}/{files[TRUNCATED].rows.name}", os.O_WRONLY) as file:
                system.write(file, store.array(TRUNCATED).reshape(-1).view("u1"), npy.DATA_OFFSET)
        first, stop = copy_rows(directory, done)
        for heap in heaps:
            heap.finish(_runs(max(stop - ring.capacity, 0), first, ring.capacity))
        return first, stop

    def caught_up() -> int:
        store.catch_up()
        return ring.state.load(state.UPDATES)

    def copy_all(directory: str) -> tuple[int, int] | None:
        done, updates = 0, under_lock(caught_up)
        heaps[:] = [_HeapCopy(ring, key, directory) for key in files if key not in plain]
        for _ in range(_MOST_PASSES):
            try:
                done = copy_rows(directory, done)[1]
            except FormatError:  # an update may have torn an entry
                if ring.state.load(state.UPDATES) == updates:
                    raise
                return None
            size = sum(row_bytes.values()) + sum(heap.row_bytes for heap in heaps)
            if (ring.live()[1] - done) * size <= _FEW_BYTES:
                break
        live: tuple[int, int] | None = under_lock(copy_rest, directory, done, updates)
        return live

    def finish(directory: str) -> None:
        while (live := copy_all(directory)) is None:
            pass
        first, stop = live
        counters = state.State(directory, True)
        counters.store(state.CLAIMED, first + ring.capacity if first else stop)
        for word in (state.COMMITTED, state.DURABLE, state.PUBLISHED):
            counters.store(word, stop)
        publish_length(directory, files, min(stop, ring.capacity), stop - first)
        sync_own_folders(directory)

    empty = schema._with((0,), schema.attrs)
    create_store(target, empty, overwrite=overwrite, sync=True, capacity=ring.capacity, finish=finish).unmap()


def _fail(error: OSError) -> None:
    raise error
