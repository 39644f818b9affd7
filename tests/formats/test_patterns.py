"""Prefixes and globs: only what was typed is a pattern, for everything that takes one."""

import os
from pathlib import Path

import pytest
from support.cli import load, run, save

import memmapdict as md


def by_command(source):
    done = run("merge", source, "-o", os.environ["OUT"], "--overwrite")
    if done.status:
        raise FileNotFoundError(done.err)
    return load(os.environ["OUT"])


TAKERS = {
    "concat": lambda source: md.concat(source, backend="numpy"),
    "stack": lambda source: md.stack(source, backend="numpy"),
    "convert": lambda source: md.convert(source, os.environ["OUT"], overwrite=True, backend="numpy"),
    "command": by_command,
}


@pytest.fixture(params=TAKERS)
def rows(request, tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    return lambda source: TAKERS[request.param](source).read()["x"].ravel().tolist()


def test_the_working_directory_and_the_home_are_no_globs(rows, monkeypatch):
    for path, x in {"exp[1]/ep_2": 2, "exp[1]/ep_10": 10, "exp1/ep_2": -1}.items():
        save(path, {"x": [x]})
    monkeypatch.setenv("HOME", os.path.abspath("exp[1]"))
    os.mkdir("exp[1]/below")
    os.chdir("exp[1]")
    assert rows("ep_*") == rows("./ep_[12]*/") == rows("~/ep_*") == [2, 10]
    assert rows("../exp[1]/ep_?") == [-1]
    os.chdir("below")
    assert rows(Path("../ep_*")) == [2, 10]


def test_a_whole_name_is_no_prefix(rows, monkeypatch):
    save("train_1", {"x": [-1]})
    for source in ("train/", "train/."):
        with pytest.raises(FileNotFoundError, match="train"):
            rows(source)
    save("train", {"x": [1], "group": {"x": [2]}})
    monkeypatch.setenv("HOME", os.path.abspath("train"))
    assert rows("train/") == rows("train/.") == rows("train/group/..") == rows("~") == [1]
    os.chdir("train")
    assert rows(".") == [1]


def test_a_refresh_looks_where_the_pattern_was_given():
    save("exp[1]/ep_1", {"x": [1]})
    os.chdir("exp[1]")
    joined = md.concat("ep_*")
    os.chdir("..")
    save("exp[1]/ep_2", {"x": [2]})
    assert joined.refresh().read()["x"].tolist() == [1, 2]


def test_a_link_does_not_lead_a_prefix_elsewhere():
    for path, x in {"far/a": 1, "far/ab": -1, "ep_10": 10}.items():
        save(path, {"x": [x]})
    os.symlink("far/a", "ep_1")
    assert md.concat("far/../ep_1").read()["x"].tolist() == [1, 10]
