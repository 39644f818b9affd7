"""The reader in docs/format.md, and that page's account of the checksums, against stores that the library wrote."""

import io
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash
from PIL import Image
from support import compressed_stores
from support.disk import make, row, rows

import memmapdict as md
from memmapdict.disk import state
from memmapdict.disk.creation import create_store


@pytest.fixture(scope="module")
def read_store():
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    code, found = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {}
    assert "import memmapdict" not in code
    exec(code, found)
    return found["read_store"]


def listed(batch):
    if isinstance(batch, dict):
        return {name: listed(value) for name, value in batch.items()}
    return [listed(item) for item in batch] if isinstance(batch, list) else getattr(batch, "tolist", lambda: batch)()


def test_unflushed_and_overwritten_rows(tmp_path, read_store):
    store = make(tmp_path / "store", 3)
    store.append(row(3))
    store[[1]] = rows([8])
    assert read_store(tmp_path / "store") == listed(rows([0, 8, 2, 3]))


def test_awkward_keys(tmp_path, read_store):
    keys = ["a/b", "..", "Obs", "state", "lock", "con.x", "x.npy", "fields", "dtype", "on", "1.10", "null", "é" * 99]
    for data in ({key: np.arange(2) for key in keys}, {key: {key: np.arange(2), "none": {}} for key in keys}):
        md.save(tmp_path / "store", data, overwrite=True, sync=False, backend="numpy")
        assert read_store(tmp_path / "store") == listed(data)


def test_other_batch_sizes(tmp_path, read_store):
    fields = {"x": "complex64[2]", "v": "uint16[null, 2, null]", "b": "bytes"}
    one = {"x": np.array([1j, 2]), "v": np.arange(6).reshape(1, 2, 3), "b": b"\xff"}
    md.create(tmp_path / "tree", fields, [], backend="numpy").update_(one)
    assert read_store(tmp_path / "tree") == {key: [value] for key, value in listed(one).items()}
    md.create(tmp_path / "grid", fields, [2, 3], backend="numpy")[1, 2] = one
    assert {key: leaf[1][2] for key, leaf in read_store(tmp_path / "grid").items()} == listed(one)


def test_tied_and_json_leaves(tmp_path, read_store):
    data = {"state": {"x": (array := np.eye(2))}, "y": array, "json": [None, {"é": [1.5]}]}
    for codec in (None, "zstd"):
        md.save(tmp_path / "store", data, overwrite=True, sync=False, backend="numpy", tied=True, codec=codec)
        assert read_store(tmp_path / "store") == listed(data)


def test_a_ring(tmp_path, read_store):
    ring = create_store(str(tmp_path / "ring"), md.Schema({"x": "int8"}, 0), capacity=4)
    ring.array(("x",))[:] = [4, 5, 2, 3]
    ring.state.store(state.CLAIMED, 7)
    ring.state.store(state.COMMITTED, 6)
    assert read_store(tmp_path / "ring") == {"x": [3, 4, 5]}


@pytest.mark.parametrize("capacity", [None, 100])
def test_rows_from_before_and_after_a_dictionary(tmp_path, read_store, capacity):
    path = compressed_stores.make(tmp_path / "store", compressed_stores.TRAINED, capacity)
    assert compressed_stores.using_dictionary(path)
    assert read_store(path) == listed(compressed_stores.rows(range(compressed_stores.TRAINED)[-(capacity or 0) :]))


def test_shuffled_rows_and_rows_of_no_bytes(tmp_path, read_store):
    kinds = {"float32": None, "complex64": None, "float64": False, "int16": True, "int32": None}
    fields = {
        kind: {"dtype": kind, "shape": [None, 2], "codec": {"name": "zstd", "shuffle": shuffle}}
        for kind, shuffle in kinds.items()
    }
    fields["dense"] = {"dtype": "float16", "shape": [150, 2], "codec": "zstd"}
    store, values = md.create(tmp_path / "store", fields, [2, 2], backend="numpy"), np.arange(300).reshape(150, 2)
    store[0, 1] = dict.fromkeys(fields, values)
    wanted = {kind: [[[], values.tolist()], [[], []]] for kind in kinds}
    zeros = [[0, 0]] * 150
    assert read_store(tmp_path / "store") == wanted | {"dense": [[zeros, values.tolist()], [zeros, zeros]]}


@pytest.mark.parametrize(
    ("dtype", "shape", "files"),
    [
        ("uint8", [None, None, 3], "jpeg:RGB jpeg:L jpeg:CMYK png:RGB png:P png:RGBA png:1"),
        ("uint8", [3, None, None], "jpeg:RGB png:L"),
        ("uint8", [None, None, 4], "jpeg:RGB png:LA png:P"),
        ("uint8", [None, None], "jpeg:L png:P png:1"),
        ("uint16", [None, None], "png:I;16 png:L"),
        ("bool", [None, None], "png:1"),
    ],
)
def test_images_as_they_were_given(tmp_path, read_store, dtype, shape, files):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    store = md.create(tmp_path / "store", {"x": {"dtype": dtype, "shape": shape, "codec": "png"}}, backend="numpy")
    for kind, mode in (each.split(":") for each in files.split()):
        for orientation in range(1, 9):
            image = Image.fromarray(pixels[..., 0] if mode == "I;16" else pixels)
            file, exif = io.BytesIO(), Image.Exif()
            exif[0x0112] = orientation
            image.convert(mode).save(file, kind, exif=exif)
            store.append({"x": file.getvalue()})
    assert read_store(tmp_path / "store") == listed(store.read())


def test_a_store_has_format_2_only_while_it_needs_it(tmp_path):
    def version():
        return (tmp_path / "store/schema.yaml").read_text().splitlines()[0]

    store = md.create(tmp_path / "store", {"x": "int8", "text": {"dtype": "str", "codec": "zstd"}})
    assert version() == "format: memmapdict/2"
    del store["text"]
    assert version() == "format: memmapdict/1"
    assert not list((tmp_path / "store").glob("text*"))


def test_the_checksums_file(tmp_path):
    path, leaf = tmp_path / "store", np.arange(100)
    md.save(path, {"x": leaf}, backend="numpy").seal()
    digest = xxhash.xxh3_64_intdigest
    body = (
        b"MMDCHECK" + struct.pack("<7Q", 1, 100, 0, digest((path / "schema.yaml").read_bytes()), 100, 32, 5) + b"x.npy"
    )
    body += struct.pack("<4Q", *(digest(leaf[first : first + 32].tobytes()) for first in range(0, 100, 32)))
    assert (path / "@checksums").read_bytes() == body + struct.pack("<Q", digest(body))
