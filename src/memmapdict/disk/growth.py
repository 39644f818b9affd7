"""Appending rows: space first, then data, then the counter."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.batch.values import Value
from memmapdict.disk.leaves import grow
from memmapdict.disk.state import APPENDED, CLEAN, DIRTY, RESERVED
from memmapdict.disk.store import Store
from memmapdict.engine.plan import Plan
from memmapdict.kernels.reasons import NeedsLock
from memmapdict.kernels.types import INT64
from memmapdict.system import lock

#: Above this, new rows go to their files by `write`, which is faster than faulting in the pages of a mapping.
_STREAMED_BYTES = 1 << 18
#: Files grow by a quarter, which keeps an append O(1), but by this many bytes in all at the least and at the most.
_LEAST_SPARE, _MOST_SPARE = 1 << 16, 1 << 30


def append(store: Store, plan: Plan, batch: Any, many: bool) -> None:
    """Add one row, or a batch of them, at once or not at all."""
    inner = store.inner
    if inner is None or store.capacity is not None:
        cause = "has no batch dim" if inner is None else "is a ring buffer; add to it through its buffer class"
        raise TypeError(f"{store.path} cannot grow: it {cause}")
    columns, count = plan.check(batch, (-1, *inner) if many else inner, _STREAMED_BYTES)
    count = count if many else 1
    if plan.coded and not isinstance(columns[0], Value):
        columns = store.encode(plan.keys, columns, count * math.prod(inner))
    try:
        return store.advance(store.append_at_once(plan, columns, count) + count)
    except NeedsLock:
        pass

    def under_lock() -> None:
        if plan.seen is store.schema:
            add_rows(store, count, functools.partial(_write, store, plan, columns, count))
        else:  # another thread has changed the keys that the rows were checked against
            append(store, plan.current(), batch, many)

    store.locked(under_lock)


def add_rows(store: Store, count: int, write: Callable[[int], None]) -> None:
    """Under the lock: make room for `count` rows, call `write` with the first of them, and commit them."""
    held = lock.held_here(store.lock_path)
    if held is None or held.appending:
        raise RuntimeError(f"{store.path}: rows cannot be added in the middle of adding others, as by a signal handler")
    try:
        held.appending = True
        store.mark(APPENDED)
        words, appender = store.state.words, store.appender()
        first = appender.next_id()
        if first + count > store.reserved:
            store.check_files()  # they are about to be mapped anew
        if first + count > words[RESERVED]:
            _reserve(store, first + count)
        store.set_reserved(words[RESERVED])
        appender.begin(first, count)
        if count > 1:
            _write_or_undo(store, first, write)
        else:
            write(first)
        if words[DIRTY] == CLEAN:  # a signal handler has flushed
            store.mark(APPENDED)
        appender.commit(first, count, None)
        if words[DIRTY] == CLEAN:
            store.mark(APPENDED)
        store.advance(first + count)
    finally:
        held.appending = False


def _write(store: Store, plan: Plan, columns: list[Any], count: int, first: int) -> None:
    if columns and isinstance(columns[0], Value):
        for key, value in zip(plan.keys, columns, strict=True):
            leaf = store.files[key]
            leaf.write(store.path, first, value.stream(), store.compressor(key).encode if leaf.coded else None)
        return
    per_row = math.prod(store.inner or ())
    slots = np.arange(first * per_row, (first + count) * per_row, dtype=INT64)
    for key in plan.keys if store.sparse else ():
        store.reserve(key, slots)
    plan.scatter_slots(slots, columns)


def _write_or_undo(store: Store, first: int, write: Callable[[int], None]) -> None:
    """A batch that fails gives back the space of its values, which no row points at and so no reader touches."""
    counts = {}
    for values in (leaf.values for leaf in store.files.values() if leaf.values):
        with values.open(store.path) as file:
            counts[values] = values.rows_in_header(file)
    try:
        write(first)
    except BaseException:
        for values, before in counts.items():
            with values.open(store.path, os.O_RDWR) as file:
                system.write(file, values.header(before), 0)
                file.trim(min(values.size(before), file.stat.st_size))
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
    with system.needing_space(store.path, 0 if store.sparse else (new - old) * row_bytes):
        try:
            for file in files:
                with file.open(store.path, os.O_RDWR) as opened:
                    file.check_size(opened, old)  # or growing would pass off a file that was cut short as whole
                    sizes[file] = opened.stat.st_size
                    grow(opened, file.size(old), file.size(new), store.sparse)
        except OSError:
            for file, size in sizes.items():  # nobody has mapped the part that is new
                with file.open(store.path, os.O_RDWR) as opened:
                    opened.trim(size)
            raise
    store.state.store(RESERVED, new)
