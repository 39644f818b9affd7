"""Fetches runs of pages, each under a claim, so that the threads and processes of a machine do not all fetch the same.

Claims only save work, and end with their process.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from memmapdict.kernels.interface import MARKED_BYTES as PAGE
from memmapdict.remote.cache_folder import Arrived, CachedFile, CacheFolder
from memmapdict.remote.service import Range
from memmapdict.remote.transfers import get_ranges
from memmapdict.system.lock import RangeLocks

#: What arrives is kept once there is this much, or after so long, since each write takes the cache's lock.
_KEPT_BYTES, _KEPT_SECONDS = 2 << 20, 0.02
#: How long to wait for pages that others have claimed. They may have been stopped.
PATIENCE_SECONDS = 10.0


class Run(NamedTuple):
    file: CachedFile
    first: int
    pages: int

    @property
    def claim(self) -> tuple[int, int]:
        """Files share the places of one lock file. If two were to clash, one would only wait a little."""
        return (self.file.file_id[1] % (1 << 28) << 34) + self.first, self.pages

    @property
    def range(self) -> Range:
        remote = self.file.remote
        return Range(remote, self.first * PAGE, min((self.first + self.pages) * PAGE, remote.size))


class Download:
    def __init__(self, folder: CacheFolder, keep: Callable[[list[Arrived]], None], stopped: Callable[[], bool]) -> None:
        self._folder, self._keep, self._stopped = folder, keep, stopped
        self._patience = PATIENCE_SECONDS

    def get(self, runs: list[Run]) -> bool:
        """Fetch those that nobody else is fetching, and wait for the rest. True if some may still be missing."""
        asked: list[Run] = []
        refused: list[Run] = []

        def ranges() -> Iterator[Range]:
            for run in runs:
                if not claims.take(*run.claim) and self._patience > 0:
                    refused.append(run)
                elif run.file.has_pages(run.first, run.pages):
                    claims.give(*run.claim)
                else:
                    asked.append(run)
                    run.file.fetched += run.pages
                    yield run.range

        with self._folder.claims() as claims, contextlib.closing(get_ranges(ranges())) as bunches:
            for arrived in self._in_lots(bunches):
                self._keep([(asked[at].file.remote, asked[at].first, data) for at, data in arrived])
                for at, _ in arrived:
                    claims.give(*asked[at].claim)
            self._wait_for(refused, claims)
        return bool(refused) and not self._stopped()

    def _in_lots(self, bunches: Iterator[list[tuple[int, bytes]]]) -> Iterator[list[tuple[int, bytes]]]:
        lot: list[tuple[int, bytes]] = []
        size, since = 0, time.monotonic()
        for bunch in bunches:
            lot, size = lot + bunch, size + sum(len(data) for _, data in bunch)
            if size >= _KEPT_BYTES or (lot and time.monotonic() > since + _KEPT_SECONDS):
                yield lot
                lot, size, since = [], 0, time.monotonic()
            if self._stopped():
                break
        if lot:
            yield lot

    def _wait_for(self, runs: list[Run], claims: RangeLocks) -> None:
        deadline = time.monotonic() + self._patience
        for run in runs:
            while not claims.take(*run.claim) and time.monotonic() < deadline and not self._stopped():
                time.sleep(0.002)
            claims.give(*run.claim)
        self._patience = deadline - time.monotonic()
