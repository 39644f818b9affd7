import argparse
import collections
import datetime
import enum
import os
import pathlib
import pickle
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest
import torch
from support.cli import output
from support.formats import WATCH_MEMORY, assert_holds, rezip, sparse_pt
from tensordict import TensorDict, lazy_stack

import memmapdict as md
from memmapdict.schema.dtypes import EXTENDED, PLAIN

X = torch.arange(48.0).view(4, 3, 4)


def views():
    return {
        "whole": X,
        "turned": X.permute(2, 1, 0),
        "stepped": X[:, 1:, ::2],
        "column": X[:, 2, 3],
        "expanded": X[1, 1].expand(4, 4),
        "group": {"weight": torch.nn.Parameter(X * 2), "empty": torch.zeros(4, 0)},
    }


@pytest.mark.parametrize("backend", ["torch", "numpy"])
@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_strided_and_shared_storages_are_mapped(backend, io):
    torch.save(views(), "a.pt")
    store, loaded = md.open("a.pt", backend=backend, io=io), torch.load("a.pt")
    assert store.batch_size == (4,)
    assert_holds(store, loaded)
    assert_holds(store[[3, 0, 3]], TensorDict(loaded, [4])[[3, 0, 3]])
    for key in ("whole", "turned", "stepped", "expanded"):
        assert_holds({key: pickle.loads(pickle.dumps(store[1:][key]))}, {key: loaded[key][1:]})


def test_every_dtype():
    torch.save({name: torch.arange(1, 5).to(getattr(torch, name)) for name in (*PLAIN, *EXTENDED)}, "a.pt")
    assert_holds(md.open("a.pt"), torch.load("a.pt"))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_checkpoint_has_its_plain_values_in_attrs(protocol):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    plain = {"epoch": 3, "name": "é", "best": np.float32(0.5), "args": argparse.Namespace(out=pathlib.Path("/a/b"))}
    plain |= {"as": [torch.float16, torch.device("cuda", 1), torch.Size([2]), None], "count": collections.Counter("aa")}
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": np.arange(5, dtype=">i2")}
    torch.save(saved | plain, "a.pt", pickle_protocol=protocol)
    store = md.open("a.pt")
    assert store.batch_size == ()
    assert_holds(store["model"], model.state_dict())
    assert torch.equal(store["optimizer", "state", "0", "momentum_buffer"], torch.ones(3, 2))
    assert store["rng"].tolist() == [0, 1, 2, 3, 4]
    assert store.attrs == {
        "optimizer": {"param_groups": optimizer.state_dict()["param_groups"]},
        "epoch": 3,
        "name": "é",
        "best": 0.5,
        "args": {"out": "/a/b"},
        "as": ["torch.float16", "cuda:1", [2], None],
        "count": {"a": 2},
    }


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_a_list_with_an_item_for_each_row_is_a_leaf_as_in_save(io):
    data = {"x": X, "label": [3, 1, 4, 1], "file": ["a", "", "é", "d"], "boxes": [[1.0], [], [2.0, 3.0], []]}
    data |= {"jpeg": [b"\xff\0", b"", b"a", b"b"], "nothing": {}}
    torch.save(data | {"classes": ["cat", "dog"]}, "a.pt")
    store, saved = md.open("a.pt", backend="numpy", io=io), md.save("saved", data, backend="numpy")
    assert store.schema.fields == saved.schema.fields
    assert_holds(store[[2, 0]], saved[[2, 0]])
    assert store.attrs == {"classes": ["cat", "dog"]}


def test_lists_of_tensors_are_groups_and_a_lone_tensor_is_data():
    torch.save((X, [X[0], X[1]]), "a.pt")
    assert_holds(md.open("a.pt"), {"0": X, "1": {"0": X[0], "1": X[1]}})
    assert_holds(md.open("a.pt")["1"].stack_keys(""), {"data": X[:2]})
    torch.save(X, "b.pt")
    assert_holds(md.open("b.pt"), {"data": X})


def test_a_tensordict_keeps_its_batch_size():
    torch.save(TensorDict(x=X, inner={"y": X[..., 0]}, name="n", batch_size=[4, 3]), "a.pt")
    store = md.open("a.pt", backend="numpy")
    assert store.batch_size == (4, 3)
    assert_holds(store, {"x": X, "inner": {"y": X[..., 0]}, "name": [["n"] * 3] * 4})
    torch.save(TensorDict(x=X, batch_size=[4, 3]).transpose(0, 1), "b.pt")
    with pytest.raises(md.FormatError, match="memmapdict convert"):
        md.open("b.pt")
    assert_holds(md.convert("b.pt", "b"), {"x": X.transpose(0, 1)})


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_are_variable_leaves(layout, small_blocks):
    rows = [X[0], X[1, :0], X[2, :2], X[3]]
    with warnings.catch_warnings(action="ignore"):
        torch.save({"boxes": torch.nested.nested_tensor(rows, layout=layout)}, "a.pt")
    assert_holds(md.open("a.pt"), {"boxes": rows})
    assert torch.equal(pickle.loads(pickle.dumps(md.open("a.pt")["boxes"][2])), rows[2])
    assert_holds(md.convert("a.pt", "a"), {"boxes": rows})


def test_a_storage_that_was_saved_on_a_gpu():
    torch.save(X, "a.pt")
    rezip("a.pt", lambda _, data: data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load("a.pt", map_location={"cuda:0": "cuda:4095"})
    assert_holds(md.open("a.pt"), {"data": torch.load("a.pt", map_location="cpu")})


def deflated(path):
    torch.save(views(), path)
    rezip(path, method=zipfile.ZIP_DEFLATED)


def big_endian(path):
    torch.save({"x": X.bfloat16(), "y": X.short().transpose(1, 2)}, path)
    rezip(path, lambda name, data: b"big" if name.endswith("byteorder") else data)
    rezip(path, lambda name, data: np.frombuffer(data, "u2").byteswap().tobytes() if "/data/" in name else data)


@pytest.mark.parametrize(
    ("write", "why"),
    [
        (lambda path: torch.save(views(), path, _use_new_zipfile_serialization=False), "before 1.6"),
        (deflated, "compressed"),
        (big_endian, "big-endian"),
        (lambda path: torch.save({"c": (X * 1j).conj(), "n": (X * 1j).conj().imag}, path), "conj.*neg"),
    ],
)
def test_what_cannot_be_mapped_says_why_and_converts(write, why, small_blocks):
    write("a.pt")
    with pytest.raises(md.FormatError, match=f"{why}.*memmapdict convert"):
        md.open("a.pt")
    assert_holds(md.convert("a.pt", "a"), torch.load("a.pt", weights_only=False))


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("zipped", [True, False])
def test_nothing_is_unpickled_and_what_cannot_be_stored_is_named(zipped):
    odd = {"code": Hostile(), "sparse": X.to_sparse(), "objects": np.array([None]), "model": torch.nn.Linear(1, 1)}
    torch.save({"x": X, "odd": odd}, "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(md.FormatError, match=r"'code'.*mkdir.*'sparse'.*'objects'.*'model'.*Linear"):
        md.convert("a.pt", "a")
    with pytest.raises(md.FormatError, match="memmapdict convert"):
        md.open("a.pt")
    assert os.listdir() == ["a.pt"]
    assert_holds(md.convert("a.pt", "a", keys=["x"]), {"x": X})


def test_keys_that_collide_and_data_without_end_are_refused():
    torch.save({1: X, "1": X}, "a.pt")
    with pytest.raises(md.FormatError, match="two entries have the key '1'"):
        md.open("a.pt")
    loop, bomb = [X], [1]
    loop.append(loop)
    for _ in range(28):
        bomb = [bomb, bomb]
    for data, cause in ((loop, "contains itself"), (bomb, "repeats its own parts")):
        torch.save(data, "a.pt")
        with pytest.raises(md.FormatError, match=cause):
            md.open("a.pt")


@pytest.mark.parametrize("change", [lambda data: data[:-4], lambda data: None])
def test_a_short_or_missing_storage(change):
    torch.save(X, "a.pt")
    rezip("a.pt", lambda name, data: change(data) if "/data/" in name else data)
    with pytest.raises(md.FormatError, match=r"too few|missing"):
        md.open("a.pt")


def test_a_tensor_that_reaches_past_its_storage():
    torch.save(torch.zeros(7), "a.pt")
    rezip("a.pt", lambda _, data: data.replace(b"K\x07\x85", b"K\x08\x85"))
    with pytest.raises(md.FormatError, match="needs 32 bytes, and there are 28"):
        md.open("a.pt")


def test_three_rows_of_a_terabyte_in_little_memory_and_without_torch():
    rows = {number: np.full((128, 768), number, np.float32) for number in (1, 55555, 2673)}
    sparse_pt("huge.pt", (3_000_000, 128, 768), rows)
    code = f"""
import sys, memmapdict as md
{WATCH_MEMORY}
batch = md.open("huge.pt", backend="numpy")[[1, 55555, 2673]]["data"]
print(batch.shape, batch.min((1, 2)).tolist(), batch.max((1, 2)).tolist(), peak() < 100e6, "torch" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output == f"(3, 128, 768) {[1.0, 55555.0, 2673.0]} {[1.0, 55555.0, 2673.0]} True False\n"
    store, wanted = md.open("huge.pt"), torch.from_numpy(np.stack(list(rows.values())))
    assert torch.equal(store[list(rows)]["data"], wanted)
    assert torch.equal(store["data"][list(rows)], wanted)
    os.remove("huge.pt")


def test_a_checkpoint_may_note_the_version_of_torch():
    torch.save({"x": X, "torch": torch.__version__}, "a.pt")
    assert md.open("a.pt").attrs == {"torch": str(torch.__version__)}


def test_a_pickled_model_has_no_other_keys_to_choose():
    torch.save(torch.nn.Linear(2, 2), "a.pt")
    for attempt in (md.open, lambda path: md.convert(path, "b")):
        with pytest.raises(md.FormatError, match=r"never loaded\. Load it yourself.*state_dict"):
            attempt("a.pt")


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("key", [None, "eps"])
def test_a_lazy_stack_is_converted(dim, key):
    stack = lazy_stack([TensorDict(x=X + n, inner={"y": X[..., 0] * n}, batch_size=[4]) for n in range(4)], dim)
    torch.save(TensorDict({key: stack}, batch_size=[4]) if key else stack, "a.pt")
    with pytest.raises(md.FormatError, match="members of a lazy stack"):
        md.open("a.pt")
    store = md.convert("a.pt", "a")
    assert_holds(store[key] if key else store, {"x": stack["x"], "inner": {"y": stack["inner", "y"]}})


def test_a_saved_batch_of_ours_comes_back():
    data = {"text": ["a", "né"], "image": [torch.ones(1, 2), torch.ones(3, 1)], "n": torch.arange(2)}
    batch = md.save("store", data).read()
    torch.save(batch.exclude("image"), "a.pt")
    assert md.open("a.pt")["text"].tolist() == ["a", "né"]
    torch.save(batch, "b.pt")
    assert_holds(md.convert("b.pt", "b"), data)


def test_a_saved_memmap_is_named_as_a_path():
    torch.save(TensorDict(x=X, batch_size=[4]).memmap("folder"), "a.pt")
    with pytest.raises(md.FormatError, match="'x' is only the path of a file"):
        md.open("a.pt")


def test_verify_compares_the_archives_own_checksums():
    torch.save({"x": X}, "a.pt")
    md.verify("a.pt")
    data = bytearray(pathlib.Path("a.pt").read_bytes())
    data[data.index(X.numpy().tobytes()) + 9] ^= 1
    pathlib.Path("a.pt").write_bytes(data)
    with pytest.raises(md.FormatError, match="data/0' does not match its checksum"):
        md.verify("a.pt")


@pytest.mark.parametrize("save", [torch.save, TensorDict.memmap, lambda data, path: data.consolidate(path)])
def test_a_list_that_all_rows_share_is_not_dealt_out_among_them(save):
    save(TensorDict(x=X, batch_size=[4]).set_non_tensor("classes", list("abcd")), "saved")
    store = md.open("saved")
    assert list(store.keys()) == ["x"] and store.attrs == {"classes": list("abcd")}


class Mode(enum.Enum):
    FAST = 1


@pytest.mark.parametrize("odd", [Mode.FAST, Hostile(), datetime.datetime(2020, 1, 1), len, {Mode.FAST: 1}])
def test_an_odd_setting_is_named_and_the_tensors_open(odd):
    torch.save({"x": X, "args": argparse.Namespace(mode=odd, rate=0.5)}, "a.pt")
    for read in (md.open, lambda path: md.convert(path, "a")):
        with pytest.warns(UserWarning, match=r"\('args', 'mode'\) (is a pickled|has keys)"):
            store = read("a.pt")
        assert_holds(pickle.loads(pickle.dumps(store))["x"], X)
        assert store.attrs == {"args": {"rate": 0.5}}
    assert not os.path.exists("made")


@pytest.mark.parametrize("data", [X, np.ma.ones(1), bytes(100)])
def test_an_odd_object_with_data_in_it_is_not_left_out(data):
    torch.save({"x": X, "odd": collections.UserList([data])}, "a.pt")
    with pytest.raises(md.FormatError, match="'odd' is a pickled"):
        md.open("a.pt")


@pytest.mark.parametrize("keys", [["model"], ["model", "epoch"], ["optimizer", "label"]])
def test_keys_choose_from_a_handle_as_from_the_path(keys):
    optimizer = {"state": {"m": X[0]}, "param_groups": [{"lr": 0.1}]}
    torch.save({"model": {"w": X, "name": "m"}, "optimizer": optimizer, "epoch": 3, "label": [1, 2, 3]}, "a.pt")
    by_path, by_handle = md.convert("a.pt", "a", keys=keys), md.convert(md.open("a.pt"), "b", keys=keys)
    assert by_handle.schema == by_path.schema and by_handle.attrs == by_path.attrs
    assert {*by_handle.keys(), *by_handle.attrs} == set(keys)


def test_keys_choose_from_a_view_and_from_a_join():
    torch.save({"x": X, "classes": ["a", "b"], "epoch": 3}, "a.pt")
    for source in (md.open("a.pt")[:2], md.concat(["a.pt", "a.pt"])):
        assert md.convert(source, "a", keys=["x", "classes"], overwrite=True).attrs == {"classes": ["a", "b"]}
    output("merge", "a.pt", "a.pt", "-o", "b", "-k", "x")
    output("export", "a.pt", "c.tdz", "--stack", "-k", "x")
    assert md.open("b").attrs == md.open("c.tdz").attrs == {}


@pytest.mark.parametrize("stamps", [[2**53 + 1, float("nan")], [[0.5], [-(2**53) - 1]], [2**64, 1]])
def test_a_list_never_rounds_an_int(stamps):
    torch.save({"x": X[:2], "stamp": stamps}, "a")
    with pytest.warns(UserWarning, match="'stamp' is in attrs, since it cannot be represented"):
        assert repr(md.open("a").attrs["stamp"]) == repr(stamps)
