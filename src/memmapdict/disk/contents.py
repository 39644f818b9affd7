"""Finds the slots of a leaf that cannot be right, whatever was written: bad entries, text, bools and checksums."""

from __future__ import annotations

import codecs
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from memmapdict import system
from memmapdict.batch import json_rows
from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES
from memmapdict.compression.zstd import Dictionary
from memmapdict.disk import compressed_rows, scan
from memmapdict.disk.folder import Folder, LocalFolder
from memmapdict.disk.leaves import LeafFile, LeafFiles
from memmapdict.engine.storage import storage_of, values_per_slot
from memmapdict.kernels.types import Array
from memmapdict.schema.field import Field

#: Entries are checked this many at a time.
_ENTRIES = 1 << 14
OUTSIDE, NOT_TEXT, NOT_BOOL = "an entry that points outside the values", "text that is not UTF-8", "a bool above 1"
NOT_JSON = "bytes that are not JSON"


def faults(
    folder: Folder,
    field: Field,
    leaf: LeafFiles,
    slots: range,
    values: Callable[[], int],
    ring: bool = False,
    *,
    decode: bool = True,
    dictionary: Dictionary | None = None,
) -> Iterator[tuple[str, Array]]:
    """What is wrong, and in which of these slots. `values` counts the values; writers may be adding to them.

    `dictionary` stands in for the one in the leaf's file.
    """
    if leaf.values is None:
        if field.dtype == "bool":
            yield from _dense_bools(folder, field, leaf, slots)
        return
    with contextlib.ExitStack() as stack:
        # Only if some row has values: a repair takes a file that is missing for one that has none.
        values_file = functools.cache(lambda file=leaf.values: stack.enter_context(file.open_in(folder)))
        for first, entries in entry_blocks(folder, field, leaf, slots):
            starts, stops = spans(field, entries)
            wrong = _impossible(field, entries) | (stops > values())
            if ring and not field.codec:
                wrong |= (starts != (first + np.arange(len(entries))) * values_per_slot(field)) & (stops > starts)
            found = [(OUTSIDE, np.flatnonzero(wrong))]
            which = np.flatnonzero(~wrong & (stops > starts))
            if field.codec and which.size:
                # After the entries: a dictionary is written before the rows that need it.
                dictionary = dictionary or compressed_rows.dictionary_in(folder, leaf.dictionary)
                damaged = compressed_rows.faults(field, values_file(), entries[which], dictionary, decode)
                found += [(cause, which[bad]) for cause, bad in damaged]
            elif field.dtype in _CHECKS and which.size:
                cause, is_sound = _CHECKS[field.dtype]
                rows = scan.spans(values_file(), starts[which].astype(np.int64), stops[which].astype(np.int64))
                found.append((cause, which[~np.fromiter(map(is_sound, rows), bool, len(which))]))
            if any(bad.size for _, bad in found):
                # A writer that gave a row a new entry meanwhile may have reused the space of its old values.
                _, now = next(entry_blocks(folder, field, leaf, range(first, first + len(entries))))
                same = (now == entries).all(axis=1)
                yield from ((cause, first + bad[same[bad]]) for cause, bad in found if same[bad].any())


def lost(directory: str, field: Field, leaf: LeafFiles, slots: range) -> Iterator[tuple[str, Array]]:
    """The slots whose values did not all reach the disk. Without a codec, only the end of the file can tell."""
    if leaf.values is None:
        return
    folder = LocalFolder(directory)
    with leaf.values.open(directory) as file:
        count = functools.partial(_values_in, leaf.values, file)
        if field.codec:
            yield from faults(folder, field, leaf, slots, count, decode=False)
            return
        for first, entries in entry_blocks(folder, field, leaf, slots):
            if (past := spans(field, entries)[1] > count()).any():
                yield OUTSIDE, first + np.flatnonzero(past)


def first_outside(directory: str, field: Field, leaf: LeafFiles, slots: range) -> int | None:
    """The first of these slots that is `lost`."""
    for start in slots[::_ENTRIES]:
        block = range(start, min(start + _ENTRIES, slots.stop))
        if firsts := [int(bad[0]) for _, bad in lost(directory, field, leaf, block)]:
            return min(firsts)
    return None


def entry_blocks(folder: Folder, field: Field, leaf: LeafFiles, slots: range) -> Iterator[tuple[int, Array]]:
    """The entries of these slots, some at a time, each time with the first slot."""
    entry = storage_of(field).slot_type
    with leaf.rows.open_in(folder) as file:
        for first in slots[::_ENTRIES]:
            data = scan.read(file, first * entry.nbytes, min(first + _ENTRIES, slots.stop) * entry.nbytes)
            yield first, np.frombuffer(data, entry.dtype).reshape(-1, *entry.shape)


def spans(field: Field, entries: Array) -> tuple[Array, Array]:
    """Where each entry's values start and stop. These are floats, so that damage cannot overflow them."""
    sizes = (entries[:, [BYTES]] if field.codec else entries[:, 1:]).clip(0, 1 << 62).astype(float)
    counts = np.full(len(entries), 1.0 if field.codec else float(field.fixed_items))
    for column in sizes.T:
        counts = np.minimum(counts * column, 2.0**64)
    return entries[:, 0].astype(float), entries[:, 0] + counts


def _impossible(field: Field, entries: Array) -> Array:
    """Whether no writer could have made each entry, whatever the values are."""
    sizes = entries[:, SIZES if field.codec else 1 :]
    wrong = (entries < 0).any(axis=1)
    # NumPy refuses a shape whose other sizes overflow, even if one of them is 0.
    wrong |= np.maximum(sizes, 1).prod(axis=1, dtype=float) * max(field.fixed_items, 1) >= 2.0**56
    if field.max_shape is not None:
        wrong |= (sizes > [field.max_shape[dim] for dim in field.varying_dims]).any(axis=1)
    if field.codec:
        has_elements = sizes.all(axis=1) & bool(field.varying_dims and field.fixed_items)
        wrong |= (entries[:, BYTES] == 0) & ((entries[:, CHECKSUM] != 0) | has_elements)
    return wrong


def _values_in(values: LeafFile, file: system.File) -> int:
    return values.whole_rows(os.fstat(file.fd).st_size)


def _dense_bools(folder: Folder, field: Field, leaf: LeafFiles, slots: range) -> Iterator[tuple[str, Array]]:
    size = field.fixed_items
    at = slots.start * size
    with leaf.rows.open_in(folder) as file:
        for chunk in scan.chunks(file, at, slots.stop * size):
            if (found := np.frombuffer(chunk, np.uint8)).max() > 1:
                yield NOT_BOOL, np.unique((at + np.flatnonzero(found > 1)) // size)
            at += len(chunk)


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


def _is_json(row: bytes | Iterable[bytes]) -> bool:
    try:
        json_rows.load(row if isinstance(row, bytes) else b"".join(row))
    except json_rows.DAMAGE:
        return False
    return True


_CHECKS = {"str": (NOT_TEXT, _is_text), "json": (NOT_JSON, _is_json), "bool": (NOT_BOOL, _is_bool)}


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
