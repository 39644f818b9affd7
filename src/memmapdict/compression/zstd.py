"""Each row as a zstd frame. A `Coder`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import xxhash

from memmapdict.compression import row_by_row
from memmapdict.compression.row_by_row import NO_DICTIONARY, NO_FRAME, Unreadable
from memmapdict.compression.rows import Decoding
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.schema import Field


@functools.cache
def _zstandard() -> Any:
    try:
        import zstandard
    except ImportError as error:
        raise ImportError("the codec zstd needs zstandard: pip install 'memmapdict[zstd]'") from error
    return zstandard


def _seal(content: bytes) -> bytes:
    return xxhash.xxh64_intdigest(content).to_bytes(8, "little")


class Dictionary:
    """`data` is what is stored: zstd's dictionary, and then its XXH64."""

    def __init__(self, data: bytes) -> None:
        self.data = data = bytes(data)
        if len(data) < 16 or _seal(data[:-8]) != data[-8:]:
            raise ValueError("the dictionary does not match its checksum")
        self.number = int.from_bytes(data[4:8], "little")

    def __reduce__(self) -> tuple[Any, ...]:
        return Dictionary, (self.data,)

    @lazy
    def public(self) -> Any:
        return _zstandard().ZstdCompressionDict(self.data[:-8])


class Trainer:
    def __init__(self, field: Field, capacity: int | None) -> None:
        self.field, self.done = field, False
        self.rows: list[bytes] = []

    def offer(self, values: Any, sizes: Array) -> Dictionary | None:
        if self.done:
            return None
        row_by_row.encode(self.field, values, sizes, self._keep)
        if len(self.rows) < 1000:
            return None
        rows, self.rows, self.done = self.rows, [], True
        try:
            content = _zstandard().train_dictionary(1 << 14, rows, k=200, d=8).as_bytes()
        except _zstandard().ZstdError:
            return None
        return Dictionary(content + _seal(content))

    def _keep(self, row: Any) -> bytes:
        if len(self.rows) < 1000:
            self.rows.append(bytes(row[:8192]))
        return b""


class _Frames(threading.local):
    def stated_size(self, row: memoryview) -> int:
        try:
            return int(_zstandard().frame_content_size(row))
        except _zstandard().ZstdError:
            raise Unreadable(NO_FRAME) from None

    def expand(self, row: memoryview, dictionary: Any) -> Any:
        zstandard = _zstandard()
        try:
            number = zstandard.get_frame_parameters(row).dict_id
            if number and (dictionary is None or dictionary.number != number):
                raise Unreadable(NO_DICTIONARY)
            return zstandard.ZstdDecompressor(dictionary.public if number else None).decompress(row)
        except zstandard.ZstdError:
            raise Unreadable(NO_FRAME) from None


def require(field: Field) -> None:
    _zstandard()


def encode(field: Field, values: Any, sizes: Array, dictionary: Any = None) -> tuple[Array, Array]:
    level = 3 if field.codec is None or field.codec.level is None else field.codec.level
    compressor = _zstandard().ZstdCompressor(level, dictionary and dictionary.public)
    return row_by_row.encode(field, values, sizes, compressor.compress)


def decode(decodings: Sequence[Decoding]) -> None:
    row_by_row.decode(decodings, _Frames())


def check(decoding: Decoding) -> None:
    row_by_row.check(decoding, _Frames())
