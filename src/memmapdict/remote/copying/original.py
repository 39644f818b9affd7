"""A flushed store at one moment, as the files that a copy of it has: no spare capacity, locks or drafts."""

from __future__ import annotations

import contextlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from memmapdict.disk import checksums, names, state
from memmapdict.disk.directory import read_directory
from memmapdict.disk.folder import Folder, LocalFolder
from memmapdict.disk.leaves import LeafFile, own_files
from memmapdict.errors import FormatError
from memmapdict.remote.bucket import Bucket
from memmapdict.remote.copying.crew import Crew
from memmapdict.remote.copying.digests import Digest, Digester, fingerprint, tag_in
from memmapdict.remote.errors import ChangedError
from memmapdict.remote.folder import RemoteFolder
from memmapdict.remote.version import Version, parsed
from memmapdict.schema import Schema, dump_schema
from memmapdict.schema.reader import read_bytes
from memmapdict.system.files import status

PIECE_BYTES = 1 << 22
#: In a directory that a copy wrote: each file's tag at the source, and its digest when it arrived.
RECORD = f"{names.OWN}copied"
#: What a buffer may have in its folder, for a server that cannot list. docs/reference/replay.md has the format.
_BUFFER_ARRAYS = ("counters", "priorities", "tree", "links", "owners", "envs")


@dataclass
class Item:
    """One file of the copy."""

    name: str
    size: int
    #: The leaf's file that it is, if it is one.
    leaf: LeafFile | None = None
    #: Its first bytes. An append that is under way in a bucket has changed those of the object.
    start: bytes = b""
    digest: Digest | None = None
    #: Stands in for the digest of an object that has none, and changes when that object does.
    version: str = ""

    @property
    def tag(self) -> str:
        """Files with the same tag have the same bytes."""
        return str(self.digest or self.version)


class Original(ABC):
    #: Tells it from any other copy of the same store, whatever is written to it.
    replica: str

    def __init__(self, folder: Folder, found: state.Snapshot, data: bytes) -> None:
        """The store has been checked as opening checks it. `found` is its state, and `data` its schema file."""
        self.path, self._state = folder.path, found
        if found.dirty != state.CLEAN or found.published != found.committed or found.updates >= state.UNDER_WAY:
            raise FormatError(
                f"{self.path} has writes that were not flushed, so a copy could have half of them",
                advice='Have its writer call flush() or close(). If that is gone, open it with mode="r+" and flush it.',
            )
        schema, self.identity, _ = parsed(data, self.path)
        is_ring, self.schema = self.identity.capacity is not None, schema
        if not is_ring and schema.batch_size and schema.batch_size[0] != found.committed:
            self.schema = with_length(schema, found.committed)
            data = dump_schema(self.schema, self.identity).encode()
        #: Those of the copy. Words that only concern the writers of the original are clear.
        self.counters = state.Snapshot(
            found.id,
            self.identity.generation,
            found.committed,
            found.claimed,
            found.reserved if is_ring else found.committed,
            found.durable,
            found.published,
            sealed=found.sealed,
            updates=found.updates,
        )
        #: In the order in which they are to be written.
        self.items: dict[str, Item] = {}
        with self._changes_first():
            self.items |= {item.name: item for item in self._find(folder)}
        self.items[names.SCHEMA] = Item(names.SCHEMA, len(data), start=data, digest=Digest.of([data]))

    @property
    def nbytes(self) -> int:
        return sum(item.size for item in self.items.values())

    @property
    @abstractmethod
    def bytes_to_digest(self) -> int:
        """How many `learn_digests` reads."""

    @abstractmethod
    def learn_digests(self, crew: Crew) -> None:
        """Give every item its tag."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise unless all that was read of it so far is of one moment."""

    def record(self) -> dict[str, tuple[str, str]]:
        """What it was last copied from, if that is known."""
        return {}

    def pieces(self, item: Item, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = item.size if stop is None else stop
        if known := item.start[start:stop]:
            yield known
        if (start := start + len(known)) < stop:
            with self._changes_first(), self._folder_for(item).open(item.name) as file:
                for at in range(start, stop, PIECE_BYTES):
                    if len(piece := file.read(size := min(stop - at, PIECE_BYTES), at)) < size:
                        raise self.changed()
                    yield piece

    def checked_pieces(self, item: Item, digester: Digester) -> Iterator[bytes]:
        """Those that `digester` has not had. The last comes only if all of them match the item's digest."""
        for piece in self.pieces(item, digester.size):
            digester.update(piece)
            if digester.size == item.size and item.digest not in (None, digester.digest()):
                raise self._mismatch(item)
            yield piece

    def changed(self) -> ChangedError:
        return ChangedError(
            f"{self.path} changed while it was being copied", advice="Copy it again when it is at rest."
        )

    @abstractmethod
    def _folder_for(self, item: Item) -> Folder:
        """One that this thread may read the item from."""

    @abstractmethod
    def _mismatch(self, item: Item) -> FormatError: ...

    @contextlib.contextmanager
    def _changes_first(self) -> Iterator[None]:
        """What looks like damage may be a writer's work."""
        try:
            yield
        except (FormatError, FileNotFoundError):
            self.check_unchanged()
            raise

    def _find(self, folder: Folder) -> Iterator[Item]:
        leaves, counters = own_files(self.schema, self.identity).values(), self.counters
        is_ring = self.identity.capacity is not None
        folder.expect(file.name for leaf in leaves for file in leaf if is_ring or file is not leaf.rows)
        for leaf in leaves:
            for file in leaf:
                rows = counters.committed
                if is_ring or file is not leaf.rows:
                    with file.open_in(folder) as opened:
                        size, rows = opened.size, file.rows_in_header(opened)
                # A ring's writer needs all of its slots.
                yield (
                    Item(file.name, size, file)
                    if is_ring
                    else Item(file.name, file.size(rows), file, file.header(rows))
                )
        expected = []
        if is_ring:
            stems = map(names.stem, self.schema.fields)
            expected = [names.SETTINGS, names.JOURNAL, *(f"{names.REPLAY}/{name}.npy" for name in _BUFFER_ARRAYS)]
            expected += [f"{names.TAILS}/{stem}{end}.npy" for stem in stems for end in ("", "@entries", "@values")]
        if counters.sealed:
            expected += checksums.read(folder).files
            with folder.open(checksums.NAME) as opened:
                yield Item(checksums.NAME, opened.size)
        for name, size in folder.companions(expected).items():
            folder.check_inside(os.path.dirname(name))
            yield Item(name, size)


class LocalOriginal(Original):
    def __init__(self, path: str) -> None:
        self._folder = LocalFolder(path)
        self._stamps = self._look([names.SCHEMA])
        found = state.read(path)
        if found.unfinished:
            raise FormatError(f"{path} is not complete: md.build has not finished. Run it again to resume.")
        read_directory(path)
        super().__init__(self._folder, found, read_bytes(f"{path}/{names.SCHEMA}"))
        self._stamps = self._look(self.items) | self._stamps
        with state.open_state(path) as file:
            self.replica = fingerprint(*file.stamp()).hex()

    def record(self) -> dict[str, tuple[str, str]]:
        try:
            with self._folder.open(RECORD) as file:
                return {name: (tag, digest) for name, (tag, digest) in json.loads(file.read(file.size)).items()}
        except (OSError, ValueError, TypeError, AttributeError, FormatError):
            return {}

    @property
    def bytes_to_digest(self) -> int:
        return sum(item.size for item in self.items.values() if not item.digest)

    def learn_digests(self, crew: Crew) -> None:
        def learn(item: Item) -> None:
            with crew.turn:
                item.digest = Digest.of(crew.counted(self.pieces(item)))

        crew.map(learn, (item for item in self.items.values() if not item.digest))
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """A write shows in `state` until it is flushed, and a flush gives the files that it may concern a new time."""
        if self._look(self._stamps) != self._stamps or state.read(self.path) != self._state:
            raise self.changed() from None

    def _folder_for(self, item: Item) -> Folder:
        return self._folder

    def _mismatch(self, item: Item) -> FormatError:
        return self.changed()

    def _look(self, files: Iterable[str]) -> dict[str, tuple[int, int, int] | None]:
        stamps: dict[str, tuple[int, int, int] | None] = dict.fromkeys(files)
        for name in stamps:
            with contextlib.suppress(FileNotFoundError):
                found = status(f"{self._folder.path}/{name}")
                stamps[name] = found.st_ino, found.st_size, found.st_mtime_ns
        return stamps


class RemoteOriginal(Original):
    bytes_to_digest = 0

    def __init__(self, version: Version) -> None:
        self._service, self._key, self._files = version.service, version.key, dict(version.files)
        self.replica = fingerprint(self._service.origin, self._key).hex()
        folder = RemoteFolder(self._service, self._key, self._files.values(), version.counters)
        super().__init__(folder, version.counters, version.text)
        self._files |= {name: file for name in self.items if (file := folder.file(name))}

    def learn_digests(self, crew: Crew) -> None:
        def learn(item: Item) -> None:
            file = self._files[item.name]
            item.version = f"version-{fingerprint(self._service.origin, file.key, file.version, item.size).hex()}"
            if isinstance(self._service, Bucket):
                if not (found := self._service.head(file.key)) or found[0].version != file.version:
                    raise self.changed()
                digest = Digest.parse(tag_in(found[1]))
                if (
                    digest
                    and file.size == item.size
                    and (not item.start or Digest.of([item.start]).head == digest.head)
                ):
                    item.digest = digest

        crew.map(learn, (item for item in self.items.values() if not item.digest))

    def check_unchanged(self) -> None:
        """A copy to it changes `state` first. A server may also show a directory that is written in place."""
        now = RemoteFolder(self._service, self._key)
        now.look_for(self._files)
        if any(not (new := now.file(name)) or new.version != old.version for name, old in self._files.items()):
            raise self.changed() from None

    def _folder_for(self, item: Item) -> Folder:
        return RemoteFolder(self._service, self._key, [self._files[item.name]])

    def _mismatch(self, item: Item) -> FormatError:
        problem = f"{self.path}/{item.name} does not have the bytes that were sent there"
        return FormatError(problem, advice="Delete it, and copy the store there again.")


def with_length(schema: Schema, length: int) -> Schema:
    return schema._with((length, *schema.batch_size[1:]), schema.attrs) if schema.batch_size else schema
