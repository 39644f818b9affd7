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
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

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


def test_a_consolidated_file():
    rows = [X[0], X[1, :1]]
    data = TensorDict(x=X, g={"y": X.char()}, j=torch.nested.nested_tensor(rows, layout=torch.jagged), batch_size=[2])
    data.consolidate("a.bin")
    assert_holds(md.open("a.bin"), {"x": X, "g": {"y": X.char()}, "j": rows})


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


@pytest.mark.parametrize("written", [3, 8, 11, 16])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_a_torchrl_dump_gives_its_valid_rows_oldest_first(written, storage, small_blocks):
    buffer = TensorDictReplayBuffer(storage=storage(8))
    for at in range(written):
        buffer.add(TensorDict(step=at, next={"obs": X[0] + at}))
    buffer.dumps("dump")
    rows = buffer[:][buffer[:]["step"].argsort()]
    assert rows["step"].tolist() == list(range(written))[-8:]
    assert_holds(md.convert("dump", "a"), rows)
    assert_holds(md.convert("dump/storage", "b"), rows)
    with pytest.raises(md.FormatError, match="memmapdict convert"):
        md.open("dump/storage")


@pytest.mark.parametrize("written", [1, 2, 4, 6])
@pytest.mark.parametrize("ndim", [1, 2])
def test_the_ndim_of_a_torchrl_storage_is_worked_out(written, ndim):
    buffer = ReplayBuffer(storage=LazyTensorStorage(4 * ndim, ndim=ndim))
    steps = torch.arange(2 * written).view(written, 2)
    for step in steps:
        buffer.extend(
            TensorDict(x=step[:, None], batch_size=[2, 1]) if ndim == 2 else TensorDict(x=step[None], batch_size=[1, 2])
        )
    buffer.dumps("dump")
    store = md.convert("dump", "a")
    assert store.batch_size == (min(written, 4), 2)
    assert_holds(store, {"x": steps[-4:]})


def test_torchrl_pytrees_and_lone_tensors():
    steps = torch.arange(6)
    for name, wrap in {"tree": lambda x: {"a.b": x, "c": {"d": x[:, None]}}, "lone": lambda x: x}.items():
        buffer = ReplayBuffer(storage=LazyTensorStorage(4))
        buffer.extend(wrap(steps[:3]))
        buffer.extend(wrap(steps[3:]))
        buffer.dumps(name)
        assert_holds(md.convert(name, f"{name}.store"), wrap(steps[2:]) if name == "tree" else {"data": steps[2:]})


def test_torchrl_priorities_are_left_out_with_a_warning():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    buffer.extend(torch.arange(3))
    buffer.dumps("dump")
    # A prioritized sampler loads only on the torch that TorchRL was built for. This is the file that it would add.
    Path("dump/sampler").mkdir(exist_ok=True)
    Path("dump/sampler/sumtree.memmap").write_bytes(bytes(32))
    with pytest.warns(UserWarning, match="priorities .* are left out") as caught:
        assert_holds(md.convert("dump", "a"), {"data": torch.arange(3)})
    assert [each.filename for each in caught] == [__file__]
