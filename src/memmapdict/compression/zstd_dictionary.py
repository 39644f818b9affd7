"""A leaf's dictionary, and the forms of it that the kernels use. Those are made when first needed."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import xxhash

from memmapdict.compression import zstd_library
from memmapdict.compression.zstd_library import Digest
from memmapdict.lazy import lazy

_MAGIC = b"\x37\xa4\x30\xec"
_SEAL_BYTES = 8
#: A form for encoding takes most of a megabyte, and a join may have thousands of dictionaries.
_KEPT_FOR_ENCODING = 64


def _seal(content: bytes) -> bytes:
    return xxhash.xxh64_intdigest(content).to_bytes(_SEAL_BYTES, "little")


class Dictionary:
    """`data` is what is stored: zstd's dictionary, and then its XXH64. A ValueError says that it is damaged.

    If libzstd refuses one all the same, it counts as none: rows are made without it, and those that need it are bad.
    """

    def __init__(self, data: bytes) -> None:
        self.data = bytes(data)
        if _seal(self._content) != self.data[-_SEAL_BYTES:]:
            raise ValueError("the dictionary does not match its checksum")
        #: What the frames that need it know it by.
        self.number = int.from_bytes(self._content[4:8], "little")
        if not self.data.startswith(_MAGIC) or not self.number:
            raise ValueError("the dictionary is not one of zstd's")

    @classmethod
    def sealed(cls, content: bytes) -> Dictionary:
        return cls(content + _seal(content))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dictionary, (self.data,)

    @property
    def _content(self) -> bytes:
        return self.data[:-_SEAL_BYTES]

    @lazy
    def for_decoding(self) -> tuple[int, int, Any]:
        """For csrc/decode.c: an address, the number, and the owner."""
        address, owner = zstd_library.digest(self._content, None)
        return address, self.number if address else 0, owner

    @functools.lru_cache(_KEPT_FOR_ENCODING)  # noqa: B019
    def for_encoding(self, level: int) -> Digest:
        """For csrc/encode.c."""
        return zstd_library.digest(self._content, level)

    @lazy
    def for_decompressor(self) -> Any:
        zstandard = zstd_library.public()
        with contextlib.suppress(zstandard.ZstdError):
            form = zstandard.ZstdCompressionDict(self._content)
            zstandard.ZstdDecompressor(form)  # which digests it, before threads can race to
            return form
        return None

    @functools.lru_cache(_KEPT_FOR_ENCODING)  # noqa: B019
    def for_compressor(self, level: int) -> Any:
        zstandard = zstd_library.public()
        with contextlib.suppress(zstandard.ZstdError):
            form = zstandard.ZstdCompressionDict(self._content)
            form.precompute_compress(level=level)
            return form
        return None
