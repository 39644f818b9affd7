"""A store whose directory is renamed, or removed and made anew, under a writer."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.container import lower
from support.disk import load, make, row

import memmapdict as md


@pytest.mark.parametrize("target", ["renamed", "far/away"])
def test_closing_flushes_a_store_where_it_lies_now(tmp_path, target):
    store = make(tmp_path / "store", 1)
    store.append(row(1))
    os.renames(store.path, tmp_path / target)
    make(tmp_path / "store", 5)
    store.close()
    assert np.load(tmp_path / target / "id.npy").tolist() == [1, 2]


EXITS = """
import os, memmapdict as md

def write(name):
    store = md.create("work", {"x": "int64"}, backend="numpy")
    store.append({"x": len(name)})
    return store

held = write("far/held")
os.renames("work", "far/held")
for name in ("dropped", "dropped too"):
    write(name)
    os.rename("work", name)
"""


def test_so_does_a_normal_exit(tmp_path):
    done = subprocess.run([sys.executable, "-c", EXITS], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    for name in ("far/held", "dropped", "dropped too"):
        assert np.load(tmp_path / name / "x.npy").tolist() == [len(name)]


@pytest.mark.parametrize("flush", [False, True])
def test_closing_tells_of_writes_that_went_to_a_removed_store(tmp_path, flush):
    store = make(tmp_path / "store", 2)
    leaf = store["id"]
    if flush:
        store.flush()
    shutil.rmtree(store.path)
    make(tmp_path / "store", 2)
    leaf[0] = 7
    with pytest.warns(RuntimeWarning, match="was removed while it was open for writing") as caught:
        store.close()
    assert caught[0].filename == __file__
    assert load(tmp_path / "store")["id"].tolist() == [1, 2]


def test_a_store_that_was_saved_over_closes_quietly(tmp_path):
    store = make(tmp_path / "store", 2)
    store.set_at_("id", 7, 0)
    md.save(store.path, store[:1], overwrite=True)
    store.close()
    assert load(tmp_path / "store")["id"].tolist() == [7]


ALIASES = {
    "the same handle": lambda store, path: store["x"],
    "a lazy leaf": lambda store, path: store[::-1][::-1].subset(np.arange(len(store)))["x"],
    "the new path": lambda store, path: load(path).subset(np.arange(len(store)))["x"],
    "NumPy's own mapping": lambda store, path: np.load(path / "x.npy", mmap_mode="r"),
    "the file alone": lambda store, path: load(path / "x.npy").subset(np.arange(len(store)))["data"],
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("how", ["renamed", "hard links"])
def test_a_large_value_is_known_by_its_file_to_lie_in_the_store(tmp_path, monkeypatch, how, alias):
    store = md.save(tmp_path / "store", {"x": np.arange(100)}, backend="numpy")
    store["x"][0] = 0
    if how == "renamed":
        os.rename(store.path, tmp_path / "other")
    else:
        shutil.copytree(store.path, tmp_path / "other", copy_function=os.link)
    lower(monkeypatch, BLOCK_ROWS=8, BLOCK_BYTES=64, _CHEAP_TO_COPY=0)
    store[1:] = {"x": ALIASES[alias](store, tmp_path / "other")[:-1]}
    assert store["x"].tolist() == [0, *range(99)]


@pytest.mark.parametrize("kind", ["npy", "raw"])
def test_the_same_holds_for_a_lone_file(tmp_path, monkeypatch, kind):
    file = tmp_path / f"x.{kind}"
    np.save(file, np.arange(100)) if kind == "npy" else np.arange(100).tofile(file)
    store = md.open(file, "r+", backend="numpy", schema=None if kind == "npy" else {"data": "int64"})
    lower(monkeypatch, BLOCK_ROWS=8, BLOCK_BYTES=64, _CHEAP_TO_COPY=0)
    store[1:] = store[:-1]
    assert store["data"].tolist() == [0, *range(99)]
    leaf = store["data"]
    shutil.copy(file, tmp_path / "copy")
    os.replace(tmp_path / "copy", file)
    leaf[0] = 7
    with pytest.raises(md.FormatError, match=r"replaced or removed while .* open for writing"):
        store.close()
