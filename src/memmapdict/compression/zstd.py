"""Each row as a zstd frame. A `Coder`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from memmapdict import kernels
from memmapdict.compression import exact, zstd_library
from memmapdict.compression.row_by_row import RowCoder
from memmapdict.compression.rows import Decoding
from memmapdict.compression.zstd_dictionary import Dictionary
from memmapdict.compression.zstd_frames import FrameCoder
from memmapdict.compression.zstd_training import Trainer
from memmapdict.kernels.types import Array
from memmapdict.schema import Field

__all__ = ["Dictionary", "Trainer", "check", "decode", "encode", "require"]


@functools.cache
def _kernel() -> RowCoder:
    twin = FrameCoder()
    if kernels.native:
        with contextlib.suppress(ImportError, AttributeError):  # cffi is missing, or zstandard has changed within
            native: RowCoder = kernels.RowCoder(zstd_library.address_of)
            return native
    return twin


def require(field: Field) -> None:
    zstd_library.public()


def encode(field: Field, values: Any, sizes: Array, dictionary: Any = None) -> tuple[Array, Array]:
    return exact.encode(_kernel(), field, values, sizes, dictionary)


def decode(decodings: Sequence[Decoding]) -> None:
    exact.read(_kernel().decode, decodings)


def check(decoding: Decoding) -> None:
    exact.read(_kernel().check, [decoding])
