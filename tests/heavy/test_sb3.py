"""The replay buffer, beside those of Stable-Baselines3."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from support.sb3 import IMAGE, SPACES, VECTOR, assert_same_samples, random_step

import memmapdict as md
from memmapdict.integrations.sb3 import MemmapDictReplayBuffer


def add_rewards(buffer, rewards):
    for reward in rewards:
        obs = {"x": np.full((1, 3), reward, np.float32)}
        buffer.add(obs, {"x": obs["x"] + 0.5}, np.zeros(1, int), np.array([reward]), np.array([False]), [{}])


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(("name", "n_steps"), [*((name, 1) for name in SPACES), ("vector", 3), ("image", 12)])
def test_samples_are_those_of_sb3s_buffers(tmp_path, name, n_steps, envs, timeouts):
    arguments = (10 * envs + envs // 2, *SPACES[name], "cpu", envs, False, timeouts)
    options = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    ours = MemmapDictReplayBuffer(*arguments, path=tmp_path / "a", **options)
    peer = DictReplayBuffer if name == "dict" else NStepReplayBuffer if options else ReplayBuffer
    theirs, rng = peer(*arguments, **options), np.random.default_rng(0)
    for _ in range(27):
        step = random_step(*SPACES[name], envs, rng)
        ours.add(*step)
        theirs.add(*step)
        assert_same_samples(ours, theirs)
    assert_same_samples(MemmapDictReplayBuffer(*arguments, path=tmp_path / "a", **options), theirs)


def trained(algorithm, normalized=False, nested=False, **options):
    def make():
        env = gym.make("CartPole-v1" if algorithm is DQN else "Pendulum-v1", max_episode_steps=7)
        space = spaces.Dict({"state": env.observation_space})
        return gym.wrappers.TransformObservation(env, lambda obs: {"state": obs}, space) if nested else env

    env = make_vec_env(make, 2)
    options |= {"buffer_size": 100, "learning_starts": 20, "batch_size": 16, "policy_kwargs": {"net_arch": [8]}}
    policy = "MultiInputPolicy" if nested else "MlpPolicy"
    model = algorithm(policy, VecNormalize(env) if normalized else env, seed=0, device="cpu", **options)
    start = torch.nn.utils.parameters_to_vector(model.policy.parameters())
    model.learn(160)
    assert not torch.equal(start, torch.nn.utils.parameters_to_vector(model.policy.parameters()))
    return model


def on_disk(path, **options):
    return {"replay_buffer_class": MemmapDictReplayBuffer, "replay_buffer_kwargs": {"path": path, **options}}


@pytest.mark.parametrize("algorithm", [DQN, SAC])
@pytest.mark.parametrize(
    ("normalized", "nested", "n_steps"), [(False, False, 1), (True, True, 1), (True, False, 3)], ids=str
)
def test_training_gives_the_weights_that_sb3s_buffer_does(tmp_path, algorithm, normalized, nested, n_steps):
    ours = trained(algorithm, normalized, nested, **on_disk(tmp_path / "a", n_steps=n_steps, gamma=0.99))
    theirs = trained(algorithm, normalized, nested, n_steps=n_steps)
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), rtol=0, atol=0)
    assert_same_samples(ours.replay_buffer, theirs.replay_buffer, theirs.get_vec_normalize_env())
    assert md.open(tmp_path / "a").read()["timeout"].any()


def test_a_saved_model_resumes_its_buffer_and_loads_without_it(tmp_path):
    model = trained(DQN, **on_disk(tmp_path / "a"))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.replay_buffer.snapshot(tmp_path / "frozen")
    assert (tmp_path / "buffer.pkl").stat().st_size < 4000

    loaded = DQN.load(tmp_path / "model", model.env)
    assert_same_samples(loaded.replay_buffer, model.replay_buffer)
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(16, reset_num_timesteps=False)
    assert md.ReplayBuffer(tmp_path / "a").row_ids.stop == 176
    earlier = DQN.load(tmp_path / "model", model.env, replay_buffer_kwargs={"path": tmp_path / "frozen"})
    assert (earlier.replay_buffer.pos, loaded.replay_buffer.pos) == (30, 38)

    shutil.rmtree(tmp_path / "a")
    assert DQN.load(tmp_path / "model").predict(np.zeros(4, np.float32))[0] in (0, 1)
    assert not (tmp_path / "a").exists()
    with (tmp_path / "buffer.pkl").open("rb") as file, pytest.raises(FileNotFoundError):
        loaded.load_replay_buffer(file)


def test_a_return_ends_where_a_run_did(tmp_path):
    for rewards in ([1, 2], [4, 8, 16, 32]):
        space = spaces.Dict({"x": VECTOR})
        buffer = MemmapDictReplayBuffer(9, space, spaces.Discrete(2), path=tmp_path / "a", n_steps=3, gamma=0.5)
        add_rewards(buffer, rewards)
    batch = buffer._get_samples(np.arange(6))
    assert batch.rewards.ravel().tolist() == [2, 2, 12, 24, 32, 32]
    assert batch.discounts.ravel().tolist() == [0.25, 0.5, 0.125, 0.125, 0.25, 0.5]
    assert batch.next_observations["x"][:, 0].tolist() == [2.5, 2.5, 16.5, 32.5, 32.5, 32.5]
    assert not batch.dones.any()
    buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    add_rewards(buffer, [5])
    assert buffer.sample(8).rewards.ravel().tolist() == [5] * 8


def test_what_contradicts_the_directory_is_refused(tmp_path):
    def made(size=12, space=VECTOR, **options):
        return MemmapDictReplayBuffer(size, space, spaces.Discrete(2), path=tmp_path / "a", **options)

    with pytest.raises(ValueError, match="empty"):
        made().sample(1)
    step = random_step(VECTOR, spaces.Discrete(2), 1, np.random.default_rng(0))
    made().add(*step)
    for options, message in [
        ({"size": 13}, "buffer_size=12, not 13"),
        ({"n_envs": 2}, "n_envs=1, not 2"),
        ({"space": IMAGE}, "another schema"),
        ({"n_steps": 3}, "gamma"),
        ({"optimize_memory_usage": True}, "on disk"),
    ]:
        with pytest.raises(ValueError, match=message):
            made(**options).add(*step)
    assert made().size() == 1


def test_a_buffer_of_another_kind_is_refused(tmp_path):
    md.ReplayBuffer(tmp_path / "a", 12, {"x": "int8"}).close()
    with pytest.raises(ValueError, match="not one of Stable-Baselines3's"):
        MemmapDictReplayBuffer(12, VECTOR, spaces.Discrete(2), path=tmp_path / "a").size()


@pytest.mark.parametrize(("name", "codec"), [("image", {"obs": "zstd"}), ("dict", {("obs", "a/b"): "zstd"})])
def test_compressed_observations(tmp_path, name, codec):
    arguments, rng = (20, *SPACES[name], "cpu", 2), np.random.default_rng(0)
    ours = MemmapDictReplayBuffer(*arguments, path=tmp_path / "a", codec=codec)
    theirs = (DictReplayBuffer if name == "dict" else ReplayBuffer)(*arguments)
    for _ in range(27):
        step = random_step(*SPACES[name], 2, rng)
        ours.add(*step)
        theirs.add(*step)
    ours.snapshot(tmp_path / "copy")
    for buffer in (ours, MemmapDictReplayBuffer(*arguments, path=tmp_path / "copy")):
        assert_same_samples(buffer, theirs)
    assert {key[0] for key, field in md.open(tmp_path / "a").schema.fields.items() if field.codec} == {
        "obs",
        "next_obs",
    }
    with pytest.raises(ValueError, match=r"has codec=zstd for .*obs.*, not None"):
        MemmapDictReplayBuffer(*arguments, path=tmp_path / "a", codec="none").size()
    with pytest.raises(md.SchemaError, match="no key 'observations'"):
        MemmapDictReplayBuffer(*arguments, path=tmp_path / "b", codec={"observations": "zstd"})
