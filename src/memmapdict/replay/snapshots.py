"""Copying a buffer while writers go on.

Rows are copied with no lock, and then those that were added meanwhile, which covers every slot that was reused.
Only the last few rows, the buffer's own files and the flags of episodes are copied under the lock.

An update may be of any row, so updates wait at the `Gate`. For one that had just passed, the copy starts again.
"""

from __future__ import annotations

import os
import shutil

from memmapdict import system
from memmapdict.disk import names, npy, state
from memmapdict.disk.creation import create_store
from memmapdict.disk.flush import publish_length, sync_own_folders
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.replay.files import FOLDER
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import TRUNCATED

_MOST_PASSES = 6
_FEW_BYTES = 1 << 22


def snapshot(ring: Ring, target: str, overwrite: bool) -> None:
    if os.path.commonpath([os.path.realpath(target), source := os.path.realpath(ring.path)]) == source:
        raise ValueError(f"a snapshot of {ring.path} cannot lie at or in that path")
    try:
        ring.store.gate.shut(_copy, ring, target, overwrite)
    except SchemaError:  # the buffer's first write came meanwhile
        ring.store.gate.shut(_copy, ring, target, overwrite)


def _copy(ring: Ring, target: str, overwrite: bool) -> None:
    store = ring.store.refreshed()
    ring.look_for_fields()
    schema, files = store.schema, store.files

    def arrays() -> dict[str, Array]:
        rows = {leaf.rows.name: store.array(key) for key, leaf in files.items()}
        return rows | {leaf.values.name: store.values(key) for key, leaf in files.items() if leaf.values}

    row_bytes = {name: array.nbytes // ring.capacity for name, array in arrays().items()}

    def copy_rows(directory: str, done: int) -> tuple[int, int]:
        first, stop = ring.live()
        start = max(first, done)
        slot, count = start % ring.capacity, stop - start
        runs = [(slot, min(slot + count, ring.capacity)), (0, max(slot + count - ring.capacity, 0))]
        for name, array in arrays().items():
            data, size = array.reshape(-1).view("u1"), row_bytes[name]
            with system.File(f"{directory}/{name}", os.O_WRONLY) as file:
                for low, high in runs:
                    system.write(file, data[low * size : high * size], npy.DATA_OFFSET + low * size)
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
        return copy_rows(directory, done)

    def caught_up() -> int:
        store.catch_up()
        return ring.state.load(state.UPDATES)

    def copy_all(directory: str) -> tuple[int, int] | None:
        done, updates = 0, ring.under_lock(caught_up)
        for _ in range(_MOST_PASSES):
            done = copy_rows(directory, done)[1]
            if (ring.live()[1] - done) * sum(row_bytes.values()) <= _FEW_BYTES:
                break
        return ring.under_lock(copy_rest, directory, done, updates)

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
