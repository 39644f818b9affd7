"""Waiting for what other processes do. Looking now and then leaves nothing behind when a process is killed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from memmapdict.batch.arguments import check_float

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02


def seconds(timeout: Any) -> float:
    """A user's timeout, checked."""
    return math.inf if timeout is None or timeout == math.inf else check_float("timeout", timeout)


def poll(ready: Callable[[], bool], timeout: float, check: Callable[[], object]) -> bool:
    """Whether `ready` came true in time. Before each pause, `check` may raise."""
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
    while not ready():
        check()
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, _LONGEST_PAUSE)
    return True
