"""The frozen pickle that needs Stable-Baselines3. The others are loaded by tests/project/test_frozen_pickles.py."""

import numpy as np
from support import frozen_pickles as frozen


def test_an_sb3_buffer(tmp_path):
    frozen.lay_out(tmp_path)
    buffer = frozen.load("sb3", tmp_path)
    assert (buffer.path, buffer.size()) == (tmp_path / "files" / "sb3", 3)
    obs = np.full((1, 1), 3, np.float32)
    buffer.add(obs, obs + 1, np.zeros(1, int), np.array([1.5]), np.array([False]), [{}])
    batch = buffer.sample(200)
    assert set(batch.observations.ravel().tolist()) == {0, 1, 2, 3}
    assert (batch.next_observations == batch.observations + 1).all() and (batch.rewards == batch.observations / 2).all()
