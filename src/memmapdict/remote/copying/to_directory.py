"""Writing a store to a directory. It is built in the hidden folder, and exchanged with the old one as in `save`.

Files arrive in a part of that folder which nothing clears, so that the next copy goes on where a killed one stopped.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil

from memmapdict import system
from memmapdict.disk import names, state, store_stage
from memmapdict.errors import FormatError
from memmapdict.remote.copying.crew import Crew
from memmapdict.remote.copying.destination import Destination
from memmapdict.remote.copying.digests import Digest, Digester, fingerprint
from memmapdict.remote.copying.original import PIECE_BYTES, RECORD, Item, LocalOriginal, Original
from memmapdict.system import removal

_ARRIVALS = "arrivals"
#: In a sparse store, so many zeros together are left as a hole.
_HOLE_BYTES = 1 << 16


class ToDirectory(Destination):
    def __init__(self, path: str, original: Original, overwrite: bool) -> None:
        super().__init__(path, original, overwrite)
        store_stage.restore(path)
        self._replaces = store_stage.is_store(path)
        #: The store that is there, if its files can be compared.
        self._old: LocalOriginal | None = None
        #: Of the new store's files, as far as they are known.
        self._digests: dict[str, Digest] = {}
        self._is_current = False
        if not self._replaces:
            store_stage.check_free(path, False)
            return
        try:
            self._check_is_earlier(state.read(path))
            self._old = LocalOriginal(path)
        except FormatError:
            self._require_overwrite("holds a store that is damaged, unfinished or not flushed")

    @property
    def bytes_to_digest(self) -> int:
        return self.original.bytes_to_digest + (self._old.bytes_to_digest if self._old else 0)

    def compare(self, crew: Crew) -> None:
        original, old = self.original, self._old
        original.learn_digests(crew)
        if old:
            old.learn_digests(crew)
            record, there = old.record(), {name: item.digest for name, item in old.items.items()}
            for name, item in original.items.items():
                digest = there.get(name)
                if digest and (digest == item.digest or record.get(name) == (item.tag, str(digest))):
                    self._digests[name] = digest
            is_same = there.keys() == self._digests.keys() == original.items.keys()
            self._is_current = is_same and old.counters == original.counters
            untouched = {name: str(digest) for name, digest in there.items()} == {n: d for n, (_, d) in record.items()}
            files = {name: (item.size, item.digest) for name, item in old.items.items()}
            if not (
                self.overwrite or is_same or untouched or self._is_append_to(old.schema, old.identity, files, crew)
            ):
                self._require_overwrite(f"differs from {original.path}, and may have changes of its own")
        if not self._is_current:
            store_stage.check_free(self.path, self._replaces)
        self.changed = [item for name, item in original.items.items() if name not in self._digests]

    def write(self, crew: Crew) -> None:
        if self._is_current:
            store_stage.clear_up(self.path)
        else:
            unchanged = self._old.check_unchanged if self._old else None
            store_stage.publish_store(
                self.path, lambda draft: self._build(draft, crew), self._replaces, True, unchanged
            )

    def _build(self, draft: str, crew: Crew) -> None:
        original, kept = self.original, list(self._digests)
        arrivals = f"{os.path.dirname(draft)}/{_ARRIVALS}"
        # Only a digest would show what a power loss has done to a part of a file.
        places = {
            item.name: f"{arrivals}/{fingerprint(item.name, item.tag, item.digest or system.boot_id()).hex()}"
            for item in self.changed
        }
        os.makedirs(arrivals, exist_ok=True)
        wanted, needed = set(places.values()), sum(item.size for item in self.changed)
        for entry in list(os.scandir(arrivals)):
            if entry.path in wanted:
                needed -= entry.stat().st_size
            else:
                removal.remove(entry.path)
        try:
            with system.needing_space(self.path, 0 if original.identity.sparse else needed):
                crew.map(lambda item: self._fetch(item, places[item.name], crew), self.changed)
            original.check_unchanged()
            for name in original.items:
                os.makedirs(os.path.dirname(f"{draft}/{name}"), exist_ok=True)
            for name in kept:
                _link(f"{self.path}/{name}", f"{draft}/{name}")
            record = {name: (item.tag, str(self._digests[name])) for name, item in original.items.items()}
            small = {names.LOCK: b"", names.STATE: original.counters.pack(), RECORD: json.dumps(record).encode()}
            for name, data in small.items():
                with system.File(f"{draft}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                    system.write(file, data, 0)
                system.sync(file.path)
            if self._old:  # here too, while what has arrived can still be kept
                self._old.check_unchanged()
            for name, place in places.items():
                system.rename(place, f"{draft}/{name}")
        finally:
            with contextlib.suppress(OSError):
                removal.remove_if_empty(arrivals)
        for folder, _, _ in os.walk(draft):
            system.sync(folder)

    def _fetch(self, item: Item, place: str, crew: Crew) -> None:
        with crew.turn, system.File(place, os.O_RDWR | os.O_CREAT, follow_link=False) as file:
            digester = Digester()
            for piece in crew.counted(file.read(PIECE_BYTES, at) for at in range(0, file.stat.st_size, PIECE_BYTES)):
                digester.update(piece)
            if not self._fetch_rest(item, file, digester, crew):
                file.trim(0)
                self._fetch_rest(item, file, digester := Digester(), crew)
        system.sync(place)
        self._digests[item.name] = digester.digest()

    def _fetch_rest(self, item: Item, file: system.File, digester: Digester, crew: Crew) -> bool:
        """False if the file is wrong, and what was there from an earlier copy may be why."""
        is_resumed = digester.size > 0
        try:
            for piece in crew.counted(self.original.checked_pieces(item, digester)):
                _write(file, piece, digester.size - len(piece), self.original.identity.sparse)
        except FormatError:
            self.original.check_unchanged()
            if not is_resumed:
                raise
            return False
        return item.digest in (None, digester.digest())


def _write(file: system.File, piece: bytes, offset: int, sparse: bool) -> None:
    if not sparse:
        system.write(file, piece, offset)
        return
    zeros = bytes(_HOLE_BYTES)
    for at in range(0, len(piece), _HOLE_BYTES):
        if (block := piece[at : at + _HOLE_BYTES]) != zeros:
            system.write(file, block, offset + at)
    file.lengthen(offset + len(piece))


def _link(old: str, new: str) -> None:
    """A file that is itself a link may be shared, as in a download cache, and so is copied."""
    if not os.path.islink(old):
        with contextlib.suppress(OSError):  # a file system without hard links
            os.link(old, new)
            return
    shutil.copyfile(old, new)
    system.sync(new)
