"""The parsers of a store's own files, and a whole store with one file changed."""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import xxhash

import memmapdict as md
from memmapdict.disk import checksums, npy, state
from memmapdict.schema import dump_schema, parse_schema

_HAND_WRITTEN = b"batch_size: 2\nfields:\n  x: {dtype: bool, shape: [2], file: raw.bin, offset: 1}\n  y: int16\n"


@functools.cache
def _files() -> list[tuple[int, str, bytes]]:
    """The files of small stores: one that is open, one sealed, one described by hand, one compressed, and a ring."""
    batch = {"x": np.arange(3), "g": {"b": np.ones((3, 2), bool)}, "t": ["é", "", "ab"]}
    batch["v"] = [np.ones((size, 2, size), np.int16) for size in (1, 0, 2)]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        store = md.save(root / "0", batch, attrs={"a": [1.5, None]}, backend="numpy")
        store.set_at_("t", "c", 1)
        md.save(root / "1", batch, backend="numpy").seal()
        (root / "2").mkdir()
        (root / "2/schema.yaml").write_bytes(_HAND_WRITTEN)
        (root / "2/raw.bin").write_bytes(bytes(5))
        np.save(root / "2/y.npy", np.arange(2, dtype=np.int16))
        with md.create(root / "3", {"t": {"dtype": "str", "codec": "zstd"}}, backend="numpy") as compressed:
            compressed.extend({"t": batch["t"]})
        with md.ReplayBuffer(root / "4", 2, {"t": "str"}, backend="numpy") as ring:
            ring.extend({"t": batch["t"]})
        found = [(path.relative_to(root), path.read_bytes()) for path in sorted(root.rglob("*")) if path.is_file()]
    return [(int(path.parts[0]), "/".join(path.parts[1:]), data) for path, data in found if path.name != "lock"]


def _schema(data: bytes) -> None:
    schema, identity = parse_schema(data, "schema.yaml")
    try:
        again = parse_schema(dump_schema(schema, identity).encode(), "schema.yaml")
    except md.SchemaError as error:
        raise AssertionError("a schema was written that cannot be read") from error
    if again != (schema, identity):
        raise AssertionError("a schema changed on its way through a file")


def _state(data: bytes) -> None:
    state.parse(data, "state").pack()


def _header(data: bytes) -> None:
    npy.parse(data, "leaf.npy")


def _checksums(data: bytes) -> None:
    checksums.parse(_signed(data), "@checksums")


def _signed(data: bytes) -> bytes:
    """With the right digest at its end, or no change would get past that."""
    return data[:-8] + xxhash.xxh3_64_intdigest(data[:-8]).to_bytes(8, "little")


def _short(data: bytes) -> bytes:
    """A leaf without the padding of its header, where most changes would otherwise fall."""
    return data[:128] + data[4096:] if len(data) > 4096 else data


def _store(data: bytes) -> None:
    """The first byte picks the file, and the rest replace it. What `repair` accepts must then work."""
    number, chosen, original = _files()[data[0] % len(_files()) if data else 0]
    data = _signed(data[1:]) if chosen == checksums.NAME else data[1:]
    if len(original) > 4096 and len(data) >= 128:
        data = data[:128] + original[128:4096] + data[128:]
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        mock.patch.object(os, "fsync", lambda fd: None),
    ):
        for name, held in ((name, held) for owner, name, held in _files() if owner == number):
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data if name == chosen else held)
        for look in (_read, md.verify):
            try:
                look(folder)
            except (md.FormatError, md.SchemaError):
                continue
        md.repair(folder)
        try:
            _read(folder)
            if md.repair(folder):
                raise AssertionError("a second repair found more to do")
        except (md.FormatError, md.SchemaError) as error:
            raise AssertionError("a repaired store cannot be read") from error


def _read(path: str) -> None:
    store = md.open(path, backend="numpy")
    if np.prod([size or 1 for size in store.batch_size], dtype=float) < 10_000:  # rows of no bytes can be countless
        store.read()


TARGETS: dict[str, Callable[[bytes], None]] = {
    "schema": _schema,
    "state": _state,
    "header": _header,
    "checksums": _checksums,
    "store": _store,
}


def seeds(name: str) -> list[bytes]:
    if name == "store":
        return [bytes([place]) + _short(data) for place, (_, _, data) in enumerate(_files())]
    ending = {"schema": ".yaml", "state": "state", "header": ".npy", "checksums": checksums.NAME}[name]
    found = [data for _, file, data in _files() if file.endswith(ending)]
    if name == "header":
        return [npy.MAGIC + b"\1\0\x76\0" + data[10:128] for data in found]
    shipped = sorted((Path(__file__).parents[1] / "schemas").glob("*.yaml")) if name == "schema" else []
    return found + [path.read_bytes() for path in shipped]
