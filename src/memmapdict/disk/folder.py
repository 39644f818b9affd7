"""A store's folder, for the code that only reads it. That is the same for a directory and for a prefix of a bucket."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from memmapdict.disk import links, names, state
from memmapdict.kernels.types import Array
from memmapdict.system.memory_map import map_bytes

#: Not what a file manager or a network file system leaves in a folder.
OUR_NAME = re.compile(r"[!-\-/-~][!-~]*")


class Readable(Protocol):
    """An open file."""

    @property
    def path(self) -> str:
        """For messages."""

    @property
    def size(self) -> int:
        """As it was when the file was opened."""

    def read(self, size: int, offset: int = 0) -> bytes:
        """Up to `size` bytes."""

    def expect(self, starts: Array, stops: Array) -> None:
        """Be told that these scattered spans are read next, in this order."""


class Folder(ABC):
    """Files are named by their paths from the folder."""

    #: A path or a URL, for messages.
    path: str

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[Readable]:
        """Raises `FileNotFoundError`."""

    @abstractmethod
    def expect(self, files: Iterable[str]) -> None:
        """Be told that these files are opened next, in this order."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def map(self, name: str, size: int) -> Array:
        """The first bytes of a file that has so many, read-only."""

    @abstractmethod
    def counters(self) -> state.Snapshot:
        """Those that go with the files as they can be read now."""

    @abstractmethod
    def companions(self, expected: Iterable[str] = ()) -> dict[str, int]:
        """The size of each file that a feature keeps in a folder of its own, such as a buffer's priorities. Not locks.

        Where nothing can be listed, only the `expected` are looked for.
        """

    @abstractmethod
    def check_inside(self, name: str) -> None:
        """Raise if it is a link that leads out of the folder."""


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.path = path

    def open(self, name: str) -> links.LocalFile:
        return links.open_inside(self.path, name)

    def expect(self, files: Iterable[str]) -> None:
        """Opening one costs too little for that to matter."""

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.path}/{name}")

    def map(self, name: str, size: int) -> Array:
        with self.open(name) as file:
            return map_bytes(file, size, False)

    def counters(self) -> state.Snapshot:
        return state.read(self.path)

    def companions(self, expected: Iterable[str] = ()) -> dict[str, int]:
        found = {}
        folders = [entry.name for entry in os.scandir(self.path) if entry.name.startswith(names.OWN) and entry.is_dir()]
        folders = [folder for folder in folders if folder != names.MAP]  # a draft, which may be thrown away
        for folder in folders:
            for entry in os.scandir(f"{self.path}/{folder}"):
                if OUR_NAME.fullmatch(entry.name):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}/{entry.name}")
                    elif entry.is_file() and (size := entry.stat().st_size):
                        found[f"{folder}/{entry.name}"] = size
        return dict(sorted(found.items()))

    def check_inside(self, name: str) -> None:
        links.check_inside(self.path, name)
