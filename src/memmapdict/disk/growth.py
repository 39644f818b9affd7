"""Appending rows: space first, then data, then the counter."""

from __future__ import annotations

import os
from collections.abc import Callable

from memmapdict import system
from memmapdict.disk.leaves import grow, needing_space
from memmapdict.disk.state import APPENDED, CLEAN, COMMITTED, DIRTY, RESERVED
from memmapdict.disk.store import Store
from memmapdict.system import lock

#: Files grow by a quarter, which keeps an append O(1), but by this many bytes in all at the least and at the most.
_LEAST_SPARE, _MOST_SPARE = 1 << 16, 1 << 30


def append(store: Store, count: int, write: Callable[[int], None]) -> None:
    """Add `count` rows at once or not at all. `write` is given the first of them, and runs under the lock."""
    store.locked(_append, store, count, write)


def _append(store: Store, count: int, write: Callable[[int], None]) -> None:
    held = lock.held_here(store.lock_path)
    if held is None or held.appending:
        raise RuntimeError(f"{store.path}: rows cannot be added in the middle of adding others, as by a signal handler")
    try:
        held.appending = True
        store.mark(APPENDED)
        counters = store.state
        words = counters.words
        first = words[COMMITTED]
        if first + count > store.reserved:
            store.check_files()  # they are about to be mapped anew
        if first + count > words[RESERVED]:
            _reserve(store, first + count)
        store.set_reserved(words[RESERVED])
        if count > 1:
            _write_or_undo(store, first, write)
        else:
            write(first)
        if words[DIRTY] == CLEAN:  # a signal handler has flushed
            store.mark(APPENDED)
        counters.store(COMMITTED, first + count)
        if words[DIRTY] == CLEAN:
            store.mark(APPENDED)
        store.advance(first + count)
    finally:
        held.appending = False


def _write_or_undo(store: Store, first: int, write: Callable[[int], None]) -> None:
    """A batch that fails gives back the space of its values, which no row points at and so no reader touches."""
    counts = {}
    for heap in (leaf.values for leaf in store.files.values() if leaf.values):
        with heap.open(store.path) as file:
            counts[heap] = heap.rows_in_header(file)
    try:
        write(first)
    except BaseException:
        for heap, count in counts.items():
            with heap.open(store.path, os.O_RDWR) as file:
                system.write(file, heap.header(count), 0)
                os.ftruncate(file.fd, min(heap.size(count), file.stat.st_size))
        raise


def _reserve(store: Store, needed: int) -> None:
    row_bytes = max(sum(leaf.rows.row_bytes for leaf in store.files.values()), 1)
    reserved = store.state.words[RESERVED]
    spare = min(max(reserved * row_bytes // 4, _LEAST_SPARE), _MOST_SPARE) // row_bytes
    if reserved + spare > needed:
        try:
            return _resize(store, reserved, reserved + spare, row_bytes)
        except OSError as error:
            if error.errno not in system.NO_SPACE:
                raise
    _resize(store, reserved, needed, row_bytes)


def _resize(store: Store, old: int, new: int, row_bytes: int) -> None:
    files = [leaf.rows for leaf in store.files.values()]
    sizes = {}
    with needing_space(store.path, 0 if store.sparse else (new - old) * row_bytes):
        try:
            for file in files:
                with file.open(store.path, os.O_RDWR) as opened:
                    file.check_size(opened, old)  # or growing would pass off a file that was cut short as whole
                    sizes[file] = opened.stat.st_size
                    grow(opened, file.size(old), file.size(new), store.sparse)
        except OSError:
            for file, size in sizes.items():  # nobody has mapped the part that is new
                with file.open(store.path, os.O_RDWR) as opened:
                    os.ftruncate(opened.fd, size)
            raise
    store.state.store(RESERVED, new)
