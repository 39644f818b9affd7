"""One job for each row, shared among threads. For libraries that let go of the GIL."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from memmapdict import kernels, system

T = TypeVar("T")


@functools.lru_cache(maxsize=1)
def _pool(helpers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(helpers, "memmapdict-codec")


system.after_fork(_pool.cache_clear)


def for_each(work: Callable[[int], T], count: int, share: bool = True) -> list[T]:
    """`work` of each number below `count`, or the error of the lowest that fails. None of it runs after the return.

    The caller works too, and waits only for helpers that have begun: so it needs none, as when Python is exiting.
    """
    threads = kernels.get_threads() if share and count > 1 else 1
    if threads == 1:
        return list(map(work, range(count)))
    results: list[Any] = [None] * count
    waiting, errors = deque(range(count)), dict[int, Exception]()

    def drain(busy: contextlib.AbstractContextManager[Any]) -> None:
        with busy, contextlib.suppress(IndexError):  # nothing is waiting
            while True:
                number = waiting.popleft()
                try:
                    results[number] = work(number)
                except Exception as error:
                    errors[number] = error
                    waiting.clear()

    locks = [threading.Lock() for _ in range(min(threads, count) - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # no thread can be had
            for lock in locks:
                _pool(threads - 1).submit(drain, lock)
        drain(contextlib.nullcontext())
    finally:
        waiting.clear()
        for lock in locks:
            with lock:
                pass
    if errors:
        raise errors.pop(min(errors))
    return results
