"""Rows as they are, with their checksums. A `Coder`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from memmapdict import kernels
from memmapdict.compression import exact
from memmapdict.compression.row_by_row import RowCoder
from memmapdict.compression.rows import Decoding
from memmapdict.kernels.types import Array
from memmapdict.schema import Field

_kernel: RowCoder = kernels.RowCoder() if kernels.native else RowCoder()


def require(field: Field) -> None:
    pass


def encode(field: Field, values: Any, sizes: Array, dictionary: Any = None) -> tuple[Array, Array]:
    return exact.encode(_kernel, field, values, sizes, None)


def decode(decodings: Sequence[Decoding]) -> None:
    exact.read(_kernel.decode, decodings)


def check(decoding: Decoding) -> None:
    exact.read(_kernel.check, [decoding])
