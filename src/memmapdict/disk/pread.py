"""Reading batches with `pread` in place of page faults, for network file systems.

There, a fault fetches far more than the row and waits for it, and a file that has gone is a SIGBUS and not an error.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from memmapdict import kernels, system
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array
from memmapdict.system.memory_map import MemoryMap, address_of

#: Asking for more at once could evict the first pages before they are read.
_MOST_ANNOUNCED = 1 << 28


class PreadPlan:
    """An `interface.Plan` whose mapped arrays only say where in which file the rows are. Writes do go through them."""

    def __init__(self, row_bytes: Sequence[int], lengths: Sequence[int], heaps: int) -> None:
        self._mapped = kernels.Plan(row_bytes, lengths, heaps)
        self._starts = np.cumsum([0, *lengths], dtype=np.int64)
        self._segments: dict[int, tuple[Sequence[Array], Sequence[Array]]] = {}

    def attach(self, segment: int, leaves: Sequence[Array], heaps: Sequence[Array]) -> None:
        self._mapped.attach(segment, leaves, heaps)
        self._segments.setdefault(segment, (leaves, heaps))

    def gather(self, rows: Array, outs: Sequence[Array]) -> bool:
        parts = self._split(rows)
        for segment, which, local in parts or ():
            for leaf, out in zip(self._segments[segment][0], outs, strict=True):
                size = leaf.shape[1]
                _read(leaf, local * leaf.strides[0], np.full(len(which), size), out, which * size)
        return parts is not None

    def scatter(self, rows: Array, values: Sequence[Array]) -> bool:
        return self._mapped.scatter(rows, values)

    def gather_spans(self, heap: int, rows: Array, starts: Array, sizes: Array, out: Array, places: Array) -> bool:
        parts = self._split(rows)
        for segment, which, _ in parts or ():
            values = self._segments[segment][1][heap]
            if ((starts[which] < 0) | (sizes[which] < 0) | (starts[which] > len(values) - sizes[which])).any():
                raise OverflowError("a span lies outside its heap")
            _read(values, starts[which], sizes[which], out, places[which])
        return parts is not None

    def prefetch(self, rows: Array) -> bool:
        return self._mapped.prefetch(rows)

    def _split(self, rows: Array) -> list[tuple[int, Array, Array]] | None:
        """Each touched segment, with where its rows stand in the batch and in itself. None if one is not attached."""
        total = int(self._starts[-1])
        if (outside := (rows < -total) | (rows >= total)).any():
            raise IndexError(f"index {rows[outside][0]} is out of range for {total} rows")
        rows = np.where(rows < 0, rows + total, rows)
        order = rows.argsort(kind="stable")
        owners = self._starts.searchsorted(rows[order], side="right") - 1
        segments, firsts = np.unique(owners, return_index=True)
        parts = [
            (segment, which, rows[which] - self._starts[segment])
            for segment, which in zip(segments.tolist(), np.split(order, firsts[1:]), strict=False)
        ]
        return parts if all(segment in self._segments for segment, _, _ in parts) else None


def _read(array: Array, starts: Array, sizes: Array, out: Array, places: Array) -> None:
    """Fill `out` at these byte places from the file behind `array`, whose first byte `starts` count from."""
    mapping = MemoryMap.of_array(array)
    if not sizes.any():
        return
    if mapping is None:  # it lies in memory: the strings of a checkpoint, say
        memory, flat = as_strided(array, (int((starts + sizes).max()),), (1,)), out.reshape(-1).view(np.uint8)
        for start, size, place in np.column_stack([starts, sizes, places]).tolist():
            flat[place : place + size] = memory[start : start + size]
        return
    starts = starts + (address_of(array) - mapping.address + mapping.offset)
    follows = (starts[1:] == (starts + sizes)[:-1]) & (places[1:] == (places + sizes)[:-1])
    firsts = np.flatnonzero(np.append(True, ~follows))
    spans = np.column_stack([starts[firsts], np.add.reduceat(sizes, firsts), places[firsts]]).tolist()
    target = out.reshape(-1).view(np.uint8).data
    with mapping.reopen() as file:
        if len(spans) > 1 and sizes.sum() <= _MOST_ANNOUNCED:
            system.announce(file, (span[:2] for span in spans))
        for start, size, place in spans:
            if system.read_into(file, target[place : place + size], start) < size:
                raise FormatError(f"{file.path} was cut short after it was opened")
