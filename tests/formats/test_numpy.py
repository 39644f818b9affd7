import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from support.cli import run
from support.formats import assert_holds

import memmapdict as md
from memmapdict.schema.dtypes import PLAIN

X = np.arange(120, dtype=np.float32).reshape(5, 4, 6)


@pytest.mark.parametrize("array", [*(X.astype(name) for name in PLAIN), X[:0], X[:, :0], X[0, 0, 0], X[:1, 0].T])
def test_a_npy_file(array):
    np.save("a.npy", array)
    store = md.open("a.npy")
    assert store.batch_size == array.shape[:1]
    assert_holds(store, {"data": np.load("a.npy")})
    assert_holds(md.convert("a.npy", "a"), {"data": array})


@pytest.mark.parametrize(("array", "why"), [(X.T, "Fortran"), (X.astype(">f8"), "big-endian"), (X.astype(">c8").T, "")])
def test_other_orders_convert(array, why, small_blocks):
    np.save("a.npy", array)
    with pytest.raises(md.FormatError, match=f"{why}.*memmapdict convert"):
        md.open("a.npy")
    assert_holds(md.convert("a.npy", "a"), {"data": np.load("a.npy")})


@pytest.mark.parametrize("align", [True, False])
def test_records_become_a_key_for_each_field(align):
    records = np.zeros(5, np.dtype([("label", "u1"), ("x", "f4", (4, 6)), ("in", [("name", "U3")])], align=align))
    records["label"], records["x"], records["in"]["name"] = range(5), X, list("abcdé")
    np.save("a.npy", records)
    expected = {"label": records["label"], "x": X, "in": {"name": list("abcdé")}}
    assert_holds(md.convert("a.npy", "a"), expected)
    if align:
        assert_holds(md.open("a.npy"), expected)


def test_the_types_of_ml_dtypes_are_taken_only_if_they_are_named():
    values = X.astype(ml_dtypes.bfloat16)
    np.save("named.npy", values.view([("bfloat16", "<u2")]))
    assert_holds(md.open("named.npy"), {"data": values})
    np.save("bare.npy", values)
    with pytest.raises(md.FormatError, match="2-byte values whose type was not saved"):
        md.open("bare.npy")
    assert_holds(md.open("bare.npy", schema={"data": "bfloat16[4, 6]"}), {"data": values})


def test_a_folder_has_a_key_for_each_file():
    os.makedirs("data/next/none")
    np.save("data/a.b.npy", X)
    np.save("data/next/reward.npy", X[:, 0, 0])
    Path("data/README").write_text("not an array")
    Path("data/._a.npy").write_text("what macOS leaves")
    store = md.open("data")
    assert store.batch_size == (5,)
    assert_holds(pickle.loads(pickle.dumps(store)), {"a.b": X, "next": {"reward": X[:, 0, 0]}})


def test_stores_are_not_taken_for_folders_of_arrays():
    md.save("runs/0", {"group": {"x": X}}).close()
    with pytest.raises(md.FormatError, match=r"md\.concat"):
        md.open("runs")
    with pytest.raises(md.FormatError, match="is a group of the store"):
        md.open("runs/0/group")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_npz_archive(save, small_blocks):
    save(
        "a.npz", x=X, f=np.asfortranarray(X), big=X.astype(">i4"), names=list("abcde"), classes=["u", "v"], **{"a/b": X}
    )
    with pytest.raises(md.FormatError, match="memmapdict convert"):
        md.open("a.npz")
    with np.load("a.npz") as loaded:
        expected = {name: loaded[name] for name in ("x", "f", "big", "a/b")} | {"names": list("abcde")}
    store = md.convert("a.npz", "a")
    assert_holds(store, expected)
    assert store.attrs == {"classes": ["u", "v"]}
    assert_holds(md.convert("a.npz", "b", keys="x", axis=2), {"x": np.moveaxis(X, 2, 0)})


def test_a_wrong_checksum_in_a_npz_is_found():
    np.savez("a.npz", x=np.arange(20000))
    data = bytearray(Path("a.npz").read_bytes())
    data[100_000] ^= 1
    Path("a.npz").write_bytes(data)
    with pytest.raises(md.FormatError, match="CRC"):
        md.convert("a.npz", "a")
    assert os.listdir() == ["a.npz"]


def test_objects_and_dates_are_named():
    np.savez("a.npz", x=X, objects=np.array([{}] * 5), when=np.zeros(5, "M8[s]"))
    with pytest.raises(md.FormatError, match=r"'objects' holds pickled.*'when' has the dtype datetime64"):
        md.convert("a.npz", "a")


def test_raw_bytes_under_a_schema():
    X.tofile("x.bin")
    store = md.open("x.bin", schema={"x": "float32[4, 6]"})
    assert_holds(pickle.loads(pickle.dumps(store)), {"x": X})
    assert_holds(md.convert(store, "a", axis=1), {"x": np.moveaxis(X, 1, 0)})
    md.open("x.bin", "r+", schema={"x": "float32"})[0] = {"x": 7}
    assert np.fromfile("x.bin", np.float32)[0] == 7
    with pytest.raises(md.FormatError, match="not a whole number"):
        md.open("x.bin", schema={"x": "float32[7]"})
    with pytest.raises(md.FormatError, match=r"md\.open\(path, schema="):
        md.open("x.bin")
    with pytest.raises(md.SchemaError, match="cannot alternate"):
        md.open("x.bin", schema=md.Schema({"x": "float32", "y": "float32"}, 60))


def test_torch_is_never_handed_unaligned_memory():
    Path("x.bin").write_bytes(b"abc" + X.tobytes())
    schema = {"x": {"dtype": "float32", "shape": [4, 6], "file": "x.bin", "offset": 3}}
    store = md.open("x.bin", schema=schema)
    assert isinstance(store["x"], md.Leaf)
    assert torch.equal(store["x"][[4, 0]], torch.from_numpy(X[[4, 0]]))
    assert store["x"][1].sum() == X[1].sum()
    assert np.array_equal(md.open("x.bin", schema=schema, backend="numpy")["x"], X)


@pytest.mark.parametrize("io", ["mmap", "pread"])
@pytest.mark.parametrize("backend", ["torch", "numpy"])
def test_a_npy_file_is_written_in_place(backend, io):
    np.save("a.npy", X)
    os.utime("a.npy", (0, 0))  # so that a write changes its time
    expected = X.copy()
    with md.open("a.npy", "r+", backend=backend, io=io) as store:
        store[[3, 1]] = {"data": X[:2]}
        store["data"][0] += 1
        pickle.loads(pickle.dumps(store))[4] = {"data": 7}
        md.concat(["a.npy"], "r+")[2] = {"data": 8}
        expected[[3, 1]], expected[0], expected[4], expected[2] = X[:2], X[0] + 1, 7, 8
        assert_holds(store, {"data": expected})
        with pytest.raises(PermissionError, match="own format"):
            store.append({"data": X[0]})
    assert np.array_equal(np.load("a.npy"), expected)


@pytest.mark.parametrize("source", [lambda store: store[:-1], lambda store: {"data": store["data"][:-1]}])
def test_a_large_write_may_come_from_the_file_itself(source, monkeypatch):
    for module in ("engine.plan", "engine.large_write", "batch.dense_value"):
        monkeypatch.setattr(f"memmapdict.{module}.BLOCK_BYTES", 64)
    np.save("a.npy", np.arange(100))
    store = md.open("a.npy", "r+")
    store[1:] = source(store)
    assert np.array_equal(np.load("a.npy")[1:], np.arange(99))


@pytest.mark.parametrize("options", [{}, {"schema": {"data": "int64"}}])
def test_files_side_by_side_are_not_taken_for_one(options):
    for name in "ab":
        np.save(name, np.zeros(2, np.int64))
    md.concat([md.open(f"{name}.npy", "r+", **options) for name in "ab"])[[0, 2, 1, 3]] = {"data": [1, 3, 2, 4]}
    assert (np.load("a.npy").tolist(), np.load("b.npy").tolist()) == ([1, 2], [3, 4])


def test_records_and_folders_are_written_in_place():
    os.mkdir("data")
    np.save("data/r.npy", np.zeros(3, np.dtype([("a", "u1"), ("b", "f4", (2,))], align=True)))
    np.save("data/n.npy", np.zeros(3))
    with pytest.raises(PermissionError, match=r'mode="r\+"'):
        md.open("data")[0] = 1
    md.open("data", "r+")[[2, 0]] = {"n": [1, 2], "r": {"a": [3, 4], "b": [[5, 6], [7, 8]]}}
    records = np.load("data/r.npy")
    assert (records["a"].tolist(), records["b"].tolist()) == ([4, 0, 3], [[7, 8], [0, 0], [5, 6]])
    assert np.load("data/n.npy").tolist() == [2, 0, 1]


def test_a_write_to_a_file_that_was_saved_over_raises():
    np.save("a.npy", X)
    store = md.open("a.npy", "r+")
    np.save("a.npy", X[:1])
    with pytest.raises(md.FormatError, match="was changed"):
        store[[0]] = {"data": 1}
    assert np.array_equal(np.load("a.npy"), X[:1])


def test_writes_to_a_file_that_was_replaced_are_not_lost_in_silence():
    np.save("a.npy", X)
    store = md.open("a.npy", "r+")
    store[0] = 1
    np.save("b.npy", X)
    os.replace("b.npy", "a.npy")
    with pytest.raises(md.FormatError, match="was replaced"):
        store.close()


def test_a_leaf_is_not_written_behind_the_back_of_its_store():
    md.save("a", {"x": X}).seal()
    with pytest.raises(PermissionError, match="is a leaf of the store"):
        md.open("a/x.npy", "r+")


def test_arrays_that_follow_the_first_are_named():
    os.mkdir("data")
    with open("data/a.npy", "wb") as file:
        for part in np.split(np.arange(12), 3):
            np.save(file, part)
    for source, options in (("data/a.npy", {}), ("data", {}), ("data/a.npy", {"schema": {"a": "int64"}})):
        with pytest.warns(UserWarning, match="more arrays follow.*np.load on one open file"):
            assert len(md.open(source, **options)) == 4
    for command in (["check", "data/a.npy"], ["convert", "data/a.npy", "a"]):
        assert "more arrays follow" in run(*command).err
    with open("data/a.npy", "rb") as file:
        assert md.save("b", np.concatenate([np.load(file) for _ in range(3)]))["data"].tolist() == list(range(12))


def test_the_first_bytes_tell_whether_a_described_file_has_a_header():
    os.mkdir("data")
    np.memmap("data/features.npy", X.dtype, "w+", shape=X.shape)[:] = X
    schema = {"features": "float32[4, 6]"}
    for source in ("data/features.npy", "data"):
        with pytest.raises(md.FormatError, match=r"raw bytes.*schema="):
            md.open(source)
        assert_holds(pickle.loads(pickle.dumps(md.open(source, schema=schema))), {"features": X})
    np.save("a.npy", X)
    data = Path("a.npy").read_bytes()
    Path("a.bin").write_bytes(data)
    assert_holds(md.open("a.bin", schema=schema), {"features": X})
    Path("a.npy").write_bytes(b"\0" + data[1:])
    with pytest.raises(md.FormatError, match="does not start as"):
        md.open("a.npy", schema={"features": "float32"})
