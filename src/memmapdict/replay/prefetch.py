"""An endless iterator of samples, made ahead by a thread."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from memmapdict.batch.devices import as_caller


def endless(sample: Callable[[], Any], prefetch: int, wait: Callable[[], None]) -> Generator[Any, None, None]:
    """Batches for ever, `prefetch` of them made ahead by a thread that ends with the iterator. `wait` precedes each."""
    while not prefetch:
        wait()
        yield sample()
    pool, process, exiting = ThreadPoolExecutor(1, "memmapdict-replay"), os.getpid(), sys.is_finalizing
    ahead: collections.deque[Future[Any]] = collections.deque()
    try:
        while os.getpid() == process:
            wait()
            ahead.extend(pool.submit(as_caller(sample)) for _ in range(prefetch + 1 - len(ahead)))
            yield ahead.popleft().result()
    finally:
        if not exiting() and os.getpid() == process:  # at exit the thread has ended, and modules are half gone
            pool.shutdown(wait=False, cancel_futures=True)
    yield from endless(sample, prefetch, wait)  # in a forked child, which has no such thread
