"""Finds the slots of a leaf that cannot be right, whatever was written: bad entries, bad UTF-8 and bad bools."""

from __future__ import annotations

import codecs
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from memmapdict import system
from memmapdict.disk import scan
from memmapdict.disk.leaves import LeafFiles
from memmapdict.engine.storage import storage_of, values_per_slot
from memmapdict.kernels.types import Array
from memmapdict.schema.field import Field

#: Entries are checked this many at a time, and their values are read in one piece if they lie within this many bytes.
_ENTRIES, _WINDOW_BYTES = 1 << 14, 1 << 24
OUTSIDE, NOT_TEXT, NOT_BOOL = "an entry that points outside the values", "text that is not UTF-8", "a bool above 1"


def faults(
    directory: str, field: Field, leaf: LeafFiles, slots: range, values: Callable[[], int], ring: bool = False
) -> Iterator[tuple[str, Array]]:
    """What is wrong, and in which of these slots. `values` counts the values; writers may be adding to them."""
    if leaf.values is None:
        if field.dtype == "bool":
            yield from _dense_bools(directory, field, leaf, slots)
        return
    with leaf.values.open(directory) as values_file:
        for first, entries in entry_blocks(directory, field, leaf, slots):
            starts, stops = spans(field, entries)
            wrong = (entries < 0).any(axis=1) | (stops > values())
            # NumPy refuses a shape whose other sizes overflow, even if one of them is 0.
            wrong |= np.maximum(entries[:, 1:], 1).prod(axis=1, dtype=float) * max(field.fixed_items, 1) >= 2.0**56
            if field.max_shape is not None:
                wrong |= (entries[:, 1:] > [field.max_shape[dim] for dim in field.varying_dims]).any(axis=1)
            if ring:
                wrong |= (starts != (first + np.arange(len(entries))) * values_per_slot(field)) & (stops > starts)
            if wrong.any():
                yield OUTSIDE, first + np.flatnonzero(wrong)
            if field.dtype in ("str", "bool"):
                which = np.flatnonzero(~wrong & (stops > starts))
                is_sound = _is_text if field.dtype == "str" else _is_bool
                rows = _rows(values_file, starts[which].astype(np.int64), stops[which].astype(np.int64))
                which = which[~np.fromiter(map(is_sound, rows), bool, len(which))]
                if which.size:
                    yield NOT_TEXT if field.dtype == "str" else NOT_BOOL, first + which


def first_outside(directory: str, field: Field, leaf: LeafFiles, slots: range) -> int | None:
    """The first of these slots whose values go past the end of the values file."""
    if leaf.values:
        with leaf.values.open(directory) as values_file:
            for first, entries in entry_blocks(directory, field, leaf, slots):
                past = spans(field, entries)[1] > leaf.values.whole_rows(os.fstat(values_file.fd).st_size)
                if past.any():
                    return first + int(past.argmax())
    return None


def entry_blocks(directory: str, field: Field, leaf: LeafFiles, slots: range) -> Iterator[tuple[int, Array]]:
    """The entries of these slots, some at a time, each time with the first slot."""
    entry = storage_of(field).slot_type
    with leaf.rows.open(directory) as file:
        for first in slots[::_ENTRIES]:
            data = scan.read(file, first * entry.nbytes, min(first + _ENTRIES, slots.stop) * entry.nbytes)
            yield first, np.frombuffer(data, entry.dtype).reshape(-1, *entry.shape)


def spans(field: Field, entries: Array) -> tuple[Array, Array]:
    """Where each entry's values start and stop. These are floats, so that damage cannot overflow them."""
    sizes = entries[:, 1:].clip(0, 1 << 62).astype(float)
    counts = np.full(len(entries), float(field.fixed_items))
    for column in sizes.T:
        counts = np.minimum(counts * column, 2.0**64)
    return entries[:, 0].astype(float), entries[:, 0] + counts


def _dense_bools(directory: str, field: Field, leaf: LeafFiles, slots: range) -> Iterator[tuple[str, Array]]:
    size = field.fixed_items
    at = slots.start * size
    with leaf.rows.open(directory) as file:
        for chunk in scan.chunks(file, at, slots.stop * size):
            if (found := np.frombuffer(chunk, np.uint8)).max() > 1:
                yield NOT_BOOL, np.unique((at + np.flatnonzero(found > 1)) // size)
            at += len(chunk)


def _rows(values_file: system.File, starts: Array, stops: Array) -> Iterator[bytes | Iterable[bytes]]:
    """Each row of one-byte values: whole if it is near the others, or else in pieces."""
    if not starts.size:
        return
    low, high = int(starts.min()), int(stops.max())
    window = scan.read(values_file, low, high) if high - low <= _WINDOW_BYTES else None
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        yield scan.chunks(values_file, start, stop) if window is None else window[start - low : stop - low]


def _is_text(row: bytes | Iterable[bytes]) -> bool:
    try:
        if isinstance(row, bytes):
            row.decode()
        else:
            for _ in codecs.iterdecode(row, "utf-8"):
                pass
    except UnicodeDecodeError:
        return False
    return True


def _is_bool(row: bytes | Iterable[bytes]) -> bool:
    return not any(piece.translate(None, b"\0\1") for piece in ([row] if isinstance(row, bytes) else row))


def name_rows(runs: Iterable[range]) -> str:
    """Such as `rows 3, 8 to 11 and 40`. The runs are in order; of many, the first few are named."""
    merged: list[range] = []
    for run in runs:
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(run.stop, merged[-1].stop))
        else:
            merged.append(run)
    parts = [f"{run.start:,}" if len(run) == 1 else f"{run.start:,} to {run.stop - 1:,}" for run in merged[:8]]
    if merged[8:]:
        parts.append(f"{sum(map(len, merged[8:])):,} more")
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    return f"row{'s' * (sum(map(len, merged)) > 1)} {listed}"


def runs_of(numbers: Array) -> list[range]:
    """The runs in some numbers, which may repeat and be in any order."""
    numbers = np.unique(numbers)
    apart = np.diff(numbers) > 1
    ends = zip(numbers[np.append(True, apart)].tolist(), numbers[np.append(apart, True)].tolist(), strict=True)
    return [range(first, last + 1) for first, last in ends]
