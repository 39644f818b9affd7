"""`md.zip`. The test against NumPy has it among its views; here is what that cannot say."""

import pickle

import numpy as np
import pytest
import torch

import memmapdict as md


def saved(path, **data):
    return md.save(path, data, sync=False, backend="numpy")


@pytest.fixture
def steps(tmp_path):
    return saved(tmp_path / "steps", episode=[0, 0, 1, 1, 1], x=np.arange(5.0))


def test_paths_and_handles_keep_their_modes_and_groups_merge(tmp_path):
    saved(tmp_path / "a", g={"x": [1, 2]}).attrs.update(split="train", seed=1)
    b = md.save(tmp_path / "b", {"g": {"y": [3, 4]}}, attrs={"seed": 2, "model": "m"})
    both = md.zip(tmp_path / "a", b)
    assert both[[1]]["g"].to_dict() == {"x": torch.tensor([2]), "y": torch.tensor([4])}
    assert (both.paths, both.attrs) == ([tmp_path / "a", tmp_path / "b"], {"split": "train", "seed": 1, "model": "m"})
    with pytest.raises(PermissionError):
        both[0] = {"g": {"y": 0, "x": 0}}
    both["g", "y"][1] = 9
    assert b["g", "y"].tolist() == [3, 9]
    md.zip([tmp_path / "a", b], mode="r+")[0] = {"g": {"y": 0, "x": 0}}
    assert both["g", "x"].tolist() == [0, 2]
    with pytest.warns(RuntimeWarning, match="differ in the attrs 'seed'"):
        md.save(tmp_path / "copy", both)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": np.zeros(5)}, "both have the key 'x'"),
        ({"x": {"inner": np.zeros(5)}}, "both have the key 'x'"),
        ({"y": np.zeros(4)}, r"has batch size \[\d\], but .* has \[\d\]"),
    ],
)
def test_stores_that_do_not_fit_side_by_side(tmp_path, steps, other, message):
    other = saved(tmp_path / "other", **other)
    for pair in ((steps, other), (other, steps)):
        with pytest.raises(md.SchemaError, match=message):
            md.zip(*pair)


def test_refresh_takes_rows_that_all_have(tmp_path, steps):
    other = saved(tmp_path / "other", y=np.arange(5))
    both = md.zip(steps.path, other.path)
    steps.append({"episode": 2, "x": 5.0})
    with pytest.raises(md.SchemaError, match="equal batch sizes"):
        both.refresh()
    assert both["x"].tolist() == [0, 1, 2, 3, 4]
    other.append({"y": 7})
    assert (both.refresh()[5]["x"], both[5]["y"]) == (5, 7)


def test_episodes_end_where_they_do_in_the_first_store(tmp_path, steps):
    shards = md.concat([saved(tmp_path / "y0", y=[0]), saved(tmp_path / "y1", y=[1, 2, 3, 4])])
    assert [row.tolist() for row in md.zip(steps, shards).episodes()["y"]] == [[0, 1], [2, 3, 4]]
    assert [row.tolist() for row in md.zip(shards, steps.select("x")).episodes()["x"]] == [[0], [1, 2, 3, 4]]


def test_a_buffer_keeps_its_envs_apart(tmp_path):
    buffer = md.EpisodeBuffer(tmp_path / "buffer", 8, envs=2)
    for step in range(2):
        obs = np.array([step, 10 + step])
        buffer.extend(
            {"obs": obs, "next_obs": obs + 1, "reward": obs * 1.0, "terminated": obs < 0, "truncated": obs < 0}
        )
    ring = md.open(buffer.path, backend="numpy")
    latents = ring.map(lambda batch: {"z": -batch["obs"]}, tmp_path / "z")
    assert [row.tolist() for row in md.zip(latents, ring).select("z").episodes()["z"]] == [[0, -1], [-10, -11]]


def test_episodes_beside_a_row_for_each(tmp_path, steps):
    both = md.zip(steps.episodes(), saved(tmp_path / "labels", score=[7, 8], name=["a", "b"]))
    for view in (both, pickle.loads(pickle.dumps(both)), md.concat([both[:1], both[1:]])):
        batch = view.read([1, 0], pad=-1)
        assert batch["x"].tolist() == [[2, 3, 4], [0, 1, -1]]
        assert (batch["score"].tolist(), list(batch["name"])) == ([8, 7], ["b", "a"])
        assert view[1]["x"].tolist() == [2, 3, 4]
    assert md.save(tmp_path / "copy", both).nbytes == both.nbytes
    with pytest.raises(PermissionError, match="Write to the stores"):
        both["score"] = 0
    with pytest.raises(TypeError, match="Zip the steps first"):
        both.windows(2)
    with pytest.raises(TypeError, match="Flatten first"):
        both.select("x").flatten(0, 1)


def test_windows_beside_other_windows(tmp_path, steps):
    other = saved(tmp_path / "other", y=np.arange(5) * 10)
    both = md.zip(steps.select("x").windows(2), other.windows([0, -1]))
    assert both[[3]]["x"].tolist() == [[3, 4]]
    assert both.flatten(0, 1)["y"].tolist() == [10, 0, 20, 10, 30, 20, 40, 30]


def test_a_star_import_leaves_the_built_in():
    names = {}
    exec("from memmapdict import *; pairs = list(zip([1], [2]))", names)
    assert names["pairs"] == [(1, 2)]
