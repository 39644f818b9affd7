"""Appending passes to a store from a thread, in order, with a bound on the memory that waits."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from memmapdict.activations.capture import Pass
from memmapdict.activations.claim import Claim
from memmapdict.activations.codecs import Codecs
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_store import handle
from memmapdict.container.view import tables_of
from memmapdict.container.widening import rows_as
from memmapdict.disk import hosts, state
from memmapdict.disk.creation import create_store
from memmapdict.disk.store import Store, flush_at_exit
from memmapdict.disk.store_stage import clear_up, is_store
from memmapdict.engine.plan import Plan
from memmapdict.errors import SchemaError
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.field import with_its_codec
from memmapdict.schema.keys import show

#: Small passes cost more in Python objects than in data, so their number is bounded too.
_MOST_PASSES = 256
_FLUSH_SECONDS = 1.0
#: The attr that lists the keys of the leaves that have lost their padding.
_MASKED = "masked_keys"
_ELSEWHERE = "Record to another path, since overwrite=True would delete all that this one holds."


class PassWriter:
    """Used by one thread at a time. After a failed write it writes nothing more, so the store has no gap."""

    def __init__(self, path: str, overwrite: bool, buffer_bytes: int, codecs: Codecs) -> None:
        self._path, self._buffer_bytes, self._codecs = path, buffer_bytes, codecs
        self._claim = Claim(path)
        try:
            self._store = handle(self._open(overwrite), "numpy")
        except BaseException:
            self._claim.release()
            raise
        #: What the store will hold once the passes that wait are written.
        self.fields: Mapping[Key, Field] = self._store.schema.fields
        self.length = self._written = len(self._store)
        #: The leaves that the store's rows have masked. None while it has no rows.
        self.masked = _masked_in(self._store.schema.attrs) if self.length else None
        #: Whether this run has yet to add a pass.
        self.untouched = True
        self._error: BaseException | None = None
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._next_flush = time.monotonic() + _FLUSH_SECONDS
        self._thread = ThreadPoolExecutor(1, "memmapdict-record")

    def __len__(self) -> int:
        return self.length if self._error is None else self._written

    def put(self, rows: Pass) -> None:
        """Check the pass against the store, and queue it. Waits while too much is queued."""
        self.check()
        fields, masked = _widened(self._path, self.fields, rows.fields), frozenset(rows.mask.taken if rows.mask else ())
        masked |= rows.unpadded.intersection(self.masked or ())
        if fields != self.fields or not self.length:
            fields = self._codecs.put_on(fields)
        if self.masked is not None and (odd := masked ^ self.masked):
            earlier, now = ("not masked", "is") if min(odd) in masked else ("masked", "is not")
            raise SchemaError(
                f"{self._path}: {show(min(odd))} was {earlier} in earlier passes, and {now} in this one. "
                "Give a mask in every pass of a recording, or in none."
            )
        while self._waiting and (
            self._waiting[0][0].done()
            or len(self._waiting) >= _MOST_PASSES
            or rows.nbytes + sum(size for _, size in self._waiting) > self._buffer_bytes
        ):
            self._waiting[0][0].result()
            self._waiting.popleft()
        self.check()
        self._waiting.append((self._thread.submit(self._write, fields, masked, rows), rows.nbytes))
        self.fields, self.masked, self.length, self.untouched = fields, masked, self.length + rows.count, False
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
            self._claim.release()
            self.check()

    def _open(self, overwrite: bool) -> Store:
        path = self._path
        if is_store(path):
            hosts.check_turn_is_free(path)
            self._claim.take(path)
        if overwrite or not is_store(path):
            empty = Schema._of({}, {}, (0,))
            store = self._claim.carry_over(lambda take: create_store(path, empty, overwrite=overwrite, finish=take))
            flush_at_exit(store)
            return store
        clear_up(path)  # after a run that was killed in `_rewrite`
        store = Store(path, True)
        if store.inner != () or store.capacity is not None:
            what = "a store with no one batch dim to grow along" if store.capacity is None else "a replay buffer"
            raise SchemaError(f"{path} is {what}, so it is no recording to continue. {_ELSEWHERE}")
        store.check_unsealed()
        if store.stop:
            self._check_codecs(store.schema.fields)
        return store

    def _check_codecs(self, old: Mapping[Key, Field]) -> None:
        for key, field in self._codecs.put_on(old).items():
            if field != old[key]:
                raise SchemaError(
                    f"{show(key)} was recorded as {with_its_codec(old[key])}, and would be {with_its_codec(field)}",
                    place=self._path,
                    advice="Leave codec out to continue it as it is. md.convert copies a store with another codec.",
                )

    def _drain(self) -> None:
        while self._waiting:
            self._waiting[0][0].result()
            self._waiting.popleft()
        self.check()

    def _write(self, fields: Mapping[Key, Field], masked: frozenset[Key], rows: Pass) -> None:
        if self._error is not None:
            return
        try:
            rows.wait()
            self._check_alone()
            if fields != self._store.schema.fields:
                self._rewrite(fields)
            if not self._written and masked != _masked_in(self._store.schema.attrs):
                self._store.attrs[_MASKED] = sorted(map(list, masked))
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
        old = MemmapDict(Plan(Store(self._path, False), "numpy"))
        schema = Schema._of(fields, old.schema.groups, old.batch_size, old.schema.attrs)
        contents = {key: rows_as(old, key, fields[key]) for key in old.schema.fields}

        def make(take: Callable[[str], object]) -> Store:
            def finish(directory: str) -> None:
                self._check_alone()
                take(directory)

            return create_store(self._path, schema, contents, overwrite=True, sync=bool(len(old)), finish=finish)

        self._store = handle(self._claim.carry_over(make, [*tables_of(old), *tables_of(self._store)]), "numpy")


def _masked_in(attrs: Mapping[str, Any]) -> frozenset[Key]:
    return frozenset(map(tuple, attrs.get(_MASKED, ())))


def _widened(path: str, old: Mapping[Key, Field], new: Mapping[Key, Field]) -> Mapping[Key, Field]:
    """The fields that hold the old rows and the new: a dim whose sizes differ becomes one that varies."""
    if not old:
        return Schema._of(new).fields
    if old.keys() != new.keys():
        lacks, adds = ([show(key) for key in one if key not in other] for one, other in ((old, new), (new, old)))
        parts = [f"{verb} {', '.join(keys[:8])}" for verb, keys in (("lacks", lacks), ("adds", adds)) if keys]
        raise SchemaError(
            f"{path}: every pass must have the same keys, and this one {' and '.join(parts)}. If they are "
            f"extras, attach() comes before each pass. If the store holds other data: {_ELSEWHERE}"
        )
    fields = {}
    for key, field in old.items():
        given = new[key]
        if given.dtype != field.dtype or len(given.shape) != len(field.shape):
            raise SchemaError(f"{path}: a row of {show(key)} is {field}, and in this pass it is {given}")
        shape = field._shared_shape(given)
        fields[key] = field if shape == field.shape else replace(field, shape=shape, max_shape=None)
    return fields
