"""The cache that remote files are read through. It is an `engine.cached.Cache`, on the files of a `CacheFolder`."""

from __future__ import annotations

import errno
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from memmapdict import kernels, system
from memmapdict.engine.cached import Wanted
from memmapdict.errors import NoSpaceError
from memmapdict.kernels.interface import MARKED_BYTES as PAGE
from memmapdict.kernels.interface import Presence
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy
from memmapdict.remote import page_runs
from memmapdict.remote.cache_folder import Arrived, CachedFile, CacheFolder, name_of
from memmapdict.remote.cache_settings import LEAST_BYTES, checked_size, default_directory, usual_directory
from memmapdict.remote.download import Download, Run
from memmapdict.remote.file_spans import FileSpans, bytes_in, file_of, pieces, seemingly_missing, spans_of, start_of
from memmapdict.remote.service import RemoteFile
from memmapdict.system import limits
from memmapdict.system.memory_map import span_of
from memmapdict.system.paths import PathLike, absolute

#: The most that is fetched before it is copied; and beyond that, for one who will read all of a store.
_MOST_FETCHED, _MOST_AHEAD = 128 << 20, 512 << 20
#: How much of a store its readers are taken to want in the end, at the least.
_ASSUMED_SHARE = 0.25
_MOST_FRUITLESS_ROUNDS = 100
_in_use: weakref.WeakValueDictionary[object, Cache] = weakref.WeakValueDictionary()


def cache_at(directory: PathLike | None = None, size: int | str | None = None) -> Cache:
    """The one object in this process for these settings. It touches no disk yet."""
    given = None if directory is None else absolute(directory)
    settings = given, given or usual_directory(), None if size is None else checked_size(size)
    return _in_use.setdefault(settings, Cache(*settings))


class Cache:
    def __init__(self, given: str | None, place: str, size: int | None) -> None:
        self._given, self._place, self._size = given, place, size
        self._files: weakref.WeakValueDictionary[bytes, CachedFile] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine has its own default place."""
        return cache_at, (self._given, self._size)

    @lazy
    def directory(self) -> str:
        return self._given or default_directory(self._place)

    @lazy
    def limit(self) -> int:
        """By default, half of the space that it could have."""
        if self._size:
            return self._size
        return max((system.filesystem(self.directory).free_bytes(with_reserve=False) + self._used()) // 2, LEAST_BYTES)

    @lazy
    def _folder(self) -> CacheFolder:
        limits.require("free mapped pages", "Reading rows from a URL", "Fetch the store with md.copy(url, path).")
        return CacheFolder(self.directory)

    def map(self, remote: RemoteFile) -> Array:
        """All its bytes, with holes. Only the engine may read them."""
        return self._mapped(remote).data()

    def read(self, remote: RemoteFile, start: int, size: int) -> bytes:
        """Up to `size` bytes."""
        out = np.empty(max(min(size, remote.size - start), 0), np.uint8)
        self.copy([Wanted(self.map(remote), np.array([start]), np.array([len(out)]), out, np.zeros(1, INT64))])
        return out.tobytes()

    def usage(self) -> dict[str, int]:
        """The disk space that it has for each URL."""
        return self._folder.usage()

    def clear(self) -> int:
        """Returns the bytes that were freed. Readers go on, and fetch again."""
        before = sum(self.usage().values())
        self._folder.clear()
        return before

    def holds(self, array: Array) -> bool:
        return file_of(array) is not None

    def is_outdated(self, array: Array) -> bool:
        return bool((file := file_of(array)) and file.outdated)

    def presence(self, arrays: Sequence[Array]) -> Presence | None:
        files = [file_of(array) if array.size else None for array in arrays]
        if not (first := next(filter(None, files), None)):
            return None
        marks: list[Array | None] = []
        for array, file in zip(arrays, files, strict=True):
            if file is None:
                marks.append(None)
            elif file.evictions is first.evictions:
                marks.append(file.marks()[start_of(array, file) // PAGE :])
            else:  # the folder was removed between the two, so one is outdated, as `copy` will find
                marks.append(np.zeros(span_of(array) // PAGE + 2, np.uint8))
        return Presence(first.evictions, marks)

    def copy(self, wanted: Sequence[Wanted]) -> None:
        left, fruitless = spans_of(wanted), 0
        while left:
            pending, left = left, []
            for piece in pieces(pending, self._piece_pages):
                self._fill(piece, 0, bool)
                left += filter(None, map(self._copy_present, piece))
            fruitless = fruitless + 1 if bytes_in(left) == bytes_in(pending) else 0
            if fruitless > _MOST_FRUITLESS_ROUNDS:
                problem = "other readers evict pages before they can be read. Give a larger cache_size"
                raise NoSpaceError(errno.ENOSPC, problem, self.directory)

    def fetch(self, wanted: Sequence[Wanted], share: float, stopped: Callable[[], bool]) -> int:
        total = 0
        for piece in pieces(spans_of(list(map(seemingly_missing, wanted))), self._piece_pages):
            if total < self.limit // 2 and not stopped():
                self._fill(piece, share, stopped)
            total += sum(int(page_runs.new_pages(spans.starts, spans.sizes)[1].sum()) for spans in piece) * PAGE
        return max(total, sum(int(own.sizes.sum()) for own in wanted))

    @property
    def _piece_pages(self) -> int:
        return min(self.limit // 8, _MOST_FETCHED) // PAGE

    @property
    def _wasted_pages(self) -> int:
        """The most that one trip fetches only to save requests. They push out pages that are wanted."""
        return min(self.limit // 256, _MOST_FETCHED // 2) // PAGE

    def _used(self) -> int:
        return sum(self.usage().values())

    def _mapped(self, remote: RemoteFile) -> CachedFile:
        """The mapping of the file that is in the folder now."""
        name = name_of(remote)
        if (file := self._files.get(name)) and not file.is_in_place():
            file.outdated = True
        if not file or file.outdated or file.remote != remote:
            file = self._files[name] = self._with_room(lambda: self._folder.map(remote, self.limit))
        return file

    def _current(self, file: CachedFile) -> CachedFile:
        if file.outdated or not file.is_in_place():
            file.outdated = True
            return self._mapped(file.remote)
        return file

    def _copy_present(self, spans: FileSpans) -> FileSpans | None:
        """Copy those that are there, and return the rest."""
        file = self._current(spans.file)
        while True:
            evictions = kernels.load(file.evictions, 0)
            absent = page_runs.missing(file.marks(), spans.starts, spans.sizes)
            lacking = page_runs.touching(absent, spans.starts, spans.sizes) if len(absent) else None
            present = spans if lacking is None else spans.some(~lacking)
            kernels.load(file.evictions, 0)  # no byte may be read before its mark
            kernels.copy_spans(file.data(), present.starts, present.sizes, spans.out, present.places)
            if kernels.load(file.evictions, 0) == evictions:
                return None if lacking is None else spans.some(lacking)

    def _fill(self, piece: list[FileSpans], share: float, stopped: Callable[[], bool]) -> None:
        """Fetch what is missing, or wait for those who are at it."""
        download = Download(self._folder, self._keep, stopped)
        while (runs := self._runs(piece, share)) and download.get(runs):
            pass

    def _keep(self, runs: list[Arrived]) -> None:
        self._with_room(lambda: self._folder.write(runs, self.limit))

    def _runs(self, piece: list[FileSpans], share: float) -> list[Run]:
        """The requests for what is missing."""
        absent: dict[CachedFile, Array] = {}
        for spans in piece:
            file = self._current(spans.file)
            if len(pages := page_runs.missing(file.marks(), spans.starts, spans.sizes)):
                absent[file] = np.union1d(absent[file], pages) if file in absent else pages
        if not absent:
            return []
        files = list(absent)
        marks, spare = [file.marks() for file in files], self._spare_pages(files, share)
        wider = page_runs.widened(marks, list(absent.values()), spare, max(share, _ASSUMED_SHARE))
        return [Run(files[at], first, count) for at, first, count in page_runs.runs(wider, self._wasted_pages)]

    def _spare_pages(self, files: list[CachedFile], share: float) -> int:
        """How many pages to fetch that are not wanted yet.

        Where all can be kept, that grows with what has been fetched, so one batch costs little more than its rows, and
        many end up with few, large requests. A reader who is known to want much of the store starts with more.
        """
        if sum(file.size for reference in self._files.valuerefs() if (file := reference())) > self.limit:
            return min(16, self._wasted_pages)
        earned = min(max(sum(file.fetched for file in files) // 4, 64), self._piece_pages // 2)
        return max(earned, int(share * min(_MOST_AHEAD, self.limit // 4)) // PAGE)

    def _with_room(self, change: Callable[[], Any]) -> Any:
        """If the disk fills, the cache makes do with less than it has."""
        while True:
            try:
                return change()
            except OSError as error:
                if error.errno not in system.NO_SPACE:
                    raise
                smaller = min(self._used(), self.limit) * 3 // 4
                if smaller < LEAST_BYTES or error.errno == errno.EFBIG:
                    problem = f"{os.strerror(error.errno)} for the cache. Free some, or give cache= another directory"
                    raise NoSpaceError(error.errno, problem, self.directory) from None
                self.__dict__["limit"] = smaller
