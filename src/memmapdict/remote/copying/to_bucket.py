"""Writing a store to a bucket, where nothing swaps a prefix. docs/format.md has the steps.

`state` is put first, to claim the store, and last, to commit. Both puts are conditional, and both carry a *mark*: a
digest of all that is being copied. So a copy can tell when another has come in, and readers when one has begun.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator

from memmapdict.disk import checksums, names, state
from memmapdict.disk.leaves import own_files
from memmapdict.errors import FormatError
from memmapdict.remote.bucket import Bucket
from memmapdict.remote.copying.crew import Crew
from memmapdict.remote.copying.destination import Destination
from memmapdict.remote.copying.digests import METADATA, Digest, Digester, fingerprint, tag_in
from memmapdict.remote.copying.original import Item, Original
from memmapdict.remote.errors import ChangedError
from memmapdict.remote.folder import RemoteFolder
from memmapdict.remote.service import RemoteFile
from memmapdict.remote.version import parsed
from memmapdict.schema import Schema, StoreIdentity
from memmapdict.schema.limits import MAX_FILE_BYTES
from memmapdict.workers.prefetch import in_order

#: In the metadata of `state`: which copy of the store it was sent from.
_REPLICA = "memmapdict_source"


class _Pieces:
    """Those of one file, as often as its upload is begun. Each counts as progress once."""

    def __init__(self, original: Original, item: Item, crew: Crew) -> None:
        self._original, self._item, self._crew, self._reached = original, item, crew, 0

    def __iter__(self) -> Iterator[bytes]:
        """They are read in another thread: obstore asks for them, and cannot sign for a source while it does."""
        pieces, size = self._original.checked_pieces(self._item, Digester()), 0
        with contextlib.closing(in_order(lambda _: next(pieces, b""), itertools.count(), 1, 1)) as ahead:
            for piece in itertools.takewhile(len, ahead):
                size += len(piece)
                self._crew.advance(max(size - self._reached, 0))
                self._reached = max(size, self._reached)
                yield piece


class ToBucket(Destination):
    def __init__(self, bucket: Bucket, key: str, original: Original, overwrite: bool) -> None:
        super().__init__(bucket.url_of(key).rstrip("/"), original, overwrite)
        self._bucket, self._key, self._prefix = bucket, key, posixpath.join(key, "")
        self._state_file, data = self._read(names.STATE)
        if not data.startswith(state.MAGIC) and (self._state_file or self._is_taken()):
            raise FileExistsError(f"{self.path} exists and is not a store, so it is left alone. Choose another path.")
        #: What is there, as far as it can be read.
        self._counters: state.Snapshot | None = None
        self._schema: tuple[Schema, StoreIdentity] | None = None
        self._files: dict[str, RemoteFile] = {}
        #: The files that belong to it, or that a copy which was killed may have left.
        self._own = {names.SCHEMA, checksums.NAME}
        if self._state_file:
            self._look(data)

    def _is_taken(self) -> bool:
        """Some servers would put a folder in the place of a file of that name."""
        with contextlib.suppress(PermissionError):  # a policy may allow only what lies under the key
            found = self._bucket.find(list(filter(None, [self._key, posixpath.dirname(self._key)])))
            if any(file and file.size for file in found):
                return True
        return any(self._bucket.children(self._key))

    def compare(self, crew: Crew) -> None:
        original, found = self.original, self._counters
        original.learn_digests(crew)
        mark = fingerprint(*(f"{name} {item.tag}" for name, item in original.items.items()))
        self._final = original.counters._replace(boot=mark)
        tags = self._tags(self._files, crew)
        self.changed = [item for name, item in original.items.items() if tags.get(name) != item.tag]
        self._dropped = sorted((self._own & self._files.keys()) - original.items.keys())
        if found and found.sealed and found != self._final:
            self._require_overwrite(f"is sealed, and differs from {original.path}")
        for name in self._files.keys() & original.items.keys() - self._own:
            if self._schema and not tags[name]:
                raise FileExistsError(f"{self.path}/{name} is in the way of a new leaf, and is no part of the store")
        self._claim = self._final._replace(unfinished=1, sealed=0)
        if not found or found.unfinished or found.id != self._final.id or not (self.changed or found != self._final):
            return
        there = (self._own & self._files.keys()) - {checksums.NAME}
        files = {name: (self._files[name].size, Digest.parse(tags[name])) for name in there}
        may_be_append = not found.sealed and found.committed <= self._final.committed
        if self._schema and may_be_append and self._is_append_to(*self._schema, files, crew):
            self._claim = found._replace(boot=mark)
        elif found.boot != mark and not self._is_known({name: tags[name] for name in self._own & tags.keys()}):
            self._require_overwrite(
                f"was last written from somewhere else, and may have changes that {original.path} lacks"
            )

    def write(self, crew: Crew) -> None:
        listed = names.PENDING in self._files
        if self.changed or self._counters != self._final:
            self.original.check_unchanged()
            self._put_state(self._claim)
            if self._dropped or not self._own.issuperset(self.original.items):
                pending = "\n".join(sorted({*self._dropped, *self.original.items}))
                self._bucket.put(self._prefix + names.PENDING, pending.encode())
                listed = True
            for last in (False, True):
                items = (item for item in self.changed if (item.name == names.SCHEMA) == last)
                crew.map(lambda item: self._send(item, crew), items)
            self._check_all_there(crew)
            self.original.check_unchanged()
            self._put_state(self._final)
        for stale in (self._dropped, [names.PENDING] * listed):
            if stale:
                self._bucket.delete([self._prefix + name for name in stale])

    def _look(self, data: bytes) -> None:
        try:
            self._counters = state.parse(data, f"{self.path}/{names.STATE}")
        except FormatError:
            self._require_overwrite("holds a store that cannot be read")
        else:
            self._check_is_earlier(self._counters)
        with contextlib.suppress(FormatError):
            self._schema = parsed(self._read(names.SCHEMA)[1], self.path)[:2]
            self._own.update(file.name for leaf in own_files(*self._schema).values() for file in leaf)
        folder = RemoteFolder(self._bucket, self._key)
        self._own.update(folder.companions())
        if folder.has(names.PENDING):
            self._own.update(self._read(names.PENDING)[1].decode(errors="replace").splitlines())
        self._own -= {names.STATE, names.PENDING}
        concerned = {*self._own, *self.original.items, names.PENDING}
        self._files = {name: file for name in concerned if (file := folder.file(name))}

    def _is_known(self, tags: dict[str, str | None]) -> bool:
        """Whether what is there came from the original, or the original from it."""
        found = self._bucket.head(self._prefix + names.STATE)
        is_ours = found is not None and found[1].get(_REPLICA) == self.original.replica
        return is_ours or tags == {name: tag for name, (tag, _) in self.original.record().items()}

    def _read(self, name: str) -> tuple[RemoteFile | None, bytes]:
        try:
            return self._bucket.read(self._prefix + name, MAX_FILE_BYTES)
        except FileNotFoundError:
            return None, b""

    def _tags(self, files: Iterable[str], crew: Crew) -> dict[str, str | None]:
        def tag(name: str) -> tuple[str, str | None]:
            found = self._bucket.head(self._prefix + name)
            return name, tag_in(found[1]) if found else None

        return dict(crew.map(tag, files))

    def _send(self, item: Item, crew: Crew) -> None:
        with crew.turn:
            pieces = _Pieces(self.original, item, crew)
            self._bucket.put(self._prefix + item.name, pieces, size=item.size, metadata={METADATA: item.tag})
        self._check_still_ours()

    def _check_still_ours(self) -> None:
        """If another copy has come in, the file just sent may have replaced one of its. Then neither is whole."""
        data = self._read(names.STATE)[1]
        if data not in (self._claim.pack(), self._final.pack()):
            with contextlib.suppress(FormatError):
                spoilt = state.parse(data, names.STATE)._replace(unfinished=1, sealed=0, boot=os.urandom(16))
                self._bucket.put(self._prefix + names.STATE, spoilt.pack())
            raise self._second_writer()

    def _check_all_there(self, crew: Crew) -> None:
        """Another copy may have sent a file between the comparison and the claim."""
        items = self.original.items
        if self._tags(items, crew) != {name: item.tag for name, item in items.items()}:
            raise ChangedError(
                f"{self.path} does not have the files that were just sent: something else is writing there, or the "
                "service drops the metadata of objects"
            )

    def _put_state(self, counters: state.Snapshot) -> None:
        key, data = self._prefix + names.STATE, counters.pack()
        try:
            self._state_file = self._bucket.put(
                key, data, metadata={_REPLICA: self.original.replica}, replaces=self._state_file or "nothing"
            )
        except ChangedError:
            # Another may be copying the very same store.
            self._state_file, found = self._read(names.STATE)
            if found not in (data, self._final.pack()):
                raise self._second_writer() from None

    def _second_writer(self) -> ChangedError:
        problem = f"{self.path} was written by another copy while this one ran"
        return ChangedError(problem, advice="Run just one of them again.")
