"""Each message of the Stable-Baselines3 buffer's that gives advice is provoked, and the advice is followed."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from memmapdict.integrations.sb3 import MemmapDictReplayBuffer


def steps_after_one_more(folder, name="b", buffer_size=8, n_envs=1, **options):
    buffer = MemmapDictReplayBuffer(buffer_size, Discrete(2), Discrete(2), "cpu", n_envs, path=folder / name, **options)
    buffer.add(*[np.zeros(n_envs, np.int64)] * 5, [{}] * n_envs)
    return buffer.size()


@pytest.mark.parametrize(
    ("wrong", "message", "advised", "steps"),
    [
        ({"optimize_memory_usage": True}, "Leave optimize_memory_usage out", {}, 2),
        ({"n_steps": 2}, "gamma beside it", {"n_steps": 2, "gamma": 0.9}, 2),
        ({"buffer_size": 9}, "buffer_size=8, not 9. Give that size", {"buffer_size": 8}, 2),
        ({"n_envs": 2}, "Choose another path", {"n_envs": 2, "name": "another"}, 1),
    ],
)
def test_advice(tmp_path, wrong, message, advised, steps):
    steps_after_one_more(tmp_path)
    with pytest.raises(ValueError, match=message):
        steps_after_one_more(tmp_path, **wrong)
    assert steps_after_one_more(tmp_path, **advised) == steps
