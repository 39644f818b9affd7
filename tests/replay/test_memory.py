"""A sample takes the memory of its result and a bounded block, however far it looks."""

import tracemalloc

import numpy as np
import pytest
from support.replay import episodes


def filled(path, lengths):
    """Observations count the steps. Each reward is 1."""
    ends, obs = np.cumsum(lengths), np.arange(sum(lengths))
    buffer = episodes(path, len(obs), seed=0)
    buffer.extend(
        {"obs": obs, "reward": 1.0, "next_obs": obs + 1, "terminated": np.isin(obs + 1, ends), "truncated": 0}
    )
    return buffer, ends


@pytest.fixture
def peak():
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("lengths", [[10] * 1000, [10] * 1000 + [1500], [1500]], ids=["short", "one long", "long"])
@pytest.mark.parametrize("length", [None, 4])
def test_many_steps_ahead(path, peak, lengths, length):
    buffer, ends = filled(path, lengths)
    tracemalloc.start()
    batch = buffer.sample_windows(512, length, 1200, 1.0, 2) if length else buffer.sample(2048, 1200, 1.0, 2)
    assert peak() < 16_000_000
    ids = batch["row_id"]
    left = ends[ends.searchsorted(ids, "right")] - ids
    assert np.array_equal(batch["reward"], np.minimum(left, 1200))
    assert np.array_equal(batch["next_obs"][..., -1], ids + np.minimum(left, 1200))
    assert np.array_equal(batch["discount"], left > 1200)


def test_windows_that_no_episode_has(path, peak):
    buffer, _ = filled(path, [10] * 300)
    tracemalloc.start()
    with pytest.raises(ValueError, match="the longest has 10"):
        buffer.sample_windows(1024, 2000)
    assert peak() < 16_000_000


def test_the_first_steps_of_a_window_look_further_ahead_than_its_last_can(path):
    buffer, _ = filled(path, [20])
    assert buffer.sample_windows(1, 20, 100, 1.0)["reward"].tolist() == [list(range(20, 0, -1))]
