"""When a leaf gets a dictionary, and from which rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from memmapdict.compression import exact, zstd_library
from memmapdict.compression.row_by_row import bytes_of, transposed
from memmapdict.compression.rows import SIZES
from memmapdict.compression.zstd_dictionary import Dictionary
from memmapdict.compression.zstd_frames import FrameCoder
from memmapdict.kernels.types import Array
from memmapdict.schema import Field

# It is time to train after this many rows and bytes, after one write this large, or when a ring is full.
_ENOUGH_ROWS, _ENOUGH_BYTES, _LARGE_WRITE_BYTES = 2000, 64 << 10, 4 << 20
# A ring also waits for this many writes, or to be this full. The first 2,000 rows of 64 envs show only how a game
# begins, and a dictionary of those left Space Invaders with twice the bytes.
_RING_WRITES, _RING_SHARE = 1000, 0.1
# The sample is a share of the rows, which is halved whenever it would be larger than this. Bytes decide the time taken.
_SAMPLE_ROWS, _SAMPLE_BYTES = 16 << 10, 4 << 20
_LEAST_ROWS = 15
_LARGEST_ROW_BYTES = 128 << 10  # larger ones gain little from a dictionary that is smaller than they are
_DICTIONARY_BYTES = 64 << 10
_PIECE_BYTES = 256
_LEAST_GAIN = 0.05  # of a row's bytes, with its entry


def _lot(number: Any) -> Any:
    """From 0 to 1. By the golden ratio, low lots are spread evenly over the rows, and over envs that take turns."""
    return number * 0.6180339887498949 % 1


class Trainer:
    """Is shown a leaf's writes until it is `done`. `capacity` is that of a ring."""

    def __init__(self, field: Field, capacity: int | None) -> None:
        self.done = False
        self._unit, self._group = exact.unit_and_group(field)
        self._level = min(exact.level_of(field), exact.DEFAULT_LEVEL)  # higher ones would take seconds
        self._capacity = capacity
        self._writes = self._rows = self._bytes = 0
        self._sample: dict[int, Array] = {}
        self._share = 1.0
        #: A dictionary, and the number of rows from which it saves more than its own size.
        self._trained: tuple[Dictionary, float] | None = None

    def offer(self, values: Any, sizes: Array) -> Dictionary | None:
        """Take note of rows that are about to be encoded, and return the dictionary when its time has come."""
        if self.done:
            return None
        source, first = bytes_of(values), self._rows
        self._writes += 1
        self._rows += len(sizes)
        self._bytes += len(source)
        if self._trained is None:
            self._keep(source, sizes, first)
            if self._bytes > _LARGEST_ROW_BYTES * max(self._rows, _LEAST_ROWS):
                self.done, self._sample = True, {}
            elif self._has_enough(len(source)):
                rows, self._sample = list(self._sample.values()), {}
                self._trained = self._train(rows)
                self.done = self._trained is None
        # Of a store that grows, all that is known is that it has got this far.
        if self._trained is None or (self._capacity or self._rows) < self._trained[1]:
            return None
        dictionary, self._trained, self.done = self._trained[0], None, True
        return dictionary

    def _keep(self, source: Array, sizes: Array, first: int) -> None:
        while self._rows * self._share > _SAMPLE_ROWS or self._bytes * self._share > _SAMPLE_BYTES:
            self._share /= 2
            self._sample = {number: row for number, row in self._sample.items() if _lot(number) < self._share}
        if not (chosen := np.flatnonzero(_lot(np.arange(first, self._rows)) < self._share).tolist()):
            return
        lengths = sizes.prod(axis=1) * self._unit
        ends, room = lengths.cumsum(), 2 * _SAMPLE_BYTES
        for row in chosen:
            if 0 < lengths[row] <= min(room, 2 * _LARGEST_ROW_BYTES):
                self._sample[first + row] = transposed(source[ends[row] - lengths[row] : ends[row]], self._group).copy()
                room -= lengths[row]

    def _has_enough(self, written: int) -> bool:
        if self._capacity and self._rows >= self._capacity:
            return True
        if self._capacity and self._writes < _RING_WRITES and self._rows < _RING_SHARE * self._capacity:
            return False
        if written >= _LARGE_WRITE_BYTES and len(self._sample) >= _LEAST_ROWS:
            return True
        return self._rows >= _ENOUGH_ROWS and self._bytes >= _ENOUGH_BYTES

    def _train(self, rows: list[Array]) -> tuple[Dictionary, float] | None:
        """The last fifth is held out, since a row's neighbours would flatter the dictionary."""
        if len(rows) < _LEAST_ROWS:
            return None
        shown, held_out = [row.tobytes() for row in rows[: len(rows) * 4 // 5]], rows[len(rows) * 4 // 5 :]
        total = sum(map(len, shown))
        size = min(_DICTIONARY_BYTES, max(total // 8, 4 * _PIECE_BYTES))
        # Short pieces suit text. Whole or half rows suit frames: with them some Atari games take half the bytes.
        row = min(total // len(shown), size // 2)
        pieces = {max(piece, _PIECE_BYTES) for piece in (0, row // 2, row)}
        candidates = [found for piece in sorted(pieces) if (found := self._candidate(shown, size, piece))]
        if not candidates:
            return None
        without, *costs = (self._mean_bytes(held_out, dictionary) for dictionary in (None, *candidates))
        best, saving = candidates[int(np.argmin(costs))], without - min(costs)
        if saving < _LEAST_GAIN * (without + 8 * SIZES) or saving * (self._capacity or math.inf) < len(best.data):
            return None
        return best, len(best.data) / saving

    def _candidate(self, rows: list[bytes], size: int, piece: int) -> Dictionary | None:
        zstandard = zstd_library.public()
        try:
            found = zstandard.train_dictionary(size, rows, k=piece, d=8, f=18, split_point=1.0, level=self._level)
        except zstandard.ZstdError:  # too little to learn from
            return None
        return Dictionary.sealed(found.as_bytes())

    def _mean_bytes(self, rows: list[Array], dictionary: Dictionary | None) -> float:
        compress = FrameCoder().compressor(self._group, self._level, dictionary)
        return sum(len(compress(row)) for row in rows) / len(rows)
