import os
import warnings
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import tensordict
from support.formats import assert_holds

import memmapdict as md

X = np.arange(120, dtype=np.float32).reshape(3, 5, 8)
DATA = {"flag": X[:, :, 0] > 9, "x": X, "next": {"a b": X.astype(np.int64), "empty": X[:, :, :0]}, "none": {}}
ATTRS = {"by": "me", "epoch": 3, "sizes": {"a": [1, None]}, "memmapdict": "taken"}
PATHS = ["out", "out.tdz", "out.safetensors", "out.npz", "out.h5"]


def flat(separator):
    return {"flag": DATA["flag"], "x": X} | {f"next{separator}{name}": leaf for name, leaf in DATA["next"].items()}


@pytest.mark.parametrize("path", PATHS)
def test_each_library_reads_the_export_and_converting_it_gives_the_store_again(path, small_blocks):
    store = md.save("a", DATA, batch_size=[3, 5], attrs=ATTRS)
    md.export(store, path)
    if path.endswith(".safetensors"):
        assert_holds(safetensors.numpy.load_file(path), flat("."))
        with safetensors.safe_open(path, "np") as file:
            assert file.metadata()["by"] == "me"
    elif path.endswith(".npz"):
        with np.load(path) as file:
            assert_holds(dict(file), flat("/"))
    elif path.endswith(".h5"):
        with h5py.File(path) as file:
            assert_holds(store, file)
            assert file.attrs["epoch"] == 3
    else:
        assert tensordict.load_memmap(path).batch_size == (3, 5)
        assert_holds(tensordict.load_memmap(path), DATA)
        assert md.open(path).as_tensordict()["x"].data_ptr() % 64 == 0
    back = md.convert(path, "back")
    assert back.schema == store.schema
    assert_holds(back, DATA)
    assert sorted(os.listdir()) == ["a", "back", path]


@pytest.mark.parametrize("path", PATHS)
def test_views_joins_and_other_files_export(path, small_blocks):
    np.save("f.npy", X.T)
    store = md.save("a", X)
    for source, expected in (("f.npy", X.T), (md.concat([store, store[::-1]]), np.concatenate([X, X[::-1]]))):
        md.export(source, path, overwrite=True)
        assert_holds(md.convert(path, "back", overwrite=True), {"data": expected})


@pytest.mark.parametrize("path", ["out", "out.npz", "out.h5"])
@pytest.mark.parametrize("texts", ["é", ["a", "", 'é"\n' * 40], [["a", "b", "c"], ["d", "", "f"]]])
def test_text(path, texts):
    md.export(md.save("a", {"text": texts}, np.shape(texts)), path)
    if path == "out":
        assert tensordict.load_memmap(path)["text"] == texts
    elif path == "out.npz":
        with np.load(path) as file:
            assert file["text"].tolist() == texts
    else:
        with h5py.File(path) as file:
            assert np.array(file["text"].asstr()[()]).tolist() == texts
    assert_holds(md.convert(path, "back", backend="numpy"), {"text": texts})


@pytest.mark.parametrize("sizes", [(2, 0, 3), (2, 2)])
def test_rows_of_varying_size(sizes):
    rows = [X[0, 0, :size] for size in sizes]
    store = md.create("a", {"rows": "float32[null]", "boxes": "float32[2, null]", "jpeg": "bytes"}, len(rows))
    boxes, jpegs = [np.stack([row, row]) for row in rows], [b"\0\xff"] * len(rows)
    store[:] = {"rows": rows, "boxes": boxes, "jpeg": jpegs}
    md.export(store.exclude("jpeg"), "out")
    with warnings.catch_warnings(action="ignore"):
        assert_holds(tensordict.load_memmap("out"), {"rows": rows, "boxes": boxes})
    assert md.open("out").schema == store.exclude("jpeg").schema
    md.export(store.exclude("boxes"), "out.h5")
    with h5py.File("out.h5") as file:
        assert_holds({"rows": list(file["rows"])}, {"rows": rows})
        assert [bytes(row) for row in file["jpeg"]] == jpegs


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("out", ["'jpeg'", "'shape'"]),
        ("out.safetensors", ["'jpeg'", "'boxes'", "'z'", "'a.b'"]),
        ("out.npz", ["'half'", "'boxes'", "'a/b'"]),
        ("out.h5", ["'half'", "'boxes'", "'a/b'"]),
    ],
)
def test_what_a_format_cannot_hold_is_named(path, named):
    data = {"a": {"b": X}, "a.b": X, "a/b": X, "shape": X, "half": X.astype(ml_dtypes.bfloat16), "z": X.astype(complex)}
    md.save("a", data | {"jpeg": [b"a"] * 3, "boxes": [X[0], X[0, :1], X[0]]})
    with pytest.raises(md.SchemaError) as caught:
        md.export("a", path)
    assert [name for name in named if name not in str(caught.value)] == []
    assert os.listdir() == ["a"]


@pytest.mark.parametrize("path", ["out.npz", "out.h5"])
def test_text_that_would_change_is_refused_and_the_old_file_stays(path):
    Path(path).write_text("old")
    with pytest.raises(md.SchemaError, match="'text'"):
        md.export(md.save("a", {"text": ["a\0"]}), path, overwrite=True)
    assert (sorted(os.listdir()), Path(path).read_text()) == (["a", path], "old")


def test_only_a_like_thing_is_replaced():
    store = md.save("a", X)
    md.export(store, "out")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        md.export(store, "out")
    Path("out/thesis.tex").touch()
    for path, name in (("out", None), ("a", None), ("out", "npz"), ("out/thesis.tex", "tensordict")):
        with pytest.raises(FileExistsError, match="left alone"):
            md.export(store, path, format=name, overwrite=True)


def test_the_format_must_be_clear():
    store = md.save("a", X)
    for path, name in (("out.pt", None), ("out.csv", None), ("out", "csv"), ("out.zip", "zarr"), ("out.npz", "hdf5")):
        with pytest.raises(ValueError, match=r"format|folder"):
            md.export(store, path, format=name)
    md.export(store, "out.bin", format="safetensors")
    assert_holds(md.open("out.bin"), {"data": X})


def test_a_note_that_no_longer_fits_is_not_believed():
    md.export(md.save("a", X, batch_size=[3, 5]), "out.h5")
    with h5py.File("out.h5", "r+") as file:
        file["more"] = X[:, 0]
    assert md.convert("out.h5", "back").batch_size == (3,)


def test_attrs_too_long_for_the_comment_of_a_zip():
    md.export(md.save("a", X, attrs={"log": "x" * 70000}), "out.npz")
    assert md.convert("out.npz", "back").attrs == {"log": "x" * 70000}
