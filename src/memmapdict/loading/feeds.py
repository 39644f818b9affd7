"""The two kinds of dataset that `build` takes. Each can show its first samples, and fill a draft from where it is."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Generator, Iterator, Sized
from typing import Any

from memmapdict.container.draft import Draft, Written
from memmapdict.loading import sample_writer
from memmapdict.loading.sample_writer import SampleRange, SampleWriter
from memmapdict.loading.samples import Sample, Take
from memmapdict.workers.prefetch import in_order
from memmapdict.workers.processes import Workers

#: The most samples in one job of a worker. A kill loses the jobs under way, about two for each worker.
_MOST_ROWS = 2048


class Iterated:
    """An iterable. Only one process can follow it."""

    length: int | None = None

    def __init__(self, dataset: Any, take: Take) -> None:
        self._take = take
        self._raw = iter(dataset)
        self._samples: Iterator[Sample] = sample_writer.iterated(self._raw, take, 0)
        #: Samples that were taken and are not written yet, from index `_first` on.
        self._held: deque[Sample] = deque()
        self._first = 0

    def head(self) -> Iterator[Sample]:
        yield from list(self._held)
        for sample in self._samples:
            self._held.append(sample)
            yield sample

    def last_written(self, draft: Draft) -> Sample | None:
        """The sample of the draft's last finished row. `head` is of no use afterwards."""
        self._skip_to(draft.done - 1)
        return next(self.head(), None)

    def fill(self, draft: Draft) -> Generator[Written, None, None]:
        """Write until the samples end. The caller stops at the first result that has a reason."""
        self._skip_to(draft.done)
        if self._first < draft.done:
            raise draft.mismatch(f"this one ends after {self._first:,} samples")
        while True:
            written = sample_writer.write(draft.store, self._first, self._rest(), draft.inferred, once=True)
            empty, self._first = written.stop == self._first, written.stop
            if written.misfit is not None:
                self._held.appendleft(written.misfit)
            yield written
            if empty:
                return

    def close(self) -> None:
        """Let go of what was started."""

    def _rest(self) -> Iterator[Sample]:
        while self._held:
            yield self._held.popleft()
        while (sample := next(self._samples, None)) is not None:  # `yield from` would close it with this generator
            yield sample

    def _skip_to(self, index: int) -> None:
        while self._held and self._first < index:
            self._held.popleft()
            self._first += 1
        if self._first < index:
            self._skip(index - self._first)

    def _skip(self, count: int) -> None:
        self._first += sum(1 for _ in itertools.islice(self._raw, count))
        self._samples = sample_writer.iterated(self._raw, self._take, self._first)


class Indexed(Iterated):
    """A map-style dataset. With workers, this process never asks it for a sample, so they inherit no open file."""

    length: int

    def __init__(self, path: str, dataset: Any, take: Take, workers: int) -> None:
        self.length = len(dataset)
        self._writer = SampleWriter(path, dataset, take)
        self._count = min(workers, self.length)
        self._workers: Workers | None = None
        self._held, self._first = deque(), 0
        self._skip(0)

    def head(self) -> Iterator[Sample]:
        if not self._count:
            yield from super().head()
            return
        for index in range(self.length):
            if index == len(self._held):  # sample 0 alone, as a resume needs no more of them; then one a worker
                indices = range(index, min(index + self._count, self.length) if index else 1)
                self._held.extend(self._fetch(indices))
            yield self._held[index]

    def last_written(self, draft: Draft) -> Sample | None:
        return self._fetch(range(draft.done - 1, draft.done))[0] if self._count else super().last_written(draft)

    def fill(self, draft: Draft) -> Generator[Written, None, None]:
        yield from super().fill(draft)  # with workers, only what `head` has taken
        if self._first == self.length:
            return
        workers, step = self._started(), 1

        def jobs() -> Iterator[SampleRange]:
            start = self._first
            while start < self.length:
                stop = start + max(min(step, (self.length - start) // (2 * self._count)), 1)
                yield SampleRange(start, stop, draft.store.identity.id, draft.inferred)
                start = stop

        def timed(job: SampleRange) -> Written:
            nonlocal step
            began = time.monotonic()
            written = workers(job)
            pace = (job.stop - job.start) / max(time.monotonic() - began, 1e-6)
            step = min(int(pace * sample_writer.PIECE_SECONDS), 4 * (job.stop - job.start), _MOST_ROWS)
            return written

        try:
            with contextlib.closing(in_order(timed, jobs(), self._count, 2 * self._count, workers.kill)) as results:
                for written in results:
                    self._first = written.stop
                    yield written
        finally:
            self.close()

    def close(self) -> None:
        if self._workers:
            self._workers.close()
            self._workers = None

    def _fetch(self, indices: range) -> list[Sample]:
        workers = self._started()
        with contextlib.closing(in_order(workers, indices, len(indices), len(indices), workers.kill)) as found:
            return list(found)

    def _started(self) -> Workers:
        self._workers = self._workers or Workers(self._writer, self._count)
        return self._workers

    def _skip(self, count: int) -> None:
        self._first += count
        self._samples = map(self._writer.sample, () if self._count else range(self._first, self.length))


def feed_of(path: str, dataset: Any, take: Take, workers: int) -> Iterated:
    kinds = {base.__name__ for base in type(dataset).__mro__}
    # torch's IterableDataset inherits a __getitem__ that only raises, and Hugging Face's has one for columns.
    if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and "IterableDataset" not in kinds:
        return Indexed(path, dataset, take, workers)
    return Iterated(dataset, take)
