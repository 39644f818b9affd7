"""The members of a WebDataset that have one suffix, as a leaf. The suffix says what they hold."""

from __future__ import annotations

import codecs
import gzip
import json
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch import json_rows
from memmapdict.compression.image_headers import codec_of
from memmapdict.disk import npy
from memmapdict.errors import warn
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import of_items
from memmapdict.formats.entries import Contents, Dense, Varying, is_number
from memmapdict.formats.streamed_entries import of_blocks, of_image_files
from memmapdict.formats.tar_files import Archives, Place
from memmapdict.schema import Field, Key
from memmapdict.schema.codec import Codec
from memmapdict.schema.keys import printable, show
from memmapdict.schema.meaning import IS_NULL
from memmapdict.tables.image_survey import ImageSurvey

_SUFFIXES = {
    "int": "cls cls2 class count index inx id",
    "str": "txt text transcript html htm",
    "json": "json jsn",
    "image": "jpg jpeg png img image",
    "array": "npy",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_TITLES = {"int": "an int64", "str": "UTF-8 text", "json": "JSON", "image": "an image", "array": "an array of numbers"}
#: What a decoder raises for bytes that are not what their suffix says.
_MISFITS = (ValueError, EOFError, OSError, OverflowError, RecursionError, TypeError, zlib.error)
_PLACE = struct.Struct("<3q")
#: So much of a list of places or names is held in memory, and the rest in a file that has no name.
_HELD_BYTES = 1 << 20


def spool() -> tempfile.SpooledTemporaryFile[bytes]:
    return tempfile.SpooledTemporaryFile(_HELD_BYTES)


def kind_of(suffix: str) -> str:
    """`seg.png` is an image, and `txt.gz` is text."""
    return _KINDS.get(suffix.removesuffix(".gz").rpartition(".")[2], "bytes")


class Column:
    """Every member is looked at with `add`, and read again for the copy. One that is a misfit changes the `kind`."""

    def __init__(self, contents: Contents, archives: Archives, key: Key, is_wanted: bool) -> None:
        self.key, self.count, self._is_wanted = key, 0, is_wanted
        self.kind = kind_of(key[0]) if is_wanted else "bytes"  # which are not looked at
        self._contents, self._archives = contents, archives
        self._places = contents.closing.enter_context(spool())
        self._nbytes, self._misfit = 0, ""
        self._images, self._codec = ImageSurvey(), "png"
        self._field: Field | None = None
        self._fill = -1 if key[0].startswith("cl") else 0

    def add(self, row: int, name: str, place: Place) -> None:
        self._places.seek(row * _PLACE.size)
        self._places.write(_PLACE.pack(*place))
        self.count, self._nbytes = self.count + 1, self._nbytes + place.size
        data = b"" if self.kind == "bytes" else self._archives.read(place)
        while self.kind != "bytes":
            try:
                return self._look_at(self._decoded(data))
            except _MISFITS as error:
                cause = printable(str(getattr(error, "problem", error))[:120])
                path = self._archives.files[place.archive].path
                self._misfit = f"{path}: {name!r} is not {_TITLES[self.kind]} like the others ({cause})"
                self.kind = "str" if self.kind == "int" else "bytes"
        return None

    def finish(self, rows: int) -> bool:
        """Add the leaf. Returns whether it has a mask."""
        if self._misfit:
            warn(f"{self._misfit}, so the leaf {show(self.key)} holds {self.kind}", UserWarning)
        lacking = self.count < rows and self._is_wanted
        self._contents.add(self.key, self._entry(rows, lacking))
        if lacking and self.kind == "str":
            self._contents.add_attributes(self.key, {"arrow": "string"})
        elif lacking and self.kind == "int" and self._fill:
            self._contents.add_attributes(self.key, {"null": self._fill})
        if masked := lacking and self.kind not in ("str", "json"):
            mask = _of_rows(rows, Field("bool"), lambda _: (not one.offset for one in self._read_places(rows)), rows)
            self._contents.add((IS_NULL, *self.key), mask)
        return masked

    def _decoded(self, data: bytes) -> Any:
        if self.kind == "bytes":
            return data
        data = gzip.decompress(data) if self.key[0].endswith(".gz") else data
        if self.kind == "int":
            return np.int64(int(data.removeprefix(codecs.BOM_UTF8)))
        if self.kind == "str":
            return data.removeprefix(codecs.BOM_UTF8).decode()
        if self.kind == "json":
            return json_rows.dump(json.loads(data))
        return _array(data) if self.kind == "array" else data

    def _look_at(self, value: Any) -> None:
        if self.kind == "image":
            self._images.add(memoryview(value))
            self._codec = "jpeg" if value and codec_of(value) == "jpeg" else self._codec
        elif self.kind == "array":
            field, known = Field(value.dtype.name, value.shape), self._field
            if known and (known.dtype, len(known.shape)) != (field.dtype, value.ndim):
                raise ValueError(f"it is {field}, and they are {known}")
            self._field = Field(field.dtype, known._shared_shape(field)) if known else field

    def _entry(self, rows: int, lacking: bool) -> Dense | Varying:
        def leaf(field: Field, blank: Any, convert: Callable[[Any], Any] = lambda value: value) -> Any:
            def items(_: Scratch) -> Iterator[Any]:
                for place in self._read_places(rows):
                    yield convert(self._decoded(self._archives.read(place))) if place.offset else blank

            return _of_rows(rows, field, items, self._nbytes)

        if self.kind == "int":
            return leaf(Field("int64"), self._fill)
        if self.kind == "str":
            return leaf(Field("json"), b"", json_rows.dump) if lacking else leaf(Field("str"), "")
        if self.kind == "array" and (field := self._field):
            blank = np.nan if field.numpy.kind in "fc" else 0
            return leaf(field, np.full([size or 0 for size in field.shape], blank, field.numpy))
        if self.kind == "image" and self._images.examples:
            field = self._images.field(self.key, Codec(self._codec))
            return of_image_files(
                self._contents.path, self.key, field, replace(leaf(Field("bytes"), b""), original=True)
            )
        return leaf(Field("json" if self.kind == "json" else "bytes"), b"")

    def _read_places(self, rows: int) -> Iterator[Place]:
        """A sample that lacks the member has zeros."""
        step = _HELD_BYTES // _PLACE.size
        for start in range(0, rows, step):
            self._places.seek(start * _PLACE.size)
            size = min(step, rows - start) * _PLACE.size
            yield from map(Place._make, _PLACE.iter_unpack(self._places.read(size).ljust(size, b"\0")))


def _of_rows(rows: int, field: Field, items: Callable[[Scratch], Iterator[Any]], nbytes: int) -> Dense | Varying:
    return of_blocks((rows,), field, of_items((rows,), field, items, nbytes).blocks, nbytes)


def _array(data: bytes) -> Any:
    """With no trust in the size that the header claims, and never by unpickling."""
    header = npy.parse(data[: npy.MOST_HEADER_BYTES], "it")
    dtype = np.lib.format.descr_to_dtype(header.descr)
    if not is_number(dtype):
        raise ValueError(f"it has the dtype {dtype}")
    return np.ndarray(header.shape, dtype, data, header.offset, order="F" if header.fortran_order else "C")
