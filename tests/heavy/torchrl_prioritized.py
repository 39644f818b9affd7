"""TorchRL's prioritized samplers. They load only on the torch that TorchRL was built for, so run this by name."""

import itertools

import numpy as np
import pytest
import torch
from support.torchrl import assert_same, ours, rl, steps, theirs

# TorchRL hands tensors to NumPy in a way that NumPy 2 warns about.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

SAMPLERS = {
    "rows": lambda size: rl.PrioritizedSampler(size, 0.7, 0.5),
    "slices": lambda size: rl.PrioritizedSliceSampler(size, 0.7, 0.5, slice_len=3, traj_key="episode"),
    "slices, cached": lambda size: rl.PrioritizedSliceSampler(
        size, 0.7, 0.5, slice_len=3, end_key=("next", "done"), cache_values=True
    ),
}


def drawn(buffer, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    return buffer.sample(12)


@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_samples_and_weights_are_those_of_lazy_memmap_storage(tmp_path, sampler, envs):
    size, ndim = (20, 1) if envs is None else (40, 2)
    mine = ours(tmp_path / "a", size, ndim, sampler=SAMPLERS[sampler](size))
    peer = theirs(tmp_path / "b", size, ndim, sampler=SAMPLERS[sampler](size))
    for start, stop in itertools.pairwise([0, 14, 18, 20, 31, 33, 47]):
        batches = []
        for buffer in (mine, peer):
            index = buffer.extend(steps(start, stop, envs))
            buffer.update_priority(index, 1.0 + torch.arange(len(index)))
            batches.append(batch := drawn(buffer, stop))
            buffer.update_priority(batch["index"], 1.0 + batch["t"] % 5)
        assert_same(*batches)
    assert len(batch["priority_weight"].unique()) > 1


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_resumed_buffer_draws_its_old_rows(tmp_path, sampler):
    ours(tmp_path / "a", 20).extend(steps(0, 31))
    buffer = ours(tmp_path / "a", sampler=SAMPLERS[sampler](20))
    batches = torch.cat([drawn(buffer, seed)["t"] for seed in range(60)])
    assert set(batches.tolist()) == set(range(11, 31))
    if sampler != "rows":
        assert (batches.view(-1, 3).diff() == 1).all()


def test_a_checkpoint_keeps_each_priority_with_its_row(tmp_path):
    buffer = ours(tmp_path / "a", 20, sampler=SAMPLERS["rows"](20))
    rows = steps(0, 31)
    for part in (rows[:16], rows[16:]):
        buffer.update_priority(buffer.extend(part), torch.where(part["t"] == 25, 1e12, 1.0))
    buffer.dumps(tmp_path / "checkpoint")
    loaded = ours(tmp_path / "b", 20, sampler=SAMPLERS["rows"](20))
    loaded.loads(tmp_path / "checkpoint")
    assert drawn(loaded, 0)["t"].tolist() == [25] * 12
