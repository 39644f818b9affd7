"""What holds for every format."""

import hashlib
import os
import pickle
import random
import shlex
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from safetensors.torch import save_file
from support.formats import assert_holds, save_mat73
from tensordict import TensorDict

import memmapdict as md

X = torch.arange(60.0).view(10, 6)


def save_hdf5(x, path):
    with h5py.File(path, "w") as file:
        file["data"] = x.numpy()


MAPPED = {
    ".pt": torch.save,
    ".npy": lambda x, path: np.save(path, x.numpy()),
    ".safetensors": lambda x, path: save_file({"data": x}, path),
    ".tdz": lambda x, path: TensorDict(data=x, batch_size=[len(x)]).save(path),
}
FILES = MAPPED | {
    ".legacy.pt": lambda x, path: torch.save(x, path, _use_new_zipfile_serialization=False),
    ".npz": lambda x, path: np.savez(path, data=x.numpy()),
    ".h5": save_hdf5,
    ".mat": lambda x, path: scipy.io.savemat(path, {"data": x.numpy()}, do_compression=True),
    ".73.mat": lambda x, path: save_mat73(path, {"data": x.numpy()}),
}


def save_folder(x, path):
    os.mkdir(path)
    np.save(f"{path}/data.npy", x.numpy())


DIRECTORIES = {"_folder": save_folder, "_tensordict": MAPPED[".tdz"]}


@pytest.mark.parametrize(("ending", "save"), (MAPPED | DIRECTORIES).items())
def test_shards_join_by_prefix_and_feed_a_loader(ending, save):
    for at in range(11):
        save(X + 100 * at, f"shard_{at}{ending}")
    Path("shard_notes.json").write_text("{}")
    everything = torch.stack([X + 100 * at for at in range(11)])
    assert_holds(md.stack("shard_"), {"data": everything})
    joined = pickle.loads(pickle.dumps(md.concat("shard_")))
    rows = torch.cat([batch["data"] for batch in md.Loader(joined, 32, shuffle=True, seed=0)])
    assert torch.equal(rows[rows[:, 0].argsort()], everything.flatten(0, 1))


@pytest.mark.parametrize(("ending", "save"), MAPPED.items())
def test_the_source_is_mapped_and_never_changes(ending, save):
    save(X, path := f"a{ending}")
    before = hashlib.sha256(Path(path).read_bytes()).digest()
    store = md.open(path)
    assert isinstance(store["data"], torch.Tensor)
    assert os.path.abspath(path) in Path("/proc/self/maps").read_text()
    for write in [lambda: store["data"].zero_(), store.zero_] + [lambda: md.open(path, "r+")] * (ending != ".npy"):
        with pytest.raises(PermissionError, match="memmapdict convert"):
            write()
    torch.from_dlpack(store["data"]).zero_()
    assert_holds(store, {"data": X})
    assert hashlib.sha256(Path(path).read_bytes()).digest() == before


@pytest.mark.parametrize("io", ["mmap", "pread"])
@pytest.mark.parametrize("rows", [10, 1])
def test_a_file_that_is_saved_over_raises(io, rows):
    torch.save(X, "a.pt")
    os.utime("a.pt", (0, 0))  # so that the test does not depend on the clock's step
    store, joined = md.open("a.pt", io=io), md.concat(["a.pt", "a.pt"], io=io)
    pickled = pickle.dumps(store)
    assert torch.equal(store[[9]]["data"], joined[[19]]["data"])
    torch.save(X[:rows] + 1, "a.pt")
    for read in (lambda: store[[9]], lambda: joined[[19]], lambda: store["data"], lambda: pickle.loads(pickled)):
        with pytest.raises(md.FormatError, match="after it was opened"):
            read()


def test_a_file_that_is_replaced_keeps_its_old_values():
    torch.save(X, "a.pt")
    store = md.open("a.pt")
    torch.save(X + 1, "b.pt")
    os.replace("b.pt", "a.pt")
    assert torch.equal(store[[1]]["data"], X[[1]])
    assert torch.equal(store["data"], X)
    with pytest.raises(md.FormatError, match="replaced after it was opened"):
        pickle.loads(pickle.dumps(store))


def test_one_mapping_and_no_descriptor_serve_all_the_leaves():
    torch.save({str(at): X + at for at in range(50)}, "a.pt")
    store = md.open("a.pt")
    assert torch.equal(store[[0]]["49"], X[[0]] + 49)
    assert Path("/proc/self/maps").read_text().count(os.path.abspath("a.pt")) == 1
    assert os.path.abspath("a.pt") not in [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]


@pytest.mark.parametrize(("ending", "save"), FILES.items())
def test_a_file_that_is_cut_off_is_a_format_error(ending, save):
    save(X, path := f"a{ending}")
    assert_holds(md.convert(path, "whole"), {"data": X})
    size = os.path.getsize(path)
    for length in sorted({size - 1, size - 9, size * 3 // 4, size // 2, 130, 100, 9, 5, 0}, reverse=True):
        os.truncate(path, length)
        for read in (md.open, lambda path: md.convert(path, "cut")):
            with pytest.raises(md.FormatError, match=path):
                read(path)
    assert sorted(os.listdir()) == [path, "whole"]


@pytest.mark.parametrize(("ending", "save"), FILES.items())
def test_a_file_with_the_suffix_of_another_format_is_a_format_error(ending, save):
    save(X, path := f"a{ending}")
    others = {Path(f"a{other}").suffix for other in FILES} - {Path(path).suffix, ".h5" if "73" in ending else ""}
    for suffix in others:
        with pytest.raises(md.FormatError, match="is named as"):
            md.convert(shutil.copy(path, f"b{suffix}"), "b")
    assert_holds(md.convert(shutil.copy(path, "c.ckpt"), "c"), {"data": X})


def test_a_shard_that_is_cut_off_is_not_passed_over():
    torch.save(X, "shard_0.pt")
    Path("shard_1.pt").touch()
    with pytest.raises(md.FormatError, match=r"shard_1\.pt"):
        md.concat("shard_")


def test_the_command_is_quoted_for_a_shell():
    np.savez(path := os.path.abspath("it's $(my) data.npz"), x=X.numpy())
    with pytest.raises(md.FormatError) as caught:
        md.open(path)
    command = str(caught.value).partition("Convert it: ")[2]
    assert shlex.split(command) == ["memmapdict", "convert", path, path.replace(".npz", ".store")]


def test_paths_that_hold_nothing():
    with pytest.raises(FileNotFoundError):
        md.convert("none.pt", "a")
    os.mkfifo("pipe.pt")
    with pytest.raises(md.FormatError, match="not a regular file"):
        md.open("pipe.pt")


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    save_hdf5(X, "a.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "memmapdict.formats.hdf5", raising=False)
    with pytest.raises(ImportError, match=r"memmapdict\[hdf5\]"):
        md.convert("a.h5", "a")


def test_damaged_files_raise_only_our_errors(request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from fuzz import formats, running

    for name, target in formats.TARGETS.items():
        seeds = formats.seeds(name)
        for seed in seeds:
            target(seed)
        damaged = running.mutations(seeds, random.Random(0))
        for _ in range(100):
            running.attempt(target, next(damaged))
    assert not os.listdir()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("meta/info.json", '{"author": "me", "fps": 30}'),
        ("meta/info.json", ""),
        ("meta/info.json", '{"codebase_version": "v2.1"}'),
        ("metadata.json", '{"total_episodes": 3}'),
        ("data/metadata.json", '{"total_episodes": 3, "total_steps": 3}'),
    ],
)
def test_a_folder_of_arrays_may_have_notes_named_as_those_of_other_formats(name, text):
    (notes := Path("arrays", name)).parent.mkdir(parents=True)
    notes.write_text(text)
    np.save("arrays/x.npy", np.arange(3))
    assert md.open("arrays")["x"].tolist() == md.convert("arrays", "copy")["x"].tolist() == [0, 1, 2]


def test_a_folder_of_shards_may_have_such_notes_too():
    Path("shards/meta").mkdir(parents=True)
    Path("shards/meta/info.json").write_text('{"author": "me"}')
    Path("shards/metadata.json").write_text('{"total_episodes": 2}')
    for number in range(2):
        md.save(f"shards/part_{number}", {"x": [number]})
    assert md.concat("shards")["x"].tolist() == md.convert("shards", "copy")["x"].tolist() == [0, 1]
