"""`map`: a function of each batch, written to a draft that then becomes a store, or more leaves of the same one."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Generator, Iterator

from memmapdict.batch.arguments import check_int
from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.container.batch_function import BatchFunction, Job, Result
from memmapdict.container.draft import Draft, Written, write_rows
from memmapdict.container.view import tables_of
from memmapdict.disk import changes, hosts, names
from memmapdict.disk.store import Store
from memmapdict.disk.store_stage import is_store, taken
from memmapdict.errors import FormatError, SchemaError, reworded, warn
from memmapdict.schema import Key, Schema
from memmapdict.schema.field import with_its_codec
from memmapdict.schema.keys import show
from memmapdict.system import lock, removal
from memmapdict.workers.prefetch import in_order
from memmapdict.workers.processes import Workers

#: The rows of a batch, unless the user says otherwise or they are large.
_ROWS = 1000
_IF_TAKEN = "Return only new keys, or give a path for a new store."


class _MapDraft(Draft):
    unit, again = "row", "Call map again"


class Mapper:
    """One call of `map`. Only this process writes. With workers it never calls the function itself."""

    def __init__(
        self, function: BatchFunction, batch_size: int | None, workers: int, overwrite: bool, progress: bool | None
    ) -> None:
        self._function, self._view, self._overwrite, self._progress = function, function.view, overwrite, progress
        self._length = len(self._view)
        if batch_size is None:
            rows = BLOCK_BYTES * self._length // max(self._view.nbytes, 1)
            batch_size = min(max(rows, 1), _ROWS)
        self._step = check_int("batch_size", batch_size)
        self._count = min(check_int("workers", workers, 0), -(-self._length // self._step))
        self._workers: Workers | None = None

    def to_path(self, path: str) -> Store:
        """Make a store of the results."""
        if any(os.path.realpath(table.path) == os.path.realpath(path) for table in tables_of(self._view)):
            raise ValueError(f"{path} is being mapped, so it cannot be replaced. To add keys to it, give no path.")
        with contextlib.closing(_MapDraft(path)) as draft, contextlib.closing(self):
            if (unfinished := draft.claim()) and not self._overwrite:
                draft.resume()
                if draft.done and (difference := self._difference(draft)):
                    raise SchemaError(
                        f"{path} has {draft.done:,} rows from an unfinished run that was not this one: {difference}",
                        advice="Resume as it was started, or pass overwrite=True to discard them.",
                    )
            elif not self._overwrite and is_store(path):
                raise taken(path)
            if not draft.done:
                self._begin(draft, self._first_batch(), unfinished or self._overwrite)
            self._fill(draft)
        return Store(path, True)

    def into(self, store: Store, prefix: Key) -> None:
        """Add the results to the store, under `prefix`."""
        hosts.check_turn_is_free(store.path)
        if not store.writable:  # this raises, and says why, before a file is made
            store.locked(changes.check_changeable, store)
        with _draft_inside(store.path) as draft, contextlib.closing(self):
            store.refreshed()  # the map whose turn came before may have added keys
            store.locked(changes.check_changeable, store)
            if draft.claim() and not self._overwrite:
                with contextlib.suppress(FormatError):  # no one can see this draft, so none could mend it
                    draft.resume()
                if draft.done and (difference := self._difference(draft)):
                    warn(f"{store.path}: this map starts anew, and discards one that was stopped: {difference}")
                    draft.done = 0
            if not draft.done:
                first = self._first_batch()
                changes.check_free(store, [prefix + key for key in first.fields], _IF_TAKEN)
                self._begin(draft, first, True)
            self._fill(draft)
            store.refreshed()  # others may have added keys meanwhile
            store.locked(changes.take_leaves, store, draft.store, prefix, _IF_TAKEN)

    def close(self) -> None:
        if self._workers:
            self._workers.close()
            self._workers = None

    def _difference(self, draft: Draft) -> str | None:
        """How a draft differs from these results, going by its first and last batch. No two maps are to mix."""
        fields, shape = dict(draft.store.schema.fields), draft.store.rows.shape
        if shape != self._view.batch_size:
            return f"that had batch size {list(shape)}, and this has {list(self._view.batch_size)}"
        for start in dict.fromkeys([0, (draft.done - 1) // self._step * self._step]):
            try:
                result = self._run(Job(start, min(start + self._step, draft.done), fields))
            except SchemaError as error:
                return str(reworded(error, advice=""))
            for key, field in {**fields, **result.fields}.items():
                if fields.get(key) != result.fields.get(key):
                    return f"that did not give {show(key)} as {with_its_codec(field)}"
            if changed := draft.changed_key(result.columns, start, result.stop):
                return f"that gave other values of {show(changed)} for the batch at row {start:,}"
        return None

    def _first_batch(self) -> Result:
        return self._run(Job(0, min(self._step, self._length)))

    def _begin(self, draft: Draft, first: Result, replace: bool) -> None:
        given = self._function.schema
        groups, attrs = ({}, {}) if given is None else (given.groups, given.attrs)
        schema = Schema._of(first.fields, groups, self._view.batch_size, attrs)
        draft.create(schema, self._length, False, replace)
        draft.advance(_write(draft, first).stop)

    def _fill(self, draft: Draft) -> None:
        with draft.bar(self._length, self._progress) as bar:
            while misfit := draft.follow(self._rest(draft), bar):
                draft.check_ints(misfit.fields)
                draft.widen(misfit.fields)
                bar.update(misfit.stop - draft.done)
                draft.advance(_write(draft, misfit).stop)
        draft.finish()

    def _rest(self, draft: Draft) -> Generator[Written, None, None]:
        fields, starts = dict(draft.store.schema.fields), range(draft.done, self._length, self._step)
        jobs = (Job(start, min(start + self._step, self._length), fields) for start in starts)
        if self._count:
            results = in_order(self._started(), jobs, self._count, 2 * self._count, self._started().kill)
        else:
            results = (self._function(job) for job in jobs)
        with contextlib.closing(self), contextlib.closing(results):
            try:
                for result in results:
                    yield _write(draft, result) if result.fields == fields else Written(draft.done, misfit=result)
            except Exception as error:
                yield Written(draft.done, error)

    def _run(self, job: Job) -> Result:
        return self._started()(job) if self._count else self._function(job)

    def _started(self) -> Workers:
        self._workers = self._workers or Workers(self._function, self._count)
        return self._workers


def _write(draft: Draft, result: Result) -> Written:
    store, count = draft.store, result.stop - result.start
    columns = store.encode(list(result.fields), result.columns, count * math.prod(store.rows.shape[1:]))
    write_rows(store, result.start, count, columns)
    return Written(result.stop)


@contextlib.contextmanager
def _draft_inside(directory: str) -> Iterator[Draft]:
    """One map at a time has a store's draft. It is kept only while it has rows that another call could resume."""
    folder = f"{directory}/{names.MAP}"

    def clear_up() -> None:
        if not os.path.exists(f"{folder}/rows/{names.BUILD}"):
            with contextlib.suppress(OSError):
                removal.remove(folder, directory)

    held = lock.hold(f"{folder}.lock")
    try:
        clear_up()
        os.makedirs(folder, exist_ok=True)
        with contextlib.closing(_MapDraft(f"{folder}/rows")) as draft:
            yield draft
    finally:
        clear_up()
        removal.remove_file(f"{folder}.lock")
        held.release()
