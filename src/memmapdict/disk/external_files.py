"""A directory whose hand-written schema describes files that were there before it."""

from __future__ import annotations

import math
import os
from typing import Any, NamedTuple, Self

import numpy as np

from memmapdict import system
from memmapdict.disk import holes, names, npy
from memmapdict.disk.links import check_inside, open_inside
from memmapdict.disk.mapped_table import MappedTable
from memmapdict.engine.selection import Selection
from memmapdict.engine.storage import storage_of
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels.types import Array, Shape
from memmapdict.lazy import lazy
from memmapdict.schema import Schema, read_schema
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show
from memmapdict.system.memory_map import map_bytes


class _Found(NamedTuple):
    name: str
    offset: int
    #: The batch size that the file's header states, or else the bytes from `offset` on.
    extent: Shape | int
    file_id: tuple[int, int]


class ExternalFiles(MappedTable):
    """Raw bytes, or `.npy` files, with no state file. Rows can be overwritten; the length and the keys are fixed."""

    def __init__(self, path: str, writable: bool, schema: Schema) -> None:
        super().__init__(path)
        self.schema, self.writable = schema, writable
        self._prepared = False
        self._found = {key: self._find(key, field) for key, field in schema.fields.items()}
        self.rows = Selection.run(self._batch_size() if schema.batch_size is None else schema.batch_size)
        self.slots = self.rows.size
        for key in schema.fields:
            self._check(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.writable, self.rows.shape, self.inodes())

    @lazy
    def file_id(self) -> object:
        """One directory may hold the files of many tables."""
        return frozenset((found.file_id, found.offset) for found in self._found.values())

    @staticmethod
    def name_of(key: Key, field: Field) -> str:
        return field.file or f"{names.stem(key)}.npy"

    def inodes(self) -> list[int]:
        return [found.file_id[1] for found in self._found.values()]

    def checked_against(self, inodes: list[int]) -> Self:
        """This table, if its files are those that a pickle was made of."""
        if self.inodes() != inodes:
            raise FormatError(f"{self.path}: its files were replaced after it was opened. Open it again.")
        return self

    def before_write(self) -> None:
        if not self.writable:
            raise PermissionError(f'{self.path} is open read-only. Open it with mode="r+" to write.')
        if not self._prepared:
            for key, found in self._found.items():
                with self._open(key, found.name) as file:
                    holes.fill(file)
            self._prepared = True

    def flush(self) -> None:
        if self._prepared:
            self.push_pages()
            for name in {found.name for found in self._found.values()}:
                system.sync(f"{self.path}/{name}")

    def _open(self, key: Key, name: str) -> system.File:
        check_inside(self.path, os.path.dirname(name))
        try:
            return open_inside(self.path, name, os.O_RDWR if self.writable else os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise FormatError(
                f"{self.path}/{name}: the file of leaf {show(key)} is missing. Name the right one with `file:`, or "
                "make a new store from this schema with md.create."
            ) from None

    def _size(self, name: str) -> int:
        return os.path.getsize(f"{self.path}/{name}")

    def _memory(self, file: system.File, size: int) -> Array:
        return map_bytes(file, size, self.writable)

    def _find(self, key: Key, field: Field) -> _Found:
        if field.codec:
            raise SchemaError(
                f"{show(key)} has the codec {field.codec.name}, but its file is read as it lies",
                place=self.path,
                advice="Leave `codec` out. md.convert makes a compressed copy, and md.create a new store.",
            )
        if field.varying_dims:
            raise SchemaError(f"{self.path}/{names.SCHEMA}: {show(key)} varies in size, which a plain file cannot")
        name = self.name_of(key, field)
        with self._open(key, name) as file:
            start = file.read(npy.MOST_HEADER_BYTES)
        if field.offset or (npy.is_raw(start) if name.endswith(".npy") else not npy.is_header(start)):
            return _Found(name, field.offset, max(self._size(name) - field.offset, 0), file.id)
        header = npy.parse(start, file.path)
        dims = len(header.shape) - len(field.shape)
        descr = npy.descr_of(field.dtype)
        spellings = (descr, f"<{descr[1:]}", *((f"<u{descr[2:]}", f"|u{descr[2:]}") if "V" in descr else ()))
        if header.descr not in spellings or header.fortran_order or dims < 0 or header.shape[dims:] != field.shape:
            raise FormatError(
                f"{file.path}: the schema needs rows of {field} in C order, the file has {header.descr!r:.40} "
                f"{list(header.shape)}{' in Fortran order' if header.fortran_order else ''}"
            )
        with self._open(key, name) as file:
            end = header.offset + math.prod(header.shape) * field.numpy.itemsize
            if end < self._size(name):
                npy.warn_if_more(file.path, file.read(len(npy.MAGIC), end))
        return _Found(name, header.offset, header.shape[:dims], file.id)

    def _row_bytes(self, key: Key) -> int:
        return self.schema.fields[key].fixed_items * self.schema.fields[key].numpy.itemsize

    def _batch_size(self) -> Shape:
        """The batch size that the files imply, if they agree on one."""
        sizes: dict[Shape, str] = {}
        for key, (name, _, extent, _) in self._found.items():
            if isinstance(extent, int) and self._row_bytes(key):
                if extent % self._row_bytes(key):
                    raise FormatError(
                        f"{self.path}/{name}: {extent:,} bytes are not a whole number of the {self._row_bytes(key):,}-"
                        f"byte rows of {show(key)}. Check its dtype, shape and offset, or give a `batch_size`."
                    )
                extent = (extent // self._row_bytes(key),)
            if not isinstance(extent, int):
                sizes.setdefault(extent, show(key))
        if len(sizes) != 1:
            found = ", ".join(f"{key} has {list(size)}" for size, key in sizes.items()) or "nothing tells it"
            raise FormatError(f"{self.path}: the batch size is unclear ({found}). Give a `batch_size` in the schema.")
        return next(iter(sizes))

    def _check(self, key: Key) -> None:
        name, offset, extent, _ = self._found[key]
        if not isinstance(extent, int) and extent != self.rows.shape:
            raise FormatError(f"{self.path}/{name} has batch size {list(extent)}, the schema {list(self.rows.shape)}")
        needed, size = offset + self.slots * self._row_bytes(key), self._size(name)
        if size < needed:
            # Of raw bytes, only the schema says how many there should be.
            doubt = "Check its dtype, shape and offset, the `batch_size`, and that the file is whole."
            raise FormatError(
                f"{self.path}/{name}: leaf {show(key)} needs {needed:,} bytes, the file has {size:,}",
                advice=doubt if isinstance(extent, int) and size == offset + extent else "Was the copy interrupted?",
            )

    def _map(self, key: Key, values: bool) -> Array:
        field, found = self.schema.fields[key], self._found[key]
        self._check(key)
        with self._open(key, found.name) as file:
            if file.id != found.file_id:
                raise FormatError(f"{file.path} was replaced after it was opened. Open it again.")
            memory = self._memory(file, found.offset + self.slots * self._row_bytes(key))
        shape, dtype = (self.slots, *storage_of(field).slot_shape), field.numpy
        return np.ndarray(shape, dtype, memory, found.offset) if math.prod(shape) else np.empty(shape, dtype)


def _reopen(path: str, writable: bool, batch_size: Shape, inodes: list[int]) -> ExternalFiles:
    schema, _ = read_schema(f"{path}/{names.SCHEMA}")
    return ExternalFiles(path, writable, schema._with(batch_size, schema.attrs)).checked_against(inodes)
