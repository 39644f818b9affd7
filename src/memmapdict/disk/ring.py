"""Reading a ring with no lock: copy rows, then see whether a writer has claimed their slots or updated any."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from memmapdict import kernels
from memmapdict.disk.state import CLAIMED, COMMITTED, UNDER_WAY, UPDATES
from memmapdict.disk.store import Store
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array

T = TypeVar("T")
#: After this many tries at outrunning the writers, a reader takes their lock.
TRIES = 8
#: What was copied; an id that none of its rows depends on anything older than; and for each row the oldest such id.
Copied = tuple[T, int, Any]


class TooFewRows(ValueError):
    """The live rows do not include what was asked for."""


class _Updated(Exception):
    """An update was under way at some moment of a copy, or another host has had a turn."""


class Readable(Protocol):
    """A ring: its store and capacity, the words of its state, and its way to run a function while no writer does."""

    store: Store
    capacity: int
    counters: Array
    #: The same words, for where the loads beside them are the fences.
    words: memoryview

    def under_lock(self, work: Callable[..., T], *arguments: Any) -> T: ...


def live_ids(ring: Readable) -> tuple[int, int]:
    """The id of the oldest row, and the one after the newest."""
    stop = kernels.load(ring.counters, COMMITTED)
    first = kernels.load(ring.counters, CLAIMED) - ring.capacity
    return 0 if first < 0 else first if first < stop else stop, stop


def read_live(
    ring: Readable,
    copy: Callable[[int, int, Array | None], Copied[T]],
    patch: Callable[[T, Array, T], None] | None = None,
    tries: int = TRIES,
) -> T:
    """What `copy(first, stop, None)` gives for the live ids, with no row that a writer has torn.

    Torn rows are read again: all of them anew, or with `patch(result, positions, others)`, only those that `copy` is
    then given the positions of. After `tries` that happens under the lock. So it does at once after `TooFewRows` or an
    `IndexError`, which may be only because a write that is under way has evicted so much; and after a
    `FormatError`, which may be of a compressed row that was torn.

    An update may be of any row that the copy depends on, so all of it is made again. Updates are apt to come in a
    steady stream, and the second that a reader meets sends it to the lock, with the gate shut behind that one.
    """
    result: Any = None
    torn, under_lock = None, ring.under_lock
    while True:
        tries -= 1
        try:
            part, again = _copy(ring, copy, torn) if tries >= 0 else under_lock(_copy, ring, copy, torn, True)
        except _Updated:
            tries, under_lock = 1 if tries > 1 else 0, functools.partial(ring.store.gate.shut, ring.under_lock)
            continue
        except (TooFewRows, IndexError, FormatError):
            if tries < 0:
                raise
            tries = 0
            continue
        if patch is None or torn is None:
            result, torn = part, again if patch else None
        else:
            patch(result, torn, part)
            torn = None if again is None else torn[again]
        if again is None:
            return result


def _copy(
    ring: Readable, copy: Callable[..., Copied[T]], torn: Array | None, locked: bool = False
) -> tuple[T, Array | None]:
    version = ring.store.shared and ring.store.version_elsewhere()  # no lock holds back the pages of another host
    if (updates := ring.words[UPDATES]) != ring.store.updates_seen:
        if updates >= UNDER_WAY and not locked:
            raise _Updated
        ring.store.catch_up()
    result, least, ids = copy(*live_ids(ring), torn)
    intact = max(kernels.load(ring.counters, CLAIMED) - ring.capacity, 0)
    if (ring.words[UPDATES] != updates and not locked) or (version and version != ring.store.version_elsewhere()):
        raise _Updated
    if least >= intact or not len(again := np.flatnonzero(np.less(ids, intact))):
        return result, None
    return result, again
