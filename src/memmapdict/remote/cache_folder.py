"""The files of a cache, which any number of processes share, and any of which may be killed at any moment.

    memmapdict.lock     held for every change
    pages-BOOT/         nothing is synced, so what another boot wrote is dropped
        ledger          whose it is, the count of evictions, the log's head and tail, and the bytes in use
        log             the runs of pages that were written, oldest first
        claims          locks on the runs that are being fetched
        NAME            for each version of an object: a header, a mark for each page, and the pages, with holes

A run is logged, then written, then marked. It is unmarked, then the count of evictions rises, then it is punched. So a
reader that finds its marks set, and the count the same before that and after its copy, has read no hole.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import struct
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from memmapdict import system
from memmapdict.kernels.interface import MARKED_BYTES as PAGE
from memmapdict.kernels.types import Array
from memmapdict.remote.cache_ledger import Ledger, NoLedger
from memmapdict.remote.page_runs import LONGEST
from memmapdict.remote.service import RemoteFile
from memmapdict.system import lock, removal
from memmapdict.system.memory_map import MemoryMap

T = TypeVar("T")
#: An object, a first page, and the bytes from there on.
Arrived = tuple[RemoteFile, int, bytes]
#: The place in the log of a file's last run, where its pages start, and its URL or that of its store.
_HEADER = struct.Struct("<QQ1008s")
#: The blocks of the folders, the ledger and the two ends of the log.
_OWN_BYTES = 8 * PAGE
_TRIES = 50
_ADVICE = "Give cache= or MEMMAPDICT_CACHE a directory on a local disk."


class CachedFile(MemoryMap):
    """The mapping of an object's file."""

    #: Whether the file has been found to be gone.
    outdated = False
    #: The pages that this process has asked for.
    fetched = 0

    def __init__(self, opened: system.File, remote: RemoteFile, evictions: Array) -> None:
        super().__init__(opened, 0, _data_offset(remote) + remote.size, False)
        self.remote, self.evictions, self.start = remote, evictions, _data_offset(remote)

    def marks(self) -> Array:
        return np.asarray(self)[_HEADER.size : _HEADER.size + -(-self.remote.size // PAGE)]

    def has_pages(self, first: int, count: int) -> bool:
        return 0 not in bytes(system.bytes_at(self.address + _HEADER.size + first, count))

    def data(self) -> Array:
        return np.asarray(self)[self.start :]


class CacheFolder:
    def __init__(self, directory: str) -> None:
        self.directory, self.path = directory, f"{directory}/pages-{system.boot_id().hex()}"
        self._lock = f"{directory}/memmapdict.lock"
        #: The ledger that was last mapped, and its count of evictions.
        self._counter: tuple[object, Array] | None = None

    def map(self, remote: RemoteFile, limit: int) -> CachedFile:
        def work(ledger: Ledger) -> CachedFile:
            if not os.path.exists(path := self._path_of(name_of(remote))):
                self._make_room(ledger, _charge(0, 0), limit)
            with self._open(ledger, remote, path) as file:
                if not self._counter or self._counter[0] != ledger.file.id:
                    self._counter = ledger.file.id, ledger.map_evictions()
                return CachedFile(file, remote, self._counter[1])

        return self._locked(work)

    def write(self, runs: Sequence[Arrived], limit: int) -> None:
        """Keep these. Only a file's last page may be short.

        Runs are left out if they come to nearly all of `limit`, which a full disk may just have lowered.
        """
        kept: dict[RemoteFile, list[tuple[int, bytes]]] = {}
        needed = 0
        for remote, first, data in runs:
            charge = _charge(first, -(-len(data) // PAGE)) + (remote not in kept) * _charge(0, 0)
            if needed + charge <= limit * 3 // 4:
                kept.setdefault(remote, []).append((first, data))
                needed += charge

        def work(ledger: Ledger) -> None:
            self._make_room(ledger, needed, limit)
            for remote, own in kept.items():
                self._write(ledger, remote, own)

        self._locked(work)

    def claims(self) -> lock.RangeLocks:
        return self._locked(lambda _: lock.RangeLocks(f"{self.path}/claims", create=True))

    def usage(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for entry in os.scandir(self.path) if os.path.isdir(self.path) else ():
            with contextlib.suppress(FileNotFoundError, struct.error):
                if re.fullmatch("[0-9a-f]{32}", entry.name):
                    with system.File(entry.path) as file:
                        url = _HEADER.unpack(file.read(_HEADER.size))[2].rstrip(b"\0").decode(errors="replace")
                        found[url] = found.get(url, 0) + file.used_bytes()
        return dict(sorted(found.items()))

    def clear(self) -> None:
        if os.path.exists(self._lock):
            self._locked(lambda ledger: self._evict(ledger, 0))

    def _locked(self, work: Callable[[Ledger], T]) -> T:
        def with_ledger() -> T:
            holder = os.fstat(lock.held_here(self._lock).fileno()).st_ino  # type: ignore[union-attr]
            with contextlib.suppress(NoLedger), Ledger(self.path, holder) as ledger:
                return work(ledger)
            self._begin(holder)
            with Ledger(self.path, holder) as ledger:
                return work(ledger)

        def attempt() -> T:
            if not os.path.isdir(self.directory):
                os.makedirs(self.directory, 0o700, exist_ok=True)
            return lock.run(self._lock, with_ledger)

        for _ in range(_TRIES):
            try:
                return attempt()
            except OSError as error:  # someone may be removing the directory
                if error.errno not in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ESTALE):
                    raise
                time.sleep(0.002)
        return attempt()

    def _begin(self, holder: int) -> None:
        """Start with nothing. Old files are removed as they are, so those who have them mapped come to no harm."""
        if not system.filesystem(self.directory).is_local():
            raise OSError(errno.ENOTSUP, f"a cache cannot be on a network file system. {_ADVICE}", self.directory)
        for name in os.listdir(self.directory):
            if re.fullmatch("pages-[0-9a-f]{32}", name):
                removal.remove(f"{self.directory}/{name}")
        os.mkdir(self.path)
        with system.File(f"{self.path}/claims", os.O_RDWR | os.O_CREAT) as file:
            file.lengthen(PAGE)  # macOS is not asked to punch beyond the end
            if not system.punch(file, 0, PAGE):
                problem = f"a cache needs a file system with sparse files. {_ADVICE}"
                raise OSError(errno.ENOTSUP, problem, self.directory)
        Ledger.create(self.path, holder, _OWN_BYTES)

    def _path_of(self, name: bytes) -> str:
        return f"{self.path}/{name.hex()}"

    def _open(self, ledger: Ledger, remote: RemoteFile, path: str) -> system.File:
        size = _data_offset(remote) + remote.size
        if not os.path.exists(path) or os.path.getsize(path) != size:
            last = ledger.log(name_of(remote), [(0, 0)], _charge(0, 0))
            with ledger.open(path, os.O_CREAT) as file:
                url = (remote.store or remote.url).encode(errors="replace")
                system.write(file, _HEADER.pack(last, _data_offset(remote), url), 0)
                file.lengthen(size)
        return ledger.open(path)

    def _write(self, ledger: Ledger, remote: RemoteFile, runs: list[tuple[int, bytes]]) -> None:
        name, offset = name_of(remote), _data_offset(remote)
        with self._open(ledger, remote, self._path_of(name)) as file:
            new = [
                (first + gap.start(), len(gap[0]), memoryview(data)[gap.start() * PAGE : gap.end() * PAGE])
                for first, data in runs
                for gap in re.finditer(b"\0+", file.read(-(-len(data) // PAGE), _HEADER.size + first))
            ]
            if new:
                last = ledger.log(name, [run[:2] for run in new], sum(_charge(*run[:2]) for run in new))
                system.write(file, struct.pack("<Q", last), 0)
            for first, count, data in new:
                system.write(file, data, offset + first * PAGE)
                system.write(file, b"\1" * count, _HEADER.size + first)

    def _make_room(self, ledger: Ledger, needed: int, limit: int) -> None:
        """Each eviction makes the copies that are under way start again, so it frees more than is needed."""
        if ledger.used + needed > limit:
            self._evict(ledger, limit - needed - min(limit // 32, 64 << 20))

    def _evict(self, ledger: Ledger, most: int) -> None:
        """Drop the oldest runs until at most so many bytes are in use."""
        while ledger.used > most and ledger.head < ledger.tail:
            by_name: dict[bytes, list[tuple[int, int]]] = {}
            head, used = ledger.head, ledger.used
            for name, first, count in ledger.oldest():
                if used > most:
                    by_name.setdefault(name, []).append((first, count))
                    head, used = head + 1, used - _charge(first, count)
            for name, runs in by_name.items():
                with contextlib.suppress(FileNotFoundError), ledger.open(self._path_of(name)) as file:
                    _unmark(file, runs)
            ledger.evictions += 1
            ledger.save()
            for name, runs in by_name.items():
                with contextlib.suppress(FileNotFoundError), ledger.open(self._path_of(name)) as file:
                    _punch(file, runs)
                    if int.from_bytes(file.read(8), "little") < head:
                        removal.remove_file(file.path)
            ledger.drop(head, used)


def name_of(remote: RemoteFile) -> bytes:
    identity = remote.service.origin, remote.key, remote.size, remote.version
    return hashlib.sha256(ascii(identity).encode()).digest()[:16]


def _data_offset(remote: RemoteFile) -> int:
    """That of a huge page, which the system can map as one if it was written as one. The gap is a hole."""
    return -(-_mark_pages(0, -(-remote.size // PAGE)).stop // LONGEST) * LONGEST * PAGE


def _mark_pages(first: int, count: int) -> range:
    """The pages of a file that hold the marks of a run."""
    return range((_HEADER.size + first) // PAGE, -(-(_HEADER.size + first + count) // PAGE))


def _charge(first: int, count: int) -> int:
    """The most disk space that a run can need: as if no other shared its marks' pages and the header's."""
    marks = _mark_pages(first, count)
    return (count + len(marks) + (marks.start > 0)) * PAGE + 256  # that is for the log, and the file system's index


def _unmark(file: system.File, runs: list[tuple[int, int]]) -> None:
    for first, count in runs:
        if any(file.read(count, _HEADER.size + first)):  # or writing could need space
            system.write(file, bytes(count), _HEADER.size + first)


def _punch(file: system.File, runs: list[tuple[int, int]]) -> None:
    offset = int.from_bytes(file.read(8, 8), "little")
    for first, count in runs if offset else ():  # its maker may have been killed
        system.punch(file, offset + first * PAGE, count * PAGE)
    for page in {page for run in runs for page in _mark_pages(*run)} - {0}:
        if file.read(PAGE, page * PAGE) == bytes(PAGE):
            system.punch(file, page * PAGE, PAGE)
