"""Observations whose rows differ in size are compared by digest. An image's is that of its file, as it is stored."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import xxhash

from memmapdict.batch.encoded import Encoded, elements_of
from memmapdict.batch.ragged import Ragged
from memmapdict.disk.compressor import Compressor
from memmapdict.engine.addresses import as_rows
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field

DIGEST_BYTES = 16


def digests(rows: Ragged) -> Array:
    """What stands for these rows when they are compared, as it has one size."""
    return np.frombuffer(b"".join(_digests(rows)), np.uint8)


def _digests(rows: Ragged) -> list[bytes]:
    found = []
    for sizes, row in zip(rows.sizes, rows.rows(), strict=True):
        digest = xxhash.xxh3_128(sizes.tobytes())
        digest.update(row.reshape(-1).view(np.uint8).data)
        found.append(digest.digest())
    return found


class ImageEncoder:
    """An image comes twice, as a `next_obs` and then as an `obs`. This encodes it once, and keeps the `most` latest."""

    def __init__(self, field: Field, most: int) -> None:
        self._field, self._most, self._compressor = field, most, Compressor("", None, field)
        #: The file, and its entry without the start, by the digest of the pixels.
        self._latest: collections.OrderedDict[bytes, tuple[bytes, list[int]]] = collections.OrderedDict()

    def encode(self, obs: Any, following: Any, count: int) -> list[Encoded]:
        found: dict[bytes, tuple[bytes, list[int]]] = {}
        encoded = [rows if type(rows) is Encoded else self._encode(rows, count, found) for rows in (obs, following)]
        for digest in list(found)[-self._most :]:
            self._latest[digest] = self._latest.pop(digest, found[digest])
        while len(self._latest) > self._most:
            self._latest.popitem(last=False)
        return encoded

    def _encode(self, column: Any, count: int, found: dict[bytes, tuple[bytes, list[int]]]) -> Encoded:
        values, sizes = elements_of(self._field, column, count)
        rows = Ragged(self._field, as_rows(values, 1)[0].view(self._field.numpy), sizes)
        names = _digests(rows)
        found.update((name, known) for name in names if (known := self._latest.get(name)))
        if new := {name: row for row, name in enumerate(names) if name not in found}:
            files = self._compressor.encode(rows.take(np.array([*new.values()], INT64)), len(new))
            found.update(zip(new, zip(map(bytes, files.rows()), files.sizes.tolist(), strict=True), strict=True))
        data, entries = zip(*map(found.__getitem__, names), strict=True)
        return Encoded(self._field, np.frombuffer(b"".join(data), np.uint8), np.array(entries, INT64))
