"""Runs jobs ahead of their consumer in threads, and gives the results in order.

Not on `ThreadPoolExecutor`: at exit that waits for its jobs before anything can interrupt them.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from memmapdict.batch.devices import as_caller

Job = TypeVar("Job")
Result = TypeVar("Result")
#: A job this quick is not worth a handover between threads. And how far behind that pace jobs may fall in all.
_QUICK_SECONDS, _PATIENCE_SECONDS = 0.0004, 0.01
#: How many jobs wait for a server at a time.
_WAITING_THREADS = 64
#: Receives a job's result and its error.
_Reply = SimpleQueue[tuple[Any, BaseException | None]]


def in_order(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    threads: int,
    ahead: int,
    interrupt: Callable[[], None] | None = None,
) -> Generator[Result, None, None]:
    """While the consumer has one result, at most the next `ahead` jobs have been started.

    Closing the generator ends the threads. Before the end, it calls `interrupt` to make the jobs under way return.
    """
    jobs, runner = iter(jobs), PrefetchThreads(work, interrupt)
    pending: deque[_Reply] = deque()
    try:
        runner.start(threads)
        while True:
            pending.extend(map(runner.submit, itertools.islice(jobs, ahead + 1 - len(pending))))
            if not pending:
                runner.interrupt = None
                return
            result, error = pending.popleft().get()
            if error is not None:
                raise error
            yield result
    finally:
        runner.stop()


def in_order_once_slow(work: Callable[[Job], Result], jobs: Iterable[Job], ahead: int) -> Generator[Result, None, None]:
    """In the consumer's own thread for as long as the jobs are quick, or if none may run `ahead`. Then in another."""
    jobs, behind = iter(jobs), 0.0
    for job in jobs:
        began = time.perf_counter()
        result = work(job)
        behind = max(behind + time.perf_counter() - began - _QUICK_SECONDS, 0.0)
        yield result
        if ahead and behind > _PATIENCE_SECONDS:
            del result
            yield from in_order(work, jobs, 1, ahead)


def side_by_side(work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """For work that is nearly all waiting for a server."""
    return list(in_order(work, jobs, min(len(jobs), _WAITING_THREADS), len(jobs)) if len(jobs) > 1 else map(work, jobs))


class PrefetchThreads:
    def __init__(self, work: Callable[[Any], Any], interrupt: Callable[[], None] | None) -> None:
        self._work, self.interrupt, self._owner = work, interrupt, os.getpid()
        self._queue: SimpleQueue[tuple[Callable[[], Any], _Reply] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stopped = False

    def start(self, count: int) -> None:
        _running.add(self)
        for _ in range(count):
            thread = threading.Thread(target=self._serve, name="memmapdict", daemon=True)
            thread.start()
            self._threads.append(thread)

    def submit(self, job: Any) -> _Reply:
        if self._stopped or os.getpid() != self._owner:
            raise RuntimeError("this loop's threads are gone: it cannot go on in a forked child, or during exit")
        reply: _Reply = SimpleQueue()
        self._queue.put((functools.partial(as_caller(self._work), job), reply))
        return reply

    def stop(self) -> None:
        """The garbage collector may call this: in a forked child, or in one of these very threads."""
        if self._stopped or os.getpid() != self._owner:
            return
        self._stopped = True
        self._queue.put(None)
        if self.interrupt:
            self.interrupt()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        _running.discard(self)

    def _serve(self) -> None:
        while (task := self._queue.get()) and not self._stopped:
            try:
                task[1].put((task[0](), None))
            except BaseException as error:
                task[1].put((None, error))
            del task
        self._queue.put(None)  # for the next thread


_running: set[PrefetchThreads] = set()


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside torch when the interpreter goes would abort the process."""
    for runner in list(_running):
        runner.stop()
