"""The `state` file: 32 little-endian 64-bit words that every process maps. docs/format.md says what each means."""

from __future__ import annotations

import contextlib
import os
import struct
from typing import NamedTuple

import numpy as np

from memmapdict import kernels, system
from memmapdict.disk import names
from memmapdict.disk.links import open_inside
from memmapdict.errors import FormatError
from memmapdict.system.memory_map import map_bytes, push_pages

MAGIC = b"MMDSTATE"
VERSION = 1
#: A number past this is damage, and no version.
_LAST_VERSION = 255
SIZE = 256
_LAYOUT = struct.Struct("<8sQ16s11Q16s8x2Q96x")
(GENERATION, COMMITTED, CLAIMED, RESERVED, DURABLE, PUBLISHED, DIRTY, SEALED, REPLACED, UNSYNCED, UNFINISHED, BOOT) = (
    range(4, 16)
)
#: 1 from before a change of DIRTY until that is on disk, so that a writer killed in between is noticed.
SYNCING = 17
#: How many updates a ring has had, plus UNDER_WAY from when the latest is in the journal until its rows have it.
UPDATES, UNDER_WAY = 18, 1 << 62
#: 0, until a host takes a turn at writing. From then on it is drawn anew whenever other hosts have more to read.
TOKEN = 19
#: Values of DIRTY: what was written since the last flush. FLUSHING is OVERWRITTEN with a flush under way.
CLEAN, APPENDED, FLUSHING, OVERWRITTEN = range(4)
REBUILD = "md.repair rebuilds it."


class Snapshot(NamedTuple):
    """The words at one moment."""

    id: bytes
    generation: int = 0
    committed: int = 0
    claimed: int = 0
    reserved: int = 0
    durable: int = 0
    published: int = 0
    dirty: int = CLEAN
    sealed: int = 0
    replaced: int = 0
    unsynced: int = 0
    unfinished: int = 0
    boot: bytes = bytes(16)
    updates: int = 0
    token: int = 0
    #: Not a word: the inode of the file that the words were read from.
    inode: int = 0

    @property
    def unclean_shutdown(self) -> bool:
        """Whether the machine restarted, or the store was copied, with writes that had not been flushed."""
        return self.dirty != CLEAN and self.boot != boot_mark(self.inode)

    def pack(self) -> bytes:
        return _LAYOUT.pack(MAGIC, VERSION, *self[:-1])


def boot_mark(inode: int) -> bytes:
    """What BOOT holds while unflushed writes can be trusted: on this boot, and in this very file.

    A copy takes one file after another, so its counter may vouch for rows that its leaves never got.
    """
    return (int.from_bytes(system.boot_id(), "little") ^ inode).to_bytes(16, "little")


def parse(data: bytes, origin: str) -> Snapshot:
    if data[:8] != MAGIC:
        raise FormatError(f"{origin} is not the state file of a store")
    version = int.from_bytes(data[8:16], "little")
    if VERSION < version <= _LAST_VERSION:
        raise FormatError(f"{origin} has version {version}, which is newer than this memmapdict. Upgrade to read it.")
    if len(data) != SIZE:
        raise FormatError(f"{origin}: a state file has {SIZE} bytes, this has {len(data):,}.", advice=REBUILD)
    found = Snapshot(*_LAYOUT.unpack(data)[2:])
    if (
        version != VERSION
        or max(found[1:7]) >= 1 << 62
        or found.dirty > OVERWRITTEN
        or max(found.sealed, found.replaced, found.unsynced, found.unfinished) > 1
        or max(found.durable, found.published) > found.committed
        or (found.dirty == CLEAN and found.durable != found.committed)
    ):
        raise FormatError(f"{origin} is damaged: its counters contradict each other.", advice=REBUILD)
    return found


def open_state(directory: str, flags: int = os.O_RDONLY) -> system.File:
    try:
        return open_inside(directory, names.STATE, flags)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise FormatError(
            f"{directory}/{names.STATE} is missing, and it holds the store's length. Was the copy interrupted?",
            advice=REBUILD,
        ) from None


def read(directory: str) -> Snapshot:
    with open_state(directory) as file:
        data = file.read(SIZE + 1)
        # A read is not atomic against a writer's stores. Two that agree saw no store.
        while data != (data := file.read(SIZE + 1)):
            pass
        return parse(data, file.path)._replace(inode=file.stat.st_ino)


def new_token() -> int:
    return int.from_bytes(os.urandom(7)) + 1


def renew_token(directory: str) -> None:
    """In a host's turn, and on the server. A state file that is damaged is left as it is."""
    with contextlib.suppress(FormatError), open_state(directory, os.O_RDWR) as file:
        parse(file.read(SIZE + 1), file.path)
        system.write(file, new_token().to_bytes(8, "little"), TOKEN * 8)
        system.sync(file.path)


def is_newer(directory: str) -> bool:
    """Whether a later memmapdict wrote the state file."""
    try:
        with open_state(directory) as file:
            data = file.read(16)
    except FormatError:
        return False
    return data[:8] == MAGIC and VERSION < int.from_bytes(data[8:], "little") <= _LAST_VERSION


class State:
    """The mapped words.

    `load` and `store` are fences: what was written before a `store` is seen by whoever then loads that value. `words`
    is for words that no data depends on, and for reads under the lock.
    """

    def __init__(self, directory: str, writable: bool) -> None:
        with open_state(directory, os.O_RDWR if writable else os.O_RDONLY) as file:
            if file.stat.st_size != SIZE:
                parse(file.read(SIZE + 1), file.path)
            self.path, self.inode = file.path, file.stat.st_ino
            self.array = map_bytes(file, SIZE, writable).view(np.uint64)
        self.words = self.array.data
        self.id = self.array[2:4].tobytes()

    def load(self, word: int) -> int:
        return kernels.load(self.array, word)

    def store(self, word: int, value: int) -> None:
        kernels.store(self.array, word, value)

    def live(self, capacity: int) -> tuple[int, int]:
        """The first id that a ring holds, and the one after its last."""
        stop = self.load(COMMITTED)
        return min(max(self.load(CLAIMED) - capacity, 0), stop), stop

    def mark(self, level: int) -> None:
        """Put on disk that writes of this kind are coming, unless it is there. The lock must be held."""
        boot = np.frombuffer(boot_mark(self.inode), np.uint64)
        dirty = self.words[DIRTY]
        if dirty < level or self.words[SYNCING] or (self.array[BOOT : BOOT + 2] != boot).any():
            self.store(SYNCING, 1)
            self.array[BOOT : BOOT + 2] = boot
            self.store(DIRTY, max(dirty, level))
            self.sync()

    def sync(self) -> None:
        push_pages(self.array)
        system.sync(self.path)
        self.store(SYNCING, 0)
