"""Leaves with a codec: their rows, entries and dictionaries, and the cursor of a ring's values.

A damaged row must give a `FormatError` that names it. A *forged* one, whose checksum was made right again, reaches the
decoder, and may also give any values of its shape. Nothing may take much memory.
"""

import contextlib
import functools
import io
import math
import os
import re
import resource
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import xxhash
from PIL import Image

import memmapdict as md
from memmapdict.compression import images, raw, zstd
from memmapdict.compression.coders import coder_of
from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES, START, BadRow, Decoding, checksum
from memmapdict.disk import npy
from memmapdict.engine.storage import HEAP_START
from memmapdict.schema import Field, parse_schema

#: Imported here so that a fuzzer which instruments imports sees them.
PARSERS = (images, raw, zstd)
#: No sound row of that many bytes expands to half of this memory.
_MOST_ROW_BYTES, _MOST_MEMORY = 2048, 1 << 28
#: An input for a row starts with the number of a leaf, whether it is forged, and two sizes for its entry.
_HEAD = struct.Struct("<BB2q")
_NOISE = np.random.default_rng(0).integers(0, 256, 300, np.uint8)
#: Each leaf is the only one of a ring: its field, its rows by their number, and the capacity.
_LEAVES: dict[str, tuple[dict[str, Any], Callable[[int], Any], int]] = {
    "floats": ({"dtype": "float32", "shape": [130], "codec": "zstd"}, lambda n: np.arange(130) % 7 + n / 4, 4),
    "grids": ({"dtype": "int16", "shape": [None, None], "codec": "zstd"}, lambda n: np.eye(9, 3 + n % 5) * n, 4),
    "text": ({"dtype": "str", "codec": "zstd"}, lambda n: f"é{n} " * 20, 4),
    "trained": ({"dtype": "uint8", "shape": [300], "codec": "zstd"}, lambda n: np.append(_NOISE[1:], [n % 256]), 40),
    "raw": ({"dtype": "int16", "shape": [None, 2]}, lambda n: np.full((1 + n % 7, 2), n + 1), 4),
    "photo": ({"dtype": "uint8", "shape": [None, None, 3], "codec": "jpeg"}, lambda n: _picture(n, 3), 4),
    "tile": ({"dtype": "uint8", "shape": [9, 10], "codec": "jpeg"}, lambda n: _picture(n, 1)[..., 0], 4),
    "sprite": ({"dtype": "uint8", "shape": [None, None, 4], "codec": "png"}, lambda n: _picture(n, 4), 4),
    "mask": ({"dtype": "bool", "shape": [9, 10], "codec": "png"}, lambda n: _picture(n, 1)[..., 0] > 99, 4),
}
_CODECS = {
    "zstd": ("floats", "grids", "text", "trained"),
    "raw": ("raw",),
    "jpeg": ("photo", "tile"),
    "png": ("sprite", "mask"),
}
_IN_HEAPS = ("raw", "text", "floats", "sprite")


def _picture(number: int, channels: int) -> np.ndarray:
    return np.resize(_NOISE[number % 200 :], (9, 10, channels))


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _add(buffer: md.ReplayBuffer, leaf: str, numbers: range) -> None:
    field, row, _ = _LEAVES[leaf]
    for number in numbers:
        buffer.add({"x": row(number) if field["dtype"] == "str" else row(number).astype(field["dtype"])})


@functools.cache
def _model(leaf: str) -> tuple[dict[str, bytes], list[Any]]:
    """The files of a ring that has wrapped just once, so that each row is in the slot of its position; and its rows."""
    field, _, capacity = _LEAVES[leaf]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "ring")
        with md.ReplayBuffer(root, capacity, {"x": field}, backend="numpy") as buffer:
            _add(buffer, leaf, range(2 * capacity))
        files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        return files, list(md.open(root, backend="numpy").read()["x"])


def _data(leaf: str, part: str) -> bytes:
    return _model(leaf)[0][f"x@{part}.npy"][npy.DATA_OFFSET :]


def _entries(leaf: str) -> np.ndarray:
    return np.frombuffer(_data(leaf, "entries"), np.int64).reshape(_LEAVES[leaf][2], -1).copy()


@contextlib.contextmanager
def _capped_memory() -> Iterator[None]:
    """Counted from what is mapped now, which under ASan is terabytes. Asking for more is a `MemoryError`."""
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + _MOST_MEMORY, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def _changed(leaf: str, **parts: bytes) -> Iterator[str]:
    """A copy of the leaf's ring, with other data in some files. No error may get past the checks on it."""
    files = dict(_model(leaf)[0])
    for part, data in parts.items():
        header = files["x@entries.npy"][: npy.DATA_OFFSET] if part == "entries" else npy.header("|u1", (len(data),))
        files[f"x@{part}.npy"] = header + data
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(os, "fsync", lambda fd: None), _capped_memory():
        Path(folder, "@replay").mkdir()
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        try:
            yield folder
        except (md.FormatError, md.SchemaError) as error:
            raise AssertionError("a sound row was refused, or a write or a repair was") from error


def _read(folder: str, position: int) -> Any:
    """None if the row is damaged."""
    store = md.open(folder, backend="numpy")
    try:
        return store[[position]]["x"][0]
    except md.FormatError as error:
        _require(re.search(rf"row (id )?({position}|{position + len(store)})\b", str(error)), "the row is not named")
        _require("'x'" in str(error), "the key is not named")
    return None


def _verify_and_repair(folder: str, damaged: bool) -> None:
    """Whatever a read refuses, `verify` finds; and then `repair` leaves nothing that either refuses."""
    try:
        md.verify(folder)
    except md.FormatError:
        _require(md.repair(folder), "a repair found nothing to do")
    else:
        _require(not damaged, "a damaged row was verified")
    md.open(folder, backend="numpy").read()


def _goes_on(folder: str, leaf: str, kept: set[int]) -> None:
    """New rows harm neither each other nor those in these slots, and take no more space than they need."""
    rows = _model(leaf)[1]
    with md.ReplayBuffer(folder, backend="numpy") as buffer:
        for slot in range(len(rows)):
            _add(buffer, leaf, range(len(rows) + slot, len(rows) + slot + 1))
            slots = sorted(kept := kept | {slot})
            found = buffer[(np.array(slots) - slot - 1) % len(rows)]["x"]
            _require(all(map(np.array_equal, found, (rows[at] for at in slots))), "a write harmed a row")
    _require(os.path.getsize(f"{folder}/x@values.npy") < 1 << 20, "the values grew far")


def _parse(codec: str, data: bytes) -> tuple[str, bool, list[int], bytes]:
    number, forged, *sizes = _HEAD.unpack(data[: _HEAD.size].ljust(_HEAD.size, b"\0"))
    return _CODECS[codec][number % len(_CODECS[codec])], forged % 2 == 1, sizes, data[_HEAD.size :][:_MOST_ROW_BYTES]


@functools.cache
def _field_and_dictionary(leaf: str) -> tuple[Field, Any]:
    field = parse_schema(_model(leaf)[0]["schema.yaml"], leaf)[0]["x"]
    return field, zstd.Dictionary(_data(leaf, "dictionary")) if leaf == "trained" else None


def _decoder(codec: str, data: bytes) -> None:
    """A forged row with no store around it, which is far faster. Guards stand in for ASan in the codecs' libraries."""
    leaf, _, sizes, row = _parse(codec, data)
    field, dictionary = _field_and_dictionary(leaf)
    sizes = sizes[: len(field.varying_dims)]
    entries = np.array([[0, len(row), checksum(row), *sizes]], np.int64)
    decoding = Decoding(field, np.frombuffer(row, np.uint8).copy(), entries, None, dictionary=dictionary)
    with _capped_memory(), contextlib.suppress(BadRow):
        coder_of(codec).check(decoding)
        guarded = np.full(math.prod(sizes) * field.fixed_items * field.numpy.itemsize + 128, 0xA5, np.uint8)
        try:
            coder_of(codec).decode([decoding._replace(out=guarded[64:-64])])
        finally:
            _require((guarded[:64] == 0xA5).all() and (guarded[-64:] == 0xA5).all(), "a decoder left its row")


def _row(codec: str, data: bytes) -> None:
    """Row 1 gets these bytes and sizes."""
    leaf, forged, sizes, row = _parse(codec, data)
    entries, values, rows = _entries(leaf), _data(leaf, "values"), _model(leaf)[1]
    same = row == _stored(leaf, 1)
    entries[1, :CHECKSUM], entries[1, SIZES:] = (len(values), len(row)), sizes[: entries.shape[1] - SIZES]
    if forged:
        entries[1, CHECKSUM] = checksum(row)
    with _changed(leaf, entries=entries.tobytes(), values=values + row) as folder:
        found = _read(folder, 1)
        if found is not None and leaf != "text":
            own = iter(sizes)
            shape = tuple(size or next(own) for size in _LEAVES[leaf][0]["shape"])
            _require(found.shape == shape, "a row has another shape than its entry")
        if same and np.array_equal(entries[1, SIZES:], _entries(leaf)[1, SIZES:]):
            _require(np.array_equal(found, rows[1]), "a sound row is wrong")
        _require(found is None or same or forged, "a damaged row was decoded")
        _verify_and_repair(folder, found is None)
        _require(np.array_equal(_read(folder, 2), rows[2]), "another row was harmed")


def _heap(data: bytes) -> None:
    """After a byte that picks the leaf come the cursor, and then the entries."""
    leaf = _IN_HEAPS[data[0] % len(_IN_HEAPS) if data else 0]
    entries, rows = _entries(leaf), _model(leaf)[1]
    data = data[1:][: HEAP_START + entries.nbytes].ljust(HEAP_START + entries.nbytes, b"\0")
    changed = np.frombuffer(data[HEAP_START:], np.int64).reshape(entries.shape)
    parts = {"entries": data[HEAP_START:], "values": data[:HEAP_START] + _data(leaf, "values")[HEAP_START:]}
    with _changed(leaf, **parts) as folder:
        found = [_read(folder, slot) for slot in range(len(rows))]
        for row, entry in zip(found, changed, strict=True):
            if row is not None and entry[BYTES]:  # it may have become another row's entry
                twin = entries[:, CHECKSUM].tolist().index(entry[CHECKSUM])
                _require(np.array_equal(np.ravel(row), np.ravel(rows[twin])), "a damaged entry gave wrong values")
        _verify_and_repair(folder, any(row is None for row in found))
    with _changed(leaf, **parts) as folder:
        _goes_on(folder, leaf, set(np.flatnonzero((changed == entries).all(axis=1)).tolist()))


def _dictionary(data: bytes) -> None:
    """After a byte that says whether it is forged comes the dictionary, without its checksum."""
    forged, content, sound = data[:1] != b"\0", data[1:], _data("trained", "dictionary")
    data = content + (xxhash.xxh64_intdigest(content).to_bytes(8, "little") if forged else sound[-8:])
    with _changed("trained", dictionary=data) as folder:
        try:
            found = _read(folder, 1)
        except AssertionError as error:
            _require("the dictionary of 'x'" in str(error.__context__), str(error))
            found = None
        if data == sound:
            _require(np.array_equal(found, _model("trained")[1][1]), "a sound row is wrong")
        _require(found is None or forged or data == sound, "a damaged dictionary was used")
        try:
            _verify_and_repair(folder, found is None)
        except md.FormatError as error:
            _require(forged and "none decodes" in str(error), str(error))
        else:
            _goes_on(folder, "trained", set())


def _stored(leaf: str, slot: int) -> bytes:
    entry = _entries(leaf)[slot]
    return _data(leaf, "values")[entry[START] :][: entry[BYTES]]


def _other_rows(codec: str, row: bytes) -> list[tuple[bytes, tuple[int, int]]]:
    """Rows that claim to be huge, and images of the other kinds, each with the sizes that it claims."""
    if codec == "raw":
        return [(row, (1 << 40, 0))]
    if codec == "zstd":  # a frame whose one block repeats a byte
        frame = b"\x28\xb5\x2f\xfd\xe0%b\x03\x00\x10\x07"
        return [(frame % struct.pack("<Q", 2 * side * side), (side, side)) for side in (256, 1 << 14, 1 << 20)]
    found = []
    for side in (1000, 16_000, 65_000):
        if codec == "png":
            head = b"IHDR" + struct.pack(">II", side, side) + row[24:29]
            found.append((row[:12] + head + struct.pack(">I", zlib.crc32(head)) + row[33:], (side, side)))
        else:
            at = row.index(b"\xff\xc0") + 5
            found.append((row[:at] + struct.pack(">HH", side, side) + row[at + 4 :], (side, side)))
    exif = Image.Exif()
    exif[0x0112] = 3
    for mode in ("L", "RGB", "CMYK") if codec == "jpeg" else ("1", "P", "LA", "I;16"):
        image, file = Image.fromarray(_picture(0, 1)[..., 0]).convert(mode), io.BytesIO()
        image.save(file, codec, progressive=mode == "RGB", exif=exif)
        found.append((file.getvalue(), (9, 10)))
    return found


TARGETS: dict[str, Callable[[bytes], None]] = {
    **{f"{codec}_row": functools.partial(_row, codec) for codec in _CODECS},
    **{f"{codec}_decoder": functools.partial(_decoder, codec) for codec in _CODECS},
    "heap": _heap,
    "dictionary": _dictionary,
}


def seeds(name: str) -> list[bytes]:
    if name == "heap":
        leaves = enumerate(_IN_HEAPS)
        return [bytes([at]) + _data(leaf, "values")[:HEAP_START] + _data(leaf, "entries") for at, leaf in leaves]
    if name == "dictionary":
        _require(len(_data("trained", "dictionary")) > 8, "no dictionary was trained")
        return [forged + _data("trained", "dictionary")[:-8] for forged in (b"\0", b"\1")]
    found, codec = [], name.partition("_")[0]
    for number, leaf in enumerate(_CODECS[codec]):
        row, sizes = _stored(leaf, 1), [*_entries(leaf)[1, SIZES:], 0, 0][:2]
        found += [_HEAD.pack(number, forged, *sizes) + row for forged in (0, 1, 1)]
        found += [_HEAD.pack(number, 1, *sizes) + other for other in (row[:-3], row + row)]
        if leaf in ("grids", "raw", "photo", "sprite"):
            found += [_HEAD.pack(number, 1, *claimed) + other for other, claimed in _other_rows(codec, row)]
    return found
