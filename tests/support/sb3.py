"""Spaces and steps for the Stable-Baselines3 tests."""

import numpy as np
import torch
from gymnasium import spaces

VECTOR, IMAGE = spaces.Box(-9, 9, (3,)), spaces.Box(0, 255, (2, 4, 4), np.uint8)
SPACES = {
    "vector": (VECTOR, spaces.Box(-1, 1, (2,), np.float64)),
    "image": (IMAGE, spaces.Discrete(4)),
    "discrete": (spaces.Discrete(5), spaces.MultiDiscrete([2, 3])),
    "dict": (spaces.Dict({"dtype": VECTOR, "a/b": IMAGE, "fields": spaces.Discrete(3)}), spaces.MultiBinary(2)),
}


def random_step(obs_space, action_space, envs, rng):
    def some(space):
        if isinstance(space, spaces.Dict):
            return {name: some(part) for name, part in space.items()}
        space.seed(int(rng.integers(1 << 30)))
        return np.stack([space.sample() for _ in range(envs)])

    done = rng.random(envs) < 0.3
    infos = [{"TimeLimit.truncated": bool(ended and rng.random() < 0.5)} for ended in done]
    return some(obs_space), some(obs_space), some(action_space), rng.standard_normal(envs), done, infos


def assert_same_samples(ours, theirs, env=None):
    batches = []
    for buffer in (ours, theirs):
        np.random.seed(0)
        batches.append(buffer.sample(64, env))
    assert type(batches[0]) is type(batches[1])
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
