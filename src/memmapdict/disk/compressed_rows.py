"""Finds the compressed rows that are damaged. Only decoding them needs the package of their codec."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from memmapdict.batch import json_rows
from memmapdict.compression.coders import coder_of
from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES, START, BadRow, Coder, Decoding, checksum
from memmapdict.compression.zstd import Dictionary
from memmapdict.disk import npy, scan
from memmapdict.disk.compressor import MOST_DICTIONARY_BYTES, read_dictionary
from memmapdict.disk.folder import Folder, Readable
from memmapdict.disk.leaves import LeafFile
from memmapdict.errors import FormatError
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema.field import Field

CHANGED = "bytes that do not match their checksum"
NO_DICTIONARY = "bytes that need a lost dictionary"
UNDECODABLE = "bytes that do not decode"


def faults(
    field: Field, values: Readable, entries: Array, dictionary: Dictionary | None, decode: bool
) -> Iterator[tuple[str, Array]]:
    """What is wrong, and with which of these entries. Each lies within the values, and has some bytes."""
    coder = _installed_coder(field) if decode else None
    weights = entries[:, BYTES] + _decoded_bytes(field, entries).clip(max=scan.WINDOW_BYTES)
    stops, first = weights.cumsum(), 0
    while first < len(entries):
        stop = max(int(stops.searchsorted(stops[first] - weights[first] + scan.WINDOW_BYTES)), first + 1)
        for cause, bad in _check(field, values, entries[first:stop], dictionary, coder).items():
            yield cause, first + np.array(bad, INT64)
        first = stop


def dictionary_in(folder: Folder, file: LeafFile | None) -> Dictionary | None:
    """None if the leaf has none, or a damaged one."""
    if file:
        with contextlib.suppress(FormatError), file.open_in(folder) as opened:
            return read_dictionary(file, opened)
    return None


def unstated_dictionary(folder: Folder, file: LeafFile) -> Dictionary | None:
    """All the data of the file, if that is a dictionary, whatever the header says."""
    with contextlib.suppress(FormatError, ValueError), file.open_in(folder) as opened:
        return Dictionary(opened.read(MOST_DICTIONARY_BYTES, npy.DATA_OFFSET))
    return None


def has_damaged_dictionary(folder: Folder, file: LeafFile | None) -> bool:
    try:
        if file:
            with file.open_in(folder) as opened:
                read_dictionary(file, opened)
    except FormatError:
        return True
    return False


def _installed_coder(field: Field) -> Coder | None:
    coder = coder_of(field.codec.name if field.codec else "raw")
    try:
        coder.require(field)
    except ImportError:
        return None
    return coder


def _decoded_bytes(field: Field, entries: Array) -> Array:
    return entries[:, SIZES:].prod(axis=1) * (field.fixed_items * field._itemsize)


def _check(
    field: Field, values: Readable, entries: Array, dictionary: Dictionary | None, coder: Coder | None
) -> dict[str, list[int]]:
    """These rows fit in memory together, or are just one."""
    starts, stops = entries[:, START], entries[:, START] + entries[:, BYTES]
    is_large = entries[0, BYTES] > scan.WINDOW_BYTES  # perhaps only by a damaged entry, and then it is never held
    if is_large and _checksum_of(scan.chunks(values, int(starts[0]), int(stops[0]))) != entries[0, CHECKSUM]:
        return {CHANGED: [0]}
    is_zstd = field.codec is not None and field.codec.name == "zstd"
    usable = (0, dictionary.number if dictionary else 0)
    found: dict[str, list[int]] = {}
    whole = {}
    rows = (row if isinstance(row, bytes) else b"".join(row) for row in scan.spans(values, starts, stops))
    for number, (row, stated) in enumerate(zip(rows, entries[:, CHECKSUM].tolist(), strict=True)):
        if checksum(row) != stated:
            found.setdefault(CHANGED, []).append(number)
        elif is_zstd and _dictionary_number(row) not in usable:
            found.setdefault(NO_DICTIONARY, []).append(number)
        else:
            whole[number] = row
    decodes = functools.partial(_decodes, field, dictionary)
    if coder and whole and not decodes(coder, whole.values(), entries[list(whole)]):
        found[UNDECODABLE] = [number for number, row in whole.items() if not decodes(coder, [row], entries[[number]])]
    return found


def _checksum_of(chunks: Iterable[bytes]) -> int:
    digest = xxhash.xxh64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.intdigest() & ((1 << 63) - 1)


def _dictionary_number(frame: bytes) -> int:
    """From the header of a zstd frame, where it follows the descriptor and any window size. 0 for none."""
    descriptor = frame[4] if len(frame) > 4 else 0
    start = 5 if descriptor & 0x20 else 6
    return int.from_bytes(frame[start : start + (0, 1, 2, 4)[descriptor & 3]], "little")


def _decodes(field: Field, dictionary: Dictionary | None, coder: Coder, rows: Iterable[bytes], entries: Array) -> bool:
    decoding = Decoding(field, np.frombuffer(b"".join(rows), np.uint8), entries, None, dictionary=dictionary)
    try:
        coder.check(decoding)  # before any memory is taken on an entry's word
        sizes = _decoded_bytes(field, entries)
        out = np.empty(sizes.sum(), np.uint8)
        coder.decode([decoding._replace(out=out)])
        if field.dtype in ("str", "json"):
            for size, stop in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True):
                text = str(out.data[stop - size : stop], "utf-8")
                if field.dtype == "json":
                    json_rows.load(text)
    except (BadRow, *json_rows.DAMAGE):
        return False
    return True
