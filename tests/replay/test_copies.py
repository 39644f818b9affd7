"""Rows that come from a buffer, the same one or another, go into a buffer as they were."""

import numpy as np
import pytest
import torch
from support.disk import plain
from support.replay import STEPS, check_counted, counted, counting, episodes, replay, step

import memmapdict as md
from memmapdict.batch import aliasing

VIEWS = {"memmap": lambda mapped: mapped, "array": np.asarray, "tensor": torch.from_numpy}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("width", [1, 1000, 20_000])
@pytest.mark.parametrize("make", [replay, episodes])
def test_values_may_be_mappings_of_the_buffers_own_files(path, monkeypatch, make, width, view):
    monkeypatch.setattr(aliasing, "BLOCK_BYTES", 0 if make is replay else aliasing.BLOCK_BYTES)
    numbers = np.arange(5)[:, None].repeat(width, 1)
    rest = {"reward": 0.0, "terminated": True, "truncated": False}
    buffer = make(path, 4)
    buffer.extend({"obs": numbers, "action": -numbers, "next_obs": numbers, **rest})
    buffer.flush()
    obs, action = (VIEWS[view](np.load(path / f"{key}.npy", mmap_mode="r+")) for key in ("obs", "action"))
    for add, slots in ((buffer.extend, slice(3)), (buffer.add, 0)):
        given = {"obs": action[slots], "action": obs[slots], "next_obs": obs[slots]}
        wanted = {key: np.asarray(value).copy() for key, value in given.items()}
        add({**given, **rest})
        found = buffer[-1 if slots == 0 else slice(-3, None)]
        assert all(np.array_equal(found[key], value) for key, value in wanted.items())


def test_large_values_in_plain_memory_are_not_copied(path):
    values = torch.ones(4, 100_000)
    buffer = replay(path, 4)
    buffer.extend({"x": values})
    assert np.shares_memory(buffer._row_type.check({"x": values}, (-1,))[0][0], values.numpy())


def of_two_envs(path, length):
    """Env 1 sits out every fourth call, and both are left in the middle of an episode."""
    source, numbers = episodes(path.parent / "source", 1000, STEPS, envs=2), [counting(0), counting(10_000)]
    for call in range(length):
        envs = [0] if call % 4 == 3 else [0, 1]
        source.extend(counted([next(numbers[env]) for env in envs]), envs)
    return source


@pytest.mark.parametrize("length", [2, 102])
@pytest.mark.parametrize("used", [False, True])
def test_steps_of_two_envs_in_one_are_warned_of_once(path, length, used):
    source, big = of_two_envs(path, length), episodes(path, 1000, STEPS)
    if used:  # so that it has tails to spare
        big.extend(step(np.arange(300), terminated=True))
    with pytest.warns(RuntimeWarning, match="not the consecutive steps of one env.*`envs`.*that buffer itself") as seen:
        big.extend(source[:])
        big.extend(source[:])
    assert [warning.filename for warning in seen] == [__file__]


def test_steps_in_no_order_are_warned_of_in_one_batch(path):
    with pytest.warns(RuntimeWarning, match="199 end as truncated.*ReplayBuffer"):
        episodes(path, 1000).extend(step(np.arange(200) * 2))


@pytest.mark.parametrize("envs", [1, 2, 3])
def test_a_buffer_is_added_to_another_with_its_episodes_whole(path, envs):
    source, big = of_two_envs(path, 22), episodes(path, 1000, envs=envs)
    assert big.extend(source) == range(39)
    check_counted(big.sample(500, 5, 0.5, 2), 2)
    assert big.sample_windows(1, 5)["terminated"][0, -1]
    if envs > 1:
        assert plain({**big[:], "truncated": source[:]["truncated"]}) == plain(source[:])
    assert big[:]["truncated"].sum() == 2
    with pytest.raises(TypeError, match="with no env"):
        big.extend(source, env=0)


def test_variable_observations_of_two_envs(path):
    schema = {**STEPS, "obs": {"dtype": "str", "max_shape": [4]}}
    source, big = md.EpisodeBuffer(path.parent / "source", 9, schema, envs=2), episodes(path, 9, schema)
    for t in range(2):
        source.extend({**step([0, 0]), "obs": [f"a{t}", f"b{t}"], "next_obs": [f"a{t + 1}", f"b{t + 1}"]})
    big.extend(source)
    assert (big[:]["next_obs"], big[:]["truncated"].sum()) == (["a1", "a2", "b1", "b2"], 2)
    with pytest.warns(RuntimeWarning, match="not the consecutive steps"):
        big.extend(source[:])


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("parts", ["own copy", "copy own", "copy copy", "envs"])
def test_episodes_that_meet_in_a_copy_stay_apart(path, parts, backend):
    big, both = episodes(path, 9), [step(0), step(1, terminated=True)]
    for number, part in enumerate(parts.split()):
        source = md.EpisodeBuffer(path.parent / str(number), 9, envs=2, backend=backend)
        if part == "own":
            big.add(both[number])
        else:
            for env in (0, 1) if part == "envs" else (number,):
                source.add(both[env], env)
            big.extend(source)
            assert not source[:]["truncated"].any()
    assert big[:]["truncated"].tolist() == [True, False]
    assert set(big.sample(50, 2, 1.0)["reward"]) == {1, 2}


def test_a_copy_ends_no_episode_of_an_env_that_it_does_not_reach(path):
    source, big = episodes(path.parent / "source", 9), episodes(path, 9, envs=2)
    source.add(step(7))
    big.add(step(0), 1)
    big.extend(source)
    big.add(step(1), 1)
    assert big.sample_windows(1, 2)["action"].tolist() == [[0, -1]]


def test_an_episode_that_has_lost_its_start_is_not_given_another(path):
    source, big = episodes(path.parent / "source", 4), episodes(path, 9)
    source.extend(step(range(1, 6)))
    with pytest.raises(ValueError, match=r"start.*snapshot\(\)"):
        big.extend(source)
    assert set(source.snapshot(path.parent / "all").sample(99, frame_stack=2)["action"]) == {-3, -4, -5}
    source.extend(step([11, 12]))
    with pytest.warns(RuntimeWarning, match="2 steps are left out"):
        assert big.extend(source) == range(2)
    assert big[:]["action"].tolist() == [-11, -12]
    source.clear()
    assert not big.extend(source)
