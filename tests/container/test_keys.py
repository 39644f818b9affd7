"""Keys, shapes, views, and making and closing stores."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import container as c
from tensordict import TensorDict

import memmapdict as md


def test_awkward_keys_reopen_distinct(tmp_path):
    keys = ["a/b", ("a", "b"), "a.b", "..", ("...", ".."), "shape", "dtype", "fields", "state", "Obs", "obs", "naïve"]
    keys += ["CON", "schema.yaml"]
    md.save(tmp_path / "in" / "s", {key: np.full(2, number) for number, key in enumerate(keys)}).close()
    store = md.open(tmp_path / "in" / "s")
    assert [store[key][0].item() for key in keys] == list(range(len(keys)))
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "in")) == (["in"], ["s"])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), ()])
def test_empty_and_scalar_leaves_survive(tmp_path, backend, shape):
    md.save(tmp_path / "s", {"x": torch.ones(shape, dtype=torch.int16)}).close()
    c.assert_leaf(md.open(tmp_path / "s", backend=backend)["x"], np.ones(shape, "int16"))


@pytest.mark.parametrize("index", [[0], np.array([0]), torch.tensor([0])])
def test_one_index_keeps_its_dim(tmp_path, index):
    store = md.save(tmp_path / "s", torch.zeros(3, 2, 1))
    assert store[index]["data"].shape == store["data"][index].shape == (1, 2, 1)


def test_views_write_through(store, tmp_path):
    store[0]["x"] = 1
    store[1:3]["x"][:] = 2
    store[torch.tensor(3)]["x"] = 3
    store["g"][4]["u"].add_(4)
    other = md.save(tmp_path / "other", store)
    md.stack([store, other])["x"][1, 5] = 5
    assert np.load(store.path / "x.npy")[:, 0].tolist() == [1, 2, 2, 3, 12, 15]
    assert np.load(store.path / "g/u.npy")[4] == 4
    assert np.load(other.path / "x.npy")[5].tolist() == [5, 5, 5]


def test_index_arrays_give_copies(store):
    store[[0, 1]]["n"].zero_()
    store.read(slice(2))["n"].zero_()
    index = np.array([1, 2])
    subset = store.subset(index)
    index[:] = 0
    assert subset["n"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "index", [6, -7, [0, 6], np.array([2**63], "uint64"), [2**70], (0, 0), 1.0, [0.5], np.ones(5, bool), ["x"], {}]
)
def test_bad_indices(store, index):
    with pytest.raises(IndexError):
        store[index]


def test_a_view_costs_the_same_at_any_size(tmp_path):
    store = md.create(tmp_path / "s", {"x": "uint8"}, [10**6, 10**6], sparse=True)
    view = store[::-3, 5:].flatten()[7::2]
    assert len(view) == (333_334 * 999_995 - 6) // 2
    view[[-1]] = {"x": 9}
    assert store["x"][0, -1] == 9


def test_the_mapping_methods(store):
    assert list(store.keys()) == ["x", "n", "g"]
    assert list(store.keys(True)) == ["x", "n", "g", ("g", "u")]
    assert list(store.keys(leaves_only=True)) == ["x", "n"]
    assert [key for key, _ in store.items(True, True)] == ["x", "n", ("g", "u")]
    assert [type(value) for value in store.select("g").values()] == [md.MemmapDict]
    assert ("g", "u") in store and "g.u" not in store and 0 not in store and "x" not in store.exclude("x")
    assert store.get("y", 7) == 7
    assert [row["n"].item() for row in store] == list(range(6))
    assert (store.shape, store.nbytes, store[:2]["g"].nbytes) == ((6,), 126, 2)
    assert [len(block) for block in store.blocks(4)] == [4, 2]
    assert store.to_dict()["g"]["u"].data_ptr() == store["g", "u"].data_ptr()
    with pytest.raises(KeyError, match=r"Did you mean \('g', 'u'\)"):
        store["g", "uu"]


def test_as_tensordict_is_locked_and_on_the_files(store, mixed):
    batch = store.as_tensordict()
    batch[1:3] = store[[4, 5]]
    assert batch.is_locked and store["n"].tolist() == [0, 4, 5, 3, 4, 5]
    for lazy in (store[::-1], mixed):
        with pytest.raises(TypeError, match="not one tensor"):
            lazy.as_tensordict()


def test_changing_a_key_touches_no_other_file(store):
    before = os.stat(store.path / "x.npy")
    store["g", "new"] = torch.ones(6, 2)
    store.rename_key_("g", "h")
    del store["n"]
    after = os.stat(store.path / "x.npy")
    assert (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)
    assert list(md.open(store.path).keys(True, True)) == ["x", ("h", "u"), ("h", "new")]


def test_only_a_whole_store_changes_its_keys_or_length(store):
    for part in (store[:3], store.select("n"), md.concat([store, store]), store.flatten()):
        with pytest.raises(KeyError, match=r"no key 'm'.*whole store"):
            part["m"] = 0
        with pytest.raises(TypeError, match="whole store"):
            del part["n"]
        with pytest.raises(TypeError, match="whole store"):
            part.append(store[0])


def test_views_do_not_misread_a_key_that_changed(store):
    group, lazy, joined = store["g"], store[::-1]["n"], md.concat([store, store])
    del store["n"], store["g"]
    for stale in (lambda: group[[0]], lambda: lazy[[0]], lambda: joined[[0]]):
        with pytest.raises(KeyError, match="removed or renamed"):
            stale()
    store["n"] = np.ones(6, "float64")
    for stale in (lambda: lazy[[0]], lambda: lazy[0], lambda: joined[[0]]):
        with pytest.raises(md.SchemaError, match=r"was int64 .* is float64"):
            stale()


@pytest.mark.parametrize(
    ("data", "batch_size"),
    [
        ({"a": np.zeros((3, 2)), "b": [1, 2, 3]}, (3,)),
        ({"a": np.zeros(3), "b": np.zeros(2)}, ()),
        ({"a": np.zeros(3), "name": "text"}, ()),
        (TensorDict(a=torch.zeros(3, 2), batch_size=[3, 2]), (3, 2)),
        (TensorDict(a=torch.zeros(3, 2)), ()),
        ({}, ()),
    ],
)
def test_the_batch_size_that_save_takes(tmp_path, data, batch_size):
    assert md.save(tmp_path / "s", data, sync=False).batch_size == batch_size


@pytest.mark.parametrize("short", [["a", "b"], [[1], [2, 3]], [np.zeros(1), np.zeros(2)]])
def test_save_names_lists_whose_lengths_disagree(tmp_path, short):
    with pytest.raises(md.SchemaError, match=r"'n' has \[3\] and 'short' has \[2\]"):
        md.save(tmp_path / "s", {"n": [1, 2, 3], "short": short})
    assert os.listdir(tmp_path) == []


def test_overwrite_replaces_only_a_store(store, tmp_path):
    with pytest.raises(FileExistsError):
        md.create(store.path, {"x": "uint8"})
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat").write_text("precious")
    with pytest.raises(FileExistsError):
        md.save(tmp_path / "photos", store, overwrite=True)
    assert os.listdir(tmp_path / "photos") == ["cat"]


def test_saving_part_of_a_store_over_it(store):
    md.save(store.path, store[2:], overwrite=True)
    assert md.open(store.path)["n"].tolist() == [2, 3, 4, 5]
    assert store["n"].tolist() == store[np.arange(6)]["n"].tolist() == list(range(6))
    for change in (lambda: store.set_("n", 0), lambda: store.append(store[0]), store.refresh):
        with pytest.raises(md.FormatError, match="replaced"):
            change()


def test_a_member_that_was_replaced_before_it_was_touched(store):
    joined = md.concat([store.path])
    md.save(store.path, store[::-1], overwrite=True)
    with pytest.raises(md.FormatError, match="replaced"):
        joined[[0]]


def test_leaves_and_views_outlive_close_and_growth(tmp_path, backend):
    with md.save(tmp_path / "s", {"x": np.arange(3)}, backend=backend) as store:
        leaf, view = store["x"], store[1:]
        store.extend({"x": np.arange(100_000)})
        leaf[1] = 7
        store.release()
    assert (leaf.tolist(), view["x"].tolist()) == ([0, 7, 2], [7, 2])
    assert "closed" in repr(store)
    with pytest.raises(ValueError, match="closed"):
        store["x"]


def test_repr_shows_the_tree_and_keeps_text_as_text(tmp_path):
    store = md.create(tmp_path / "<i>", {"<script>": {"\x1b[2J": "float32[256]", "a&b": "str"}}, 4)
    assert repr(store).splitlines()[1:] == [
        "  <script>/",
        "    '\\x1b[2J'  float32[4, 256]  4.0 KiB",
        "    a&b        str[4]            varies",
    ]
    assert "4.0 KiB besides variable leaves" in repr(store)
    assert "batch_size=[4], size varies," in repr(store.select(("<script>", "a&b")))
    page = store._repr_html_()
    assert "&lt;script&gt;" in page and "a&amp;b" in page
    assert "<script>" not in page and "<i>" not in page and "\x1b" not in page
    assert page.count("<details") == page.count("</details>")


def test_repr_is_short_and_maps_no_leaf(tmp_path):
    md.create(tmp_path / "s0", {f"k{number}": "uint8" for number in range(70)}, 1).close()
    joined = md.concat(tmp_path / "s")
    assert repr(joined).endswith("... 10 more")
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()


def test_the_numpy_backend_never_loads_torch(tmp_path):
    program = """
import pickle, sys, numpy as np, memmapdict as md
s = md.create("s0", {"x": "bfloat16[2]", "t": "str", "v": "int32[null]"}, backend="numpy")
s.extend({"x": np.ones((2, 2)), "t": ["a", "b"], "v": [[1], [2, 3]]})
s[[1]] = s[0]
j = pickle.loads(pickle.dumps(md.concat([s, md.stack("s", backend="numpy").flatten()])))
j.read(pad=0), j["x"].sum(), j["x"][:, 0], j["v"][0], repr(j), j.to("cpu"), md.save("t", j, backend="numpy").close()
assert j[[3]]["t"] == ["a"]
print({"torch", "tensordict"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")
