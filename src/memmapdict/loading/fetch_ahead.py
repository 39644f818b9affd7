"""Brings the rows of coming batches into a cache, many batches at a time, so that few requests fetch them."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Generator, Iterator

import numpy as np

from memmapdict.container.display import human_bytes
from memmapdict.engine.cached import fetch_rows
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.errors import warn
from memmapdict.loading.batch_reader import Job
from memmapdict.loading.order import MIXED_BLOCKS
from memmapdict.workers.prefetch import in_order

_MOST_BYTES, _MOST_ROWS = 64 << 20, 1 << 15
#: One group's slowest requests overlap the next group's.
_THREADS = 2


def warn_of_large_blocks(plan: Plan, rows: Selection, block: int) -> None:
    """A cache must keep the blocks that are being mixed, and those that come next. Only dense leaves are counted."""
    room, row_bytes = _room(plan), plan.row_bytes * math.prod(rows.shape[1:])
    most = room // 4 // max(MIXED_BLOCKS * row_bytes, 1)
    if block > max(most, 1) and rows.shape[0] * row_bytes > room:
        warn(
            f"block={block} mixes {MIXED_BLOCKS} runs of rows at a time, and a cache of {human_bytes(room)} cannot "
            f"keep those and the next, so rows will be fetched again and again. Pass block={max(most, 1)} or less, or "
            "a larger cache_size."
        )


def fetched_ahead(plan: Plan, jobs: Iterator[Job], rows: int, ahead: int) -> Generator[Job, None, None]:
    """The same jobs, each once the rows that it wants soon have been fetched into the plan's caches.

    They have about `rows` rows. The first does not wait, nor do the `ahead` that start with it,
    and they have the network to themselves.
    """
    first = list(itertools.islice(jobs, 1 + ahead))
    yield from first
    room = _room(plan)
    share = min(rows / max(sum(table.slots for table in dict.fromkeys(plan.source.tables()) if table.cache), 1), 1)
    stop, most_bytes, most_jobs = threading.Event(), min(room // 32, _MOST_BYTES), 4

    def fetch(group: list[Job]) -> list[Job]:
        nonlocal most_jobs
        soon = np.concatenate([job.soon.ravel() for job in group])
        size = fetch_rows(plan.stored(soon), share, stop.is_set) if soon.size else 0
        most_jobs = int(len(group) * min(most_bytes / max(size, 1), _MOST_ROWS / max(soon.size, 1)))
        return group

    def groups() -> Iterator[list[Job]]:
        group = [*first, *itertools.islice(jobs, 1)]
        while group:
            yield group
            group = list(itertools.islice(jobs, max(min(2 * len(group), most_jobs), 1)))

    with contextlib.closing(in_order(fetch, groups(), _THREADS, _THREADS, stop.set)) as fetched:
        yield from itertools.islice(itertools.chain.from_iterable(fetched), len(first), None)


def _room(plan: Plan) -> int:
    return min(table.cache.limit for table in plan.source.tables() if table.cache)
