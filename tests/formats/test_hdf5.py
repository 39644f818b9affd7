import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from support.formats import assert_holds

import memmapdict as md

X = np.arange(210, dtype=np.float32).reshape(5, 6, 7)


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3, 2), "compression": "gzip"}, {"chunks": (5, 1, 1)}])
def test_datasets_groups_and_attributes(options, small_blocks, monkeypatch):
    monkeypatch.setattr("memmapdict.formats.hdf5._MOST_CHUNKS", 2)
    with h5py.File("a.h5", "w", userblock_size=512) as file:
        file.create_dataset("obs/x", data=X, **options).attrs["unit"] = "m"
        file.create_dataset("big", data=X.astype(">i2"), **options)
        file.create_dataset("unwritten", X.shape, "f2", fillvalue=3, **options)
        file["done"], file["z"], file["link"] = X[:, 0, 0] > 50, X * 1j, h5py.SoftLink("/big")
        file.create_group("none")
        file.attrs.update({"total": 5, "sizes": [1, 2], "by": np.bytes_("me")})
    with pytest.raises(md.FormatError, match="memmapdict convert"):
        md.open("a.h5")
    store = md.convert("a.h5", "a")
    with h5py.File("a.h5") as file:
        assert_holds(store, file)
    assert store.attrs == {"total": 5, "sizes": [1, 2], "by": "me", "/obs/x": {"unit": "m"}}
    assert_holds(md.convert("a.h5", "b", keys=["obs/x"], axis=-1), {"obs": {"x": np.moveaxis(X, -1, 0)}})


def test_text_varying_rows_and_records():
    rows = [np.arange(size, dtype=np.int16) for size in (2, 0, 1, 3, 1)]
    records = np.zeros(5, [("x", "f4", (6, 7)), ("in", [("id", "i8"), ("tag", "S2")])])
    records["x"], records["in"]["id"], records["in"]["tag"] = X, range(5), list("abcde")
    with h5py.File("a.h5", "w") as file:
        file["name"], file["records"], file["env"] = list("aébcd"), records, "hopper"
        file["raw"] = np.array([b"\xff"] * 5)
        file.create_dataset("rows", data=np.array(rows, object), dtype=h5py.vlen_dtype(np.int16))
        file.create_dataset("pairs", (5,), np.dtype("2f4"))[...] = X[:, 0, :2]
        file["nothing"] = h5py.Empty("f4")
    store = md.convert("a.h5", "a")
    inner = {"x": X, "in": {"id": np.arange(5), "tag": list("abcde")}}
    expected = {"name": list("aébcd"), "records": inner, "rows": rows, "pairs": X[:, 0, :2], "raw": [b"\xff"] * 5}
    assert_holds(store, expected)
    assert store.attrs == {"env": "hopper", "nothing": None}


def test_datasets_need_not_share_their_rows():
    with h5py.File("a.h5", "w") as file:
        for at in (10, 2):
            file[f"data/demo_{at}/actions"] = X[: at // 2]
        file["scale"] = 2.0
    store = md.convert("a.h5", "a")
    assert (store.batch_size, list(store["data"].keys()), store["scale"]) == ((), ["demo_2", "demo_10"], 2)
    assert md.convert("a.h5", "b", keys="data/demo_10").batch_size == (5,)
    with pytest.raises(md.SchemaError, match=r"'demo_2', 'actions'\) has 1; .*has 5"):
        md.convert("a.h5", "c", keys="data", axis=0)


def test_what_lies_elsewhere_or_nowhere_is_named():
    X.tofile("raw.bin")
    with h5py.File("other.h5", "w") as file:
        file["x"] = X
    with h5py.File("a.h5", "w") as file:
        file["x"], file["broken"], file["far"] = X, h5py.SoftLink("/no"), h5py.ExternalLink("other.h5", "/")
        file["through"] = h5py.SoftLink("/far/x")
        file.create_dataset("outside", X.shape, "f4", external=[("raw.bin", 0, X.nbytes)])
        file.create_dataset("references", data=[file["x"].ref], dtype=h5py.ref_dtype)
    with pytest.raises(md.FormatError, match=r"'broken'.*'far', 'outside', 'through' lies in another.*'references'"):
        md.convert("a.h5", "a")
    assert_holds(md.convert("a.h5", "a", keys=["x"]), {"x": X})


def test_an_attribute_that_is_left_out_is_named():
    with h5py.File("a.h5", "w") as file:
        file["x"], file.attrs["phase"] = X, 1j
    with pytest.warns(UserWarning, match="'phase'"):
        md.convert("a.h5", "a")


def test_a_group_that_contains_itself():
    with h5py.File("a.h5", "w") as file:
        file["loop"] = file["/"]
    with pytest.raises(md.FormatError, match="contains itself"):
        md.convert("a.h5", "a")


def test_chosen_keys_bring_only_their_own_attributes():
    with h5py.File("a.h5", "w") as file:
        for name in ("scan/x", "scan/y", "patient/name"):
            file[name] = X
        for name in ("/", "scan", "scan/x", "scan/y", "patient", "patient/name"):
            file[name].attrs["of"] = name
    assert list(md.convert("a.h5", "a", keys=["scan"]).attrs) == ["of", "/scan", "/scan/x", "/scan/y"]
    assert list(md.convert("a.h5", "b", keys=["scan/y"]).attrs) == ["of", "/scan", "/scan/y"]


def test_a_group_that_leaves_the_store_without_rows_is_named():
    with h5py.File("d4rl.hdf5", "w") as file:
        file["observations"], file["rewards"], file["infos/qpos"] = X, X[:, 0, 0], X[:, 0]
        file["metadata/algorithm"], file["metadata/policy/fc0/weight"] = "SAC", np.ones((256, 6))
    with pytest.warns(UserWarning, match="because of 'metadata'. To get 5 rows.* 'infos', 'observations', 'rewards'"):
        md.convert("d4rl.hdf5", "a")
    assert len(md.convert("d4rl.hdf5", "b", keys=["infos", "observations", "rewards"])) == 5


def test_a_filter_is_named_and_loaded_from_hdf5plugin():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1000), **hdf5plugin.Zstd())
    code = """
import sys, memmapdict as md
sys.modules["hdf5plugin"] = None
try:
    md.convert("a.h5", "a", backend="numpy")
except md.FormatError as error:
    print(error)
del sys.modules["hdf5plugin"]
md.convert("a.h5", "a", backend="numpy")
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "/x needs the HDF5 filter 32015" in said and "pip install hdf5plugin" in said
    assert_holds(md.open("a"), {"x": np.arange(1000)})
