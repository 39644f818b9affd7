"""Keeping sampling and adding at a set ratio, across processes.

Nothing is reserved, so a process that is killed holds nothing: the count of rows added is the ring's own, and that of
samples rises after they are drawn. A side waits only while it is ahead already, and then makes its call whole, of any
size. The two cannot both be ahead, so they never wait for each other.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import TypeVar

from memmapdict import kernels
from memmapdict.errors import warn
from memmapdict.replay.files import SAMPLED, Limit
from memmapdict.replay.ring import Ring
from memmapdict.replay.waiting import poll

T = TypeVar("T")
#: A wait with no timeout says what it is for after so many seconds.
_PATIENCE = 60


class Limiter:
    """The waits call `check` each time that they look. It raises if there is no point in going on."""

    def __init__(self, ring: Ring, limit: Limit) -> None:
        self._ring, self._counters = ring, ring.arrays["counters"]
        self._ratio, self._min_size, self._slack = limit
        self._thread = threading.local()

    def wait_to_add(self, timeout: float | None, check: Callable[[], object]) -> None:
        if not self._may_add():
            self._wait(self._may_add, timeout, check, "adding", "samples to be drawn")

    def wait_to_sample(self, timeout: float | None, check: Callable[[], object]) -> None:
        if not self._may_sample() and not getattr(self._thread, "has_waited", False):
            self._wait(self._may_sample, timeout, check, "sampling", "rows to be added")

    def without_waiting(self, sample: Callable[[], T]) -> T:
        """Make a sample that has been waited for already, perhaps by another thread."""
        try:
            self._thread.has_waited = True
            return sample()
        finally:
            self._thread.has_waited = False

    def count(self, samples: int) -> None:
        if self._ring.store.writable:
            self._ring.store.locked(self._count, samples)

    def forgive(self) -> None:
        """When nothing can be drawn: if adding waits, the rows so far earn no samples, or it would wait for ever."""
        if not self._may_add():
            self._ring.store.locked(lambda: self._count(max(math.floor(self._lead() * self._ratio) + 1, 0)))

    def start_anew(self) -> None:
        """Under the lock: count as if the buffer were new."""
        kernels.store(self._counters, SAMPLED, math.ceil(self._ring.live()[1] * self._ratio))

    def check_reachable(self, size: int) -> None:
        """Raise if the buffer cannot grow to this size before something is sampled, and nothing ever was."""
        most = self._min_size + self._slack
        if size > max(most, len(range(*self._ring.live()))) and not kernels.load(self._counters, SAMPLED):
            raise ValueError(
                f"{self._ring.path} holds back adding at {most:,} rows until something is sampled, so it would never "
                f"have {size:,}. Make it with min_size={size}, and sampling itself waits for that many."
            )

    def _lead(self) -> float:
        """By how many rows adding is ahead of sampling."""
        return self._ring.live()[1] - self._min_size - kernels.load(self._counters, SAMPLED) / self._ratio

    def _may_add(self) -> bool:
        return self._lead() < self._slack or self._too_small() or not self._ring.store.writable

    def _may_sample(self) -> bool:
        return (self._lead() >= -self._slack and not self._too_small()) or not self._ring.store.writable

    def _too_small(self) -> bool:
        ring = self._ring
        first, stop = ring.live()
        if stop - first < self._min_size and first and ring.look_for_fields():  # perhaps only during a write
            first, stop = ring.under_lock(ring.live)
        return stop - first < self._min_size

    def _count(self, samples: int) -> None:
        if self._ring.store.writable:  # a seal's checksums cover the count
            if self._ring.store.shared:
                self._ring.store.keep_turn()
            kernels.store(self._counters, SAMPLED, kernels.load(self._counters, SAMPLED) + samples)

    def _wait(
        self, may: Callable[[], bool], timeout: float | None, check: Callable[[], object], side: str, wanted: str
    ) -> None:
        patience = _PATIENCE if timeout is None else timeout
        if poll(may, patience, check):
            return
        if (size := len(range(*self._ring.live()))) < self._min_size:
            cause = f"The buffer has {size:,} rows, and its min_size is {self._min_size:,}."
        else:
            settings = f"samples_per_insert={self._ratio} and slack={self._slack}"
            cause = f"It is {math.ceil(abs(self._lead())):,} rows ahead, with {settings}."
        cause += " Only another process or thread can end the wait."
        if side == "adding" and not kernels.load(self._counters, SAMPLED):
            cause += " If sampling starts after a warm-up, make the buffer with that many rows as its min_size."
        problem = f"{self._ring.path}: {side} has waited {patience:g} s for more {wanted}. {cause}"
        if timeout is not None:
            raise TimeoutError(problem)
        warn(f"{problem} It goes on waiting.")
        poll(may, math.inf, check)
