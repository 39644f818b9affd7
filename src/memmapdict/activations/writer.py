"""Appending passes to a store from a thread, in order, with a bound on the memory that waits."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from memmapdict.activations.capture import Pass
from memmapdict.container.columns import Columns
from memmapdict.container.making import create, handle
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.values import value_for
from memmapdict.disk import state
from memmapdict.disk.creation import create_store
from memmapdict.disk.publish import is_store
from memmapdict.disk.store import Store
from memmapdict.engine.copier import Column
from memmapdict.errors import SchemaError
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show

#: Small passes cost more in Python objects than in data, so their number is bounded too.
_MOST_PASSES = 256
_FLUSH_SECONDS = 1.0


class Writer:
    """Used by one thread at a time. After a failed write it writes nothing more, so the store has no gap."""

    def __init__(self, path: str, overwrite: bool, buffer_bytes: int) -> None:
        self._path, self._buffer_bytes = path, buffer_bytes
        if overwrite or not is_store(path):
            self._store = create(path, {}, overwrite=overwrite, backend="numpy")
        else:
            store = Store(path, True)
            if store.inner != () or store.capacity is not None:
                raise SchemaError(f"{path} is not a store that grows along one batch dim. Pass overwrite=True.")
            store.check_unsealed()
            self._store = handle(store, "numpy")
        #: What the store will hold once the passes that wait are written.
        self.fields: Mapping[Key, Field] = self._store.schema.fields
        self.length = self._written = len(self._store)
        self._error: BaseException | None = None
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._next_flush = time.monotonic() + _FLUSH_SECONDS
        self._thread = ThreadPoolExecutor(1, "memmapdict-record")

    def __len__(self) -> int:
        return self.length if self._error is None else self._written

    def put(self, rows: Pass) -> None:
        """Check the pass against the store, and queue it. Waits while too much is queued."""
        self.check()
        fields = _widened(self._path, self.fields, rows.fields)
        while self._waiting and (
            self._waiting[0][0].done()
            or len(self._waiting) >= _MOST_PASSES
            or rows.nbytes + sum(size for _, size in self._waiting) > self._buffer_bytes
        ):
            self._waiting[0][0].result()
            self._waiting.popleft()
        self.check()
        self._waiting.append((self._thread.submit(self._write, fields, rows), rows.nbytes))
        self.fields, self.length = fields, self.length + rows.count
        if rows.nbytes > self._buffer_bytes:
            self._drain()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def flush(self) -> None:
        self._drain()
        self._store.flush()

    def close(self) -> None:
        self._thread.shutdown()
        try:
            self._store.close()
        finally:
            self.check()

    def _drain(self) -> None:
        while self._waiting:
            self._waiting[0][0].result()
            self._waiting.popleft()
        self.check()

    def _write(self, fields: Mapping[Key, Field], rows: Pass) -> None:
        if self._error is not None:
            return
        try:
            rows.wait()
            self._check_alone()
            if fields != self._store.schema.fields:
                self._rewrite(fields)
            self._store.extend(rows.values)
            self._written += rows.count
            self._flush_if_idle()
        except Exception as error:
            error.add_note(f"The recording has stopped. {self._path} keeps its first {self._written:,} rows.")
            self._error = error

    def _flush_if_idle(self) -> None:
        """The disk works while the model does, and not all at the end. A slow disk is asked less often."""
        start = time.monotonic()
        if start >= self._next_flush and self._written >= self.length:
            self._store.flush()
            self._next_flush = start + max(_FLUSH_SECONDS, 4 * (time.monotonic() - start))

    def _check_alone(self) -> None:
        length = state.read(self._path).committed
        if length != self._written:
            raise RuntimeError(
                f"{self._path} has {length:,} rows, not {self._written:,}: something else is writing to it. "
                "Give each recorder a store of its own, and read them with md.concat."
            )

    def _rewrite(self, fields: Mapping[Key, Field]) -> None:
        """Replace the store, in one step, by one with the same rows and these fields."""
        old = MemmapDict(Columns(Store(self._path, False), "numpy"))

        def pieces(key: Key) -> Iterator[Column]:
            for block in old.select(key).blocks():
                yield from value_for(key, fields[key], block[key], block.batch_size).stream()

        schema = Schema._of(fields, old.schema.groups, old.batch_size, old.schema.attrs)
        contents = {key: pieces(key) for key in old.schema.fields}
        store = create_store(
            self._path, schema, contents, overwrite=True, sync=bool(len(old)), finish=lambda _: self._check_alone()
        )
        self._store = handle(store, "numpy")


def _widened(path: str, old: Mapping[Key, Field], new: Mapping[Key, Field]) -> Mapping[Key, Field]:
    """The fields that hold the old rows and the new: a dim whose sizes differ becomes one that varies."""
    if not old:
        return Schema._of(new).fields
    if old.keys() != new.keys():
        lacks, adds = ([show(key) for key in one if key not in other] for one, other in ((old, new), (new, old)))
        parts = [f"{verb} {', '.join(keys[:8])}" for verb, keys in (("lacks", lacks), ("adds", adds)) if keys]
        raise SchemaError(
            f"{path}: every pass must have the same keys, and this one {' and '.join(parts)}. attach() comes before "
            "each pass. To start afresh, pass overwrite=True."
        )
    fields = {}
    for key, field in old.items():
        given = new[key]
        if given.dtype != field.dtype or len(given.shape) != len(field.shape):
            raise SchemaError(f"{path}: a row of {show(key)} is {field}, and in this pass it is {given}")
        shape: Any = tuple(
            size if size == other else None for size, other in zip(field.shape, given.shape, strict=True)
        )
        fields[key] = field if shape == field.shape else replace(field, shape=shape, max_shape=None)
    return fields
