import json
import os
import pickle
import shutil
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from support.formats import assert_holds, rezip
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, load_memmap, tensorclass

import memmapdict as md

X = torch.arange(24.0).view(2, 3, 4)


def sample():
    odd = {"a/b c": X.bfloat16(), "": X > 3, "..": {"é%": X.long()}}
    return TensorDict(odd | {"empty": X[..., :0], "none": {}, "name": "n"}, [2, 3])


@pytest.mark.parametrize("path", ["directory", "a.tdz"])
def test_directories_and_archives(path):
    sample().save(path)
    loaded = load_memmap(path)
    expected = loaded.to_dict() | {"name": [["n"] * 3] * 2}
    store = md.open(path, backend="numpy")
    assert store.batch_size == loaded.batch_size == (2, 3)
    assert_holds(pickle.loads(pickle.dumps(store)), expected)
    assert store.schema == md.save("saved", loaded).schema == md.convert(path, "converted").schema
    assert_holds(md.open("converted", backend="numpy"), expected)


def test_a_compressed_archive_converts():
    TensorDict(x=X, batch_size=[2]).save("a.tdz")
    rezip("a.tdz", method=zipfile.ZIP_DEFLATED)
    with pytest.raises(md.FormatError, match=r"'x' is compressed.*memmapdict convert"):
        md.open("a.tdz")
    assert_holds(md.convert("a.tdz", "a"), {"x": X})


@pytest.mark.parametrize("spaces", [0, 13], ids=["as written", "padded"])
def test_a_consolidated_file(spaces):
    rows = [X[0], X[1, :1]]
    data = TensorDict(x=X, g={"y": X.char()}, j=torch.nested.nested_tensor(rows, layout=torch.jagged), batch_size=[2])
    data.consolidate("a.bin")
    written = Path("a.bin").read_bytes()
    length = int.from_bytes(written[-8:], "little") + spaces
    Path("b.bin").write_bytes(written[:-8] + b" " * spaces + length.to_bytes(8, "little"))
    assert_holds(md.open("b.bin"), {"x": X, "g": {"y": X.char()}, "j": rows})


def test_nested_tensors_and_texts():
    rows = [X[0], X[1, :1]]
    with warnings.catch_warnings(action="ignore"):
        TensorDict(j=torch.nested.nested_tensor(rows), t=NonTensorStack("a", "é"), batch_size=[2]).memmap("a")
    assert_holds(md.open("a"), {"j": rows, "t": ["a", "é"]})
    assert_holds(md.convert("a", "b"), {"j": rows, "t": ["a", "é"]})


@tensorclass
class Step:
    obs: torch.Tensor


def test_a_tensorclass():
    Step(X, batch_size=[2]).memmap("a")
    assert_holds(md.open("a"), {"obs": X})
    torch.save(Step(X, batch_size=[2]), "a.pt")
    assert_holds(md.open("a.pt"), {"obs": X})


@pytest.mark.parametrize("dim", [0, 1])
def test_a_lazy_stack(dim, small_blocks):
    lazy_stack([TensorDict(g={"x": X + at}, name=str(at), batch_size=[2]) for at in range(11)], dim).memmap("a")
    names = [[str(at)] * 2 for at in range(11)] if dim == 0 else [list(map(str, range(11)))] * 2
    expected = {"g": {"x": load_memmap("a")["g", "x"]}, "name": names}
    assert_holds(pickle.loads(pickle.dumps(md.open("a", backend="numpy"))), expected)
    assert_holds(md.convert("a", "b", backend="numpy"), expected)
    shutil.rmtree("a/4")
    with pytest.raises(md.FormatError, match=r"4/meta\.json is missing"):
        md.open("a")


def test_a_lazy_stack_of_different_sizes_converts():
    lazy_stack([TensorDict(x=X[0]), TensorDict(x=X[1, :1])]).memmap("a")
    with pytest.raises(md.FormatError, match="memmapdict convert"):
        md.open("a")
    assert_holds(md.convert("a", "b"), {"x": [X[0], X[1, :1]]})


def test_the_layout_of_older_versions():
    TensorDict({"a b": X, "g": {"y": X}}, [2]).memmap("a")
    os.rename("a/a%20b.memmap", "a/a b.memmap")
    meta = {"a b": {"shape": X.shape, "dtype": "torch.float32"}, "shape": [2], "_type": "TensorDict"}
    Path("a/meta.json").write_text(json.dumps(meta))
    assert_holds(md.open("a"), {"a b": X, "g": {"y": X}})


def test_pickles_are_named_and_never_loaded():
    TensorDict(x=X, odd=NonTensorData(print, batch_size=[2]), batch_size=[2]).memmap("a")
    with pytest.raises(md.FormatError, match="'odd' is pickled"):
        md.open("a")
    assert_holds(md.convert("a", "b", keys=["x"]), {"x": X})


@pytest.mark.parametrize("name", ["x.memmap", "meta.json", "g/meta.json", "g/y.memmap"])
@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 20)])
def test_a_missing_or_short_file_is_never_made_up(name, harm):
    TensorDict(x=X, g={"y": X}, batch_size=[2]).memmap("a")
    harm(f"a/{name}")
    with pytest.raises(md.FormatError):
        md.open("a")


def test_a_link_out_of_the_directory_is_refused():
    TensorDict(x=X, batch_size=[2]).memmap("a")
    os.rename("a/x.memmap", "outside")
    os.symlink("../outside", "a/x.memmap")
    with pytest.raises(md.FormatError, match="leads out"):
        md.open("a")


def test_what_tensordict_writes_in_place_is_seen():
    theirs = TensorDict(x=X, batch_size=[2]).memmap("a")
    store = md.open("a")
    theirs["x"][1] = 0
    assert not store[[1]]["x"].any()
