"""Slots that hold what no writer may store: where their bytes lie, and mending them so that their rows stay."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from memmapdict import system
from memmapdict.batch.ragged import Ragged
from memmapdict.disk import contents, npy, scan
from memmapdict.disk.contents import NOT_BOOL, NOT_TEXT
from memmapdict.disk.folder import Folder, LocalFolder, Readable
from memmapdict.disk.integrity.tails import in_use, tails_of
from memmapdict.disk.leaves import LeafFile, LeafFiles
from memmapdict.engine.storage import storage_of
from memmapdict.kernels.types import Array
from memmapdict.schema.field import Field

#: The causes that are mended in a row's values. For any other, its entry is zeroed.
_REMEDIES = {NOT_TEXT: "Put `?` for the bad bytes in", NOT_BOOL: "Set to True the bad bytes in"}


@dataclass
class BadSlots:
    """The slots of one leaf, in order, that are bad in one way."""

    field: Field
    leaf: LeafFiles
    cause: str
    slots: Array

    @property
    def remedy(self) -> str:
        """What `mend` does, in the words of a repair's notes."""
        return _REMEDIES.get(self.cause, "Emptied" if self.field.varying_dims else "Zeroed")


def collect(field: Field, leaf: LeafFiles, faults: Iterable[tuple[str, Array]]) -> list[BadSlots]:
    """From what `contents` finds."""
    causes: dict[str, list[Array]] = {}
    for cause, bad in faults:
        causes.setdefault(cause, []).append(bad)
    return [BadSlots(field, leaf, cause, np.unique(np.concatenate(bad))) for cause, bad in causes.items()]


def find_in_tails(folder: Folder, field: Field, leaf: LeafFiles, decode: bool = True) -> list[BadSlots]:
    """Bad bools and compressed rows in the last observations of a buffer's episodes."""
    tails = tails_of(folder, leaf) if field.codec or field.dtype == "bool" else None
    if tails is None:
        return []

    def count(file: LeafFile = tails.values or tails.rows) -> int:
        with file.open_in(folder) as opened:
            return file.whole_rows(opened.size)

    slots = range(count(tails.rows))
    faults = contents.faults(folder, field, tails, slots, count, True, decode=decode)
    if not field.codec:
        return [bad for bad in collect(field, tails, faults) if bad.cause == NOT_BOOL]
    # A killed writer may have left anything in a tail that is unused.
    used = ((cause, in_use(folder, bad)) for cause, bad in faults)
    return [bad for bad in collect(field, tails, used) if bad.slots.size]


def mend(directory: str, bad: BadSlots, ring: bool) -> None:
    """Change as few bytes as will do. The headers must be right."""
    file = bad.leaf.values or bad.leaf.rows if bad.cause in _REMEDIES else bad.leaf.rows
    if bad.cause == NOT_TEXT:
        _mend_text(directory, bad, ring)
    else:
        size = storage_of(bad.field).slot_type.nbytes
        starts, stops = bad.slots * size, (bad.slots + 1) * size
        if file is bad.leaf.values:
            starts, stops = contents.spans(bad.field, entries_at(directory, bad.field, bad.leaf, bad.slots))
        with file.open(directory, os.O_RDWR) as opened:
            for at, chunk in pieces(opened, starts, stops):
                mended = np.minimum(np.frombuffer(chunk, np.uint8), 1 if bad.cause == NOT_BOOL else 0)
                system.write(opened, mended, npy.DATA_OFFSET + at)
    for file in bad.leaf:
        file.sync(directory)


def entries_at(directory: str, field: Field, leaf: LeafFiles, slots: Array) -> Array:
    """The entries of some slots, which are in order."""
    blocks = contents.entry_blocks(LocalFolder(directory), field, leaf, range(slots[0], slots[-1] + 1))
    return np.concatenate(
        [entries[slots[slice(*slots.searchsorted([first, first + len(entries)]))] - first] for first, entries in blocks]
    )


def pieces(file: Readable, starts: Array, stops: Array) -> Iterator[tuple[int, bytes]]:
    """These spans of a file's data, in pieces, each with its place. Spans that adjoin are read as one."""
    apart = starts[1:] != stops[:-1]
    for start, stop in zip(starts[np.append(True, apart)], stops[np.append(apart, True)], strict=True):
        at = int(start)
        for chunk in scan.chunks(file, at, int(stop)):
            yield at, chunk
            at += len(chunk)


def _mend_text(directory: str, bad: BadSlots, ring: bool) -> None:
    """Outside a ring the text goes to new values: it may be the entry that is wrong, and the bytes another row's."""
    leaf, entries = bad.leaf, entries_at(directory, bad.field, bad.leaf, bad.slots)
    with leaf.rows.open(directory, os.O_RDWR) as rows, (leaf.values or leaf.rows).open(directory, os.O_RDWR) as values:
        for slot, entry in zip(bad.slots.tolist(), entries, strict=True):
            start, size = entry.tolist()
            text = scan.read(values, start, start + size).decode(errors="surrogateescape").encode(errors="replace")
            if ring:
                system.write(values, text, npy.DATA_OFFSET + start)
            else:
                row = Ragged(bad.field, np.frombuffer(text, np.uint8), entry[None, 1:])
                system.write(rows, leaf.append_values(directory, row).tobytes(), npy.DATA_OFFSET + slot * entry.nbytes)
