"""A store whose directory is renamed, or removed and made anew, under a writer."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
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
