"""The files of a leaf: what they are called, and how they are made, checked and written."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from memmapdict import system
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.disk import names, npy
from memmapdict.disk.compressor import Compressor
from memmapdict.disk.folder import Folder, Readable
from memmapdict.disk.links import LocalFile, open_inside
from memmapdict.engine.storage import Spans, storage_of
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Schema, StoreIdentity
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show

KEEP_WHOLE = "md.repair keeps the rows that are whole."
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


@dataclass(frozen=True)
class LeafFile:
    """One `.npy` file. Its *rows* are along its first dim: the store's first batch dim, or a leaf's values."""

    key: Key
    name: str
    descr: str
    #: The shape of a row. With `leading` false, the shape of the file, which counts as one row.
    shape: Shape
    leading: bool
    row_bytes: int

    def header(self, rows: int) -> bytes:
        return npy.header(self.descr, (rows, *self.shape) if self.leading else self.shape)

    def size(self, rows: int) -> int:
        # NumPy 1 cannot map a file that ends with its header.
        return npy.DATA_OFFSET + max(rows * self.row_bytes, 1)

    def whole_rows(self, size: int) -> int:
        """How many rows a file of this size holds."""
        if size <= npy.DATA_OFFSET:
            return 0
        return (size - npy.DATA_OFFSET) // self.row_bytes if self.row_bytes else (1 << 63) - 1

    def open(self, directory: str, flags: int = os.O_RDONLY) -> LocalFile:
        try:
            return open_inside(directory, self.name, flags)
        except _ABSENT:
            raise self.missing(directory) from None

    def open_in(self, folder: Folder) -> AbstractContextManager[Readable]:
        try:
            return folder.open(self.name)
        except _ABSENT:
            raise self.missing(folder.path) from None

    def missing(self, place: str) -> FormatError:
        return FormatError(f"{place}/{self.name}: the file of leaf {show(self.key)} is missing")

    def sync(self, directory: str) -> None:
        with self.open(directory) as file:
            system.sync(file.path)

    def rows_in_header(self, file: Readable) -> int:
        """The rows that the file's header states. Raises unless it states what the schema does otherwise."""
        data = file.read(npy.DATA_OFFSET)
        digits = data[data.find(b"(") + 1 :][:20].partition(b",")[0]
        rows = int(digits) if self.leading and digits.isdigit() and int(digits) < 1 << 63 else 1
        if data == self.header(rows):
            return rows
        found = npy.parse(data, f"{file.path} (leaf {show(self.key)})")
        rows = found.shape[0] if self.leading and found.shape else 1
        if found != npy.parse(self.header(rows), file.path):
            shape = ["N", *self.shape] if self.leading else self.shape
            raise FormatError(
                f"{file.path} (leaf {show(self.key)}): the schema needs {self.descr!r} "
                f"[{', '.join(map(str, shape))}] in C order at byte 4,096, the header has "
                f"{found.descr!r:.40} {list(found.shape)}"
                f"{' in Fortran order' if found.fortran_order else ''} at byte {found.offset:,}. Was the file replaced?"
            )
        return rows

    def check_size(self, file: Readable, rows: int) -> None:
        if file.size < self.size(rows):
            if npy.is_header(file.read(npy.DATA_OFFSET)):
                self.rows_in_header(file)  # what `np.save` wrote over the leaf is shorter too, and is past repair
            raise FormatError(
                f"{file.path}: leaf {show(self.key)} needs {self.size(rows):,} bytes, the file has "
                f"{file.size:,}. Was the copy interrupted?",
                advice=KEEP_WHOLE,
            )

    def create(self, directory: str, rows: int, reserved: int, sparse: bool) -> None:
        """Make the file, full of zeros, with `rows` in its header and space for `reserved`."""
        path = f"{directory}/{self.name}"
        if "/" in self.name:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with system.File(path, os.O_RDWR | os.O_CREAT | os.O_EXCL) as file:
            system.write(file, self.header(rows), 0)
            grow(file, npy.DATA_OFFSET, self.size(reserved), sparse)


@dataclass(frozen=True)
class LeafFiles:
    """A dense leaf's file; or the entries and the values of any other, and with zstd its dictionary."""

    rows: LeafFile
    values: LeafFile | None
    dictionary: LeafFile | None = None
    #: The leaf's field, if that has a codec.
    coded: Field | None = None

    @classmethod
    def of(cls, key: Key, field: Field, batch_size: Shape) -> LeafFiles:
        def file(ending: str, dtype: str, shape: Shape, leading: bool) -> LeafFile:
            descr = npy.descr_of(dtype)
            return LeafFile(key, names.stem(key) + ending, descr, shape, leading, math.prod(shape) * int(descr[2:]))

        inner, leading = batch_size[1:], bool(batch_size)
        storage = storage_of(field)
        if not isinstance(storage, Spans):
            return cls(file(".npy", field.dtype, inner + storage.slot_shape, leading), None)
        entries = file("@entries.npy", "int64", inner + storage.slot_shape, leading)
        dictionary = file("@dictionary.npy", "uint8", (), True) if field.codec and field.codec.name == "zstd" else None
        return cls(
            entries, file("@values.npy", storage.values_dtype, (), True), dictionary, field if field.codec else None
        )

    def __iter__(self) -> Iterator[LeafFile]:
        return filter(None, (self.rows, self.values, self.dictionary))

    def create(self, directory: str, rows: int, reserved: int, sparse: bool, values: int = 0) -> None:
        self.rows.create(directory, rows, reserved, sparse)
        if self.values:
            self.values.create(directory, values, values, sparse and not self.coded)
        if self.dictionary:
            self.dictionary.create(directory, 0, 0, False)

    def write(
        self,
        directory: str,
        first: int,
        pieces: Iterable[Column],
        encode: Callable[[Column, int], Ragged] | None = None,
    ) -> None:
        """Write consecutive pieces of the leaf from row `first` on. Faster than a mapping is for new pages.

        `encode` is that of a `Compressor` for the leaf, if the caller keeps one. No other writer may be at work.
        """
        if self.coded:
            encode = encode or Compressor(directory, self.dictionary, self.coded).encode
            pieces = (encode(rows, count) for rows, count in _whole_rows(self.coded, pieces))
        offset = npy.DATA_OFFSET + first * self.rows.row_bytes
        with self.rows.open(directory, os.O_RDWR) as file:
            self.rows.check_size(file, first)  # or writing would pass off a file that was cut short as whole
            for piece in pieces:
                if isinstance(piece, Ragged):
                    piece = np.column_stack([self.append_values(directory, piece), piece.sizes])
                try:
                    system.write(file, piece.reshape(-1).view(np.uint8), offset)
                except OSError as error:
                    raise system.with_sizes(error, file.path, piece.nbytes) from None
                offset += piece.nbytes

    def append_values(self, directory: str, rows: Ragged) -> Array:
        """Add to the values, and return where each row starts. The lock must be held.

        The header of the values file is their counter, so it is written after them.
        """
        values = self.values or self.rows
        with values.open(directory, os.O_RDWR) as file:
            count = values.rows_in_header(file)
            values.check_size(file, count)
            try:
                system.write(file, rows.values.view(np.uint8), npy.DATA_OFFSET + count * values.row_bytes)
            except OSError as error:
                file.trim(file.stat.st_size)
                raise system.with_sizes(error, file.path, rows.values.nbytes) from None
            system.write(file, values.header(count + len(rows.values)), 0)
        counts = rows.counts()
        return counts.cumsum() - counts + count


def _whole_rows(field: Field, pieces: Iterable[Column]) -> Iterator[tuple[Column, int]]:
    """The same elements in pieces that split no row, each with its number of rows."""
    size, held, count = field.fixed_items * field._itemsize, [], 0
    for piece in pieces:
        if isinstance(piece, Ragged):
            yield piece, len(piece)
            continue
        held.append(piece.reshape(-1).view(np.uint8))
        if (count := count + piece.nbytes) >= size > 0:
            data, whole = held[0] if len(held) == 1 else np.concatenate(held), count - count % size
            yield data[:whole], whole // size
            held, count = [data[whole:].copy()] if count > whole else [], count - whole


_recent: dict[tuple[int, Shape | None], tuple[object, dict[Key, LeafFiles]]] = {}


def files_of(schema: Schema) -> Mapping[Key, LeafFiles]:
    """The files of every leaf. The shards of a data set share their `fields`, and so the answer."""
    batch_size = schema.batch_size or ()
    kind = (id(schema.fields), batch_size[1:] if batch_size else None)
    found = _recent.get(kind)
    if found is None:
        if len(_recent) >= 8:
            _recent.clear()
        files = {key: LeafFiles.of(key, field, batch_size) for key, field in schema.fields.items()}
        found = _recent[kind] = (schema.fields, files)
    return found[1]


def array_on(memory: Array, field: Field, values: bool, count: int) -> Array:
    """The first `count` slots, or values, in the bytes of a leaf's whole file."""
    if values:
        return np.ndarray((count,), np.uint8 if field.codec else field.numpy, memory, npy.DATA_OFFSET)
    slot = storage_of(field).slot_type
    return np.ndarray((count, *slot.shape), slot.dtype, memory, npy.DATA_OFFSET)


def with_ties(files: Mapping[Key, LeafFiles], tied: Iterable[tuple[Key, Key]]) -> Mapping[Key, LeafFiles]:
    """What each leaf is read from: a tied one has the files of its owner."""
    return {**files, **{key: files[owner] for key, owner in tied}}


def own_files(schema: Schema, identity: StoreIdentity) -> Mapping[Key, LeafFiles]:
    """The files of every leaf that is not tied to another."""
    files, tied = files_of(schema), dict(identity.tied)
    return {key: leaf for key, leaf in files.items() if key not in tied} if tied else files


def folders_of(files: Iterable[LeafFiles]) -> list[str]:
    """The folders that hold these files, deepest first, without the store's own."""
    found = set()
    for folder in {leaf.rows.name.rpartition("/")[0] for leaf in files}:
        while folder:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return sorted(found, reverse=True)


def grow(file: system.File, start: int, stop: int, sparse: bool) -> None:
    if not sparse:
        system.allocate(file, start, stop)
    elif stop > file.stat.st_size:
        file.lengthen(stop)
