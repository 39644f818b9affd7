"""Another format's file or directory as a table, mapped where it lies."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import os
import shlex
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.disk import holes, links
from memmapdict.disk.mapped_table import MappedTable
from memmapdict.engine.join import Joined, Member
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Source
from memmapdict.errors import FormatError, SchemaError, UnmappableError, reworded
from memmapdict.formats import folder, registry
from memmapdict.formats.arrangement import Arrangement, Unstorable, arrange, enumerated
from memmapdict.formats.blobs import Archive, Blob, FileVersion, Scratch, parsing
from memmapdict.formats.entries import BlobArray, Contents, Dense, Varying
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Key
from memmapdict.system.memory_map import MemoryMap
from memmapdict.system.paths import is_url

#: What lies in no mappable form (texts, lists, NumPy arrays in a pickle) is held in memory, up to this much.
MOST_HELD_BYTES = 1 << 26
_MOST_KEYS_SHOWN = 24
_watched: weakref.WeakKeyDictionary[MemoryMap, FileVersion] = weakref.WeakKeyDictionary()


def _check_files(arrays: Sequence[Array], starts: Array, counts: Array | int) -> None:
    """Raise in place of reading a file that was changed: `torch.save` and `np.save` write over the old one."""
    for mapping in set(map(MemoryMap.of_array, arrays)):
        if mapping and (file := _watched.get(mapping)):
            file.check_in_place()


class ForeignTable(MappedTable):
    """One mapping of each file serves all its leaves."""

    def __init__(self, contents: Contents, arranged: Arrangement, kind: registry.Format, writable: bool) -> None:
        super().__init__(contents.path)
        self.schema, self.writable = arranged.schema, writable
        self._kind, self._written = kind, False
        #: For a copy of only some keys: the file's own batch size and attrs, and the entries that joined those.
        self.own_batch_size, self.own_attrs, self.plain = contents.batch_size, contents.attrs, arranged.plain
        self.rows = Selection.run(self.schema.batch_size or ())
        self.slots = self.rows.size
        self._files = [self._version(file) for file in contents.files]
        self._memory: dict[FileVersion, Array] = {}
        self._parts: dict[tuple[Key, bool], BlobArray | Array] = {}
        for key, leaf in arranged.leaves.items():
            if isinstance(leaf, Dense):
                self._parts[key, False] = _part(leaf, len(self.rows.shape))
            elif leaf.packed:
                self._parts[key, True], self._parts[key, False] = _part(leaf.packed[0], 1), leaf.packed[1]
            else:
                self._parts[key, True], self._parts[key, False] = _gathered(leaf)
        if any(file.modified is not None for file in contents.files):
            self.fetch = _check_files

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self._fingerprint(), self.writable)

    def inodes(self) -> list[int]:
        return [file.inode for file in self._files]

    def array(self, key: Key) -> Array:
        if isinstance(part := self._parts.get((key, True), self._parts[key, False]), BlobArray):
            self._version(part.blob.file).check_in_place()
        return super().array(key)

    @property
    def checksummed(self) -> bool:  # type: ignore[override]
        """Whether it is a zip file, as `torch.save` writes."""
        return os.path.isfile(self.path) and Blob.whole(self._files[0]).read(4) == b"PK\x03\x04"

    def damaged_members(self) -> list[str]:
        if not self.checksummed:
            return []
        with contextlib.ExitStack() as closing, parsing(self.path):
            return list(Archive(self._files[0], closing).damaged())

    def before_write(self) -> None:
        if not self.writable:
            raise read_only(self.path, self._kind)
        for file in self._files:
            file.check_in_place()
            if not self._written:
                with file.open(writable=True) as opened:
                    holes.fill(opened)
        self._written = True

    def flush(self) -> None:
        if self._written:
            self.push_pages()
            for file in self._files:
                system.sync(file.path)

    def unmap(self) -> None:
        self._memory = {}
        super().unmap()

    def _map(self, key: Key, values: bool) -> Array:
        part = self._parts[key, values]
        if not isinstance(part, BlobArray):
            return part
        blob, mapped = part.blob, self._memory
        if (memory := mapped.get(blob.file)) is None:
            memory = self._version(blob.file).map(self.writable)
            if blob.file.modified is not None and (mapping := MemoryMap.of_array(memory)):
                _watched[mapping] = self._version(blob.file)
            mapped[blob.file] = memory
        return part.on(memory[blob.offset : blob.offset + blob.size])

    def _version(self, file: FileVersion) -> FileVersion:
        """What the file has to stay like. The table's own writes change its time."""
        return file._replace(modified=None) if self.writable else file

    def _fingerprint(self) -> bytes:
        files = [file[1:] for file in self._files]
        text = ascii((files, self.rows.shape, dict(self.schema.fields)))
        return hashlib.sha256(text.replace(", codec=None)", ")").encode()).digest()  # as in pickles from before codecs


def open_foreign(path: str, write: bool = False, table: type[ForeignTable] = ForeignTable) -> Source:
    """Raises a `FormatError` that gives the command for converting what cannot be mapped."""
    kind = registry.detect(path)
    if write and not kind.writable:
        raise read_only(path, kind)
    if kind.obstacle:
        raise _unmappable(path, kind.obstacle)
    with registry.reading(path, kind) as contents:
        if contents.stacked:
            return _stack(path, *contents.stacked)
        try:
            arranged = arrange(contents)
        except Unstorable as error:
            keys = ["/".join(key) for key in error.others] if len(error.others) <= _MOST_KEYS_SHOWN else ["KEY"]
            advice = f"Choose the other keys when you convert it: {command(path, keys)}"
            raise UnmappableError(error.problem, place=error.place, advice=advice) from None
        if obstacles := contents.obstacle or enumerated(_obstacles(arranged)):
            raise _unmappable(path, obstacles)
        if write and (store := folder.store_around(contents)):
            raise PermissionError(f"{path} is a leaf of the store {store}, which must know of writes. Open that.")
        for file in contents.files if write and os.path.isdir(path) else ():
            if target := links.outside(path, os.path.relpath(file.path, path)):
                problem = f"{file.path} is a link to {target}, which others may share"
                raise PermissionError(f"{problem}, so it is not written. Convert it: {command(path)}")
        if write and not all(isinstance(leaf, Dense) for leaf in arranged.leaves.values()):
            raise PermissionError(f"{path} has text, which cannot be written in place. Convert it: {command(path)}")
        with parsing(path):
            return table(contents, arranged, kind, write)


def command(path: str, keys: Iterable[str] = ()) -> str:
    stem = os.path.splitext(path)[0] if os.path.isfile(path) or (is_url(path) and registry.is_named(path)) else path
    stem = os.path.basename(stem.rstrip("/")) if is_url(path) else stem
    return shlex.join(["memmapdict", "convert", path, f"{stem}.store", *(word for key in keys for word in ("-k", key))])


def read_only(path: str, kind: registry.Format) -> PermissionError:
    if is_url(path):
        return PermissionError(f"{path} is at a URL, and so read-only. To write, convert it: {command(path)}")
    if kind.writable:
        return PermissionError(
            f'{path} is open read-only. To write, open it with mode="r+", or copy it: {command(path)}'
        )
    return PermissionError(f"{path} is in another format, and so read-only. To write, convert it: {command(path)}")


def _stack(path: str, dim: int, paths: list[str]) -> Source:
    try:
        sources = {member: open_foreign(member) for member in paths}
        if len({ascii(source.schema.attrs) for source in sources.values()}) > 1:
            raise FormatError("its members hold different Python values")
        return Joined([Member(name, one, one.schema, None, one.rows, False) for name, one in sources.items()], dim)
    except (SchemaError, FormatError) as error:
        raise _unmappable(path, str(reworded(error, advice=""))) from None


def _unmappable(path: str, cause: str) -> UnmappableError:
    return UnmappableError(f"{path} cannot be mapped: {cause}", advice=f"Convert it: {command(path)}")


def _obstacles(arranged: Arrangement) -> dict[Key, str]:
    dims = len(arranged.schema.batch_size or ())
    found, loose = {}, {}
    for key, leaf in arranged.leaves.items():
        values = leaf if isinstance(leaf, Dense) else leaf.packed and leaf.packed[0]
        if leaf.obstacle:
            found[key] = leaf.obstacle
        elif not values:
            loose[key] = leaf.nbytes + 16 * math.prod(arranged.schema.batch_size or ())
        elif values.place is None:
            loose[key] = values.nbytes if not values.nbytes or any(values.whole(Scratch()).strides) else 0
        elif values is leaf and values.nbytes and _merged(values.place, dims) is None:
            found[key] = "has batch dims that are not laid out one within the other"
    if sum(loose.values()) > MOST_HELD_BYTES:
        found.update({key: "would have to be read into memory" for key, size in loose.items() if size})
    return found


def _merged(place: BlobArray, dims: int) -> BlobArray | None:
    """The place with its first `dims` dims as one."""
    real = [(size, stride) for size, stride in zip(place.shape[:dims], place.strides, strict=False) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(real)):
        return None
    step = real[-1][1] if real else math.prod(place.shape[dims:]) * place.dtype.itemsize
    return place._replace(
        shape=(math.prod(place.shape[:dims]), *place.shape[dims:]), strides=(step, *place.strides[dims:])
    )


def _part(leaf: Dense, dims: int) -> BlobArray | Array:
    if leaf.nbytes and leaf.place and (merged := _merged(leaf.place, dims)):
        return merged
    array = leaf.whole(Scratch())
    array = array if array.flags.aligned else array.copy()
    return array.reshape(math.prod(leaf.shape[:dims]), *leaf.shape[dims:])


def _gathered(leaf: Varying) -> tuple[Array, Array]:
    blocks = list(leaf.blocks(Scratch()))
    values = np.concatenate([np.empty(0, leaf.field.numpy), *(block.values for block in blocks)])
    sizes = np.concatenate([np.empty((0, len(leaf.field.varying_dims)), INT64), *(block.sizes for block in blocks)])
    counts = sizes.prod(axis=1) * leaf.field.fixed_items
    return values, np.column_stack([counts.cumsum() - counts, sizes])


def _reopen(path: str, fingerprint: bytes, writable: bool = False) -> ForeignTable:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # they were given when it was first opened
        table = open_foreign(path, writable)
    if not isinstance(table, ForeignTable) or table._fingerprint() != fingerprint:
        raise FormatError(f"{path} was changed or replaced after it was opened. Open it again.")
    return table
