"""Rows for the TorchRL tests, in which every leaf tells which step it is of."""

import warnings

import torch
from tensordict import TensorDict

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # on some versions of torch, that TorchRL's extension does not load
    from torchrl import data as rl
    from torchrl import modules, objectives

from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter

__all__ = ["assert_same", "modules", "objectives", "ours", "rl", "steps", "theirs"]
EPISODE = 7


def steps(start, stop, envs=None):
    """With `envs`, a batch of `[envs, time]`."""
    t = torch.arange(start, stop)
    t = t if envs is None else t + 7000 * torch.arange(envs)[:, None]
    obs, done = t[..., None].repeat_interleave(3, -1).float(), (t % EPISODE == EPISODE - 1)[..., None]
    following = {"observation": obs + 1, "reward": obs[..., :1] / 8, "done": done, "terminated": done.clone()}
    agents = TensorDict({"mood": obs[..., :2, None].bfloat16()}, [*t.shape, 2])
    action = torch.nn.functional.one_hot(t % 2, 2)
    rows = {"t": t, "episode": t // EPISODE, "observation": obs, "action": action, "next": following, "agents": agents}
    return TensorDict(rows, t.shape)


def ours(path, max_size=None, ndim=None, kind=rl.TensorDictReplayBuffer, codec=None, **options):
    storage = MemmapDictStorage(path, max_size, ndim=ndim, codec=codec)
    return kind(storage=storage, writer=MemmapDictWriter(), **options)


def theirs(path, max_size, ndim=1, kind=rl.TensorDictReplayBuffer, **options):
    return kind(storage=rl.LazyMemmapStorage(max_size, scratch_dir=path, ndim=ndim), **options)


def assert_same(left, right):
    assert left.batch_size == right.batch_size
    assert set(left.keys(True)) == set(right.keys(True))
    for key, value in left.items(True):
        assert value.shape == right[key].shape, key
        if isinstance(value, torch.Tensor):
            assert value.dtype == right[key].dtype and torch.equal(value, right[key]), key
