"""Several files as one store: shards of rows, and checkpoints whose index says which file has each tensor."""

import json
import os
import pickle
import re
import resource
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from support.cli import load, output, run, save
from support.formats import assert_holds

import memmapdict as md

X = np.arange(42, dtype=np.float32).reshape(7, 2, 3)
TEXT = np.array(list("abcdéfg"))
PARTS = {10: slice(3, 7), 2: slice(0, 3), 3: slice(3, 3)}


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array.astype(h5py.string_dtype()) if array.dtype.kind == "U" else array


@pytest.mark.parametrize(("suffix", "write"), [(".npz", np.savez_compressed), (".h5", save_hdf5)])
def test_shards_that_cannot_be_mapped_make_one_store(suffix, write, small_blocks):
    os.mkdir("in")
    for number, rows in PARTS.items():
        write(f"in/part_{number}{suffix}", x=X[rows], text=TEXT[rows])
    whole = {"x": X, "text": TEXT.tolist()}
    for source in ("in/part_", "in/part", f"in/*{suffix}", "in", [f"in/part_{number}{suffix}" for number in (2, 10)]):
        assert_holds(md.convert(source, "a", overwrite=True), whole)
    md.verify("a")
    output("convert", "in", "b")
    output("merge", "in/part_", "-o", "c")
    output("merge", f"in/part_2{suffix}", f"in/part_2{suffix}", "-o", "d", "--stack")
    assert_holds(load("b"), whole)
    assert_holds(load("c"), whole)
    assert_holds(load("d"), {"x": np.stack([X[:3]] * 2), "text": [list("abc")] * 2})


def test_keys_and_the_axis_apply_to_each_shard(small_blocks):
    for number, rows in PARTS.items():
        torch.save({"x": torch.from_numpy(X[rows].T), "gain": torch.ones(9), "step": number}, f"part_{number}.pt")
    store = md.convert("part_", "a", keys=iter(["x"]), axis=-1)
    assert_holds(store, {"x": X.transpose(0, 2, 1)})
    assert store.attrs == {}


def test_stores_and_files_join_and_differing_attrs_are_named():
    save("first", {"x": X[:2], "y": X[:2, 0]}, attrs={"step": 1})
    torch.save({"y": torch.from_numpy(X[2:, 0]), "x": torch.from_numpy(X[2:]), "step": 2}, "second.pt")
    with pytest.warns(RuntimeWarning, match="differ in the attrs 'step'"):
        assert_holds(md.convert(["first", "second.pt"], "a"), {"x": X, "y": X[:, 0]})


@pytest.mark.parametrize(
    ("odd", "message"), [({"x": X.astype(int)}, "int64"), ({"y": X}, "has no leaf"), ({"x": X, "n": 1}, "no rows")]
)
def test_an_odd_shard_is_named(odd, message):
    np.savez("part_1.npz", x=X)
    np.savez("part_2.npz", **odd)
    with pytest.raises(md.SchemaError, match=rf"part_2\.npz.*{message}"):
        md.convert("part_", "a")
    assert not os.path.exists("a")


def test_a_copy_takes_neither_a_namesake_nor_itself():
    save("train_old", {"x": X})
    with pytest.raises(FileNotFoundError, match=r"end it with \*"):
        md.convert("train", "train_2")
    assert_holds(md.convert("train*", "train_2"), {"x": X})
    with pytest.raises(ValueError, match="one of the sources"):
        md.convert("train*", "train_2", overwrite=True)


def test_there_may_be_more_shards_than_descriptors():
    for number in range(40):
        np.savez(f"part_{number}.npz", x=[number])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        assert md.convert("part_", "a")["x"].tolist() == list(range(40))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


WEIGHTS = {f"layer.{number}.weight": torch.full((2 + number, 4), float(number)) for number in range(3)}


def save_checkpoint(safe=True):
    os.mkdir("model")
    save_torch_state_dict(WEIGHTS, "model", max_shard_size=64, safe_serialization=safe)
    return next(Path("model").glob("*.index.json"))


@pytest.mark.parametrize("safe", [True, False])
def test_a_sharded_checkpoint_opens_by_its_folder_or_its_index(safe):
    index = save_checkpoint(safe)
    os.mkdir("blobs")
    for at, path in enumerate(list(Path("model").iterdir())):  # as in Hugging Face's cache
        path.rename(f"blobs/{at}")
        path.symlink_to(f"../blobs/{at}")
    for source in ("model", index):
        assert_holds(pickle.loads(pickle.dumps(md.open(source))), WEIGHTS)
        assert_holds(md.convert(source, "a", overwrite=True), WEIGHTS)
        assert all(name in output("info", source) for name in WEIGHTS)
        assert "ok" in output("check", source)
    assert md.open("model").attrs["total_size"] == 144


def test_a_checkpoint_with_a_shard_amiss_does_not_open():
    index = save_checkpoint()
    owners = json.loads(index.read_text())["weight_map"]
    first = owners["layer.0.weight"]
    for name, message in ((first, "does not have it"), ("gone", "gone is missing"), (f"../model/{first}", "outside")):
        index.write_text(json.dumps({"weight_map": owners | {"other": name}}))
        with pytest.raises(md.FormatError, match=message):
            md.open("model")


@pytest.mark.parametrize("stray", ["mean.npy", "all"])
def test_shards_are_not_hidden_by_an_array_or_a_store_beside_them(stray):
    os.mkdir("in")
    for number in range(3):
        np.savez(f"in/part_{number}.npz", x=X[number : number + 1])
    np.save("in/mean.npy", X[:1]) if stray == "mean.npy" else save("in/all", {"x": X[:1]})
    advice = r"3 files such as .*part_0\.npz are left out. To take those, give the glob '(.*)'"
    with pytest.warns(RuntimeWarning, match=advice) as caught:
        md.convert("in", "a")
    assert_holds(md.convert(re.search(advice, str(caught[0].message))[1], "b"), {"x": X[:3]})
    assert "are left out" in run("merge", "in", "-o", "c").err


def test_a_missing_shard_is_named_where_the_names_count_them():
    for number in (1, 3):
        save(f"data-0000{number}-of-00003", {"x": X[:1]})
    for join in (md.concat, lambda source: md.convert(source, "a")):
        with pytest.warns(RuntimeWarning, match="matches only 2 of the 3 shards"):
            assert len(join("data-")) == 2
    assert len(md.concat("data-*1-of-*")) == 1
    save("data-00002-of-00003", {"x": X[:1]})
    assert len(md.concat("data-")) == 3
