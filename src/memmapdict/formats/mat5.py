"""MATLAB files before v7.3: tagged elements, each variable usually a zlib stream, its values in column order.

They are parsed here, and not by scipy, which can only read a variable whole and loses the class of nested ones.
"""

from __future__ import annotations

import contextlib
import math
import struct
import zlib
from collections.abc import Generator

import numpy as np

from memmapdict.errors import FormatError
from memmapdict.formats import matlab
from memmapdict.formats.blobs import STEP, Blob, Cursor, FileVersion
from memmapdict.formats.entries import Contents, Dense, as_shape, f_strides, held, located, strided
from memmapdict.formats.matlab import Value
from memmapdict.kernels.types import Shape
from memmapdict.schema.limits import MAX_DEPTH

_MATRIX, _COMPRESSED, _UTF8 = 14, 15, 16
#: How the values of an element are stored, by its tag.
_STORED = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
    17: "u2",
    18: "u4",
}
_CELL, _STRUCT, _CHAR, _SPARSE, _OPAQUE = 1, 2, 4, 5, 17
_NUMBERS = ("double", "single", *(f"{kind}{bits}" for bits in (8, 16, 32, 64) for kind in ("int", "uint")))
_COMPLEX, _LOGICAL = 0x800, 0x200
#: The most bytes in a name, a list of dims or of field names, or a text in UTF-8.
_MOST_SMALL_BYTES = 1 << 26


def read(contents: Contents) -> None:
    file = contents.files[0]
    order = "<" if Blob(file, 126, 2).read() == b"IM" else ">"
    offset = 128
    while offset < file.size:
        tag, size = struct.unpack(f"{order}II", Blob(file, offset, 8).read())
        blob = Blob(file, offset, 8 + size)
        if tag == _COMPRESSED:
            blob = _inflated(file, offset + 8, size, order)
        with contextlib.closing(Cursor(blob)) as cursor:
            name, value = _Parser(cursor, order).matrix(0)
        if name:  # the one without a name holds the insides of objects, each of which is refused by its own name
            matlab.add(contents, (name,), value)
        offset += 8 + size


def _inflated(file: FileVersion, offset: int, size: int, order: str) -> Blob:
    def unpack() -> Generator[bytes, None, None]:
        inflater, most = zlib.decompressobj(), 4096  # often only the header is wanted
        with contextlib.closing(Cursor(Blob(file, offset, size))) as cursor:
            while not inflater.eof:
                data = inflater.unconsumed_tail or cursor.read(min(1 << 18, size - cursor.position))
                if part := inflater.decompress(data, most):
                    yield part
                elif not data:
                    raise FormatError(f"{file.path} is damaged or cut off: a compressed variable ends early")
                most = STEP

    (length,) = struct.unpack(f"{order}4xI", Blob(file, 0, 9, unpack).read(8))
    return Blob(file, 0, 8 + length, unpack)


class _Parser:
    """Notes where the values of a variable lie. It inflates no further than the last header."""

    def __init__(self, cursor: Cursor, order: str) -> None:
        self._cursor, self._order = cursor, order
        #: Where the next element starts.
        self._next = 0

    def matrix(self, depth: int) -> tuple[str, Value]:
        tag, size, start = self._element()
        if tag != _MATRIX or depth > MAX_DEPTH:
            raise ValueError(f"an array is expected, of at most {MAX_DEPTH} levels")
        if not size:
            return "", held(np.empty((0, 0)))
        end, self._next = self._next, start
        flags = int(self._integers()[0])
        shape = () if flags & 0xFF == _OPAQUE else as_shape(self._integers().tolist())
        name = self._bytes().decode()
        value = self._value(flags, shape, depth)
        if self._next > end:
            raise ValueError(f"the parts of {name!r} run past its end")
        self._next = end
        return name, value

    def _value(self, flags: int, shape: Shape, depth: int) -> Value:
        kind, count = flags & 0xFF, math.prod(shape)
        if kind == _CELL:
            return matlab.cells(shape, [self.matrix(depth + 1)[1] for _ in range(count)])
        if kind == _STRUCT:
            width, names = int(self._integers()[0]), self._bytes()
            fields = [names[at : at + width].partition(b"\0")[0].decode() for at in range(0, len(names), width or 1)]
            if len(set(fields)) < len(fields):
                return matlab.unsupported("struct with one field name twice")
            rows = [{name: self.matrix(depth + 1)[1] for name in fields} for _ in range(count if fields else 1)]
            return rows[0] if len(rows) == 1 else matlab.cells(shape, rows)
        if kind == _CHAR:
            return matlab.characters(self._array(shape, text=True))
        if 6 <= kind < 6 + len(_NUMBERS):
            real = self._array(shape)
            imaginary = self._array(shape) if flags & _COMPLEX else None
            return matlab.numbers(real, imaginary, "bool" if flags & _LOGICAL else matlab.CLASSES[_NUMBERS[kind - 6]])
        if kind == _SPARSE:
            return matlab.SPARSE
        return matlab.unsupported("object, such as a string, a table or a function")

    def _array(self, shape: Shape, text: bool = False) -> Dense:
        tag, size, start = self._element()
        count = math.prod(shape)
        if text and (tag == _UTF8 or not size):
            if count > _MOST_SMALL_BYTES:
                raise ValueError("a text is past the limit")
            decoded = self._read(size).decode() if size else " " * count
            codes = ("<u4", "utf-32-le") if len(decoded) == count else ("<u2", "utf-16-le")
            return held(np.frombuffer(decoded.encode(codes[1]), codes[0]).reshape(shape, order="F"))
        dtype = np.dtype(self._order + _STORED[tag])
        if size != count * dtype.itemsize:
            raise ValueError(f"an array of shape {list(shape)} has {size:,} bytes of {dtype.name}")
        return strided(located(self._cursor.blob, start, dtype, shape, f_strides(shape, dtype.itemsize), "an array"))

    def _element(self) -> tuple[int, int, int]:
        """The tag, the size and the start of the next element. The cursor is left at that start."""
        cursor = self._cursor
        cursor.skip(self._next - cursor.position)
        (tag,) = struct.unpack(f"{self._order}I", cursor.read(4))
        if small := tag >> 16:  # up to four bytes share the tag's eight
            if small > 4:
                raise ValueError("a small element claims more than four bytes")
            self._next += 8
            return tag & 0xFFFF, small, cursor.position
        (size,) = struct.unpack(f"{self._order}I", cursor.read(4))
        self._next += 8 + size + -size % 8
        return tag, size, cursor.position

    def _read(self, size: int) -> bytes:
        if size > _MOST_SMALL_BYTES:
            raise ValueError(f"a name or a text claims {size:,} bytes")
        return self._cursor.read(size)

    def _bytes(self) -> bytes:
        return self._read(self._element()[1])

    def _integers(self) -> np.ndarray[tuple[int, ...], np.dtype[np.int32]]:
        return np.frombuffer(self._bytes(), f"{self._order}i4")
