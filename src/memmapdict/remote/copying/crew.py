"""The threads of one copy: they share a progress bar, and all stop when one fails or the user interrupts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from memmapdict.disk import scan
from memmapdict.workers.prefetch import in_order

Job = TypeVar("Job")
Result = TypeVar("Result")
_THREADS = 8


class _StoppedError(Exception):
    """Ends a job when another has failed. No caller of `copy` sees it."""


class Crew:
    def __init__(self) -> None:
        self._failures: list[BaseException] = []
        self._advance: scan.Advance = int
        self._lock = threading.Lock()
        #: Held while a file's bytes move. Stores and their files both go side by side, and this bounds the memory.
        self.turn = threading.Semaphore(_THREADS)

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
        """A job may call this too. It raises the first error of any job, once all have ended."""

        def guarded(job: Job) -> Result:
            try:
                self.advance(0)
                return work(job)
            except BaseException as error:
                self._failures.append(error)
                raise

        if len(jobs := list(jobs)) < 2:
            return list(map(guarded, jobs))
        try:
            return list(in_order(guarded, jobs, min(len(jobs), _THREADS), len(jobs), self._stop))
        except _StoppedError:
            pass
        raise self._failures[0]

    def advance(self, size: int) -> None:
        """Count bytes as done. This is also where a job is stopped."""
        if self._failures:
            raise _StoppedError
        with self._lock:
            self._advance(size)

    def counted(self, pieces: Iterable[bytes], shown: bool = True) -> Iterator[bytes]:
        for piece in pieces:
            self.advance(len(piece) * shown)
            yield piece

    @contextlib.contextmanager
    def progress(self, label: str, total: int, always: bool = False) -> Iterator[None]:
        with scan.progress(label, total, always and total > 0) as self._advance:
            yield

    def _stop(self) -> None:
        self._failures.append(_StoppedError())
