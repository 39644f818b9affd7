"""Who is fetching which pages, so that the threads and processes of a machine do not all fetch the same."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator

from memmapdict.remote.cache_folder import CachedFile, CacheFolder

#: A file, a first page and a count.
Run = tuple[CachedFile, int, int]


class Claims:
    """Those of one fetch, for a `with` block. They only save work, and they end with their process."""

    def __init__(self, folder: CacheFolder) -> None:
        self._locks = folder.claims()
        self._refused: list[Run] = []

    def __enter__(self) -> Claims:
        return self

    def __exit__(self, *error: object) -> None:
        self._locks.release()

    def take(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Those that are still missing and that nobody else has claimed, each claimed when it is asked for."""
        for run in runs:
            file, first, count = run
            if not self._locks.take(_place_of(run), count):
                self._refused.append(run)
            elif file.has_pages(first, count):
                self.release([run])
            else:
                yield run

    def release(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self._locks.give(_place_of(run), run[2])

    def wait_for_others(self, deadline: float, stopped: Callable[[], bool]) -> bool:
        """Wait until one of the runs that others had claimed is free. False if there were none."""
        while self._refused and time.monotonic() <= deadline and not stopped():
            time.sleep(0.002)
            if self._locks.take(_place_of(self._refused[-1]), self._refused[-1][2]):
                break
        return bool(self._refused)


def _place_of(run: Run) -> int:
    """Files share the places of one lock file. If two were to clash, one would only wait a little."""
    return (run[0].file_id[1] % (1 << 28) << 34) + run[1]
