"""What every codec takes and gives.

Each row is compressed alone, and is described by an *entry*: int64 `(start, bytes, checksum, *sizes)`, with a size for
each dim that varies. A row of no bytes is all zeros; its checksum is 0, and if it varies it has no elements.

A decoder is given only a private copy of a row, and only once that has been found to match its checksum. So it never
sees a row that is damaged, or that a writer has torn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import xxhash

from memmapdict.kernels.types import Array
from memmapdict.schema import Field

START, BYTES, CHECKSUM, SIZES = range(4)


def checksum(data: Any) -> int:
    """XXH64 with seed 0, less its top bit. That of no bytes is 0."""
    return xxhash.xxh64_intdigest(data) & ((1 << 63) - 1) if len(data) else 0


class Decoding(NamedTuple):
    """Some rows of one leaf, and where they are to go. Every array is C-contiguous."""

    field: Field
    #: The rows' bytes, end to end. The entries' starts are of no account.
    data: Array
    entries: Array
    #: Memory of any shape and dtype, and the byte in it at which each row goes. With None, they go end to end.
    out: Array | None
    places: Array | None = None
    #: zstd's: the `Dictionary` that the rows may have been made with, or None. Or one of those for each row.
    dictionary: Any = None


class BadRow(Exception):
    """Row number `row` of `decoding` cannot be decoded. `problem` goes on from "the row is damaged: "."""

    def __init__(self, decoding: Decoding, row: int, problem: str) -> None:
        super().__init__(problem)
        self.decoding, self.row, self.problem = decoding, row, problem


class Coder(Protocol):
    """The module of a codec."""

    def require(self, field: Field) -> None:
        """Raise an ImportError that says what to install, unless all is there that this field's codec needs."""

    def encode(self, field: Field, values: Any, sizes: Array, dictionary: Any = None) -> tuple[Array, Array]:
        """The uint8 bytes of some rows, end to end, and their entries, whose starts count from the first byte.

        `values` is bytes, or a C-contiguous array of any shape and dtype, with the rows' elements end to end. `sizes`
        is int64 `[rows, dims that vary]`, in any layout.
        """

    def decode(self, decodings: Sequence[Decoding]) -> None:
        """Fill each `out`, on as many threads as pay. A row that comes again, in any of them, is copied. Or `BadRow`.

        All have the same `Field._encoding`.
        """

    def check(self, decoding: Decoding) -> None:
        """Raise `BadRow` for a wrong checksum, or a header that disagrees with the entry. It needs no `out`."""
