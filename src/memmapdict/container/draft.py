"""A store that is being built: who may work on it, and how far it has got.

Both are in one file in the store. A builder holds its `flock`, and it counts the leading rows that are complete.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import struct
import threading
import time
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from memmapdict import system
from memmapdict.batch.exact_ints import check_ints
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.compression.rows import CHECKSUM
from memmapdict.container.view import View
from memmapdict.container.widening import rows_as
from memmapdict.disk import growth, hosts, names, state
from memmapdict.disk.contents import lost
from memmapdict.disk.creation import create_store
from memmapdict.disk.integrity import bad_slots
from memmapdict.disk.store import Store
from memmapdict.disk.store_stage import is_store
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.errors import FormatError, SchemaError
from memmapdict.schema import Field, Key, Schema
from memmapdict.system import lock, publish, removal

_NAME = names.BUILD
#: The dataset's length or -1, whether the schema was inferred, the rows written, the rows flushed, and the boot.
_RECORD = struct.Struct("<q?QQ16s")
#: How much work a power loss can undo.
_FLUSH_SECONDS = 60.0


class Written(NamedTuple):
    """The index after the last row that was written, and why that one was not, if there is a reason.

    With a `misfit` it would fit if the inferred fields were wider.
    """

    stop: int
    error: BaseException | None = None
    misfit: Any = None


class Draft:
    """`length` is None for an iterable, whose store grows. The first `done` rows are complete."""

    #: What messages call a row, and what they say to do after an error.
    unit, again = "sample", "Build again"

    store: Store
    length: int | None
    inferred: bool

    def __init__(self, path: str) -> None:
        self.path = path
        self.done = self._durable = 0
        self._flushed_at = time.monotonic()
        self._files: list[lock.HeldLock] = []

    def claim(self) -> bool:
        """Wait for whoever is building at the path. Returns whether an unfinished store is there, and now ours."""
        while self._is_unfinished():
            try:
                self._files.append(lock.hold(f"{self.path}/{_NAME}", create=False))
            except FileNotFoundError:
                return self._is_unfinished()  # `resume` reports it
            if self._is_unfinished():
                return True
            self.close()
        return False

    def resume(self) -> None:
        """Open the store that was claimed."""
        hosts.check_turn_is_free(self.path)  # where locks stay on one host, claiming has not waited for it
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", RuntimeWarning
            )  # the rows that a power loss may have damaged are done again
            self.store = Store(self.path, True, unfinished=True)
        record = self._files[-1].read(_RECORD.size + 1) if self._files else b""
        if len(record) == _RECORD.size:
            length, self.inferred, done, self._durable, boot = _RECORD.unpack(record)
            self.length = None if length < 0 else length
            self.done = done if boot == system.boot_id() else self._durable
            if self._durable <= self.done <= self.store.stop and self.length in (None, self.store.stop):
                self.store.locked(self._take_over)
                self.advance(self.done)
                return
        raise FormatError(
            f"{self.path}/{_NAME} is missing or damaged, and it says how far the build got. Pass overwrite=True to "
            "start again."
        )

    def create(self, schema: Schema, length: int | None, inferred: bool, overwrite: bool) -> None:
        self.length, self.inferred, self.done, self._durable = length, inferred, 0, 0
        self._publish(schema, {}, overwrite)

    def changed_key(self, columns: Sequence[Column], start: int, stop: int) -> Key | None:
        """A leaf whose rows from `start` to `stop` are not those in these columns."""
        store = self.store
        numbers = store.rows.pick(slice(start, stop))
        stored = Plan(store, "numpy").gather(numbers)
        for (key, field), before, after in zip(store.schema.fields.items(), stored, columns, strict=True):
            if field._has_image_codec:  # its pixels need not be those that it was given
                before = store.array(key)[numbers.ravel(), CHECKSUM]
                after = store.encode([key], [after], numbers.size)[0].entries[:, CHECKSUM]
            if _contents(before) != _contents(after):
                return key
        return None

    def check_ints(self, fields: Mapping[Key, Field]) -> None:
        """Raise if these wider fields would round an int in the complete rows."""
        old, plan = self.store.schema.fields, Plan(self._reader(), "numpy")
        for key, field in fields.items():
            for rows in self._rows(plan, key, old[key]) if self.done and old[key].dtype != field.dtype else ():
                check_ints(key, field, rows.values if isinstance(rows, Ragged) else rows)

    def widen(self, fields: Mapping[Key, Field]) -> None:
        """Replace the store, all or nothing, by one of these fields that has the same complete rows."""
        old, plan = self.store.schema, Plan(reader := self._reader(), "numpy")
        contents = {key: self._rows(plan, key, field) for key, field in fields.items() if self.done}
        self._durable = self.done
        self._publish(Schema._of(fields, old.groups, old.batch_size, old.attrs), contents, True, reader)

    def bar(self, total: int | None, shown: bool | None) -> Any:
        class Bar(importlib.import_module("tqdm").tqdm):  # type: ignore[misc]
            monitor_interval = 0  # or it leaves a thread behind

        Bar.set_lock(threading.RLock())  # its own lock would fix the start method of multiprocessing
        return Bar(total=total, initial=self.done, unit=f" {self.unit}s", disable=None if shown is None else not shown)

    def follow(self, results: Generator[Written, None, None], bar: Any) -> Any:
        """Count the rows as they are written, to their end or to a misfit, which is returned."""
        with contextlib.closing(results):
            for stop, error, misfit in results:
                bar.update(stop - self.done)
                self.advance(stop)
                if error is not None:
                    if stop:
                        kept = f"{stop:,} {self.unit}s before it are" if stop > 1 else f"{self.unit} before it is"
                        advice = f"{self.again} to resume, or pass overwrite=True to start anew."
                        error.add_note(f"The {kept} kept in {self.path}. {advice}")
                    raise error
                if misfit is not None:
                    return misfit
        return None

    def advance(self, done: int) -> None:
        self.done = done
        if time.monotonic() > self._flushed_at + _FLUSH_SECONDS:
            self.store.flush()
            self._durable, self._flushed_at = done, time.monotonic()
            self._record()
            system.sync(f"{self.path}/{_NAME}")
        else:
            self._record()

    def finish(self) -> None:
        """The rows reach the disk before the store can be opened."""
        self.store.flush()
        self.store.locked(self._unmark)

    def mismatch(self, difference: str) -> SchemaError:
        return SchemaError(
            f"{self.path} has {self.done:,} rows from an unfinished build of another dataset: {difference}. Resume "
            "with that dataset, or pass overwrite=True to discard them."
        )

    def close(self) -> None:
        """The mappings go too. A traceback would keep them, and on Windows they stop the store from being replaced."""
        if hasattr(self, "store"):
            self.store.unmap()
        while self._files:
            self._files.pop().release()

    def _take_over(self) -> None:
        """After a power loss, a row that is to be written again may have an entry and no values. It is emptied."""
        store = self.store
        if state.read(self.path).unclean_shutdown:
            per_row = math.prod(store.inner or ())
            for key, leaf in store.files.items():
                field, slots = store.schema.fields[key], range(self.done * per_row, store.stop * per_row)
                for bad in bad_slots.collect(field, leaf, lost(self.path, field, leaf, slots)):
                    bad_slots.mend(self.path, bad, ring=False)
        store.mark(state.OVERWRITTEN)

    def _reader(self) -> Store:
        """One that sees the rows that workers have added."""
        return Store(self.path, False, unfinished=True)

    def _rows(self, plan: Plan, key: Key, field: Field) -> Iterable[Column]:
        """The complete rows of a leaf, as those of this field."""
        return rows_as(View(plan, Selection.run((self.done, *plan.source.rows.shape[1:]))), key, field)

    def _unmark(self) -> None:
        self.store.state.store(state.UNFINISHED, 0)
        system.sync(self.store.state.path)
        removal.remove_file(f"{self.path}/{_NAME}")

    def _publish(
        self, schema: Schema, contents: Mapping[Key, Iterable[Column]], overwrite: bool, reader: Store | None = None
    ) -> None:
        def take(directory: str) -> None:
            self._files.append(lock.hold(f"{directory}/{_NAME}"))  # before the store appears, so no one else gets it
            self._record()
            system.sync(f"{directory}/{_NAME}")

        def let_go() -> None:
            self.close()
            if reader:
                reader.unmap()

        def make(finish: publish.Build) -> None:
            self.store = create_store(
                self.path, schema, contents, overwrite=overwrite, sync=True, unfinished=True, finish=finish
            )

        length = self.done if self.length is None else self.length
        schema = schema._with((length, *(schema.batch_size or ())[1:]), schema.attrs)
        publish.holding(make, take, let_go, self._claim_again)
        while len(self._files) > 1:
            self._files.pop(0).release()

    def _claim_again(self) -> None:
        """Where the lock could not be kept while the store was renamed, another builder may have been quicker."""
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            self._files.append(lock.hold(f"{self.path}/{_NAME}", wait=False, create=False))
            if self._files[-1].read(_RECORD.size) == self._packed():
                return self.store.check_current()
        raise FileExistsError(f"{self.path}: another process has taken over this build")

    def _record(self) -> None:
        self._files[-1].seek(0)
        self._files[-1].write(self._packed())

    def _packed(self) -> bytes:
        length = -1 if self.length is None else self.length
        return _RECORD.pack(length, self.inferred, self.done, self._durable, system.boot_id())

    def _is_unfinished(self) -> bool:
        try:
            return is_store(self.path) and bool(state.read(self.path).unfinished)
        except FormatError:  # no build can resume it, and `overwrite` may replace it
            return False


def write_rows(store: Store, first: int, count: int, columns: Sequence[Column]) -> None:
    """Into a draft's store. Taking the lock also makes sure that the files at the path are still its own."""

    def write() -> None:
        store.mark(state.OVERWRITTEN)
        if first + count > store.stop:
            growth.add_rows(store, first + count - store.stop, lambda first: None)
        for key, column in zip(store.schema.fields, columns, strict=True):
            store.files[key].write(store.path, first, [column])

    store.locked(write)


def _contents(column: Column) -> bytes:
    return column.sizes.tobytes() + column.values.tobytes() if isinstance(column, Ragged) else column.tobytes()
