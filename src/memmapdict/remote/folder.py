"""A store's folder in a bucket or on a web server, for passes over whole files. Nothing goes through the cache."""

from __future__ import annotations

import bisect
import contextlib
import errno
import posixpath
from collections.abc import Iterable, Sequence

import numpy as np

from memmapdict.disk import names, state
from memmapdict.disk.folder import OUR_NAME, Folder
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.remote.service import Range, RemoteFile, Service
from memmapdict.remote.transfers import read_ranges

#: The start of a file, with its header, comes with those of the files that are expected after it.
_HEAD_BYTES, _HEADS = 1 << 16, 256
#: The most that an open file holds, the most of that in one request, and the most requests for it.
_HELD_BYTES, _PIECE_BYTES, _PIECES = 1 << 25, 1 << 21, 1024
#: Scattered spans share a request if no more than this lies between them.
_GAP_BYTES = 1 << 16


class RemoteFolder(Folder):
    """Each file stays the version that was first found. Reading one that has changed since then is an error.

    `files` and `counters` are those that were found already. It is for one thread.
    """

    def __init__(
        self, service: Service, key: str, files: Iterable[RemoteFile] = (), counters: state.Snapshot | None = None
    ) -> None:
        self.service, self.key, self.path = service, key, service.url_of(key).rstrip("/")
        self._prefix = posixpath.join(key, "")
        self._files: dict[str, RemoteFile | None] = {file.key.removeprefix(self._prefix): file for file in files}
        self._counters = counters
        self._expected: list[str] = []
        self._heads: dict[str, bytes] = {}

    def file(self, name: str) -> RemoteFile | None:
        self.look_for([name])
        return self._files.get(name)

    def look_for(self, files: Iterable[str]) -> None:
        """Find out about many files at once."""
        unknown = [name for name in files if name not in self._files]
        if unknown and not self._is_listed:
            found = self.service.find([self._prefix + name for name in unknown])
            self._files.update(zip(unknown, found, strict=True))

    def expect(self, files: Iterable[str]) -> None:
        self._expected = list(files)
        self.look_for(self._expected)

    def open(self, name: str) -> _Reader:
        file = self._existing(name)
        if name not in self._heads:
            after = self._expected[self._expected.index(name) :][:_HEADS] if name in self._expected else [name]
            files = {each: found for each in after if each not in self._heads and (found := self.file(each))}
            if len(self._heads) + len(files) > 2 * _HEADS:
                self._heads.clear()
            heads = read_ranges([Range(each, 0, min(each.size, _HEAD_BYTES)) for each in files.values()])
            self._heads.update(zip(files, heads, strict=True))
        return _Reader(f"{self.path}/{name}", file, self._heads[name])

    def has(self, name: str) -> bool:
        return self.file(name) is not None

    def map(self, name: str, size: int) -> Array:
        return np.frombuffer(self.open(name).read(size), np.uint8)

    def counters(self) -> state.Snapshot:
        if self._counters is None:
            path = f"{self.path}/{names.STATE}"
            try:
                self._counters = state.parse(self.service.read(self._prefix + names.STATE, state.SIZE + 1)[1], path)
            except FileNotFoundError:
                raise FormatError(
                    f"{path} is missing, and it holds the store's length. Was the copy interrupted?"
                ) from None
        return self._counters

    def companions(self, expected: Iterable[str] = ()) -> dict[str, int]:
        if not self._is_listed:
            self.look_for(expected)
        found = {name: file.size for name, file in self._files.items() if file and file.size and _is_companion(name)}
        return dict(sorted(found.items()))

    def check_inside(self, name: str) -> None:
        """There are no links."""

    def _existing(self, name: str) -> RemoteFile:
        if (file := self.file(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "no such object", f"{self.path}/{name}")
        return file

    @lazy
    def _is_listed(self) -> bool:
        """Takes in all the files, where they can be listed."""
        if self.service.can_list:
            with contextlib.suppress(PermissionError):  # one may have leave to read, and none to list
                for file in self.service.files(self.key):
                    self._files.setdefault(file.key.removeprefix(self._prefix), file)
                return True
        return False


class _Reader:
    """It is `Readable`. A read that goes on from the last one fetches further ahead than that did."""

    def __init__(self, path: str, file: RemoteFile, head: bytes) -> None:
        self.path, self.size, self._file, self._head = path, file.size, file, head
        #: The pieces that it holds, in the order of their places, and those places.
        self._pieces, self._starts = [head], [0]
        self._ahead = _PIECE_BYTES // 8
        #: The spans that it was told of and has not fetched, with the next one last.
        self._coming: list[tuple[int, int]] = []

    def __enter__(self) -> _Reader:
        return self

    def __exit__(self, *error: object) -> None:
        self._pieces, self._starts = [self._head], [0]

    def expect(self, starts: Array, stops: Array) -> None:
        self._coming = list(zip(starts.tolist(), stops.tolist(), strict=True))[::-1]

    def read(self, size: int, offset: int = 0) -> bytes:
        parts, stop = [], min(offset + size, self.size)
        while offset < stop:
            at = bisect.bisect(self._starts, offset) - 1
            if part := self._pieces[at][offset - self._starts[at] : stop - self._starts[at]]:
                parts.append(part)
                offset += len(part)
            else:
                self._fetch(self._scattered(offset) or [self._onward(offset, stop)])
        return b"".join(parts)

    def _onward(self, start: int, stop: int) -> tuple[int, int]:
        goes_on = 0 <= start - self._starts[-1] - len(self._pieces[-1]) <= self._ahead
        self._ahead = min(self._ahead * 8, _HELD_BYTES) if goes_on else _PIECE_BYTES // 8
        return start, start + min(max(stop - start, self._ahead), _HELD_BYTES)

    def _scattered(self, offset: int) -> list[tuple[int, int]]:
        """As many of the expected spans as can be held, from the one that has `offset`. In order, and joined."""
        coming = self._coming
        while coming and not coming[-1][0] <= offset < coming[-1][1]:
            coming.pop()
        if not coming:
            return []
        coming[-1] = offset, coming[-1][1]
        spans, room, requests, end = [], _HELD_BYTES, 0, -_GAP_BYTES
        while coming and room > 0 and requests < _PIECES:
            start, stop = coming.pop()
            if stop - start > room:
                coming.append((start + room, stop))
                stop = start + room
            spans.append((start, stop))
            room -= stop - start
            requests += not 0 <= start - end < _GAP_BYTES
            end = stop
        spans.sort()
        joined, room = spans[:1], _HELD_BYTES // 2
        for start, stop in spans[1:]:
            if (gap := start - joined[-1][1]) <= min(_GAP_BYTES, room):
                joined[-1] = joined[-1][0], max(stop, joined[-1][1])
                room -= max(gap, 0)
            else:
                joined.append((start, stop))
        return joined

    def _fetch(self, spans: Sequence[tuple[int, int]]) -> None:
        ranges = [
            Range(self._file, at, min(at + _PIECE_BYTES, stop, self.size))
            for start, stop in spans
            for at in range(max(start, len(self._head)), min(stop, self.size), _PIECE_BYTES)
        ]
        self._pieces, self._starts = [self._head], [0]  # first, so that two lots are never held
        self._pieces += read_ranges(ranges)
        self._starts += [each.start for each in ranges]


def _is_companion(name: str) -> bool:
    top, *rest = name.split("/")
    return top.startswith(names.OWN) and top != names.MAP and bool(rest) and all(map(OUR_NAME.fullmatch, rest))
