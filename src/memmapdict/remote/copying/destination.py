"""What a bucket and a directory have in common, as places to copy a store to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

from memmapdict.disk import checksums, names, state
from memmapdict.remote.copying.crew import Crew
from memmapdict.remote.copying.digests import Digest
from memmapdict.remote.copying.original import Item, Original, with_length
from memmapdict.schema import Schema, StoreIdentity, dump_schema


class Destination(ABC):
    """Making one and `compare` write nothing, and raise if what is there must stay."""

    #: What `compare` found to be missing or different.
    changed: list[Item]

    def __init__(self, path: str, original: Original, overwrite: bool) -> None:
        self.path, self.original, self.overwrite = path, original, overwrite

    @property
    def bytes_to_digest(self) -> int:
        """How many `compare` reads, as a rule."""
        return self.original.bytes_to_digest

    @abstractmethod
    def compare(self, crew: Crew) -> None: ...

    @abstractmethod
    def write(self, crew: Crew) -> None: ...

    def _require_overwrite(self, problem: str) -> None:
        if not self.overwrite:
            raise FileExistsError(f"{self.path} {problem}. Choose another path, or pass overwrite=True to replace it.")

    def _check_is_earlier(self, found: state.Snapshot) -> None:
        """Without `overwrite`, only an earlier version of the same store is replaced."""
        ours, source = self.original.counters, self.original.path
        if found.id != ours.id:
            self._require_overwrite(f"holds another store than {source}")
        elif found.unfinished:
            return
        elif found.committed > ours.committed:
            self._require_overwrite(f"has {found.committed - ours.committed:,} later rows that {source} lacks")
        elif found.generation > ours.generation or found.updates > ours.updates:
            self._require_overwrite(f"has later changes that {source} lacks")

    def _is_append_to(
        self, schema: Schema, identity: StoreIdentity, files: Mapping[str, tuple[int, Digest | None]], crew: Crew
    ) -> bool:
        """Whether the original is this store with rows added, or none. `files` has each one's size and digest."""
        original = self.original

        def keeps(name: str) -> bool:
            item, (size, digest) = original.items[name], files[name]
            if digest is None or digest == item.digest:
                return digest is not None
            grows = item.leaf is not None and item.leaf.leading
            if item.leaf and grows and digest.head == Digest.of([item.leaf.header(0)]).head:
                return True
            if size > item.size or (size < item.size and not grows):
                return False
            with crew.turn:
                found = Digest.of(crew.counted(original.pieces(item, 0, size), shown=False))
            return found.body == digest.body if grows else found == digest

        before, after = with_length(schema, 0), with_length(original.schema, 0)
        return (
            dump_schema(before, identity) == dump_schema(after, original.identity)
            and original.items.keys() - {checksums.NAME} <= files.keys() <= original.items.keys()
            and all(crew.map(keeps, files.keys() - {names.SCHEMA}))
        )
