"""The kernel of the codecs zstd and raw, in Python. `kernels.RowCoder` does the same in C, on several threads.

A row has `unit` bytes, times each of its sizes. If `group` is above 1, it is shuffled: taken as elements of so many
bytes, whose first bytes are stored first, then their second, and so on.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES, START, checksum
from memmapdict.kernels.types import Array

#: A `Decoding` without its field, and then `unit` and `group`.
Part = tuple[Array, Array, Any, Array | None, Any, int, int]
#: The first bad row: the numbers of its part, of the row in that, and of its `Problem`.
Failure = tuple[int, int, int]


class Problem(enum.IntEnum):
    IMPOSSIBLE = 1
    WRONG_CHECKSUM = 2
    WRONG_SIZE = 3
    NO_FRAME = 4
    NO_DICTIONARY = 5


class Unreadable(Exception):
    """Its argument is a `Problem`."""


def bytes_of(values: Any) -> Array:
    return values.reshape(-1).view(np.uint8) if isinstance(values, np.ndarray) else np.frombuffer(values, np.uint8)


def transposed(row: Array, columns: int) -> Array:
    return np.ascontiguousarray(row.reshape(-1, columns).T).reshape(-1)


class RowCoder:
    """This one stores rows as they are. To compress them, override the first three methods."""

    def compressor(self, group: int, level: int, dictionary: Any) -> Callable[[Array], bytes]:
        return np.ndarray.tobytes

    def stated_size(self, row: bytes) -> int:
        return len(row)

    def expander(self) -> Callable[[bytes, Any], bytes]:
        """From a row and its dictionary, to what was compressed."""
        return lambda row, dictionary: row

    def encode(
        self, values: Any, sizes: Array, unit: int, group: int, level: int, dictionary: Any
    ) -> tuple[Array, Array]:
        source, lengths = bytes_of(values), [unit * math.prod(row) for row in sizes.tolist()]
        if sum(lengths) != len(source) or (sizes < 0).any():
            raise ValueError("the sizes do not add up to the values")
        entries = np.empty((len(sizes), SIZES + sizes.shape[1]), np.int64)
        entries[:, SIZES:] = sizes
        compress, data, at = self.compressor(group, level, dictionary), bytearray(), 0
        for entry, length in zip(entries, lengths, strict=True):
            row = compress(transposed(source[at : at + length], group)) if length else b""
            entry[START], entry[BYTES], entry[CHECKSUM] = len(data), len(row), checksum(row)
            data += row
            at += length
        return np.frombuffer(data, np.uint8), entries

    def check(self, parts: Sequence[Part]) -> Failure | None:
        return _failure_in([self._checked(data, entries, None, None, unit) for data, entries, *_, unit, _ in parts])

    def decode(self, parts: Sequence[Part]) -> Failure | None:
        expand, done = self.expander(), dict[Any, Array]()
        return _failure_in([self._decoded(part, expand, done) for part in parts])

    def _checked(
        self, data: Array, entries: Array, room: int | None, places: Array | None, unit: int
    ) -> Iterator[tuple[bytes, slice]]:
        """The bytes of each row, and where it goes in an output of `room` bytes."""
        source, at, end = bytes_of(data), 0, 0
        for number, (_, length, stated, *sizes) in enumerate(entries.tolist()):
            place, size = end if places is None else int(places.flat[number]), unit * math.prod(sizes)
            row, at, end = source[at : at + length].tobytes(), at + length, place + size
            if min(place, length, *sizes) < 0 or at > len(source) or size >> 63 or (room is not None and end > room):
                raise Unreadable(Problem.IMPOSSIBLE)
            if checksum(row) != stated:
                raise Unreadable(Problem.WRONG_CHECKSUM)
            if self.stated_size(row) != size if row else sizes and size:
                raise Unreadable(Problem.WRONG_SIZE)
            yield row, slice(place, end)

    def _decoded(self, part: Part, expand: Callable[[bytes, Any], bytes], done: dict[Any, Array]) -> Iterator[None]:
        data, entries, given_out, places, dictionaries, unit, group = part
        out = bytes_of(given_out)
        for number, (row, span) in enumerate(self._checked(data, entries, len(out), places, unit)):
            dictionary = dictionaries[number] if isinstance(dictionaries, list | tuple) else dictionaries
            if not row:
                out[span] = 0
            elif (key := (row, group, dictionary)) in done:
                out[span] = done[key]
            else:
                plain = bytes_of(expand(row, dictionary))
                out[span] = transposed(plain, len(plain) // group) if group > 1 else plain
                done[key] = out[span]
            yield


def _failure_in(parts: Sequence[Iterator[Any]]) -> Failure | None:
    """Each iterator takes a step for each row."""
    for part, steps in enumerate(parts):
        row = 0
        try:
            for _ in steps:
                row += 1
        except Unreadable as error:
            return part, row, error.args[0]
    return None
