"""What tells whether two files have the same bytes, where sizes, dates and ETags cannot."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import xxhash

from memmapdict.disk.npy import DATA_OFFSET

#: The name of an object's tag in its metadata.
METADATA = "memmapdict_digest"


class Digest(NamedTuple):
    """The header has a part of its own: an append changes that, and leaves the old data as it was."""

    head: str
    body: str

    def __str__(self) -> str:
        return f"{self.head}-{self.body}"

    @classmethod
    def of(cls, pieces: Iterable[bytes]) -> Digest:
        digester = Digester()
        for piece in pieces:
            digester.update(piece)
        return digester.digest()

    @classmethod
    def parse(cls, tag: str | None) -> Digest | None:
        found = re.fullmatch(r"([0-9a-f]{32})-([0-9a-f]{32})", tag or "")
        return cls(*found.groups()) if found else None


class Digester:
    def __init__(self) -> None:
        self._head, self._body = xxhash.xxh3_128(), xxhash.xxh3_128()
        self.size = 0

    def update(self, piece: bytes) -> None:
        cut, view = max(DATA_OFFSET - self.size, 0), memoryview(piece)
        self._head.update(view[:cut])
        self._body.update(view[cut:])
        self.size += len(piece)

    def digest(self) -> Digest:
        return Digest(self._head.hexdigest(), self._body.hexdigest())


def fingerprint(*parts: object) -> bytes:
    """16 bytes that stand for some strings and numbers."""
    return xxhash.xxh3_128_digest(ascii(parts).encode())


def tag_in(metadata: Mapping[str, str]) -> str | None:
    return metadata.get(METADATA)
