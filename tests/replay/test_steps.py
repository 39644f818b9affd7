"""EpisodeBuffer, as one process sees it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.replay import STEPS, check_counted, counted, episodes, replay, step

import memmapdict as md


def simple(obs, following, reward=0, terminated=False, truncated=False):
    return {"obs": obs, "reward": reward, "next_obs": following, "terminated": terminated, "truncated": truncated}


def by_id(batch, key):
    return dict(zip(batch["row_id"].tolist(), batch[key].tolist(), strict=True))


def test_frames_at_the_ends_of_episodes(path):
    buffer = episodes(path, 10, seed=0)
    buffer.extend(simple([1, 2, 100], [2, 3, 101], truncated=[False, True, False]))
    batch = buffer.sample(60, frame_stack=2)
    assert by_id(batch, "obs") == {0: [0, 1], 1: [1, 2], 2: [0, 100]}
    assert by_id(batch, "next_obs") == {0: [1, 2], 1: [2, 3], 2: [100, 101]}
    assert set(batch) == {"obs", "reward", "next_obs", "terminated", "truncated", "discount", "row_id"}


@pytest.mark.parametrize(("end", "discount"), [("truncated", 0.25), ("terminated", 0)])
@pytest.mark.parametrize("later", [100, np.inf, np.nan])
def test_returns_stop_at_the_end_of_the_episode(path, end, discount, later):
    buffer = episodes(path, 10, seed=0)
    for one in (simple(1, 2, 1), simple(2, 3, 1, **{end: True}), simple(3, 4, later)):
        buffer.add(one)
    batch = buffer.sample(60, n_step=3, gamma=0.5)
    assert [by_id(batch, key)[0] for key in ("reward", "discount", "next_obs", end)] == [1.5, discount, 3, True]


def test_rewards_and_flags_of_other_shapes(path):
    schema = {"obs": "int8", "reward": "int8[2]", "terminated": "float32[1]", "truncated": "uint8[1]"}
    buffer = episodes(path, 10, schema, seed=0)
    buffer.extend(simple([1, 2], [2, 3], [[1, 100], [1, 100]], [[0], [1]], [[0], [0]]))
    assert by_id(buffer.sample(40, 2, 0.5), "reward") == {0: [1.5, 150], 1: [1, 100]}
    assert by_id(buffer.sample(40, 1, 0.5), "discount") == {0: [0.5], 1: [0]}
    assert buffer.sample_windows(1, 2, 2, 0.5)["reward"].tolist() == [[[1.5, 150], [1, 100]]]


def test_a_restart_never_joins_episodes(path):
    with episodes(path, 10) as first:
        first.add(simple(1, 2))
    second = episodes(path, seed=0)
    second.add(simple(2, 3))
    batch = second.sample(40, n_step=2, frame_stack=2)
    assert by_id(batch, "next_obs") == {0: [1, 2], 1: [2, 3]} and by_id(batch, "obs")[1] == [0, 2]
    assert md.open(path, backend="numpy").read()["truncated"].tolist() == [True, False]


def test_observations_are_compared_by_their_bits(path):
    buffer = episodes(path, 10)
    buffer.extend(simple([1.0, np.nan, 5.0], [np.nan, 2.0, 6.0]))
    assert buffer[:]["truncated"].tolist() == [False, True, False]


def test_an_env_has_one_writer(path):
    first, second = episodes(path, 10, STEPS, envs=3), episodes(path)
    first.add(step(1), env=1)
    with pytest.raises(PermissionError, match="env 1 has a live writer"):
        second.extend(step([10, 20, 30]))
    assert len(second) == 1
    first.add(step(10), env=0)
    second.add(step(30), env=2)
    del first
    third = episodes(path)
    third.add(step(10), env=0)
    assert second.add(step(2), env=1) == 4


def test_masks_and_envs(path):
    buffer = episodes(path, 10, STEPS, envs=3, prioritized=True, alpha=1, seed=0)
    assert buffer.extend(step([10, 20, 30]), mask=[True, False, True], priority=[0, 9, 1]) == range(2)
    assert buffer.extend(step([10, 20, 30]), mask=np.zeros(3, bool)) == range(2, 2)
    buffer.extend(step([31, 11]), env=[2, 0], priority=0)
    assert buffer.sample_windows(5, 2)["obs"]["n"].tolist() == [[30, 31]] * 5
    for options, error in [({}, md.SchemaError), ({"env": [0, 3]}, IndexError), ({"env": -1}, IndexError)]:
        with pytest.raises(error, match="env"):
            buffer.extend(step([1, 2]), **options)
    with pytest.raises(ValueError, match="mask must be"):
        buffer.extend(step([1, 2, 3]), mask=[1, 0, 1])
    with pytest.raises(IndexError, match="envs=3"):
        buffer.add(step(1), env=3)
    assert len(buffer) == 4


def test_what_cannot_be_drawn_says_why(path):
    buffer = episodes(path, 4, STEPS)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    buffer.extend(step([1, 2, 3, 11]))
    with pytest.raises(ValueError, match=r"the longest has 3\. Ask for a shorter `length`"):
        buffer.sample_windows(1, 4)
    with pytest.raises(ValueError, match=r"capacity 4\. Ask for a shorter `length`"):
        buffer.sample_windows(1, 10**9)
    buffer.extend(step(range(12, 20)))
    with pytest.raises(ValueError, match="frame_stack=5"):
        buffer.sample(1, frame_stack=5)
    with pytest.raises(ValueError, match="the sampler chose no step"):
        episodes(path, sampler=lambda ids, count, rng: [ids[0]] * count).sample(1, frame_stack=2)
    for bad in ({"n_step": 0}, {"gamma": 1.5}, {"frame_stack": 10**9}, {"batch_size": 0}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            buffer.sample(**{"batch_size": 1, **bad})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"discount": 0.9}, "'discount' of its own.*Rename"),
        ({"row_id": 1}, "'row_id' of its own.*Rename"),
        ({"priority_weight": 1}, "'priority_weight' of its own.*Rename"),
        ({"truncated": None}, "lacks 'truncated'"),
        ({"next_obs": None}, "lack 'next_obs'"),
        ({"next_obs": [1, 2]}, "next_obs must be like obs"),
        ({"terminated": [False, False]}, r"extend\(\)"),
        ({"reward": 1j}, "real numbers"),
    ],
)
def test_a_bad_first_step_sets_no_schema(path, change, words):
    buffer = episodes(path, 4)
    with pytest.raises(md.SchemaError, match=words):
        buffer.add({key: value for key, value in {**simple(1, 2), **change}.items() if value is not None})
    assert buffer.schema is None


@pytest.mark.parametrize(("length", "envs"), [(1, 1), (2, 16), (10, 4), (500, 4)])
def test_each_observation_is_stored_once(path, length, envs):
    buffer = episodes(path, 2000, {**STEPS, "obs": "uint8[4096]"}, envs)
    frames = np.zeros((envs, 4096), np.uint8)
    for time in range(1, 5000 // envs):
        buffer.extend({**simple(frames, frames, truncated=time % length == 0), "action": 0})
    size = sum(file.stat().st_size for file in Path(path).rglob("*.npy"))
    assert size < 4096 * (2000 + 1.3 * (2000 // length + envs) + 2 * envs) + 2000 * 100 + 2**16


def test_text_and_variable_observations(path):
    obs = {"say": {"dtype": "str", "max_shape": [8]}, "seen": {"dtype": "int8", "shape": [None], "max_shape": [4]}}
    buffer = episodes(path, 6, {"obs": obs, "reward": "float32", "terminated": "bool", "truncated": "bool"}, seed=0)
    for n in range(9):
        now, then = ({"say": "é" * (k % 4), "seen": [k] * (k % 3)} for k in (n, n + 1))
        buffer.add(simple(now, then, n, truncated=n % 3 == 2))
    batch = buffer.sample(40, n_step=2)
    for n, say, seen in zip(batch["row_id"], *batch["next_obs"].values(), strict=True):
        k = min(n + 2, n // 3 * 3 + 3)
        assert (say, seen.tolist()) == ("é" * (k % 4), [k] * (k % 3))
    assert {tuple(says) for says in buffer.sample_windows(30, 3)["obs"]["say"]} == {("ééé", "", "é"), ("éé", "ééé", "")}
    assert buffer[-1]["next_obs"]["say"] == "é"
    with pytest.raises(md.SchemaError, match="cannot be stacked"):
        buffer.sample(1, frame_stack=2)


def test_torch_batches(path):
    episodes(path, 50, STEPS, prioritized=True).extend(counted([1, 2, 3, 4, 5, 11, 12, 13]))
    buffer = md.EpisodeBuffer(path, seed=0)
    for draw in (
        lambda **more: buffer.sample(6, 1, 0.5, 2, **more),
        lambda **more: buffer.sample_windows(6, 3, 2, 0.5, 2, **more),
    ):
        out = draw()
        check_counted(draw(out=out.zero_()).numpy(), 2)
    assert out.batch_size == (6, 3) and out["obs", "wide"].shape == (6, 3, 2, 64)
    buffer.update_priority(out["row_id"], torch.ones(6, 3))
    check_counted(next(buffer.batches(4, length=2, n_step=2, gamma=0.5)).numpy())


def test_damaged_links_are_named(path):
    episodes(path, 4, STEPS).add(step(1))
    np.load(path / "@replay/links.npy", mmap_mode="r+")[0, 2] = 10**6
    with pytest.raises(md.FormatError, match="links of the step with id 0"):
        episodes(path).sample(1)


@pytest.mark.parametrize("name", ["owners.npy", "tails/obs/n.npy", "links.npy", "envs.npy"])
@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data.replace(b"<i8", b"<f8")])
def test_damaged_files_are_named(path, name, damage):
    episodes(path, 4, STEPS).add(step(1))
    file = path / "@replay" / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(md.FormatError, match=name):
        episodes(path)


def test_a_schema_from_spaces(path):
    parts = {
        "image": spaces.Box(0, 255, (4, 4), np.uint8),
        "pair": spaces.Tuple([spaces.Discrete(3), spaces.Tuple([spaces.MultiBinary(2)])]),
        "dtype": spaces.MultiDiscrete([2, 3]),
        "mission": spaces.Text(5),
    }
    obs = spaces.Dict(parts, seed=0)
    buffer = episodes(path, 4, {"obs": obs, "reward": "float32", "terminated": "bool", "truncated": "bool"})
    assert {key[1:]: str(field) for key, field in buffer.schema.fields.items() if key[0] == "next_obs"} == {
        ("image",): "uint8[4, 4]",
        ("pair", "0"): "int64",
        ("pair", "1", "0"): "int8[2]",
        ("dtype",): "int64[2]",
        ("mission",): "str",
    }
    buffer.add(simple(obs.sample(), last := obs.sample()))
    assert buffer[0]["next_obs"]["pair"]["0"] == last["pair"][0] and buffer[0]["next_obs"]["mission"] == last["mission"]
    with pytest.raises(md.SchemaError, match="Sequence space has no fixed shape"):
        replay(path.parent / "other", 4, {"obs": spaces.Sequence(spaces.Discrete(2))})


class Counter(gym.Env):
    """Plays the episodes of `counted`."""

    observation_space = spaces.Dict({"wide": spaces.Box(0, 10**6, (64,), np.int64), "n": spaces.Discrete(10**6)})
    action_space = spaces.Discrete(2)

    def __init__(self, n):
        self.n = n

    def reset(self, *, seed=None, options=None):
        self.n = self.n // 10 * 10 + 11
        return step(self.n)["obs"], {}

    def step(self, action):
        made, self.n = counted(self.n), self.n + 1
        return made["next_obs"], float(made["reward"]), bool(made["terminated"]), False, {}


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_vector_envs_in_each_autoreset_mode(path, mode):
    envs = gym.vector.SyncVectorEnv([lambda: Counter(0), lambda: Counter(1000)], autoreset_mode=mode)
    buffer = episodes(path, 100, envs, seed=0)
    obs, ended = envs.reset()[0], np.zeros(2, bool)
    for _ in range(18):
        following, reward, terminated, truncated, info = envs.step([0, 0])
        real = ~ended if mode.name == "NEXT_STEP" else None
        ended, last = terminated | truncated, {key: value.copy() for key, value in following.items()}
        for env in np.flatnonzero(ended) if mode.name == "SAME_STEP" else ():
            for key in last:
                last[key][env] = info["final_obs"][env][key]
        buffer.extend({**simple(obs, last, reward, terminated, truncated), "action": -obs["n"]}, mask=real)
        obs = envs.reset(options={"reset_mask": ended})[0] if mode.name == "DISABLED" and ended.any() else following
    assert len(buffer) == (30 if mode.name == "NEXT_STEP" else 36) and not buffer[:]["truncated"].any()
    check_counted(buffer.sample(200, 3, 0.5, 2), 2)


def test_envs_given_or_stored_outrank_a_vector_envs(path):
    envs = gym.vector.SyncVectorEnv([lambda: Counter(0)] * 2)
    assert episodes(path, 10, envs, 6).envs == episodes(path, 10, envs).envs == 6


def test_steps_that_never_go_on_from_the_last_are_warned_of_once(path):
    buffer = episodes(path, 10)
    for n in range(0, 1200, 10):  # resets without a flag are no fault
        buffer.extend(simple([n, n + 1], [n + 1, n + 2]))
    for n in range(100):
        buffer.add(simple(n, n, truncated=n % 20 == 19))
    buffer.extend(simple([200, 300, 400, 500], 0))
    with pytest.warns(RuntimeWarning, match="times running.*`envs`.*copy") as caught:
        for n in range(200):
            buffer.add(simple(n, n))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("shape", [(1,), (4,), (2, 4)])
@pytest.mark.parametrize("n_step", [1, 2])
def test_discount_broadcasts_against_a_reward_with_dims(path, shape, n_step):
    buffer = episodes(path, 10)
    buffer.extend(simple([1, 2], [2, 3], np.ones((2, *shape)), [False, True]))
    for draw in (
        lambda **more: buffer.sample(4, n_step, 0.5, **more),
        lambda **more: buffer.sample_windows(4, 2, n_step, 0.5, **more),
    ):
        batch = draw(out=draw())
        target = batch["reward"] + batch["discount"] * np.ones_like(batch["reward"])
        assert target.shape == (*batch["row_id"].shape, *shape)
        assert (target.T == np.where(batch["row_id"] == 0, 1.5, 1).T).all()


def test_mistakes_get_advice_that_a_buffer_can_take(path):
    with pytest.raises(md.SchemaError, match="Box space is one field"):
        replay(path, 4, spaces.Box(0, 1, (2,)))
    with pytest.raises(OSError, match=r"400,000,000,0\d\d,\d\d\d bytes are needed"):
        episodes(path, 10**13)
    buffer = episodes(path, 4, prioritized=True)
    with pytest.raises(md.SchemaError, match=r"One row goes to add\(\)"):
        buffer.extend(simple(np.zeros(4), np.zeros(4), np.zeros(1)))
    buffer.extend(simple([1, 2], [2, 3]))
    with pytest.raises(ValueError, match=r"row_id\[:, 0\]"):
        buffer.update_priority(buffer.sample_windows(3, 2)["row_id"], np.ones(3))


def test_a_seal_covers_every_file_of_a_buffer(path):
    with episodes(path, 10, prioritized=True) as buffer:
        buffer.extend(simple([1, 2, 100], [2, 3, 101], truncated=[False, True, False]))
    md.open(path, "r+").seal()
    (path / "@replay/.DS_Store").write_text("a file manager was here")
    episodes(path).sample(4, n_step=2)
    md.verify(path)
    files = [file for file in (path / "@replay").rglob("*.*") if file.suffix]
    assert {"obs.npy", "links.npy", "priorities.npy", "settings.json"} <= {file.name for file in files}
    for file in files:
        whole = file.read_bytes()
        for at in (10, len(whole) - 1):
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(md.FormatError, match=f"{file.name} does not match its checksum"):
                md.verify(path)
        file.unlink()
        with pytest.raises(md.FormatError, match=f"{file.name} is missing"):
            md.verify(path)
        file.write_bytes(whole)
    md.verify(path)


@pytest.mark.parametrize("masked", [True, False])
def test_the_reset_call_of_a_vector_environment_is_noticed(path, masked, recwarn):
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2)
    buffer, obs, ended = episodes(path, 100, schema=envs), envs.reset(seed=0)[0], np.zeros(2, bool)
    for _ in range(30):
        following, reward, terminated, truncated, _ = envs.step(action := np.ones(2, int))
        rows = {**simple(obs, following, reward, terminated, truncated), "action": action}
        buffer.extend(rows, mask=~ended if masked else None)
        obs, ended = following, terminated | truncated
    assert any("only resets the env" in str(warning.message) for warning in recwarn) != masked


def test_a_learner_notices_that_a_snapshot_was_put_back(path):
    learner = episodes(path, 10)
    learner.add(simple(1, 2))
    learner.snapshot(path.parent / "copy").snapshot(path, overwrite=True)
    with pytest.raises(md.FormatError, match="was replaced"):
        learner.sample(1)
    assert episodes(path).sample(1)["obs"].tolist() == [1]
