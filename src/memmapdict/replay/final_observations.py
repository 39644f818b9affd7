"""The observations that are no step's `obs`, because they end an episode or are its latest.

Each lies in a *tail*, a row of a pool that grows as needed. Tail 0 stays zero, for padding. A tail is in use while
its owner, a step, is live and has no next step; that is read from the links, so there is no list of free tails for a
kill to damage.

A leaf whose rows have no bound on their size has a heap for its tails, as it has in the ring.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memmapdict import kernels, system
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Ragged
from memmapdict.disk import names
from memmapdict.disk.buffer_arrays import OWNERS
from memmapdict.disk.creation import as_stored
from memmapdict.disk.flush import sync_own_folders
from memmapdict.disk.folder import Folder
from memmapdict.disk.heap import Heap
from memmapdict.disk.leaves import LeafFile, LeafFiles
from memmapdict.disk.links import check_inside
from memmapdict.disk.store import Store
from memmapdict.engine.source import Table
from memmapdict.engine.storage import HEAP_START, Spans, values_per_slot
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.replay.files import TAILS, check_rows, map_rows
from memmapdict.replay.schemas import OBS, under
from memmapdict.schema import Field, Key, Schema
from memmapdict.system import removal

_POOL = names.TAILS


class FinalObservations(Table):
    """The pool at one size. When it has grown, a new object takes this one's place."""

    def __init__(self, store: Store, counters: Array) -> None:
        self._directory, self._counters, self.words = store.path, counters, counters.data
        self.schema, self.path = Schema._of(tail_fields(store.schema)), f"{store.path}/{_POOL}"
        self.slots = count = max(kernels.load(counters, TAILS), 1)
        self.writable = store.read_write
        self.owners = map_rows(store.path, OWNERS, count, self.writable).view(np.int64)
        self._arrays: dict[Key, Array] = {}
        self._values: dict[Key, Array] = {}
        self._store, self._heap_files = store, _heap_files(self.schema)
        for key, field in self.schema.fields.items():
            leaf = LeafFiles.of(key, field, (0,))
            check_inside(store.path, os.path.dirname(_in_pool(leaf.rows).name))
            rows = map_rows(store.path, _in_pool(leaf.rows), count, self.writable)
            self._arrays[key] = np.ndarray((count, *leaf.rows.shape), np.int64 if leaf.values else field.numpy, rows)
            if field.codec:
                self._values[key] = _map_heap(store.path, self._heap_files[key], self.writable)
            elif leaf.values:
                values = map_rows(store.path, _in_pool(leaf.values), count * values_per_slot(field), self.writable)
                self._values[key] = values.view(field.numpy)
        store.check_current()

    def array(self, key: Key) -> Array:
        return self._arrays[key]

    def values(self, key: Key) -> Array:
        return self._values[key]

    def refresh_values(self, key: Key) -> Array:
        if key in self._heap_files:
            values = _map_heap(self._directory, self._heap_files[key], self.writable)
            self._store.check_current()
            self._values[key] = values
            self.invalidate_plans()
        return self._values[key]

    def mapped(self) -> list[Array]:
        return [self.owners, *self._arrays.values(), *self._values.values()]

    def place(self, key: Key, rows: Encoded) -> Array:
        """Under the lock, and only of the pool at its latest size: store these rows' bytes, and give their entries."""
        return np.column_stack([self._heaps[key].place(self, key, rows), rows.sizes])

    def write_ragged(self, key: Key, tails: Array, rows: Ragged) -> None:
        storage = Spans(self.schema.fields[key])
        starts = storage.write_in_slots(self._values[key], tails, rows)
        self._arrays[key][tails] = np.column_stack([starts, rows.sizes])

    def grow(self, count: int) -> None:
        """Under the lock. The files are long enough, on disk, before the counter says so."""
        files = list(_files(self.schema))
        tail_bytes = sum(file.row_bytes * per_tail for file, per_tail in files)
        with system.needing_space(self._directory, (count - self.slots) * tail_bytes):
            for file, per_tail in files:
                with file.open(self._directory, os.O_RDWR) as opened:
                    system.allocate(opened, 0, file.size(count * per_tail))
                    system.write(opened, file.header(count * per_tail), 0)
                    system.sync(opened.path)
        kernels.store(self._counters, TAILS, count)

    @lazy
    def _heaps(self) -> dict[Key, Heap]:
        return {key: Heap(self._directory, file) for key, file in self._heap_files.items()}


def tail_fields(schema: Schema) -> dict[Key, Field]:
    """How the tails of a ring's observations are stored. None of them needs a dictionary.

    Where the shape is fixed and the codec exact, they are not compressed. Most last for only one step.
    """
    return {
        key: field if field.varying_dims or (field.codec and field.codec.for_images) else replace(field, codec=None)
        for key, field in under(schema.fields, OBS).items()
    }


def create_tails(directory: str, schema: Schema) -> None:
    """Make a pool of just tail 0, in place of any that a killed writer left before the buffer had a schema."""
    schema = Schema._of(as_stored(schema.fields, ring=True))
    removal.remove(f"{directory}/{_POOL}")
    removal.remove_file(f"{directory}/{OWNERS.name}")
    os.mkdir(f"{directory}/{_POOL}")
    for file, per_tail in _files(schema):
        file.create(directory, per_tail, per_tail, sparse=False)
    for file in _heap_files(schema).values():
        file.create(directory, HEAP_START, HEAP_START, sparse=False)
    sync_own_folders(directory)


def check_tails(folder: Folder, schema: Schema, counters: Array) -> None:
    """Raise unless the pool can be mapped."""
    count = max(kernels.load(counters, TAILS), 1)
    for file, per_tail in _files(schema):
        folder.check_inside(os.path.dirname(file.name))
        with file.open_in(folder) as opened:
            check_rows(file, opened, count * per_tail)
    for file in _heap_files(schema).values():
        with file.open_in(folder) as opened:
            check_rows(file, opened, HEAP_START)


def _files(schema: Schema) -> Iterator[tuple[LeafFile, int]]:
    """Each file that grows with the pool, with its rows for each tail."""
    yield OWNERS, 1
    for key, field in tail_fields(schema).items():
        leaf = LeafFiles.of(key, field, (0,))
        yield _in_pool(leaf.rows), 1
        if leaf.values and not field.codec:
            yield _in_pool(leaf.values), values_per_slot(field)


def _heap_files(schema: Schema) -> dict[Key, LeafFile]:
    leaves = {key: LeafFiles.of(key, field, (0,)) for key, field in tail_fields(schema).items() if field.codec}
    return {key: _in_pool(leaf.values) for key, leaf in leaves.items() if leaf.values}


def _map_heap(directory: str, file: LeafFile, writable: bool) -> Array:
    with file.open(directory) as opened:
        size = file.whole_rows(opened.stat.st_size)
    return map_rows(directory, file, max(size, HEAP_START), writable)


def _in_pool(file: LeafFile) -> LeafFile:
    return replace(file, name=f"{_POOL}/{file.name}")
