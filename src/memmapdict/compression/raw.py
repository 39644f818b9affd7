"""Rows as they are, with their checksums. A `Coder`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from memmapdict.compression import row_by_row
from memmapdict.compression.rows import Decoding
from memmapdict.kernels.types import Array
from memmapdict.schema import Field


class _Plain:
    def stated_size(self, row: memoryview) -> int:
        return len(row)

    def expand(self, row: memoryview, dictionary: Any) -> memoryview:
        return row


def require(field: Field) -> None:
    pass


def encode(field: Field, values: Any, sizes: Array, dictionary: Any = None) -> tuple[Array, Array]:
    return row_by_row.encode(field, values, sizes, bytes)


def decode(decodings: Sequence[Decoding]) -> None:
    row_by_row.decode(decodings, _Plain())


def check(decoding: Decoding) -> None:
    row_by_row.check(decoding, _Plain())
