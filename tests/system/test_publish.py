"""Replacing a store or a file loses nothing that is the user's, and an export appears all at once."""

import errno
import fcntl
import itertools
import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.disk import stopped_at, without_syncs

import memmapdict as md
from memmapdict import system
from memmapdict.system.publish import publish

X = np.arange(3)


@pytest.fixture(autouse=True)
def _usual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    with without_syncs():
        yield
    os.umask(umask)


def save(data, path="store"):
    md.save(path, data, overwrite=True, backend="numpy").close()


def put(texts):
    for name, text in texts.items():
        Path("store", name).parent.mkdir(parents=True, exist_ok=True)
        Path("store", name).write_text(text)


def chmod(path, folders, files):
    for entry in (Path(path), *Path(path).rglob("*")):
        entry.chmod(folders if entry.is_dir() else files)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def modes(path):
    return {(entry.is_dir(), mode(entry)) for entry in (Path(path), *Path(path).rglob("*"))}


def files(path="store"):
    return {str(entry.relative_to(path)) for entry in Path(path).rglob("*") if entry.is_file()}


def test_user_files_in_any_folder_outlast_a_replacement_that_is_killed_at_any_step():
    mine = {name: name for name in ("README", "g/notes.txt", "gone/deep/notes.txt", "g/plots/a.npy", "new/notes.txt")}
    new = {"g": {"b": X}, "new": {"c": X}, "y": X}
    for step in itertools.count():
        shutil.rmtree("store", ignore_errors=True)
        save({"g": {"a": X}, "gone": {"deep": {"a": X}}, "empty": {"a": X}})
        put({**mine, "y.npy": "mine", "y.npy.kept": "mine too"})
        stopped = stopped_at(step, lambda: save(new))
        if stopped:
            save(new)
        own = {"g/b.npy", "new/c.npy", "y.npy", "schema.yaml", "state", "lock"}
        assert files() == {*mine, *own, "y.npy.kept", "y.npy.kept.kept"}, step
        assert {name: Path("store", name).read_text() for name in mine} == mine
        assert {file.read_text() for file in Path("store").glob("*.kept")} == {"mine", "mine too"}
        assert md.open("store", backend="numpy")["y"].tolist() == [0, 1, 2]
        assert os.listdir() == ["store"] and not os.path.exists("store/empty")
        if not stopped:
            break
    assert step > 20


@pytest.mark.parametrize(("folders", "leaves"), [(0o700, 0o600), (0o2775, 0o664)])
def test_a_replaced_store_keeps_its_modes_and_new_leaves_get_them(folders, leaves):
    save({"x": X, "gone": {"a": X}})
    put({"gone/notes.txt": ""})
    chmod("store", folders, leaves)
    save({"x": X, "y": X, "g": {"a": ["a", "b", "c"]}})
    assert modes("store") == {(True, folders), (False, leaves)}


@pytest.mark.parametrize(("folders", "leaves"), [(0o700, 0o600), (0o2775, 0o664)])
def test_files_that_a_store_gains_get_its_modes(monkeypatch, folders, leaves):
    save({"x": X, "y": X})
    chmod("store", folders, leaves)
    monkeypatch.setattr(os, "link", lambda *names: os.stat("no hard links"))
    with md.open("store", "r+", backend="numpy") as store:
        store["g", "h", "text"] = ["a", "b", "c"]
        store.rename_key_("y", ("other", "y")).seal()
    assert modes("store") == {(True, folders), (False, leaves)}


def test_each_leaf_keeps_its_own_mode_and_its_owner_may_write():
    save({"x": X, "y": X})
    os.chmod("store/x.npy", 0o440)
    save({"x": X, "y": X})
    assert (mode("store/x.npy"), mode("store/y.npy")) == (0o640, 0o644)


def test_the_schema_keeps_its_mode():
    with md.create("store", {"x": "int64"}, backend="numpy") as store:
        os.chmod("store/schema.yaml", 0o600)
        store.append({"x": 1})
        store.flush()
        assert mode("store/schema.yaml") == 0o600
        store.attrs["a"] = 1
        assert mode("store/schema.yaml") == 0o600


@pytest.mark.parametrize("name", ["out.npz", "out.tdz", "out"])
def test_an_export_keeps_the_modes(name):
    save({"x": X, "g": {"a": X}})
    md.export("store", name)
    chmod(name, 0o700, 0o600)
    before = modes(name)
    md.export("store", name, overwrite=True)
    assert modes(name) == before and set(os.listdir()) == {"store", name}


def test_what_is_private_is_built_in_a_private_folder():
    Path("out").touch(0o600)
    publish(os.path.abspath("out"), lambda draft: Path(draft).write_text(f"{mode(Path(draft).parent):o}"), lambda: True)
    assert Path("out").read_text() == "700"


@pytest.mark.parametrize("exchange", [True, False])
def test_a_killed_export_is_all_or_nothing_and_the_next_clears_up(monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(system.FileSystem, "exchange", lambda first, second: False)
    save({"old": X}, "first")
    save({"new": X}, "second")
    seen = set()
    for step in itertools.count():
        md.export("first", "out", overwrite=True)
        assert set(os.listdir()) == {"first", "second", "out"}
        stopped = stopped_at(step, lambda: md.export("second", "out", overwrite=True))
        seen.add(tuple(md.open("out", backend="numpy").keys()) if os.path.exists("out") else None)
        if not stopped:
            break
    assert seen == {("old",), ("new",), *([] if exchange else [None])}


def test_an_export_needs_no_locks():
    save({"x": X})
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "no locks")):
        md.export("store", "out.npz")
    assert np.load("out.npz")["x"].tolist() == [0, 1, 2] and set(os.listdir()) == {"store", "out.npz"}


def test_a_link_in_the_place_of_the_hidden_folder_is_not_followed():
    Path("mine/old").mkdir(parents=True)
    os.symlink("mine", ".store.partial")
    with pytest.raises(FileExistsError, match="is a link"):
        save({"x": X})
    assert os.listdir("mine") == ["old"]
