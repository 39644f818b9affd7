"""Opened as a store, an `EpisodeBuffer` shows no `next_obs`. Whatever would lose or break that says so."""

import numpy as np
import pytest
from support.cli import run

import memmapdict as md


@pytest.fixture
def path(tmp_path):
    with md.EpisodeBuffer(tmp_path / "episodes", 8) as buffer:
        buffer.extend({"obs": [0, 1, 2], "next_obs": [1, 2, 3], "reward": 1.0, "terminated": False, "truncated": False})
    return tmp_path / "episodes"


COPIES = {
    "save": lambda path, to: md.save(to, md.open(path)),
    "save some rows of a join": lambda path, to: md.save(to, md.concat([path, path])[1:]),
    "convert": lambda path, to: md.convert(path, to),
    "convert shards": lambda path, to: md.convert([path], to, axis=0),
    "export": lambda path, to: md.export(path, f"{to}.npz"),
    "build": lambda path, to: md.build(to, md.open(path), progress=False),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_names_next_obs(path, tmp_path, name):
    with pytest.warns(RuntimeWarning, match=r"no next_obs.* md\.build\(path, md\.EpisodeBuffer\(") as caught:
        COPIES[name](path, tmp_path / "copy")
    assert len(caught) == 1
    assert md.build(tmp_path / "whole", md.EpisodeBuffer(path))["next_obs"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "words", [["export", "{}", "copy.npz"], ["convert", "{}", "copy"], ["merge", "{}", "-o", "copy"]]
)
def test_so_does_the_command_line(path, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    assert "no next_obs" in run(*(word.format(path) for word in words)).err


def test_a_copy_of_other_keys_has_nothing_to_say(path, tmp_path):
    assert list(md.save(tmp_path / "saved", md.open(path).select("reward")).keys()) == ["reward"]
    assert list(md.convert(path, tmp_path / "converted", keys=["reward"]).keys()) == ["reward"]


WRITES = {
    "leaf": lambda store: store.__setitem__("obs", np.asarray(store["obs"]) * 2),
    "rows": lambda store: store.__setitem__([0], {"obs": [5]}),
    "join": lambda store: md.concat([store, store]).fill_("obs", 5),
    "one row's tensor": lambda store: store[0]["obs"].mul_(2),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_obs_names_next_obs(path, name):
    store = md.open(path, "r+")
    store["reward"] = 2
    with pytest.warns(RuntimeWarning, match="changes next_obs too, but not that of an episode's last step"):
        WRITES[name](store)
