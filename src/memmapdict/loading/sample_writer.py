"""Takes samples from a dataset and writes them into a half-built store, in the builder's process or in a worker."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from memmapdict.batch.encoded import Encoded
from memmapdict.batch.exact_ints import check_ints
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.container.draft import Written, write_rows
from memmapdict.disk.store import Store
from memmapdict.errors import FormatError, SchemaError, inside
from memmapdict.loading import samples
from memmapdict.loading.samples import Sample, Take
from memmapdict.schema import Key
from memmapdict.workers.transport import portable

#: Samples are written once they come to this size or have taken this long, which bounds what a kill loses.
PIECE_BYTES, PIECE_SECONDS = 1 << 23, 0.25


class SampleRange(NamedTuple):
    """Some samples, and the store that they are for."""

    start: int
    stop: int
    store_id: str
    inferred: bool


class SampleWriter:
    """The work of a worker process: an index asks for that sample, and a `SampleRange` for those to be written."""

    def __init__(self, path: str, dataset: Any, take: Take) -> None:
        self._path, self._dataset, self._take = path, dataset, take
        self._store: Store | None = None

    def __call__(self, job: int | SampleRange) -> Sample | Written:
        if not isinstance(job, SampleRange):
            return self.sample(job)
        if self._store is None or self._store.identity.id != job.store_id:
            self._store = Store(self._path, True, unfinished=True)
        if self._store.identity.id != job.store_id:
            raise FormatError(f"{self._path} was replaced while it was being built")
        written = write(self._store, job.start, map(self.sample, range(job.start, job.stop)), job.inferred)
        return written._replace(error=written.error and portable(written.error))

    def sample(self, index: int) -> Sample:
        try:
            return self._take(self._dataset[index])
        except Exception as error:
            _blame(error, index)


def iterated(dataset: Iterator[Any], take: Take, first: int) -> Iterator[Sample]:
    """The samples of an iterable, of which the next has the index `first`."""
    index = first
    try:
        for sample in dataset:
            yield take(sample)
            index += 1
    except Exception as error:
        _blame(error, index)


def _blame(error: Exception, index: int) -> NoReturn:
    """Raise the error, saying which sample it is about. The dataset's own errors keep their type."""
    if isinstance(error, SchemaError):
        raise inside(f"sample {index}", error) from None
    if isinstance(error, StopIteration):  # it would pass for the end of the samples
        raise RuntimeError(f"sample {index}: the dataset raised StopIteration") from error
    error.add_note(f"This happened at sample {index} of the dataset.")
    raise error


@contextlib.contextmanager
def blaming(index: int) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        _blame(error, index)


def write(store: Store, first: int, given: Iterable[Sample], inferred: bool, once: bool = False) -> Written:
    """Write samples as rows `first` and on, up to the first that fails. With `once`, just one piece of them."""
    given = iter(given)
    while True:
        rows: list[list[Column]] = []
        error, misfit, full = None, None, False
        try:
            misfit, full = _collect(store.schema.fields, first, given, inferred, rows)
        except Exception as caught:
            error = caught
        if rows:
            write_rows(store, first, len(rows), _columns(store, first, rows))
            first += len(rows)
        if once or not full:
            return Written(first, error, misfit)


def _collect(
    fields: samples.Fields, first: int, given: Iterator[Sample], inferred: bool, rows: list[list[Column]]
) -> tuple[Sample | None, bool]:
    """Add a piece's worth of samples to `rows`. Returns the misfit that ended it, and whether it is full."""
    size, deadline = 0, time.monotonic() + PIECE_SECONDS
    for sample in given:
        try:
            row = samples.encode(fields, sample)
        except SchemaError as error:
            with blaming(first + len(rows)):
                if inferred and wider_fields(fields, sample) != fields:
                    return sample, False
            _blame(error, first + len(rows))
        if inferred and samples.rounds(fields, sample):
            with blaming(first + len(rows)):
                if wider_fields(fields, sample) != fields:
                    return sample, False
        rows.append(row)
        size += samples.size_of(sample) + 128 * len(fields)
        if size >= PIECE_BYTES or time.monotonic() > deadline:
            return None, True
    return None, False


def wider_fields(fields: samples.Fields, sample: Sample) -> samples.Fields:
    """Fields that hold this sample as well. Raises if widening is not enough."""
    samples.check_keys(fields, sample)
    wider = {key: samples.widened(key, field, sample[key]) for key, field in fields.items()}
    samples.encode(wider, sample)
    for key, field in wider.items():
        check_ints(key, field, sample[key])
    return wider


def _columns(store: Store, first: int, rows: list[list[Column]]) -> list[Column]:
    """Compressed before the lock is taken, so that the workers do it at the same time."""
    keys = list(store.schema.fields)
    try:
        columns = [_joined(store, key, column) for key, *column in zip(keys, *rows, strict=True)]
        return store.encode(keys, columns, len(rows))
    except SchemaError as error:
        raise inside(f"one of samples {first} to {first + len(rows) - 1}", error) from None


def _joined(store: Store, key: Key, rows: Sequence[Any]) -> Column:
    if any(type(row) is Encoded for row in rows):  # files, perhaps among arrays
        rows = [store.encode([key], [row], 1)[0] for row in rows]
    if isinstance(rows[0], Ragged):
        values, sizes = [row.values for row in rows], [row.sizes for row in rows]
        return type(rows[0])(rows[0].field, np.concatenate(values), np.concatenate(sizes))
    return np.array(rows, rows[0].dtype)
