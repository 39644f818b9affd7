"""The `@checksums` file of a sealed store: an XXH3 digest for each block of rows. docs/format.md has its layout."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from memmapdict.disk import names, npy, scan
from memmapdict.disk.folder import Folder, Readable
from memmapdict.disk.leaves import LeafFile
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array

NAME = f"{names.OWN}checksums"
_MAGIC, _VERSION = b"MMDCHECK", 1
_HEAD, _RECORD = struct.Struct("<8s4Q"), struct.Struct("<3Q")


class Sums(NamedTuple):
    """One file's digests. Each covers `block` rows, but the last covers those that are left of `rows`."""

    rows: int
    block: int
    digests: Array


class Checksums(NamedTuple):
    committed: int
    claimed: int
    #: The digest of the bytes of the schema file.
    schema: int
    files: dict[str, Sums]

    def pack(self) -> bytes:
        parts = [_HEAD.pack(_MAGIC, _VERSION, self.committed, self.claimed, self.schema)]
        for name, sums in self.files.items():
            parts += [_RECORD.pack(sums.rows, sums.block, len(name)), name.encode(), sums.digests.tobytes()]
        data = b"".join(parts)
        return data + xxhash.xxh3_64_intdigest(data).to_bytes(8, "little")


def parse(data: bytes, origin: str) -> Checksums:
    damaged = FormatError(f"{origin} is damaged, so the store cannot be checked against it. md.repair unseals it.")
    body = memoryview(data)[:-8]
    if len(body) < _HEAD.size or xxhash.xxh3_64_intdigest(body) != int.from_bytes(data[-8:], "little"):
        raise damaged
    magic, version, committed, claimed, schema = _HEAD.unpack_from(body)
    if (magic, version) != (_MAGIC, _VERSION):
        raise damaged
    files, at = {}, _HEAD.size
    while at < len(body):
        if at + _RECORD.size > len(body):
            raise damaged
        rows, block, spelt = _RECORD.unpack_from(body, at)
        start = at + _RECORD.size + spelt
        if not block or max(rows, block) >= 1 << 62 or (at := start + 8 * -(-rows // block)) > len(body):
            raise damaged
        name = str(body[start - spelt : start], "latin1")
        files[name] = Sums(rows, block, np.frombuffer(body[start:at], "<u8"))
    return Checksums(committed, claimed, schema, files)


def read(folder: Folder) -> Checksums:
    try:
        return parse(_contents(folder, NAME), f"{folder.path}/{NAME}")
    except FileNotFoundError:
        raise FormatError(
            f"{folder.path}/{NAME} is missing, and the store is sealed. Was the copy interrupted? md.repair unseals it."
        ) from None


def schema_digest(folder: Folder) -> int:
    return xxhash.xxh3_64_intdigest(_contents(folder, names.SCHEMA))


def compute(folder: Folder, file: LeafFile, rows: int, advance: scan.Advance) -> Sums:
    """Small files get small blocks, so that damage is placed closely."""
    size = min(max(rows * file.row_bytes // 1024, 256), scan.CHUNK_BYTES)
    block = max(size // file.row_bytes if file.row_bytes else rows, 1)
    with file.open_in(folder) as opened:
        return Sums(rows, block, np.fromiter(_digests(opened, file.row_bytes, rows, block, advance), "<u8"))


def compute_whole(folder: Folder, name: str, advance: scan.Advance) -> Sums:
    """One digest of all of a companion's bytes, each of which counts as a row."""
    digest = xxhash.xxh3_64()
    with folder.open(name) as file:
        size = file.size
        for chunk in scan.chunks(file, -npy.DATA_OFFSET, size - npy.DATA_OFFSET):
            digest.update(chunk)
            advance(len(chunk))
    return Sums(size, max(size, 1), np.array([digest.intdigest()], "<u8"))


def mismatches(folder: Folder, file: LeafFile, sums: Sums, whole: int, advance: scan.Advance) -> list[range]:
    """The runs of rows that have changed, among the blocks that lie in the first `whole` rows."""
    rows = sums.rows if whole >= sums.rows else whole - whole % sums.block
    runs: list[range] = []
    with file.open_in(folder) as opened:
        for number, digest in enumerate(_digests(opened, file.row_bytes, rows, sums.block, advance)):
            if digest != int(sums.digests[number]):
                start = number * sums.block
                stop = min(start + sums.block, rows)
                runs.append(range(runs.pop().start if runs and runs[-1].stop == start else start, stop))
    return runs


def _digests(file: Readable, row_bytes: int, rows: int, block: int, advance: scan.Advance) -> Iterator[int]:
    for first in range(0, rows, block):
        digest = xxhash.xxh3_64()
        for chunk in scan.chunks(file, first * row_bytes, min(first + block, rows) * row_bytes):
            digest.update(chunk)
            advance(len(chunk))
        yield digest.intdigest()


def _contents(folder: Folder, name: str) -> bytes:
    with folder.open(name) as file:
        return scan.read(file, -npy.DATA_OFFSET, file.size - npy.DATA_OFFSET)
