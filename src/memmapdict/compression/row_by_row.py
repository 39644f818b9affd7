"""The loops of the exact codecs in Python. csrc/encode.c and csrc/decode.c do the same in C."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES, START, BadRow, Decoding, checksum
from memmapdict.kernels.types import Array
from memmapdict.schema import Field

OUTSIDE = "its entry has an impossible size"
WRONG_CHECKSUM = "its bytes do not match their checksum"
WRONG_SIZE = "its bytes are not of the size that its entry gives"
NO_DICTIONARY = "it needs a dictionary that the leaf does not have"
NO_FRAME = "its bytes are not a valid zstd frame"


class Unreadable(Exception):
    """Its argument is one of the problems above."""


class Format(Protocol):
    """How one row is read. Either method may raise `Unreadable`."""

    def stated_size(self, row: memoryview) -> int: ...

    def expand(self, row: memoryview, dictionary: Any) -> Any: ...


def bytes_of(values: Any) -> Array:
    return values.reshape(-1).view(np.uint8) if isinstance(values, np.ndarray) else np.frombuffer(values, np.uint8)


def row_bytes(field: Field, sizes: Array) -> list[int]:
    unit = field.fixed_items * field._itemsize
    return [unit * math.prod(row) for row in sizes.tolist()]


def group_size(field: Field) -> int:
    """The bytes in an element if those of equal rank are stored together, and otherwise 1."""
    return field._itemsize if field._encoding and field._encoding[1] else 1


def transposed(row: Array, columns: int) -> Array:
    return np.ascontiguousarray(row.reshape(-1, columns).T).reshape(-1)


def encode(field: Field, values: Any, sizes: Array, compress: Callable[[Any], bytes]) -> tuple[Array, Array]:
    source, lengths, group = bytes_of(values), row_bytes(field, sizes), group_size(field)
    if sum(lengths) != len(source) or (sizes < 0).any():
        raise ValueError("the sizes do not add up to the values")
    entries = np.empty((len(sizes), SIZES + sizes.shape[1]), np.int64)
    entries[:, SIZES:] = sizes
    data, at = bytearray(), 0
    for entry, length in zip(entries, lengths, strict=True):
        row = compress(transposed(source[at : at + length], group)) if length else b""
        entry[START], entry[BYTES], entry[CHECKSUM] = len(data), len(row), checksum(row)
        data += row
        at += length
    return np.frombuffer(data, np.uint8), entries


def checked_rows(decoding: Decoding, form: Format) -> Iterator[tuple[memoryview, int, int]]:
    """The bytes of each row, their checksum, and how many they decode to."""
    field, data, at = decoding.field, bytes_of(decoding.data).data, 0
    unit = field.fixed_items * field._itemsize
    for number, (_, length, stated, *sizes) in enumerate(decoding.entries.tolist()):
        row, size = data[at : at + length], unit * math.prod(sizes)
        at += length
        try:
            if min([length, *sizes]) < 0 or at > len(data) or size >> 63:
                raise Unreadable(OUTSIDE)
            if checksum(row) != stated:
                raise Unreadable(WRONG_CHECKSUM)
            if form.stated_size(row) != size if length else sizes and size:
                raise Unreadable(WRONG_SIZE)
        except Unreadable as error:
            raise BadRow(decoding, number, str(error)) from None
        yield row, stated, size


def check(decoding: Decoding, form: Format) -> None:
    for _ in checked_rows(decoding, form):
        pass


def decode(decodings: Sequence[Decoding], form: Format) -> None:
    done: dict[tuple[int, ...], Array] = {}
    for decoding in decodings:
        out, group, end = bytes_of(decoding.out), group_size(decoding.field), 0
        for number, (row, stated, size) in enumerate(checked_rows(decoding, form)):
            place = end if decoding.places is None else int(decoding.places.flat[number])
            if place < 0 or (end := place + size) > len(out):
                raise BadRow(decoding, number, OUTSIDE)
            dictionary = decoding.dictionary[number] if isinstance(decoding.dictionary, list) else decoding.dictionary
            if not row:
                out[place:end] = 0
            elif (key := (stated, size, group, id(dictionary))) in done:
                out[place:end] = done[key]
            else:
                try:
                    plain = bytes_of(form.expand(row, dictionary))
                except Unreadable as error:
                    raise BadRow(decoding, number, str(error)) from None
                out[place:end] = transposed(plain, size // group) if size and group > 1 else plain
                done[key] = out[place:end]
