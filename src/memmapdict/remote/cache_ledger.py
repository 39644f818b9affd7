"""A cache's record of what it holds, in the order in which it will be evicted. See cache_folder.py."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
from collections.abc import Iterable

from memmapdict import system
from memmapdict.kernels.interface import MARKED_BYTES as PAGE
from memmapdict.kernels.types import Array
from memmapdict.system.memory_map import map_bytes

#: The count of evictions, the log's head and tail, the bytes in use, and the inodes of this file and of the lock's.
_LEDGER = struct.Struct("6Q")
#: An object's name, a first page and a count.
_RECORD = struct.Struct("16sQQ")
_MOST_RECORDS = 4096


class NoLedger(OSError):
    """There is none that can be trusted, so the cache must start afresh.

    A copy's marks may vouch for pages that it never got. And if the lock's file is a new one, another process may still
    be at work under the old.
    """

    def __init__(self, folder: str) -> None:
        super().__init__(errno.ESTALE, "the cache was removed while it was in use", folder)


class Ledger:
    """The ledger and the log, open, for one who has locked the file whose inode is `holder`."""

    def __init__(self, folder: str, holder: int) -> None:
        self._folder = folder
        with contextlib.ExitStack() as stack:
            try:
                self.file = stack.enter_context(system.File(f"{folder}/ledger", os.O_RDWR))
                self._log = stack.enter_context(self.open(f"{folder}/log"))
                numbers = _LEDGER.unpack(self.file.read(_LEDGER.size))
            except (FileNotFoundError, struct.error):
                raise NoLedger(folder) from None
            self.evictions, self.head, self.tail, self.used = numbers[:4]
            self._inodes = self.file.stat.st_ino, holder
            if numbers[4:] != self._inodes or self._log.stat.st_size < self.tail * _RECORD.size:
                raise NoLedger(folder)
            self._files = stack.pop_all()

    def __enter__(self) -> Ledger:
        return self

    def __exit__(self, *error: object) -> None:
        self._files.close()

    @staticmethod
    def create(folder: str, holder: int, used: int) -> None:
        new = os.O_RDWR | os.O_CREAT | os.O_EXCL
        with system.File(f"{folder}/log", new), system.File(f"{folder}/ledger", new) as file:
            system.write(file, _LEDGER.pack(0, 0, 0, used, file.stat.st_ino, holder), 0)

    def open(self, path: str, flags: int = 0) -> system.File:
        """A file of this ledger's folder, and not of one that has taken its place."""
        with contextlib.ExitStack() as failure:
            file = failure.enter_context(system.File(path, os.O_RDWR | flags))
            if not os.path.exists(self.file.path) or not os.path.samestat(os.stat(self.file.path), self.file.stat):
                raise NoLedger(self._folder)
            failure.pop_all()
        return file

    def map_evictions(self) -> Array:
        return map_bytes(self.file, 8, False)

    def save(self) -> None:
        system.write(self.file, _LEDGER.pack(self.evictions, self.head, self.tail, self.used, *self._inodes), 0)

    def log(self, name: bytes, runs: list[tuple[int, int]], charge: int) -> int:
        """Note runs that are about to be written, and return the place of the last."""
        system.write(self._log, b"".join(_RECORD.pack(name, *run) for run in runs), self.tail * _RECORD.size)
        self.tail, self.used = self.tail + len(runs), self.used + charge
        self.save()
        return self.tail - 1

    def oldest(self) -> Iterable[tuple[bytes, int, int]]:
        count = min(self.tail - self.head, _MOST_RECORDS)
        return _RECORD.iter_unpack(self._log.read(count * _RECORD.size, self.head * _RECORD.size))

    def drop(self, head: int, used: int) -> None:
        self.head, self.used = head, used
        self.save()
        system.punch(self._log, 0, head * _RECORD.size // PAGE * PAGE)
