"""How many threads a large copy may use."""

from __future__ import annotations

import math
import operator
import os
import sys
import time

from memmapdict import system

MOST_THREADS = 256
_MOST_BY_DEFAULT = 8  # a copy is bound by memory, which a few cores saturate
_QUOTA_SECONDS = 2.0  # reading the quota takes as long as copying a megabyte, so it is remembered


class _Policy:
    def __init__(self) -> None:
        self.chosen: int | None = None
        self.forked = False
        self.ceiling = 1
        self.expires = -math.inf

    def note_fork(self) -> None:
        self.forked = True


_policy = _Policy()
system.after_fork(_policy.note_fork)


def set_threads(n: int | None) -> None:
    """Choose how many threads a large copy may use, as `MEMMAPDICT_THREADS` does at import.

    Args:
        n: From 1 to 256, the caller's own included. `None` goes back to the default, which `get_threads` describes.

    Raises:
        ValueError: `n` is out of that range.
        TypeError: `n` is not an integer.

    Example:
        >>> md.set_threads(2)
        >>> md.get_threads()
        2
        >>> md.set_threads(None)
    """
    if n is not None:
        n = operator.index(n)
        if not 1 <= n <= MOST_THREADS:
            raise ValueError(f"the number of threads must be from 1 to {MOST_THREADS}, or None; got {n}")
    _policy.chosen = n


def get_threads() -> int:
    """How many threads a large copy may use now.

    Returns:
        The number that was set. Failing that, 1 in a forked child or a `DataLoader` worker, and elsewhere as many as
        the CPU affinity and quota allow, up to 8.

    Example:
        >>> md.get_threads() >= 1
        True
    """
    if _policy.chosen is not None:
        return _policy.chosen
    if _policy.forked:
        return 1
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if worker_info is not None and worker_info() is not None:
        return 1
    now = time.monotonic()
    if now >= _policy.expires:
        _policy.ceiling = max(1, int(min(system.cpu_quota(), _MOST_BY_DEFAULT)))
        _policy.expires = now + _QUOTA_SECONDS
    return min(system.usable_cpus(), _policy.ceiling)


def _follow_environment() -> None:
    text = os.environ.get("MEMMAPDICT_THREADS", "").strip()
    try:
        set_threads(int(text) if text else None)
    except ValueError:
        raise ValueError(f"MEMMAPDICT_THREADS must be a whole number from 1 to {MOST_THREADS}; got {text!r}") from None


_follow_environment()
